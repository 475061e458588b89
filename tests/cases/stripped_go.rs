//! Go programs without symbols and DWARF, held against the same program with them.

use probe_tests::*;

fixture!(WHOLE, "lantern", r#"go build -o "$OUT" lantern.go"#);
fixture!(STRIPPED, "lantern", r#"go build -ldflags='-s -w' -o "$OUT" lantern.go"#);
fixture!(WITH_SYMBOLS, "lantern", r#"go build -ldflags=-w -o "$OUT" lantern.go"#);
fixture!(PIE, "lantern", r#"go build -buildmode=pie -o "$OUT" lantern.go; strip "$OUT""#);
// lld gives the pointers of a PIE only in relocations, and the table may have no section of its own.
fixture!(
    BY_LLD,
    "lantern",
    r#"go build -buildmode=pie -ldflags='-s -w -linkmode=external -extldflags=-fuse-ld=lld' -o "$OUT" lantern.go"#
);
fixture!(WITH_C, "bridge", r#"CGO_ENABLED=1 go build -ldflags='-s -w' -o "$OUT" bridge.go"#);

case!(stacks_have_their_lines_and_inlined_frames, USER);
fn stacks_have_their_lines_and_inlined_frames(t: &Test) {
    let stacks = |build, unwind| {
        let probe = format!("'main.(*lamp).burn' --stack --unwind {unwind}");
        let trace = t.attach_to(build, "", &probe).trace();
        // On arm64, Go before 1.21 leaves a frame pointer behind when it moves the stack.
        let may_be_cut = unwind == "fp" && x86_or_arm64(false, true);
        assert!(may_be_cut || trace.statuses("ustack") == json!([null]), "{build}");
        let frames = trace.events()[0]["ustack"].as_array().unwrap().iter();
        Vec::from_iter(
            frames.map(|it| json!([it["function"], it["file"], it["line"], it["inlined"]])),
        )
    };
    let expected = stacks(&WHOLE, "dwarf");
    assert_eq!(json!([expected[1][0], expected[1][3]]), json!(["main.trim", true]));
    for build in [&STRIPPED, &WITH_SYMBOLS, &PIE, &BY_LLD] {
        assert_eq!(stacks(build, "dwarf"), expected, "{build}");
    }
    assert_eq!(stacks(&STRIPPED, "fp"), stacks(&WHOLE, "fp"));
}

case!(each_call_fires_and_returns_once_while_the_stack_moves, USER);
fn each_call_fires_and_returns_once_while_the_stack_moves(t: &Test) {
    let entries = t.attach_to(&STRIPPED, "", "main.climb '$arg1'").trace();
    assert_eq!(entries.column("arg1"), json!(Vec::from_iter((0..=40).rev())));
    let returns =
        t.attach_to(&BY_LLD, "", "main.climb%return '$arg1' '$retval' '$latency'").trace();
    assert_eq!(returns.column("arg1"), json!(Vec::from_iter(0..=40)));
    assert_eq!(
        returns.column("retval"),
        json!(Vec::from_iter((0..=40).map(|n| 8 + n * (n + 1) / 2)))
    );
    assert_eq!(returns.statuses("latency"), json!(vec![Value::Null; 41]));
}

case!(an_argument_is_the_parameter_at_its_position, USER);
fn an_argument_is_the_parameter_at_its_position(t: &Test) {
    let text = |number| format!("$arg{number}:string");
    for (function, expressions, expected) in [
        ("main.mixed", ["$arg2", &text(3), "$arg4"], json!([{"f0": 9, "f1": 10}, "flame", 11])),
        ("main.leaf", [&text(1), "$arg2", "$arg3"], json!(["oil", 1, -4])),
        ("main.leafOfArray", ["$arg1.f0", "$arg1.f1", "$arg2"], json!([5, 6, 7])),
        ("main.pick*", ["str($arg1)", "$arg1.f1", "$arg2"], json!(["jar", 3, 13])),
        ("main.*shelf*put", ["$arg1!=0", &text(2), "$arg3"], json!([1, "jar", 12])),
    ] {
        let [a, b, c] = expressions;
        let probe = format!("'{function}' 'a={a}' 'b={b}' 'c={c}'");
        let trace = t.attach_to(&STRIPPED, "", &probe).trace();
        assert_eq!(json!(["a", "b", "c"].map(|it| trace.column(it)[0].clone())), expected);
    }
    // A float's register can't be read, and in a leaf nothing tells which parameter is the float.
    for unknown in ["main.mixed '$arg1'", "main.leafOfFloat '$arg2'", "main.mixed '$arg5'"] {
        t.attach_to(&STRIPPED, "", unknown).refused(&["$arg"]);
    }
}

case!(a_blank_parameter_has_a_position_with_dwarf_too, USER.only(Backend::Bpf));
fn a_blank_parameter_has_a_position_with_dwarf_too(t: &Test) {
    for (build, name) in [(&WHOLE, "$arg3"), (&STRIPPED, "$arg3:string")] {
        for point in ["main.blank", "main.blank%return"] {
            let probe = format!("{point} 'a=$arg1' 'b=$arg2' 'c={name}' 'd=$arg4'");
            let values = t.attach_to(build, "", &probe).trace().field("values");
            assert_eq!(values, json!([{"a": 1, "b": 2, "c": "wax", "d": 4}]), "{point} in {build}");
        }
    }
}

case!(a_parameter_that_is_not_spilled_is_not_read_from_its_slot, USER);
fn a_parameter_that_is_not_spilled_is_not_read_from_its_slot(t: &Test) {
    // Newer compilers do spill it. `main.note` keeps the point from being refused with older ones.
    let sites = t.bprobe(&format!("explain -x {STRIPPED} 'main.n*' '$arg1'")).output().stdout;
    assert!(sites.contains("main.nameless") && !sites.contains("%sp"), "{sites}");
}

case!(lines_and_inlined_calls_fire, USER);
fn lines_and_inlined_calls_fire(t: &Test) {
    let mut source = include_str!("../fixtures/lantern.go").lines();
    let line = 1 + source.position(|line| line.contains("the wick burns")).unwrap();
    for point in [&format!("lantern.go:{line}"), "'main.(*lamp).burn:2'", "main.trim"] {
        assert_eq!(t.attach_to(&STRIPPED, "", point).trace().events().len(), 1, "{point}");
    }
    let lines = |build| t.bprobe(&format!("lines -x {build} main.climb")).output().stdout;
    assert_eq!(lines(&STRIPPED), lines(&WHOLE));
}

case!(functions_have_the_symbols_that_the_linker_gives_them, ANYWHERE);
fn functions_have_the_symbols_that_the_linker_gives_them(t: &Test) {
    let sites = |build, glob| {
        let records = t.bprobe(&format!("explain -x {build} '{glob}' '$caller'")).records();
        Vec::from_iter(records.iter().map(|it| json!([it["symbol"], it["offset"], it["line"]])))
    };
    // Assembly of both ABIs, and Go functions with wrappers for assembly to call.
    for glob in ["runtime.nanotime1*", "runtime.memmove", "runtime.newproc*", "runtime.args*"] {
        assert_eq!(sites(&STRIPPED, glob), sites(&WHOLE, glob));
    }
    assert!(json!(sites(&STRIPPED, "runtime.nanotime1*")).to_string().contains(".abi0"));
}

case!(a_call_to_c_takes_its_arguments_on_the_stack, USER);
fn a_call_to_c_takes_its_arguments_on_the_stack(t: &Test) {
    let trace = t.attach_to(&WITH_C, "", "main._Cfunc_cross '$arg1'").trace();
    assert_eq!(trace.column("arg1"), json!([4]));
}
