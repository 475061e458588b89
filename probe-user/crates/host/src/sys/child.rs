//! Holding a child between its fork and its exec.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, getpid, set_parent_process_death_signal};

/// Makes the child send its pid through `gate`, then wait there for one byte. If the gate closes
/// first, it exits without running. It gets SIGTERM when the thread that spawned it ends.
///
/// `parents_end` is the gate's other end, which must stay open until the pid has arrived.
pub fn hold_before_exec(command: &mut Command, mut gate: UnixStream, parents_end: RawFd) {
    let hold = move || -> io::Result<()> {
        // SAFETY: this is the child's own copy, whose owner never runs in the child.
        unsafe { libc::close(parents_end) };
        set_parent_process_death_signal(Some(Signal::TERM))?;
        let pid = getpid().as_raw_nonzero().get();
        if gate.write_all(&pid.to_ne_bytes()).and_then(|()| gate.read_exact(&mut [0])).is_err() {
            // SAFETY: `_exit` is async-signal-safe, and runs none of the parent's exit handlers.
            unsafe { libc::_exit(1) }
        }
        Ok(())
    };
    // SAFETY: the hook makes only async-signal-safe system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hold) };
}
