//! However a run ends, it ends promptly, what it wrote can be read, and nothing stays behind.

use std::fs;

use probe_tests::*;

use crate::programs::{ORDERS, SENDER, has_ended, printed_pid};

/// More orders than any test waits for.
const FLOOD: &str = "-n 2000000000";

case!(ctrl_c_under_a_flood, USER);
fn ctrl_c_under_a_flood(t: &Test) {
    let run =
        t.attach_to(&ORDERS, &format!("{FLOOD} -t 2"), "place_order quantity --buffer-size 64K");
    let trace = run.trace_attached(|bprobe| {
        let has_events = || t.read("recording.jsonl").contains(r#""type":"event""#);
        wait_until(|| has_events().then_some(()).ok_or("there is no event".into()));
        bprobe.signal(Signal::INT);
    });
    assert_eq!(trace.summary()["reason"], "signal");
}

case!(a_closed_pipe_is_no_error, USER);
fn a_closed_pipe_is_no_error(t: &Test) {
    let run = t.attach_to(&ORDERS, FLOOD, "place_order quantity");
    let output = run.under(r#"bash -o pipefail -c '"$@" | head -n 2' bash"#).output();
    assert_eq!(output.lines_with("quantity=").len(), 2);
    assert_eq!(output.stderr.lines().count(), 1, "{output}");
}

case!(a_full_disk_leaves_whole_lines, USER);
fn a_full_disk_leaves_whole_lines(t: &Test) {
    let flood =
        |file| t.attach_to(&ORDERS, FLOOD, &format!("place_order order->id -o {file}")).status(1);
    flood("/dev/full").output().says(&["/dev/full", "free some space"]);
    flood("cut.jsonl").under("prlimit --fsize=100000").output().says(&["cut.jsonl", "ulimit -f"]);
    let recording = t.read("cut.jsonl");
    let last: Value = serde_json::from_str(recording.lines().last().unwrap()).unwrap();
    assert_eq!(last["values"]["id"], recording.lines().count() - 1);
}

case!(the_targets_death_ends_the_run, USER);
fn the_targets_death_ends_the_run(t: &Test) {
    let mut target = t.spawn(&format!("{ORDERS} -w"));
    target.wait_for("ready");
    let run = t.attach(&format!("-x {ORDERS} place_order -p {}", target.pid()));
    assert_eq!(run.trace_attached(|_| target.signal(Signal::KILL)).summary()["reason"], "process");
}

case!(a_command_that_was_stopped_ends_too, USER);
fn a_command_that_was_stopped_ends_too(t: &Test) {
    let trace = t.attach_to(&ORDERS, "-l", "place_order").trace_attached(|bprobe| {
        bprobe.wait_for("pid ");
        t.run(&format!("pkill -STOP -P {}", bprobe.pid()));
        bprobe.signal(Signal::TERM);
    });
    wait_until(|| has_ended(printed_pid(&trace.output.stdout)));
}

case!(a_failed_attach_runs_and_leaves_nothing, KERNEL.alone());
fn a_failed_attach_runs_and_leaves_nothing(t: &Test) {
    let before = kernel_state::with_probes();
    let handler = x86_or_arm64("exc_int3", "kprobe_fault_handler");
    let run =
        t.attach(&format!("-e tcp_sendmsg -e tcp_recvmsg%return -e {handler} -o never.jsonl"));
    run.command("touch ran").status(1).output().says(&[handler, "blacklist"]);
    assert_eq!(fs::read_dir(t.file("")).unwrap().count(), 0);
    kernel_state::wait_for(&before);
}

case!(kill_9_leaves_nothing, KERNEL.alone());
fn kill_9_leaves_nothing(t: &Test) {
    let before = kernel_state::with_probes();
    let run = t.attach(&format!("-e tcp_sendmsg%return -e \"-x {ORDERS} place_order\""));
    let output = run.command(&format!("{ORDERS} -l")).status(128 + 9).output_attached(|bprobe| {
        bprobe.wait_for("pid ");
        assert_ne!(kernel_state::snapshot()["kprobe_events"], before["kprobe_events"]);
        bprobe.signal(Signal::KILL);
    });
    kernel_state::wait_for(&before);
    wait_until(|| has_ended(printed_pid(&output.stdout)));
    t.run(&format!("{SENDER} 5"));
}

case!(the_output_spares_the_inputs, USER);
fn the_output_spares_the_inputs(t: &Test) {
    let (app, text) = (t.copy(&ORDERS, "app"), "place_order\n");
    std::fs::write(t.file("list"), text).unwrap();
    std::fs::write(t.file("script.bt"), "begin { }").unwrap();
    std::fs::write(t.file("main.bt"), r#"import "script.bt"; end { }"#).unwrap();
    for arguments in [
        "attach -x ./app place_order -o app",
        "explain -x ./app place_order -o app",
        "attach -x ./app -f list -o list",
        "run script.bt -o ./script.bt",
        "run --emit plan main.bt -o script.bt",
    ] {
        t.bprobe(arguments).refused(&["-o would overwrite"]);
    }
    let slip = t.bprobe(&format!("attach -x {app} place_order -o list -- ./ap"));
    slip.status(127).output().says(&["not found"]);
    assert_eq!(std::fs::read_to_string(t.file("list")).unwrap(), text);
    let again = t.bprobe("attach -x ./app place_order -o list -- app").env("PATH", ".");
    again.output().says(&["wrote 3 events"]);
}
