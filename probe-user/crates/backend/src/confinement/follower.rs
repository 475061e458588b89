//! Follows the tasks of a scope, and mends the two gaps in perf's inheritance.
//!
//! 1. At a switch between two tasks whose events are copies of each other, the kernel swaps the
//!    two sets, but not their targets (`perf_event_context_sched_out`). When one task then exits,
//!    it takes the other's events along, and the other loses its breakpoints. A *guard* is a dummy
//!    event that prevents the swap. Since Linux 6.12 one that is inherited does so. Before that,
//!    each task needs one of its own, which is not inherited, before it forks.
//! 2. A task that execs a set-id program loses all its perf events (`begin_new_exec`).

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::io;

use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use probe_host::notice;
use probe_host::sys::clock::now;
use probe_host::sys::perf_event::{PerfEvent, counter, dummy};
use probe_host::sys::perf_record::{Record, RecordKind, TaskId};
use probe_host::sys::watcher::Listener;
use probe_host::sys::{is_withheld, tasks};

use super::{Heirs, Root, ignore_if_ended, opens};

/// The flag in `/proc/PID/stat` of a task that is on its way out.
const PF_EXITING: u32 = 4;
const TOO_FAST: &str = "tasks started and ended faster than bprobe could follow them";

pub(super) struct Follower {
    root: Root,
    heirs: Heirs,
    /// The guard that new tasks inherit, if the kernel has one.
    inherited_guard: Option<perf_event_attr>,
    /// The ids of the events in tracefs.
    event_ids: Vec<u64>,
    /// The processes that have the events, each with the threads that we saw start and not end.
    /// All but the root are removed with their last thread, since a stranger may get the pid.
    members: HashMap<u32, HashSet<u32>>,
    has_lost_records: bool,
    /// The root is COMMAND, and is still held.
    pub(super) awaits_exec: bool,
    /// The members that have started no thread since their exec.
    single_threaded: HashSet<u32>,
    /// By thread.
    guards: HashMap<u32, Guard>,
    /// Events that outlive their thread, since other tasks have inherited them.
    inherited: Vec<PerfEvent>,
    /// Some member has started a thread.
    pub(super) has_new_threads: bool,
    pub(super) has_gaps: bool,
}

struct Guard {
    since: u64,
    event: PerfEvent,
    /// The thread's own copy of each event of tracefs, which no swap can take away.
    pins: Vec<PerfEvent>,
}

impl Follower {
    pub(super) fn new(root: Root, heirs: Heirs) -> Self {
        let mut guard = heirs.apply(dummy());
        guard.sample_type = (perf::PERF_SAMPLE_READ | perf::PERF_SAMPLE_TID).into();
        let is_inherited = heirs != Heirs::None && !is_withheld("inherit_read") && opens(guard);
        Self {
            root,
            heirs,
            inherited_guard: is_inherited.then_some(guard),
            event_ids: Vec::new(),
            members: HashMap::from([(root.pid(), HashSet::new())]),
            has_lost_records: false,
            awaits_exec: matches!(root, Root::Command(_)),
            single_threaded: HashSet::new(),
            guards: HashMap::new(),
            inherited: Vec::new(),
            has_new_threads: false,
            has_gaps: false,
        }
    }

    /// Call it once forks are reported, so that no process falls between the two.
    pub(super) fn adopt_descendants(&mut self) {
        for pid in tasks::with_descendants([self.root.pid()]) {
            self.members.entry(pid).or_default().extend(tasks::threads(pid));
        }
    }

    pub(super) fn add_event(&mut self, id: u64) {
        if !self.event_ids.contains(&id) {
            self.event_ids.push(id);
        }
    }

    /// The processes on which a new event must be opened.
    pub(super) fn processes(&mut self) -> Vec<u32> {
        if let Root::Process(pid) = self.root {
            return vec![pid];
        }
        if self.has_lost_records {
            self.note_gap(TOO_FAST);
        }
        self.members.keys().copied().collect()
    }

    pub(super) fn guard(&mut self, thread: u32) -> io::Result<()> {
        if !self.guards.contains_key(&thread) {
            let attr = self.inherited_guard.unwrap_or_else(dummy);
            let event = PerfEvent::open(attr, Some(thread), None)?;
            self.guards.insert(thread, Guard { since: now(), event, pins: Vec::new() });
        }
        Ok(())
    }

    fn pin(&mut self, thread: u32) -> io::Result<()> {
        self.guard(thread)?;
        let Some(Guard { pins, .. }) = self.guards.get_mut(&thread) else { return Ok(()) };
        for id in &self.event_ids[pins.len()..] {
            pins.push(PerfEvent::open(counter(*id), Some(thread), None)?);
        }
        Ok(())
    }

    /// Without inheritance, a process keeps its breakpoints while one thread with the events lives.
    fn check_covered_without(&self, newcomer: u32) -> io::Result<()> {
        let mut others = self.guards.keys().filter(|thread| **thread != newcomer);
        let is_covered = self.event_ids.is_empty() || others.any(|thread| runs_on(*thread));
        if is_covered { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    /// Notes a gap unless one of these threads, which surely have the events, keeps the breakpoints in.
    pub(super) fn require_one_of(&mut self, threads: &[u32]) {
        if !threads.iter().any(|thread| runs_on(*thread)) {
            self.note_gap(TOO_FAST);
        }
    }

    fn forked(&mut self, parent: TaskId, child: TaskId, time: u64) {
        let is_thread = parent.pid == child.pid;
        if !self.members.contains_key(&parent.pid) || !(is_thread || self.heirs == Heirs::All) {
            self.members.remove(&child.pid);
            return;
        }
        self.members.entry(child.pid).or_default().insert(child.tid);
        self.has_new_threads |= is_thread;
        self.single_threaded.remove(&child.pid);
        if self.inherited_guard.is_some() {
            return;
        }
        let was_guarded = self.guards.get(&parent.tid).is_some_and(|guard| guard.since < time);
        let mended = match self.heirs {
            Heirs::None => self
                .pin(child.tid)
                .or_else(ignore_if_ended)
                .and_then(|()| self.check_covered_without(child.tid)),
            _ if was_guarded => self.guard(child.tid).or_else(ignore_if_ended),
            // The two may have swapped their events. If one has ended, the other has lost them.
            _ => self.pin(parent.tid).and(self.pin(child.tid)),
        };
        if mended.is_err() {
            self.note_gap(TOO_FAST);
        }
    }

    /// perf reports an exit for a set-id exec too, and for a main thread that another's exec replaces.
    fn exited(&mut self, task: TaskId) {
        // An inherited guard must stay open for the sake of its copies.
        if let Some(guard) =
            self.guards.remove(&task.tid).filter(|_| self.inherited_guard.is_some())
        {
            self.inherited.push(guard.event);
        }
        if !self.single_threaded.remove(&task.pid) || !runs_on(task.pid) {
            let threads = self.members.entry(task.pid).or_default();
            threads.remove(&task.tid);
            if threads.is_empty() && task.pid != self.root.pid() {
                self.members.remove(&task.pid);
            }
            return;
        }
        if self.root == Root::Process(task.pid) || !matches!(self.root, Root::Process(_)) {
            let pid = task.pid;
            self.note_gap(format!(
                "the kernel took its probes from process {pid}, which ran a set-id program"
            ));
            // The gap has been reported, so a failure to close it is ignored.
            let _ = self.guard(pid);
            let open =
                |id: &u64| PerfEvent::open(self.heirs.apply(counter(*id)), Some(pid), None).ok();
            self.inherited.extend(self.event_ids.iter().filter_map(open).collect::<Vec<_>>());
        }
    }

    fn note_gap(&mut self, cause: impl Display) {
        if !std::mem::replace(&mut self.has_gaps, true) {
            notice::warn(format_args!(
                "hits may be missed: {cause}; a trace of every process has no such gap"
            ));
        }
    }
}

impl Listener for Follower {
    fn hear(&mut self, record: &Record<'_>) {
        let task = record.task;
        match record.kind {
            RecordKind::Fork { parent } => self.forked(parent, task, record.time),
            RecordKind::Comm { exec: true, .. } if self.members.contains_key(&task.pid) => {
                self.awaits_exec = false;
                self.members.insert(task.pid, HashSet::from([task.pid]));
                self.single_threaded.insert(task.pid);
            }
            RecordKind::Exit if self.members.contains_key(&task.pid) => self.exited(task),
            RecordKind::Lost(_) if self.inherited_guard.is_none() => {
                self.note_gap(TOO_FAST);
            }
            RecordKind::Lost(_) => self.has_lost_records = true,
            _ => {}
        }
    }

    fn note_unwatched_cpu(&mut self) {
        self.note_gap("tasks ran on a CPU that came online before bprobe could follow them there");
    }
}

fn runs_on(pid: u32) -> bool {
    tasks::stat_fields(pid)
        .and_then(|fields| fields.get(6)?.parse::<u32>().ok())
        .is_some_and(|flags| flags & PF_EXITING == 0)
}
