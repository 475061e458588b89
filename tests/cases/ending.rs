//! The ways a trace ends before its command does: `-n`, `-d` and signals.

use probe_tests::*;

use crate::programs::ORDERS;

case!(after_n_events, USER_AND_GUEST);
fn after_n_events(t: &Test) {
    let trace = t.attach_to(&ORDERS, "-n 50 -l", "place_order order->id -n 4").trace();
    assert_eq!(trace.column("id"), json!([1, 2, 3, 4]));
}

case!(after_a_duration, USER);
fn after_a_duration(t: &Test) {
    let orders = t.copy(&ORDERS, "orders");
    let trace = t.attach(&format!("-x {orders} place_order -d 200ms")).trace();
    assert_eq!(trace.summary()["hits"], 0);
}

case!(the_command_is_asked_to_stop, USER);
fn the_command_is_asked_to_stop(t: &Test) {
    t.run("mkfifo farewell");
    let mut listener = t.spawn("cat farewell");
    let script = r#"trap "echo terminated >farewell; kill \$!; exit" TERM; "$0" -l & wait"#;
    let run = t.attach(&format!("-x {ORDERS} place_order quantity"));
    let trace = run.command(&format!("sh -c '{script}' {ORDERS}")).trace_attached(|bprobe| {
        bprobe.wait_for("pid ");
        bprobe.signal(Signal::INT);
    });
    listener.wait_for("terminated");
    assert_eq!(trace.events().len(), 3);
}

case!(ctrl_c_drains_the_events, USER_AND_GUEST);
fn ctrl_c_drains_the_events(t: &Test) {
    let orders = t.copy(&ORDERS, "orders");
    let trace = t.attach(&format!("-x {orders} place_order order->id")).trace_during(|| {
        t.run(&format!("{orders} -n 300"));
    });
    assert_eq!(trace.column("id"), (1..=300).collect::<Value>());
}

case!(a_signal_prints_the_tables, USER);
fn a_signal_prints_the_tables(t: &Test) {
    let orders = t.copy(&ORDERS, "orders");
    for signal in [Signal::INT, Signal::TERM] {
        let trace =
            t.attach(&format!("-x {orders} place_order --count")).trace_attached(|bprobe| {
                t.run(&format!("{orders} -n 77"));
                bprobe.signal(signal);
            });
        assert_eq!(trace.counts(), json!([[[], 77]]));
    }
}
