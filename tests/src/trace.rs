//! A finished trace as JSON records. Lists come as one `Value`, to compare with `json!([...])`.

use serde_json::{Value, json};

use crate::Output;

pub struct Trace {
    records: Vec<Value>,
    pub output: Output,
}

impl Trace {
    /// Checks what holds for every trace: its first and last record, and that the books balance.
    #[track_caller]
    pub fn parse(recording: &str, output: Output) -> Self {
        let trace = Self { records: parse_lines(recording), output };
        assert!(!trace.records.is_empty(), "the recording is empty\n{}", trace.output);
        assert_eq!(trace.start()["type"], "start");
        let summary = trace.summary();
        assert_eq!(summary["type"], "summary");
        assert_eq!(summary["events"], trace.events().len(), "{summary}");
        assert_eq!(summary["unexplained"], 0, "{summary}\n{}", trace.output);
        let tables = trace.of_type("aggregate");
        if !trace.events().is_empty() && tables.is_empty() {
            assert_eq!(
                summary["hits"],
                sum(summary, &["events", "lost", "discarded"]),
                "{summary}"
            );
        }
        // A script's maps can be overwritten and deleted, so their rows need not add up.
        for table in tables.iter().filter(|table| !text(&table["name"]).starts_with('@')) {
            let in_rows: u64 = list(&table["rows"]).iter().map(|row| sum(row, &["count"])).sum();
            let elsewhere = sum(table, &["dropped", "unreadable", "lost", "omitted"]);
            assert_eq!(table["hits"], in_rows + elsewhere, "{table}");
        }
        trace
    }

    pub fn start(&self) -> &Value {
        &self.records[0]
    }

    pub fn summary(&self) -> &Value {
        &self.records[self.records.len() - 1]
    }

    pub fn of_type(&self, kind: &str) -> Vec<&Value> {
        self.records.iter().filter(|record| record["type"] == kind).collect()
    }

    pub fn events(&self) -> Vec<&Value> {
        self.of_type("event")
    }

    /// One field of each event, such as `pid` or `values`.
    pub fn field(&self, name: &str) -> Value {
        self.events().iter().map(|event| event[name].clone()).collect()
    }

    /// One named value of each event.
    pub fn column(&self, name: &str) -> Value {
        self.events().iter().map(|event| event["values"][name].clone()).collect()
    }

    /// The status of one named value in each event, null where it has none.
    pub fn statuses(&self, name: &str) -> Value {
        self.events().iter().map(|event| event["status"][name].clone()).collect()
    }

    /// The rows of the tables with this kind or name.
    pub fn rows(&self, table: &str) -> Vec<&Value> {
        self.of_type("aggregate")
            .into_iter()
            .filter(|record| record["kind"] == table || record["name"] == table)
            .flat_map(|record| list(&record["rows"]))
            .collect()
    }

    /// The rows of `--count`, each as `[key, count]`.
    pub fn counts(&self) -> Value {
        self.rows("count").iter().map(|row| json!([row["key"], row["count"]])).collect()
    }
}

/// A histogram row's buckets, each as `[min, max, count]`.
pub fn buckets(row: &Value) -> Value {
    list(&row["buckets"]).iter().map(|b| json!([b["min"], b["max"], b["count"]])).collect()
}

/// The function names of a stack, innermost first; empty where unknown.
pub fn functions(stack: &Value) -> Vec<&str> {
    list(stack).iter().map(|frame| text(&frame["function"])).collect()
}

pub(crate) fn parse_lines(lines: &str) -> Vec<Value> {
    let parse =
        |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in: {line}"));
    lines.lines().map(parse).collect()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("not a list: {value}"))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn sum(record: &Value, fields: &[&str]) -> u64 {
    let number =
        |field: &&str| record[field].as_u64().unwrap_or_else(|| panic!("no {field} in {record}"));
    fields.iter().map(number).sum()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::Process;

    fn trace(middle: Value, summary: Value) -> Trace {
        let output = Process::spawn(&["true".to_owned()], &[], Path::new("/")).finish();
        Trace::parse(&format!("{}\n{middle}\n{summary}\n", json!({"type": "start"})), output)
    }

    #[test]
    fn reads_columns_and_statuses() {
        let trace = trace(
            json!({"type": "event", "values": {"a": 1, "b": null}, "status": {"b": "fault"}}),
            json!({"type": "summary", "hits": 3, "events": 1, "lost": 2, "discarded": 0,
                   "unexplained": 0}),
        );
        assert_eq!(trace.column("a"), json!([1]));
        assert_eq!(trace.statuses("b"), json!(["fault"]));
    }

    #[test]
    #[should_panic(expected = "unexplained")]
    fn an_unexplained_hit_fails() {
        let summary = json!({"type": "summary", "events": 0, "unexplained": 1});
        trace(json!({"type": "print"}), summary);
    }

    #[test]
    #[should_panic(expected = "count()")]
    fn a_table_that_loses_a_hit_fails() {
        trace(
            json!({"type": "aggregate", "name": "count()", "hits": 5, "rows": [{"count": 3}],
                   "dropped": 1, "unreadable": 0, "lost": 0, "omitted": 0}),
            json!({"type": "summary", "events": 0, "unexplained": 0}),
        );
    }
}
