//! User stacks, `$caller` and the timer.

use probe_tests::*;

use crate::aggregates::TALLY;
use crate::returns::BURROW;

fixture!(LADDER, "ladder", r#"gcc -O2 -g -fomit-frame-pointer -pthread ladder.c -o "$OUT""#);
fixture!(LADDER_FP, "ladder", r#"gcc -O2 -g -fno-omit-frame-pointer -pthread ladder.c -o "$OUT""#);
fixture!(
    EAST,
    "east.so",
    r#"gcc -O2 -g -fomit-frame-pointer -shared -fPIC -DPLUGIN=east ladder.c -o "$OUT""#
);
fixture!(WEST, "west.so", r#"gcc -O2 -g -shared -fPIC -DPLUGIN=west ladder.c -o "$OUT""#);

const NORTH: &str = "summit rung north main";
const SOUTH: &str = "summit south main";

/// The fixture's own frames: those of libc depend on its version and its debug file.
fn route(stack: &Value) -> String {
    let frames = stack.as_array().expect("a stack").iter();
    let own =
        frames.filter(|frame| frame["file"].as_str().is_some_and(|f| f.ends_with("ladder.c")));
    functions(&own.cloned().collect()).join(" ")
}

fn routes(trace: &Trace) -> Vec<String> {
    trace.events().iter().map(|event| route(&event["ustack"])).collect()
}

fn line_of(text: &str) -> usize {
    let mut lines = include_str!("../fixtures/ladder.c").lines();
    1 + lines.position(|line| line.contains(text)).expect("a marked line")
}

case!(frames_have_the_lines_of_their_calls, USER_AND_GUEST.only(Backend::Bpf).on_arm64(&[LADDER]));
fn frames_have_the_lines_of_their_calls(t: &Test) {
    let trace = t.attach_to(&LADDER, "faces", "summit --stack").trace();
    assert_eq!(routes(&trace), [NORTH, SOUTH, NORTH]);
    let event = trace.events()[0];
    let place =
        |depth: usize| json!([event["ustack"][depth]["line"], event["ustack"][depth]["inlined"]]);
    assert_eq!(place(1), json!([line_of("rung calls"), true]));
    assert_eq!(place(2), json!([line_of("north calls"), false]));
    assert_eq!(functions(&event["ustack"]).last(), Some(&"_start"));
    assert!(event["status"]["ustack"].is_null(), "{event}");
}

case!(through_libc_a_signal_a_thread_and_a_fork, USER);
fn through_libc_a_signal_a_thread_and_a_fork(t: &Test) {
    let check = |mode, expected: &[&str]| {
        assert_eq!(routes(&t.attach_to(&LADDER, mode, "summit --stack").trace()), expected);
    };
    check("sort", &["summit compare main"]);
    check("signal", &["summit on_signal interrupted main"]);
    check("thread", &["summit rung north climber"]);
    check("fork", &[SOUTH, SOUTH]);
}

case!(a_table_keeps_the_names_of_a_process_that_ended_long_ago, USER);
fn a_table_keeps_the_names_of_a_process_that_ended_long_ago(t: &Test) {
    // These are enough for three sweeps of the table of processes.
    let trace = t.attach_to(&LADDER_FP, "crowd 7000", "summit --stack --unwind fp --count").trace();
    let mut routes = Vec::from_iter(trace.rows("count").iter().map(|row| route(&row["ustack"])));
    routes.sort();
    assert_eq!(routes, [NORTH, SOUTH]);
}

case!(libraries_that_took_turns_at_one_address, USER);
fn libraries_that_took_turns_at_one_address(t: &Test) {
    let plugins = format!("plugins {EAST} {WEST}");
    let trace = t.attach_to(&LADDER, &plugins, "summit --stack").trace();
    assert_eq!(routes(&trace), ["summit east enter visit main", "summit west enter visit main"]);
    // A key has no time to tell them apart by. It may lack a name, but not have the other's.
    let trace = t.attach_to(&LADDER, &plugins, "summit --by caller").trace();
    for row in trace.rows("count") {
        assert!(
            row["count"] == 1 || !["east", "west"].map(Value::from).contains(&row["key"][0]),
            "{row}"
        );
    }
}

case!(at_a_return_and_by_frame_pointers, USER);
fn at_a_return_and_by_frame_pointers(t: &Test) {
    for (build, probe) in [
        (&LADDER, "summit%return --stack"),
        (&LADDER_FP, "summit --stack --unwind fp"),
        (&LADDER_FP, "summit%return --stack --unwind fp"),
    ] {
        let trace = t.attach_to(build, "faces", probe).trace();
        assert_eq!(routes(&trace), [NORTH, SOUTH, NORTH], "{probe}");
    }
}

case!(a_function_without_a_frame_pointer_leaves_a_marked_gap, USER);
fn a_function_without_a_frame_pointer_leaves_a_marked_gap(t: &Test) {
    let trace = |mode: &str| t.attach_to(&LADDER_FP, mode, "summit --stack --unwind fp").trace();
    assert_eq!(trace("faces").statuses("ustack"), json!([null, null, null]));
    // The plugin's two functions have none, so `enter` and `visit` can't be found.
    let trace = trace(&format!("plugins {EAST}"));
    assert_eq!(functions(&trace.events()[0]["ustack"])[..4], ["summit", "east", "", "main"]);
    assert_eq!(trace.statuses("ustack"), json!(["truncated"]));
}

case!(a_stack_that_is_too_deep_says_so, USER);
fn a_stack_that_is_too_deep_says_so(t: &Test) {
    for unwind in ["dwarf", "fp"] {
        let probe = format!("summit --stack --unwind {unwind}");
        let trace = t.attach_to(&LADDER_FP, "spiral 500", &probe).trace();
        assert_eq!(trace.statuses("ustack"), json!(["truncated"]), "{unwind}");
        assert!(routes(&trace)[0].matches("spiral").count() > 100, "{unwind}");
    }
}

case!(as_a_key_it_joins_the_same_route_in_two_processes, USER);
fn as_a_key_it_joins_the_same_route_in_two_processes(t: &Test) {
    for unwind in ["dwarf", "fp"] {
        let probe = format!("summit --stack --sum route --unwind {unwind}");
        let trace = t.attach_to(&LADDER_FP, "fork", &probe).trace();
        let rows =
            trace.rows("sum").into_iter().map(|row| json!([route(&row["ustack"]), row["sum"]]));
        assert_eq!(rows.collect::<Value>(), json!([[SOUTH, 4]]), "{unwind}");
    }
}

case!(a_stub_is_named_after_its_function, USER);
fn a_stub_is_named_after_its_function(t: &Test) {
    let listing = t.run(&format!("objdump -d {LADDER}"));
    let stub = listing.lines().find_map(|line| line.strip_suffix(" <qsort@plt>:")).expect("a stub");
    let probe = format!("0x{stub} {} --stack", ARGUMENT_REGISTERS[0]);
    let trace = t.attach_to(&LADDER, "sort", &probe).trace();
    assert_eq!(functions(&trace.events()[0]["ustack"])[..2], ["qsort@plt", "main"]);
}

case!(a_goroutine, USER);
fn a_goroutine(t: &Test) {
    for unwind in ["dwarf", "fp"] {
        let probe = format!("main.bottom --stack --unwind {unwind}");
        let trace = t.attach_to(&BURROW, "", &probe).trace();
        let expected = [&["main.bottom"][..], &["main.dig"; 41], &["main.main.func1"]].concat();
        assert_eq!(trace.events().len(), 3);
        for (at, event) in trace.events().into_iter().enumerate() {
            let found = functions(&event["ustack"]);
            // An older Go leaves its frame pointers behind when it moves a stack on arm64.
            let may_be_cut = cfg!(target_arch = "aarch64") && unwind == "fp";
            let is_cut = may_be_cut && trace.statuses("ustack")[at] == "truncated";
            let length = if is_cut { found.len().clamp(2, 43) } else { 43 };
            assert_eq!(found[..length], expected[..length], "{unwind}");
        }
    }
}

case!(the_caller_as_a_value_a_key_and_a_filter, USER);
fn the_caller_as_a_value_a_key_and_a_filter(t: &Test) {
    let trace = |probe| t.attach_to(&LADDER, "faces", probe).trace();
    assert_eq!(trace("summit $caller").column("caller"), json!(["rung", "south", "rung"]));
    assert_eq!(trace("summit%return --by caller").counts(), json!([[["rung"], 2], [["south"], 1]]));
    assert_eq!(trace(r#"summit --if 'caller == "rung"'"#).column("route"), json!([1, 1]));
    assert_eq!(trace(r#"summit --if 'caller != "rung"'"#).column("route"), json!([2]));
    let elsewhere = t.attach_to(&LADDER, "faces", r#"summit --if 'caller == "qsort_r"'"#);
    elsewhere.refused(&["qsort_r", "--by"]);
}

case!(a_timer_finds_the_busy_function, KERNEL.only(Backend::Bpf));
fn a_timer_finds_the_busy_function(t: &Test) {
    let run = t.attach("profile:99 --stack=user --count");
    let trace = run.command(&format!("{TALLY} 10000000")).trace();
    let is_busy = |row: &&Value| functions(&row["ustack"]).contains(&"weigh_all");
    assert!(trace.rows("count").first().is_some_and(is_busy), "{:?}", trace.rows("count"));
}

fixture!(VDSO_FAULT, "vdso_fault", r#"gcc -O2 -g vdso_fault.c -o "$OUT""#);

case!(frames_in_the_vdso_have_names, USER_AND_GUEST.only(Backend::Bpf));
fn frames_in_the_vdso_have_names(t: &Test) {
    let trace = t.attach_to(&VDSO_FAULT, "", "on_fault --stack").trace();
    let stack = &trace.events()[0]["ustack"];
    let frames = stack.as_array().expect("a stack");
    let entered = frames.iter().rfind(|frame| frame["module"] == "[vdso]");
    let name = entered.and_then(|frame| frame["function"].as_str());
    assert!(name.is_some_and(|name| name.ends_with("clock_gettime")), "{stack}");
    assert!(frames.iter().any(|frame| frame["function"] == "main"), "{stack}");
}
