//! An aggregate's rows in user space: merged by what their keys read as, then ranked.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use probe_common::aggregate::{Aggregate, Kind, Measure};

use super::json;
use super::model::{Figures, Key, QUANTILES, Row, Stacks, Table};
use super::value::Named;

#[derive(Default)]
pub struct Rows {
    /// Two keys are one when a recording couldn't tell them apart, whatever their bytes and types.
    by_identity: HashMap<(Vec<u8>, Stacks), (Key, Vec<u64>)>,
    pub dropped: u64,
    pub unreadable: u64,
}

impl Rows {
    /// The cells of a key's row, which starts as zeros. `None` for a new key past `max_keys`.
    pub fn cells(
        &mut self,
        measure: Measure,
        values: &[Named<'_>],
        stacks: &Stacks,
        max_keys: usize,
    ) -> Option<&mut [u64]> {
        let is_full = self.by_identity.len() >= max_keys;
        let (_, cells) = match self.by_identity.entry((json::identity(values), stacks.clone())) {
            Entry::Occupied(row) => row.into_mut(),
            Entry::Vacant(_) if is_full => return None,
            Entry::Vacant(row) => {
                let values = values.iter().map(|(_, value)| value.detached()).collect();
                let key = Key { values, stacks: stacks.clone() };
                row.insert((key, vec![0; measure.cells() as usize]))
            }
        };
        Some(cells)
    }

    /// The `top` rows of the highest rank, or all.
    pub fn into_table(self, aggregate: &Aggregate, lost: u64, top: Option<usize>) -> Table {
        let measure = aggregate.measure;
        let mut ranked: Vec<_> = self
            .by_identity
            .into_values()
            .map(|(key, cells)| {
                let count = measure.count(&cells);
                let size =
                    if measure.kind == Kind::Sum { measure.sum(&cells) } else { count.into() };
                (Reverse(size), key, count, cells)
            })
            .filter(|(_, _, count, _)| *count > 0)
            .collect();
        ranked.sort_unstable();
        let rows = ranked.into_iter().map(|(_, key, count, cells)| Row {
            key,
            count,
            figures: figures(measure, count, &cells),
        });
        let mut table = Table {
            name: aggregate.name.clone(),
            kind: measure.kind.name(),
            by: aggregate.by.clone(),
            is_duration: aggregate.is_duration,
            rows: rows.collect(),
            dropped: self.dropped,
            unreadable: self.unreadable,
            lost,
            counted_hits: None,
            omitted: 0,
        };
        top.into_iter().for_each(|top| table.keep_top(top));
        table
    }
}

pub(super) fn figures(measure: Measure, count: u64, cells: &[u64]) -> Figures {
    match measure.kind {
        Kind::Count => Figures::None,
        Kind::Sum => Figures::Sum(measure.sum(cells)),
        Kind::Stats => {
            let sum = measure.sum(cells);
            let avg = sum as f64 / count as f64;
            Figures::Stats { sum, min: measure.min(cells), max: measure.max(cells), avg }
        }
        Kind::Hist | Kind::FineHist { .. } | Kind::LinearHist { .. } => {
            let all = measure.buckets(cells).into_iter();
            let mut buckets: Vec<_> = all.skip_while(|bucket| bucket.count == 0).collect();
            while buckets.pop_if(|bucket| bucket.count == 0).is_some() {}
            Figures::Buckets(buckets)
        }
        // Only a row without hits lacks a quantile.
        Kind::Quantiles => Figures::Quantiles(
            QUANTILES.map(|(_, rank)| measure.quantile(cells, rank).unwrap_or_default()),
        ),
    }
}
