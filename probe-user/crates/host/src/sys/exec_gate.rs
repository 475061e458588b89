//! Makes each exec of certain files wait for bprobe, by fanotify's permission events.
//!
//! An exec waits until someone answers, so the answers come from a process of their own, the
//! *keeper*. Unlike a thread, it runs on while bprobe is stopped by Ctrl-Z, SIGSTOP or a debugger.
//! It sends bprobe a byte for each exec, and allows the execs when it has as many bytes back, or at
//! the deadline. While bprobe still owes bytes after that, nothing is held. The keeper ends with
//! bprobe, and the kernel then allows whatever waits.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, setsid, waitpid};

/// An upgrade replaces a file, and so loses its mark. The paths are marked again this often.
const MARK_PERIOD: Duration = Duration::from_secs(2);
const BATCH: usize = 64;

pub struct ExecGate {
    keeper: Pid,
    line: Arc<UnixStream>,
    /// None of the paths led to a file at the start.
    pub is_idle: bool,
}

/// An exec that waits until this is dropped.
pub struct Held(Arc<UnixStream>);

impl ExecGate {
    /// The paths are relative to the folder `root`, and need not exist yet.
    pub fn open(root: OwnedFd, paths: &[CString], deadline: Duration) -> io::Result<Self> {
        // With a limited queue, an exec fails if the kernel has no memory for its event.
        let flags = libc::FAN_CLASS_CONTENT | libc::FAN_UNLIMITED_QUEUE;
        let flags = flags | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK;
        // SAFETY: the call takes no pointers.
        let group = checked(unsafe { libc::fanotify_init(flags, libc::O_RDONLY as u32) })?;
        // SAFETY: the descriptor is new, and has no other owner.
        let group = unsafe { OwnedFd::from_raw_fd(group) };
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let keeper = Keeper { group, line: theirs, root, paths, deadline };
        let is_idle = keeper.mark()? == 0;
        // SAFETY: the child makes only async-signal-safe calls, and neither allocates nor locks.
        match Pid::from_raw(checked(unsafe { libc::fork() })?) {
            Some(keeper) => Ok(Self { keeper, line: Arc::new(ours), is_idle }),
            None => {
                keeper.leave_parent();
                keeper.serve();
                // SAFETY: `_exit` runs none of the parent's exit handlers.
                unsafe { libc::_exit(0) }
            }
        }
    }

    /// The execs that have begun since the last call. It never blocks, and gives `None` once the
    /// keeper has ended, after which nothing is held.
    pub fn arrivals(&self) -> Option<Vec<Held>> {
        match (&*self.line).read(&mut [0; BATCH]) {
            Ok(count @ 1..) => Some((0..count).map(|_| Held(self.line.clone())).collect()),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Some(Vec::new()),
            _ => None,
        }
    }
}

impl Drop for ExecGate {
    fn drop(&mut self) {
        let _ = kill_process(self.keeper, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.keeper), WaitOptions::empty()));
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // This fails only if the keeper has ended, and then nothing waits.
        let _ = (&*self.0).write(&[0]);
    }
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

struct Keeper<'a> {
    group: OwnedFd,
    line: UnixStream,
    root: OwnedFd,
    paths: &'a [CString],
    deadline: Duration,
}

impl Keeper<'_> {
    /// The kernel denies an exec whose file the keeper can't open, so only readable files are marked.
    /// Returns their number.
    fn mark(&self) -> io::Result<usize> {
        let mut marked = 0;
        let (flags, mode) = (OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
        for path in self.paths {
            let file = match openat2(&self.root, &**path, flags, mode, ResolveFlags::IN_ROOT) {
                Err(Errno::NOSYS) => openat(&self.root, &**path, flags, mode),
                file => file,
            };
            let Ok(file) = file else { continue };
            let (group, mask) = (self.group.as_raw_fd(), libc::FAN_OPEN_EXEC_PERM);
            let no_path = std::ptr::null();
            // SAFETY: both descriptors are open, and without a path the call marks the file itself.
            checked(unsafe {
                libc::fanotify_mark(group, libc::FAN_MARK_ADD, mask, file.as_raw_fd(), no_path)
            })?;
            marked += 1;
        }
        Ok(marked)
    }

    /// Leaves the terminal's signals behind, and bprobe's files, whose copies would keep probes alive.
    fn leave_parent(&self) {
        let _ = setsid();
        let _ = rustix::thread::set_name(c"bprobe-gate");
        let mut kept = [self.group.as_raw_fd(), self.line.as_raw_fd(), self.root.as_raw_fd()];
        kept.sort_unstable();
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let limit = limit.and_then(|it| i32::try_from(it).ok()).unwrap_or(i32::MAX);
        let mut first = 0;
        for end in kept.into_iter().chain([limit]) {
            // SAFETY: the owners of these descriptors never run in this process.
            unsafe {
                if first < end && libc::syscall(libc::SYS_close_range, first, end - 1, 0) != 0 {
                    (first..end).for_each(|file| _ = libc::close(file));
                }
            }
            first = end.saturating_add(1);
        }
        // SAFETY: zeros are a valid set, which the first call fills and the second only reads.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::sigprocmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
        }
    }

    /// Returns when bprobe has ended, or on any failure.
    fn serve(&self) -> Option<()> {
        let (mut owed, mut marked) = (0, Instant::now());
        loop {
            let [has_execs, has_answers] =
                wait([self.group.as_fd(), self.line.as_fd()], MARK_PERIOD)?;
            if has_answers {
                owed = self.hear(owed)?;
            }
            if has_execs {
                let (events, count) = self.read_events()?;
                if owed == 0 {
                    owed = self.hold(count)?;
                }
                events.iter().take(count).try_for_each(|event| self.allow(event))?;
            }
            if marked.elapsed() >= MARK_PERIOD {
                let _ = self.mark();
                marked = Instant::now();
            }
        }
    }

    /// Tells bprobe of some execs, and waits. Returns how many answers it owes at the deadline.
    fn hold(&self, count: usize) -> Option<usize> {
        (&self.line).write_all([0; BATCH].get(..count)?).ok()?;
        let (start, mut owed) = (Instant::now(), count);
        let time_left = || self.deadline.saturating_sub(start.elapsed());
        while owed > 0 && wait([self.line.as_fd()], time_left())? == [true] {
            owed = self.hear(owed)?;
        }
        Some(owed)
    }

    fn hear(&self, owed: usize) -> Option<usize> {
        let count = (&self.line).read(&mut [0; BATCH]).ok().filter(|count| *count > 0)?;
        Some(owed.saturating_sub(count))
    }

    fn read_events(&self) -> Option<([libc::fanotify_event_metadata; BATCH], usize)> {
        // SAFETY: an event is plain integers, and the kernel writes no more than the array's size.
        let (events, size) = unsafe {
            let mut events: [libc::fanotify_event_metadata; BATCH] = std::mem::zeroed();
            let room = size_of_val(&events);
            let size = libc::read(self.group.as_raw_fd(), events.as_mut_ptr().cast(), room);
            (events, size)
        };
        match usize::try_from(size) {
            Ok(size) => Some((events, size / size_of::<libc::fanotify_event_metadata>())),
            // A task that is killed takes its event with it.
            Err(_) if io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock => {
                Some((events, 0))
            }
            Err(_) => None,
        }
    }

    fn allow(&self, event: &libc::fanotify_event_metadata) -> Option<()> {
        let response = [event.fd.cast_unsigned(), libc::FAN_ALLOW];
        let written = rustix::io::write(&self.group, bytemuck::bytes_of(&response));
        // SAFETY: the kernel opened this descriptor for the event, and nothing else owns it.
        unsafe { libc::close(event.fd) };
        matches!(written, Ok(_) | Err(Errno::NOENT)).then_some(())
    }
}

/// Which of the files can be read, or have been closed.
fn wait<const N: usize>(files: [BorrowedFd<'_>; N], limit: Duration) -> Option<[bool; N]> {
    let mut files = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
    let limit = Timespec::try_from(limit).ok()?;
    rustix::io::retry_on_intr(|| poll(&mut files, Some(&limit))).ok()?;
    Some(files.map(|file| !file.revents().is_empty()))
}

#[cfg(test)]
mod tests {
    use std::process::{Child, Command};

    use super::*;

    fn gated_program(deadline: Duration) -> (ExecGate, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        std::fs::copy("/bin/true", folder.path().join("program")).unwrap();
        let root = std::fs::File::open(folder.path()).unwrap().into();
        let paths = [c"missing".to_owned(), c"program".to_owned()];
        (ExecGate::open(root, &paths, deadline).unwrap(), folder)
    }

    /// A shell does the exec, since `spawn` itself waits for one.
    fn start(folder: &tempfile::TempDir) -> Child {
        Command::new("sh").args(["-c", "exec ./program"]).current_dir(folder).spawn().unwrap()
    }

    fn next_arrivals(gate: &ExecGate) -> Vec<Held> {
        assert_eq!(wait([gate.line.as_fd()], Duration::from_secs(60)), Some([true]));
        gate.arrivals().unwrap()
    }

    #[test]
    #[ignore = "needs a guest"]
    fn an_exec_waits_until_it_is_let_go_or_the_gate_ends() {
        let (gate, folder) = gated_program(Duration::from_secs(3600));
        assert!(gate.arrivals().unwrap().is_empty());
        let mut first = start(&folder);
        let held = next_arrivals(&gate);
        assert_eq!(held.len(), 1);
        let program = std::fs::read_link(format!("/proc/{}/exe", first.id())).unwrap();
        assert!(!program.ends_with("program"));
        drop(held);
        assert!(first.wait().unwrap().success());

        let mut second = start(&folder);
        let _held = next_arrivals(&gate);
        drop(gate);
        assert!(second.wait().unwrap().success());
    }

    #[test]
    #[ignore = "needs a guest"]
    fn past_the_deadline_nothing_is_held_until_bprobe_answers() {
        let (gate, folder) = gated_program(Duration::from_millis(10));
        for _ in 0..3 {
            assert!(start(&folder).wait().unwrap().success());
        }
        assert_eq!(gate.arrivals().unwrap().len(), 1);
        assert!(start(&folder).wait().unwrap().success());
        assert_eq!(gate.arrivals().unwrap().len(), 1);
    }
}
