//! The two back ends on the same probes, and BPF on kernels that lack one thing or another.

use probe_tests::*;

use crate::programs::{SENDER, SHAPES};

const BOTH: Needs = GUEST.with(&[Feature::Bpf, Feature::Kprobes, Feature::Uprobes]);
const SENDS: &str = "-e 'tcp_sendmsg sk->sk_state size' -e 'tcp_sendmsg%return size $retval'";

/// Traces COMMAND on both back ends, and gives the trace once all that they report agrees.
#[track_caller]
fn agreed(t: &Test, arguments: &str, command: &str) -> Trace {
    let [bpf, tracefs] = ["bpf", "tracefs"].map(|backend| {
        t.attach(&format!("--backend {backend} {arguments}")).command(command).trace()
    });
    for field in ["probe", "site", "comm", "uid", "values", "status"] {
        assert_eq!(bpf.field(field), tracefs.field(field), "{field}\n{}", tracefs.output);
    }
    assert_eq!(bpf.of_type("aggregate"), tracefs.of_type("aggregate"));
    for count in ["hits", "events", "lost", "undecided"] {
        assert_eq!(bpf.summary()[count], tracefs.summary()[count], "{count}");
    }
    tracefs
}

fn sent_and_returned(size: u32) -> Value {
    json!([{"sk_state": 1, "size": size}, {"size": size, "retval": size}])
}

case!(user_values_returns_and_a_marker, BOTH.on_arm64(&[SHAPES]));
fn user_values_returns_and_a_marker(t: &Test) {
    let members =
        "tilt stock low wide lean sealed grade zero sides tag label empty at mass handler";
    let members: String = members.split(' ').map(|name| format!(" crate->{name}")).collect();
    let probes = format!(
        "-x {SHAPES} -e 'weigh{members} side=crate->sides[turn] crate->next->zero weighed q=6/(turn-1)' \
         -e 'weigh%return turn $retval' -e yard:moved"
    );
    let trace = agreed(t, &probes, &SHAPES.to_string());
    let (values, statuses) = (trace.field("values"), trace.field("status"));
    let whole = json!({
        "tilt": -5, "stock": 65000, "low": 5, "wide": 99999, "lean": -2, "sealed": true,
        "grade": "FINE", "crate->zero": 0, "sides": [1, -2, 3], "tag": "oak", "label": "fragile",
        "empty": "", "at": {"x": 7, "y": -8}, "mass": 1.5, "handler": "weigh", "side": -2,
        "crate->next->zero": null, "weighed": 41, "q": null,
    });
    assert_eq!(values[0], whole);
    assert_eq!(statuses[0], json!({"crate->next->zero": "null", "q": "undefined"}));
    assert_eq!([&statuses[2]["tilt"], &statuses[4]["tilt"]], ["null", "fault"]);
    assert_eq!(values[5], json!({"turn": 3, "retval": -3}));
    assert_eq!([&values[6]["arg1"], &values[7]["arg1"]], [1, -1]);
}

case!(kernel_values_returns_and_a_tracepoint, BOTH);
fn kernel_values_returns_and_a_tracepoint(t: &Test) {
    let probes = "-e 'syscalls:sys_enter_sendto len' \
        -e 'tcp_sendmsg sk->sk_prot->name sk->sk_prot->sendmsg sk->sk_filter->prog->len \"bad=*(int *)-8\"'";
    let trace = agreed(t, &format!("{probes} {SENDS}"), &format!("{SENDER} 5"));
    let (values, statuses) = (trace.field("values"), trace.field("status"));
    assert_eq!(values[0], json!({"len": 5}));
    assert_eq!([&values[1]["name"], &values[1]["sendmsg"]], ["TCP", "tcp_sendmsg"]);
    assert_eq!(statuses[1], json!({"len": "null", "bad": "fault"}));
    assert_eq!(json!([values[2], values[3]]), sent_and_returned(5));
}

case!(a_filter_and_tables, BOTH);
fn a_filter_and_tables(t: &Test) {
    let arguments = "tcp_sendmsg --if '100 / (size - 1) < 50 && sk->sk_prot->name == \"TCP\"' \
        --count --stats size --hist size --quantiles size --by 'size % 2,comm'";
    let trace = agreed(t, arguments, &format!("{SENDER} 1 2 10 11 100"));
    assert_eq!(trace.counts(), json!([[[0, "sender"], 2], [[1, "sender"], 1]]));
    assert_eq!(trace.summary()["undecided"], 1);
}

case!(a_returns_stack_is_whole_or_says_so, KERNEL);
fn a_returns_stack_is_whole_or_says_so(t: &Test) {
    let trace =
        t.attach("tcp_sendmsg%return $retval --stack").command(&format!("{SENDER} 5")).trace();
    let event = trace.events()[0];
    let stack = functions(&event["kstack"]);
    assert_eq!(stack[0], "tcp_sendmsg");
    assert_eq!(stack.contains(&SYSCALL_ENTRY), event["status"]["kstack"] != "truncated", "{event}");
}

case!(fentry_and_fexit_stand_in_for_kprobes, GUEST.with(&[Feature::Fentry]).on_arm64(&[SENDER]));
fn fentry_and_fexit_stand_in_for_kprobes(t: &Test) {
    let run = t.attach(&format!("--backend bpf {SENDS}")).env("BPROBE_WITHOUT", "kprobes");
    assert_eq!(run.command(&format!("{SENDER} 7")).trace().field("values"), sent_and_returned(7));
}

case!(bpf_needs_no_newer_feature, GUEST.with(&[Feature::Bpf, Feature::KernelDwarf]));
fn bpf_needs_no_newer_feature(t: &Test) {
    let run = t.attach(&format!("--backend bpf {SENDS} -e \"-x {SHAPES} weigh crate->label\""));
    let run = run.env("BPROBE_WITHOUT", "cookies,multi,sleepable,btf");
    let trace = run.command(&format!("sh -c \"{SENDER} 7; {SHAPES}\"")).trace();
    let values = trace.field("values");
    assert_eq!(json!([values[0], values[1]]), sent_and_returned(7));
    assert_eq!(trace.column("label"), json!([null, null, "fragile", null, null]));
    assert_eq!(trace.statuses("label"), json!([null, null, null, "null", "fault"]));
}

case!(a_probe_waits_for_its_module, KERNEL.with(&[Feature::Modules, Feature::KernelDwarf]).alone());
fn a_probe_waits_for_its_module(t: &Test) {
    t.run("modprobe -r dummy");
    let trace = t
        .attach("-m dummy -e dummy_init_module -e 'dummy_dev_init dev->name'")
        .trace_during(|| drop(t.run("modprobe dummy numdummies=1")));
    t.run("modprobe -r dummy");
    assert_eq!(trace.field("probe"), json!(["dummy_init_module", "dummy_dev_init"]));
    assert_eq!(trace.column("name")[1], "dummy0");
}

case!(the_next_run_clears_what_a_killed_sweeper_left, KERNEL.only(Backend::Tracefs).alone());
fn the_next_run_clears_what_a_killed_sweeper_left(t: &Test) {
    let (before, probe) = (kernel_state::snapshot(), format!("-x {SHAPES} weigh turn"));
    t.attach(&probe).status(128 + 9).output_attached(|bprobe| {
        t.run(&format!("pkill -KILL --parent {}", bprobe.pid()));
        bprobe.signal(Signal::KILL);
    });
    assert_ne!(kernel_state::snapshot(), before);
    let trace = t.attach(&probe).command(&SHAPES.to_string()).trace();
    assert_eq!(trace.column("turn"), json!([1, 2, 3]));
    assert_eq!(kernel_state::snapshot(), before);
}
