//! A recording's tables, restored for the printers.

use probe_common::aggregate::{Amount, Bucket, Kind};
use serde_json::Number;

use super::records;
use super::values::{self, Shapes};
use crate::{Figures, Key, Row, Table};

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
    let buckets = recorded.rows.iter().flat_map(|row| row.buckets.iter().flatten());
    let widths = buckets.filter_map(|it| Some(integer(&it.max)? - integer(&it.min)? + 1));
    let step = widths.max().filter(|step| *step > 0);
    let shapes: Vec<&str> = by.iter().map(|name| shapes.of(name)).collect();
    let restore_row = |row: records::RecordedRow| {
        let buckets = row.buckets.as_ref().map_or(0, Vec::len);
        if row.key.len() < by.len() || by.len() > MAX_KEY_PARTS || buckets > MAX_BUCKETS {
            return None;
        }
        let figures = figures(kind, &row, step)?;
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
    Some(Table {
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
    })
}

fn integer(number: &Option<Number>) -> Option<i128> {
    number.as_ref()?.as_i128()
}

fn amount(number: &Option<Number>) -> Option<Amount> {
    integer(number).map(Amount::Integer).or_else(|| number.as_ref()?.as_f64().map(Amount::Real))
}

fn figures(kind: Option<Kind>, row: &records::RecordedRow, step: Option<i128>) -> Option<Figures> {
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
        Some(Kind::Hist | Kind::FineHist { .. }) => {
            Figures::Buckets(with_gaps(row.buckets.as_ref()?, |min| Some(min.max(1))))
        }
        Some(Kind::LinearHist { .. }) => {
            Figures::Buckets(with_gaps(row.buckets.as_ref()?, |_| step))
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

/// Puts back the empty buckets between the recorded ones. `width_at` may know how wide they are.
fn with_gaps(recorded: &[records::Bucket], width_at: impl Fn(i128) -> Option<i128>) -> Vec<Bucket> {
    let mut buckets: Vec<Bucket> = Vec::new();
    for next in recorded {
        let next = Bucket { min: integer(&next.min), max: integer(&next.max), count: next.count };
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
