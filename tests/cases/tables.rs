//! Counts and histograms.

use probe_tests::*;

use crate::programs::{ORDERS, SENDER};

case!(a_kernel_histogram_by_process_name, KERNEL.on_arm64(&[SENDER]));
fn a_kernel_histogram_by_process_name(t: &Test) {
    let run = t.attach("tcp_sendmsg --hist size --by comm");
    let trace = run.command(&format!("{SENDER} 1 4 7 1024")).trace();
    let rows = trace.rows("hist");
    assert_eq!(rows.len(), 1);
    assert_eq!(rows[0]["key"], json!(["sender"]));
    assert_eq!(buckets(rows[0]), json!([[1, 1, 1], [4, 7, 2], [1024, 2047, 1]]));
    assert!(trace.events().is_empty());
}

case!(a_histogram_has_negative_and_zero_buckets, USER);
fn a_histogram_has_negative_and_zero_buckets(t: &Test) {
    let trace = t.attach_to(&ORDERS, "-n 7", "place_order --hist 'order->id - 3'").trace();
    let expected = json!([[null, -1, 2], [0, 0, 1], [1, 1, 1], [2, 3, 2], [4, 7, 1]]);
    assert_eq!(buckets(trace.rows("hist")[0]), expected);
}

case!(a_count_is_exact_across_threads, USER_AND_GUEST);
fn a_count_is_exact_across_threads(t: &Test) {
    let trace = t.attach_to(&ORDERS, "-t 4 -n 250", "place_order --count").trace();
    assert_eq!(trace.counts(), json!([[[], 1000]]));
}

case!(a_key_alone_counts_largest_first, USER_AND_GUEST);
fn a_key_alone_counts_largest_first(t: &Test) {
    let trace =
        t.attach_to(&ORDERS, "-n 7", "place_order --by order->item --if 'order->id != 2'").trace();
    assert_eq!(trace.counts(), json!([[["bolt"], 3], [["washer"], 2], [["nut"], 1]]));
}

case!(bars_grow_with_the_count, USER);
fn bars_grow_with_the_count(t: &Test) {
    let output = t.attach_to(&ORDERS, "-n 15", "place_order --hist order->id --by comm").output();
    assert!(!output.lines_with("orders").is_empty(), "{output}");
    let is_bar = |c: &char| matches!(c, '@' | '#' | '█'..='▏');
    let lengths = output.stdout.lines().map(|line| line.chars().filter(is_bar).count());
    let bars: Vec<usize> = lengths.filter(|&length| length > 1).collect();
    assert!(bars.len() == 4 && bars.is_sorted_by(|a, b| a < b), "{bars:?}\n{output}");
}
