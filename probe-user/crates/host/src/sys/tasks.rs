//! Which processes and threads exist now.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use rustix::time::{ClockId, clock_gettime};

use super::status;

/// The kernel's `PID_MAX_LIMIT`. Every pid and thread id is below it.
pub const PID_LIMIT: u32 = probe_ebpf::maps::ScopeData::PID_LIMIT;

/// The place in [`stat_fields`] of the clock tick at which the task was forked.
const START_TIME: usize = 19;

pub fn processes() -> Vec<u32> {
    numbered_entries("/proc")
}

/// These processes and all that are below them now. bprobe and its COMMAND are never among the latter.
pub fn with_descendants(roots: impl IntoIterator<Item = u32>) -> BTreeSet<u32> {
    let mut children: BTreeMap<Option<u32>, Vec<u32>> = BTreeMap::new();
    for pid in processes().into_iter().filter(|pid| *pid != std::process::id()) {
        children.entry(status::number_of(pid, "PPid:")).or_default().push(pid);
    }
    let (mut found, mut unseen) = (BTreeSet::new(), Vec::from_iter(roots));
    while let Some(pid) = unseen.pop() {
        found.insert(pid);
        unseen.extend(children.remove(&Some(pid)).unwrap_or_default());
    }
    found
}

/// The processes that a process's main thread has started, without bprobe itself.
pub fn children(pid: u32) -> Vec<u32> {
    let listed = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    let listed = listed.unwrap_or_default();
    listed.split_whitespace().flat_map(str::parse).filter(|it| *it != std::process::id()).collect()
}

/// The ids of a process's threads, oldest first. The main thread is listed even after it has left.
pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// The fields of `/proc/PID/stat` after the task's name, which may hold any byte. The state is first.
pub fn stat_fields(id: u32) -> Option<Vec<String>> {
    let stat = std::fs::read(format!("/proc/{id}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    Some(stat.rsplit_once(')')?.1.split_whitespace().map(String::from).collect())
}

/// How long ago a task was forked.
pub fn age(id: u32) -> Option<Duration> {
    let ticks: u64 = stat_fields(id)?.get(START_TIME)?.parse().ok()?;
    let start = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?.checked_sub(start)
}

/// Whether the process that was forked at this clock tick still runs under this pid.
pub fn runs_since(pid: u32, tick: u64) -> bool {
    const THREADS: usize = 17;
    stat_fields(pid).is_some_and(|fields| {
        let is = |index: usize, text: &str| fields.get(index).is_some_and(|field| field == text);
        is(START_TIME, &tick.to_string()) && !(is(0, "Z") && is(THREADS, "1"))
    })
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Whether a process has just these threads. A listing alone can't tell, since it stops short where
/// a thread ends. So the kernel's count is read first, and then each thread must still be there.
pub fn has_only_threads(pid: u32, threads: &[u32]) -> bool {
    status::number_of(pid, "Threads:").is_some_and(|count| count as usize == threads.len())
        && threads.iter().all(|thread| Path::new(&format!("/proc/{pid}/task/{thread}")).exists())
}

/// Whether a process or thread has this id, if only as a zombie. Signal 0 is never delivered, and
/// unlike `/proc` it also finds the tasks that `hidepid` hides.
pub fn exists(id: u32) -> bool {
    let id = i32::try_from(id).ok().and_then(Pid::from_raw);
    id.is_some_and(|id| test_kill_process(id) != Err(Errno::SRCH))
}
