//! The books of a run: where each hit went, and the warnings about those that no output shows.
//!
//! The kernel, the handlers and user space each keep a count of their own. The back end compares the
//! first two, and this module the last two. Any difference is reported as `unexplained`.

use probe_backend::Backend;
use probe_common::plan::{Counter, Plan};
use probe_host::error::Result;
use probe_output::{Reason, SpanLosses, Summary, Table, losses};

/// What user space counted; the back end counts the rest.
#[derive(Debug, Default)]
pub(super) struct Books {
    /// All that the back end delivered.
    pub(super) records: u64,
    pub(super) events: u64,
    /// The hits that came as records, for the tables that are kept in user space.
    pub(super) samples: u64,
    /// The actions of a script that added to the output, which `-n` counts like events.
    pub(super) printings: u64,
    /// Events past `-n`.
    pub(super) discarded: u64,
    /// Events that a slow reader had no time for after a signal.
    pub(super) abandoned: u64,
    /// The calls of `system()` that still waited when a signal ended the run.
    pub(super) unrun_commands: u64,
    /// Records that no layout explains.
    pub(super) damaged: u64,
    /// What the handler that lists the open spans has counted, by [`Counter`]. It runs here.
    pub(super) listed: [u64; Counter::ALL.len()],
    pub(super) spans: Option<SpanLosses>,
    /// How often a new container or build may have run before it was probed.
    pub(super) gaps: u64,
    /// The part of `missed` that found no scratch memory.
    no_scratch: u64,
    /// The copies of a script's `ustack` that found no room in the buffer.
    lost_stacks: u64,
    /// For each aggregate, over all intervals.
    tables: Vec<TableTotals>,
}

#[derive(Debug, Default)]
struct TableTotals {
    name: String,
    /// The hits in its rows and its losses. `None` for a script's map, which has no count of hits.
    accounted: Option<u64>,
    was_reset: bool,
    dropped: u64,
    unreadable: u64,
}

impl Books {
    pub(super) fn new(plan: &Plan) -> Self {
        let names = plan.aggregates.iter().map(|aggregate| aggregate.name.clone());
        let tables = names.map(|name| TableTotals { name, ..TableTotals::default() }).collect();
        Self { tables, ..Self::default() }
    }

    /// All records that never got to the output or a table, so far.
    pub(super) fn lost(&self, backend: &mut dyn Backend) -> Result<u64> {
        Ok(backend.counter(Counter::Lost)?.unwrap_or(0) + self.lost_here())
    }

    fn lost_here(&self) -> u64 {
        self.abandoned + self.unrun_commands + self.damaged
    }

    /// `None` where there may be misses that nobody counts.
    pub(super) fn missed(&self, backend: &mut dyn Backend) -> Result<Option<u64>> {
        let no_scratch = backend.counter(Counter::NoScratch)?.unwrap_or(0);
        Ok(match backend.counter(Counter::Missed)? {
            None if no_scratch == 0 => None,
            Some(0) if no_scratch == 0 && self.gaps > 0 => None,
            missed => Some(missed.unwrap_or(0).saturating_add(no_scratch)),
        })
    }

    /// Adds what the aggregate at `index` held when it was reset.
    pub(super) fn enter(&mut self, index: usize, table: &Table) {
        let totals = &mut self.tables[index];
        if table.counted_hits.is_some() {
            *totals.accounted.get_or_insert(0) += table.accounted_hits();
        }
        totals.dropped += table.dropped;
        totals.unreadable += table.unreadable;
        totals.was_reset = true;
    }

    pub(super) fn was_reset(&self, index: usize) -> bool {
        self.tables[index].was_reset
    }

    /// Closes the books, once all is drained and the last tables are entered.
    pub(super) fn close(
        &mut self,
        backend: &mut dyn Backend,
        is_stream: bool,
        reason: Reason,
        command_status: Option<u8>,
    ) -> Result<Summary> {
        let lost = self.lost(backend)?;
        let hits = self.total(backend, Counter::Hits)?.unwrap_or(0);
        let in_user_space = self.gaps(hits, lost, self.total(backend, Counter::Sent)?, is_stream);
        let in_backend = self.total(backend, Counter::Unexplained)?.unwrap_or(0).cast_signed();
        let under_way = if self.spans.is_some() { Counter::OpenSpans } else { Counter::Unfinished };
        let unfinished = backend.counter(under_way)?.unwrap_or(0).cast_signed();
        // More calls can't end than began. The widest gap counts, so that two bugs can't hide each other.
        let gaps = [in_backend].into_iter().chain(in_user_space).chain([unfinished.min(0)]);
        let unexplained = gaps.max_by_key(|gap| gap.unsigned_abs()).unwrap_or(0);
        self.no_scratch = backend.counter(Counter::NoScratch)?.unwrap_or(0);
        self.lost_stacks =
            backend.counter(Counter::LostStacks)?.filter(|_| self.spans.is_none()).unwrap_or(0);
        let missed = self.missed(backend)?;
        Ok(Summary {
            reason,
            command_status,
            hits,
            events: self.events,
            lost,
            discarded: self.discarded,
            undecided: self.total(backend, Counter::Undecided)?.unwrap_or(0),
            missed,
            unfinished: unfinished.max(0).cast_unsigned(),
            unexplained,
            skipped: None,
            spans: self.spans,
        })
    }

    fn total(&self, backend: &mut dyn Backend, counter: Counter) -> Result<Option<u64>> {
        Ok(backend.counter(counter)?.map(|count| count.wrapping_add(self.listed[counter as usize])))
    }

    /// The difference between each count of the handlers' and what has arrived for it.
    fn gaps(&self, hits: u64, lost: u64, sent: Option<u64>, is_stream: bool) -> Vec<i64> {
        let stream = is_stream.then_some((hits, self.events + self.discarded + lost));
        let tables = self.tables.iter().filter_map(|table| Some((hits, table.accounted?)));
        let records = sent.map(|sent| (sent, self.records));
        let pairs = tables.chain(stream).chain(records);
        pairs.map(|(counted, arrived)| counted.wrapping_sub(arrived).cast_signed()).collect()
    }

    pub(super) fn warnings(&self, summary: &Summary) -> Vec<String> {
        let in_kernel = summary.lost.saturating_sub(self.lost_here());
        let missed = summary.missed.map(|missed| missed.saturating_sub(self.no_scratch));
        let mut warnings = match summary.skipped {
            Some(skipped) => losses::of_script(in_kernel, summary.undecided, missed, skipped),
            None => losses::of_run(in_kernel, summary.undecided, missed),
        };
        let crowded = "missed because too many threads were inside probes at once; \
                       ask for smaller values, or for stacks with --unwind fp";
        let own = [
            (self.no_scratch, crowded),
            (self.lost_stacks, "kept without a stack; raise --buffer-size, or use --unwind fp"),
            (self.abandoned, "lost at the end because the output was slow; -o FILE is faster"),
            (self.unrun_commands, "left without a run of system(), since a signal ended the trace"),
            (self.damaged, "lost in damaged records; this is a bug in bprobe"),
        ];
        warnings.extend(
            own.into_iter().filter_map(|(count, fate)| losses::warning(count, "hit", fate)),
        );
        for TableTotals { name, dropped, unreadable, .. } in &self.tables {
            warnings.extend(losses::of_table(
                name,
                *dropped,
                *unreadable,
                summary.skipped.is_some(),
            ));
        }
        warnings.extend(summary.spans.into_iter().flat_map(losses::of_spans));
        warnings.extend(losses::of_unexplained(summary.unexplained));
        warnings
    }
}
