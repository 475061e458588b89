//! The books under stress. Each trace checks that `unexplained` is 0, and that its tables add up.

use std::io::ErrorKind;

use probe_tests::*;

use crate::aggregates::TALLY;

case!(they_balance_when_a_flood_spans_attach_and_detach, USER_AND_GUEST);
fn they_balance_when_a_flood_spans_attach_and_detach(t: &Test) {
    let tally = t.copy(&TALLY, "tally");
    let _flood = t.spawn(&format!("nice -n 19 {tally} 100000000000 2"));
    for probe in [
        "weigh grams --if 'grams % 2' --buffer-size 4K -n 2000",
        "weigh --sum *bonus --buffer-size 64K -i 20ms -d 300ms",
    ] {
        let trace = t.attach(&format!("-x {tally} {probe}")).trace();
        assert!(trace.summary()["hits"].as_u64() > Some(0), "{}", trace.output);
    }
}

case!(all_probes_start_and_stop_together, USER_AND_GUEST);
fn all_probes_start_and_stop_together(t: &Test) {
    let tally = t.copy(&TALLY, "tally");
    let flood = t.spawn(&format!("nice -n 19 {tally} 100000000000"));
    let probe = "weigh%return --count --if 'grams > 0' --buffer-size 32M -d 50ms";
    for _ in 0..3 {
        let trace = t.attach(&format!("-x {tally} -p {} {probe}", flood.pid())).trace();
        let count = |name: &str| trace.summary()[name].as_u64().expect("a count");
        // Only the call that was under way at the start may lack its entry, and that at the end its return.
        let most = 1 + count("lost");
        assert!(count("undecided") <= most && count("unfinished") <= most, "{}", trace.output);
    }
}

case!(intervals_add_up_to_the_run, USER);
fn intervals_add_up_to_the_run(t: &Test) {
    for table in ["--by fruit", "--stack --count", "--latency"] {
        let trace = t.attach_to(&TALLY, "5000 4", &format!("weigh {table} -i 2ms")).trace();
        let intervals = trace.of_type("aggregate");
        let hits: u64 = intervals.iter().filter_map(|table| table["hits"].as_u64()).sum();
        assert_eq!([&json!(hits), &trace.summary()["hits"]], [20000; 2], "{table}");
    }
}

case!(a_stack_that_the_kernel_cuts_says_so, KERNEL.alone());
fn a_stack_that_the_kernel_cuts_says_so(t: &Test) {
    const LIMIT: &str = "/proc/sys/kernel/perf_event_max_stack";
    let usual = std::fs::read(LIMIT).unwrap();
    // The kernel refuses a change until the programs of earlier cases are freed.
    let set = |frames: &[u8]| {
        while std::fs::write(LIMIT, frames).is_err_and(|it| it.kind() == ErrorKind::ResourceBusy) {}
    };
    set(b"3");
    let run = t.attach("tcp_sendmsg --stack").command(&format!("{} 5", crate::programs::SENDER));
    let trace = run.trace();
    set(&usual);
    assert_eq!(trace.statuses("kstack"), json!(["truncated"]));
    assert_eq!(functions(&trace.events()[0]["kstack"])[0], "tcp_sendmsg");
}
