//! Where the architectures part: programs of the other one, and what only one of them can do.

use probe_tests::*;

use crate::more_points::LEDGER;

fixture!(ORDERS_ARM64, "orders", r#"gcc -O2 -g -pthread orders.c -o "$OUT""#, Arch::Arm64);

case!(an_arm64_program_is_read_on_x86, ANYWHERE.x86_only());
fn an_arm64_program_is_read_on_x86(t: &Test) {
    let ask = |command: &str, rest: &str| t.bprobe(&format!("{command} -x {ORDERS_ARM64} {rest}"));
    let symbols = t.run(&format!("aarch64-linux-gnu-nm {ORDERS_ARM64}"));
    let start = symbols.lines().find_map(|line| line.strip_suffix(" T place_order"));
    let start = u64::from_str_radix(start.expect("the symbol"), 16).expect("an address");

    let site = &ask("explain", "place_order+0 quantity").records()[0];
    assert_eq!(site["address"], format!("{start:#x}"));
    ask("explain", "place_order quantity order->id --emit tracefs")
        .output()
        .shows(&["=%x1", "(%x0)"]);
    ask("explain", "place_order --disasm").output().shows(&["bti", "ret"]);
    ask("vars", "place_order").output().shows(&["order", "quantity"]);
    ask("lines", "place_order").output().shows(&["orders.c", "place_order("]);
}

case!(an_arm64_program_is_not_traced_on_x86, USER.x86_only());
fn an_arm64_program_is_not_traced_on_x86(t: &Test) {
    let run = t.attach(&format!("-x {ORDERS_ARM64} place_order")).command("touch ran");
    run.refused(&["arm64", "x86-64"]);
    assert!(!t.file("ran").exists());
}

case!(watchpoints_are_refused_on_arm64, USER.with(&[Feature::Arm64]).on_arm64(&[LEDGER]));
fn watchpoints_are_refused_on_arm64(t: &Test) {
    t.attach_to(&LEDGER, "", "watch:total").refused(&["watch", "arm64"]);
}

fixture!(UNUSED_STRUCT, "unused_struct", r#"clang -O0 -g unused_struct.c -o "$OUT""#, Arch::Arm64);
fixture!(
    UNUSED_STRUCT_LIBRARY,
    "unused_struct.so",
    r#"clang -O0 -g -fPIC -shared unused_struct.c -o "$OUT""#,
    Arch::Arm64
);

case!(a_struct_that_dwarf_lacks_gives_no_argument_a_wrong_number, ANYWHERE.x86_only());
fn a_struct_that_dwarf_lacks_gives_no_argument_a_wrong_number(t: &Test) {
    for file in [UNUSED_STRUCT, UNUSED_STRUCT_LIBRARY] {
        let explain = |point: &str| t.bprobe(&format!("explain -x {file} {point}"));
        for point in ["before_float '$arg1'", "before_int '$arg1'", "between '$arg2'"] {
            explain(point).refused(&["$arg", "optimized out"]);
        }
        for point in [
            "before_float scale",
            "between '$arg1'",
            "float_alone '$arg1'",
            "after_int '$arg2'",
            "after_struct '$arg2'",
            "after_complex '$arg2'",
        ] {
            assert_eq!(explain(point).records()[0]["values"][0]["status"], "ok", "{file} {point}");
        }
    }
}

fixture!(SHARED_CALL, "shared_call", r#"gcc -O2 -g shared_call.c -o "$OUT""#, Arch::Arm64);
fixture!(
    SHARED_CALL_BY_GOTO,
    "shared_call_by_goto",
    r#"gcc -O2 -g -DCOMPUTED_GOTO shared_call.c -o "$OUT""#,
    Arch::Arm64
);

case!(
    a_call_that_two_cases_share_returns_only_for_its_callee,
    USER.with(&[Feature::Arm64]).on_arm64(&[SHARED_CALL, SHARED_CALL_BY_GOTO])
);
fn a_call_that_two_cases_share_returns_only_for_its_callee(t: &Test) {
    for program in [SHARED_CALL, SHARED_CALL_BY_GOTO] {
        let trace = t.attach_to(&program, "", "forward%return retval").trace();
        assert_eq!(trace.column("retval"), json!([2, 6]), "{program}");
    }
}
