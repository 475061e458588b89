//! Looking before probing: `list`, `lines`, `vars`, `type` and `explain --disasm`.

use std::fs;

use probe_tests::*;

use crate::samples::{DEPOT, PARCEL, depot_line, each};

case!(list_functions, ANYWHERE);
fn list_functions(t: &Test) {
    let names =
        |arguments| each(&t.bprobe(&format!("list -x {DEPOT} {arguments}")).records(), "name");
    assert_eq!(names("'load_*'"), json!(["load_crates", "load_pallets"]));
    assert_eq!(names("'restock*'"), json!(["restock", "restock_twice"]));
    assert_eq!(names("'stam*'"), json!([]));
    assert_eq!(names("'stam*' --inlines"), json!(["stamp"]));
}

case!(lines_count_their_sites, ANYWHERE);
fn lines_count_their_sites(t: &Test) {
    let first = depot_line("weighed");
    let lines = t.bprobe(&format!("lines -x {DEPOT} depot.c:{first}-{}", first + 1)).records();
    assert_eq!(each(&lines, "line"), json!([first, first + 1]));
    assert_eq!(each(&lines, "sites"), json!([1, 0]));
    assert_eq!(lines[1]["text"], "\t/* no code here */");

    let output = t.bprobe(&format!("lines -x {DEPOT} stamp")).output();
    assert!(output.lines_with("in stamp */")[0].contains(":2   3*"), "{output}");
}

case!(every_marked_line_can_be_probed_and_no_other, ANYWHERE);
fn every_marked_line_can_be_probed_and_no_other(t: &Test) {
    let lines = t.bprobe(&format!("lines -x {DEPOT} load_crates:1-12")).records();
    assert_eq!(lines.len(), 12);
    for line in lines {
        let explain = t.bprobe(&format!("explain -x {DEPOT} depot.c:{}", line["line"]));
        match line["sites"].as_u64() {
            Some(0) => explain.refused(&["no statement"]),
            _ => assert_eq!(line["sites"], explain.records().len(), "{line}"),
        }
    }
}

case!(sources_that_have_moved, ANYWHERE);
fn sources_that_have_moved(t: &Test) {
    fs::write(t.file("tiny.c"), "int main(void)\r\n{\r\n\treturn 0;\r\n}\r\n").unwrap();
    t.run("sh -c 'gcc -g tiny.c -o tiny && mkdir moved && mv tiny.c moved'");
    let texts = |options| {
        each(&t.bprobe(&format!("lines -x ./tiny tiny.c:3-3 {options}")).records(), "text")
    };
    assert_eq!(texts(""), json!([null]));
    assert_eq!(texts("-s moved"), json!(["\treturn 0;"]));
}

case!(vars_say_what_can_be_read, ANYWHERE);
fn vars_say_what_can_be_read(t: &Test) {
    let vars = t.bprobe(&format!("vars -x {PARCEL} 'fold;*folded*'")).records();
    assert_eq!(each(&vars, "name"), json!(["base", "limit", "tripled", "split", "lost"]));
    assert_eq!(each(&vars, "available"), json!([1, 1, 1, 1, 0]));
    assert_eq!(each(&vars, "scope"), json!(["parameter", "local", "local", "local", "local"]));
    assert_eq!(vars[3]["ctype"], "struct size");

    let vars = t.bprobe(&format!("vars -x {DEPOT} stamp")).records();
    assert_eq!(each(&vars, "sites"), json!([3]));
}

case!(the_layout_of_a_type, ANYWHERE);
fn the_layout_of_a_type(t: &Test) {
    let layout = |name| t.bprobe(&format!("type -x {PARCEL} '{name}'"));
    let seal = layout("struct seal").records();
    assert_eq!(each(&seal, "offset"), json!([0, 1]));
    assert_eq!(each(&seal, "size"), json!([1, 4]));

    let parcel = layout("parcel").records();
    let member = |name| parcel.iter().find(|member| member["name"] == name).unwrap();
    assert_eq!(member("floor")["bits"], 5);
    assert_eq!(member("district")["offset"], 26);
    layout("parcl").refused(&["did you mean `parcel`"]);
}

case!(the_disassembly_marks_the_site, ANYWHERE);
fn the_disassembly_marks_the_site(t: &Test) {
    let explain = |options| t.bprobe(&format!("explain -x {DEPOT} load_crates:4 {options}"));
    let sites = explain("").records();
    let output = explain("--disasm").output();
    let address = sites[0]["address"].as_str().unwrap();
    assert!(matches!(output.lines_with("=>")[..], [line] if line.contains(address)), "{output}");
    assert!(!output.lines_with(x86_or_arm64("call", "bl ")).is_empty(), "{output}");
}
