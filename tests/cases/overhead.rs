//! `--max-overhead`.

use probe_tests::*;

fixture!(PACED, "paced", r#"gcc -O2 -g paced.c -o "$OUT""#);

case!(a_costly_probe_ends_the_run, USER_AND_GUEST);
fn a_costly_probe_ends_the_run(t: &Test) {
    // The filter passes nothing, and the hits are those of COMMAND's child.
    let run = t.attach(&format!("-x {PACED} beat --if 'number < 0' --count --max-overhead 5%"));
    let trace = run.command(&format!("sh -c '{PACED} 0 60000; true'")).trace();
    assert_eq!(trace.summary()["reason"], "overhead");
    trace.output.says(&["more than --max-overhead 5"]);
}

case!(a_cheap_probe_does_not, USER);
fn a_cheap_probe_does_not(t: &Test) {
    let trace = t.attach_to(&PACED, "200000 1500", "beat --count --max-overhead 20").trace();
    assert_eq!(trace.summary()["reason"], "command");
}

case!(a_share_lies_between_0_and_100, ANYWHERE);
fn a_share_lies_between_0_and_100(t: &Test) {
    for share in ["0", "100", "nan", "much"] {
        t.bprobe(&format!("attach beat --max-overhead {share}")).refused(&["above 0"]);
    }
}
