//! A run on tracefs: starting, draining, stopping and keeping the books.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use probe_common::plan::{Counter, Plan, Reset, Side, Snapshot, TableId, Trigger};
use probe_host::error::{Doing, Result};
use probe_host::notice;
use probe_host::sys::clock::now;
use probe_host::sys::limits::max_stack;
use probe_host::sys::perf_event::PerfEvent;
use probe_host::sys::perf_ring::Rings;

use super::features::Features;
use super::group::{Group, Profile};
use super::per_cpu::Counts;
use super::reader::RingReader;
use super::semaphores::Semaphores;
use crate::confinement::Confinement;
use crate::intervals::Intervals;
use crate::{Backend, Batch, Refusal, Scope, Setup, Work};

/// How long a hit that perf has counted may take to write its record, as its event is disabled.
const LONGEST_WRITE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(1);

/// The fields drop in their order: tracefs lets go of an event only once perf has.
pub(crate) struct Run<'a> {
    pub(super) semaphores: Semaphores,
    pub(super) reader: RingReader<'a>,
    /// It is made for the first uprobes that can be confined to the scope.
    pub(super) confinement: Option<Confinement>,
    pub(super) cgroup: Option<Rc<File>>,
    pub(super) rings: Rings,
    /// Records that handlers sent while no batch was at hand.
    pub(super) waiting: VecDeque<Vec<u8>>,
    /// The kernel's counts for each event as it started. `None` unless the probes fire.
    pub(super) opening_books: Option<HashMap<String, Profile>>,
    /// For each stream, whether the kernel's count of its misses may be one of failed reads.
    pub(super) doubtful_misses: Vec<bool>,
    /// There may be misses that nobody has counted.
    pub(super) has_uncounted_misses: bool,
    /// Some thread of the `-p` process may lack the events.
    pub(super) may_lack_threads: bool,
    pub(super) group: Group,
    pub(super) features: Features,
    pub(super) setup: Setup<'a>,
}

impl Run<'_> {
    /// The perf events of the streams from `first` on.
    fn events(&self, first: usize) -> impl Iterator<Item = &PerfEvent> {
        self.reader.streams[first..].iter().flat_map(|stream| stream.events.all())
    }

    pub(super) fn is_running(&self) -> bool {
        self.opening_books.is_some()
    }

    /// Starts the probes and streams from these positions on.
    pub(super) fn start_sites(&mut self, first_probe: usize, first_stream: usize) -> Result<()> {
        self.run_once(first_probe, &Trigger::Begin);
        self.events(first_stream).try_for_each(PerfEvent::enable).doing(|| "enable the events")?;
        let time = now();
        self.reader.streams[first_stream..].iter_mut().for_each(|it| it.live.start = time);
        let mut opening = self.group.profiles();
        opening.extend(self.opening_books.take().unwrap_or_default());
        self.opening_books = Some(opening);
        self.check_for_new_threads();
        let triggers = self.reader.probes.iter().map(|probe| probe.trigger).enumerate();
        self.reader.progress.intervals.add(triggers.skip(first_probe), now());
        Ok(())
    }

    pub(super) fn check_for_new_threads(&mut self) {
        self.may_lack_threads |=
            self.confinement.as_mut().is_some_and(Confinement::may_have_been_outrun);
    }

    /// Evaluates all that the kernel has sent so far.
    pub(super) fn catch_up(&mut self) {
        let time = now();
        let emit = &mut |record: &[u8]| self.waiting.push_back(record.to_vec());
        self.rings.drain(|record| {
            self.reader.take(&record, emit);
            ControlFlow::Continue(())
        });
        self.reader.tick_until(time, emit);
    }

    fn run_once(&mut self, first: usize, trigger: &Trigger) {
        self.reader
            .run_once(first, trigger, now(), &mut |record| self.waiting.push_back(record.to_vec()));
    }

    /// What the kernel has entered for each stream since the start.
    fn kernel_books(&mut self) -> Vec<Profile> {
        let Some(opening) = &self.opening_books else { return Vec::new() };
        let current = self.group.profiles();
        let since_start = |name: &String| {
            let (then, now) = (opening.get(name)?, current.get(name)?);
            let hits = now.hits.saturating_sub(then.hits);
            Some(Profile { hits, misses: now.misses.saturating_sub(then.misses) })
        };
        let mut books = Vec::new();
        for (stream, is_doubtful) in self.reader.streams.iter().zip(&self.doubtful_misses) {
            let mut profile = stream.name.as_ref().and_then(since_start).unwrap_or_default();
            if *is_doubtful {
                self.has_uncounted_misses |= std::mem::take(&mut profile.misses) > 0;
            }
            books.push(profile);
        }
        books
    }

    /// The hits that perf counted, less the records that came and the losses that it reported.
    fn unreported(&self) -> Result<i64> {
        let RingReader { streams, progress, .. } = &self.reader;
        let mut gap = 0i64.saturating_sub_unsigned(progress.lost);
        for (stream, received) in streams.iter().zip(&progress.received) {
            let sent = stream.events.counts().doing(|| "read an event's count")?.sent;
            gap += received.map_or(0, |received| sent.wrapping_sub(received).cast_signed());
        }
        // The reported losses may be those of an event that doesn't count hits.
        Ok(if progress.received.contains(&None) { gap.max(0) } else { gap })
    }

    /// Holds perf's counts against what came. Only a full ring excuses a gap.
    fn check_counts(&mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            self.catch_up();
            match self.unreported()? {
                lost @ 1.. if self.rings.may_have_unreported_losses() => {
                    self.reader.lose(lost.cast_unsigned());
                }
                1.. if began.elapsed() < LONGEST_WRITE => {
                    thread::sleep(PAUSE);
                    continue;
                }
                gap => self.reader.evaluator.count(Counter::Unexplained, gap.cast_unsigned()),
            }
            return Ok(());
        }
    }

    /// Enters the misses that no record told of.
    fn close_books(&mut self, books: &[Profile]) -> Result<()> {
        let mut missed = 0;
        let reader = &mut self.reader;
        for (stream, profile) in reader.streams.iter().zip(books) {
            let Counts { seen, throttled, .. } =
                stream.events.counts().doing(|| "read an event's count")?;
            // In a cgroup a timer's clock drifts from its running time, throttled or not.
            missed += if reader.progress.was_throttled { throttled } else { 0 };
            missed += profile.misses;
            // A hit that never reached perf was too large for it, or on a CPU that had only just
            // come online. Of a uprobe, the kernel counts entries.
            let probe = &reader.probes[stream.probes[0]];
            let counts_entries =
                probe.trigger.is_return() && probe.trigger.side() == Some(Side::User);
            let unseen = if counts_entries { 0 } else { profile.hits.saturating_sub(seen) };
            if !stream.events.recipe.is_confined {
                missed += unseen;
            } else if unseen > 0 && self.may_lack_threads {
                // The count is no number of misses: it includes the hits on breakpoints that a
                // fork copied, or that others put outside the scope.
                self.has_uncounted_misses = true;
                notice::warn_once(
                    "hits may be missed: threads started while bprobe attached, and the kernel \
                     counted more hits than came; a trace of every process has no such gap"
                        .into(),
                );
            }
        }
        reader.evaluator.count(Counter::Missed, missed);
        Ok(())
    }
}

impl Backend for Run<'_> {
    fn name(&self) -> &'static str {
        "tracefs"
    }

    fn add_sites(&mut self, plan: &Plan) -> Result<Vec<Refusal>> {
        self.attach(plan)
    }

    fn set_scope(&mut self, scope: Scope) -> Result<()> {
        self.move_to(scope)
    }

    fn start(&mut self) -> Result<()> {
        self.reader.progress.max_stack = max_stack();
        self.start_sites(0, 0)
    }

    fn drain(&mut self, batch: &mut Batch) -> Result<()> {
        if self.is_running() && self.rings.is_cpu_check_due() {
            self.follow_cpus()?;
        }
        self.reader.tasks.reread_if_outdated();
        if self.reader.modules.is_due() {
            self.reader.modules.check_builds()?;
            self.reader.follow_modules();
        }
        while !batch.is_full()
            && let Some(record) = self.waiting.pop_front()
        {
            batch.push(&record);
        }
        if batch.is_full() {
            return Ok(());
        }
        let time = now();
        self.rings.drain(|record| {
            self.reader.take(&record, &mut |sent| batch.push(sent));
            if batch.is_full() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if !batch.is_full() {
            self.reader.tick_until(time, &mut |sent| batch.push(sent));
        }
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        if self.is_running() {
            self.follow_cpus()?;
        }
        // Read while the events still run, so that every hit in the books had its chance to be sent.
        let books = self.kernel_books();
        self.opening_books = None;
        let time = now();
        self.reader.streams.iter_mut().for_each(|it| it.live.end = it.live.end.min(time));
        self.events(0).try_for_each(PerfEvent::disable).doing(|| "disable the events")?;
        self.catch_up();
        self.reader.progress.intervals = Intervals::default();
        self.check_counts()?;
        self.close_books(&books)
    }

    fn finish(&mut self) -> Result<()> {
        self.run_once(0, &Trigger::End);
        Ok(())
    }

    fn rotate(&mut self, tables: &[TableId]) -> Result<()> {
        self.catch_up();
        self.reader.evaluator.rotate(tables);
        Ok(())
    }

    fn take(&mut self, table: TableId, reset: Reset) -> Result<Snapshot> {
        Ok(self.reader.evaluator.take(table, reset))
    }

    fn read(&mut self, table: TableId) -> Result<Snapshot> {
        Ok(self.reader.evaluator.read(table))
    }

    fn work(&mut self) -> Result<Work> {
        let mut firings = 0;
        for events in self.reader.streams.iter().map(|stream| &stream.events) {
            let Counts { sent, seen, .. } = events.counts().doing(|| "read an event's count")?;
            // In a cgroup, `seen` has the hits of all other tasks too.
            let count = if events.recipe.cgroup.is_some() { sent } else { seen };
            firings += count / events.recipe.attr.sample_period.max(1);
        }
        Ok(Work { firings, ..Work::default() })
    }

    fn scope(&self) -> &Scope {
        &self.setup.scope
    }

    fn counter(&mut self, counter: Counter) -> Result<Option<u64>> {
        let counted = self.reader.evaluator.counter(counter);
        if counter != Counter::Missed {
            return Ok(Some(counted));
        }
        let missed = counted + self.kernel_books().iter().map(|books| books.misses).sum::<u64>();
        let maybe_more = self.has_uncounted_misses
            || self.confinement.as_ref().is_some_and(Confinement::may_have_missed)
            || self.semaphores.may_have_missed();
        Ok((missed > 0 || !maybe_more).then_some(missed))
    }
}
