//! The name, owner and descent of each thread, and whether its hits are in scope. A hit's record has
//! only the ids, so the rest is read from `/proc` once and then follows perf's records of changes.
//!
//! Those records can be lost, to a full ring or on a CPU that has only just come online. `/proc` then
//! fills the gaps, and a hit that still can't be placed in or out of the scope counts as missed.

use std::fs;
use std::path::Path;

use probe_common::eval::{COMM_SIZE, padded_comm};
use probe_common::plan::Scoping;
use probe_host::processes::{ProcessTable, TaskState};
use probe_host::sys::clock::now;
use probe_host::sys::in_first_pid_namespace;
use probe_host::sys::perf_record::{Record, RecordKind, TaskId};
use probe_host::sys::{status, tasks};
use rustc_hash::FxHashMap;

use crate::Scope;

/// Reused pids could make a chain of parents go round.
const LONGEST_LINEAGE: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Task {
    /// `None` outside our pid namespace.
    pub(super) id: Option<TaskId>,
    pub(super) comm: Option<[u8; COMM_SIZE]>,
    /// The real uid and gid.
    pub(super) owner: Option<(u32, u32)>,
    descent: Descent,
}

impl TaskState for Task {
    const IS_PER_THREAD: bool = true;

    fn after_exec(&self) -> Self {
        *self
    }
}

/// Whether a task is COMMAND or descends from it, or with `--children` from one of the pids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Descent {
    #[default]
    Stranger,
    Member,
    /// Its fork went unreported, and it has ended or lost its parent since.
    Unknown,
}

pub(super) struct Tasks {
    pub(super) scope: Scope,
    own_pid: u32,
    sees_all: bool,
    threads: ProcessTable<Task>,
    /// Where descent matters, that of the processes that were there at the start.
    elders: Option<FxHashMap<u32, Descent>>,
    /// `None` if `/proc` need not be read at all. Otherwise, whether owners are read besides names.
    reads_owners: Option<bool>,
    has_lost_records: bool,
    must_reread: bool,
    /// A reading of `/proc`, with its time. It says nothing about the hits before that.
    reading: Option<(u64, Vec<Task>)>,
}

impl Tasks {
    pub(super) fn new(scope: Scope) -> Self {
        Self {
            scope,
            own_pid: std::process::id(),
            sees_all: in_first_pid_namespace(),
            threads: ProcessTable::default(),
            elders: None,
            reads_owners: None,
            has_lost_records: false,
            must_reread: false,
            reading: None,
        }
    }

    /// Reads the threads that live now. Their owners are worth knowing only if changes are followed.
    pub(super) fn read_proc(&mut self, with_owners: bool) {
        if self.reads_owners.replace(with_owners) != Some(with_owners) {
            self.reading = Some((now(), living_threads(with_owners)));
        }
    }

    /// Call it once forks are reported, and before COMMAND runs.
    pub(super) fn list_elders(&mut self) {
        if self.scope.command.is_none() && !self.scope.children {
            return;
        }
        let mut elders =
            FxHashMap::from_iter(tasks::processes().into_iter().map(|it| (it, Descent::Stranger)));
        if let Some(pids) = self.scope.pids.clone().filter(|_| self.scope.children) {
            elders
                .extend(tasks::with_descendants(pids).into_iter().map(|it| (it, Descent::Member)));
        }
        self.elders = Some(elders);
    }

    /// After lost records, a name or an owner may be out of date, and COMMAND may have started.
    pub(super) fn note_lost_records(&mut self) {
        self.threads.states_mut().for_each(|task| (task.comm, task.owner) = (None, None));
        (self.has_lost_records, self.must_reread) = (true, true);
    }

    pub(super) fn reread_if_outdated(&mut self) {
        if self.reading.is_none() && std::mem::take(&mut self.must_reread) {
            self.reading = self.reads_owners.map(|owners| (now(), living_threads(owners)));
        }
    }

    /// Says that all records before `time` have been read. Threads that had ended by then can be
    /// forgotten, and a reading of `/proc` from before then applies.
    pub(super) fn advance_to(&mut self, time: u64) {
        if self.threads.is_sweep_due() {
            self.threads.sweep(time, |_| false);
        }
        let Some((_, threads)) = self.reading.take_if(|(read_at, _)| *read_at <= time) else {
            return;
        };
        for read in threads {
            if let Some(task) = read.id.map(|id| self.entry(id)) {
                (task.comm, task.owner) = (task.comm.or(read.comm), task.owner.or(read.owner));
            }
        }
    }

    /// Makes sure that a hit's task has been placed in or out of COMMAND.
    pub(super) fn meet(&mut self, id: TaskId) {
        if self.elders.is_some() && is_visible(id) {
            self.entry(id);
        }
    }

    fn entry(&mut self, id: TaskId) -> &mut Task {
        let descent = match self.threads.get(id.tid) {
            _ if self.has_lost_records && self.scope.command == Some(id.pid) => Descent::Member,
            Some(task) => task.descent,
            None => self.descent_of(id.pid),
        };
        let task = &mut self.threads.entry(id.tid).state;
        (task.id, task.descent) = (Some(id), descent);
        task
    }

    /// Goes up from a process to the first that is known.
    fn descent_of(&self, pid: u32) -> Descent {
        let Some(elders) = &self.elders else { return Descent::Stranger };
        let known = |pid| match self.threads.get(pid) {
            Some(task) => Some(task.descent),
            None => elders.get(&pid).copied(),
        };
        if self.scope.command == Some(pid) {
            return known(pid).unwrap_or(Descent::Stranger);
        }
        // An orphan goes to init, which tells nothing about its descent.
        let line = std::iter::successors(Some(pid), |pid| read_parent(*pid).filter(|it| *it > 1));
        let descent =
            |pid| if self.scope.command == Some(pid) { Some(Descent::Member) } else { known(pid) };
        line.take(LONGEST_LINEAGE).find_map(descent).unwrap_or(Descent::Unknown)
    }

    pub(super) fn follow(&mut self, record: &Record<'_>) {
        let id = record.task;
        if !is_visible(id) {
            return;
        }
        match record.kind {
            RecordKind::Fork { parent } => {
                self.meet(parent);
                self.threads.follow(record);
                let child = &mut self.threads.entry(id.tid).state;
                child.id = Some(id);
                // COMMAND forks only after its exec, whose record may be lost.
                if self.scope.command == Some(parent.pid) {
                    child.descent = Descent::Member;
                }
            }
            RecordKind::Comm { name, exec } => {
                let starts_command = exec && self.scope.command == Some(id.pid);
                let task = self.entry(id);
                task.comm = Some(padded_comm(name));
                if starts_command {
                    task.descent = Descent::Member;
                }
                self.threads.follow(record);
            }
            _ => {}
        }
    }

    pub(super) fn set_owner(&mut self, id: TaskId, uid: u32, gid: u32) {
        if is_visible(id) {
            self.entry(id).owner = Some((uid, gid));
        }
    }

    /// The task of a hit. `kernel_tid` is its id in the first pid namespace, where the record has that.
    pub(super) fn get(&self, id: TaskId, kernel_tid: Option<u32>, cpu: u32) -> Task {
        let known = |tid| self.threads.get(tid).copied().unwrap_or_default();
        if is_visible(id) {
            Task { id: Some(id), ..known(id.tid) }
        } else if id.tid == 0 && (self.sees_all || kernel_tid == Some(0)) {
            let comm = Some(padded_comm(format!("swapper/{cpu}").as_bytes()));
            Task { id: Some(id), comm, owner: Some((0, 0)), ..Task::default() }
        } else {
            kernel_tid.filter(|_| self.sees_all).map(known).unwrap_or_default()
        }
    }

    /// Whether a hit is in scope; `None` if lost records leave that open. The cgroup is left to the
    /// kernel. An interrupt is not our own work, even if it finds us.
    pub(super) fn admits(&self, task: &Task, scoping: Scoping, in_interrupt: bool) -> Option<bool> {
        if scoping == Scoping::Everyone {
            return Some(true);
        }
        let Scope { pids, children, uid, comm, command, .. } = &self.scope;
        let pid = task.id.map(|id| id.pid);
        let is_own = pid == Some(self.own_pid) && !in_interrupt;
        let or_open = |known: Option<bool>| {
            known.or((!self.has_lost_records || pid.is_none()).then_some(false))
        };
        let pids = pids.as_ref().filter(|_| !children);
        let by_descent = *children || (command.is_some() && scoping == Scoping::Scoped);
        let conditions = [
            Some(!is_own || scoping == Scoping::BeyondCommandWithOwn),
            Some(pids.is_none_or(|pids| pid.is_some_and(|pid| pids.contains(&pid)))),
            uid.map_or(Some(true), |uid| or_open(task.owner.map(|owner| owner.0 == uid))),
            comm.as_ref().map_or(Some(true), |comm| {
                or_open(task.comm.map(|own| own == padded_comm(comm.as_bytes())))
            }),
            match task.descent {
                _ if !by_descent => Some(true),
                Descent::Unknown => None,
                descent => Some(descent == Descent::Member),
            },
        ];
        if conditions.contains(&Some(false)) {
            Some(false)
        } else {
            (!conditions.contains(&None)).then_some(true)
        }
    }
}

fn living_threads(with_owners: bool) -> Vec<Task> {
    let read = |pid, tid| {
        let thread = Path::new("/proc").join(format!("{pid}/task/{tid}"));
        let comm = fs::read(thread.join("comm")).ok().map(|line| own_name(&line));
        let owner = with_owners.then(|| read_owner(&thread)).flatten();
        Task { id: Some(TaskId { pid, tid }), comm, owner, ..Task::default() }
    };
    let of_process = |pid| tasks::threads(pid).into_iter().map(move |tid| read(pid, tid));
    tasks::processes().into_iter().flat_map(of_process).collect()
}

pub(super) fn is_visible(id: TaskId) -> bool {
    !matches!(id.tid, 0 | u32::MAX) && id.pid != u32::MAX
}

/// `/proc` adds a newline to a name, and to a kernel worker's also what it works on.
fn own_name(line: &[u8]) -> [u8; COMM_SIZE] {
    let name = line.strip_suffix(b"\n").unwrap_or(line);
    let is_worker = name.starts_with(b"kworker/") && name.contains(&b':');
    padded_comm(name.split(|byte| is_worker && b"-+".contains(byte)).next().unwrap_or(name))
}

fn read_owner(thread: &Path) -> Option<(u32, u32)> {
    let status = fs::read(thread.join("status")).ok()?;
    status::number_in(&status, "Uid:").zip(status::number_in(&status, "Gid:"))
}

fn read_parent(pid: u32) -> Option<u32> {
    status::number_of(pid, "PPid:")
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
        let admits = |pid: &u32| {
            tasks.admits(&tasks.get(process(*pid), None, 0), scoping, false) == Some(true)
        };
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
    fn a_task_whose_fork_was_lost_is_placed_by_its_parent_or_left_open() {
        let mut tasks = Tasks::new(Scope { command: Some(std::process::id()), ..Scope::default() });
        tasks.list_elders();
        let mut child =
            std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let verdicts = [child.id(), 1, 5_000_001].map(|pid| {
            tasks.meet(process(pid));
            tasks.admits(&tasks.get(process(pid), None, 0), Scoping::Scoped, false)
        });
        child.wait().unwrap();
        assert_eq!(verdicts, [Some(true), Some(false), None]);
    }

    #[test]
    fn after_lost_records_a_name_is_open_until_proc_is_read_again() {
        let own = own_name(&fs::read("/proc/self/comm").unwrap());
        let comm = String::from_utf8_lossy(probe_common::record::until_nul(&own)).into_owned();
        let mut tasks = Tasks::new(Scope { comm: Some(comm), ..Scope::default() });
        let verdict = |tasks: &Tasks| {
            let task = tasks.get(process(std::process::id()), None, 0);
            tasks.admits(&task, Scoping::BeyondCommandWithOwn, false)
        };
        tasks.read_proc(false);
        tasks.advance_to(now());
        tasks.note_lost_records();
        tasks.reread_if_outdated();
        tasks.advance_to(0);
        assert_eq!(verdict(&tasks), None);
        tasks.advance_to(now());
        assert_eq!(verdict(&tasks), Some(true));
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
