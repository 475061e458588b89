//! The kernel's tracing file system: reaching it, and reading what it says about events.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io, thread};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags};
use rustix::thread::UnshareFlags;

use super::rights;
use super::tracefs_format::EventFormat;
use crate::error::{Error, Result};

const USUAL_PLACE: &str = "/sys/kernel/tracing";
const PLACE_IN_DEBUGFS: &str = "/sys/kernel/debug/tracing";
const TRACEFS_MAGIC: rustix::fs::FsWord = 0x7472_6163;

#[derive(Debug)]
pub struct Tracefs {
    root: PathBuf,
    /// Keeps a mount of our own alive. It is in no directory tree, and goes when we do.
    _mount: Option<OwnedFd>,
}

impl Tracefs {
    /// Finds tracefs; where it isn't mounted, mounts one that only this process sees.
    pub fn open() -> Result<Self> {
        let is_tracefs =
            |place: &&str| rustix::fs::statfs(*place).is_ok_and(|fs| fs.f_type == TRACEFS_MAGIC);
        if let Some(place) = [USUAL_PLACE, PLACE_IN_DEBUGFS].into_iter().find(is_tracefs) {
            return Ok(Self { root: place.into(), _mount: None });
        }
        let mounted = match mount_detached() {
            Err(Errno::NOSYS) => mount_in_passing_namespace(),
            other => other,
        };
        let mount = mounted.map_err(|cause| match cause {
            Errno::NODEV => Error::system("this kernel has no tracefs")
                .hint("use a kernel built with CONFIG_FTRACE, of version 4.1 or later"),
            _ => Error::system(format!("tracefs isn't mounted, and mounting it failed: {cause}"))
                .hint(format!("run as root, or `mount -t tracefs nodev {USUAL_PLACE}`")),
        })?;
        let root = format!("/proc/self/fd/{}", mount.as_raw_fd()).into();
        Ok(Self { root, _mount: Some(mount) })
    }

    /// A path to one of its files, valid while `self` lives.
    pub fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.root.join(file)
    }

    pub fn read(&self, file: &str) -> Result<String> {
        let bytes = fs::read(self.path(file)).map_err(|cause| unreadable(file, &cause))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The group and name of each event, but for kprobes and uprobes: one that was added for a
    /// marker has the marker's name.
    pub fn tracepoints(&self) -> Result<Vec<(String, String)>> {
        let list = self.read("available_events")?;
        let probes =
            ["kprobe_events", "uprobe_events"].map(|file| self.read(file).unwrap_or_default());
        let probes: HashSet<_> =
            probes.iter().flat_map(|list| list.lines()).filter_map(probe_event).collect();
        let names = list.lines().filter_map(|line| line.split_once(':'));
        let names = names.filter(|name| !probes.contains(name));
        Ok(names.map(|(group, name)| (group.to_owned(), name.to_owned())).collect())
    }

    /// The number by which perf knows an event.
    pub fn event_id(&self, group: &str, name: &str) -> Result<u64> {
        Ok(self.format(group, name)?.id)
    }

    pub fn format(&self, group: &str, name: &str) -> Result<EventFormat> {
        let file = format!("events/{group}/{name}/format");
        EventFormat::parse(&self.read(&file)?)
            .ok_or_else(|| Error::system(format!("tracefs's {file} is in an unknown form")))
    }
}

/// The group and name in a line of `kprobe_events` or `uprobe_events`.
pub fn probe_event(line: &str) -> Option<(&str, &str)> {
    line.split_whitespace().next()?.split_once(':')?.1.split_once('/')
}

/// Locks one byte of a file for as long as it stays open, unless someone else has.
pub fn try_lock_byte(file: &fs::File, offset: u32) -> io::Result<bool> {
    let lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: an open descriptor, and a whole struct that the kernel only reads.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &lock) } == 0 {
        return Ok(true);
    }
    let cause = io::Error::last_os_error();
    if cause.kind() == io::ErrorKind::WouldBlock { Ok(false) } else { Err(cause) }
}

fn unreadable(file: &str, cause: &io::Error) -> Error {
    let error = Error::system(format!("can't read tracefs's {file}: {cause}"));
    if cause.kind() == io::ErrorKind::PermissionDenied { error.hint(why_shut_out()) } else { error }
}

/// Its files are root's, whatever capabilities another user has.
pub fn why_shut_out() -> String {
    if rustix::process::geteuid().is_root() { rights::why_denied() } else { "run as root".into() }
}

fn mount_detached() -> Result<OwnedFd, Errno> {
    let context = mount::fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_create(&context)?;
    mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

/// Before Linux 5.2: a thread mounts it in a namespace of its own, and only the descriptor lives on.
fn mount_in_passing_namespace() -> Result<OwnedFd, Errno> {
    let mount_and_open = || {
        // SAFETY: only the mounts are unshared; the thread keeps the process's descriptors.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        let private = mount::MountPropagationFlags::PRIVATE | mount::MountPropagationFlags::REC;
        mount::mount_change("/", private)?;
        mount::mount("nodev", USUAL_PLACE, "tracefs", MountFlags::empty(), None)?;
        rustix::fs::open(USUAL_PLACE, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    };
    let thread = thread::Builder::new().spawn(mount_and_open).map_err(|_| Errno::AGAIN)?;
    thread.join().unwrap_or(Err(Errno::IO))
}
