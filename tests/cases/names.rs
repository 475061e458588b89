//! Functions, variables and types by the names that C++, Rust and Go programmers write.

use probe_tests::*;

fixture!(TARIFF, "tariff", r#"g++ -std=c++20 -O2 -fno-ipa-cp -fno-ipa-sra -g tariff.cc -o "$OUT""#);
fixture!(TARIFF_CLANG, "tariff", r#"clang++ -std=c++20 -O1 -g -fuse-ld=lld tariff.cc -o "$OUT""#);
fixture!(TARIFF_BARE, "tariff", r#"g++ -std=c++20 tariff.cc -o "$OUT""#);
fixture!(PLOTS, "plots", r#"rustc --edition 2024 -g plots.rs -o "$OUT""#);
fixture!(
    PLOTS_V0,
    "plots",
    r#"rustc --edition 2024 -O -g -C symbol-mangling-version=v0 plots.rs -o "$OUT""#
);
fixture!(CRATES, "crates", r#"go build -o "$OUT" crates.go"#);
fixture!(CRATES_O0, "crates", r#"go build -gcflags='-N -l' -o "$OUT" crates.go"#);
fixture!(CRATES_BARE, "crates", r#"go build -ldflags=-w -o "$OUT" crates.go"#);
fixture!(FAILURES, "failures", r#"gcc -O2 -g -pthread failures.c -o "$OUT""#);
fixture!(FAILURES_BARE, "failures", r#"gcc -O2 -no-pie -pthread failures.c -o "$OUT""#);
fixture!(FAILURES_STATIC, "failures", r#"gcc -O2 -static -pthread failures.c -o "$OUT""#);
fixture!(FAILURES_MUSL, "failures", r#"musl-gcc -O2 failures.c -o "$OUT""#);
fixture!(FAILURES_STATIC_MUSL, "failures", r#"musl-gcc -O2 -static failures.c -o "$OUT""#);

/// Each call in the fixtures has an `n` of its own.
#[track_caller]
fn check_calls(t: &Test, builds: &[&Fixture], points: &[(&str, &[i64])]) {
    for build in builds {
        for (point, calls) in points {
            let trace = t.attach_to(build, "", &format!("'{point}' n")).trace();
            assert_eq!(trace.column("n"), json!(calls), "{point} in {build}");
        }
    }
}

fn explain<'a>(t: &'a Test, build: &Fixture, arguments: &str) -> Run<'a> {
    t.bprobe(&format!("explain -x {build} {arguments}"))
}

case!(a_signature_picks_an_overload, USER);
fn a_signature_picks_an_overload(t: &Test) {
    let points: [(_, &[_]); 9] = [
        ("price(int)", &[1]),
        ("tariff::price(int n, const char *unit)", &[2]),
        ("price(int, const std::string &)", &[3]),
        ("price(int, Zone)", &[4]),
        ("price(int, uint16_t)%return", &[4]),
        ("Meter::read(int)", &[5]),
        ("Meter::read(int) const%return", &[6]),
        ("note(int, tariff::Meter const*)", &[8]),
        ("tariff::*(int, char const*)", &[2]),
    ];
    check_calls(t, &[&TARIFF, &TARIFF_CLANG], &points);
    // Its symbol has an abbreviation in place of the class's name.
    let sites =
        t.bprobe("explain -x libstdc++ 'ostream::ostream(basic_streambuf<char> *)'").records();
    assert!(sites[0]["symbol"].as_str().is_some_and(|it| it.starts_with("_ZNSoC")), "{sites:?}");
    let bare = t.attach_to(&TARIFF_BARE, "", "'price(int, const char *)' n=$arg1:s32").trace();
    assert_eq!(bare.column("n"), json!([2]));
}

case!(overloads_have_labels, USER);
fn overloads_have_labels(t: &Test) {
    let trace = t.attach_to(&TARIFF, "", "price $probe $label").trace();
    let labels = json!([
        "price(int)",
        "price(int, char const*)",
        "price(int, std::string const&)",
        "price(int, unsigned short)"
    ]);
    assert_eq!((trace.field("label"), trace.column("label")), (labels.clone(), labels));
    let as_typed = json!(["price", "price", "price", "price"]);
    assert_eq!((trace.field("probe"), trace.column("probe")), (as_typed.clone(), as_typed));
    let text = t.attach_to(&TARIFF, "", "Meter::read%return n").output();
    assert!(text.stdout.contains(" Meter::read(int) const%return n=6"), "{}", text.stdout);
    assert_eq!(t.attach_to(&TARIFF, "", "bill").trace().field("label"), json!([null]));
}

case!(lambdas_go_by_their_function, USER);
fn lambdas_go_by_their_function(t: &Test) {
    let points: [(_, &[_]); 3] = [
        ("bill::{lambda}", &[21, 20]),
        ("tariff::bill(int)::{lambda#1}", &[20]),
        ("bill::{lambda#2}", &[21]),
    ];
    // For arm64, gcc gives the inlined lambda's `n` no location.
    check_calls(t, x86_or_arm64::<&[_]>(&[&TARIFF, &TARIFF_CLANG], &[&TARIFF_CLANG]), &points);
    for build in [&TARIFF, &TARIFF_BARE] {
        assert_eq!(t.attach_to(build, "", "bill::{lambda}").trace().events().len(), 2);
    }
}

case!(rust_methods_and_closures, USER);
fn rust_methods_and_closures(t: &Test) {
    let points: [(_, &[_]); 6] = [
        ("Field::area", &[1]),
        ("<Strip as Plot>::area", &[2]),
        ("Plot::area", &[1, 2]),
        ("survey::{{closure}}", &[3, 4]),
        ("survey::{closure#0}", &[3]),
        ("plots::survey::{closure#1}", &[4]),
    ];
    check_calls(t, &[&PLOTS, &PLOTS_V0], &points);
}

case!(go_functions_fire_once_a_call, USER);
fn go_functions_fire_once_a_call(t: &Test) {
    let points: [(_, &[_]); 6] = [
        ("main.pack", &[1, 2]),
        ("main.pack[...]%return", &[1, 2]),
        ("main.(*shelf).put", &[3, 4]),
        ("main.shelf.put", &[3, 4]),
        ("main.crate.area", &[5]),
        ("main.adder.func1", &[0, 1]),
    ];
    check_calls(t, &[&CRATES, &CRATES_O0], &points);
    for point in ["'list.(*List).PushBack'", "list.List.PushBack"] {
        assert_eq!(t.attach_to(&CRATES_O0, "", &format!("{point} $tid")).trace().events().len(), 1);
    }
}

case!(a_dictionary_is_no_parameter, USER);
fn a_dictionary_is_no_parameter(t: &Test) {
    for build in [&CRATES, &CRATES_O0] {
        let trace = t.attach_to(build, "", "main.pack%return item $arg2 $retval").trace();
        let expected = json!([
            {"item": "fig", "arg2": 1, "retval": "fig"},
            {"item": 7, "arg2": 2, "retval": 7},
        ]);
        assert_eq!(trace.field("values"), expected, "{build}");
        let trace = t.attach_to(build, "", "main.shelf.put item").trace();
        assert_eq!(trace.column("item"), json!([8, "jam"]), "{build}");
    }
}

case!(go_variables_and_types, USER);
fn go_variables_and_types(t: &Test) {
    let values = "a='*(main.crate *)p' b='(*main.crate)(p).height' c='(*crate)(p).width' \
        d='sizeof(main.crate)' e='sizeof(list.Element)' packed f=hex.ErrLength.text \
        g=encoding::hex.ErrLength.text";
    let trace = t.attach_to(&CRATES, "", &format!("main.weigh {values}")).trace();
    let text = "encoding/hex: odd length hex string";
    let expected = json!([{
        "a": {"width": 3, "height": 4}, "b": 4, "c": 3, "d": 16, "e": 40, "packed": 8,
        "f": text, "g": text,
    }]);
    assert_eq!(trace.field("values"), expected);
}

case!(scripts_take_the_same_names, USER);
fn scripts_take_the_same_names(t: &Test) {
    let printed = |build: &Fixture, point: &str, values: &str| {
        let script = format!(r#"uprobe:{build}:{point} {{ print(({values})); }}"#);
        t.bprobe(&format!("run -e '{script}' -- {build}")).output().stdout.trim().to_owned()
    };
    assert_eq!(printed(&TARIFF, r#""price(int, const char *)""#, "n"), "2");
    assert_eq!(printed(&PLOTS, r#""<Field as Plot>::area""#, "n"), "1");
    assert_eq!(printed(&FAILURES, "failed", "errno"), "9\n2");
    let values = "((main.crate *)p)->width, (*main.crate)(p).height, sizeof(main.crate), goid";
    assert_eq!(printed(&CRATES, "main.weigh", values), "(3, 4, 16, 1)");
}

case!(a_near_miss_suggests_the_name, ANYWHERE);
fn a_near_miss_suggests_the_name(t: &Test) {
    for (build, arguments, meant) in [
        (&TARIFF, "'price(long)'", "`price(int, std::string const&)`"),
        (&TARIFF, "Metre::read", "`tariff::Meter::read`"),
        (&TARIFF, "bill::lambda", "`bill::{lambda}`"),
        (&PLOTS, "Feild::area", "`<plots::Field as plots::Plot>::area`"),
        (&PLOTS, "Field::aera", "`Field::area`"),
        (&CRATES, "main.pakc", "`main.pack`"),
        (&CRATES, "'main.pack[int8]'", "`main.pack`"),
        (&CRATES, "put", "`main.(*shelf).put`"),
        (&CRATES, "main.pack itme.len", "`item`"),
        (&CRATES, "main.weigh hex.ErrLenght", "`hex.ErrLength`"),
        (&CRATES, "main.weigh '*(list.Elment *)p'", "`list.Element`"),
    ] {
        explain(t, build, arguments).refused(&[meant]);
    }
}

case!(a_future_is_returned_before_the_work, USER);
fn a_future_is_returned_before_the_work(t: &Test) {
    for (build, function, body, runs) in [
        // gcc's ramp function runs it once, up to the first suspension.
        (&TARIFF, "collect", "collect::{resume}", 3),
        (&TARIFF_CLANG, "collect", "collect::{resume}", 2),
        (&TARIFF_BARE, "collect", "collect::{resume}", 3),
        (&PLOTS, "plots::register", "plots::register::{{closure}}", 1),
        (&PLOTS_V0, "plots::register", "plots::register::{{closure}}", 1),
    ] {
        let output = t.attach_to(build, "", &format!("{function} --latency")).output();
        output.says(&["making the future", &format!("`{body}` does the work")]);
        let trace = t.attach_to(build, "", &format!("{body} $tid")).trace();
        assert_eq!(trace.events().len(), runs, "{build}");
    }
    let plain = t.attach_to(&PLOTS, "", "survey --latency").output();
    assert!(!plain.stderr.contains("future"), "{}", plain.stderr);
}

case!(errno_is_the_threads, USER.only(Backend::Bpf));
fn errno_is_the_threads(t: &Test) {
    for build in
        [&FAILURES, &FAILURES_BARE, &FAILURES_STATIC, &FAILURES_MUSL, &FAILURES_STATIC_MUSL]
    {
        let errno =
            |point| t.attach_to(build, "", &format!("{point} errno")).trace().column("errno");
        assert_eq!(errno("failed"), json!([9, 2]), "{build}");
        assert_eq!(errno("open_missing%return"), json!([2]), "{build}");
    }
    for build in [&FAILURES, &FAILURES_MUSL] {
        let in_libc = t.attach("-x libc pthread_join errno").command(&build.to_string()).trace();
        assert_eq!(in_libc.column("errno"), json!([2]), "{build}");
    }
    let text = t.attach_to(&FAILURES, "", "shadowed own=errno $errno").output();
    assert!(text.stdout.contains("own=31 errno=2 (ENOENT)"), "{}", text.stdout);
}

case!(goid_is_what_a_traceback_says, USER);
fn goid_is_what_a_traceback_says(t: &Test) {
    for build in [&CRATES, &CRATES_BARE] {
        let trace = t.attach_to(build, "", "main.report $arg1 $goid").trace();
        let ids = trace.column("goid");
        assert!(ids[0] == 1 && ids[1].as_u64() > Some(1), "{ids}");
        assert_eq!(ids, trace.column("arg1"), "{build}");
    }
    explain(t, &FAILURES, "failed $goid").refused(&["Go program"]);
}

case!(data_has_symbols, USER);
fn data_has_symbols(t: &Test) {
    let values = "a='&rates[1]:symbol' b=rate:symbol c='*(void **)meter:symbol' d=meter:symbol";
    for build in [&TARIFF, &TARIFF_CLANG] {
        let seen = t.attach_to(build, "", &format!("inspect {values}")).trace();
        let named = json!([seen.column("a")[0], seen.column("b")[0], seen.column("c")[0]]);
        let expected =
            ["tariff::rates+0x4", "tariff::unused_rates+0x3e80", "vtable for tariff::Meter+0x10"];
        assert_eq!(named, json!(expected), "{build}");
        assert!(seen.column("d")[0].as_str().is_some_and(|on_stack| on_stack.starts_with("0x")));
    }
    let vtables = t.attach_to(&PLOTS, "", "measure plot.vtable:symbol").trace().column("vtable");
    assert_eq!(vtables[0], "vtable for <plots::Field as plots::Plot>");
}

case!(a_globs_return_is_told_from_its_entry, USER);
fn a_globs_return_is_told_from_its_entry(t: &Test) {
    let probes = "-e 'weig?' -e 'weig?%return' --count --by '$label'";
    let trace = t.attach_to(&crate::aggregates::TALLY, "7", probes).trace();
    assert_eq!(trace.counts(), json!([[["weigh"], 7], [["weigh%return"], 7]]));
}
