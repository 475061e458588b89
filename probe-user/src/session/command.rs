//! COMMAND: forked early so that it has a pid to trace, and released to exec once the probes are attached.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};

use probe_host::error::{Doing, Error, Result};
use probe_host::sys::child::hold_before_exec;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::descendants::Descendants;

/// How long COMMAND gets to end after its SIGTERM, so that its last output comes before the prompt.
const FAREWELL: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };

/// Dropping it ends the process. One that is still held never execs. A running one gets SIGTERM,
/// and so do its descendants.
pub(crate) struct HeldCommand {
    program: OsString,
    pid: Pid,
    gate: UnixStream,
    is_released: bool,
    /// Closes when the process has ended.
    ended: PipeReader,
    /// Spawns the process and waits for it without reaping it, so the pid stays ours to signal.
    parent: Option<JoinHandle<io::Result<Child>>>,
}

impl HeldCommand {
    /// Call this before any limit or signal disposition changes, since the child inherits them.
    pub(crate) fn spawn(words: &[OsString], stdout_to_stderr: bool) -> Result<Self> {
        let (program, arguments) =
            words.split_first().ok_or_else(|| Error::request("no COMMAND follows `--`"))?;
        let mut command = Command::new(program);
        command.args(arguments);
        if stdout_to_stderr {
            command.stdout(io::stderr());
        }
        Self::fork(command).doing(|| format!("start `{}`", program.display()))
    }

    fn fork(mut command: Command) -> io::Result<Self> {
        let program = command.get_program().to_owned();
        let (mut gate, childs_end) = UnixStream::pair()?;
        let (ended, running) = io::pipe()?;
        hold_before_exec(&mut command, childs_end, gate.as_raw_fd());
        // `spawn` returns only at the exec, so it needs a thread of its own. The thread is unnamed,
        // since the child would have that name as its comm until the exec.
        let parent = thread::Builder::new().spawn(move || {
            let _running = running;
            let child = command.spawn()?;
            drop(command);
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            retry_on_intr(|| waitid(WaitId::Pid(Pid::from_child(&child)), options))?;
            Ok(child)
        })?;
        let mut pid = [0; 4];
        match gate.read_exact(&mut pid).ok().and_then(|()| Pid::from_raw(i32::from_ne_bytes(pid))) {
            Some(pid) => {
                Ok(Self { program, pid, gate, is_released: false, ended, parent: Some(parent) })
            }
            None => Err(join(parent).err().unwrap_or_else(|| io::Error::other("it was killed"))),
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    pub(super) fn release(&mut self) {
        self.is_released = true;
        // This fails only if the process was killed while held, which `wait` tells.
        let _ = self.gate.write_all(&[1]);
    }

    /// Becomes readable when the process has ended.
    pub(super) fn end_signal(&self) -> BorrowedFd<'_> {
        self.ended.as_fd()
    }

    /// Its status as a shell gives it. An error carries the status for a failed exec.
    pub(super) fn wait(mut self) -> Result<u8> {
        let program = self.program.display();
        let child = self.parent.take().map_or(Err(io::ErrorKind::NotFound.into()), join);
        match child.and_then(|mut child| child.wait()) {
            Ok(status) => Ok(status.code().or(status.signal().map(|n| 128 + n)).unwrap_or(1) as u8),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(not_found(&self.program)),
            Err(cause) => Err(Error::with_status(126, format!("can't run `{program}`: {cause}"))),
        }
    }

    /// COMMAND gets the first chance to end its descendants in its own way.
    fn terminate(&self) {
        // A stopped process handles SIGTERM only after a SIGCONT.
        let signals = [Signal::TERM, Signal::CONT];
        let mut descendants = Descendants::default();
        descendants.add_those_of(self.pid());
        let _ = signals.map(|signal| kill_process(self.pid, signal));
        if !self.ends_within(&FAREWELL) {
            descendants.add_those_of(self.pid());
        }
        signals.into_iter().for_each(|signal| descendants.signal(signal));
    }

    fn ends_within(&self, time: &Timespec) -> bool {
        poll(&mut [PollFd::new(&self.ended, PollFlags::IN)], Some(time))
            .is_ok_and(|ready| ready > 0)
    }
}

impl Drop for HeldCommand {
    fn drop(&mut self) {
        let Some(parent) = self.parent.take() else { return };
        // Failures here mean that the process is gone already.
        let _ = self.gate.shutdown(Shutdown::Both);
        if self.is_released && !self.ends_within(&Timespec::default()) {
            self.terminate();
        }
        if self.ends_within(&FAREWELL) {
            let _ = join(parent).and_then(|mut child| child.wait());
        }
    }
}

pub(crate) fn not_found(program: &OsStr) -> Error {
    Error::with_status(127, format!("can't run `{}`: not found", program.display()))
        .hint("give its path, or put its directory on PATH")
}

fn join(parent: JoinHandle<io::Result<Child>>) -> io::Result<Child> {
    parent.join().unwrap_or_else(|_| Err(io::Error::other("its thread failed")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(words: &[&str]) -> HeldCommand {
        HeldCommand::spawn(&words.iter().map(Into::into).collect::<Vec<_>>(), false).unwrap()
    }

    fn status(words: &[&str]) -> u8 {
        let mut command = held(words);
        command.release();
        command.wait().unwrap_or_else(|error| error.exit_status())
    }

    #[test]
    fn statuses_are_a_shells() {
        assert_eq!(status(&["sh", "-c", "exit 7"]), 7);
        assert_eq!(status(&["sh", "-c", "kill -KILL $$"]), 137);
        assert_eq!(status(&["/no/such/program"]), 127);
        assert_eq!(status(&["/dev/null"]), 126);
    }

    #[test]
    fn it_runs_under_its_pid_and_only_when_released() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("pid");
        let words = ["sh", "-c", "printf $$ > \"$0\"", file.to_str().unwrap()];
        drop(held(&words));
        assert!(!file.exists());

        let mut command = held(&words);
        let pid = command.pid();
        command.release();
        assert_eq!(command.wait().unwrap(), 0);
        assert_eq!(std::fs::read_to_string(file).unwrap(), pid.to_string());
    }

    #[test]
    fn dropping_ends_a_running_command() {
        let mut command = held(&["sleep", "1000"]);
        let mut ended = command.ended.try_clone().unwrap();
        command.release();
        drop(command);
        assert_eq!(ended.read(&mut [0]).unwrap(), 0);
    }
}
