//! Calls that don't pass the symbol of their function's name: split functions, LTO and the vDSO.

use probe_tests::*;

fixture!(
    ENTRIES,
    "entries",
    r#"build() { name=$1; shift; "$@" -O2 -c -DSECOND_UNIT entries.c -o "$OUT.o"; "$@" -O2 entries.c "$OUT.o" -o "$OUT$name"; }
       build "" gcc
       build -dwarf gcc -g
       build -no-plt gcc -fno-plt
       build -patchable gcc -g -fpatchable-function-entry=2
       build -ibt gcc -fcf-protection -Wl,-z,ibtplt
       build -gcc-lto gcc -flto -fno-ipa-cp
       build -lto clang -flto -fuse-ld=lld
       build -thin-lto clang -flto=thin -fuse-ld=lld"#
);

fn trace(t: &Test, build: &str, file: Option<&str>, arguments: &str) -> Trace {
    let program = format!("{ENTRIES}{build}");
    t.attach(&format!("-x {} {arguments}", file.unwrap_or(&program))).command(&program).trace()
}

case!(each_call_of_a_split_function_is_one_event, USER);
fn each_call_of_a_split_function_is_one_event(t: &Test) {
    for build in ["", "-dwarf", "-patchable"] {
        let symbols = t.run(&format!("nm {ENTRIES}{build}"));
        assert!(symbols.contains("jumps.part.0") && symbols.contains("calls.part.0"), "{symbols}");
        let counts = [("jumps", 4), ("calls", 3), ("calls%return", 3), ("left", 2), ("right", 2)];
        for (point, count) in counts {
            assert_eq!(trace(t, build, None, point).events().len(), count, "{point} {build}");
        }
        let returns = trace(t, build, None, "jumps%return n=$retval:s32");
        assert_eq!(returns.column("n"), json!([1, 0, 2, 3]), "{}", returns.output);
    }
}

case!(statics_that_lto_has_renamed_are_found, USER);
fn statics_that_lto_has_renamed_are_found(t: &Test) {
    for build in ["-gcc-lto", "-lto", "-thin-lto"] {
        let probe = format!("twin n={}:s32", ARGUMENT_REGISTERS[0]);
        assert_eq!(trace(t, build, None, &probe).column("n"), json!([1, 2]), "{build}");
    }
}

case!(the_vdso_is_probed_in_its_callers, USER);
fn the_vdso_is_probed_in_its_callers(t: &Test) {
    for build in ["", "-no-plt", "-ibt", "-lto"] {
        let entries = trace(t, build, Some("libc"), "gettimeofday zone=$arg2");
        assert_eq!(entries.column("zone"), json!([0, 0, 0]), "{build}");
        let returns = trace(
            t,
            build,
            Some("libc"),
            "time%return 'ok=$retval > 1000000000 && $latency < 10s'",
        );
        assert_eq!(returns.column("ok"), json!([1, 1, 1]), "{}", returns.output);
    }
    t.bprobe("explain -x libc gettimeofday").output().says(&["vDSO", "not seen"]);
}

fixture!(
    RECENT_RESOLVER,
    "libclock.so",
    r#"gcc -O2 -shared -fPIC -x c - -o "$OUT" <<<'void *from_loader; static int by_syscall(void) { return 0; }
       static void *choose(void) { return from_loader ? from_loader : by_syscall; }
       int gettimeofday(void) __attribute__((ifunc("choose")));'"#
);

case!(a_resolver_need_not_name_the_vdso, ANYWHERE);
fn a_resolver_need_not_name_the_vdso(t: &Test) {
    let explained = t.bprobe(&format!("explain -x {RECENT_RESOLVER} gettimeofday")).output();
    explained.says(&["vDSO", "not seen"]);
}

fixture!(PATCHABLE, "parcel", r#"gcc -O2 -g -fpatchable-function-entry=2 parcel.c -o "$OUT""#);

case!(a_patch_area_is_part_of_its_function, USER.on_arm64(&[PATCHABLE]));
fn a_patch_area_is_part_of_its_function(t: &Test) {
    let trace = t.attach_to(&PATCHABLE, "", "fold --stack").trace();
    let (sites, events) = (&trace.start()["sites"], trace.events());
    assert_eq!((sites.as_array().map(Vec::len), &sites[0]["offset"]), (Some(1), &json!(0)));
    assert_eq!(events.len(), 1);
    assert_eq!(events[0]["values"]["base"], 10);
    assert_eq!(functions(&events[0]["ustack"])[..2], ["fold", "main"]);
    assert!(events[0]["ustack"][0]["line"].is_u64(), "{}", events[0]);
}
