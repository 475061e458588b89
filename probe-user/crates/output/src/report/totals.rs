//! Tables that a report adds up: rows of recorded tables, or events as rows of one hit each.

use std::cmp::Reverse;

use indexmap::IndexMap;
use indexmap::map::Entry;
use probe_common::aggregate::{Amount, Bucket, Kind, Measure};

use super::tables::fill_gaps;
use crate::model::QUANTILES;
use crate::{Figures, Key, Row, Table, Value, losses};

pub(super) struct Total {
    /// Its rows are those that could not be added to the row with their key.
    table: Table,
    rows: IndexMap<Key, (u64, Figures)>,
    max_keys: usize,
    /// Whether the events' inputs are floats, once one has had a value.
    is_real: Option<bool>,
    /// The hits that the report itself could not take in.
    dropped: u64,
    unreadable: u64,
}

impl Total {
    /// Takes all of `like` but its rows and its counts.
    pub(super) fn new(like: &Table, max_keys: usize) -> Self {
        let Table { kind, figure, is_duration, .. } = *like;
        let (name, by) = (like.name.clone(), like.by.clone());
        let table = Table { name, by, kind, figure, is_duration, ..Table::default() };
        Self { table, rows: IndexMap::new(), max_keys, is_real: None, dropped: 0, unreadable: 0 }
    }

    pub(super) fn is_like(&self, other: &Table) -> bool {
        let own = &self.table;
        (&own.name, own.kind, &own.by, own.is_duration)
            == (&other.name, other.kind, &other.by, other.is_duration)
    }

    pub(super) fn add_table(&mut self, other: Table) {
        let own = &mut self.table;
        own.counted_hits = Some(own.counted_hits.unwrap_or(0).saturating_add(other.hits()));
        own.dropped = own.dropped.saturating_add(other.dropped);
        own.unreadable = own.unreadable.saturating_add(other.unreadable);
        own.lost = own.lost.saturating_add(other.lost);
        own.omitted = own.omitted.saturating_add(other.omitted);
        other.rows.into_iter().for_each(|row| self.add_row(row));
    }

    pub(super) fn add_hit(&mut self, key: Key, input: Option<Value<'_>>) {
        match input.map_or(Some(Figures::None), |input| self.figures_of(&input)) {
            Some(figures) => self.add_row(Row { key, count: 1, figures }),
            None => self.unreadable += 1,
        }
    }

    /// Quantiles are buckets until the end.
    fn figures_of(&mut self, input: &Value<'_>) -> Option<Figures> {
        let amount = match *input {
            Value::Double(bits) => {
                Amount::Real(Some(f64::from_bits(bits)).filter(|it| it.is_finite())?)
            }
            _ => input.number()?.into(),
        };
        let is_real = *self.is_real.get_or_insert(matches!(amount, Amount::Real(_)));
        Some(match self.table.kind? {
            Kind::Count => Figures::None,
            Kind::Sum => Figures::Sum(amount),
            Kind::Stats => {
                Figures::Stats { sum: amount, min: amount, max: amount, avg: amount.real() }
            }
            kind => Figures::Buckets(vec![
                Measure { is_real, ..Measure::real(kind) }.bucket_of(amount)?,
            ]),
        })
    }

    fn add_row(&mut self, Row { key, count, figures }: Row) {
        let is_full = self.rows.len() + self.table.rows.len() >= self.max_keys;
        let key = match self.rows.entry(key) {
            Entry::Vacant(_) if is_full => None,
            Entry::Vacant(row) => {
                row.insert((count, without_gaps(figures)));
                return;
            }
            Entry::Occupied(mut row) => {
                let (total, own) = row.get_mut();
                if add_figures(own, &figures, total.saturating_add(count)) {
                    *total = total.saturating_add(count);
                    return;
                }
                (!is_full).then(|| row.key().clone())
            }
        };
        match key {
            Some(key) => self.table.rows.push(Row { key, count, figures: without_gaps(figures) }),
            None => self.dropped = self.dropped.saturating_add(count),
        }
    }

    /// The table, largest row first, and the warnings about it.
    pub(super) fn finish(self) -> (Table, Vec<String>) {
        let Self { mut table, rows, is_real, dropped, unreadable, .. } = self;
        let mut warnings = losses::of_table(&table.name, dropped, unreadable, false);
        if !table.rows.is_empty() {
            warnings.push(format!(
                "`{}` has several rows for one key, since quantiles, assigned values and unlike \
                 buckets can't be added up; record events or --hist to merge them",
                table.name
            ));
        }
        table.dropped = table.dropped.saturating_add(dropped);
        table.unreadable = table.unreadable.saturating_add(unreadable);
        let row = |(key, (count, figures))| Row { key, count, figures };
        table.rows.splice(..0, rows.into_iter().map(row));
        let measure = Measure { is_real: is_real == Some(true), ..Measure::real(Kind::Quantiles) };
        for row in table.rows.iter_mut().filter(|_| table.kind == Some(Kind::Quantiles)) {
            if let Figures::Buckets(buckets) = &row.figures {
                let quantile = |(_, rank)| measure.quantile_of(buckets, rank).unwrap_or(0.into());
                row.figures = Figures::Quantiles(QUANTILES.map(quantile));
            }
        }
        fill_gaps(&mut table);
        table
            .rows
            .sort_by(|a, b| (Reverse(a.weight()), &a.key).cmp(&(Reverse(b.weight()), &b.key)));
        (table, warnings)
    }
}

fn without_gaps(mut figures: Figures) -> Figures {
    if let Figures::Buckets(buckets) = &mut figures {
        buckets.retain(|bucket| bucket.count > 0);
    }
    figures
}

/// `count` is that of both rows. Leaves `own` alone and gives `false` if they have no sum.
fn add_figures(own: &mut Figures, other: &Figures, count: u64) -> bool {
    match (own, other) {
        (_, Figures::None) => {}
        // A row that a script has zeroed has no figures.
        (own @ Figures::None, _) => *own = other.clone(),
        (Figures::Sum(sum), Figures::Sum(more)) => *sum = sum.plus(*more),
        (
            Figures::Stats { sum, min, max, avg },
            Figures::Stats { sum: more, min: least, max: most, .. },
        ) => {
            (*sum, *min, *max) = (sum.plus(*more), *least.min(min), *most.max(max));
            *avg = sum.real() / count as f64;
        }
        (Figures::Buckets(own), Figures::Buckets(more)) => return add_buckets(own, more),
        _ => return false,
    }
    true
}

/// Two histograms have a sum if no bucket of one cuts a bucket of the other.
fn add_buckets(own: &mut Vec<Bucket>, more: &[Bucket]) -> bool {
    let bounds = |it: &Bucket| (it.min.unwrap_or(i128::MIN), it.max.unwrap_or(i128::MAX));
    let place =
        |own: &[Bucket], new: &Bucket| own.partition_point(|it| bounds(it).1 < bounds(new).0);
    let filled = more.iter().filter(|bucket| bucket.count > 0);
    let fits = |new: &Bucket| {
        let next = own.get(place(own, new)).map(bounds);
        next.is_none_or(|next| next == bounds(new) || next.0 > bounds(new).1)
    };
    if !filled.clone().all(fits) {
        return false;
    }
    for new in filled {
        let at = place(own, new);
        match own.get_mut(at).filter(|it| bounds(it) == bounds(new)) {
            Some(same) => same.count = same.count.saturating_add(new.count),
            None => own.insert(at, *new),
        }
    }
    true
}
