//! Containers, missing rights and low limits: each works, or the message names the lack and its fix.

use std::fs;

use probe_tests::*;

use crate::programs::{ORDERS, SENDER, SHAPES, printed_pid};

fixture!(SLEEPER, "sleeper", r#"gcc -O2 -g -pthread sleeper.c -o "$OUT""#);

const WITH_BPF: Needs = KERNEL.only(Backend::Bpf);
const QUANTITIES: [u32; 3] = [10, 20, 30];

case!(a_target_in_a_container, USER_AND_GUEST);
fn a_target_in_a_container(t: &Test) {
    // Outside, the same path is another program.
    t.run("mkdir inside");
    t.copy(&SHAPES, "inside/app");
    let script = r#"mount -t tmpfs none inside && cp "$0" inside/app && exec inside/app -w"#;
    let mut container = t.spawn(&format!("unshare -mpf --kill-child sh -c '{script}' {ORDERS}"));
    container.wait_for("ready");
    let pid: u32 = t.run(&format!("pgrep -P {}", container.pid())).trim().parse().unwrap();
    let app = quoted(&t.file("inside/app"));
    let run = t.attach(&format!("-x {app} place_order quantity -p {pid}"));
    let trace = run.trace_attached(|_| _ = container.finish().expect_status(0));
    assert_eq!(trace.column("quantity"), json!(QUANTITIES));
    assert_eq!(trace.field("pid"), json!([pid; 3].to_vec()));
}

case!(bprobe_in_a_container_without_tracefs, KERNEL);
fn bprobe_in_a_container_without_tracefs(t: &Test) {
    let script = r#"umount -l /sys/kernel/tracing /sys/kernel/debug && "$@""#;
    let run = t.attach("-e 'tcp_sendmsg size' -e 'syscalls:sys_enter_sendto size=len'");
    let run = run.under(&format!("unshare -mpf --mount-proc sh -c '{script}' sh"));
    let trace = run.command(&format!("{SENDER} 5")).trace();
    assert_eq!(trace.column("size"), json!([5, 5]));
    assert_eq!(trace.field("pid"), json!([printed_pid(&trace.output.stdout); 2].to_vec()));
}

case!(a_replaced_binary, USER_AND_GUEST);
fn a_replaced_binary(t: &Test) {
    let app = t.copy(&ORDERS, "app");
    let mut target = t.spawn(&format!("{app} -w"));
    target.wait_for("ready");
    t.run(&format!("install {SHAPES} {app}"));
    let run = t.attach(&format!("-x {app} place_order quantity $caller -p {}", target.pid()));
    let trace = run.trace_attached(|_| _ = target.finish().expect_status(0));
    assert_eq!(trace.column("quantity"), json!(QUANTITIES));
}

case!(a_binary_that_is_overwritten_while_it_is_read, USER);
fn a_binary_that_is_overwritten_while_it_is_read(t: &Test) {
    let orders = t.copy(&ORDERS, "orders");
    let run = t.attach(&format!("-x {orders} place_order --stack --unwind fp --count")).status(1);
    let output = run.output_attached(|bprobe| {
        t.run(&orders);
        t.run("truncate --size 0 orders");
        bprobe.signal(Signal::INT);
    });
    output.says(&["overwritten", "`install`"]);
}

case!(missing_capabilities_are_named, WITH_BPF.alone());
fn missing_capabilities_are_named(t: &Test) {
    t.run("chmod 777 .");
    let sender = t.copy(&SENDER, "sender");
    let send = |held| {
        let run = t.attach("tcp_sendmsg size").as_nobody_with(held);
        run.under("prlimit --memlock=unlimited").command(&format!("{sender} 5"))
    };
    send("-all").status(1).output().says(&["CAP_BPF and CAP_PERFMON", "root"]);
    send("+bpf").status(1).output().says(&["lacks CAP_PERFMON"]);
    const PARANOIA: &str = "/proc/sys/kernel/perf_event_paranoid";
    fs::write(PARANOIA, "3").unwrap();
    send("+bpf,+perfmon").status(1).output().says(&["perf_event_paranoid=2"]);
    fs::write(PARANOIA, "2").unwrap();
    assert_eq!(send("+bpf,+perfmon").trace().column("size"), json!([5]));
    t.attach("sched:sched_switch")
        .as_nobody_with("+bpf,+perfmon")
        .status(1)
        .output()
        .says(&["root"]);
}

case!(hidden_addresses_are_explained, WITH_BPF.alone());
fn hidden_addresses_are_explained(t: &Test) {
    const SETTING: &str = "/proc/sys/kernel/kptr_restrict";
    let before = fs::read(SETTING).unwrap();
    fs::write(SETTING, "2").unwrap();
    let send = |values| t.attach(&format!("tcp_sendmsg {values}")).command(&format!("{SENDER} 5"));
    let output = send("size --stack").output();
    fs::write(SETTING, before).unwrap();
    assert_eq!(output.lines_with("size=5").len(), 1, "{output}");
    output.says(&["hides its addresses", "kptr_restrict=1"]);
}

case!(low_limits_are_lifted, KERNEL);
fn low_limits_are_lifted(t: &Test) {
    let run = t.attach("tcp_sendmsg size").under("prlimit --nofile=12 --memlock=0");
    let trace =
        run.command(&format!(r#"sh -c 'echo limit $(ulimit -n); "$0" 5' {SENDER}"#)).trace();
    assert_eq!(trace.column("size"), json!([5]));
    assert_eq!(trace.output.lines_with("limit"), ["limit 12"], "COMMAND keeps its limits");
    // A script asks for BPF before COMMAND is forked.
    let script = t.bprobe("run -e 'begin { print(1); }'").under("prlimit --memlock=0");
    let output = script.command("sh -c 'echo limit $(ulimit -l)'").output();
    assert_eq!(output.lines_with("limit"), ["limit 0"]);
    assert!(!output.stderr.contains("lockdown"), "{output}");
}

case!(limits_that_stay_are_named, ANYWHERE);
fn limits_that_stay_are_named(t: &Test) {
    let firm = |limit: &str| match rustix::process::geteuid().is_root() {
        true => format!("prlimit {limit} setpriv --bounding-set -sys_resource"),
        false => format!("prlimit {limit}"),
    };
    let explain = t.bprobe(&format!("explain -x {ORDERS} place_order"));
    explain.under(&firm("--nofile=12")).status(1).output().says(&["12 open files", "ulimit -n"]);

    let keys = r#"seq 9999999 | sed "s/.*/{\"type\":\"event\",\"probe\":\"f&\"}/" | "$@""#;
    let report = t.bprobe("report -").under(&firm("--data=100000000"));
    report
        .under(&format!("sh -c '{keys}' sh"))
        .status(1)
        .output()
        .says(&["out of memory", "ulimit"]);
}

case!(a_cache_that_cant_be_written_costs_only_time, ANYWHERE);
fn a_cache_that_cant_be_written_costs_only_time(t: &Test) {
    let explain = t.bprobe(&format!("explain -x {ORDERS} place_order quantity"));
    assert_eq!(
        explain.env("BPROBE_CACHE", "/proc/cache").records()[0]["values"][0]["status"],
        "ok"
    );
    let add = t.bprobe(&format!("cache add {ORDERS}")).env("BPROBE_CACHE", "/proc/cache");
    add.status(1).output().says(&["BPROBE_CACHE"]);
}

case!(root_shuns_another_users_cache, GUEST);
fn root_shuns_another_users_cache(t: &Test) {
    t.run("install -d -o 65534 home");
    let (home, explain) = (quoted(&t.file("home")), format!("explain -x {ORDERS} place_order"));
    let output = t.bprobe(&explain).env("BPROBE_CACHE", "home/cache").output();
    output.says(&["another user can change", "BPROBE_CACHE"]);
    t.bprobe(&explain).under(&format!("env -u BPROBE_CACHE HOME={home}")).output();
    assert_eq!(t.run("ls -A home"), "");
    assert!(t.run("find /var/cache/bprobe").contains(".index"));
}

case!(handlers_that_sleep_keep_their_values_and_all_find_room, USER);
fn handlers_that_sleep_keep_their_values_and_all_find_room(t: &Test) {
    // The string makes the record too large for BPF's stack, so it needs scratch memory.
    for values in ["ticket *late", "ticket *late '(char *)late' --max-string 1000"] {
        let trace = t.attach_to(&SLEEPER, "", &format!("serve {values}")).trace();
        assert_eq!(trace.events().len(), 1000, "{}", trace.output);
        assert_eq!(trace.column("ticket"), trace.field("tid"));
    }
}

case!(lockdown_leaves_only_programs, WITH_BPF.at(Stage::Last));
fn lockdown_leaves_only_programs(t: &Test) {
    t.run("mount -t securityfs none /sys/kernel/security");
    let lock_down = |mode| fs::write("/sys/kernel/security/lockdown", mode).unwrap();
    let send =
        |options| t.attach(&format!("tcp_sendmsg size {options}")).command(&format!("{SENDER} 5"));
    lock_down("integrity");
    assert_eq!(send("").trace().column("size"), json!([5]));

    lock_down("confidentiality");
    for options in ["", "sk->sk_state", "--backend tracefs"] {
        send(options).status(1).output().says(&["in lockdown", "lockdown=integrity"]);
    }
    let trace = t.attach_to(&ORDERS, "", "place_order order->item --max-string 1000").trace();
    assert_eq!(trace.column("item"), json!(["bolt", "nut", "washer"]));
}
