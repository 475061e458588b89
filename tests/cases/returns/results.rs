//! Rust's results and parameters by its calling convention, and `$failed` in every language.

use probe_tests::*;

fixture!(SIGNATURES_O0, "signatures", r#"rustc --edition 2021 -g signatures.rs -o "$OUT""#);
fixture!(SIGNATURES, "signatures", r#"rustc --edition 2021 -g -O signatures.rs -o "$OUT""#);
// Without its source, only the code tells which functions are `extern "C"`.
fixture!(
    SIGNATURES_LTO,
    "signatures",
    r#"rustc --edition 2021 -g -O -Clto --remap-path-prefix "$PWD=/gone" signatures.rs -o "$OUT""#
);
fixture!(OUTCOMES, "outcomes", r#"g++ -std=c++17 -O2 -g outcomes.cc -o "$OUT""#);
fixture!(OUTCOMES_BARE, "outcomes", r#"g++ -std=c++17 -O2 outcomes.cc -o "$OUT""#);
fixture!(OUTCOMES_GO, "outcomes", r#"go build -o "$OUT" outcomes.go"#);

static RUST: [&Fixture; 3] = [&SIGNATURES_O0, &SIGNATURES, &SIGNATURES_LTO];

case!(
    rust_results_of_every_kind,
    USER.only(Backend::Bpf).on_arm64(&[SIGNATURES_O0, SIGNATURES, SIGNATURES_LTO])
);
fn rust_results_of_every_kind(t: &Test) {
    // On arm64, C passes a float and an integer in another way, and nothing tells the convention.
    let mixed =
        if cfg!(target_arch = "aarch64") { json!(null) } else { json!({"0": null, "1": 11}) };
    let expected = json!([
        -2, {"0": 3, "1": 4}, {"Some": 5}, "None", "six", {"Area": 7}, {"Err": 8},
        "nine", [10, -10], mixed, {"x": 12, "y": 13}, {"x": 14, "y": 15, "z": 16},
        {"x": 11, "y": 12}, {"x": 11, "y": 2, "z": 3},
    ]);
    for build in RUST {
        let points = "-e '*::give_*%return retval' -e '*::foreign_*[we]%return retval'";
        let results = t.attach_to(build, "", points).trace().column("retval");
        assert_eq!(results, expected, "{build}");
    }
}

case!(half_a_rust_result_is_not_taken_for_the_whole, USER);
fn half_a_rust_result_is_not_taken_for_the_whole(t: &Test) {
    let results = |build| t.attach_to(build, "", "*halved*%return").trace().column("retval");
    assert_eq!(results(&SIGNATURES_O0), json!([{"0": 20, "1": 21}, {"0": 20, "1": 21}]));
    assert_eq!(results(&SIGNATURES), json!([null, null]));
    assert_eq!(results(&SIGNATURES_LTO), json!([null, null]));
}

case!(rust_parameters_on_the_stack, USER);
fn rust_parameters_on_the_stack(t: &Test) {
    for build in RUST {
        let trace = t.attach_to(build, "", "-e 'relay name sizes' -e 'crowded name sizes'").trace();
        assert_eq!(trace.column("name"), json!(["ann", "ann"]), "{build}");
        assert_eq!(trace.column("sizes"), json!([[7, 8], [7, 8]]), "{build}");
        let trace = t.attach_to(build, "", "foreign_crowded last").trace();
        assert_eq!(trace.column("last"), json!([{"0": [4, 5, 6]}]), "{build}");
    }
}

case!(failed_goes_by_the_type_of_the_result, USER.only(Backend::Bpf));
fn failed_goes_by_the_type_of_the_result(t: &Test) {
    let failed = |build, point: &str| {
        t.attach_to(build, "", &format!("{point}%return '$failed'")).trace().column("failed")
    };
    assert_eq!(failed(&OUTCOMES, "try_*"), json!([false, true].repeat(9)));
    assert_eq!(failed(&OUTCOMES_GO, "main.try*"), json!([[false; 3], [true; 3]].concat()));
    for build in RUST {
        assert_eq!(failed(build, "signatures::parse"), json!([false, true]), "{build}");
        assert_eq!(failed(build, "signatures::find"), json!([true, false]), "{build}");
    }
}

case!(failed_is_refused_where_it_has_no_meaning, ANYWHERE);
fn failed_is_refused_where_it_has_no_meaning(t: &Test) {
    for (build, point, reason) in [
        (&OUTCOMES, "count%return", "its result is `unsigned int`"),
        (&OUTCOMES, "refer%return", "its result is `int &`"),
        (&OUTCOMES, "note%return", "returns nothing"),
        (&OUTCOMES, "try_flag", "only at a return"),
        (&OUTCOMES_BARE, "try_number%return", "needs the type"),
        (&OUTCOMES_GO, "main.divide%return", "its last result is `int`"),
        (&SIGNATURES, "give_tuple%return", "(u8, u32)"),
    ] {
        t.bprobe(&format!("explain -x {build} {point} '$failed'")).refused(&[reason]);
    }
}

case!(failed_in_a_script_yields_to_a_variable, USER);
fn failed_in_a_script_yields_to_a_variable(t: &Test) {
    let script = format!(
        r#"uretprobe:{OUTCOMES}:try_number /failed/ {{ printf("number %d\n", (int32)retval); }}
           uretprobe:{OUTCOMES}:note {{ printf("note %d\n", failed); }}"#
    );
    let output = t.bprobe(&format!("run -e '{script}'")).command(&OUTCOMES.to_string()).output();
    assert!(output.stdout.contains("number -2\nnote 1\nnote 0\n"), "{output}");
    assert!(!output.stdout.contains("number 0"), "{output}");
}

case!(failed_knows_an_err_ptr, KERNEL.only(Backend::Bpf).with(&[Feature::KernelDwarf]));
fn failed_knows_an_err_ptr(t: &Test) {
    let run = t.attach("do_filp_open%return 'name=pathname->name' '$failed'");
    let trace = run.command("grep -qs x /no/such /proc/version").trace();
    let failed = |name: &str| {
        let own = trace.events().into_iter().find(|event| event["values"]["name"] == name);
        own.map(|event| event["values"]["failed"].clone())
    };
    assert_eq!(
        [failed("/no/such"), failed("/proc/version")],
        [Some(json!(true)), Some(json!(false))]
    );
}
