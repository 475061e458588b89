//! The way from a back end's records and tables to a printer. Nothing here waits.

use std::mem;

use probe_backend::{Backend, Batch};
use probe_common::aggregate::{Aggregate, Home};
use probe_common::plan::{Counter, Plan, Reset, Site, Snapshot, TableId, Trigger};
use probe_common::record::{Action, Purpose, Slot};
use probe_common::site_info::SiteInfo;
use probe_common::stack::Symbolizer;
use probe_host::error::Result;
use probe_output::{
    Decoder, Event, InternedStacks, Printer, Reason, Round, Rows, Summary, Table, sample_input,
};

use super::actions::{Actions, Stage};
use super::books::Books;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) max_events: Option<u64>,
    pub(super) max_keys: usize,
    pub(super) top: Option<usize>,
}

pub(super) struct Pipeline<'a> {
    pub(super) printer: Box<dyn Printer>,
    pub(super) books: Books,
    /// Set once a handler asks to end the run.
    pub(super) exit_status: Option<u8>,
    /// The status that the plan's table shows, even if the record that tells it was lost.
    pub(super) marked_exit: Option<u8>,
    /// From now on, events are counted and not printed.
    pub(super) abandons_events: bool,
    /// For a script.
    pub(super) actions: Option<Actions<'a>>,
    /// The `end` probes have run, whose actions count whatever ended the run.
    pub(super) is_finishing: bool,
    plan: &'a Plan,
    sites: &'a [SiteInfo],
    symbolizer: &'a mut dyn Symbolizer,
    limits: Limits,
    batch: Batch,
    /// For each aggregate, the rows that samples have filled since it was last printed.
    sampled: Vec<Rows>,
    /// The losses that earlier intervals have shown, and their hits.
    lost_before: u64,
    hits_before: u64,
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
        sites: &'a [SiteInfo],
        symbolizer: &'a mut dyn Symbolizer,
        printer: Box<dyn Printer>,
        limits: Limits,
    ) -> Self {
        Self {
            printer,
            books: Books::default(),
            exit_status: None,
            marked_exit: None,
            abandons_events: false,
            actions: None,
            is_finishing: false,
            plan,
            sites,
            symbolizer,
            limits,
            batch: Batch::default(),
            sampled: plan.aggregates.iter().map(|_| Rows::default()).collect(),
            lost_before: 0,
            hits_before: 0,
        }
    }

    /// Why the records themselves end the run, if they do.
    pub(super) fn ending(&self) -> Option<Reason> {
        let shown = self.books.events + self.books.printings;
        let is_complete = self.limits.max_events.is_some_and(|most| shown >= most);
        self.exit_status
            .or(self.marked_exit)
            .map(|_| Reason::Exit)
            .or(is_complete.then_some(Reason::Count))
    }

    /// A turn without a drain, for when the output has no room.
    pub(super) fn stand_by(&mut self) {
        self.symbolizer.sync();
    }

    /// Takes one batch of records through.
    pub(super) fn drain(&mut self, backend: &mut dyn Backend, out: &mut Vec<u8>) -> Result<Flow> {
        if let Some(table) = self.plan.exit_table {
            let mark = backend.read(table)?.rows.pop().and_then(|(_, mut cells)| cells.pop());
            self.marked_exit = mark.and_then(|mark| u8::try_from(mark.checked_sub(1)?).ok());
        }
        self.batch.clear();
        backend.drain(&mut self.batch)?;
        self.symbolizer.sync();
        self.actions.iter_mut().for_each(Actions::begin_batch);
        let Self { plan, sites, books, limits, .. } = self;
        let interned = &InternedStacks::default();
        let mut decoder = Decoder { plan, sites, interned, symbolizer: self.symbolizer };
        let mut event = Event::default();
        for record in self.batch.records() {
            books.records += 1;
            let Some(layout) = decoder.layout(record) else {
                books.damaged += 1;
                continue;
            };
            match &layout.purpose {
                Purpose::Event if limits.max_events == Some(books.events) => books.discarded += 1,
                Purpose::Event if self.abandons_events => books.abandoned += 1,
                Purpose::Event if decoder.event(layout, record, &mut event).is_some() => {
                    self.printer.event(out, &event);
                    books.events += 1;
                }
                Purpose::Sample { values }
                    if decoder.event(layout, record, &mut event).is_some() =>
                {
                    books.samples += 1;
                    let aggregates = plan.aggregates.iter().zip(&mut self.sampled).zip(values);
                    for ((aggregate, rows), input) in aggregates {
                        take_sample(
                            aggregate,
                            rows,
                            input.as_ref(),
                            record,
                            &event,
                            limits.max_keys,
                        );
                    }
                }
                Purpose::Action(_)
                    if !self.is_finishing
                        && (self.exit_status.is_some()
                            || limits.max_events == Some(books.printings)) =>
                {
                    books.discarded += 1;
                }
                Purpose::Action(Action::Exit) => {
                    let status =
                        layout.fields.first().and_then(|it| sample_input(&it.slot, record));
                    self.exit_status.get_or_insert(status.unwrap_or(0) as u8);
                }
                Purpose::Action(_) if self.abandons_events => books.abandoned += 1,
                Purpose::Action(action) => {
                    let Some(actions) = &mut self.actions else { continue };
                    let (symbolizer, printer) = (&mut *decoder.symbolizer, &mut *self.printer);
                    let stage = &mut Stage { backend, symbolizer, printer, out };
                    books.printings += u64::from(actions.perform(action, layout, record, stage)?);
                }
                Purpose::Event | Purpose::Sample { .. } | Purpose::Key => books.damaged += 1,
            }
        }
        Ok(match (self.batch.is_empty(), self.batch.is_full()) {
            (true, _) => Flow::Dry,
            (_, false) => Flow::Some,
            (_, true) => Flow::Flood,
        })
    }

    /// Prints every aggregate and resets it.
    pub(super) fn print_tables(
        &mut self,
        backend: &mut dyn Backend,
        out: &mut Vec<u8>,
        round: Round,
    ) -> Result<()> {
        if let Some(actions) = &mut self.actions {
            let (symbolizer, printer) = (&mut *self.symbolizer, &mut *self.printer);
            return actions.print_maps(round, &mut Stage { backend, symbolizer, printer, out });
        }
        let plan = self.plan;
        if plan.aggregates.is_empty() {
            return Ok(());
        }
        backend.rotate(&Vec::from_iter((0..plan.tables.len()).map(TableId::new)))?;
        let mut snapshots = Vec::new();
        for aggregate in &plan.aggregates {
            snapshots.push(match aggregate.home {
                Home::Table(table) => Some((table, backend.take(table, Reset::Empty)?)),
                Home::UserSpace => None,
            });
        }
        // Read after the rows, so that it holds every stack that they refer to.
        let mut interned = InternedStacks::default();
        for table in InternedStacks::tables(plan) {
            interned.add(table, backend.read(table)?);
        }
        let lost_so_far = self.books.lost(backend)?;
        let lost = lost_so_far.saturating_sub(mem::replace(&mut self.lost_before, lost_so_far));
        // Samples that are still in the buffer belong to the next interval.
        let hits_so_far = match snapshots.iter().any(Option::is_some) {
            true => backend.settled_hits()?,
            false => self.books.samples + lost_so_far,
        };
        let hits = hits_so_far.saturating_sub(mem::replace(&mut self.hits_before, hits_so_far));
        self.symbolizer.sync();

        let mut tables = Vec::new();
        for (index, (aggregate, snapshot)) in plan.aggregates.iter().zip(snapshots).enumerate() {
            let rows = match snapshot {
                Some((table, snapshot)) => self.decode_rows(aggregate, table, &snapshot, &interned),
                None => mem::take(&mut self.sampled[index]),
            };
            let mut table = rows.into_table(aggregate, lost, self.limits.top);
            self.printer.order_rows(&mut table);
            tables.push(Table { counted_hits: Some(hits), ..table });
        }
        self.books.enter(&tables);
        self.printer.tables(out, &tables, round);
        Ok(())
    }

    fn decode_rows(
        &mut self,
        aggregate: &Aggregate,
        table: TableId,
        snapshot: &Snapshot,
        interned: &InternedStacks,
    ) -> Rows {
        let (plan, measure) = (self.plan, aggregate.measure);
        let mut decoder =
            Decoder { plan, sites: self.sites, interned, symbolizer: self.symbolizer };
        let mut rows = Rows::default();
        (rows.dropped, rows.unreadable) = (snapshot.dropped, snapshot.unreadable);
        for (key, share) in &snapshot.rows {
            let key = decoder.key(key);
            match key.and_then(|(values, stacks)| rows.cells(measure, &values, &stacks, usize::MAX))
            {
                Some(cells) => plan.table(table).merge(cells, share),
                None => rows.unreadable += measure.count(share),
            }
        }
        rows
    }

    /// Whether nothing can happen between `begin` and `end`.
    pub(super) fn has_nothing_to_await(&self) -> bool {
        let runs_once = |site: &Site| matches!(site.trigger, Trigger::Begin | Trigger::End);
        self.actions.is_some() && self.plan.sites.iter().all(runs_once)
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
        if self.actions.is_some() {
            summary.skipped = backend.counter(Counter::Skipped)?.or(Some(0));
        }
        self.printer.summary(out, &summary);
        Ok(summary)
    }
}

fn take_sample(
    aggregate: &Aggregate,
    rows: &mut Rows,
    input: Option<&Slot>,
    record: &[u8],
    key: &Event<'_>,
    max_keys: usize,
) {
    if aggregate.home != Home::UserSpace {
        return;
    }
    let Some(value) = input.map_or(Some(0), |slot| sample_input(slot, record)) else {
        rows.unreadable += 1;
        return;
    };
    match rows.cells(aggregate.measure, &key.values, &key.stacks, max_keys) {
        Some(cells) => aggregate.measure.record(cells, value),
        None => rows.dropped += 1,
    }
}
