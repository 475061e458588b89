//! The processes below COMMAND, which end with it when bprobe ends first.
//!
//! COMMAND shares bprobe's process group, so that the terminal serves it. A signal to that group
//! would also hit the rest of a pipeline, so the tree is read from `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;

use probe_host::sys::{status, tasks};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// Each has a pidfd, so that a later process with the same pid is never signalled.
#[derive(Default)]
pub(super) struct Descendants(BTreeMap<u32, OwnedFd>);

impl Descendants {
    /// Adds the processes that are below `root` now.
    pub(super) fn add_those_of(&mut self, root: u32) {
        // The `/proc` of another pid namespace has other numbers.
        if fs::read_link("/proc/self").ok() != Some(std::process::id().to_string().into()) {
            return;
        }
        let family = tasks::with_descendants([root]);
        let is_below = |pid| status::number_of(pid, "PPid:").is_some_and(|it| family.contains(&it));
        for &pid in family.iter().filter(|pid| **pid != root) {
            let pidfd = Pid::from_raw(pid.cast_signed())
                .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            // The pid may have changed hands since it was listed.
            self.0.extend(pidfd.filter(|_| is_below(pid)).map(|pidfd| (pid, pidfd)));
        }
    }

    pub(super) fn signal(&self, signal: Signal) {
        // This fails for one that has ended, or that belongs to another user by now.
        self.0.values().for_each(|pidfd| _ = pidfd_send_signal(pidfd, signal));
    }
}
