//! Takes the kernel's records one by one, and runs the handlers of their sites.

use std::io;

use probe_common::arch::Arch;
use probe_common::eval::Evaluator;
use probe_common::plan::{Counter, Side, Site, Trigger};
use probe_host::notice;
use probe_host::sys::cpus;
use probe_host::sys::perf_record::{Cursor, Record, RecordKind, TaskId};
use rustc_hash::FxHashMap;

use super::duplicates::Duplicates;
use super::hit::Hit;
use super::probe::Probe;
use super::sample::Sample;
use super::snapshot::{Layout, Snapshot};
use super::stream::Stream;
use super::tasks::Tasks;
use crate::intervals::Intervals;
use crate::modules::ModuleWatch;

/// The rings for hits, and those for news of tasks. They are apart so that a flood loses no fork.
pub(super) const HIT_LANE: usize = 0;
pub(super) const TASK_LANE: usize = 1;
/// The offset of `common_pid` in every trace record.
const KERNEL_TID_AT: usize = 4;
/// Where a record has its `common_flags`, and those of them that tell of interrupts.
const FLAGS_AT: usize = 2;
pub(super) const IN_HARD_INTERRUPT: u8 = 0x08;
pub(super) const IN_SOFT_INTERRUPT: u8 = 0x10;
const IN_NMI: u8 = 0x40;
/// No handler has room for more frames.
const ROOMIEST_STACK: usize = 128;

pub(super) type Emit<'e> = &'e mut dyn FnMut(&[u8]);

pub(super) struct RingReader<'a> {
    pub(super) evaluator: Evaluator<'a>,
    pub(super) tasks: Tasks,
    pub(super) probes: Vec<Probe<'a>>,
    pub(super) streams: Vec<Stream>,
    /// The position of each perf event's stream, by its id.
    pub(super) stream_of: FxHashMap<u64, usize>,
    /// The probe that reports a task's new uid and gid.
    pub(super) credentials: Option<Stream>,
    /// The addresses that the events fetch from; 0 for one whose module is no longer there.
    pub(super) anchors: Vec<u64>,
    pub(super) anchors_at_start: Vec<u64>,
    pub(super) modules: ModuleWatch<'a>,
    pub(super) progress: Progress,
}

/// What changes as records are read.
#[derive(Default)]
pub(super) struct Progress {
    /// For each stream, how many hits came; `None` if its count is not of hits.
    pub(super) received: Vec<Option<u64>>,
    /// By the kernel's reports.
    pub(super) lost: u64,
    pub(super) intervals: Intervals,
    /// The kernel has paused a timer that fired too often.
    pub(super) was_throttled: bool,
    /// `kernel.perf_event_max_stack`.
    pub(super) max_stack: Option<u32>,
    pub(super) duplicates: Duplicates,
    memory: Snapshot,
    stacks: [Vec<u64>; 2],
}

impl Sample<'_> {
    /// As [`probe_common::plan::Context::InterruptLevel`]. A timer's sample has no flags, and gets 0.
    pub(super) fn interrupt_level(&self) -> u64 {
        let flags = self.raw.get(FLAGS_AT).copied().unwrap_or(0);
        // A kprobe's breakpoint counts as an NMI, and each NMI as a hard interrupt too.
        match flags & (IN_HARD_INTERRUPT | IN_NMI) {
            IN_HARD_INTERRUPT => 2,
            _ => (flags & IN_SOFT_INTERRUPT != 0).into(),
        }
    }
}

impl Probe<'_> {
    fn run(&self, site: &Site, evaluator: &mut Evaluator<'_>, hit: &Hit<'_>, emit: Emit<'_>) {
        evaluator.run_handler(&self.handlers[site.handler.index()], &site.constants, hit, emit);
    }
}

impl RingReader<'_> {
    /// Notes which stream each perf event belongs to, from the stream at `first` on.
    pub(super) fn index_events(&mut self, first: usize) -> io::Result<()> {
        for (position, stream) in self.streams.iter().enumerate().skip(first) {
            for event in stream.events.all() {
                self.stream_of.insert(event.id()?, position);
            }
        }
        Ok(())
    }

    pub(super) fn take(&mut self, record: &Record<'_>, emit: Emit<'_>) {
        self.tick_until(record.time, emit);
        self.tasks.advance_to(record.time);
        if record.time > self.modules.checked_at && !self.modules.placements.is_empty() {
            self.follow_modules();
        }
        match record.kind {
            RecordKind::Sample { body, .. } if record.lane == TASK_LANE => {
                self.new_credentials(record.task, body);
            }
            RecordKind::Sample { event, body } => {
                if self.sample(record, event, body, emit).is_none() {
                    self.lose(1);
                }
            }
            RecordKind::Lost(_) if record.lane == TASK_LANE => self.tasks.note_lost_records(),
            RecordKind::Lost(count) => self.lose(count),
            RecordKind::Throttled => self.progress.was_throttled = true,
            RecordKind::Fork { .. } | RecordKind::Comm { exec: true, .. } => {
                self.progress.duplicates.forget(record.task.tid);
                self.tasks.follow(record);
            }
            _ => self.tasks.follow(record),
        }
    }

    pub(super) fn lose(&mut self, count: u64) {
        self.progress.lost = self.progress.lost.saturating_add(count);
        self.evaluator.count(Counter::Hits, count);
        self.evaluator.count(Counter::Lost, count);
    }

    /// An event's addresses are fixed, so it can't follow the globals of a module that moves.
    pub(super) fn follow_modules(&mut self) {
        self.modules.locate();
        for (index, placement) in &self.modules.placements {
            let has_moved = placement.address != self.anchors_at_start[*index];
            self.anchors[*index] = if has_moved { 0 } else { placement.address };
            if has_moved && placement.address != 0 {
                notice::warn_once("a module was loaded again at another address, so on tracefs its globals are `unsupported`".into());
            }
        }
    }

    fn new_credentials(&mut self, task: TaskId, body: &[u8]) -> Option<()> {
        let stream = self.credentials.as_ref()?;
        let mut arguments = Cursor(stream.format.parse(body)?.raw.get(stream.ip_at + 8..)?);
        self.tasks.set_owner(task, arguments.u32()?, arguments.u32()?);
        Some(())
    }

    fn sample(
        &mut self,
        record: &Record<'_>,
        event: u64,
        body: &[u8],
        emit: Emit<'_>,
    ) -> Option<()> {
        let position = *self.stream_of.get(&event)?;
        let stream = &self.streams[position];
        let sample = stream.format.parse(body)?;
        let Progress { received, duplicates, memory, stacks, max_stack, .. } = &mut self.progress;
        received[position] =
            received[position].filter(|_| sample.weight == 1).map(|count| count + 1);
        let is_duplicate = stream.events.recipe.is_confined
            && duplicates.is_one(record.cpu, position, record.task.tid, event);
        if is_duplicate || !stream.live.contains(&record.time) {
            return Some(());
        }

        let word_at = |offset| sample.raw.get(offset..).map(Cursor);
        let mut start = stream.ip_at + 8;
        let mut number = 0;
        if stream.probes.len() > 1 {
            number = word_at(start)?.u32()? as usize;
            start += 4;
        }
        let probe = &self.probes[*stream.probes.get(number)?];
        memory.clear();
        for side in [Side::Kernel, Side::User] {
            stacks[side as usize].clear();
            stacks[side as usize].extend(sample.stack(side));
        }
        if let Some(limit) = *max_stack
            && stacks.iter().map(Vec::len).sum::<usize>() >= limit as usize
        {
            // Both sides share the limit. Zeros make a stack that was cut fill all its room.
            let is_kernel_cut = stacks[Side::User as usize].is_empty();
            let cut = &mut stacks[usize::from(!is_kernel_cut)..];
            cut.iter_mut().for_each(|stack| stack.resize(stack.len() + ROOMIEST_STACK, 0));
        }
        if let Some(side) = probe.trigger.side() {
            // A kprobe's own program counter is past the breakpoint, or in a trampoline.
            let ip = word_at(stream.ip_at)?.u64()?;
            memory.registers.insert(Arch::HOST.program_counter(), ip);
            stacks[side as usize].iter_mut().take(1).for_each(|innermost| *innermost = ip);
            let (arguments, copies_up_to_hole) = (&probe.arguments, probe.copies_up_to_hole);
            let layout = Layout { side, arguments, start, copies_up_to_hole };
            memory.load(sample.raw, &layout, &self.anchors);
        }

        let kernel_tid = word_at(KERNEL_TID_AT).and_then(|mut at| at.u32());
        self.tasks.meet(record.task);
        let mut task = self.tasks.get(record.task, kernel_tid, record.cpu);
        task.comm = memory.comm.or(task.comm);
        let hit = Hit {
            time: record.time,
            cpu: record.cpu,
            task,
            kernel_tid,
            is_return: probe.trigger.is_return(),
            sample: &sample,
            memory,
            stacks,
            anchors: &self.anchors,
        };
        let in_interrupt = sample.interrupt_level() > 0;
        for site in &probe.sites {
            match self.tasks.admits(&task, site.scoping, in_interrupt) {
                Some(true) => probe.run(site, &mut self.evaluator, &hit, emit),
                Some(false) => {}
                None => self.evaluator.count(Counter::Missed, 1),
            }
        }
        Some(())
    }

    /// Runs the intervals that are due by then, so that they fall in place among the hits.
    pub(super) fn tick_until(&mut self, time: u64, emit: Emit<'_>) {
        while let Some(tick) = self.progress.intervals.next_until(time) {
            self.evaluator.count(Counter::Missed, tick.skipped);
            self.run_here(tick.probe, tick.due, emit);
        }
    }

    /// Runs the probes that have this trigger, from the one at `first` on.
    pub(super) fn run_once(&mut self, first: usize, trigger: &Trigger, time: u64, emit: Emit<'_>) {
        for probe in first..self.probes.len() {
            if self.probes[probe].trigger == trigger {
                self.run_here(probe, time, emit);
            }
        }
    }

    /// Runs a probe's sites as a hit of bprobe's own.
    fn run_here(&mut self, probe: usize, time: u64, emit: Emit<'_>) {
        let (pid, cpu) = (std::process::id(), cpus::current());
        let hit = Hit {
            time,
            cpu,
            task: self.tasks.get(TaskId { pid, tid: pid }, None, cpu),
            kernel_tid: None,
            is_return: false,
            sample: &Sample::default(),
            memory: &Snapshot::default(),
            stacks: &Default::default(),
            anchors: &self.anchors,
        };
        let probe = &self.probes[probe];
        probe.sites.iter().for_each(|site| probe.run(site, &mut self.evaluator, &hit, emit));
    }
}
