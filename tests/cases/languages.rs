//! Names and values of C++, Rust and Go, with and without optimisation.

use probe_tests::*;

fixture!(GARAGE, "garage", r#"g++ -O2 -g garage.cpp -o "$OUT""#);
fixture!(GARAGE_O0, "garage", r#"clang++ -O0 -g garage.cpp -o "$OUT""#);
fixture!(ORCHARD, "orchard", r#"rustc -O -g orchard.rs -o "$OUT""#);
fixture!(ORCHARD_O0, "orchard", r#"rustc -g orchard.rs -o "$OUT""#);
fixture!(HARBOUR, "harbour", r#"go build -o "$OUT" harbour.go"#);
fixture!(PREEMPTED, "preempted", r#"go build -o "$OUT" preempted.go"#);
fixture!(HARBOUR_O0, "harbour", r#"go build -gcflags='-N -l' -o "$OUT" harbour.go"#);
fixture!(CUSTOMS, "customs", r#"go build -o "$OUT" customs.go"#);
fixture!(CUSTOMS_O0, "customs", r#"go build -gcflags='-N -l' -o "$OUT" customs.go"#);
fixture!(BRIDGE, "bridge", r#"CGO_ENABLED=1 go build -o "$OUT" bridge.go"#);
fixture!(LETTERS, "letters", r#"rustc -O -g letters.rs -o "$OUT""#);
fixture!(LETTERS_O0, "letters", r#"rustc -g letters.rs -o "$OUT""#);

#[track_caller]
fn check(t: &Test, builds: [&Fixture; 2], arguments: &str, expected: Value) {
    for build in builds {
        assert_eq!(t.attach_to(build, "", arguments).trace().field("values"), expected, "{build}");
    }
}

case!(cpp, USER.on_arm64(&[GARAGE, GARAGE_O0]));
fn cpp(t: &Test) {
    let check = |arguments, expected| check(t, [&GARAGE, &GARAGE_O0], arguments, expected);
    check(
        "garage::Van::load this->wheels cargo",
        json!([{"wheels": 4, "cargo": 0}, {"wheels": 4, "cargo": 2}]),
    );
    check("_ZN6garage3Van4loadERKl sacks", json!([{"sacks": 30}]));
    check("garage::wash", json!([{"times": -1}, {"times": 5}]));
}

case!(rust, USER.on_arm64(&[ORCHARD, ORCHARD_O0]));
fn rust(t: &Test) {
    let check = |arguments, expected| check(t, [&ORCHARD, &ORCHARD_O0], arguments, expected);
    check(
        "orchard::trees::Tree::pick count self.apples who=picker.data_ptr[0..picker.length]:string",
        json!([{"count": 5, "apples": 50, "who": "ladder"}, {"count": 7, "apples": 45, "who": "ladder"}]),
    );
    check("'orchard.rs;*picked*' left", json!([{"left": 45}, {"left": 38}]));
    check("trees::water", json!([{"litres": -2}, {"litres": 300}]));
}

case!(go, USER.on_arm64(&[HARBOUR, HARBOUR_O0]));
fn go(t: &Test) {
    let check = |arguments, expected| check(t, [&HARBOUR, &HARBOUR_O0], arguments, expected);
    check(
        "'main.(*boat).moor' berth tide b.crew who=pilot.str[0..pilot.len]:string",
        json!([
            {"berth": 3, "tide": -1, "crew": 6, "who": "tug"},
            {"berth": 4, "tide": 2, "crew": 6, "who": "none"},
        ]),
    );
    check("'harbour.go;*mooring*' fee", json!([{"fee": 30}, {"fee": 40}]));
}

case!(a_go_function_that_grows_its_stack_fires_once, USER);
fn a_go_function_that_grows_its_stack_fires_once(t: &Test) {
    for point in ["main.dive", "main.dive:0", "'harbour.go;func dive*'"] {
        let trace = t.attach_to(&HARBOUR_O0, "", &format!("{point} depth")).trace();
        assert_eq!(trace.column("depth"), (0..=20).rev().collect::<Value>(), "{point}");
    }
}

case!(a_go_function_that_is_preempted_fires_once, USER.on_arm64(&[PREEMPTED]));
fn a_go_function_that_is_preempted_fires_once(t: &Test) {
    let trace = t.attach_to(&PREEMPTED, "", "main.tally --by amount").trace();
    assert_eq!((trace.counts(), &*trace.output.stdout), (json!([[[1], 2000]]), "2000\n"));

    // Whether a signal lands there is up to chance, so the probe's place is checked too.
    let site = &t.bprobe(&format!("explain -x {PREEMPTED} main.tally")).records()[0];
    let reason = site["moved"]["reason"].as_str().unwrap_or_default();
    assert_eq!(reason.contains("preemption"), x86_or_arm64(false, true), "{site}");
}

case!(an_optimised_go_entry_is_before_its_bounds_checks, USER);
fn an_optimised_go_entry_is_before_its_bounds_checks(t: &Test) {
    let trace = t.attach_to(&HARBOUR, "", "main.dive depth").trace();
    assert_eq!(trace.column("depth"), (0..=20).rev().collect::<Value>());
}

case!(go_and_rust_strings_convert_to_their_text, USER);
fn go_and_rust_strings_convert_to_their_text(t: &Test) {
    let go = json!([{"pilot": "tug"}, {"pilot": "none"}]);
    check(t, [&HARBOUR, &HARBOUR_O0], "'main.(*boat).moor' pilot:string", go);
    let rust = json!([{"picker": "ladder"}, {"picker": "ladder"}]);
    check(t, [&ORCHARD, &ORCHARD_O0], "Tree::pick picker:string", rust);
}

case!(go_package_variables, USER);
fn go_package_variables(t: &Test) {
    let totals = json!([{"total": 0}, {"total": 68}]);
    check(t, [&HARBOUR, &HARBOUR_O0], "'main.(*boat).moor' main.total", totals);
}

case!(go_and_rust_strings_show_and_compare_as_text, USER);
fn go_and_rust_strings_show_and_compare_as_text(t: &Test) {
    let probe = r#"'main.(*boat).moor' pilot boat=*b --if 'pilot == "tug"'"#;
    let go = json!([{"pilot": "tug", "boat": {"name": "ferry", "crew": 6}}]);
    check(t, [&HARBOUR, &HARBOUR_O0], probe, go);
    let trace = t.attach_to(&ORCHARD, "", "Tree::pick --by picker").trace();
    assert_eq!(trace.counts(), json!([[["ladder"], 2]]));
}

case!(go_dwarf_that_does_not_add_up, USER);
fn go_dwarf_that_does_not_add_up(t: &Test) {
    let check = |arguments, expected| check(t, [&CUSTOMS, &CUSTOMS_O0], arguments, expected);
    check("main.duty%return '$retval'", json!([{"retval": {"r0": 25, "r1": true}}]));
    check("main.inspect c", json!([{"c": {"sealed": true, "weight": 1200, "row": 7}}]));
    // The unnamed parameter takes the first register, and DWARF doesn't list it.
    let form = &t.attach_to(&CUSTOMS, "", "main.file").trace().column("f")[0];
    assert!(form.is_null() || form["a"] == 1, "{form}");
}

case!(rust_parameters_passed_by_address, USER);
fn rust_parameters_passed_by_address(t: &Test) {
    check(t, [&LETTERS, &LETTERS_O0], "letters::post stamps", json!([{"stamps": 2}]));
    let zip =
        |build| t.attach_to(build, "", "letters::route").trace().column("to")[0]["zip"].clone();
    assert_eq!(zip(&LETTERS_O0), 10);
    assert!([json!(10), Value::Null].contains(&zip(&LETTERS)));
}

case!(a_c_function_in_a_go_program_keeps_its_entry_values, USER);
fn a_c_function_in_a_go_program_keeps_its_entry_values(t: &Test) {
    let trace = t.attach_to(&BRIDGE, "", "toll%return axles '$retval'").trace();
    assert_eq!(trace.field("values"), json!([{"axles": 4, "retval": 12}]));
}
