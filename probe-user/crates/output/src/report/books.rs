//! The losses of all the recordings, added up, and the warnings about them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::records;
use crate::{Reason, Summary, Table, losses};

#[derive(Default)]
pub(super) struct Books {
    pub(super) total: records::Summary,
    has_uncounted_misses: bool,
    /// Each table's dropped and unreadable hits.
    table_losses: BTreeMap<String, (u64, u64)>,
    /// The hits of each table that the report has printed.
    shown: BTreeMap<String, u64>,
    pub(super) skipped_tables: BTreeSet<String>,
    /// The hits for which the report's own filter had no value.
    pub(super) undecided: u64,
    /// The same for each recorded table. The tables of a run all have the same hits.
    pub(super) undecided_rows: BTreeMap<String, u64>,
    /// The hits that `--top` had cut from the tables that are added up.
    pub(super) cut: BTreeMap<String, u64>,
}

impl Books {
    pub(super) fn add_summary(&mut self, summary: records::Summary) {
        self.has_uncounted_misses |= summary.missed.is_none();
        let total = &mut self.total;
        total.lost = total.lost.saturating_add(summary.lost);
        total.undecided = total.undecided.saturating_add(summary.undecided);
        total.missed = total.missed.into_iter().chain(summary.missed).reduce(u64::saturating_add);
        if let Some(spans) = summary.spans {
            total.spans = Some(total.spans.unwrap_or_default().plus(spans));
        }
        total.unfinished = total.unfinished.saturating_add(summary.unfinished);
        total.unexplained = total.unexplained.saturating_add(summary.unexplained);
        total.reason = summary.reason;
    }

    pub(super) fn add_table(&mut self, table: &Table) {
        let (dropped, unreadable) = self.table_losses.entry(table.name.clone()).or_default();
        *dropped = dropped.saturating_add(table.dropped);
        *unreadable = unreadable.saturating_add(table.unreadable);
    }

    pub(super) fn add_shown(&mut self, table: &Table) {
        let hits = self.shown.entry(table.name.clone()).or_default();
        *hits = hits.saturating_add(table.hits());
    }

    /// The summary of a listing of so many events, or else of the printed tables. Its reason is that
    /// of the last run to end.
    pub(super) fn summary(&self, events: Option<u64>) -> Option<Summary> {
        let in_tables = self.shown.values().copied().max().unwrap_or(0);
        let records::Summary { lost, undecided, missed, unfinished, unexplained, spans, .. } =
            self.total;
        Some(Summary {
            reason: Reason::deserialize(&self.total.reason).ok()?,
            command_status: None,
            hits: events.map_or(in_tables, |events| events.saturating_add(lost)),
            events: events.unwrap_or(0),
            lost,
            discarded: 0,
            undecided: undecided.saturating_add(self.own_undecided()),
            missed: missed.filter(|count| *count > 0 || !self.has_uncounted_misses),
            unfinished,
            unexplained,
            skipped: None,
            spans,
        })
    }

    fn own_undecided(&self) -> u64 {
        self.undecided.saturating_add(self.undecided_rows.values().copied().max().unwrap_or(0))
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let records::Summary { lost, undecided, missed, unfinished, unexplained, spans, .. } =
            self.total;
        let of_tables = self.table_losses.iter().flat_map(|(name, (dropped, unreadable))| {
            losses::of_table(name, *dropped, *unreadable, false)
        });
        let recorded = losses::of_run(lost, undecided, missed)
            .into_iter()
            .chain(of_tables)
            .chain(self.has_uncounted_misses.then(|| losses::UNCOUNTED_MISSES.to_owned()))
            .chain(spans.into_iter().flat_map(losses::of_spans))
            .chain(losses::of_unfinished(unfinished, spans.is_some()))
            .chain(losses::of_unexplained(unexplained));
        let skipped = self.skipped_tables.iter().map(|name| {
            format!("skipped the table `{name}`, which is damaged or needs a newer bprobe")
        });
        let unfiltered = losses::warning(
            self.own_undecided(),
            "hit",
            "left out because --if had no value: one of its values is absent, is of another type, \
             or belongs to another probe, which `probe == \"NAME\" && …` keeps out",
        );
        let recorded = recorded.map(|warning| format!("while recording: {warning}"));
        let cut = self.cut.iter().filter_map(|(name, hits)| {
            let fate =
                format!("missing from the totals of `{name}`, which was recorded with --top");
            losses::warning(*hits, "hit", &fate)
        });
        recorded.chain(skipped).chain(unfiltered).chain(cut)
    }
}
