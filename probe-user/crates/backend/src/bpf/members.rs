//! The pids and the containers that the scope's maps hold.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use probe_host::sys::bpf_map::RawMap;
use probe_host::sys::tasks;

use crate::Scope;

/// Far less than the kernel takes to hand out all other pids and come back to one.
const CHECK_PERIOD: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Members {
    /// Those of the scope's pids that still live, and their descendants from before the run.
    pub(super) pids: BTreeSet<u32>,
    last_check: Option<Instant>,
    containers: BTreeSet<u64>,
}

impl Members {
    pub(super) fn of(scope: &Scope) -> Self {
        let mut members = Self::default();
        members.list_pids(scope);
        members
    }

    pub(super) fn list_pids(&mut self, scope: &Scope) {
        let pids = scope.pids.clone().unwrap_or_default();
        self.pids = if scope.children { tasks::with_descendants(pids) } else { pids };
    }

    /// Forgets the processes that have ended, since a stranger may get the pid. Tells if there were any.
    pub(super) fn forget_ended(&mut self) -> bool {
        if self.last_check.is_some_and(|time| time.elapsed() < CHECK_PERIOD) {
            return false;
        }
        self.last_check = Some(Instant::now());
        self.pids.extract_if(.., |pid| !tasks::exists(*pid)).count() > 0
    }

    /// Changes only the rows that differ, so that the other containers lose no hit meanwhile.
    pub(super) fn set_containers(&mut self, map: &RawMap, ids: &BTreeSet<u64>) -> io::Result<()> {
        for id in self.containers.difference(ids) {
            map.remove(&id.to_ne_bytes())?;
        }
        for id in ids.difference(&self.containers) {
            map.add_if_room(&id.to_ne_bytes(), &mut [0; 8])?;
        }
        self.containers.clone_from(ids);
        Ok(())
    }
}
