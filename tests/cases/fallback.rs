//! Without BPF, bprobe turns to tracefs by itself, says so, and leaves nothing there.

use probe_tests::*;

use crate::programs::{ORDERS, SENDER};

const WATCHING_TRACEFS: Needs = GUEST.with(&[Feature::Kprobes, Feature::Uprobes]).alone();

/// Traces as on a kernel that is too old for the BPF back end.
#[track_caller]
fn fall_back(run: Run) -> Trace {
    let before = kernel_state::snapshot();
    let trace = run.env("BPROBE_WITHOUT", "ringbuf").trace();
    assert_eq!(trace.start()["backend"], "tracefs");
    trace.output.says(&["tracefs"]);
    assert_eq!(kernel_state::snapshot(), before);
    trace
}

case!(for_a_kernel_function, WATCHING_TRACEFS);
fn for_a_kernel_function(t: &Test) {
    let trace =
        fall_back(t.attach("tcp_sendmsg 'sk->sk_state' size").command(&format!("{SENDER} 5")));
    assert_eq!(trace.field("values"), json!([{"sk_state": 1, "size": 5}]));
}

case!(for_a_user_function, WATCHING_TRACEFS);
fn for_a_user_function(t: &Test) {
    let trace = fall_back(t.attach_to(&ORDERS, "", "place_order --hist quantity"));
    assert_eq!(buckets(trace.rows("hist")[0]), json!([[8, 15, 1], [16, 31, 2]]));
}

case!(ctrl_c_removes_the_events, KERNEL.only(Backend::Tracefs).alone());
fn ctrl_c_removes_the_events(t: &Test) {
    let before = kernel_state::snapshot();
    t.attach("tcp_sendmsg size").trace_during(|| {
        assert_ne!(kernel_state::snapshot()["kprobe_events"], before["kprobe_events"]);
    });
    assert_eq!(kernel_state::snapshot(), before);
}

case!(not_when_bpf_was_asked_for, WATCHING_TRACEFS);
fn not_when_bpf_was_asked_for(t: &Test) {
    let run =
        t.attach_to(&ORDERS, "", "place_order --backend bpf").env("BPROBE_WITHOUT", "ringbuf");
    let output = run.status(1).output();
    assert!(output.stderr.to_lowercase().contains("bpf"), "{output}");
}

fixture!(LONG_NAMES, "long_names", r#"gcc -O2 -g long_names.c -o "$OUT""#);

case!(long_strings_make_no_record_too_large, KERNEL.only(Backend::Tracefs));
fn long_strings_make_no_record_too_large(t: &Test) {
    // The system call's one argument points to the saved registers.
    let (call, words) = x86_or_arm64(("__x64_sys_link", [14, 13]), ("__arm64_sys_linkat", [1, 3]));
    let [from, to] = words.map(|word| format!("((char **)$arg1)[{word}]"));
    let probe = format!("{call} 'from={from}' 'to={to}' 'first={from}[0]' 'nul={from}[3]'");
    let trace = t.attach(&probe).command(&LONG_NAMES.to_string()).trace();
    assert_eq!(trace.column("from"), json!(["a".repeat(256), "end"]));
    assert_eq!(trace.statuses("to"), json!(["truncated", "fault"]));
    assert_eq!(trace.column("first"), json!([97, 101]));
    assert_eq!(trace.column("nul"), json!([97, 0]));
    assert!(!t.run("dmesg").contains("perf buffer not large enough"));
}
