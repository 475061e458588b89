//! A return for every call that ends in a tail call, with no return address rewritten.

use probe_tests::*;

fixture!(TAILS, "tails", r#"gcc -O2 -g tails.c -o "$OUT""#);
fixture!(FIXED, "tails", r#"gcc -O2 -g -fno-pie -static tails.c -o "$OUT""#);
fixture!(NO_PLT, "tails", r#"clang -O2 -g -fno-plt -fuse-ld=lld tails.c -o "$OUT""#);
fixture!(RETPOLINES, "tails", r#"clang -O2 -g -mretpoline tails.c -o "$OUT""#, Arch::X86);
fixture!(
    THUNKS,
    "tails",
    r#"gcc -O2 -g -fcf-protection=none -mindirect-branch=thunk -mfunction-return=thunk tails.c -o "$OUT""#,
    Arch::X86
);
fixture!(
    INLINE_THUNKS,
    "tails",
    r#"gcc -O2 -g -fcf-protection=none -mindirect-branch=thunk-inline -mfunction-return=thunk-inline \
        tails.c -o "$OUT""#,
    Arch::X86
);

const BUILDS: &[&Fixture] = x86_or_arm64(
    &[&TAILS, &FIXED, &NO_PLT, &RETPOLINES, &THUNKS, &INLINE_THUNKS],
    &[&TAILS, &FIXED, &NO_PLT],
);

/// Checks that the program got to its end, and gives `missed` and `unfinished`.
#[track_caller]
fn not_seen(trace: &Trace) -> Value {
    assert_eq!(trace.output.lines_with("done").len(), 1, "{}", trace.output);
    json!([trace.summary()["missed"], trace.summary()["unfinished"]])
}

case!(known_callers_see_each_return, USER_AND_GUEST.on_arm64(&[TAILS]));
fn known_callers_see_each_return(t: &Test) {
    let trace = t.attach_to(&TAILS, "", "apply%return n retval").trace();
    let expected = json!([{"n": 3, "retval": 9}, {"n": -5, "retval": -1}, {"n": 5, "retval": 25}]);
    assert_eq!((trace.field("values"), not_seen(&trace)), (expected, json!([0, 0])));
}

case!(every_build_has_the_same_returns, USER);
fn every_build_has_the_same_returns(t: &Test) {
    for build in BUILDS {
        for (function, results) in [
            ("apply", json!([9, -1, 25])),
            ("apply_next", json!([25, 0])),
            ("square", json!([9, 25, 36, 49])),
        ] {
            let trace = t.attach_to(build, "", &format!("{function}%return retval")).trace();
            let seen = (trace.column("retval"), not_seen(&trace));
            assert_eq!(seen, (results, json!([0, 0])), "{function} of {build}");
        }
    }
}

case!(an_unknown_caller_sees_it_where_the_target_returns, USER_AND_GUEST);
fn an_unknown_caller_sees_it_where_the_target_returns(t: &Test) {
    let trace = t.attach_to(&TAILS, "", "negate%return n retval").trace();
    let seen = (trace.field("values"), not_seen(&trace));
    assert_eq!(seen, (json!([{"n": 8, "retval": -8}]), json!([0, 0])));
}

case!(a_callback_returns_through_the_library_that_it_jumps_to, USER);
fn a_callback_returns_through_the_library_that_it_jumps_to(t: &Test) {
    for build in BUILDS {
        let trace = t.attach_to(build, "", "by_name%return 'is_later=retval > 0'").trace();
        let seen = (trace.events().len(), not_seen(&trace));
        assert_eq!(seen, (1, json!([0, 0])), "{build}");
        assert!([json!([1]), json!([true])].contains(&trace.column("is_later")), "{build}");
    }
}

case!(a_call_between_two_pointers_is_seen_or_counted, USER);
fn a_call_between_two_pointers_is_seen_or_counted(t: &Test) {
    for build in x86_or_arm64::<&[_]>(&[&TAILS, &RETPOLINES, &THUNKS], &[&TAILS]) {
        let trace = t.attach_to(build, "", "forward%return retval").trace();
        let seen = (trace.column("retval"), not_seen(&trace));
        assert_eq!(seen, (json!([36]), json!([0, 0])), "{build}");
    }
    // With the C library in it, the program has too many indirect calls to probe them all.
    let trace = t.attach_to(&FIXED, "", "forward%return retval").trace();
    assert_eq!((trace.events().len(), not_seen(&trace)), (0, json!([1, 0])));
    trace.output.says(&["unknown code", "--return-probes kernel"]);
}

case!(the_kernels_return_probe_is_there_for_those_who_ask, KERNEL);
fn the_kernels_return_probe_is_there_for_those_who_ask(t: &Test) {
    let trace = t.attach_to(&FIXED, "", "forward%return n retval --return-probes kernel").trace();
    assert_eq!(trace.field("values"), json!([{"n": 6, "retval": 36}]));
}

case!(another_tracers_return_probe_adds_no_hits, KERNEL);
fn another_tracers_return_probe_adds_no_hits(t: &Test) {
    let probe = "negate%return retval --return-probes kernel";
    let idle = t.attach(&format!("-x {FIXED} {probe}"));
    let trace = idle.command("tail -f /dev/null").trace_during(|| {
        assert_eq!(t.attach_to(&FIXED, "", probe).output().lines_with("retval=-8").len(), 1);
    });
    assert_eq!(trace.events().len(), 0);
}

case!(no_return_address_is_rewritten_by_default, ANYWHERE);
fn no_return_address_is_rewritten_by_default(t: &Test) {
    let return_probes = |options: &str| {
        let line = format!("explain -x {TAILS} --emit tracefs '*%return' --count {options}");
        t.bprobe(&line).output().stdout.lines().filter(|line| line.starts_with('r')).count()
    };
    assert_eq!(return_probes(""), 0);
    assert_ne!(return_probes("--return-probes kernel"), 0);
}

case!(fibers_written_by_hand_are_unharmed, USER);
fn fibers_written_by_hand_are_unharmed(t: &Test) {
    let trace = t.attach_to(&TAILS, "fibers", "apply%return n retval").trace();
    assert_eq!(trace.column("n"), json!([0, 50, 1, 51]));
    assert_eq!(trace.column("retval"), json!([1, 51, 2, 52]));
    assert_eq!(not_seen(&trace), json!([0, 2]));
}

case!(a_tail_call_of_fork_returns_twice, USER);
fn a_tail_call_of_fork_returns_twice(t: &Test) {
    for (build, function) in [(&TAILS, "spawn"), (&FIXED, "spawn"), (&TAILS, "spawn_by_pointer")] {
        let trace = t.attach_to(build, "fork", &format!("{function}%return retval")).trace();
        let results = trace.events().into_iter().map(|event| event["values"]["retval"] == 0);
        let (in_child, in_parent): (Vec<_>, Vec<_>) = results.partition(|is_child| *is_child);
        assert_eq!((in_child.len(), in_parent.len(), not_seen(&trace)), (1, 1, json!([0, 0])));
    }
}

case!(a_longjmp_to_the_return_address_is_no_return, USER);
fn a_longjmp_to_the_return_address_is_no_return(t: &Test) {
    for build in BUILDS {
        let trace = t.attach_to(build, "leap", "apply%return n").trace();
        let seen = (trace.column("n"), not_seen(&trace));
        assert_eq!(seen, (json!([12, 14]), json!([0, 1])), "{build}");
    }
}

case!(a_stack_is_the_same_wherever_the_return_is_seen, USER);
fn a_stack_is_the_same_wherever_the_return_is_seen(t: &Test) {
    for unwind in ["dwarf", "fp"] {
        let trace =
            t.attach_to(&TAILS, "", &format!("apply%return --stack --unwind {unwind}")).trace();
        for event in trace.events() {
            let names = functions(&event["ustack"]);
            assert!(names.starts_with(&["apply", "main"]), "{unwind}: {names:?}");
            assert_ne!(names.get(2), Some(&"main"), "{unwind}");
        }
        assert_eq!(trace.events().len(), 3);
    }
}
