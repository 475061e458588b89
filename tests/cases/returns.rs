//! `%return`: results, entry values and latency, however a function is left.

mod results;

use probe_tests::*;

use crate::programs::SENDER;

fixture!(RESULTS, "results", r#"gcc -O2 -g -pthread results.c -o "$OUT""#);
fixture!(RESULTS_O0, "results", r#"clang -O0 -g -pthread results.c -o "$OUT""#);
fixture!(FIBERS, "fibers", r#"gcc -O2 -g -pthread -DFIBERS results.c -o "$OUT""#);
fixture!(LOOKUP, "lookup", r#"gcc -O2 -g -pthread -DLOOKUP results.c -o "$OUT""#);
fixture!(THROWER, "thrower", r#"g++ -O2 -g thrower.cpp -o "$OUT""#);
fixture!(PANICKER, "panicker", r#"rustc -O -g panicker.rs -o "$OUT""#);
fixture!(BURROW, "burrow", r#"go build -o "$OUT" burrow.go"#);

/// True only where a return is paired with its own call's entry.
const OWN_SUM: &str = "--if 'retval == depth * (depth + 1) / 2'";

#[track_caller]
fn assert_printed(trace: &Trace, line: &str) {
    assert!(trace.output.stdout.lines().any(|own| own == line), "{}", trace.output);
}

case!(results_of_every_type, USER.only(Backend::Bpf).on_arm64(&[RESULTS, RESULTS_O0]));
fn results_of_every_type(t: &Test) {
    // Of a struct with a double and an integer, arm64 returns both in general registers.
    let (ratio, status) = x86_or_arm64((None, Some("unsupported")), (Some(0.5), None));
    for build in [&RESULTS, &RESULTS_O0] {
        let trace = t.attach_to(build, "types", "give_*%return").trace();
        let expected = json!([
            -2, 65535, -22, u64::MAX, true, "GREEN", "plum",
            {"low": 7, "high": -7},
            {"first": 8, "second": -8},
            {"ratio": ratio, "count": 9},
            {"cells": [4, 5, 6], "tag": "big"},
            null, null,
        ]);
        assert_eq!(trace.column("retval"), expected, "{build}");
        let [.., mixed, large, double, nothing] = trace.events()[..] else { panic!("too few") };
        assert_eq!(mixed["status"], json!(status.map(|it| json!({"retval.ratio": it}))));
        assert_eq!(large["values"]["n"], 4);
        assert_eq!(double["status"], json!({"retval": "unsupported"}));
        assert!(nothing["values"].get("retval").is_none(), "{nothing}");
    }
}

case!(only_a_wide_result_is_named_as_an_error, USER);
fn only_a_wide_result_is_named_as_an_error(t: &Test) {
    let output = t.attach_to(&RESULTS, "types", "give_[ce]*%return retval").output();
    assert_eq!(output.lines_with("retval=-22 (EINVAL)").len(), 1, "{output}");
    assert!(output.lines_with("give_char")[0].ends_with("retval=-2"), "{output}");
}

case!(what_is_not_there_is_refused, ANYWHERE);
fn what_is_not_there_is_refused(t: &Test) {
    let explain = |probe| t.bprobe(&format!("explain -x {RESULTS} {probe}"));
    explain("give_nothing%return $retval").refused(&["returns nothing"]);
    explain("give_char $latency").refused(&["%return"]);
}

case!(memory_is_read_now_unless_asked_at_entry, USER_AND_GUEST.only(Backend::Bpf));
fn memory_is_read_now_unless_asked_at_entry(t: &Test) {
    let probe = "withdraw%return amount now=*balance before=@entry(*balance) retval";
    let expected = json!([
        {"amount": 20, "now": 30, "before": 50, "retval": 0},
        {"amount": 40, "now": -10, "before": 30, "retval": 1},
    ]);
    assert_eq!(t.attach_to(&RESULTS, "types", probe).trace().field("values"), expected);
}

case!(latency_of_a_glob_is_kept_by_function, USER);
fn latency_of_a_glob_is_kept_by_function(t: &Test) {
    let trace = t.attach_to(&RESULTS, "types", "give_u* --latency").trace();
    let mut rows: Vec<_> =
        trace.rows("hist").iter().map(|row| format!("{} {}", row["key"], row["count"])).collect();
    rows.sort();
    assert_eq!(rows, [r#"["give_ulong"] 1"#, r#"["give_ushort"] 1"#]);
    assert_eq!(trace.of_type("aggregate")[0]["unit"], "ns");

    let named = t.attach_to(&RESULTS, "types", "give_u* --latency --by 'p=$probe'");
    assert_eq!(named.trace().of_type("aggregate")[0]["by"], json!(["p"]));
}

case!(deep_recursion_keeps_each_call_apart, USER);
fn deep_recursion_keeps_each_call_apart(t: &Test) {
    let trace = t.attach_to(&RESULTS, "deep 300", "descend%return").trace();
    assert_eq!(trace.column("depth"), (0..=300).collect::<Value>());
    assert_eq!(trace.column("retval"), (0..=300).map(|n| n * (n + 1) / 2).collect::<Value>());
    // Each call lasts longer than the one inside it.
    let latencies = trace.events().into_iter().map(|event| event["values"]["latency"].as_u64());
    assert!(latencies.is_sorted_by(|inner, outer| inner < outer));
}

case!(threads_keep_their_calls_apart, USER);
fn threads_keep_their_calls_apart(t: &Test) {
    let probe = format!("descend%return --count {OWN_SUM}");
    let trace = t.attach_to(&RESULTS, "threads 99", &probe).trace();
    assert_eq!(trace.counts(), json!([[[], 4 * 25 * 100]]));
}

case!(tail_calls_return_to_our_caller, USER);
fn tail_calls_return_to_our_caller(t: &Test) {
    for (function, results) in [
        ("tail_direct", json!([6])),
        ("tail_library", json!([42])),
        ("tail_pointer", json!([15, -1])),
    ] {
        let trace = t.attach_to(&RESULTS, "tails", &format!("{function}%return retval")).trace();
        assert_eq!(trace.column("retval"), results, "{function}");
        assert_eq!(trace.summary()["missed"], 0, "{function}");
    }
}

case!(calls_that_share_a_return_each_have_it, USER);
fn calls_that_share_a_return_each_have_it(t: &Test) {
    let trace = t.attach_to(&RESULTS, "tails", "is_even%return n retval").trace();
    assert_eq!(trace.column("n"), json!([0, 2, 4]));
    assert_eq!(trace.column("retval"), json!([1, 1, 1]));
    let trace = t.attach_to(&RESULTS, "parity 21", "is_even%return n").trace();
    assert_eq!(trace.column("n"), json!([15, 17, 19, 21]));
    assert_eq!(json!([trace.summary()["missed"], trace.summary()["unfinished"]]), json!([7, 0]));
}

case!(a_longjmp_leaves_no_stale_entry, USER);
fn a_longjmp_leaves_no_stale_entry(t: &Test) {
    let trace = t.attach_to(&RESULTS, "leaps", "leap%return n retval").trace();
    assert_eq!(trace.field("values"), json!([{"n": 2, "retval": 20}, {"n": 4, "retval": 40}]));
    assert_eq!(trace.summary()["unfinished"], 2);
}

case!(fibers_are_unharmed, USER);
fn fibers_are_unharmed(t: &Test) {
    let trace = t.attach_to(&FIBERS, "", "pause_fiber%return id retval").trace();
    assert_eq!(trace.field("values"), json!([{"id": 0, "retval": 100}, {"id": 1, "retval": 101}]));
    let trace = t.attach_to(&FIBERS, "", "tail_fiber%return").trace();
    assert_printed(&trace, "fiber 101");
    assert_eq!(trace.column("retval"), json!([100, 101]));
}

case!(a_tail_call_of_dlsym_still_knows_its_caller, USER);
fn a_tail_call_of_dlsym_still_knows_its_caller(t: &Test) {
    let trace = t.attach_to(&LOOKUP, "", "find_next%return").trace();
    assert_printed(&trace, "found");
    assert_eq!(trace.events().len(), 1);
}

case!(cpp_exceptions_pass_through, USER.on_arm64(&[THROWER]));
fn cpp_exceptions_pass_through(t: &Test) {
    let trace = t.attach_to(&THROWER, "", "inspect%return ticket retval").trace();
    assert_printed(&trace, "caught 2, stamped xxx");
    let expected = json!([{"ticket": 2, "retval": 20}, {"ticket": 4, "retval": 40}]);
    assert_eq!(trace.field("values"), expected);

    let trace = t.attach_to(&THROWER, "", "admit%return retval").trace();
    assert_printed(&trace, "caught 2, stamped xxx");
    assert_eq!(trace.column("retval"), json!([-1, 20, 40]));
    assert_eq!(json!([trace.summary()["missed"], trace.summary()["unfinished"]]), json!([0, 2]));
    trace.output.says(&["2 calls began and did not end"]);
}

case!(a_cpp_object_comes_back_in_memory, USER.on_arm64(&[THROWER]));
fn a_cpp_object_comes_back_in_memory(t: &Test) {
    let probe = "stamp%return ticket text=$retval._M_dataplus._M_p";
    let trace = t.attach_to(&THROWER, "", probe).trace();
    assert_eq!(trace.field("values"), json!([{"ticket": 3, "text": "xxx"}]));
}

case!(rust_panics_pass_through, USER.on_arm64(&[PANICKER]));
fn rust_panics_pass_through(t: &Test) {
    let trace = t.attach_to(&PANICKER, "", "panicker::inspect%return retval").trace();
    assert_printed(&trace, "caught 2");
    assert_eq!(trace.column("retval"), json!([20, 40]));
    assert_eq!(trace.summary()["unfinished"], 2);
}

case!(go_has_several_results, USER.on_arm64(&[BURROW]));
fn go_has_several_results(t: &Test) {
    let trace = t.attach_to(&BURROW, "", "main.divide%return a retval").trace();
    let expected = json!([{"a": -17, "retval": {"quotient": -3, "rest": -2, "exact": false}}]);
    assert_eq!(trace.field("values"), expected);
}

case!(go_stacks_may_move_under_a_call, USER.on_arm64(&[BURROW]));
fn go_stacks_may_move_under_a_call(t: &Test) {
    let trace = t.attach_to(&BURROW, "", &format!("main.dig%return --count {OWN_SUM}")).trace();
    assert_printed(&trace, "dug 2460");
    assert_eq!(trace.counts(), json!([[[], 3 * 41]]));
}

/// Who `tcp_sendmsg` returns to. For x86-64, `inet_sendmsg` ends in a tail call.
const SENDS_CALLER: &str = x86_or_arm64("sock_sendmsg_nosec", "inet_sendmsg");

case!(a_kernel_entry_sees_its_caller_beside_a_return_probe, KERNEL.alone().on_arm64(&[SENDER]));
fn a_kernel_entry_sees_its_caller_beside_a_return_probe(t: &Test) {
    let run = t.attach("-e 'tcp_sendmsg $caller' -e 'tcp_sendmsg%return $caller'");
    let trace = run.command(&format!("{SENDER} 5")).trace();
    assert_eq!(trace.column("caller"), json!([SENDS_CALLER, SENDS_CALLER]));
}

case!(a_kernel_return_with_its_stack, KERNEL.only(Backend::Bpf).on_arm64(&[SENDER]));
fn a_kernel_return_with_its_stack(t: &Test) {
    let run = t.attach("tcp_sendmsg%return size retval latency --stack");
    let trace = run.command(&format!("{SENDER} 5 700")).trace();
    assert_eq!(trace.column("size"), json!([5, 700]));
    assert_eq!(trace.column("retval"), json!([5, 700]));
    for event in trace.events() {
        let names = functions(&event["kstack"]);
        assert_eq!(names[0], "tcp_sendmsg", "{names:?}");
        if names.len() == 1 {
            assert_eq!(event["status"]["kstack"], "truncated", "{event}");
            assert!(trace.start()["kernel"].as_str().is_some_and(|own| own.starts_with("5.")));
        } else {
            assert!(names[1] == SENDS_CALLER && names.contains(&SYSCALL_ENTRY), "{names:?}");
        }
        assert!(!names.iter().any(|name| name.contains("trampoline")), "{names:?}");
        assert!(event["values"]["latency"].as_u64() > Some(0), "{event}");
    }
}
