//! `-- COMMAND`: what is traced, and the exit status.

use probe_tests::*;

use crate::programs::ORDERS;

case!(its_status_is_passed_on, USER);
fn its_status_is_passed_on(t: &Test) {
    let trace = t.attach_to(&ORDERS, "-e 42", "place_order quantity").status(42).trace();
    assert_eq!(trace.summary()["reason"], "command");
    assert_eq!(trace.summary()["command_status"], 42);
    assert_eq!(trace.events().len(), 3);
}

case!(a_fatal_signal_reads_as_in_a_shell, USER);
fn a_fatal_signal_reads_as_in_a_shell(t: &Test) {
    let run = t.attach(&format!("-x {ORDERS} place_order")).command("sh -c 'kill -TERM $$'");
    assert_eq!(run.status(143).trace().summary()["reason"], "command");
}

case!(a_missing_command_is_named, USER);
fn a_missing_command_is_named(t: &Test) {
    let run = t.attach(&format!("-x {ORDERS} place_order")).command("no-such-program");
    run.status(127).output().says(&["no-such-program"]);
}

case!(descendants_are_traced, USER_AND_GUEST);
fn descendants_are_traced(t: &Test) {
    let script = format!(r#"sh -c '"$0" -n 1; ("$0" -n 2; true); true' {ORDERS}"#);
    let trace = t.attach(&format!("-x {ORDERS} place_order quantity")).command(&script).trace();
    assert_eq!(trace.column("quantity"), json!([10, 10, 20]));
}

case!(other_processes_are_not, USER_AND_GUEST);
fn other_processes_are_not(t: &Test) {
    t.run("mkfifo gate");
    let run = t.attach(&format!("-x {ORDERS} place_order quantity"));
    let trace = run
        .command(&format!(r#"sh -c 'read -r line <gate; "$0" -n 1' {ORDERS}"#))
        .trace_attached(|_| {
            t.run(&format!("{ORDERS} -n 5"));
            t.run("sh -c 'echo >gate'");
        });
    assert_eq!(trace.column("quantity"), json!([10]));
}
