//! What printers print: a trace's start, its events and tables, and its summary.

use std::borrow::Cow;
use std::cmp::Reverse;

use probe_common::aggregate::{Aggregate, Amount, Bucket, Figure, Kind, Series};
use probe_common::plan::Side;
use probe_common::site_info::SiteInfo;
use probe_common::stack::Stack;
use serde::{Deserialize, Serialize};

use super::value::{Named, Value, function_name};

#[derive(Default, Serialize)]
pub struct Start<'a> {
    pub backend: &'a str,
    pub kernel: &'a str,
    pub host: Option<&'a str>,
    pub architecture: Option<&'a str>,
    pub command_line: &'a [String],
    pub realtime_offset: i64,
    /// The events are spans that are still open, and their time is when they opened.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub outstanding: bool,
    pub sites: &'a [SiteInfo],
    /// The tables to come, where they are known ahead.
    #[serde(skip)]
    pub aggregates: &'a [Aggregate],
}

#[derive(Debug, Default)]
pub struct Event<'a> {
    /// Only in a report of several recordings.
    pub host: Option<&'a str>,
    pub time: u64,
    pub cpu: u32,
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub uid: Option<u32>,
    pub comm: Option<Cow<'a, str>>,
    pub probe: &'a str,
    /// Its site's label, if that has one.
    pub label: Option<&'a str>,
    pub site: u32,
    pub values: Vec<Named<'a>>,
    pub stacks: Stacks,
    pub path: Option<Path>,
}

pub type Path = probe_common::path::Path<Named<'static>>;

/// The stacks of an event or a row: the first of each side among its fields. Formats show them
/// apart from the values, and flame graphs draw them. An absent stack has a status and no frames.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Stacks {
    pub kernel: Option<Stack>,
    pub user: Option<Stack>,
}

impl Stacks {
    /// What the output calls them.
    pub(crate) const KERNEL: &str = "kstack";
    pub(crate) const USER: &str = "ustack";

    pub(crate) fn of(&self, side: Side) -> Option<&Stack> {
        if side == Side::Kernel { &self.kernel } else { &self.user }.as_ref()
    }

    /// The kernel's comes first, since its frames are the inner ones.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, &Stack)> {
        let kernel = self.kernel.iter().map(|stack| (Self::KERNEL, stack));
        kernel.chain(self.user.iter().map(|stack| (Self::USER, stack)))
    }

    /// The functions of both, innermost first. The reason for missing frames stands in their place.
    pub(crate) fn functions(&self) -> Vec<Cow<'_, str>> {
        let mut names = Vec::new();
        for (_, stack) in self.named() {
            names.extend(stack.frames.iter().map(|frame| function_name(frame)));
            names.extend(stack.status.map(|status| format!("[{status}]").into()));
        }
        names
    }
}

/// An aggregate's content over one interval, or a whole run.
#[derive(Debug, Default)]
pub struct Table {
    pub name: String,
    /// `None` where the rows hold assigned values.
    pub kind: Option<Kind>,
    /// The one figure that bpftrace's text shows of a row.
    pub figure: Figure,
    /// What bpftrace's text divides that figure by. Other formats stay exact.
    pub divisor: Option<u64>,
    /// The names of the values in a key.
    pub by: Vec<String>,
    /// Where a row's stacks stood among the parts of the key, as the user wrote it.
    pub stack_positions: Vec<(usize, Side)>,
    pub series: Option<Series>,
    pub is_duration: bool,
    /// Largest first.
    pub rows: Vec<Row>,
    pub dropped: u64,
    pub unreadable: u64,
    pub lost: u64,
    pub omitted: u64,
    /// The handlers' own count of its hits, which is independent of the figures above. A script's
    /// map has none, since its rows can be overwritten and deleted.
    pub counted_hits: Option<u64>,
}

impl Table {
    pub(crate) fn kind_name(kind: Option<Kind>) -> &'static str {
        kind.map_or("value", Kind::name)
    }

    /// A key's values with its stacks back in their places.
    pub(crate) fn key_parts(&self, key: &Key) -> Vec<Value<'static>> {
        let mut parts = key.values.clone();
        for (position, side) in &self.stack_positions {
            let stack = key.stacks.of(*side).cloned().unwrap_or_default();
            parts.insert(parts.len().min(*position), Value::Stack(stack));
        }
        parts
    }

    /// Whether it is a script's `@map`.
    pub(crate) fn is_map(&self) -> bool {
        self.name.starts_with('@')
    }

    pub fn hits(&self) -> u64 {
        self.counted_hits.unwrap_or_else(|| self.accounted_hits())
    }

    pub fn accounted_hits(&self) -> u64 {
        self.rows.iter().map(|row| row.count).fold(self.hits_in_no_row(), u64::saturating_add)
    }

    pub(crate) fn hits_in_no_row(&self) -> u64 {
        let uncounted = [self.dropped, self.unreadable, self.lost, self.omitted];
        uncounted.into_iter().fold(0, u64::saturating_add)
    }

    /// Keeps the `top` rows of the highest rank, largest first; among equals, the earlier ones.
    pub(crate) fn keep_top(&mut self, top: usize) {
        let is_duration = self.is_duration;
        self.rows.sort_by_cached_key(|row| Reverse((row.rank(is_duration), row.weight())));
        self.keep_first(top);
        self.rows.sort_by_key(|row| Reverse(row.weight()));
    }

    pub(crate) fn keep_first(&mut self, top: usize) {
        let beyond = self.rows.split_off(top.min(self.rows.len()));
        self.omitted = beyond.iter().map(|row| row.count).fold(self.omitted, u64::saturating_add);
    }

    pub fn omit_zeros(&mut self) {
        let figure = self.figure;
        let zeros = self.rows.extract_if(.., |row| row.number(figure) == Some(0.into()));
        self.omitted = zeros.map(|row| row.count).fold(self.omitted, u64::saturating_add);
    }

    pub(crate) fn has_stacks(&self) -> bool {
        self.rows.iter().any(|row| row.key.stacks.named().next().is_some())
    }
}

#[derive(Clone, Debug)]
pub struct Row {
    pub key: Key,
    pub count: u64,
    pub(crate) figures: Figures,
}

impl Row {
    /// The average of `stats`, the median of `quantiles`, or the start of a histogram's median bucket.
    pub(crate) fn typical_value(&self) -> Option<Amount> {
        match &self.figures {
            Figures::Stats { avg, .. } => Some(Amount::Real(*avg).rounded().into()),
            Figures::Quantiles([median, ..]) => Some(*median),
            Figures::Buckets(buckets) => {
                let mut so_far = 0u64;
                let median = buckets.iter().find(|bucket| {
                    so_far = so_far.saturating_add(bucket.count);
                    so_far >= self.count.div_ceil(2)
                })?;
                median.min.or(median.max).map(Amount::from)
            }
            Figures::None | Figures::Sum(_) | Figures::Value(_) => None,
        }
    }

    /// One figure as a number. A histogram gives its count, and `stats` its average.
    pub(crate) fn number(&self, figure: Figure) -> Option<Amount> {
        let count = self.count;
        Some(match (&self.figures, figure) {
            (Figures::Value(value), _) => value.number()?.into(),
            _ if count == 0 => 0.into(),
            (Figures::Stats { min, .. }, Figure::Min) => *min,
            (Figures::Stats { max, .. }, Figure::Max) => *max,
            (Figures::Sum(sum) | Figures::Stats { sum, .. }, Figure::Sum) => *sum,
            (Figures::Sum(sum) | Figures::Stats { sum, .. }, Figure::Avg | Figure::Stats) => {
                sum.divided_by(count)
            }
            _ => count.into(),
        })
    }

    /// What `--top` picks it by, and text orders and draws it by. Among durations, the reader
    /// looks for the slowest.
    pub(crate) fn rank(&self, is_duration: bool) -> Amount {
        self.typical_value().filter(|_| is_duration).unwrap_or_else(|| self.weight())
    }

    /// Its sum or its count, which orders a recording's rows and sets its width in a flame graph.
    pub(crate) fn weight(&self) -> Amount {
        match self.figures {
            Figures::Sum(sum) => sum,
            Figures::Value(Value::Integer(number, _)) => number.into(),
            _ => self.count.into(),
        }
    }
}

/// The other values of the events that share a key.
#[derive(Debug, Default)]
pub struct Leaves {
    pub listed: Vec<Leaf>,
    /// The events with none of those sets.
    pub(crate) unlisted: u64,
}

/// A set of values, and how many events have it.
#[derive(Debug)]
pub struct Leaf {
    /// Leaves with the same names share them.
    pub names: std::rc::Rc<[String]>,
    pub values: Box<[Value<'static>]>,
    pub count: u64,
}

/// The events of a recording that share a key. It is far smaller than a [`Row`].
pub struct Group<'a> {
    pub key: &'a [Value<'static>],
    pub count: u64,
    pub leaves: &'a Leaves,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub values: Vec<Value<'static>>,
    pub stacks: Stacks,
}

/// What a row holds beside its count.
#[derive(Clone, Debug)]
pub enum Figures {
    None,
    Sum(Amount),
    Stats {
        sum: Amount,
        min: Amount,
        max: Amount,
        avg: f64,
    },
    /// From the lowest with a hit to the highest, with the empty ones between them.
    Buckets(Vec<Bucket>),
    /// In the order of [`QUANTILES`].
    Quantiles([Amount; QUANTILES.len()]),
    /// What a script has assigned.
    Value(Value<'static>),
}

/// Each quantile's name, and its rank in thousandths.
pub(crate) const QUANTILES: [(&str, u32); 4] =
    [("p50", 500), ("p90", 900), ("p99", 990), ("p999", 999)];

/// Which stretch of a run tables cover. Times are the ends of intervals, on the events' clock.
#[derive(Clone, Copy, Debug)]
pub enum Round {
    WholeRun,
    Interval {
        time: u64,
    },
    LastInterval {
        time: u64,
    },
    /// A script has called `print`.
    Requested {
        time: u64,
    },
}

impl Round {
    pub(crate) fn time(self) -> Option<u64> {
        match self {
            Self::WholeRun => None,
            Self::Interval { time } | Self::LastInterval { time } | Self::Requested { time } => {
                Some(time)
            }
        }
    }
}

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Command,
    Process,
    Duration,
    Count,
    Signal,
    Exit,
    Overhead,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub reason: Reason,
    pub command_status: Option<u8>,
    pub hits: u64,
    pub events: u64,
    pub lost: u64,
    pub discarded: u64,
    pub undecided: u64,
    pub missed: Option<u64>,
    /// Calls and spans that began in the run and did not end in it.
    pub unfinished: u64,
    /// The kernel's count of hits, less all that is accounted for. Anything but 0 is a bug.
    pub unexplained: i64,
    /// Only a script has statements to skip.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<u64>,
    /// Only with `--until` or `--outstanding`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spans: Option<SpanLosses>,
}

/// What a run could not keep of its spans.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SpanLosses {
    /// Spans that did not open, because too many were open.
    pub dropped: u64,
    /// Hits at either end whose key had no value.
    pub keyless: u64,
    /// Spans that opened without their stacks.
    pub stackless: u64,
}

impl SpanLosses {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            dropped: self.dropped.saturating_add(other.dropped),
            keyless: self.keyless.saturating_add(other.keyless),
            stackless: self.stackless.saturating_add(other.stackless),
        }
    }
}
