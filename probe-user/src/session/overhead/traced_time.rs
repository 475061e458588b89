//! The CPU time that a scope's tasks use, while processes and containers come and go.

use std::collections::BTreeMap;
use std::path::PathBuf;

use probe_backend::Scope;
use probe_host::sys::cpu_time::CpuTime;
use probe_host::sys::{cgroups, tasks};

/// By a process's or a cgroup's id, its own time and that of its ended children.
type Readings = BTreeMap<u64, [CpuTime; 2]>;

#[derive(Default)]
pub(super) struct TracedTime {
    last: Readings,
    /// The folders of the scope's containers. Finding one takes a walk through all cgroups.
    folders: BTreeMap<u64, Option<PathBuf>>,
}

impl TracedTime {
    /// The time used since the last call.
    pub(super) fn gain(&mut self, scope: &Scope) -> CpuTime {
        let now = self.read(scope);
        let gained = gain(&self.last, &now);
        self.last = now;
        gained
    }

    fn read(&mut self, scope: &Scope) -> Readings {
        let alone = |id, time: Option<CpuTime>| Some((id, [time?, CpuTime::default()]));
        if scope.pids.is_some() || scope.command.is_some() {
            return self.read_processes(scope);
        }
        let Some(containers) = &scope.containers else {
            let time = scope.cgroup.as_deref().map_or_else(CpuTime::of_machine, CpuTime::of_cgroup);
            return alone(0, time).into_iter().collect();
        };
        self.folders.retain(|id, _| containers.contains(id));
        let read = |id: &u64| {
            let find = || cgroups::folder(&PathBuf::from("/").join(cgroups::path_of(*id)?));
            alone(*id, CpuTime::of_cgroup(self.folders.entry(*id).or_insert_with(find).as_ref()?))
        };
        containers.iter().filter_map(read).collect()
    }

    fn read_processes(&self, scope: &Scope) -> Readings {
        let roots = scope.pids.iter().flatten().chain(&scope.command).copied();
        let has_children = scope.children || scope.command.is_some();
        // An orphan is still traced, though no longer below a root.
        let known = self.last.keys().map(|pid| *pid as u32);
        let pids = if has_children {
            tasks::with_descendants(roots.chain(known))
        } else {
            roots.collect()
        };
        let read = |pid: u32| {
            let [own, ended] = CpuTime::of_process(pid)?;
            Some((pid.into(), [own, if has_children { ended } else { CpuTime::default() }]))
        };
        pids.into_iter().filter_map(read).collect()
    }
}

/// A process that ends hands its time to the parent that waits for it, so the sum over a family
/// grows by what the family has used. If nobody waits, the sum drops, and only the living count.
fn gain(before: &Readings, now: &Readings) -> CpuTime {
    let sum = |readings: &Readings| readings.values().flatten().copied().sum::<CpuTime>();
    let own_before = |id| before.get(id).map_or_else(CpuTime::default, |[own, _]| *own);
    let of_living = now.iter().map(|(id, [own, _])| *own - own_before(id)).sum();
    std::cmp::max_by_key(sum(now) - sum(before), of_living, |time| time.total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_counts_once_whether_or_not_it_is_waited_for() {
        let readings = |all: &[(u64, [u64; 2])]| {
            let time = |total| CpuTime { total, system: 0 };
            Readings::from_iter(all.iter().map(|(pid, times)| (*pid, times.map(time))))
        };
        let before = readings(&[(1, [10, 0]), (2, [50, 0])]);
        let gained = |now| gain(&before, &readings(now)).total;
        assert_eq!(gained(&[(1, [11, 0]), (2, [52, 0]), (3, [4, 0])]), 7);
        assert_eq!(gained(&[(1, [11, 55])]), 6);
        assert_eq!(gained(&[(1, [13, 0])]), 3);
    }
}
