//! Every kind of table, and the books when a table or the buffer is full.

use probe_tests::*;

fixture!(TALLY, "tally", r#"gcc -O2 -g -pthread tally.c -o "$OUT""#);

fn picked(records: &[&Value], fields: &[&str]) -> Value {
    let pick =
        |record: &&Value| fields.iter().map(|field| record[field].clone()).collect::<Value>();
    records.iter().map(pick).collect()
}

case!(kinds_combine_under_a_string_key_across_threads, USER);
fn kinds_combine_under_a_string_key_across_threads(t: &Test) {
    let probe = "weigh --count --sum grams --stats grams --by fruit";
    let trace = t.attach_to(&TALLY, "9000 4", probe).trace();
    assert_eq!(trace.counts(), json!([[["fig"], 24_000], [["quince"], 12_000]]));
    assert_eq!(picked(&trace.rows("sum"), &["sum"]), json!([[108_000_000], [54_018_000]]));
    assert_eq!(
        picked(&trace.rows("stats"), &["min", "max", "avg"]),
        json!([[1, 8999, 4500.0], [3, 9000, 4501.5]])
    );
}

case!(a_linear_histogram_has_open_ends, USER);
fn a_linear_histogram_has_open_ends(t: &Test) {
    let trace = t.attach_to(&TALLY, "100", "weigh --lhist grams,10,50,20").trace();
    let expected = json!([[null, 9, 9], [10, 29, 20], [30, 49, 20], [50, null, 51]]);
    assert_eq!(buckets(trace.rows("lhist")[0]), expected);
}

case!(quantiles_are_within_two_percent, USER);
fn quantiles_are_within_two_percent(t: &Test) {
    let trace = t.attach_to(&TALLY, "10000", "weigh --quantiles grams").trace();
    let row = trace.rows("quantiles")[0];
    for (name, exact) in [("p50", 5000), ("p90", 9000), ("p99", 9900), ("p999", 9990)] {
        assert!(row[name].as_u64().is_some_and(|own| own.abs_diff(exact) <= exact / 50), "{row}");
    }
}

case!(stats_take_the_extremes, USER);
fn stats_take_the_extremes(t: &Test) {
    let trace = t.attach_to(&TALLY, "", "weigh --stats grams").trace();
    let found = picked(&trace.rows("stats"), &["min", "max", "sum"]);
    assert_eq!(found, json!([[i64::MIN, i64::MAX, -4]]));
}

case!(an_absent_input_is_counted_and_an_absent_key_is_a_row, USER);
fn an_absent_input_is_counted_and_an_absent_key_is_a_row(t: &Test) {
    let trace = t.attach_to(&TALLY, "100", "weigh --sum *bonus").trace();
    assert_eq!(picked(&trace.rows("sum"), &["count", "sum"]), json!([[75, 150]]));
    assert_eq!(trace.of_type("aggregate")[0]["unreadable"], 25);
    trace.output.says(&["25", "unreadable"]);

    let trace = t.attach_to(&TALLY, "100", "weigh --by b=*bonus").trace();
    assert_eq!(trace.counts(), json!([[[2], 75], [[null], 25]]));
    assert_eq!(trace.rows("count")[1]["key_status"], json!({"b": "null"}));
}

case!(top_keeps_the_largest_sums, USER);
fn top_keeps_the_largest_sums(t: &Test) {
    let trace = t.attach_to(&TALLY, "100", "weigh --sum grams --by grams --top 2").trace();
    assert_eq!(picked(&trace.rows("sum"), &["sum"]), json!([[100], [99]]));
    assert_eq!(trace.of_type("aggregate")[0]["omitted"], 98);
}

case!(a_full_table_counts_what_it_drops, USER);
fn a_full_table_counts_what_it_drops(t: &Test) {
    // With unwound stacks, the table is in user space.
    for stack in ["", "--stack"] {
        let probe = format!("weigh --by grams --max-keys 4 {stack}");
        let trace = t.attach_to(&TALLY, "100", &probe).trace();
        assert_eq!(picked(&trace.of_type("aggregate"), &["hits", "dropped"]), json!([[100, 96]]));
        trace.output.says(&["96", "--max-keys"]);
    }
}

case!(a_table_past_the_memory_budget_counts_every_hit, USER);
fn a_table_past_the_memory_budget_counts_every_hit(t: &Test) {
    let trace = t.attach_to(&TALLY, "100", "weigh --by grams --max-keys 4000000").trace();
    assert_eq!(picked(&trace.of_type("aggregate"), &["hits", "dropped"]), json!([[100, 0]]));
}

case!(intervals_lose_nothing, USER);
fn intervals_lose_nothing(t: &Test) {
    // On tracefs each hit is a record, and an emulated reader may fall behind by all of them.
    let probe = "weigh --sum grams --by fruit -i 10ms --buffer-size 32M";
    let trace = t.attach_to(&TALLY, "50000 4", probe).trace();
    let total = |field| trace.rows("sum").iter().filter_map(|row| row[field].as_u64()).sum::<u64>();
    assert_eq!((total("count"), total("sum")), (200_000, 4 * 25_000 * 50_001));
    assert!(trace.of_type("aggregate").len() > 1);
}

case!(a_full_buffer_counts_what_it_loses, USER);
fn a_full_buffer_counts_what_it_loses(t: &Test) {
    let tally = t.copy(&TALLY, "tally");
    let run = t.attach(&format!("-x {tally} weigh grams --buffer-size 4K"));
    let trace = run.trace_attached(|bprobe| {
        bprobe.signal(Signal::STOP);
        t.run(&format!("{tally} 20000"));
        bprobe.signal(Signal::CONT);
        bprobe.signal(Signal::INT);
    });
    assert_eq!(trace.summary()["hits"], 20_000);
    assert!(trace.summary()["lost"].as_u64() > Some(0), "{}", trace.summary());
    trace.output.says(&["lost", "--buffer-size"]);
}

case!(two_million_events_at_full_speed, USER.alone());
fn two_million_events_at_full_speed(t: &Test) {
    t.attach_to(&TALLY, "2000000", "tally:weighed -o all.jsonl").output();
    let summary: Value = t.run("tail -n 1 all.jsonl").parse().expect("a summary");
    assert_eq!(picked(&[&summary], &["events", "lost"]), json!([[2_000_000, 0]]));
    assert_eq!(t.run("wc -l all.jsonl"), "2000002 all.jsonl\n");
}
