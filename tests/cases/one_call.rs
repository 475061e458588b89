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

/// The number of the first line of a fixture's source that has this text.
fn line_with(source: &str, text: &str) -> usize {
    source.lines().position(|line| line.contains(text)).expect(text) + 1
}

case!(a_line_fires_once_in_the_variants_of_its_function, USER);
fn a_line_fires_once_in_the_variants_of_its_function(t: &Test) {
    let counts = [("~Diamond()", 2), ("~Node()", 3), ("Task ticker(", 2), ("sink = tick;", 7)];
    for build in ["", "-gcc", "-small", "-clang-debug", "-clang"] {
        for (text, count) in counts {
            let line = line_with(include_str!("../fixtures/variants.cc"), text);
            let trace = trace(t, &format!("{VARIANTS}{build}"), &format!("variants.cc:{line}"));
            assert_eq!(trace.events().len(), count, "{text} {build}\n{}", trace.output);
        }
    }
}

fixture!(RESUMED, "resumed", r#"clang++ -std=c++20 -g -O2 resumed.cc -o "$OUT""#);

case!(an_inlined_resumption_is_no_call, USER);
fn an_inlined_resumption_is_no_call(t: &Test) {
    let trace = trace(t, &format!("{RESUMED}"), "ticker");
    assert_eq!(trace.events().len(), 1, "{}", trace.output);
}

fixture!(
    MERGED_LINES,
    "merged_lines",
    r#"gcc -g -O2 merged_lines.c -o "$OUT"
       gcc -g -Os merged_lines.c -o "$OUT-small"
       clang -g -O2 merged_lines.c -o "$OUT-clang""#
);
const MERGED_SOURCE: &str = include_str!("../fixtures/merged_lines.c");

/// The lines that can be probed, with their texts.
fn probeable_lines(t: &Test, program: &str) -> Vec<(usize, &'static str)> {
    let sites = t.bprobe(&format!("explain -x {program} 'merged_lines.c;*'")).output();
    let has_site = |line: &usize| sites.stdout.contains(&format!("merged_lines.c:{line}\n"));
    (1..).zip(MERGED_SOURCE.lines()).filter(|(line, _)| has_site(line)).collect()
}

case!(a_merged_line_fires_only_for_itself, USER);
fn a_merged_line_fires_only_for_itself(t: &Test) {
    for build in ["", "-small", "-clang"] {
        let program = format!("{MERGED_LINES}{build}");
        // A line's comment ends with how often it runs.
        let counted = probeable_lines(t, &program).into_iter().filter_map(|(line, text)| {
            Some((line, text.split_once("; ")?.1.rsplit(' ').next()?.parse::<usize>().ok()?))
        });
        let counted = Vec::from_iter(counted);
        assert!(counted.len() >= 3, "{build}");
        for (line, count) in counted {
            let trace = trace(t, &program, &format!("merged_lines.c:{line}"));
            assert_eq!(trace.events().len(), count, "{line} {build}\n{}", trace.output);
            assert!(trace.output.lines_with("share").is_empty(), "{}", trace.output);
        }
    }
}

case!(a_line_that_cannot_be_told_from_its_twin_says_so, USER);
fn a_line_that_cannot_be_told_from_its_twin_says_so(t: &Test) {
    let program = format!("{MERGED_LINES}-small");
    let line = line_with(MERGED_SOURCE, "// second case");
    let trace = trace(t, &program, &format!("merged_lines.c:{line}"));
    trace.output.says(&[&format!(
        "share its code with line {}",
        line_with(MERGED_SOURCE, "// first case")
    )]);
    assert_eq!(trace.events().len(), 2, "{}", trace.output);
    t.bprobe(&format!("explain -x {program} merged_lines.c:{line} code"))
        .refused(&["optimized out"]);
}

case!(equal_arms_whose_branch_is_gone_say_so, USER);
fn equal_arms_whose_branch_is_gone_say_so(t: &Test) {
    let [first, second] = ["// first arm", "// second arm"].map(|it| line_with(MERGED_SOURCE, it));
    let trace = trace(t, &format!("{MERGED_LINES}"), &format!("merged_lines.c:{first}"));
    trace.output.says(&[&format!("share its code with line {second}")]);
    assert_eq!(trace.events().len(), 10, "{}", trace.output);
}

// Its debug info names a source file that doesn't exist.
fixture!(
    NO_SOURCE,
    "merged_exits",
    r#"{ echo '#line 1 "lost.c"'; cat merged_exits.c; } | gcc -g -O2 -x c - -o "$OUT""#
);

case!(a_jump_back_shows_a_merged_line_without_the_source, USER);
fn a_jump_back_shows_a_merged_line_without_the_source(t: &Test) {
    let output = |text| {
        let line = line_with(include_str!("../fixtures/merged_exits.c"), text);
        trace(t, &format!("{NO_SOURCE}"), &format!("lost.c:{line}")).output
    };
    output("// first arm").says(&["share its code with a line after"]);
    let looped = output("// in a loop");
    assert!(looped.lines_with("share").is_empty(), "{looped}");
}

fixture!(
    NAMESAKES,
    "namesakes",
    r#"build() {
           name=$1; shift
           "$@" -g -O2 -c -DOTHER namesakes.c -o "$OUT.o"
           "$@" -g -O2 namesakes.c "$OUT.o" -o "$OUT$name"
       }
       build "" gcc -flto
       build -clang clang -flto -fuse-ld=lld
       build -thin clang -flto=thin -fuse-ld=lld"#
);

case!(a_static_is_that_of_the_sites_own_file_under_lto, USER);
fn a_static_is_that_of_the_sites_own_file_under_lto(t: &Test) {
    for build in ["", "-clang", "-thin"] {
        let column = |point| trace(t, &format!("{NAMESAKES}{build}"), point).column("count");
        assert_eq!(column("in_main count"), json!([100]), "{build}");
        // ThinLTO describes an imported function in a unit of its own, which has no variables.
        let other = if build == "-thin" { json!([null]) } else { json!([200]) };
        assert_eq!(column("in_other count"), other, "{build}");
    }
}

fixture!(
    FOLDED,
    "folded",
    r#"build() { name=$1; shift; "$@" -g -O2 -ffunction-sections -Wl,--icf=all folded.c -o "$OUT$name"; }
       build "" gcc -fno-ipa-icf -fuse-ld=lld
       build -dwarf4 gcc -gdwarf-4 -fno-ipa-icf -fuse-ld=lld
       build -clang clang -fuse-ld=lld
       build -bare gcc -fno-ipa-icf -fuse-ld=lld -Wl,--strip-debug,--defsym=__own_main=main"#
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

case!(folded_functions_without_dwarf_are_named, USER);
fn folded_functions_without_dwarf_are_named(t: &Test) {
    let program = format!("{FOLDED}-bare");
    trace(t, &program, "box_height")
        .output
        .says(&["`box_height` has the same address as `trip_miles`"]);
    for (program, alias) in [(program, "main"), (format!("{VARIANTS}-bare"), "Both::Both")] {
        let output = trace(t, &program, alias).output;
        assert!(output.lines_with("same address").is_empty(), "{output}");
    }
}

fixture!(
    EQUAL_FIBERS,
    "equal_fibers",
    r#"gcc -g -O2 equal_fibers.c -o "$OUT"; gcc -g -O2 -DBY_REGISTER equal_fibers.c -o "$OUT-register""#
);

case!(a_fiber_never_gets_the_entry_values_of_another, USER);
fn a_fiber_never_gets_the_entry_values_of_another(t: &Test) {
    for build in ["", "-register"] {
        for point in ["take_turn%return", "pass_turn%return"] {
            let trace = trace(t, &format!("{EQUAL_FIBERS}{build}"), point);
            let (fibers, results) = (trace.column("fiber"), trace.column("retval"));
            assert!(!trace.events().is_empty(), "{point} {build}");
            for at in 0..trace.events().len() {
                let is_own = fibers[at].as_i64().is_none_or(|fiber| results[at] == fiber * 10);
                assert!(is_own, "{point} {build}: {fibers} {results}");
            }
        }
    }
}

case!(a_fibers_call_that_is_older_than_the_run_has_no_entry, USER);
fn a_fibers_call_that_is_older_than_the_run_has_no_entry(t: &Test) {
    let program = format!("{EQUAL_FIBERS}-register");
    let mut fibers = t.spawn(&format!("{program} wait"));
    fibers.wait_for("ready");
    let attach = t.attach(&format!("-x {program} -p {} take_turn%return", fibers.pid()));
    let trace = attach.trace_attached(|_| drop(fibers.finish()));
    assert_eq!(trace.statuses("fiber")[0], "no_entry", "{}", trace.output);
    assert_eq!(trace.column("fiber"), json!([null, 1, 2, 0, 1, 2, 0, 1, 2]));
}

fixture!(CGO, "bridge", r#"CGO_ENABLED=1 go build -o "$OUT" bridge.go"#);

case!(the_callers_of_a_c_function_are_known_in_a_go_program, USER);
fn the_callers_of_a_c_function_are_known_in_a_go_program(t: &Test) {
    let trace = trace(t, &format!("{CGO}"), "by_tariff%return");
    assert_eq!(trace.column("retval"), json!([20]));
    assert!(trace.output.lines_with("note").is_empty(), "{}", trace.output);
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
