//! An aggregate's rows in user space: decoded, merged by what their keys read as, then ranked.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::mem;

use probe_common::aggregate::{Aggregate, Content, Figure, Kind, Measure};
use probe_common::plan::{Plan, Reset, Side, Snapshot};
use probe_common::record::{Purpose, Slot};
use probe_common::script::Convention;
use probe_common::stack::Symbolizer;
use probe_host::error::Result;
use rustc_hash::FxHashMap;

use super::decode::{Decoder, ReadTable, sample_input};
use super::json;
use super::model::{Event, Figures, Key, QUANTILES, Row, Stacks, Table};
use super::value::Named;

/// Gathers the rows of one [`Table`].
#[derive(Clone)]
pub struct TableBuilder<'a> {
    aggregate: &'a Aggregate,
    /// Two keys share a row if a recording couldn't tell them apart, whatever their bytes and types.
    pub(crate) measured: FxHashMap<(Vec<u8>, Stacks), (Key, Vec<u64>)>,
    /// Assigned values can't be added up, so here each key keeps its own row.
    pub(crate) assigned: Vec<Row>,
    pub(crate) dropped: u64,
    pub(crate) unreadable: u64,
}

impl<'a> TableBuilder<'a> {
    pub fn new(aggregate: &'a Aggregate) -> Self {
        let (measured, assigned, dropped, unreadable) = Default::default();
        Self { aggregate, measured, assigned, dropped, unreadable }
    }

    /// Adds a hit that came as a record. `key` is that record, decoded.
    pub fn add_sample(
        &mut self,
        key: &Event<'_>,
        input: Option<&Slot>,
        record: &[u8],
        max_keys: usize,
    ) {
        let value = input.map_or(Some(0), |slot| sample_input(slot, record));
        self.add_hit(value.map(|value| (&key.values[..], &key.stacks, value)), max_keys);
    }

    /// Adds a hit that came as the bytes of a key, with its input.
    pub fn add_keyed(
        &mut self,
        (key, input): (&[u8], u64),
        max_keys: usize,
        decoder: &mut Decoder<'_>,
        read_table: ReadTable<'_>,
    ) -> Result<()> {
        let aggregate = self.aggregate;
        let key = decoder.fetching_stacks(read_table, |it| it.key(aggregate, key))?;
        self.add_hit(key.as_ref().map(|(values, stacks)| (&values[..], stacks, input)), max_keys);
        Ok(())
    }

    fn add_hit(&mut self, hit: Option<(&[Named<'_>], &Stacks, u64)>, max_keys: usize) {
        let Some((measure, (values, stacks, input))) = self.aggregate.measure().zip(hit) else {
            self.unreadable += 1;
            return;
        };
        match self.cells(measure, values, stacks, max_keys) {
            Some(cells) => measure.record(cells, input),
            None => self.dropped += 1,
        }
    }

    /// What is left of its rows after they were read, and perhaps reset.
    pub fn after(&self, reset: Option<Reset>) -> Self {
        let mut left = match reset {
            None => return self.clone(),
            Some(Reset::Empty) => return Self::new(self.aggregate),
            Some(Reset::Zeros) => Self { dropped: 0, unreadable: 0, ..self.clone() },
        };
        left.measured.values_mut().for_each(|(_, cells)| cells.fill(0));
        left
    }

    /// Adds the content of the aggregate's table in the back end. The hits of new keys past
    /// `max_keys` are dropped.
    pub fn add_snapshot(
        &mut self,
        max_keys: usize,
        snapshot: &Snapshot,
        decoder: &mut Decoder<'_>,
        read_table: ReadTable<'_>,
    ) -> Result<()> {
        let aggregate = self.aggregate;
        let Some(table) = aggregate.table().map(|id| decoder.plan.table(id)) else { return Ok(()) };
        self.dropped += snapshot.dropped;
        self.unreadable += snapshot.unreadable;
        for (key, share) in &snapshot.rows {
            let key = decoder.fetching_stacks(read_table, |it| it.key(aggregate, key))?;
            match (&aggregate.content, key) {
                (Content::Measured(measure, _), Some((values, stacks))) => {
                    match self.cells(*measure, &values, &stacks, max_keys) {
                        Some(cells) => table.merge(cells, share),
                        None => self.dropped += measure.count(share),
                    }
                }
                (Content::Plain(slot), Some((values, stacks))) => {
                    let value = decoder.fetching_stacks(read_table, |it| {
                        it.value(slot, bytemuck::cast_slice(share), None).detached()
                    })?;
                    let key = owned_key(&values, stacks);
                    self.assigned.push(Row { key, count: 1, figures: Figures::Value(value) });
                }
                (_, None) => self.unreadable += aggregate.measure().map_or(1, |it| it.count(share)),
            }
        }
        Ok(())
    }

    /// Asks again for the names that were pending when their hits came, and merges the rows that
    /// then read the same.
    pub fn settle_names(&mut self, symbolizer: &mut dyn Symbolizer) {
        let Some(measure) = self.aggregate.measure() else { return };
        let is_pending = |stacks: &Stacks| {
            stacks.user.iter().flat_map(|stack| &stack.frames).any(|it| it.pending.is_some())
        };
        let rows = Vec::from_iter(self.measured.extract_if(|(_, stacks), _| is_pending(stacks)));
        let table = measure.table(String::new(), 0, 0);
        for ((identity, _), (mut key, share)) in rows {
            let frames = key.stacks.user.iter_mut().flat_map(|stack| &mut stack.frames);
            for frame in frames.filter(|frame| frame.pending.is_some()) {
                *frame = symbolizer.settle(frame).into();
            }
            let row = self.measured.entry((identity, key.stacks.clone()));
            table.merge(&mut row.or_insert_with(|| (key, vec![0; share.len()])).1, &share);
        }
    }

    /// The cells of a key's row, which starts as zeros. `None` for a new key past `max_keys`.
    pub(crate) fn cells(
        &mut self,
        measure: Measure,
        values: &[Named<'_>],
        stacks: &Stacks,
        max_keys: usize,
    ) -> Option<&mut [u64]> {
        let is_full = self.measured.len() >= max_keys;
        let (_, cells) = match self.measured.entry((json::identity(values), stacks.clone())) {
            Entry::Occupied(row) => row.into_mut(),
            Entry::Vacant(_) if is_full => return None,
            Entry::Vacant(row) => {
                row.insert((owned_key(values, stacks.clone()), vec![0; measure.cells() as usize]))
            }
        };
        Some(cells)
    }

    /// Takes the rows out, and keeps the `top` of the highest rank, or all.
    pub fn take(&mut self, plan: &Plan, top: Option<usize>) -> Table {
        let Self { aggregate, measured, assigned: mut rows, dropped, unreadable } =
            mem::replace(self, Self::new(self.aggregate));
        let (mut kind, mut figure) = (None, Figure::default());
        if let Content::Measured(measure, shown) = aggregate.content {
            (kind, figure) = (Some(measure.kind), shown);
            rows.extend(measured.into_values().map(|(key, cells)| {
                let count = measure.count(&cells);
                Row { key, count, figures: figures(measure, count, &cells) }
            }));
        }
        let stack_positions = stack_positions(plan, aggregate);
        let mut by = aggregate.by.clone();
        stack_positions.iter().rev().for_each(|(position, _)| _ = by.remove(*position));
        let mut table = Table {
            name: aggregate.name.clone(),
            kind,
            figure,
            by,
            stack_positions,
            series: aggregate.series,
            is_duration: aggregate.is_duration,
            dropped,
            unreadable,
            ..Table::default()
        };
        match plan.convention {
            Convention::Bprobe => {
                rows.retain(|row| row.count > 0);
                rows.sort_unstable_by(|a, b| {
                    (Reverse(a.weight()), &a.key).cmp(&(Reverse(b.weight()), &b.key))
                });
                table.rows = rows;
                top.into_iter().for_each(|top| table.keep_top(top));
            }
            Convention::Bpftrace => {
                rows.sort_by_cached_key(|row| (row.number(figure), table.key_parts(&row.key)));
                rows.reverse();
                table.rows = rows;
                // The rows of a series are its intervals, which a chart needs all of.
                top.filter(|_| table.series.is_none())
                    .into_iter()
                    .for_each(|top| table.keep_first(top));
            }
        }
        table
    }
}

fn owned_key(values: &[Named<'_>], stacks: Stacks) -> Key {
    Key { values: values.iter().map(|(_, value)| value.detached()).collect(), stacks }
}

/// The named parts of the key that the decoder takes out as a row's [`Stacks`].
pub(crate) fn stack_positions(plan: &Plan, aggregate: &Aggregate) -> Vec<(usize, Side)> {
    let is_key = |purpose: &Purpose| matches!(purpose, Purpose::Key | Purpose::Sample { .. });
    let slots: Vec<&Slot> = match &aggregate.key {
        Some(slots) => slots.iter().collect(),
        None => {
            let layout = plan.layouts.iter().find(|layout| is_key(&layout.purpose));
            layout.iter().flat_map(|it| &it.fields).map(|field| &field.slot).collect()
        }
    };
    let first = |side| {
        let mut named = slots.iter().take(aggregate.by.len());
        Some((named.position(|slot| slot.shape.stack_side() == Some(side))?, side))
    };
    let mut positions = Vec::from_iter([Side::Kernel, Side::User].into_iter().filter_map(first));
    positions.sort_by_key(|(position, _)| *position);
    positions
}

fn figures(measure: Measure, count: u64, cells: &[u64]) -> Figures {
    match measure.kind {
        Kind::Count => Figures::None,
        Kind::Sum => Figures::Sum(measure.sum(cells)),
        // A row that a script has zeroed has no extremes and no mean.
        Kind::Stats if count == 0 => Figures::None,
        Kind::Stats => {
            let sum = measure.sum(cells);
            let avg = sum.real() / count as f64;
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
            QUANTILES.map(|(_, rank)| measure.quantile(cells, rank).unwrap_or(0.into())),
        ),
    }
}
