//! Whose hits count: `-p`, `--uid`, `--comm`, or everyone's.

use probe_tests::*;

use crate::programs::{ORDERS, SENDER};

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
