//! User markers and kernel tracepoints.

use probe_tests::*;

use crate::returns::THROWER;

fixture!(BEACON, "beacon", r#"gcc -O2 -g beacon.c -o "$OUT""#);
fixture!(BEACON_FIXED, "beacon", r#"gcc -O0 -no-pie beacon.c -o "$OUT""#);
fixture!(GUARDED_LLD, "guarded", r#"clang -O2 -fuse-ld=lld guarded.c -o "$OUT""#);
fixture!(
    GUARDED_LIBRARY,
    "guarded.so",
    r#"clang -O2 -fuse-ld=lld -shared -fPIC guarded.c -o "$OUT""#
);
fixture!(GUARDED_LOADER, "loader", r#"gcc -O2 -DLOADER guarded.c -o "$OUT" -ldl"#);
fixture!(MISFIRE, "misfire", r#"gcc -O2 misfire.c -o "$OUT""#);

case!(every_form_of_operand, USER.on_arm64(&[BEACON, BEACON_FIXED]));
fn every_form_of_operand(t: &Test) {
    let expected = json!([{
        "arg1": -7, "arg2": 0x34, "arg3": -10, "arg4": 0x34f6, "arg5": -5_000_000_000_i64,
        "arg6": -20, "arg7": -10, "arg8": -30, "arg9": 9, "arg10": 2,
    }]);
    for build in [&BEACON, &BEACON_FIXED] {
        assert_eq!(t.attach_to(build, "", "beacon:forms").trace().field("values"), expected);
    }
    assert_eq!(t.attach_to(&BEACON, "", "beacon:real").trace().column("arg1"), json!([1.5]));
}

case!(arguments_beside_the_variables_of_the_source, USER);
fn arguments_beside_the_variables_of_the_source(t: &Test) {
    let probe = "sdt_beacon:flash $arg2:string $arg3 doubled --if 'arg1 == 2'";
    let trace = t.attach_to(&BEACON, "", probe).trace();
    assert_eq!(trace.field("values"), json!([{"arg2": "amber", "arg3": -2, "doubled": 4}]));
    t.attach_to(&BEACON, "", "beacon:flash $arg4").refused(&["3 arguments"]);
}

case!(hundreds_of_sites_each_with_its_own_operand, USER);
fn hundreds_of_sites_each_with_its_own_operand(t: &Test) {
    let trace = t.attach_to(&BEACON, "", "beacon:many").trace();
    assert_eq!(trace.column("arg1"), (0..200).collect::<Value>());
}

case!(a_glob_names_what_it_matched, USER);
fn a_glob_names_what_it_matched(t: &Test) {
    let trace = t.attach_to(&BEACON, "", "beacon:f* --by probe").trace();
    assert_eq!(trace.counts(), json!([[["beacon:flash"], 2], [["beacon:forms"], 1]]));
}

case!(a_semaphore_is_raised_for_the_command, USER_AND_GUEST.on_arm64(&[BEACON]));
fn a_semaphore_is_raised_for_the_command(t: &Test) {
    let trace = t.attach("%beacon:guarded").command(&BEACON.to_string()).trace();
    assert_eq!(trace.column("arg1"), json!([42]));
}

case!(a_semaphore_is_lowered_however_bprobe_ends, USER);
fn a_semaphore_is_lowered_however_bprobe_ends(t: &Test) {
    for (signal, status) in [(Signal::INT, 0), (Signal::KILL, 128 + 9)] {
        let mut beacon = t.spawn(&format!("{} wait", t.copy(&BEACON, "beacon")));
        beacon.wait_for("ready");
        let run = t.attach(&format!("%beacon:guarded -p {}", beacon.pid())).status(status);
        run.output_attached(|bprobe| {
            beacon.signal(Signal::USR1);
            beacon.wait_for("semaphore 1");
            bprobe.signal(signal);
        });
        beacon.signal(Signal::USR1);
        assert_eq!(beacon.finish().expect_status(0).stdout, "semaphore 1\nsemaphore 0\n");
    }
}

case!(a_semaphore_on_a_page_that_is_mapped_twice, USER_AND_GUEST);
fn a_semaphore_on_a_page_that_is_mapped_twice(t: &Test) {
    let (program, library) = (t.copy(&GUARDED_LLD, "guarded"), t.copy(&GUARDED_LIBRARY, "lib.so"));
    // A process that outruns bprobe is rare, and must be told of.
    let is_whole = |_| {
        let run = t.attach(&format!("-e '-x {program} gate:pass' -e '-x {library} gate:pass'"));
        let trace = run.command(&format!("sh -c '{program}; {GUARDED_LOADER} {library}'")).trace();
        let is_whole = trace.column("arg1") == json!([0, 1, 2, 0, 1, 2]);
        assert!(is_whole || trace.summary()["missed"].is_null(), "{}", trace.output);
        is_whole
    };
    assert!((0..3).any(is_whole));
}

case!(such_a_semaphore_is_lowered_however_bprobe_ends, USER);
fn such_a_semaphore_is_lowered_however_bprobe_ends(t: &Test) {
    let program = t.copy(&GUARDED_LLD, "guarded");
    for (signal, status) in [(Signal::INT, 0), (Signal::KILL, 128 + 9)] {
        let mut started = None;
        t.attach(&format!("-x {program} gate:pass")).status(status).output_attached(|bprobe| {
            let guarded = started.insert(t.spawn(&format!("{program} wait")));
            guarded.wait_for("ready");
            wait_for_answer(guarded, "raised");
            bprobe.signal(signal);
        });
        wait_for_answer(&mut started.expect("a process"), "lowered");
    }
}

/// Asks `guarded` about its semaphore, until that is in this state.
pub(crate) fn wait_for_answer(guarded: &mut Process, state: &str) {
    wait_until(|| {
        guarded.signal(Signal::USR1);
        guarded.has_printed(state).then_some(()).ok_or_else(|| format!("it is not {state}"))
    });
}

case!(found_in_a_library_of_the_command, USER);
fn found_in_a_library_of_the_command(t: &Test) {
    let trace = t.attach("%libstdcxx:throw $caller").command(&THROWER.to_string()).trace();
    assert_eq!(trace.column("caller"), json!(["inspect", "inspect"]));
}

case!(found_through_the_cache, USER);
fn found_through_the_cache(t: &Test) {
    let cache = t.file("cache").to_string_lossy().into_owned();
    let add =
        |path: &str| t.bprobe(&format!("cache add {path}")).env("BPROBE_CACHE", &cache).output();
    let attach = || t.attach("%beacon:flash $arg1").env("BPROBE_CACHE", &cache);
    let beacon = t.copy(&BEACON, "beacon");
    attach().refused(&["cache add"]);
    add(&beacon);
    assert_eq!(attach().trace_during(|| drop(t.run(&beacon))).column("arg1"), json!([1, 2]));
    add(&t.copy(&BEACON_FIXED, "other"));
    attach().refused(&["2 binaries", "-x"]);
}

case!(a_tracepoint_has_fields_and_dynamic_strings, KERNEL.on_arm64(&[MISFIRE]));
fn a_tracepoint_has_fields_and_dynamic_strings(t: &Test) {
    let run = t.attach("sched:sched_process_exec").command(&MISFIRE.to_string());
    let trace = run.trace();
    assert_eq!(trace.column("filename"), json!([MISFIRE.path()]));
    assert_eq!(trace.column("pid"), trace.field("pid"));
}

case!(a_commands_exec_is_seen_beside_an_earlier_tracer, KERNEL);
fn a_commands_exec_is_seen_beside_an_earlier_tracer(t: &Test) {
    t.attach("sched:sched_process_exec --count").output_attached(|earlier| {
        let trace = t.attach("sched:sched_process_exec").command(&MISFIRE.to_string()).trace();
        assert_eq!(trace.column("filename"), json!([MISFIRE.path()]));
        earlier.signal(Signal::INT);
    });
}

case!(a_system_call_has_narrow_signed_arguments, KERNEL.only(Backend::Bpf));
fn a_system_call_has_narrow_signed_arguments(t: &Test) {
    let trace = t.attach("syscalls:sys_*_getpgid $params").command(&MISFIRE.to_string()).trace();
    let probes = json!(["syscalls:sys_enter_getpgid", "syscalls:sys_exit_getpgid"]);
    assert_eq!(trace.field("probe"), probes);
    assert_eq!(trace.events()[0]["values"]["pid"], -7);
    assert_eq!(trace.events()[1]["values"]["ret"], -3);
}

case!(a_name_that_is_both_needs_a_spelling, GUEST);
fn a_name_that_is_both_needs_a_spelling(t: &Test) {
    let attach = |point| t.attach(point).command(&BEACON.to_string());
    attach("sched:sched_switch").refused(&["tracepoint:sched:sched_switch", "%sched:sched_switch"]);
    assert_eq!(attach("%sched:sched_switch").trace().column("arg1"), json!([77]));
    let listed = t.bprobe("list sched:sched_switch").records();
    assert!(listed.iter().any(|point| point["kind"] == "tracepoint"), "{listed:?}");
}
