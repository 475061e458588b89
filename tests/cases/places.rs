//! Where probes go: every form of point, and the points that are refused.

use std::fs;

use probe_tests::*;

use crate::programs::SENDER;
use crate::samples::{DEPOT, DEPOT_CLANG, DEPOTS, METERED, depot_line};

/// Traces one value at a point, in every build of depot.
#[track_caller]
fn check(t: &Test, point: &str, value: &str, expected: Value) {
    for build in DEPOTS {
        let trace = t.attach_to(build, "", &format!("'{point}' 'seen={value}'")).trace();
        assert_eq!(trace.column("seen"), expected, "{point} in {build}");
    }
}

fn in_library(t: &Test, arguments: &str) -> Trace {
    t.attach(&format!("-x libmeter {arguments}")).command(&METERED.to_string()).trace()
}

fn explain<'a>(t: &'a Test, arguments: &str) -> Run<'a> {
    t.bprobe(&format!("explain -x {DEPOT} {arguments}"))
}

/// The address of one of depot's functions, as `nm` prints it.
#[track_caller]
fn address_of(t: &Test, symbol: &str) -> u64 {
    let symbols = t.run(&format!("nm {DEPOT}"));
    let line = symbols.lines().find(|line| line.ends_with(&format!(" {symbol}")));
    let line = line.unwrap_or_else(|| panic!("the compiler made no {symbol}"));
    u64::from_str_radix(&line[..16], 16).unwrap()
}

case!(statics_of_one_name, USER);
fn statics_of_one_name(t: &Test) {
    check(t, "audit", "unit", json!([1, 2]));
    check(t, "audit@annex.c", "unit", json!([2]));
}

case!(a_glob_keeps_to_its_file, USER);
fn a_glob_keeps_to_its_file(t: &Test) {
    check(t, "aud*@annex.c", "unit", json!([2]));
    explain(t, "aud*@nowhere.c").refused(&["there are:", "annex.c"]);
    explain(t, "mai*@annex.c").refused(&["the version or the file `annex.c`"]);
    explain(t, "zzz*@annex.c").refused(&["no function", "matches"]);
}

case!(every_inlined_copy, USER);
fn every_inlined_copy(t: &Test) {
    check(t, "stamp", "serial", json!([5, 10, 11]));
    check(t, "stamp:2", "serial", json!([5, 10, 11]));
    explain(t, "stamp --no-inlines").refused(&["only in inlined copies"]);
}

case!(inlined_copies_have_no_cap, USER);
fn inlined_copies_have_no_cap(t: &Test) {
    let calls: String = (0..300).map(|number| format!("put({number});\n")).collect();
    let source = format!(
        "volatile int last;
         static inline __attribute__((always_inline)) void put(int number) {{ last = number; }}
         int main(void) {{ {calls} }}"
    );
    fs::write(t.file("many.c"), source).unwrap();
    t.run("gcc -O2 -g many.c -o many");
    let trace = t.attach("-x ./many put number").command("./many").trace();
    assert_eq!(trace.column("number"), (0..300).collect::<Value>());
}

case!(a_clone_with_other_registers, USER);
fn a_clone_with_other_registers(t: &Test) {
    address_of(t, "charge.constprop.0");
    check(t, "charge", "amount * 10 + rate", json!([413, 513]));
}

case!(a_split_function_fires_once_a_call, USER);
fn a_split_function_fires_once_a_call(t: &Test) {
    address_of(t, "restock.part.0");
    check(t, "restock", "missing", json!([1, 0]));
}

case!(a_cold_part_is_no_entry, USER.x86_only());
fn a_cold_part_is_no_entry(t: &Test) {
    address_of(t, "inspect.cold");
    check(t, "inspect", "damage", json!([1, 9]));
}

case!(a_first_instruction_that_heads_a_loop, USER);
fn a_first_instruction_that_heads_a_loop(t: &Test) {
    check(t, "drain", "*level", json!([4]));
}

case!(lines_by_number, USER);
fn lines_by_number(t: &Test) {
    let line = depot_line("in the loop");
    check(t, &format!("depot.c:{line}"), "aisle", json!([100, 101, 102]));
    check(t, "load_crates:4", "weight", json!([75]));
    check(t, "load_crates:0", "crates", json!([3]));
    assert_eq!(explain(t, &format!("fixtures/depot.c:{line}")).records()[0]["line"], line);
    explain(t, &format!("pot.c:{line}")).refused(&["pot.c"]);
}

case!(lines_by_text, USER);
fn lines_by_text(t: &Test) {
    check(t, "load_crates;record( aisle );*", "crate", json!([0, 1, 2]));
    check(t, "depot.c;*weighed*", "weight", json!([75]));
    check(t, "load_crates;int weight*%next", "weight", json!([75]));
    explain(t, "'depot.c;*unwritten*'").refused(&["no line with code matches"]);
}

case!(the_next_line, USER);
fn the_next_line(t: &Test) {
    let point = format!("depot.c:{}%next", depot_line("weigh"));
    check(t, &point, "weight", json!([75]));
    assert_eq!(explain(t, &point).records()[0]["line"], depot_line("weighed"));
}

case!(addresses_and_offsets, USER);
fn addresses_and_offsets(t: &Test) {
    for point in [format!("{:#x}", address_of(t, "load_crates")), "load_crates+0".to_owned()] {
        let trace = t.attach_to(&DEPOT, "", &format!("{point} crates")).trace();
        assert_eq!(trace.column("crates"), json!([3]), "{point}");
    }
}

case!(globs_take_inlined_copies_only_when_asked, USER);
fn globs_take_inlined_copies_only_when_asked(t: &Test) {
    let probes = |arguments| t.attach_to(&DEPOT, "", arguments).trace().field("probe");
    assert_eq!(probes("'load_*'"), json!(["load_crates", "load_pallets"]));
    assert_eq!(probes("'stam?' --inlines"), json!(["stamp", "stamp", "stamp"]));
    explain(t, "'stam?'").refused(&["stamp"]);
}

case!(probes_from_options_and_a_file, USER);
fn probes_from_options_and_a_file(t: &Test) {
    let list = "\u{feff}# Saved on Windows\r\n\r\nload_crates 'n=crates + 1'\r\n";
    fs::write(t.file("my probes"), list).unwrap();
    let trace = t.attach_to(&DEPOT, "", "-e 'audit n=unit' -f 'my probes'").trace();
    assert_eq!(trace.column("n"), json!([1, 2, 4]));
}

case!(symbol_versions, USER);
fn symbol_versions(t: &Test) {
    assert_eq!(in_library(t, "measure").column("length"), json!([1, 2]));
    assert_eq!(in_library(t, "measure@METER_1").column("length"), json!([1]));
    assert_eq!(in_library(t, "measure@@METER_2").column("length"), json!([2]));
    assert_eq!(in_library(t, "meas*@METER_1").column("length"), json!([1]));
}

case!(an_ifunc_is_the_function_and_not_its_resolver, USER);
fn an_ifunc_is_the_function_and_not_its_resolver(t: &Test) {
    let trace = in_library(t, "scale factor");
    assert_eq!(trace.column("factor"), json!([6, 7]));
    assert_eq!(trace.start()["sites"].as_array().unwrap().len(), 2);
}

case!(two_names_of_one_address_fire_once, USER);
fn two_names_of_one_address_fire_once(t: &Test) {
    for point in ["tock", "'t?ck'"] {
        assert_eq!(in_library(t, point).column("step"), json!([1, 1, 20, 20, 3, 3]), "{point}");
    }
}

case!(a_library_by_name, USER);
fn a_library_by_name(t: &Test) {
    let run = t.attach(r#"-x libc getenv name --if 'startswith(name, "NO_SUCH")'"#);
    let trace = run.command(&METERED.to_string()).trace();
    assert_eq!(trace.column("name"), json!(["NO_SUCH_SETTING"]));
}

case!(a_line_without_code_names_its_neighbours, ANYWHERE);
fn a_line_without_code_names_its_neighbours(t: &Test) {
    let point = |offset| format!("depot.c:{}", depot_line("weighed") + offset);
    explain(t, &point(1)).refused(&["no statement", &point(0), &point(2)]);
}

case!(the_middle_of_an_instruction_is_refused, ANYWHERE);
fn the_middle_of_an_instruction_is_refused(t: &Test) {
    // The function is an instruction of several bytes and a return.
    let start = address_of(t, "open_vault");
    for point in ["open_vault+1".to_owned(), format!("{:#x}", start + 1)] {
        explain(t, &point).refused(&["middle of an instruction", &format!("{start:#x}")]);
    }
}

case!(code_that_the_linker_dropped_is_no_place, ANYWHERE);
fn code_that_the_linker_dropped_is_no_place(t: &Test) {
    for build in [&DEPOT, &DEPOT_CLANG] {
        for point in ["never_called".to_owned(), format!("depot.c:{}", depot_line("dropped"))] {
            t.bprobe(&format!("explain -x {build} {point}")).refused(&[&point]);
        }
    }
}

case!(
    a_kernel_line_and_an_inlined_function,
    KERNEL.with(&[Feature::KernelDwarf]).on_arm64(&[SENDER])
);
fn a_kernel_line_and_an_inlined_function(t: &Test) {
    // The line is the one after the call that sets `ret`.
    let run =
        t.attach("-e 'tcp_mark_push skb->len' -e 'tcp_sendmsg:6 ret init_uts_ns.name.sysname'");
    let trace = run.command(&format!("{SENDER} 700")).trace();
    assert_eq!(trace.field("values"), json!([{"len": 700}, {"ret": 700, "sysname": "Linux"}]));
    let site = trace.field("site")[0].as_u64().unwrap() as usize;
    assert!(trace.start()["sites"][site]["inlined_in"].is_string(), "{}", trace.start());
}

case!(a_module_and_its_global, KERNEL.with(&[Feature::KernelDwarf, Feature::Modules]).alone());
fn a_module_and_its_global(t: &Test) {
    t.run("sh -c 'modprobe -r dummy && modprobe --ignore-install dummy numdummies=2'");
    let run = t.attach("-m dummy dummy_change_carrier dev->name new_carrier numdummies");
    let trace = run.command("ip link set dummy1 carrier off").trace();
    t.run("modprobe -r dummy");
    assert_eq!(
        trace.field("values"),
        json!([{"name": "dummy1", "new_carrier": false, "numdummies": 2}])
    );
}
