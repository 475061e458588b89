//! The ways a trace ends before its command does: `-n`, `-d` and signals.

use probe_tests::*;

use crate::programs::{ORDERS, has_ended, printed_pid};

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

case!(the_commands_descendants_end_with_it, USER);
fn the_commands_descendants_end_with_it(t: &Test) {
    let mut bystander = t.spawn(&format!("{ORDERS} -w"));
    bystander.wait_for("ready");
    let run = t.attach(&format!("-x {ORDERS} place_order quantity"));
    let command = format!(r#"sh -c '("$0" -l; true) & wait' {ORDERS}"#);
    let trace = run.command(&command).trace_attached(|bprobe| {
        bprobe.wait_for("pid ");
        bprobe.signal(Signal::TERM);
    });
    wait_until(|| has_ended(printed_pid(&trace.output.stdout)));
    assert!(has_ended(bystander.pid()).is_err());
}

case!(with_all_a_process_only_ends_the_run, USER);
fn with_all_a_process_only_ends_the_run(t: &Test) {
    let orders = t.copy(&ORDERS, "orders");
    let mut target = t.spawn(&format!("{orders} -w"));
    target.wait_for("ready");
    let run = t.attach(&format!("-x {orders} place_order -a -p {}", target.pid()));
    let trace = run.trace_attached(|_| {
        t.run(&format!("{orders} -n 2"));
        target.signal(Signal::KILL);
    });
    assert_eq!((trace.events().len(), &trace.summary()["reason"]), (2, &json!("process")));
}

fixture!(
    THRONG,
    "throng",
    r#"{ seq -f 'void f%g(void) {}' 200; echo 'int main(void) {}'; } | gcc -x c - -o "$OUT""#
);

case!(ctrl_c_ends_an_attach_half_way, USER.only(Backend::Bpf));
fn ctrl_c_ends_an_attach_half_way(t: &Test) {
    // Each probe is a program of its own, which keeps the attach busy.
    let program = t.copy(&THRONG, "throng");
    let probes: String = (1..=200).map(|n| format!("f{n} v{n}={n}\n")).collect();
    std::fs::write(t.file("probes"), probes).unwrap();
    let bprobe = t.attach(&format!("-x {program} -f probes")).spawn();
    let has_a_map = || {
        let files = std::fs::read_dir(format!("/proc/{}/fd", bprobe.pid())).ok()?.flatten();
        let mut names = files.filter_map(|file| std::fs::read_link(file.path()).ok());
        names.find(|name| name.to_string_lossy().contains("bpf-map"))
    };
    wait_until(|| has_a_map().map(drop).ok_or("nothing is loaded yet".into()));
    bprobe.signal(Signal::INT);
    let output = bprobe.finish().expect_status(130);
    assert!(!output.stderr.contains("attached to"), "{output}");
}
