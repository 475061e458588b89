//! Programs that copy their code, where a breakpoint would kill them or never be reached.

use probe_tests::*;

fixture!(
    COPIER,
    "copier",
    r#"gcc -O1 -g -fno-toplevel-reorder copied_code.c -o "$OUT"
       gcc -shared -x c /dev/null -o "${OUT%/*}/libhugetlbfs.so"
       objcopy --redefine-sym moved=Builtins_Moved "$OUT" "$OUT-v8" \
         --redefine-sym main=_ZN2v88internal7Isolate39MaybeRemapEmbeddedBuiltinsIntoCodeRangeEv"#
);

fn attach<'a>(t: &'a Test, command: &str) -> Run<'a> {
    t.attach(&format!("-x {COPIER} moved")).command(command)
}

case!(a_copy_that_can_be_foreseen_is_refused, USER);
fn a_copy_that_can_be_foreseen_is_refused(t: &Test) {
    let copier = COPIER.to_string();
    attach(t, &format!("timeout 9 {copier} --use-largepages=on")).refused(&["--use-largepages"]);
    attach(t, &copier).env("NODE_OPTIONS", "--use_largepages silent").refused(&["SIGTRAP"]);
    let library = quoted(&COPIER.path().with_file_name("libhugetlbfs.so"));
    attach(t, &format!("env HUGETLB_ELFMAP=RW LD_PRELOAD={library} {copier}"))
        .refused(&["HUGETLB_ELFMAP"]);
    let builtin = t.attach(&format!("-x {copier}-v8 Builtins_Moved"));
    builtin.command(&format!("{copier}-v8")).refused(&["--no-short-builtin-calls"]);
}

case!(a_death_by_sigtrap_is_explained, USER);
fn a_death_by_sigtrap_is_explained(t: &Test) {
    let run = attach(t, &format!("prlimit --core=0 {COPIER}"));
    run.status(133).output().says(&["SIGTRAP", "copied probed code"]);
}

case!(code_that_was_copied_before_is_refused, USER);
fn code_that_was_copied_before_is_refused(t: &Test) {
    let mut copier = t.spawn(&format!("{COPIER} wait"));
    copier.wait_for("ready");
    let attach = |point| t.attach(&format!("-p {} -x {COPIER} {point}", copier.pid()));
    attach("moved").refused(&["runs a copy"]);
    attach("main").trace_during(|| {});
}
