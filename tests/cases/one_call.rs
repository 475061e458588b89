//! One call in the source is one event with its own values, whatever compilers and linkers made of it.

use probe_tests::*;

fixture!(
    VARIANTS,
    "variants",
    r#"build() { name=$1; shift; "$@" -std=c++20 variants.cc -o "$OUT$name"; }
       build "" g++ -g -O0
       build -gcc g++ -g -O2
       build -small g++ -g -Os
       build -bare g++ -O2 -fno-devirtualize
       build -clang-debug clang++ -g -O0
       build -clang clang++ -g -O2"#
);

fn trace(t: &Test, program: &str, arguments: &str) -> Trace {
    t.attach(&format!("-x {program} {arguments}")).command(program).trace()
}

case!(variants_of_a_cpp_function_fire_once_a_call, USER);
fn variants_of_a_cpp_function_fire_once_a_call(t: &Test) {
    let counts = [
        ("Both::Both", 2),
        ("Both::~Both", 2),
        ("Both::scale", 2),
        ("Diamond::~Diamond", 2),
        ("Node::~Node", 3),
        ("Node::~Node%return", 3),
        ("ticker", 2),
    ];
    for build in ["", "-gcc", "-small", "-bare", "-clang-debug", "-clang"] {
        for (point, count) in counts {
            let trace = trace(t, &format!("{VARIANTS}{build}"), &format!("'{point}'"));
            assert_eq!(trace.events().len(), count, "{point} {build}\n{}", trace.output);
        }
    }
}

fixture!(
    FOLDED,
    "folded",
    r#"build() { name=$1; shift; "$@" -g -O2 -ffunction-sections -Wl,--icf=all folded.c -o "$OUT$name"; }
       build "" gcc -fno-ipa-icf -fuse-ld=lld
       build -dwarf4 gcc -gdwarf-4 -fno-ipa-icf -fuse-ld=lld
       build -clang clang -fuse-ld=lld"#
);

case!(folded_functions_are_told_apart_by_their_callers, USER);
fn folded_functions_are_told_apart_by_their_callers(t: &Test) {
    for build in ["", "-dwarf4", "-clang"] {
        let program = format!("{FOLDED}{build}");
        let column = |arguments, name| trace(t, &program, arguments).column(name);
        assert_eq!(column("box_height box->height", "height"), json!([5, 5]), "{build}");
        assert_eq!(column("trip_miles trip->miles", "miles"), json!([40, 40, 40]), "{build}");
        assert_eq!(column("trip_miles%return", "retval"), json!([41, 41, 41]), "{build}");
    }
}

case!(a_call_that_may_mean_either_folded_function_has_no_parameters, USER);
fn a_call_that_may_mean_either_folded_function_has_no_parameters(t: &Test) {
    let trace = trace(t, &format!("{FOLDED}"), "trip_stops");
    assert_eq!(trace.events().len(), 2, "{}", trace.output);
    trace.output.says(&["folded `trip_stops` with `box_width`"]);
    t.bprobe(&format!("explain -x {FOLDED} trip_stops trip")).refused(&["trip"]);
}

case!(a_line_in_folded_code_names_both_functions, USER);
fn a_line_in_folded_code_names_both_functions(t: &Test) {
    let trace = trace(t, &format!("{FOLDED}"), "box_height:0");
    assert_eq!(trace.events().len(), 5, "{}", trace.output);
    trace.output.says(&["`box_height`", "`trip_miles`", "has no variables"]);
}

fixture!(COPIED_STACK, "copied_stack", r#"gcc -g -O2 copied_stack.c -o "$OUT""#);

case!(calls_with_the_same_frame_keep_their_own_values, USER);
fn calls_with_the_same_frame_keep_their_own_values(t: &Test) {
    let fibers = trace(t, &format!("{COPIED_STACK}"), "take_turn%return");
    assert_eq!(fibers.column("retval"), json!([0, 20, 10, 10, 0]));
    assert_eq!(fibers.column("fiber"), json!([0, 2, 1, 1, 0]));
    assert_eq!(fibers.summary()["unfinished"], 3);

    let attempts = trace(t, &format!("{COPIED_STACK}"), "give_up%return");
    assert_eq!(attempts.column("attempt"), json!([3, 6]));
    assert_eq!(attempts.summary()["unfinished"], 4);
}

fixture!(
    SUCCESSOR,
    "successor",
    r#"gcc -g -no-pie successor.c -o "$OUT"; gcc -g -no-pie -DFIRST successor.c -o "$OUT-first""#
);

case!(a_stack_is_named_after_the_program_that_made_it, USER);
fn a_stack_is_named_after_the_program_that_made_it(t: &Test) {
    let command = format!("{SUCCESSOR}-first {SUCCESSOR}");
    for action in ["print(ustack)", "@[ustack] = count()"] {
        let script = format!("uprobe:{SUCCESSOR}:leaf {{ {action}; }}");
        let output = t.bprobe(&format!("run -e '{script}'")).command(&command).output();
        assert!(output.stdout.contains("branch"), "{output}");
    }
}
