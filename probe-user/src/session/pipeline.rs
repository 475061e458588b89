//! The way from a back end's records and tables to a printer. Nothing here waits.

use std::collections::HashSet;
use std::mem;

use probe_backend::{Backend, Batch};
use probe_common::aggregate::Home;
use probe_common::plan::{Counter, Plan, Site, Snapshot, TableId, Trigger};
use probe_common::record::Purpose;
use probe_common::script::{Action, Convention};
use probe_host::error::Result;
use probe_host::sys::clock::now;
use probe_output::{Decoder, Event, Printer, Reason, Summary, TableBuilder};

use super::books::Books;
use super::metrics::Metrics;
use super::tables::Gathering;
use super::{Options, Paths};

/// After a chore such as a page of metrics, the trace has this many times as long to itself. So the
/// chore takes at most a fifth of its time, however often it is wanted.
pub(super) const REST_FACTOR: u32 = 4;

/// `tables.rs` has its methods for aggregates, and `actions.rs` those for a script's actions.
pub(super) struct Pipeline<'a> {
    pub(super) printer: Box<dyn Printer>,
    pub(super) books: Books,
    /// Set once a handler asks to end the run.
    pub(super) exit_status: Option<u8>,
    /// The exit status in the plan's table, which is there even if the record of `exit` was lost.
    pub(super) marked_exit: Option<u8>,
    /// From now on, events are counted and not printed.
    pub(super) abandons_events: bool,
    /// The `end` probes have run. Their actions are performed whatever ended the run.
    pub(super) is_finishing: bool,
    pub(super) plan: &'a Plan,
    pub(super) options: &'a Options,
    pub(super) decoder: Decoder<'a>,
    /// One for each aggregate. It holds the samples that have come since that was last printed.
    pub(super) builders: Vec<TableBuilder<'a>>,
    /// The hits and the lost records that the tables of earlier intervals have shown.
    pub(super) earlier_rounds: (u64, u64),
    /// The files that `cat` has warned are too long.
    pub(super) long_files: HashSet<String>,
    /// With `--listen`, until the probes stop.
    pub(super) metrics: Option<Metrics<'a>>,
    pub(super) gathering: Gathering,
    paths: Option<Paths<'a>>,
    max_keys: usize,
    batch: Batch,
    /// All records from before this time have been drained.
    drained_until: u64,
}

/// How much a drain brought.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    Dry,
    Some,
    Flood,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        options: &'a Options,
        decoder: Decoder<'a>,
        printer: Box<dyn Printer>,
        max_keys: usize,
        paths: Option<Paths<'a>>,
    ) -> Self {
        Self {
            printer,
            books: Books::new(plan),
            exit_status: None,
            marked_exit: None,
            abandons_events: false,
            is_finishing: false,
            plan,
            options,
            decoder,
            builders: plan.aggregates.iter().map(TableBuilder::new).collect(),
            earlier_rounds: (0, 0),
            long_files: HashSet::new(),
            metrics: None,
            gathering: Gathering::default(),
            paths,
            max_keys,
            batch: Batch::default(),
            drained_until: 0,
        }
    }

    /// Why the records themselves end the run, if they do.
    pub(super) fn ending(&self) -> Option<Reason> {
        let shown = self.books.events + self.books.printings;
        let is_complete = self.options.max_events.is_some_and(|most| shown >= most);
        self.exit_status
            .or(self.marked_exit)
            .map(|_| Reason::Exit)
            .or(is_complete.then_some(Reason::Count))
    }

    /// Keeps up with the mappings of processes while the output has no room for more records.
    pub(super) fn stand_by(&mut self) {
        self.decoder.sync();
    }

    /// Lets the symbolizer free the processes that no record or table can refer to any more.
    pub(super) fn forget_ended_processes(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if self.decoder.symbolizer.is_sweep_due() {
            let tables = self.read_all(backend)?;
            self.decoder.symbolizer.forget_ended(self.drained_until, &tables);
        }
        Ok(())
    }

    /// Frees the stacks that were sent ahead, and whose id is in no row any more.
    pub(super) fn forget_sent_stacks(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if self.decoder.sent_stacks.is_sweep_due() {
            let rows = self.read_all(backend)?.into_iter().flat_map(|table| table.rows);
            self.decoder.sent_stacks.sweep(rows.flat_map(|(_, cells)| cells), now());
        }
        Ok(())
    }

    fn read_all(&self, backend: &mut dyn Backend) -> Result<Vec<Snapshot>> {
        (0..self.plan.tables.len()).map(|table| backend.read(TableId::new(table))).collect()
    }

    /// Drains what has come so far. Under a flood the buffer never runs dry, so this gives up then.
    pub(super) fn catch_up(&mut self, backend: &mut dyn Backend, out: &mut Vec<u8>) -> Result<()> {
        /// Enough to empty the default buffer several times.
        const MOST_DRAINS: usize = 256;
        for _ in 0..MOST_DRAINS {
            if self.drain(backend, out)? != Flow::Flood {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn follow_paths(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.paths.iter_mut().try_for_each(|paths| paths.follow(self.plan, backend))
    }

    /// Takes one batch of records from the back end, and prints, counts or performs each.
    pub(super) fn drain(&mut self, backend: &mut dyn Backend, out: &mut Vec<u8>) -> Result<Flow> {
        if let Some(table) = self.plan.exit_table {
            let mark = backend.read(table)?.rows.pop().and_then(|(_, mut cells)| cells.pop());
            self.marked_exit = mark.and_then(|mark| u8::try_from(mark.checked_sub(1)?).ok());
        }
        let mut batch = mem::take(&mut self.batch);
        batch.clear();
        let began = now();
        backend.drain(&mut batch)?;
        if !batch.is_full() {
            self.drained_until = began;
        }
        self.take_batch(&batch, backend, out)?;
        self.batch = batch;
        Ok(match (self.batch.is_empty(), self.batch.is_full()) {
            (true, _) => Flow::Dry,
            (_, false) => Flow::Some,
            (_, true) => Flow::Flood,
        })
    }

    pub(super) fn take_batch(
        &mut self,
        batch: &Batch,
        backend: &mut dyn Backend,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.decoder.sync();
        let max_events = self.options.max_events;
        let mut event = Event::default();
        for record in batch.records() {
            let Self { books, decoder, .. } = self;
            books.records += 1;
            let Some(layout) = decoder.layout(record) else {
                books.damaged += 1;
                continue;
            };
            let mut decode =
                || decoder.event(layout, record, &mut event, &mut |id| backend.read(id));
            match &layout.purpose {
                Purpose::Event if max_events == Some(books.events) => books.discarded += 1,
                Purpose::Event if self.abandons_events => books.abandoned += 1,
                Purpose::Event if decode()? => {
                    if let Some(paths) = &mut self.paths {
                        paths.complete(&mut event, (layout, record), decoder);
                    }
                    self.printer.event(out, &event);
                    books.events += 1;
                }
                Purpose::Sample { values } if decode()? => {
                    books.samples += 1;
                    let all = self.plan.aggregates.iter().zip(&mut self.builders).zip(values);
                    for ((aggregate, builder), input) in all {
                        if aggregate.home == Home::UserSpace {
                            builder.add_sample(&event, input.as_ref(), record, self.max_keys);
                        }
                    }
                    if let Some(metrics) = &mut self.metrics {
                        for (totals, input) in metrics.totals.iter_mut().zip(values) {
                            totals.add_sample(&event, input.as_ref(), record, self.max_keys);
                        }
                    }
                }
                Purpose::Action(action)
                    if !self.is_finishing
                        && action.is_for_output()
                        && (self.exit_status.is_some() || max_events == Some(books.printings)) =>
                {
                    books.discarded += 1;
                }
                Purpose::Action(action)
                    if self.abandons_events
                        && action.is_for_output()
                        && *action != Action::Exit =>
                {
                    books.abandoned += 1;
                }
                Purpose::Action(action) => {
                    let has_printed = self.perform(action, layout, record, backend, out)?;
                    self.books.printings += u64::from(has_printed);
                }
                Purpose::Stacks if decode()? => decoder.sent_stacks.keep(record, &mut event),
                Purpose::Event | Purpose::Sample { .. } | Purpose::Key | Purpose::Stacks => {
                    books.damaged += 1;
                }
            }
        }
        Ok(())
    }

    /// Whether nothing can happen once `begin` and the iterators have run.
    pub(super) fn has_nothing_to_await(&self) -> bool {
        let runs_once = |site: &Site| {
            matches!(site.trigger, Trigger::Begin | Trigger::End | Trigger::Iterator { .. })
        };
        self.is_script() && self.plan.sites.iter().all(runs_once)
    }

    pub(super) fn is_script(&self) -> bool {
        self.plan.convention == Convention::Bpftrace
    }

    pub(super) fn is_stream(&self) -> bool {
        self.plan.layouts.iter().any(|layout| layout.purpose == Purpose::Event)
    }

    pub(super) fn print_summary(
        &mut self,
        backend: &mut dyn Backend,
        out: &mut Vec<u8>,
        reason: Reason,
        command_status: Option<u8>,
    ) -> Result<Summary> {
        let is_stream = self.is_stream();
        let mut summary = self.books.close(backend, is_stream, reason, command_status)?;
        if self.is_script() {
            summary.skipped = backend.counter(Counter::Skipped)?.or(Some(0));
        }
        self.printer.summary(out, &summary);
        Ok(summary)
    }
}
