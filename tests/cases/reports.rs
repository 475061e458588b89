//! Pictures of stacks, and reports of recordings.

use std::fs;

use probe_tests::*;

use crate::programs::ORDERS;

/// These stay as they are: every later release must open them.
const SCHEMA_1_EVENTS: &str = include_str!("../fixtures/schema-1-events.jsonl");
const SCHEMA_1_TABLES: &str = include_str!("../fixtures/schema-1-tables.jsonl");

fn save(t: &Test, name: &str, recording: &str) {
    fs::write(t.file(name), recording).expect("room for a recording");
}

fn counts(t: &Test, arguments: &str) -> Value {
    let records = t.bprobe(&format!("report {arguments}")).records();
    assert_eq!((records.len(), &records[0]["kind"]), (1, &json!("count")));
    let rows = records[0]["rows"].as_array().expect("rows");
    rows.iter().map(|row| json!([row["key"][0], row["count"]])).collect()
}

case!(a_report_sorts_a_fresh_recording, USER);
fn a_report_sorts_a_fresh_recording(t: &Test) {
    t.attach_to(&ORDERS, "-n 4", "place_order order->item quantity -o 'my run.jsonl'").output();
    let descending = counts(t, "'my run.jsonl' --sort item --order desc");
    assert_eq!(descending, json!([["washer", 1], ["nut", 1], ["bolt", 2]]));
    assert_eq!(counts(t, "'my run.jsonl' --sort item --top 1"), json!([["bolt", 2]]));
    let first = counts(t, "'my run.jsonl' --sort item --order desc --top 2");
    assert_eq!(first, json!([["washer", 1], ["nut", 1]]));
    let tree = t.bprobe("report 'my run.jsonl' --sort item").output();
    assert_eq!(tree.lines_with("item=bolt"), ["  2  item=bolt"], "{tree}");
    assert_eq!(tree.lines_with("quantity=").len(), 4, "{tree}");
}

case!(recorded_tables_read_like_live_ones, USER);
fn recorded_tables_read_like_live_ones(t: &Test) {
    let tables = "place_order --by order->item --hist quantity --lhist quantity,0,100,10 \
                  --stats quantity --quantiles quantity";
    for file in ["live.txt", "saved.jsonl"] {
        t.attach_to(&ORDERS, "-n 12", &format!("{tables} -o {file}")).output();
    }
    assert_eq!(t.bprobe("report saved.jsonl").output().stdout, t.read("live.txt"));
}

case!(stacks_are_folded_live_and_from_recordings, USER);
fn stacks_are_folded_live_and_from_recordings(t: &Test) {
    let record =
        |options: &str| t.attach_to(&ORDERS, "", &format!("place_order {options}")).output();
    record("--by comm -o live.folded");
    let live = t.read("live.folded");
    assert!(
        live.starts_with("orders;") && live.ends_with(";main;place_all;place_order 3\n"),
        "{live}"
    );
    record("--stack -o events.jsonl");
    assert_eq!(t.bprobe("report events.jsonl --sort comm --format folded").output().stdout, live);
    record("--stack --by comm --sum quantity -o sums.jsonl");
    let sums = t.bprobe("report sums.jsonl --format folded").output().stdout;
    assert_eq!(sums, live.replace(" 3\n", " 60\n"));
}

case!(a_flame_graph_says_what_was_traced, USER);
fn a_flame_graph_says_what_was_traced(t: &Test) {
    t.attach_to(&ORDERS, "", "place_order -o some.svg").output();
    let svg = t.read("some.svg");
    assert!(
        svg.contains("Stacks at place_order") && svg.contains("main (3 hits, 100.00%)"),
        "{svg}"
    );
    t.attach_to(&ORDERS, "-n 0", "place_order -o none.svg").output();
    assert!(t.read("none.svg").contains("no probe was hit"));
}

case!(recordings_of_schema_1_open, ANYWHERE);
fn recordings_of_schema_1_open(t: &Test) {
    save(t, "events", SCHEMA_1_EVENTS);
    save(t, "tables", SCHEMA_1_TABLES);
    assert_eq!(counts(t, "events --sort credit"), json!([[-250, 4], [null, 2]]));
    let folded = t.bprobe("report events --format folded").output();
    assert_eq!(folded.lines_with("main;place_all;place_order 6").len(), 1, "{folded}");
    let tables = t.bprobe("report tables").output();
    assert_eq!(tables.lines_with("item=bolt (2 hits)").len(), 2, "{tables}");
}

case!(a_recording_cut_short_gives_what_it_holds, ANYWHERE);
fn a_recording_cut_short_gives_what_it_holds(t: &Test) {
    let length: usize = SCHEMA_1_EVENTS.split_inclusive('\n').take(3).map(str::len).sum();
    save(t, "cut", &SCHEMA_1_EVENTS[..length + 20]);
    assert_eq!(counts(t, "cut --sort id"), json!([[1, 1], [2, 1]]));
    t.bprobe("report cut").output().says(&["warning", "cut short"]);
}

case!(a_refused_report_leaves_files_alone, ANYWHERE);
fn a_refused_report_leaves_files_alone(t: &Test) {
    save(t, "events", SCHEMA_1_EVENTS);
    save(t, "newer", &SCHEMA_1_EVENTS.replace(r#""schema":1"#, r#""schema":2"#));
    t.bprobe("report newer -o events").refused(&["schema 2"]);
    t.bprobe("report events -o ./events").refused(&["overwrite"]);
    t.bprobe("report events --sort itme").refused(&["did you mean `item`"]);
    t.bprobe("report missing").refused(&["no file missing"]);
    assert_eq!(t.read("events"), SCHEMA_1_EVENTS);
}

case!(a_report_makes_the_tables_of_a_live_trace, USER);
fn a_report_makes_the_tables_of_a_live_trace(t: &Test) {
    let tables = "--if 'order->shipping == COURIER && quantity > 10' --by order->item --count \
                  --sum 'quantity * 2' --hist quantity --lhist quantity,0,100,10 --stats quantity \
                  --quantiles quantity --quantiles 'third=quantity / 3.0'";
    t.attach_to(&ORDERS, "-n 40", &format!("place_order {tables} -o live.txt")).output();
    t.attach_to(&ORDERS, "-n 40", "place_order order->item order->shipping quantity -o all.jsonl")
        .output();
    assert_eq!(t.bprobe(&format!("report all.jsonl {tables}")).output().stdout, t.read("live.txt"));
    t.bprobe("report all.jsonl --if 'quantiy > 1'").refused(&["did you mean `quantity`"]);
    t.bprobe("report all.jsonl --sum order->id").refused(&["has `order->id`"]);
    t.bprobe("report all.jsonl --by 'ksym(quantity)'").refused(&["not recorded"]);
}

case!(recordings_say_where_they_were_made_and_merge_by_host, USER);
fn recordings_say_where_they_were_made_and_merge_by_host(t: &Test) {
    t.attach_to(&ORDERS, "", "place_order --count --by order->item -o here.jsonl").output();
    let (recording, host) = (t.read("here.jsonl"), t.run("uname -n").trim().to_owned());
    let start: Value = serde_json::from_str(recording.lines().next().unwrap()).unwrap();
    assert_eq!([&start["host"], &start["architecture"]], [&host, t.run("uname -m").trim()]);
    assert!(start["command_line"].as_array().unwrap().contains(&json!("order->item")), "{start}");
    save(t, "there.jsonl", &recording.replace(&format!(r#""host":"{host}""#), r#""host":"~far""#));
    let both = |options| counts(t, &format!("here.jsonl there.jsonl {options}"));
    assert_eq!(both(""), json!([["bolt", 2], ["nut", 2], ["washer", 2]]));
    assert_eq!(both(r#"--by host --if 'item != "nut"'"#), json!([[host, 2], ["~far", 2]]));
    t.bprobe("report here.jsonl --sum quantity").refused(&["no events"]);
    t.bprobe("report here.jsonl there.jsonl -o there.jsonl").refused(&["overwrite"]);
}

case!(recorded_tables_add_up_over_stacks_and_tell_of_cut_rows, USER);
fn recorded_tables_add_up_over_stacks_and_tell_of_cut_rows(t: &Test) {
    t.attach_to(&ORDERS, "", "place_order --by order->item --stack -o stacks.jsonl").output();
    let by_host = t.bprobe("report stacks.jsonl --by host").output();
    assert!(by_host.lines_with("place_order").is_empty(), "{by_host}");
    t.attach_to(&ORDERS, "", "place_order --by order->item --top 1 -o top.jsonl").output();
    t.bprobe("report top.jsonl --by host --format csv").output().says(&["2 hits missing", "--top"]);
}

case!(a_saved_table_is_a_recording, ANYWHERE);
fn a_saved_table_is_a_recording(t: &Test) {
    let events = SCHEMA_1_EVENTS.replace(r#""schema":1"#, r#""schema":1,"host":"far""#);
    save(t, "events", &events.replace(r#""missed":0"#, r#""missed":7"#));
    t.bprobe("report events --sum id --hist id --by item -o sums.jsonl").output();
    t.bprobe("report sums.jsonl").output().says(&["while recording", "7 hits"]);
    assert_eq!(counts(t, "sums.jsonl --count --by host"), json!([["far", 6]]));
    t.bprobe("report sums.jsonl --sum id").refused(&["no events", "--events"]);
    t.bprobe("report events --sort pid --sum id").refused(&["add --by pid"]);
}

case!(a_report_says_what_its_format_lacks, ANYWHERE);
fn a_report_says_what_its_format_lacks(t: &Test) {
    save(t, "events", SCHEMA_1_EVENTS);
    save(t, "tables", SCHEMA_1_TABLES);
    for files in ["events tables", "tables events"] {
        t.bprobe(&format!("report {files} -o both.csv")).refused(&["CSV", "--count"]);
    }
    let by_id = t.bprobe("report events tables --count --by id --format csv").output();
    by_id.shows(&["table,id,count,notes", "count,1,1,", "id=<unknown>"]);
    for file in ["none.svg", "none.pprof"] {
        let empty = t.bprobe(&format!("report events --if 'id > 99' -o {file}")).output();
        empty.says(&["nothing to draw", "--if"]);
    }
}
