//! Returns that are easy to invent, to lose, or to do harm with.

use probe_tests::*;

fixture!(EXITS, "exits", r#"gcc -O2 -g -fno-omit-frame-pointer exits.c -o "$OUT""#);
fixture!(EXITS_O0, "exits", r#"gcc -O0 -g exits.c -o "$OUT""#);
fixture!(
    FIXED,
    "exits",
    r#"g++ -O2 -g -fno-pie -no-pie -fcf-protection=none -x c exits.c -Wl,--no-as-needed -o "$OUT""#
);
fixture!(
    RELAY,
    "librelay.so",
    r#"gcc -O2 -g -shared -fPIC -DLIBRARY relay.c -o "$OUT"
    gcc relay.c "$OUT" -o "$OUT-plain"
    gcc -DOWN_TWICE relay.c "$OUT" -o "$OUT-own"
    g++ -x c++ relay.c -x none "$OUT" -o "$OUT-throws""#
);

case!(a_library_is_safe_for_programs_that_are_not_traced, USER);
fn a_library_is_safe_for_programs_that_are_not_traced(t: &Test) {
    t.run("mkfifo gate");
    let run = t.attach(&format!("-x {RELAY} -e dispatch%return -e twice"));
    let output = run.command(&format!("{RELAY}-plain gate")).output_attached(|_| {
        t.run(&format!("{RELAY}-throws"));
        t.run("sh -c ': > gate'");
    });
    output.says(&["unknown code"]);
}

case!(a_tail_call_through_the_plt_of_its_own_library, USER);
fn a_tail_call_through_the_plt_of_its_own_library(t: &Test) {
    // The program `own` has a function of the same name, which the loader prefers.
    for (program, binds_now) in [("plain", ""), ("own", ""), ("own", "1")] {
        let run = t.attach(&format!("-x {RELAY} forward%return retval"));
        let run = run.env("LD_BIND_NOW", binds_now);
        let trace = run.command(&format!("{RELAY}-{program}")).trace();
        assert_eq!(trace.column("retval"), json!([4, 6]), "{program}");
        assert_eq!(trace.summary()["missed"], 0);
    }
}

case!(data_in_a_function_is_left_alone, USER);
fn data_in_a_function_is_left_alone(t: &Test) {
    let trace = t.attach_to(&EXITS, "all", "look_up%return retval").trace();
    assert_eq!(trace.output.lines_with("looked up 0xc3").len(), 1, "{}", trace.output);
    assert_eq!(trace.column("retval"), json!([0xc3]));
}

case!(a_call_that_never_returned_claims_no_later_return, USER);
fn a_call_that_never_returned_claims_no_later_return(t: &Test) {
    let trace = t.attach_to(&EXITS, "all", "hand_over%return n retval").trace();
    assert_eq!(trace.field("values"), json!([{"n": 2, "retval": 20}]));
}

case!(calls_beyond_the_table_still_return, USER);
fn calls_beyond_the_table_still_return(t: &Test) {
    let trace = t.attach_to(&EXITS, "deep", "deep%return --count").trace();
    assert_eq!(trace.summary()["hits"], 80_000);
}

case!(a_switch_at_a_fixed_address_is_no_tail_call, USER);
fn a_switch_at_a_fixed_address_is_no_tail_call(t: &Test) {
    let trace = t.attach_to(&FIXED, "all", "choose%return retval").trace();
    assert_eq!(trace.column("retval"), json!([0, 1, 2, -3, 4, 5]));
    assert_eq!(trace.summary()["missed"], 0);
}

case!(a_recursive_stack_has_each_frame, USER_AND_GUEST);
fn a_recursive_stack_has_each_frame(t: &Test) {
    for unwind in ["dwarf", "fp"] {
        for (point, depths) in [
            ("coil", [1, 2, 3, 4]),
            ("'coil;*uncoils*'", [4, 3, 2, 1]),
            ("coil%return", [4, 3, 2, 1]),
        ] {
            let probe = format!("{point} --stack --unwind {unwind}");
            let trace = t.attach_to(&EXITS_O0, "all", &probe).trace();
            let depth = |event: &&Value| {
                functions(&event["ustack"]).iter().take_while(|name| **name == "coil").count()
            };
            assert_eq!(trace.events().iter().map(depth).collect::<Vec<_>>(), depths, "{probe}");
        }
    }
}

case!(a_stack_at_a_return_starts_at_its_line, USER);
fn a_stack_at_a_return_starts_at_its_line(t: &Test) {
    let mut lines = include_str!("../fixtures/exits.c").lines();
    let closing_brace = 2 + lines.position(|line| line.contains("uncoils")).expect("the mark");
    let trace = t.attach_to(&EXITS_O0, "all", "coil%return --stack").trace();
    assert_eq!(trace.events()[0]["ustack"][0]["line"], closing_brace);
}

case!(a_table_is_unsigned_if_any_site_needs_that, USER);
fn a_table_is_unsigned_if_any_site_needs_that(t: &Test) {
    let trace = t.attach_to(&EXITS, "all", "width_* --stats v").trace();
    let row = trace.rows("stats")[0];
    assert_eq!(json!([row["min"], row["max"]]), json!([1, u64::MAX]));
}

case!(explain_says_what_the_entry_saves, ANYWHERE);
fn explain_says_what_the_entry_saves(t: &Test) {
    let output = t.bprobe(&format!("explain -x {EXITS} coil%return n")).output();
    assert_eq!(output.lines_with("saved at the entry").len(), 1, "{output}");
}
