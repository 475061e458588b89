//! What is known of each thread, and whether its hits are in scope. A record has only its ids, so
//! the rest is read from `/proc` once and then follows the kernel's word of forks and changes.

use std::collections::VecDeque;
use std::fs;
use std::path::Path;

use probe_common::eval::{COMM_SIZE, padded_comm};
use probe_common::plan::Scoping;
use rustc_hash::FxHashMap;

use crate::backend::Scope;
use crate::sys::in_first_pid_namespace;
use crate::sys::perf_record::{Record, RecordKind, TaskId};

/// A thread can still hit probes for a moment after its exit is reported.
const AFTERLIFE_NS: u64 = 10_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Task {
    /// `None` outside our pid namespace.
    pub(super) id: Option<TaskId>,
    pub(super) comm: Option<[u8; COMM_SIZE]>,
    /// The real uid and gid.
    pub(super) owner: Option<(u32, u32)>,
    in_command: bool,
    exit_time: Option<u64>,
}

pub(super) struct Tasks {
    scope: Scope,
    own_pid: u32,
    sees_all: bool,
    by_tid: FxHashMap<u32, Task>,
    exits: VecDeque<(u64, u32)>,
}

impl Tasks {
    pub(super) fn new(scope: Scope) -> Self {
        Self {
            scope,
            own_pid: std::process::id(),
            sees_all: in_first_pid_namespace(),
            by_tid: FxHashMap::default(),
            exits: VecDeque::new(),
        }
    }

    /// Reads the threads that live now. Their owners are worth knowing only if changes are followed.
    pub(super) fn read_proc(&mut self, with_owners: bool) {
        for (pid, process) in numbered_entries(Path::new("/proc")) {
            for (tid, thread) in numbered_entries(&process.join("task")) {
                let comm = fs::read(thread.join("comm")).ok().map(|line| own_name(&line));
                let owner = with_owners.then(|| read_owner(&thread)).flatten();
                let id = Some(TaskId { pid, tid });
                self.by_tid.insert(tid, Task { id, comm, owner, ..Task::default() });
            }
        }
    }

    /// After lost records, a name or an owner may be out of date.
    pub(super) fn doubt(&mut self) {
        self.by_tid.values_mut().for_each(|task| (task.comm, task.owner) = (None, None));
    }

    pub(super) fn follow(&mut self, record: &Record<'_>) {
        let id = record.task;
        if !is_visible(id) {
            return;
        }
        match record.kind {
            RecordKind::Fork { parent } => {
                let parent = self.by_tid.get(&parent.tid).copied().unwrap_or_default();
                self.by_tid.insert(id.tid, Task { id: Some(id), exit_time: None, ..parent });
            }
            RecordKind::Comm { name, exec } => {
                let task = self.by_tid.entry(id.tid).or_default();
                task.comm = Some(padded_comm(name));
                if exec {
                    task.in_command |= self.scope.command == Some(id.pid);
                    // A thread that execs takes over the id of its process's first, which has exited.
                    task.exit_time = None;
                }
            }
            RecordKind::Exit => self.bury(id.tid, record.time),
            _ => {}
        }
    }

    pub(super) fn set_owner(&mut self, id: TaskId, uid: u32, gid: u32) {
        if is_visible(id) {
            self.by_tid.entry(id.tid).or_default().owner = Some((uid, gid));
        }
    }

    fn bury(&mut self, tid: u32, time: u64) {
        self.by_tid.entry(tid).or_default().exit_time = Some(time);
        self.exits.push_back((time, tid));
        let is_over = |exit: &mut (u64, u32)| time.saturating_sub(exit.0) > AFTERLIFE_NS;
        while let Some((exit_time, tid)) = self.exits.pop_front_if(is_over) {
            if self.by_tid.get(&tid).is_some_and(|task| task.exit_time == Some(exit_time)) {
                self.by_tid.remove(&tid);
            }
        }
    }

    /// The task of a hit. `kernel_tid` is its id in the first pid namespace, where the record has that.
    pub(super) fn get(&self, id: TaskId, kernel_tid: Option<u32>, cpu: u32) -> Task {
        let known = |tid| self.by_tid.get(&tid).copied().unwrap_or_default();
        if is_visible(id) {
            Task { id: Some(id), ..known(id.tid) }
        } else if id.tid == 0 && (self.sees_all || kernel_tid == Some(0)) {
            let comm = Some(padded_comm(format!("swapper/{cpu}").as_bytes()));
            Task { id: Some(id), comm, owner: Some((0, 0)), ..Task::default() }
        } else {
            kernel_tid.filter(|_| self.sees_all).map(known).unwrap_or_default()
        }
    }

    /// The cgroup is left to the kernel. An interrupt is not our own work, even if it finds us.
    pub(super) fn admits(&self, task: &Task, scoping: Scoping, in_interrupt: bool) -> bool {
        let pid = task.id.map(|id| id.pid);
        let is_own = pid == Some(self.own_pid) && !in_interrupt;
        let is_wanted = || {
            let Scope { pid: process, uid, comm, .. } = &self.scope;
            process.is_none_or(|process| pid == Some(process))
                && uid.is_none_or(|uid| task.owner.is_some_and(|owner| owner.0 == uid))
                && comm.as_ref().is_none_or(|comm| task.comm == Some(padded_comm(comm.as_bytes())))
        };
        match scoping {
            Scoping::Everyone => true,
            Scoping::BeyondCommandWithOwn => is_wanted(),
            Scoping::BeyondCommand => !is_own && is_wanted(),
            Scoping::Scoped => {
                (self.scope.command.is_none() || task.in_command) && !is_own && is_wanted()
            }
        }
    }
}

pub(super) fn is_visible(id: TaskId) -> bool {
    !matches!(id.tid, 0 | u32::MAX) && id.pid != u32::MAX
}

fn numbered_entries(directory: &Path) -> impl Iterator<Item = (u32, std::path::PathBuf)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

/// `/proc` adds a newline to a name, and to a kernel worker's also what it works on.
fn own_name(line: &[u8]) -> [u8; COMM_SIZE] {
    let name = line.strip_suffix(b"\n").unwrap_or(line);
    let is_worker = name.starts_with(b"kworker/") && name.contains(&b':');
    padded_comm(name.split(|byte| is_worker && b"-+".contains(byte)).next().unwrap_or(name))
}

fn read_owner(thread: &Path) -> Option<(u32, u32)> {
    let status = fs::read(thread.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let real = |key: &str| {
        let ids = status.lines().find_map(|line| line.strip_prefix(key))?;
        ids.split_whitespace().next()?.parse().ok()
    };
    real("Uid:").zip(real("Gid:"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn process(pid: u32) -> TaskId {
        TaskId { pid, tid: pid }
    }

    fn tell(tasks: &mut Tasks, pid: u32, kind: RecordKind<'_>) {
        tasks.follow(&Record { time: 0, cpu: 0, lane: 0, task: process(pid), kind });
    }

    fn admitted(tasks: &Tasks, scoping: Scoping) -> Vec<u32> {
        let admits = |pid: &u32| tasks.admits(&tasks.get(process(*pid), None, 0), scoping, false);
        (5_000_001..=5_000_004).filter(admits).map(|pid| pid % 10).collect()
    }

    #[test]
    fn a_command_counts_from_its_exec_on_with_its_descendants() {
        let mut tasks = Tasks::new(Scope { command: Some(5_000_001), ..Scope::default() });
        assert!(admitted(&tasks, Scoping::Scoped).is_empty());
        tell(&mut tasks, 5_000_001, RecordKind::Comm { name: b"sh", exec: true });
        tell(&mut tasks, 5_000_002, RecordKind::Fork { parent: process(5_000_001) });
        tell(&mut tasks, 5_000_003, RecordKind::Fork { parent: process(5_000_004) });
        assert_eq!(admitted(&tasks, Scoping::Scoped), [1, 2]);
        assert_eq!(admitted(&tasks, Scoping::BeyondCommand), [1, 2, 3, 4]);

        tell(&mut tasks, 5_000_002, RecordKind::Exit);
        tell(&mut tasks, 5_000_002, RecordKind::Fork { parent: process(5_000_004) });
        assert_eq!(admitted(&tasks, Scoping::Scoped), [1], "a reused pid is a stranger");
    }

    #[test]
    fn names_and_owners_are_inherited_and_can_change() {
        let scope = Scope { uid: Some(7), comm: Some("worker".into()), ..Scope::default() };
        let mut tasks = Tasks::new(scope);
        tell(&mut tasks, 5_000_001, RecordKind::Comm { name: b"worker", exec: false });
        tasks.set_owner(process(5_000_001), 7, 7);
        for child in [5_000_002, 5_000_003, 5_000_004] {
            tell(&mut tasks, child, RecordKind::Fork { parent: process(5_000_001) });
        }
        tasks.set_owner(process(5_000_002), 8, 7);
        tell(&mut tasks, 5_000_003, RecordKind::Comm { name: b"other", exec: true });
        assert_eq!(admitted(&tasks, Scoping::Scoped), [1, 4]);
    }
}
