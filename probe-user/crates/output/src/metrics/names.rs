//! Valid and distinct names for metrics and labels, from those of tables and keys.

use std::collections::BTreeSet;

use probe_common::aggregate::Aggregate;

use super::series::Family;

/// Whether it can name a metric or a label.
pub fn is_valid_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The text's words in lower case, joined by `_`. Prometheus's linter objects to camel case.
fn snake_case(text: &str) -> String {
    let mut spaced = String::new();
    for c in text.chars() {
        if c.is_ascii_uppercase() && spaced.ends_with(|last: char| last.is_ascii_lowercase()) {
            spaced.push(' ');
        }
        spaced.push(if c.is_ascii_alphanumeric() { c } else { ' ' });
    }
    Vec::from_iter(spaced.split_whitespace()).join("_").to_ascii_lowercase()
}

/// The wanted name, and then that name with `_2`, `_3` and so on.
fn numbered(name: String) -> impl Iterator<Item = String> {
    std::iter::once(name.clone()).chain((2..).map(move |number| format!("{name}_{number}")))
}

/// The names of a key's labels. None of them is `reserved`.
pub(super) fn of_labels<'a>(keys: impl Iterator<Item = &'a str>, reserved: &[&str]) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for key in keys {
        // The parts of a script's key are named by their positions.
        let wanted = Some(snake_case(key)).filter(|name| is_valid_name(name));
        let wanted = wanted.unwrap_or_else(|| format!("key{}", names.len()));
        let is_free = |name: &String| !names.contains(name) && !reserved.contains(&name.as_str());
        names.extend(numbered(wanted).find(is_free));
    }
    names
}

/// Hands out the names of metrics, so that no two families have a name or a series in common.
pub(super) struct MetricNames<'a> {
    prefix: &'a str,
    taken: BTreeSet<String>,
}

impl<'a> MetricNames<'a> {
    pub(super) fn new(prefix: &'a str, reserved: &[&str]) -> Self {
        Self { prefix, taken: reserved.iter().map(|name| format!("{prefix}_{name}")).collect() }
    }

    /// The aggregate's families with their names. If its name is taken, its kind is added to it.
    pub(super) fn claim(&mut self, aggregate: &Aggregate) -> Vec<(Family, String)> {
        let stem = format!("{}_{}", self.prefix, stem(&aggregate.name));
        let kind = aggregate.measure().map_or("value", |measure| measure.kind.name());
        let unit = if aggregate.is_duration { "_seconds" } else { "" };
        let named = |stem: String| {
            Vec::from_iter(Family::all_of(aggregate).iter().map(|(family, part)| {
                (*family, with_fitting_end(*family, format!("{stem}{part}{unit}")))
            }))
        };
        let stems = std::iter::once(stem.clone()).chain(numbered(format!("{stem}_{kind}")));
        let is_free =
            |families: &Vec<_>| series_names(families).all(|it| !self.taken.contains(&it));
        let families = stems.map(named).find(is_free).unwrap_or_default();
        self.taken.extend(series_names(&families));
        families
    }
}

/// Some endings belong to one type of metric, and Prometheus's linter objects to them in any other.
fn with_fitting_end(family: Family, name: String) -> String {
    let foreign: &[&str] = match family {
        Family::Counter if name.ends_with("_total") => &[],
        Family::Counter => return name + "_total",
        Family::Histogram => &["_total"],
        Family::Summary => &["_total", "_bucket"],
        Family::Minimum | Family::Maximum | Family::Value => {
            &["_total", "_bucket", "_sum", "_count"]
        }
    };
    if foreign.iter().any(|end| name.ends_with(end)) { name + "_value" } else { name }
}

/// What a table is about: `size` for `hist(size)`, and `bytes` for `@bytes`.
fn stem(table: &str) -> String {
    let subject = match table.split_once('(') {
        Some((_kind, input)) => input,
        None if table == "count" => "hits",
        None => table,
    };
    Some(snake_case(subject)).filter(|name| !name.is_empty()).unwrap_or_else(|| "value".to_owned())
}

/// All the names that a parser takes for part of these families.
fn series_names(families: &[(Family, String)]) -> impl Iterator<Item = String> {
    families.iter().flat_map(|(family, name)| {
        let has_parts = matches!(family, Family::Summary | Family::Histogram);
        let suffixes: &[&str] = if has_parts { &["", "_sum", "_count", "_bucket"] } else { &[""] };
        suffixes.iter().map(move |suffix| format!("{name}{suffix}"))
    })
}
