//! From a recording's text to its report.

mod merging;

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::iter;

use expect_test::expect;
use probe_testing::{any_damage, damaged, seeded};
use proptest::prelude::*;
use serde_json::{Value as Json, json};

use super::lines::Lines;
use super::*;
use crate::hostile_text::{is_inert, nasty_text};

const EVENTS: &str = include_str!("../../../../../../tests/fixtures/schema-1-events.jsonl");
const TABLES: &str = include_str!("../../../../../../tests/fixtures/schema-1-tables.jsonl");
const SCRIPT: &str = include_str!("../../../../../../tests/fixtures/schema-1-script.jsonl");

impl Destination for Vec<u8> {
    fn screen(&self) -> Screen {
        Screen::default()
    }

    fn write(&mut self, bytes: &[u8]) -> Result<bool> {
        self.extend_from_slice(bytes);
        Ok(true)
    }
}

fn by(fields: &str, format: Format) -> Request {
    let sort = fields.split_terminator(',').map(String::from).collect();
    Request { sort, format, ..Request::default() }
}

fn input(recording: &[u8]) -> Input<'_> {
    Input { name: "FILE", reader: Box::new(recording) }
}

/// The report and its warnings, or the error.
fn shown(recording: impl AsRef<[u8]>, request: &Request) -> String {
    let mut out = Vec::new();
    match report(vec![input(recording.as_ref())], request, &mut out) {
        Ok(warnings) => String::from_utf8(out).unwrap() + &warnings.join("\n"),
        Err(error) => {
            let text = error.render(annotate_snippets::Level::ERROR);
            anstream::adapter::strip_str(&text).to_string()
        }
    }
}

fn recording(values: impl IntoIterator<Item = Json>) -> String {
    let event = |values| format!("{}\n", json!({"type": "event", "probe": "f", "values": values}));
    values.into_iter().map(event).collect()
}

fn rows(recording: &str, request: &Request) -> Vec<(Json, u64)> {
    let table: Json = serde_json::from_str(&shown(recording, request)).unwrap();
    let row = |row: &Json| (row["key"][0].clone(), row["count"].as_u64().unwrap());
    table["rows"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn events_make_a_tree() {
    expect![[r#"
        6 events by credit, shipping
          4  credit=-250
          2  ├─ shipping=COURIER
          1  │  ├─ id=1 item=bolt
          1  │  └─ id=5 item=nut
          2  └─ shipping=PICKUP
          1     ├─ id=2 item=nut
          1     └─ id=4 item=bolt
          2  credit=<null>
          1  ├─ shipping=COURIER
          1  │  └─ id=3 item=washer
          1  └─ shipping=PICKUP
          1     └─ id=6 item=washer
    "#]]
    .assert_eq(&shown(EVENTS, &by("credit,shipping", Format::Text)));
}

#[test]
fn leaves_are_capped_and_the_rest_counted() {
    let events = recording((0..25).map(|n| json!({"n": n % 12})));
    let text = shown(events, &by("probe", Format::Text));
    assert!(text.contains("   3  ├─ n=0\n") && text.contains("   4  └─ … with other"), "{text}");
    assert_eq!(text.matches("n=").count(), 10);
}

#[test]
fn numbers_order_as_numbers_and_absent_values_last() {
    let ascending =
        json!([-10, -2.5, 9, "0xa", 11, "0x100", u64::MAX - 1, u64::MAX, "a", [2], [10]]);
    let mut keys = ascending.as_array().unwrap().clone();
    let events = recording(keys.iter().rev().map(|n| json!({"n": n})).chain([json!({})]));
    for order in [Some(Order::Asc), Some(Order::Desc)] {
        let found = rows(&events, &Request { order, ..by("n", Format::Json) });
        let want = keys.iter().chain([&Json::Null]);
        assert!(found.iter().map(|(key, _)| key).eq(want), "{found:?}");
        keys.reverse();
    }
}

#[test]
fn a_value_wins_over_the_context_unless_a_dollar_says_otherwise() {
    let event = r#"{"type":"event","probe":"f","pid":1,"values":{"pid":2,"retval":3}}"#;
    let key = |field| rows(event, &by(field, Format::Json))[0].0.clone();
    assert_eq!(["pid", "$pid", "$retval"].map(key), [2, 1, 3]);
}

#[test]
fn a_script_s_text_and_maps_come_back() {
    let records: Vec<&str> = SCRIPT.lines().collect();
    let report = shown(SCRIPT, &by("", Format::Json));
    assert_eq!(Vec::from_iter(report.lines()), records[1..records.len() - 1]);
    expect![[r#"
        hello

        @h
          (1 hit)
            [8, 16)  1  ██████████████████████████████████████████████████

        @n by 0, 1
          0  1  value
          2  c     70  ██████████████████████████████████████████████████
          1  b      5  ███▌

        @name by 0
          0  value
          a      x

        @s by 0
          0  count
          1      0

        @t
             value
          [1, "z"]
    "#]]
    .assert_eq(&shown(SCRIPT, &by("", Format::Text)));
}

#[test]
fn tables_come_back_as_they_were() {
    let tables: Vec<&str> = TABLES.lines().filter(|line| line.contains("aggregate")).collect();
    assert_eq!(Vec::from_iter(shown(TABLES, &by("", Format::Json)).lines()), tables);
    let request = Request { top: Some(1), ..by("item", Format::Text) };
    expect![[r#"

        count by item
          item  count
          bolt      2
          hits not shown: 4 beyond --top

        sum(quantity) by item
          item    count  sum
          washer      2   90
          hits not shown: 4 beyond --top

        stats(quantity), quantiles(quantity) by item
          item  count  min    avg  max  sum  p50  p90  p99  p999
          bolt      2   10  25.00   40   50   10   40   40    40
          hits not shown: 4 beyond --top

        hist(quantity) by item
          item=bolt (2 hits)
            [8, 16)   1  ██████████████████████████████████████████████████
            [16, 32)  0
            [32, 64)  1  ██████████████████████████████████████████████████
          hits not shown: 4 beyond --top

        lhist(quantity) by item
          item=bolt (2 hits)
            [10, 20)  1  ██████████████████████████████████████████████████
            [20, 30)  0
            [30, 40)  0
            [40, 50)  1  ██████████████████████████████████████████████████
          hits not shown: 4 beyond --top
    "#]]
    .assert_eq(&shown(TABLES, &request));
}

#[test]
fn the_way_a_file_was_saved_makes_no_difference() {
    let request = by("item", Format::Text);
    let future = "\n{\"type\":\"new\",\"rows\":1}\n{\"new\":[],";
    for saved in [
        format!("\u{feff}{}", EVENTS.replace('\n', "\r\n")),
        format!("\n \n{}", EVENTS.replace('\n', "\n\n")),
        EVENTS.trim_end().to_owned(),
        EVENTS.replace("\n{", future),
    ] {
        assert_eq!(shown(saved, &request), shown(EVENTS, &request));
    }
}

#[test]
fn damage_and_losses_are_warnings() {
    let (start, event) = (r#"{"type":"start","schema":1}"#, recording([json!({})]));
    let summary = r#"{"type":"summary","lost":2,"missed":1,"unfinished":3,"unexplained":4}"#;
    let table = r#"{"type":"aggregate","name":"x","kind":"new","rows":[]}"#;
    let texts = [
        format!("{start}\n{event}{{\"type\":\"eve"),
        format!("{start}\noops\n{event}{table}\n{summary}"),
    ];
    expect![[r#"
        1 event by probe, comm
          1  probe=f
          1  └─ comm=?
        FILE was cut short, so its last hits and its losses are unknown

        1 event by probe, comm
          1  probe=f
          1  └─ comm=?
          hits not shown: 2 lost (buffer full)
        skipped 1 damaged line of FILE; the first is line 2 (not JSON at column 1)
        while recording: 2 hits lost because the buffer was full; raise --buffer-size, or narrow the trace with --if
        while recording: 1 hit missed, as happens when probes nest, kernel functions recurse deeply, or a tail call returns to an unknown caller; probe fewer functions at once, a recursive one's caller, or the tail call's target
        while recording: 3 calls began and did not end: left by an exception, a panic or longjmp, or still under way
        while recording: 4 hits counted by the kernel but not accounted for; this is a bug in bprobe, please report it
        skipped the table `x`, which is damaged or needs a newer bprobe"#]].assert_eq(&texts.map(|it| shown(it, &by("", Format::Text))).join("\n\n"));
}

#[test]
fn events_that_were_taken_out_are_missed() {
    let edited = EVENTS.replacen(r#""type":"event""#, r#""type":"Event""#, 1);
    let text = shown(edited, &by("", Format::Text));
    assert!(text.ends_with("FILE holds 5 of the 6 events that were recorded"), "{text}");
}

#[test]
fn refusals_name_the_cause() {
    let errors = [
        shown("", &by("", Format::Text)),
        shown("12:00:00 curl 41 tcp_sendmsg", &by("", Format::Text)),
        shown(r#"{"type":"start","schema":2,"sites":7}"#, &by("", Format::Text)),
        shown(EVENTS, &by("itme", Format::Text)),
        shown(TABLES, &by("pid", Format::Text)),
        shown(TABLES, &by("", Format::Folded)),
    ];
    expect![[r#"
        error: FILE is no recording: it is empty
         |
         = help: make one with `bprobe attach … -o FILE.jsonl`: UTF-8 text with one JSON object a line
        error: FILE is no recording: line 1 is no record (invalid type: integer `12`, expected a JSON object)
         |
         = help: make one with `bprobe attach … -o FILE.jsonl`: UTF-8 text with one JSON object a line
        error: FILE has schema 2, and this bprobe reads up to schema 1
         |
         = help: a newer bprobe made it; use that one
        error: no event in FILE has `itme`
         |
         = help: did you mean `item`?
         = help: its fields are comm, cpu, credit, host, id, item, pid, probe, shipping, tid, uid
        error: no table's key in FILE has `pid`
         |
         = help: its fields are item
        error: FILE has no stacks to draw
         |
         = help: record it with --stack"#]].assert_eq(&errors.join("\n"));
}

#[test]
fn an_endless_line_is_refused() {
    let refusal = |start: &str, byte| {
        let input = BufReader::new(start.as_bytes().chain(io::repeat(byte)));
        let mut lines = Lines::new(input, "FILE", 1 << 20);
        iter::repeat_with(|| lines.next_record())
            .find_map(Result::err)
            .unwrap()
            .message()
            .to_owned()
    };
    assert_eq!(refusal("{", b' '), "line 1 of FILE is over 1 MiB long");
    assert_eq!(refusal(EVENTS, 0), "line 9 of FILE is over 1 MiB long");
    assert_eq!(refusal("", 0), "FILE is no recording: it is not UTF-8 text");
}

#[test]
fn a_long_stretch_of_damage_is_one_line() {
    let holed = EVENTS.replacen('\n', &format!("\n{}\n", "\0".repeat(50_000)), 1);
    let text = shown(holed, &by("", Format::Text));
    assert!(
        text.starts_with("6 events")
            && text.contains("1 damaged line of FILE; the first is line 2"),
        "{text}"
    );
}

#[test]
fn one_wide_key_does_not_pad_the_other_rows() {
    let row = |key: String| json!({"key": [key], "count": 1});
    let rows = [row("w".repeat(50_000)), row("n".into())];
    let table =
        json!({"type": "aggregate", "name": "t", "kind": "count", "by": ["k"], "rows": rows});
    let text = shown(table.to_string(), &by("", Format::Text));
    assert!(text.matches('w').count() == 50_000 && text.len() < 54_000, "{}", text.len());
}

/// The report in each format, if there is one. Whatever it says, the format must hold.
fn check_formats(recording: &[u8], sort: &str) -> Result<(), TestCaseError> {
    for format in [
        Format::Text,
        Format::Json,
        Format::Folded,
        Format::Flamegraph,
        Format::Csv,
        Format::Timeline,
    ] {
        let mut out = Vec::new();
        if let Err(error) = report(vec![input(recording)], &by(sort, format), &mut out) {
            prop_assert_eq!(error.exit_status(), 2);
            continue;
        }
        let text = String::from_utf8(out).unwrap();
        prop_assert!(is_inert(&text), "{text:?}");
        let is_json = |line| serde_json::from_str::<serde::de::IgnoredAny>(line).is_ok();
        let has_weight =
            |line: &str| line.rsplit_once(' ').is_some_and(|(_, it)| it.parse::<u128>().is_ok());
        let is_valid = match format {
            Format::Text | Format::Bpftrace => true,
            Format::Pprof => false,
            Format::Csv => {
                ::csv::Reader::from_reader(text.as_bytes()).records().all(|it| it.is_ok())
            }
            Format::Timeline => is_json(&text),
            Format::Json => text.lines().all(is_json),
            Format::Folded => text.lines().all(has_weight),
            Format::Flamegraph => roxmltree::Document::parse(&text).is_ok_and(|svg| {
                svg.descendants().filter(|node| node.has_tag_name("script")).count() <= 1
            }),
        };
        prop_assert!(is_valid, "{text}");
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn rows_are_the_sorted_counts(numbers in prop::collection::vec(-20..20i64, 1..60)) {
        let mut counts = BTreeMap::new();
        numbers.iter().for_each(|n| *counts.entry(*n).or_insert(0) += 1);
        let events = recording(numbers.iter().map(|n| json!({"n": n})));
        let want: Vec<_> = counts.into_iter().map(|(n, count)| (json!(n), count)).collect();
        prop_assert_eq!(rows(&events, &by("n", Format::Json)), want);
    }

    #[test]
    fn a_cut_anywhere_keeps_the_whole_events(end in EVENTS.find('\n').unwrap()..EVENTS.len() - 1) {
        let kept = &EVENTS[..end];
        let whole = kept.lines().skip(1).filter(|it| serde_json::from_str::<Json>(it).is_ok());
        let text = shown(kept, &by("id", Format::Text));
        prop_assert!(text.starts_with(&probe_host::error::counted(whole.count() as u64, "event")), "{text}");
        prop_assert!(text.contains("cut short") && !text.contains("damaged"), "{text}");
    }

    #[test]
    fn extreme_numbers_leave_the_output_valid(
        swaps in prop::collection::vec(prop::sample::select(
            &["", "", "", "0", "18446744073709551615", "-9223372036854775808", "1e308", "null"][..],
        ), 1..40),
        share in 1..30usize,
    ) {
        let mut swaps = swaps.iter().cycle();
        let mut parts: Vec<String> = TABLES.split(':').map(String::from).collect();
        for part in parts.iter_mut().step_by(share) {
            let rest = part.trim_start_matches(|c: char| c.is_ascii_digit());
            if let Some(swap) = swaps.next().filter(|it| !it.is_empty() && rest.len() < part.len()) {
                *part = format!("{swap}{rest}");
            }
        }
        check_formats(parts.join(":").as_bytes(), "")?;
    }

    #[test]
    fn damage_leaves_the_output_valid(
        (recording, sort) in prop::sample::select(
            &[(EVENTS, ""), (EVENTS, "credit,item"), (TABLES, "item"), (SCRIPT, "")][..],
        ),
        damage in any_damage(6),
    ) {
        check_formats(&damaged(recording.as_bytes(), &damage), sort)?;
    }

    #[test]
    fn no_field_of_a_recording_steers(text in nasty_text(), kind in "count|hist|value") {
        let stack = json!([{"function": text, "file": text}, {"module": text}]);
        let value = json!({&text: [text]});
        let row = json!({"key": [text], "count": 1, "value": value, "buckets": [], "ustack": stack});
        let records = [
            json!({"type": "start", "schema": 1, "sites": [{"probe": text}]}),
            json!({"type": "event", "probe": text, "comm": text, "values": value, "kstack": stack}),
            json!({"type": "print", "text": text}),
            json!({"type": "aggregate", "name": text, "kind": kind, "by": [text], "rows": [row]}),
        ];
        check_formats(records.map(|record| format!("{record}\n")).concat().as_bytes(), "")?;
    }
}
