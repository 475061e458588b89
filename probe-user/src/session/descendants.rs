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
        let parent_of = |pid| status::number_of(pid, "PPid:");
        let mut children: BTreeMap<Option<u32>, Vec<u32>> = BTreeMap::new();
        for pid in tasks::processes() {
            children.entry(parent_of(pid)).or_default().push(pid);
        }
        let mut parents = vec![root];
        while let Some(parent) = parents.pop() {
            for child in children.remove(&Some(parent)).unwrap_or_default() {
                let pidfd = Pid::from_raw(child.cast_signed())
                    .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
                // The pid may have changed hands since it was listed.
                if let Some(pidfd) = pidfd.filter(|_| parent_of(child) == Some(parent)) {
                    self.0.insert(child, pidfd);
                    parents.push(child);
                }
            }
        }
    }

    pub(super) fn signal(&self, signal: Signal) {
        // This fails for one that has ended, or that belongs to another user by now.
        self.0.values().for_each(|pidfd| _ = pidfd_send_signal(pidfd, signal));
    }
}
