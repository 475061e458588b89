//! Whose hits count: `-p`, `--uid`, `--comm`, or everyone's.

use std::fs;

use probe_tests::*;

use crate::programs::{ORDERS, SENDER};

fixture!(LINEAGE, "lineage", r#"gcc -O2 -g -pthread lineage.c -o "$OUT""#);
fixture!(THREAD_CHAIN, "thread_chain", r#"gcc -O2 -g -pthread thread_chain.c -o "$OUT""#);
// Every fourth function starts a page, so the offsets in a page repeat.
fixture!(
    ALIGNED,
    "aligned",
    r#"{ for n in $(seq 40); do
           echo "__attribute__((noipa, aligned($((n % 4 ? 16 : 4096))))) int f$n(int a) { return a + 1; }"
         done
         echo "int main(void) { $(for n in $(seq 40); do echo "f$n($n);"; done) }"
       } | gcc -O2 -g -xc - -o "$OUT""#
);

case!(a_bystander_gets_no_breakpoint, USER_AND_GUEST);
fn a_bystander_gets_no_breakpoint(t: &Test) {
    let lineage = t.copy(&LINEAGE, "lineage");
    let watch = format!("{lineage} watch");
    let [mut target, mut earlier] = [(); 2].map(|()| t.spawn(&watch));
    target.wait_for("ready");
    earlier.wait_for("ready");
    let look = || assert_eq!(t.run(&format!("{lineage} look")), "untouched\n");

    t.attach(&format!("-x {lineage} tick")).command(&watch).trace_during(look);
    let script = format!("run -e 'uprobe:{lineage}:tick {{ @ = count(); }}'");
    t.bprobe(&script).on_test_backend().command(&watch).trace_during(look);
    t.attach(&format!("-x {lineage} tick -p {}", target.pid())).trace_attached(|_| {
        look();
        for (mut process, state) in [(earlier, "untouched"), (target, "probed")] {
            process.signal(Signal::USR1);
            process.wait_for(state);
        }
    });
}

case!(a_bystander_wakes_no_watcher, USER);
fn a_bystander_wakes_no_watcher(t: &Test) {
    let lineage = t.copy(&LINEAGE, "lineage");
    let watch = format!("{lineage} watch");
    let mut target = t.spawn(&watch);
    target.wait_for("ready");
    let by_pid = t.attach(&format!("-x {lineage} tick -p {}", target.pid()));
    for run in [by_pid, t.attach(&format!("-x {lineage} tick")).command(&watch)] {
        run.trace_attached(|bprobe| {
            let before = watcher_wakeups(bprobe.pid());
            t.run("sh -c 'for n in $(seq 100); do /bin/true; done'");
            // COMMAND's own exec may fall in this time.
            assert!(watcher_wakeups(bprobe.pid()) - before < 20);
            bprobe.signal(Signal::INT);
        });
    }
}

fn watcher_wakeups(pid: impl std::fmt::Display) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("bprobe's threads").flatten();
    let states = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
    let watchers: Vec<String> = states.filter(|it| it.starts_with("Name:\twatcher")).collect();
    assert!(!watchers.is_empty());
    let lines = watchers.iter().flat_map(|state| state.lines());
    lines.filter_map(|it| it.strip_prefix("voluntary_ctxt_switches:\t")?.parse::<u64>().ok()).sum()
}

case!(a_chain_of_threads_is_caught_or_told, USER_AND_GUEST);
fn a_chain_of_threads_is_caught_or_told(t: &Test) {
    let thread_chain = t.copy(&THREAD_CHAIN, "thread_chain");
    let mut target = t.spawn(&thread_chain.to_string());
    target.wait_for("ready");
    let run = t.attach(&format!("-x {thread_chain} tick --count -p {}", target.pid()));
    let trace = run.trace_attached(|_| target.signal(Signal::USR1));
    let summary = trace.summary();
    assert!(summary["hits"] == 200 || summary["missed"].is_null(), "{}", trace.output);
}

case!(tasks_that_end_take_no_probe_along, USER_AND_GUEST);
fn tasks_that_end_take_no_probe_along(t: &Test) {
    let lineage = t.copy(&LINEAGE, "lineage");
    // On one CPU, the kernel switches straight from a parent to its child.
    let command = format!("taskset -c 0 {lineage} grandchildren");
    for without in ["", "inherit_read"] {
        let run = t.attach(&format!("-x {lineage} tick --by n")).env("BPROBE_WITHOUT", without);
        assert_eq!(run.command(&command).trace().counts(), json!([[[1], 40], [[2], 40]]));
    }
}

case!(a_process_outlives_its_main_thread, USER_AND_GUEST);
fn a_process_outlives_its_main_thread(t: &Test) {
    let lineage = t.copy(&LINEAGE, "lineage");
    for leaves_first in [true, false] {
        let mut target = t.spawn(&format!("{lineage} leave"));
        target.wait_for("ready");
        let run = t.attach(&format!("-x {lineage} tick n -p {}", target.pid()));
        let leave = |target: &mut Process| {
            target.signal(Signal::USR1);
            target.wait_for("alone");
        };
        if leaves_first {
            leave(&mut target);
        }
        let trace = run.trace_attached(|_| {
            if !leaves_first {
                leave(&mut target);
            }
            target.signal(Signal::USR1);
        });
        // From the thread that is left, from a new one, and after an exec by a third.
        assert_eq!(trace.column("n"), json!([2, 1, 3]));
    }
}

case!(probes_that_share_an_event_are_told_apart, USER);
fn probes_that_share_an_event_are_told_apart(t: &Test) {
    let probe = |n: usize| format!("-e 'f{n} v=a{}'", "+a".repeat(n % 5));
    let probes: Vec<String> = (1..=40).map(probe).collect();
    for without in ["", "cookies"] {
        let run = t.attach_to(&ALIGNED, "", &probes.join(" ")).env("BPROBE_WITHOUT", without);
        let trace = run.trace();
        assert_eq!(trace.field("probe"), (1..=40).map(|n| format!("f{n}")).collect::<Value>());
        assert_eq!(trace.column("v"), (1..=40).map(|n| n * (1 + n % 5)).collect::<Value>());
    }
}

case!(a_set_id_program_is_a_gap_that_is_told, USER);
fn a_set_id_program_is_a_gap_that_is_told(t: &Test) {
    let lineage = t.copy(&LINEAGE, "lineage");
    t.run(&format!("chgrp 4321 {lineage}"));
    t.run(&format!("chmod g+s {lineage}"));
    let run = t.attach(&format!("-x {lineage} tick")).command(&format!("{lineage} watch"));
    let trace = run.trace_attached(|bprobe| {
        bprobe.wait_for("set-id");
        bprobe.signal(Signal::INT);
    });
    assert_eq!(trace.summary()["missed"], Value::Null);
}

case!(without_tracefs_bystanders_are_warned_of, USER.only(Backend::Bpf));
fn without_tracefs_bystanders_are_warned_of(t: &Test) {
    let run = t.attach_to(&LINEAGE, "once", "tick n").env("BPROBE_WITHOUT", "uprobe_events");
    let trace = run.trace();
    trace.output.says(&["every process that maps"]);
    assert_eq!(trace.column("n"), json!([3]));
}

case!(one_process_with_all_its_threads, USER_AND_GUEST);
fn one_process_with_all_its_threads(t: &Test) {
    let mut target = t.spawn(&format!("{ORDERS} -w -t 2 -n 4"));
    target.wait_for("ready");
    let pid = target.pid();
    let trace =
        t.attach(&format!("-x {ORDERS} place_order quantity -p {pid}")).trace_attached(|_| {
            t.run(&format!("{ORDERS} -n 5"));
            target.finish().expect_status(0);
        });
    assert_eq!(trace.field("pid"), json!(vec![pid; 8]));
    let mut threads: Vec<_> = trace.events().iter().map(|event| event["tid"].as_u64()).collect();
    threads.sort();
    threads.dedup();
    assert_eq!(threads.len(), 2);
}

case!(one_user, USER_AND_GUEST);
fn one_user(t: &Test) {
    let orders = t.copy(&ORDERS, "orders");
    let trace =
        t.attach(&format!("-x {orders} place_order quantity --uid 4321")).trace_during(|| {
            for options in ["-n 5", "-n 2 -u 4321", "-n 5 -u 4322"] {
                t.run(&format!("{orders} {options}"));
            }
        });
    assert_eq!(trace.field("uid"), json!([4321, 4321]));
}

case!(one_process_name, USER_AND_GUEST);
fn one_process_name(t: &Test) {
    let orders = t.copy(&ORDERS, "orders");
    // A process takes its name from the link that it was started by.
    t.run("ln -s orders shop");
    t.run("ln -s orders shopping");
    let trace =
        t.attach(&format!("-x {orders} place_order quantity --comm shop")).trace_during(|| {
            for command in ["env ./orders", "env ./shop -n 2", "env ./shopping"] {
                t.run(command);
            }
        });
    assert_eq!(trace.field("comm"), json!(["shop", "shop"]));
}

case!(the_whole_system, KERNEL.alone());
fn the_whole_system(t: &Test) {
    let trace = t.attach("tcp_sendmsg size").trace_during(|| {
        t.run(&format!("{SENDER} 5"));
        t.run(&format!("{SENDER} 700"));
    });
    assert_eq!(trace.column("size"), json!([5, 700]));
}

case!(an_interrupt_that_finds_bprobe_counts, KERNEL.with(&[Feature::PreemptCount]).alone());
fn an_interrupt_that_finds_bprobe_counts(t: &Test) {
    let mut own = 0;
    let run = t.attach(r#"timer:hrtimer_expire_entry --if '$comm == "bprobe"' -n 1"#);
    let trace = run.trace_attached(|bprobe| own = bprobe.pid());
    assert_eq!(trace.field("pid"), json!([own]));
}

case!(its_own_writes_never_count, KERNEL.alone());
fn its_own_writes_never_count(t: &Test) {
    let run = t.attach(r#"-e ksys_write -e ksys_write%return --if '$comm == "output"'"#);
    let trace = run.trace_during(|| _ = t.run(&format!("{SENDER} 5")));
    assert!(trace.events().is_empty(), "{:?}", trace.events());
}
