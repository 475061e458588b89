//! The books of a run: where each hit went, and the warnings about those that no output shows.

use probe_common::plan::Counter;

use crate::backend::Backend;
use crate::error::Result;
use crate::output::{Reason, Summary, Table, losses};

/// What user space counted; the back end counts the rest.
#[derive(Debug, Default)]
pub(super) struct Books {
    pub(super) events: u64,
    /// The actions of a script that added to the output, which `-n` counts like events.
    pub(super) printings: u64,
    /// Events past `-n`.
    pub(super) discarded: u64,
    /// Events that a slow reader had no time for after a signal.
    pub(super) abandoned: u64,
    /// Records that no layout explains.
    pub(super) damaged: u64,
    /// For each aggregate, over all intervals.
    tables: Vec<TableTotals>,
}

#[derive(Debug, Default)]
struct TableTotals {
    name: String,
    hits: u64,
    dropped: u64,
    unreadable: u64,
}

impl Books {
    /// All records that never got to the output or a table, so far.
    pub(super) fn lost(&self, backend: &mut dyn Backend) -> Result<u64> {
        Ok(backend.counter(Counter::Lost)?.unwrap_or(0) + self.abandoned + self.damaged)
    }

    pub(super) fn enter(&mut self, tables: &[Table]) {
        self.tables.resize_with(tables.len(), TableTotals::default);
        for (totals, table) in self.tables.iter_mut().zip(tables) {
            totals.name.clone_from(&table.name);
            totals.hits += table.hits();
            totals.dropped += table.dropped;
            totals.unreadable += table.unreadable;
        }
    }

    /// Closes the books, once all is drained and the last tables are entered.
    pub(super) fn close(
        &self,
        backend: &mut dyn Backend,
        is_stream: bool,
        reason: Reason,
        command_status: Option<u8>,
    ) -> Result<Summary> {
        let lost = self.lost(backend)?;
        let hits = backend.counter(Counter::Hits)?.unwrap_or(0);
        let arrived = is_stream.then_some(self.events + self.discarded + lost);
        let accounts = arrived.into_iter().chain(self.tables.iter().map(|table| table.hits));
        let gaps = accounts.map(|accounted| hits.wrapping_sub(accounted).cast_signed());
        let unfinished = backend.counter(Counter::Unfinished)?.unwrap_or(0);
        Ok(Summary {
            reason,
            command_status,
            hits,
            events: self.events,
            lost,
            discarded: self.discarded,
            undecided: backend.counter(Counter::Undecided)?.unwrap_or(0),
            missed: backend.counter(Counter::Missed)?,
            unfinished: unfinished.cast_signed().max(0).cast_unsigned(),
            unexplained: gaps.max_by_key(|gap| gap.unsigned_abs()).unwrap_or(0),
            skipped: None,
        })
    }

    pub(super) fn warnings(&self, summary: &Summary) -> Vec<String> {
        let in_kernel = summary.lost.saturating_sub(self.abandoned + self.damaged);
        let mut warnings = match summary.skipped {
            Some(skipped) => {
                losses::of_script(in_kernel, summary.undecided, summary.missed, skipped)
            }
            None => losses::of_run(in_kernel, summary.undecided, summary.missed),
        };
        let own = [
            (self.abandoned, "lost at the end because the output was slow; -o FILE is faster"),
            (self.damaged, "lost in damaged records; this is a bug in bprobe"),
        ];
        warnings.extend(own.into_iter().filter_map(|(count, fate)| losses::warning(count, fate)));
        for TableTotals { name, dropped, unreadable, .. } in &self.tables {
            warnings.extend(losses::of_table(name, *dropped, *unreadable));
        }
        warnings.extend(losses::of_unexplained(summary.unexplained));
        warnings
    }
}
