//! Prometheus's text format, version 0.0.4.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use probe_common::aggregate::{Aggregate, Amount, Kind, Measure};
use probe_common::plan::Plan;

use super::Totals;
use super::labels::{self, Labels, escaped, label};
use super::names::MetricNames;
use super::series::{self, Bound, Family};
use crate::model::QUANTILES;
use crate::{Figures, Value};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const HITS: &str = "trace_hits_total";
const LOSSES: &str = "trace_losses_total";
const TABLE_LOSSES: &str = "trace_table_losses_total";
const OMITTED: &str = "trace_omitted_rows";

/// bprobe's own counts since the start.
pub struct RunCounts<'a> {
    pub hits: u64,
    /// By their reasons. One that nobody can count is left out.
    pub losses: &'a BTreeMap<&'static str, u64>,
}

/// The names and the buckets of a plan's metrics, which stay the same from page to page.
pub struct Exposition {
    prefix: String,
    /// One for each aggregate.
    tables: Vec<Metric>,
}

struct Metric {
    families: Vec<(Family, String)>,
    labels: Labels,
    bounds: Vec<Bound>,
    /// It has one row at most, which is shown as zeros before the first hit.
    is_keyless: bool,
}

impl Exposition {
    /// The prefix must be a valid name.
    pub fn new(prefix: &str, plan: &Plan) -> Self {
        let mut names = MetricNames::new(prefix, &[HITS, LOSSES, TABLE_LOSSES, OMITTED]);
        let metric = |aggregate: &Aggregate| Metric {
            families: names.claim(aggregate),
            labels: Labels::new(plan, aggregate),
            bounds: series::bounds(aggregate),
            is_keyless: aggregate.key.as_ref().is_some_and(Vec::is_empty)
                || aggregate.table().is_some_and(|id| plan.table(id).key_size == 0),
        };
        Self { prefix: prefix.to_owned(), tables: plan.aggregates.iter().map(metric).collect() }
    }

    /// There must be [`Totals`] for each of the plan's aggregates.
    pub fn page(&self, totals: &[Totals<'_>], counts: &RunCounts<'_>) -> String {
        let mut page = Page(String::new());
        let (mut losses, mut omitted) = (Vec::new(), Vec::new());
        for (metric, totals) in self.tables.iter().zip(totals) {
            let table = label("metric", metric.families.first().map_or("", |(_, name)| name));
            match totals.aggregate.measure() {
                Some(measure) => metric.write_measured(&mut page, totals, measure),
                None => omitted.push((table.clone(), metric.write_assigned(&mut page, totals))),
            }
            let counts = [("dropped", totals.rows.dropped), ("unreadable", totals.rows.unreadable)];
            losses.extend(counts.map(|(why, n)| (format!("{table},{}", label("reason", why)), n)));
        }
        let run_losses = counts.losses.iter().map(|(why, count)| (label("reason", why), *count));
        let own = [
            (HITS, "Hits within the scope and the filter.", vec![(String::new(), counts.hits)]),
            (LOSSES, "Hits that the trace could not take in.", run_losses.collect()),
            (TABLE_LOSSES, "Hits that are in no series of a metric.", losses),
            (OMITTED, "Rows of a plain map that have no series now.", omitted),
        ];
        for (name, help, series) in own.into_iter().filter(|(.., series)| !series.is_empty()) {
            let family = if name == OMITTED { Family::Value } else { Family::Counter };
            let name = format!("{}_{name}", self.prefix);
            page.begin(&name, family, help);
            series.iter().for_each(|(labels, count)| page.sample([&name, ""], [labels, ""], count));
        }
        page.0
    }
}

impl Metric {
    fn write_measured(&self, page: &mut Page, totals: &Totals<'_>, measure: Measure) {
        let (aggregate, table) = (totals.aggregate, measure.table(String::new(), 0, 0));
        // Keys that read alike share their series.
        let mut rows: BTreeMap<String, Cow<'_, [u64]>> = BTreeMap::new();
        if self.is_keyless {
            rows.insert(String::new(), vec![0; measure.cells() as usize].into());
        }
        for (key, cells) in totals.rows.measured.values() {
            rows.entry(self.labels.of(key))
                .and_modify(|total| table.merge(total.to_mut(), cells))
                .or_insert(cells.into());
        }
        let bounds = Vec::from_iter(
            self.bounds.iter().map(|it| (it.max, format!("le=\"{}\"", real(it.le)))),
        );
        for (family, name) in &self.families {
            page.begin(name, *family, &help(aggregate));
            for (labels, cells) in &rows {
                let row = MeasuredRow { aggregate, measure, labels, cells };
                row.write(page, *family, name, &bounds);
            }
        }
    }

    /// Returns how many rows are left out: those past the limit, and those whose key reads like
    /// another's, since assigned values can't be added up.
    fn write_assigned(&self, page: &mut Page, totals: &Totals<'_>) -> u64 {
        let mut all = Vec::from_iter(&totals.rows.assigned);
        all.sort_unstable_by_key(|row| &row.key);
        let mut rows = BTreeMap::new();
        for row in all {
            if let (Figures::Value(value), true) = (&row.figures, rows.len() < totals.most_rows) {
                rows.entry(self.labels.of(&row.key)).or_insert(value);
            }
        }
        for (family, name) in &self.families {
            page.begin(name, *family, &help(totals.aggregate));
            for (labels, value) in &rows {
                let (text, number) = match (value, value.number()) {
                    (_, Some(number)) => (String::new(), number.to_string()),
                    (Value::Single(bits), _) => (String::new(), real(f32::from_bits(*bits).into())),
                    (Value::Double(bits), _) => (String::new(), real(f64::from_bits(*bits))),
                    _ => (label(labels::VALUE, &labels::spell(value)), "1".to_owned()),
                };
                page.sample([name, ""], [labels, &text], number);
            }
        }
        (totals.rows.assigned.len() - rows.len()) as u64
    }
}

struct MeasuredRow<'a> {
    aggregate: &'a Aggregate,
    measure: Measure,
    labels: &'a str,
    cells: &'a [u64],
}

impl MeasuredRow<'_> {
    /// `bounds` has each bucket's highest input and its label.
    fn write(&self, page: &mut Page, family: Family, name: &str, bounds: &[(i128, String)]) {
        let Self { measure, labels, cells, .. } = *self;
        let count = measure.count(cells);
        let mut sample = |suffix: &str, label: &str, value: &dyn Display| {
            page.sample([name, suffix], [labels, label], value);
        };
        match family {
            Family::Counter => return sample("", "", &count),
            Family::Minimum if count > 0 => return sample("", "", &self.spell(measure.min(cells))),
            Family::Maximum if count > 0 => return sample("", "", &self.spell(measure.max(cells))),
            Family::Minimum | Family::Maximum | Family::Value => return,
            Family::Histogram => {
                let (mut buckets, mut so_far) = (measure.buckets(cells).into_iter().peekable(), 0);
                for (bound, le) in bounds {
                    while let Some(bucket) =
                        buckets.next_if(|it| it.max.is_some_and(|max| max <= *bound))
                    {
                        so_far += bucket.count;
                    }
                    sample("_bucket", le, &so_far);
                }
                sample("_bucket", "le=\"+Inf\"", &count);
            }
            Family::Summary if measure.kind == Kind::Quantiles => {
                for (_, rank) in QUANTILES {
                    let value = measure.quantile(cells, rank).unwrap_or(Amount::Real(f64::NAN));
                    let quantile = format!("quantile=\"{}\"", f64::from(rank) / 1000.0);
                    sample("", &quantile, &self.spell(value));
                }
            }
            Family::Summary => {}
        }
        if measure.has_sum() {
            sample("_sum", "", &self.spell(measure.sum(cells)));
        }
        sample("_count", "", &count);
    }

    fn spell(&self, amount: Amount) -> String {
        match amount {
            Amount::Integer(number) if !self.aggregate.is_duration => number.to_string(),
            _ => real(series::in_base_unit(self.aggregate, amount.real())),
        }
    }
}

fn help(aggregate: &Aggregate) -> String {
    format!("The table {} of bprobe.", aggregate.name)
}

fn real(number: f64) -> String {
    match number {
        f64::INFINITY => "+Inf".to_owned(),
        f64::NEG_INFINITY => "-Inf".to_owned(),
        _ => format!("{number:?}").trim_end_matches(".0").to_owned(),
    }
}

/// Writing to memory can't fail, so the results of that are ignored.
struct Page(String);

impl Page {
    fn begin(&mut self, name: &str, family: Family, help: &str) {
        let (help, type_name) = (escaped(help), family.type_name());
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {type_name}");
    }

    /// Either part of the labels may be empty.
    fn sample(&mut self, [name, suffix]: [&str; 2], labels: [&str; 2], value: impl Display) {
        let _ = match labels {
            ["", ""] => writeln!(self.0, "{name}{suffix} {value}"),
            [only, ""] | ["", only] => writeln!(self.0, "{name}{suffix}{{{only}}} {value}"),
            [key, last] => writeln!(self.0, "{name}{suffix}{{{key},{last}}} {value}"),
        };
    }
}
