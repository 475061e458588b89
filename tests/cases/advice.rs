//! Messages name the true cause, spell names as the source does, and give advice that works.

use probe_tests::*;

fixture!(ROUGH, "rough", r#"g++ -O2 -g rough.cc -o "$OUT""#);
fixture!(VERDICT, "verdict", r#"rustc -g verdict.rs -o "$OUT""#);
fixture!(GO_WITHOUT_DWARF, "harbour", r#"go build -ldflags=-w -o "$OUT" harbour.go"#);

case!(a_member_that_one_site_lacks_is_undefined_there, USER);
fn a_member_that_one_site_lacks_is_undefined_there(t: &Test) {
    let trace = t.attach_to(&ROUGH, "", "yard::lift load->label").trace();
    assert_eq!(trace.column("label"), json!([3, null]));
    assert_eq!(trace.statuses("label")[1], "undefined");
    trace.output.says(&["undefined at 1 of the 2 sites", "has no member `label`"]);
}

case!(an_unsupported_value_has_its_own_cause, ANYWHERE);
fn an_unsupported_value_has_its_own_cause(t: &Test) {
    let explain = |probe| t.bprobe(&format!("explain -x {} {probe}", crate::returns::RESULTS));
    explain("give_double%return 'retval + 1'")
        .refused(&["`retval` is in a floating-point register"]);
}

case!(people_read_source_names, ANYWHERE);
fn people_read_source_names(t: &Test) {
    for (program, function) in [(&ROUGH, "yard::tally"), (&VERDICT, "verdict::judge")] {
        let explain = format!("explain -x {program} {function}");
        let site = t.bprobe(&explain).output();
        assert_eq!(site.lines_with(&format!("  {function}+")).len(), 1, "{site}");
        t.bprobe(&format!("{explain}+1")).refused(&[&format!("({function}+0)")]);
        let symbol = t.bprobe(&explain).records()[0]["symbol"].to_string();
        assert!(symbol.starts_with("\"_"), "{symbol}");
    }
}

case!(go_is_told_of_its_own_linker_flags, ANYWHERE);
fn go_is_told_of_its_own_linker_flags(t: &Test) {
    let run = t.bprobe(&format!("explain -x {GO_WITHOUT_DWARF} main.dive depth"));
    let output = run.status(2).output();
    output.says(&["`-w` in -ldflags"]);
    assert!(!output.stderr.contains("with -g"), "{output}");
}

case!(a_glob_skips_the_marks_around_gos_code, ANYWHERE);
fn a_glob_skips_the_marks_around_gos_code(t: &Test) {
    let sites = t.bprobe(&format!("explain -x {GO_WITHOUT_DWARF} runtime.* --count")).records();
    let has = |name: &str| sites.iter().any(|site| site["probe"] == name);
    assert_eq!(["runtime.main", "runtime.text", "runtime.etext"].map(has), [true, false, false]);
}

case!(every_line_that_the_help_offers_works, ANYWHERE);
fn every_line_that_the_help_offers_works(t: &Test) {
    let explain = |point: &str| t.bprobe(&format!("explain -x {ROUGH} '{point}' before"));
    let refusal = explain("rough.cc;*forgotten*").status(2).output();
    let (_, offer) = refusal.stderr.split_once("it can be read at rough.cc:").expect("no offer");
    for line in offer.lines().next().unwrap().split(", ") {
        assert_eq!(explain(&format!("rough.cc:{line}")).records()[0]["values"][0]["status"], "ok");
    }
}
