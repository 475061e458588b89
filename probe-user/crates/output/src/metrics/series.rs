//! Which series a table's row becomes.

use probe_common::aggregate::{Aggregate, Content, Figure, Kind, Measure};

use crate::model::QUANTILES;

/// The most series of one table. The hits of further keys are counted as dropped.
const MOST_SERIES: usize = 100_000;
/// A histogram in powers of two ends here, at 73 minutes or 4 TB. The rest is under `+Inf`.
const HIGHEST_BOUND: i128 = 1 << 42;
/// One of durations starts here, since no probe measures less.
const SHORTEST_DURATION: i128 = 255;

/// The series that share a name and a type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Counter,
    /// `_sum` and `_count`, and the quantiles if the table has them. A sum is no counter, since a
    /// negative input lowers it.
    Summary,
    Histogram,
    Minimum,
    Maximum,
    /// What a script has assigned.
    Value,
}

impl Family {
    /// An aggregate's families, each with what it adds to the aggregate's name.
    pub(super) fn all_of(aggregate: &Aggregate) -> &'static [(Self, &'static str)] {
        let Content::Measured(measure, figure) = aggregate.content else {
            return &[(Self::Value, "")];
        };
        match (figure, measure.kind) {
            (Figure::Count, _) => &[(Self::Counter, "")],
            (Figure::Min, _) => &[(Self::Minimum, "")],
            (Figure::Max, _) => &[(Self::Maximum, "")],
            (Figure::Stats, _) => {
                &[(Self::Summary, ""), (Self::Minimum, "_min"), (Self::Maximum, "_max")]
            }
            (Figure::Sum | Figure::Avg, _) | (_, Kind::Quantiles) => &[(Self::Summary, "")],
            (Figure::Buckets, _) => &[(Self::Histogram, "")],
        }
    }

    pub(super) fn type_name(self) -> &'static str {
        match self {
            Self::Counter => "counter",
            Self::Summary => "summary",
            Self::Histogram => "histogram",
            Self::Minimum | Self::Maximum | Self::Value => "gauge",
        }
    }
}

pub(super) fn most_rows(aggregate: &Aggregate) -> usize {
    let series_of = |(family, _): &(Family, &str)| match family {
        Family::Histogram => bounds(aggregate).len() + 3,
        Family::Summary => QUANTILES.len() + 2,
        _ => 1,
    };
    MOST_SERIES / Family::all_of(aggregate).iter().map(series_of).sum::<usize>()
}

/// The upper bound of a histogram's bucket.
pub(super) struct Bound {
    /// The highest `max` of the table's buckets that it covers.
    pub(super) max: i128,
    pub(super) le: f64,
}

/// A histogram's finite bounds, lowest first. They follow from the request alone, so they are the
/// same for all rows, scrapes and machines.
pub(super) fn bounds(aggregate: &Aggregate) -> Vec<Bound> {
    let Some(measure) = aggregate.measure() else { return Vec::new() };
    let lowest = if aggregate.is_duration { SHORTEST_DURATION } else { -1 };
    let is_shown = |max: &i128| {
        matches!(measure.kind, Kind::LinearHist { .. }) || (lowest..HIGHEST_BOUND).contains(max)
    };
    let all = measure.buckets(&vec![0; measure.cells() as usize]);
    let maxima = all.iter().rev().filter_map(|bucket| bucket.max).filter(is_shown);
    let mut bounds = Vec::from_iter(
        maxima.map(|max| Bound { max, le: in_base_unit(aggregate, highest_input(measure, max)) }),
    );
    // Past 2^53, neighbours can be the same float.
    bounds.dedup_by_key(|bound| bound.le);
    bounds.reverse();
    bounds
}

/// A float is counted as the integer below it.
fn highest_input(measure: Measure, max: i128) -> f64 {
    if measure.is_real { ((max + 1) as f64).next_down() } else { max as f64 }
}

pub(super) fn in_base_unit(aggregate: &Aggregate, number: f64) -> f64 {
    if aggregate.is_duration { number / 1e9 } else { number }
}
