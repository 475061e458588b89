//! An aggregate's rows over a whole run. A row never leaves, and takes in each hit once.

use probe_common::aggregate::{Aggregate, Home};
use probe_common::plan::{Snapshot, TableId};
use probe_common::record::Slot;
use probe_host::error::Result;
use rustc_hash::FxHashMap;

use super::series;
use crate::{Decoder, Event, ReadTable, TableBuilder};

pub struct Totals<'a> {
    pub(super) aggregate: &'a Aggregate,
    pub(crate) rows: TableBuilder<'a>,
    /// The most rows whose series fit on a page.
    pub(super) most_rows: usize,
    /// What the back end's table held at the last look since its last reset. Only what it has gained
    /// is added, so no count goes back if a key comes to read differently.
    seen: FxHashMap<Vec<u8>, Vec<u64>>,
    seen_dropped: u64,
    seen_unreadable: u64,
}

impl<'a> Totals<'a> {
    pub fn new(aggregate: &'a Aggregate) -> Self {
        Self {
            aggregate,
            rows: TableBuilder::new(aggregate),
            most_rows: series::most_rows(aggregate),
            seen: FxHashMap::default(),
            seen_dropped: 0,
            seen_unreadable: 0,
        }
    }

    /// The table whose content [`Self::update`] takes.
    pub fn table(&self) -> Option<TableId> {
        self.aggregate.lasting_table.or(self.aggregate.table())
    }

    /// See [`TableBuilder::add_sample`].
    pub fn add_sample(
        &mut self,
        key: &Event<'_>,
        input: Option<&Slot>,
        record: &[u8],
        max_keys: usize,
    ) {
        if self.aggregate.home == Home::UserSpace {
            self.rows.add_sample(key, input, record, max_keys.min(self.most_rows));
        }
    }

    /// See [`TableBuilder::add_keyed`].
    pub fn add_keyed(
        &mut self,
        sample: (&[u8], u64),
        max_keys: usize,
        decoder: &mut Decoder<'_>,
        read_table: ReadTable<'_>,
    ) -> Result<()> {
        self.rows.add_keyed(sample, max_keys.min(self.most_rows), decoder, read_table)
    }

    /// Brings the rows up to date with what the table holds now.
    pub fn update(
        &mut self,
        current: &Snapshot,
        decoder: &mut Decoder<'_>,
        read_table: ReadTable<'_>,
    ) -> Result<()> {
        if let Some(table) = self.table().map(|id| decoder.plan.table(id)) {
            let gain = |seen: &mut u64, now: u64| now.saturating_sub(std::mem::replace(seen, now));
            let gained = Snapshot {
                dropped: gain(&mut self.seen_dropped, current.dropped),
                unreadable: gain(&mut self.seen_unreadable, current.unreadable),
                rows: match self.aggregate.measure() {
                    Some(_) => self.gained_rows(current, &table.max_cells),
                    None => current.rows.clone(),
                },
            };
            // A script's plain map is shown as it is now.
            self.rows.assigned.clear();
            let max_keys = self.most_rows.min(table.max_keys as usize);
            self.rows.add_snapshot(max_keys, &gained, decoder, read_table)?;
        }
        self.rows.settle_names(decoder.symbolizer);
        Ok(())
    }

    /// Takes in what the aggregate's own table held when it was reset.
    pub fn note_reset(
        &mut self,
        taken: &Snapshot,
        decoder: &mut Decoder<'_>,
        read_table: ReadTable<'_>,
    ) -> Result<()> {
        if self.aggregate.lasting_table.is_none() {
            self.update(taken, decoder, read_table)?;
            self.seen.clear();
            (self.seen_dropped, self.seen_unreadable) = (0, 0);
        }
        Ok(())
    }

    fn gained_rows(&mut self, current: &Snapshot, max_cells: &[u32]) -> Vec<(Vec<u8>, Vec<u64>)> {
        let mut gained = Vec::new();
        for (key, cells) in &current.rows {
            let seen = self.seen.entry(key.clone()).or_insert_with(|| vec![0; cells.len()]);
            if seen != cells {
                // A maximum can be merged twice without harm.
                let gain = |(index, (now, before)): (u32, (&u64, &u64))| {
                    if max_cells.contains(&index) { *now } else { now.wrapping_sub(*before) }
                };
                gained.push((key.clone(), (0..).zip(cells.iter().zip(&*seen)).map(gain).collect()));
                seen.clone_from(cells);
            }
        }
        gained
    }
}
