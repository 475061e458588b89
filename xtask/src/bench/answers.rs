//! Reading the tracers' output into forms that can be compared.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Counts by key, or by the least value of a histogram's bucket. A single count has the key `""`.
pub type Counts = BTreeMap<String, u64>;

pub fn records(text: &str) -> impl Iterator<Item = Value> {
    text.lines().filter_map(|line| serde_json::from_str(line).ok())
}

fn bucket(bucket: &Value) -> Option<(String, u64)> {
    Some((bucket["min"].to_string(), bucket["count"].as_u64().filter(|count| *count > 0)?))
}

/// The rows of the tables in bprobe's JSON.
pub fn rows(text: &str) -> Vec<Value> {
    let rows = |mut record: Value| std::mem::take(record.get_mut("rows")?.as_array_mut()?).into();
    records(text).filter_map(rows).flat_map(|rows: Vec<Value>| rows).collect()
}

pub fn bprobe_counts(text: &str) -> Counts {
    let counts = |row: Value| match row["buckets"].as_array() {
        Some(buckets) => buckets.iter().filter_map(bucket).collect(),
        None => {
            let key = row["key"][0].as_str().unwrap_or_default().to_owned();
            Vec::from_iter(row["count"].as_u64().map(|count| (key, count)))
        }
    };
    rows(text).into_iter().flat_map(counts).collect()
}

/// Of the map `@`, in bpftrace's JSON.
pub fn bpftrace_counts(text: &str) -> Counts {
    let counts = |record: Value| match &record["data"]["@"] {
        Value::Array(buckets) => buckets.iter().filter_map(bucket).collect(),
        Value::Object(rows) => {
            rows.iter().filter_map(|(key, count)| Some((key.clone(), count.as_u64()?))).collect()
        }
        count => Vec::from_iter(count.as_u64().map(|count| (String::new(), count))),
    };
    records(text).flat_map(counts).collect()
}

/// `SYMBOL+OFFSET WHERE` for each site that `bprobe explain` shows, with its first value.
pub fn bprobe_places(text: &str) -> BTreeSet<String> {
    let place = |site: Value| {
        let home = site["values"][0]["where"].as_str().unwrap_or("nowhere");
        Some(format!("{}+{} {home}", site["symbol"].as_str()?, site["offset"]))
    };
    records(text).filter_map(place).collect()
}

/// The same for the lines of `perf probe -D`, which are `EVENT PLACE NAME=WHERE:TYPE`.
pub fn perf_places(text: &str) -> BTreeSet<String> {
    let place = |line: &str| {
        let (_, place) = line.split_once(' ')?;
        let (place, value) = place.split_once(' ')?;
        Some(format!("{place} {}", value.split(['=', ':']).nth(1)?))
    };
    text.lines().filter_map(place).collect()
}

/// Checks that the lines end in `value=N`, with N rising from 0 to below `hits`, and counts the gaps.
pub fn missing_events(text: &str, hits: u64) -> Result<u64> {
    let (mut least, mut seen) = (0, 0);
    for (_, value) in text.lines().filter_map(|line| line.rsplit_once("value=")) {
        let value: u64 = value.parse().with_context(|| format!("`{value}` is no number"))?;
        ensure!((least..hits).contains(&value), "{value} is out of order");
        (least, seen) = (value + 1, seen + 1);
    }
    ensure!(seen > 0, "there are no events");
    Ok(hits - seen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_a_histogram_read_alike() {
        let ours = r#"{"rows":[{"key":[],"count":3,"buckets":[{"min":2,"max":3,"count":3}]}]}"#;
        let theirs = r#"{"data":{"@":[{"min":1,"count":0},{"min":2,"max":3,"count":3}]}}"#;
        assert_eq!(bprobe_counts(ours), Counts::from([("2".into(), 3)]));
        assert_eq!(bpftrace_counts(theirs), bprobe_counts(ours));
    }

    #[test]
    fn gaps_are_counted_and_disorder_is_wrong() {
        assert_eq!(missing_events("f value=0\nLost 2 events\nf value=3\n", 5).unwrap(), 3);
        assert!(missing_events("value=1\nvalue=1\n", 5).is_err());
    }
}
