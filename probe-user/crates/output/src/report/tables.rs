//! A recording's tables, restored for the printers.

use probe_common::aggregate::{Amount, Bucket, Kind};
use serde_json::Number;

use super::request::Request;
use super::values::{self, Shapes};
use super::{fields, records};
use crate::{Figures, Key, Row, Stacks, Table};

/// A recording doesn't keep the parameters of `lhist`. Its buckets carry their own bounds.
const LINEAR: Kind = Kind::LinearHist { min: i64::MIN, max: i64::MAX, step: 1 };
const KINDS: [Kind; 6] = [Kind::Count, Kind::Sum, Kind::Stats, Kind::Hist, LINEAR, Kind::Quantiles];
/// Text draws a longer run of empty buckets as one line, so no more are needed.
const MOST_EMPTY_BUCKETS: usize = 8;
/// bprobe itself writes fewer than half as many buckets in a row, and no more parts in a key.
const MAX_BUCKETS: usize = 10_000;
const MAX_KEY_PARTS: usize = 4096;

/// `None` if its kind is unknown, or a row lacks what that kind has, or is beyond the limits.
pub(super) fn restore(recorded: records::Aggregate, shapes: &Shapes) -> Option<Table> {
    let records::Aggregate { name, by, dropped, unreadable, lost, omitted, .. } = recorded;
    let counted_hits = recorded.hits;
    let mut kinds = KINDS.into_iter().map(Some).chain([None]);
    let kind = kinds.find(|kind| Table::kind_name(*kind) == recorded.kind)?;
    let shapes: Vec<&str> = by.iter().map(|name| shapes.of(name)).collect();
    let restore_row = |row: records::RecordedRow| {
        let buckets = row.buckets.as_ref().map_or(0, Vec::len);
        if row.key.len() < by.len() || by.len() > MAX_KEY_PARTS || buckets > MAX_BUCKETS {
            return None;
        }
        let figures = figures(kind, &row)?;
        let value = |((name, shape), json): ((&String, &&str), _)| {
            values::value(json, shape, row.key_status.of(name), row.key_bytes.of(name))
        };
        let values = by.iter().zip(&shapes).zip(&row.key).map(value).collect();
        let is_value = |name: &str| by.iter().any(|it| it == name);
        let stacks = values::stacks(
            row.kstack,
            row.ustack,
            &row.key_status,
            row.stack_status.as_ref(),
            is_value,
        );
        Some(Row { key: Key { values, stacks }, count: row.count, figures })
    };
    let rows = recorded.rows.into_iter().map(restore_row).collect::<Option<_>>()?;
    let is_duration = recorded.unit.is_some_and(|unit| unit == "ns");
    let mut table = Table {
        name,
        kind,
        by,
        is_duration,
        rows,
        dropped,
        unreadable,
        lost,
        omitted,
        counted_hits,
        figure: kind.map(Kind::figure).unwrap_or_default(),
        ..Table::default()
    };
    fill_gaps(&mut table);
    Some(table)
}

/// Applies `--if` to the rows, and gives them the keys of `--by`. Returns the hits of the rows for
/// which the filter had no value.
pub(super) fn select(
    table: &mut Table,
    request: &Request,
    host: Option<&str>,
    shapes: &Shapes,
) -> u64 {
    let (mut undecided, mut removed) = (0u64, 0u64);
    table.rows.retain_mut(|row| {
        let lookup = |text: &str| fields::of_row((&table.by, &row.key.values), host, text, shapes);
        let verdict = request.admits(&lookup);
        if verdict != Some(true) {
            undecided = undecided.saturating_add(if verdict.is_none() { row.count } else { 0 });
            removed = removed.saturating_add(row.count);
        } else if !request.keys.is_empty() {
            row.key.values = request.key(&lookup);
            if !request.by_stack && !request.format.draws_stacks() {
                row.key.stacks = Stacks::default();
            }
        }
        verdict == Some(true)
    });
    table.counted_hits = table.counted_hits.map(|hits| hits.saturating_sub(removed));
    if !request.keys.is_empty() {
        table.by = request.keys.iter().map(|(name, _)| name.clone()).collect();
    }
    undecided
}

/// A script's map keeps its name, and one of assigned values has no counts to show.
pub(super) fn keep_only_counts(table: &mut Table) {
    if table.kind.is_none() {
        return;
    }
    if !table.is_map() {
        table.name = Kind::Count.name().to_owned();
    }
    (table.kind, table.figure, table.is_duration) =
        (Some(Kind::Count), Kind::Count.figure(), false);
    table.rows.iter_mut().for_each(|row| row.figures = Figures::None);
}

fn integer(number: &Option<Number>) -> Option<i128> {
    number.as_ref()?.as_i128()
}

fn amount(number: &Option<Number>) -> Option<Amount> {
    integer(number).map(Amount::Integer).or_else(|| number.as_ref()?.as_f64().map(Amount::Real))
}

fn figures(kind: Option<Kind>, row: &records::RecordedRow) -> Option<Figures> {
    Some(match kind {
        Some(Kind::Sum) => Figures::Sum(amount(&row.sum)?),
        None => {
            let (status, bytes) = (row.status.of("value"), row.bytes.of("value"));
            Figures::Value(values::value(&row.value, "", status, bytes))
        }
        // A script's `zero` leaves rows without extremes.
        Some(Kind::Stats) if row.count == 0 => Figures::None,
        Some(Kind::Stats) => Figures::Stats {
            sum: amount(&row.sum)?,
            min: amount(&row.min)?,
            max: amount(&row.max)?,
            avg: row.avg?,
        },
        Some(Kind::Hist | Kind::FineHist { .. } | Kind::LinearHist { .. }) => {
            let bucket = |it: &records::Bucket| Bucket {
                min: integer(&it.min),
                max: integer(&it.max),
                count: it.count,
            };
            Figures::Buckets(row.buckets.as_ref()?.iter().map(bucket).collect())
        }
        Some(Kind::Quantiles) => Figures::Quantiles([
            amount(&row.p50)?,
            amount(&row.p90)?,
            amount(&row.p99)?,
            amount(&row.p999)?,
        ]),
        Some(Kind::Count) => Figures::None,
    })
}

/// Puts the empty buckets of a histogram back between those with hits.
pub(super) fn fill_gaps(table: &mut Table) {
    let histograms = table.rows.iter_mut().filter_map(|row| match &mut row.figures {
        Figures::Buckets(buckets) => Some(buckets),
        _ => None,
    });
    let histograms = Vec::from_iter(histograms);
    let widths =
        histograms.iter().flat_map(|it| it.iter()).filter_map(|it| Some(it.max? - it.min? + 1));
    let step = match table.kind {
        Some(kind @ Kind::LinearHist { step, .. }) if kind != LINEAR => Some(step.into()),
        _ => widths.max().filter(|step| *step > 0),
    };
    let is_linear = matches!(table.kind, Some(Kind::LinearHist { .. }));
    for buckets in histograms {
        *buckets = with_gaps(buckets, |min| if is_linear { step } else { Some(min.max(1)) });
    }
}

/// `width_at` may know how wide the empty buckets are.
fn with_gaps(recorded: &[Bucket], width_at: impl Fn(i128) -> Option<i128>) -> Vec<Bucket> {
    let mut buckets: Vec<Bucket> = Vec::new();
    for &next in recorded {
        for _ in 0..MOST_EMPTY_BUCKETS {
            let gap = buckets.last().and_then(|last| last.max).map(|max| max + 1).zip(next.min);
            let Some((min, end)) = gap.filter(|(min, end)| min < end) else { break };
            let end = width_at(min).map_or(end, |width| end.min(min + width));
            buckets.push(Bucket { min: Some(min), max: Some(end - 1), count: 0 });
        }
        buckets.push(next);
    }
    buckets
}
