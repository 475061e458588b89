//! A small process that outlives a killed run just long enough to remove its events, and to
//! lower the semaphores that it raised itself.
//!
//! The kernel takes BPF programs and perf events away with their owner, but not tracefs's definitions.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use probe_host::sys::tracefs::Tracefs;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, getppid, pidfd_open};

use super::group;
use crate::semaphore_flags::{Flag, Flags};

/// With a group's number after it, this makes bprobe the sweeper of its parent.
pub const ARGUMENT: &str = "sweep-after-parent";
/// Without a pidfd, the dying run may still be closing its events.
const TRIES: u32 = 600;
const PAUSE: Duration = Duration::from_millis(100);

/// Dropping it ends the process.
pub(super) struct Sweeper(Child);

impl Sweeper {
    /// Returns once it only waits, so that no probe sees it at work. It keeps `locks` open, so the
    /// locks on that file last until it has swept.
    pub(super) fn start(group: u32, locks: &File) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("bprobe").args([ARGUMENT, &group.to_string()]).current_dir("/");
        // A signal to the whole job must pass it by.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        // It prints nothing, so stderr is free to carry the file.
        command.stderr(locks.try_clone()?);
        let mut sweeper = Self(command.spawn()?);
        sweeper.0.stdout.take().map_or(Ok(()), |mut ready| ready.read_exact(&mut [0]))?;
        Ok(sweeper)
    }

    /// Tells it which semaphores to lower. It listens only once.
    pub(super) fn entrust(&mut self, flags: &[Flag]) -> io::Result<()> {
        let pipe = self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        pipe.write_all(&serde_json::to_vec(flags)?)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // These fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The sweeper's own life. What it fails to remove is left to the next run.
pub fn sweep_after_parent(group: &OsStr) -> Option<()> {
    let number = group.to_str()?.parse().ok()?;
    let tracefs = Tracefs::open().ok()?;
    let write_lock = group::open_lock_file(&tracefs).ok()?;
    let parent = getppid().and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    io::stdout().write_all(b"\n").ok()?;
    let flags = io::read_to_string(io::stdin()).ok()?;
    // The kernel frees the sites of an event that is still open, so all its files must be closed.
    if let Some(parent) = &parent {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(parent, PollFlags::IN)], None)).ok()?;
    }
    Flags::new(serde_json::from_str(&flags).unwrap_or_default(), write_lock).set_everywhere(false);
    for _ in 0..TRIES {
        if group::remove_if_abandoned(&tracefs, number).is_ok_and(|is_removed| is_removed) {
            return Some(());
        }
        thread::sleep(PAUSE);
    }
    None
}
