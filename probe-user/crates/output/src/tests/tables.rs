//! How tables are ranked and drawn.

use expect_test::expect;
use probe_common::Status;
use probe_common::aggregate::{Home, Kind};
use probe_common::plan::Plan;
use probe_testing::records::aggregate;

use super::{printed, text_printer};
use crate::json::JsonLines;
use crate::model::Stacks;
use crate::value::Value;
use crate::{Printer, Round, Screen, Table, TableBuilder};

/// The key `?` is an absent one.
const HITS: &[(&str, i64)] =
    &[("curl", 1), ("curl", 5000), ("curl", 6000), ("Web Content", 20_000), ("?", -3), ("?", 0)];

fn table(kind: Kind, hits: &[(&str, i64)], top: Option<usize>) -> Table {
    let name = if kind == Kind::Count { "count".into() } else { format!("{}(size)", kind.name()) };
    let aggregate = aggregate(&name, kind, &["comm"], Home::UserSpace);
    let measure = aggregate.measure().unwrap();
    let mut rows = TableBuilder::new(&aggregate);
    for (comm, size) in hits {
        let key =
            if *comm == "?" { Value::Absent(Status::Fault) } else { Value::Text((*comm).into()) };
        let cells = rows.cells(measure, &[("comm".into(), key)], &Stacks::default(), 9);
        measure.record(cells.unwrap(), size.cast_unsigned());
    }
    rows.take(&Plan::default(), top)
}

fn drawn(screen: Screen, tables: &[Table], rounds: &[Round]) -> String {
    printed(text_printer(screen), |printer, out| {
        rounds.iter().for_each(|round| printer.tables(out, tables, *round));
    })
}

fn plain(tables: &[Table]) -> String {
    drawn(Screen::default(), tables, &[Round::WholeRun])
}

#[test]
fn tables_with_the_same_keys_stand_side_by_side() {
    let tables = [Kind::Count, Kind::Stats].map(|kind| table(kind, HITS, None));
    expect![[r#"

        count, stats(size) by comm
          comm           count    min       avg    max    sum
          curl               3      1   3667.00   6000  11001  ████████████████████████
          <fault>            2     -3     -1.50      0     -3  ████████████████
          "Web Content"      1  20000  20000.00  20000  20000  ████████
    "#]]
    .assert_eq(&plain(&tables));
}

#[test]
fn text_puts_the_slowest_row_first_with_the_longest_bar() {
    for kind in [Kind::Stats, Kind::Quantiles, Kind::Hist] {
        let mut latency = Table { is_duration: true, ..table(kind, &HITS[..4], None) };
        text_printer(Screen::default()).order_rows(&mut latency);
        let text = plain(&[latency]);
        assert!(text.find("Web Content") < text.find("curl"), "{text}");
        let bar = |key| text.lines().find(|line| line.contains(key)).unwrap().matches('█').count();
        assert!(kind == Kind::Hist || bar("Web Content") > bar("curl"), "{text}");
    }
}

#[test]
fn top_goes_by_each_tables_own_measure() {
    let tables = [Kind::Sum, Kind::Quantiles].map(|kind| table(kind, HITS, Some(1)));
    expect![[r#"

        sum(size) by comm
          comm           count    sum
          "Web Content"      1  20000
          hits not shown: 5 beyond --top

        quantiles(size) by comm
          comm  count   p50   p90   p99  p999
          curl      3  5055  5951  5951  5951
          hits not shown: 3 beyond --top
    "#]]
    .assert_eq(&plain(&tables));
}

#[test]
fn histograms_have_bars_and_units() {
    let latency = Table { is_duration: true, ..table(Kind::Hist, &HITS[1..4], None) };
    let linear = table(Kind::LinearHist { min: 0, max: 2, step: 1 }, &HITS[..3], None);
    let tables = [table(Kind::Hist, HITS, Some(2)), latency, linear, table(Kind::Hist, &[], None)];
    expect![[r#"

        hist(size) by comm
          comm=curl (3 hits)
            [1]         1  █████████████████████████
            …
            [4K, 8K)    2  ██████████████████████████████████████████████████

          comm=<fault> (2 hits)
            (..., 0)    1  ██████████████████████████████████████████████████
            [0]         1  ██████████████████████████████████████████████████
          hits not shown: 1 beyond --top

        hist(size) by comm
          comm=curl (2 hits)
            [4.1us, 8.19us)   2  ██████████████████████████████████████████████████

          comm="Web Content" (1 hit)
            [16.4us, 32.8us)  1  ██████████████████████████████████████████████████

        lhist(size) by comm
          comm=curl (3 hits)
            [1]       1  █████████████████████████
            [2, ...)  2  ██████████████████████████████████████████████████

        hist(size) by comm
          no hits
    "#]]
    .assert_eq(&plain(&tables));
}

#[test]
fn a_terminal_is_fitted_and_redrawn() {
    let long = "a-very-long-name-".repeat(4);
    let hits = [(long.as_str(), 0), ("b", 0), ("c", 0), ("d", 0)];
    let rounds = [Round::Interval { time: 0 }, Round::Interval { time: 1_000_000_000 }];
    let text = drawn(Screen::with_size(40, 7), &[table(Kind::Count, &hits, None)], &rounds);
    expect![[r#"
        ^[?7l
        00:00:00
        count by comm
          comm                             count
          a-very-long-name-a-very-long-n…      1
        … 3 more lines; --top N keeps the largest rows
        ^[?7h<^[6A^[J^[?7l
        00:00:01
        count by comm
          comm                             count
          a-very-long-name-a-very-long-n…      1
        … 3 more lines; --top N keeps the largest rows
        ^[?7h"#]]
    .assert_eq(&text.replace('\x1b', "^").replace('\r', "<"));
}

#[test]
fn json_has_every_figure() {
    let tables =
        [Kind::Stats, Kind::Hist, Kind::Quantiles].map(|kind| table(kind, &HITS[3..], Some(1)));
    let json = printed(JsonLines, |printer, out| printer.tables(out, &tables, Round::WholeRun));
    expect![[r#"
        {"type":"aggregate","name":"stats(size)","kind":"stats","by":["comm"],"hits":3,"dropped":0,"unreadable":0,"lost":0,"omitted":1,"rows":[{"key":[null],"key_status":{"comm":"fault"},"count":2,"sum":-3,"min":-3,"max":0,"avg":-1.5}]}
        {"type":"aggregate","name":"hist(size)","kind":"hist","by":["comm"],"hits":3,"dropped":0,"unreadable":0,"lost":0,"omitted":1,"rows":[{"key":[null],"key_status":{"comm":"fault"},"count":2,"buckets":[{"min":null,"max":-1,"count":1},{"min":0,"max":0,"count":1}]}]}
        {"type":"aggregate","name":"quantiles(size)","kind":"quantiles","by":["comm"],"hits":3,"dropped":0,"unreadable":0,"lost":0,"omitted":1,"rows":[{"key":[null],"key_status":{"comm":"fault"},"count":2,"p50":-3,"p90":0,"p99":0,"p999":0}]}
    "#]].assert_eq(&json);
}

#[test]
fn top_keeps_the_slowest_of_durations() {
    for kind in [Kind::Stats, Kind::Quantiles, Kind::Hist] {
        let mut latency = Table { is_duration: true, ..table(kind, HITS, None) };
        latency.keep_top(1);
        assert_eq!(latency.rows[0].key.values, [Value::Text("Web Content".into())]);
        assert_eq!(latency.omitted, 5);
    }
}
