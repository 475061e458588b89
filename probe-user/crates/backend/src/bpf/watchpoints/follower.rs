//! Keeps a watchpoint on one object in each process of a scope, wherever ASLR puts it.
//!
//! The watchpoint is set as a process maps the object's file, and new tasks inherit it. The kernel
//! takes it away at an exec. Before Linux 5.13 it can't, and the handler skips the hits of such a
//! leftover by the address in the process's [`Seed`].

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use perf_event_open_sys::bindings::perf_event_attr;
use probe_common::arch::Arch;
use probe_common::plan::{ProgramAddress, Seed, Trust, UserCode};
use probe_host::notice;
use probe_host::sys::maps::{self, Mapping};
use probe_host::sys::perf_event::{PerfEvent, dummy, watchpoint};
use probe_host::sys::perf_record::{Record, RecordKind, TaskId};
use probe_host::sys::watcher::Listener;
use probe_host::sys::{is_withheld, tasks};

use super::rows::Rows;
use crate::bpf::counters::skipped_runs;
use crate::bpf::links::Missed;
use crate::confinement::Root;

/// How often the events are opened anew, in the hope that no thread starts meanwhile.
const MOST_TRIES: usize = 8;
const VDSO: &str = "[vdso]";

pub(super) struct Object {
    pub(super) code: UserCode,
    pub(super) address: ProgramAddress,
    pub(super) size: u32,
}

pub(super) struct Follower {
    root: Root,
    object: Object,
    program: OwnedFd,
    rows: Rows,
    /// The kernel has `remove_on_exec`, and `inherit_thread` which came with it.
    ends_at_exec: bool,
    has_vdso: bool,
    is_running: bool,
    processes: HashMap<u32, Process>,
    /// The hits of the events that have been closed.
    retired: u64,
    was_ever_set: bool,
    has_gaps: bool,
}

#[derive(Clone, Default)]
struct Process {
    /// Those that we saw start and not end.
    threads: HashSet<u32>,
    /// Its own, and those that it has inherited. Closing an event ends all of its copies, so it
    /// stays open for as long as any process has one.
    armings: Vec<Arc<Arming>>,
    /// Of the object; 0 while the file isn't mapped.
    address: u64,
    loader: Range<u64>,
    /// The kernel is still loading its program, and clears a part of `.bss` by writing to it.
    is_in_exec: bool,
    /// The file's code, if the watchpoint waits for the end of the exec.
    waiting: Option<Mapping>,
}

/// The events that were opened on the threads of one process.
struct Arming {
    address: u64,
    events: Vec<PerfEvent>,
}

impl Arming {
    fn hits(&self) -> Option<u64> {
        self.events.iter().map(|event| event.count().ok()).sum()
    }
}

impl Follower {
    pub(super) fn new(root: Root, object: Object, program: OwnedFd, rows: Rows) -> Self {
        let mut trial = dummy();
        trial.set_remove_on_exec(1);
        let own_code = maps::executable(std::process::id());
        Self {
            root,
            object,
            program,
            rows,
            ends_at_exec: !is_withheld("remove_on_exec")
                && PerfEvent::open(trial, Some(0), None).is_ok(),
            has_vdso: own_code.iter().any(|mapping| mapping.path.as_os_str() == VDSO),
            is_running: false,
            processes: HashMap::from([(root.pid(), Process::default())]),
            retired: 0,
            was_ever_set: false,
            has_gaps: false,
        }
    }

    /// Sets the watchpoint in a process that runs already.
    pub(super) fn start(&mut self) -> io::Result<()> {
        let (false, Root::Process(pid)) =
            (std::mem::replace(&mut self.is_running, true), self.root)
        else {
            return Ok(());
        };
        let code = maps::executable(pid);
        code.iter().for_each(|mapping| self.note_loader(pid, mapping));
        let Some(address) = code.iter().find_map(|mapping| self.address_by(mapping)) else {
            return Ok(());
        };
        let seed = self.arm(pid, address)?;
        let value = maps::read_memory(pid, address, self.object.size as usize).ok();
        self.rows.seed(pid, &Seed { value: value.map(|it| (Trust::Sampled, it)), ..seed });
        Ok(())
    }

    pub(super) fn stop(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_running) && !self.was_ever_set {
            let file = self.object.code.path.display();
            notice::note(format_args!(
                "no traced process loaded {file}, so nothing in it was watched"
            ));
        }
        self.armings().flat_map(|arming| &arming.events).try_for_each(PerfEvent::disable)
    }

    pub(super) fn missed(&self, counts_runs: bool) -> Missed {
        let live: Option<u64> = self.armings().map(Arming::hits).sum();
        skipped_runs(self.program.as_fd(), live.map(|live| live + self.retired), counts_runs)
            + Missed { counted: 0, maybe_more: self.has_gaps }
    }

    fn armings(&self) -> impl Iterator<Item = &Arming> {
        let mut seen = HashSet::new();
        let all = self.processes.values().flat_map(|process| &process.armings);
        all.filter(move |arming| seen.insert(Arc::as_ptr(arming))).map(Arc::as_ref)
    }

    fn address_by(&self, mapping: &Mapping) -> Option<u64> {
        let code = mapping.address_of(&self.object.code)?;
        Some(match &self.object.address {
            ProgramAddress::InFile { distance, .. } => code.wrapping_add(*distance),
            ProgramAddress::Absolute(address) => *address,
        })
    }

    /// Only glibc's loader is known by its name. musl's is the C library too, whose writes count.
    fn note_loader(&mut self, pid: u32, mapping: &Mapping) {
        let name = mapping.path.file_name().unwrap_or_default().as_encoded_bytes();
        if (name.starts_with(b"ld-linux") || name.starts_with(b"ld-2."))
            && self.address_by(mapping).is_none()
            && let Some(process) = self.processes.get_mut(&pid)
        {
            process.loader = mapping.range.clone();
        }
    }

    /// Gives the process a seed without a value, and the watchpoint unless it has one there.
    fn arm(&mut self, pid: u32, address: u64) -> io::Result<Seed> {
        self.was_ever_set = true;
        self.let_go(pid, |arming| arming.address != address && Arc::strong_count(arming) == 1);
        let process = self.processes.entry(pid).or_default();
        process.address = address;
        let seed = Seed { address, loader: process.loader.clone(), value: None };
        let is_armed = process.armings.iter().any(|arming| arming.address == address);
        self.rows.forget(pid);
        self.rows.seed(pid, &seed);
        if !is_armed {
            let events = self.open_on_all_threads(pid, address)?;
            events.iter().try_for_each(PerfEvent::enable)?;
            let arming = Arc::new(Arming { address, events });
            self.processes.entry(pid).or_default().armings.push(arming);
        }
        Ok(seed)
    }

    /// A thread that starts meanwhile may or may not inherit the events. To open them on it as well
    /// could show its writes twice, so all of them are opened again.
    fn open_on_all_threads(&mut self, pid: u32, address: u64) -> io::Result<Vec<PerfEvent>> {
        let mut events = Vec::new();
        for _ in 0..MOST_TRIES {
            events.clear();
            let threads = tasks::threads(pid);
            for thread in &threads {
                for piece in Arch::HOST.watched_pieces(address, self.object.size) {
                    let event = match PerfEvent::open(self.attr(piece), Some(*thread), None) {
                        Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => break,
                        event => event?,
                    };
                    event.set_program(self.program.as_fd())?;
                    events.push(event);
                }
            }
            if tasks::has_only_threads(pid, &threads) {
                return Ok(events);
            }
        }
        self.note_gap("threads started and ended faster than bprobe could follow them");
        Ok(events)
    }

    fn attr(&self, piece: Range<u64>) -> perf_event_attr {
        let mut attr = watchpoint(piece);
        attr.set_inherit(1);
        attr.set_remove_on_exec(self.ends_at_exec.into());
        attr.set_inherit_thread((self.ends_at_exec && !self.follows_children()).into());
        attr
    }

    fn follows_children(&self) -> bool {
        matches!(self.root, Root::Command(_))
    }

    /// Takes some armings from a process, and closes those that no other has.
    fn let_go(&mut self, pid: u32, is_over: impl Fn(&Arc<Arming>) -> bool) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let ended = process.armings.extract_if(.., |it| is_over(it)).filter_map(Arc::into_inner);
        self.retired += ended.filter_map(|arming| arming.hits()).sum::<u64>();
    }

    fn mapped(&mut self, task: TaskId, mapping: Mapping) {
        self.note_loader(task.pid, &mapping);
        let is_ours = self.address_by(&mapping).is_some();
        let Some(process) = self.processes.get_mut(&task.pid) else { return };
        // The vDSO is the last thing that an exec maps.
        process.is_in_exec &= mapping.path.as_os_str() != VDSO;
        if is_ours {
            process.waiting = Some(mapping);
        }
        if !process.is_in_exec
            && let Some(code) = process.waiting.take()
        {
            self.loaded(task, &code);
        }
    }

    fn loaded(&mut self, task: TaskId, code: &Mapping) {
        let Some(address) = self.address_by(code) else { return };
        let pid = task.pid;
        // `mprotect` is reported as a new mapping too.
        let is_again = self.processes.get(&pid).is_some_and(|process| process.address == address);
        let seed = match self.arm(pid, address) {
            Ok(seed) => seed,
            Err(cause) if cause.raw_os_error() == Some(libc::ENOSPC) => {
                return self.note_gap(format_args!("process {pid} has no free debug register"));
            }
            Err(cause) => return self.note_gap(format_args!("can't watch process {pid}: {cause}")),
        };
        match (maps::has_touched(task.tid, &code.range), &self.object.address) {
            (Ok(false), ProgramAddress::InFile { initial, .. }) => {
                let value = Some((Trust::Initial, initial.clone()));
                self.rows.seed(pid, &Seed { value, ..seed });
            }
            (Ok(false), ProgramAddress::Absolute(_)) => {}
            _ if is_again => {}
            _ => self.note_gap(format_args!("process {pid} ran on before its watchpoint was set")),
        }
    }

    fn forked(&mut self, parent: TaskId, child: TaskId) {
        let follows_children = self.follows_children();
        let Some(process) = self.processes.get_mut(&parent.pid) else { return };
        if parent.pid == child.pid {
            process.threads.insert(child.tid);
        } else if follows_children {
            let copy = Process { threads: HashSet::from([child.tid]), ..process.clone() };
            self.processes.insert(child.pid, copy);
            self.disown_leftovers(child.pid);
        }
    }

    fn executed(&mut self, pid: u32) {
        let ends_at_exec = self.ends_at_exec;
        self.let_go(pid, |arming| ends_at_exec || Arc::strong_count(arming) == 1);
        let Some(process) = self.processes.get_mut(&pid) else { return };
        *process = Process {
            threads: HashSet::from([pid]),
            armings: std::mem::take(&mut process.armings),
            is_in_exec: self.has_vdso,
            ..Process::default()
        };
        self.rows.forget(pid);
        self.disown_leftovers(pid);
    }

    /// Makes the handler skip the hits of watchpoints that are no longer on the object.
    fn disown_leftovers(&mut self, pid: u32) {
        if let Some(Process { armings, address, .. }) = self.processes.get(&pid)
            && armings.iter().any(|arming| arming.address != *address)
        {
            self.rows.seed(pid, &Seed { address: *address, ..Seed::default() });
        }
    }

    fn exited(&mut self, task: TaskId) {
        let Some(process) = self.processes.get_mut(&task.pid) else { return };
        process.threads.remove(&task.tid);
        // Not all the threads of the `-p` process are known.
        if process.threads.is_empty() && self.follows_children() {
            self.let_go(task.pid, |_| true);
            self.processes.remove(&task.pid);
            self.rows.forget(task.pid);
        }
    }

    fn note_gap(&mut self, cause: impl Display) {
        if !std::mem::replace(&mut self.has_gaps, true) {
            notice::warn(format_args!("writes may be missed: {cause}"));
        }
    }
}

impl Listener for Follower {
    fn hear(&mut self, record: &Record<'_>) {
        match record.kind {
            _ if !self.is_running => {}
            RecordKind::Fork { parent } => self.forked(parent, record.task),
            RecordKind::Comm { exec: true, .. } => self.executed(record.task.pid),
            RecordKind::Exit => self.exited(record.task),
            RecordKind::Mapping(it) => {
                let range = it.start..it.start.saturating_add(it.len);
                self.mapped(record.task, Mapping::new(range, it.file_offset, it.inode, it.path));
            }
            RecordKind::Lost(_) => {
                self.note_gap("tasks started and ended faster than bprobe could follow them");
            }
            _ => {}
        }
    }

    fn note_unwatched_cpu(&mut self) {
        self.note_gap("tasks ran on a CPU that came online before bprobe could follow them there");
    }
}
