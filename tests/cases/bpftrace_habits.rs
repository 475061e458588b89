//! bpftrace's command line, and the ways in which it names a program's probes.

use std::fs;

use probe_tests::*;

use crate::programs::ORDERS;

const COUNTING: &str = "uprobe:./orders:place_order { @ = count(); }";

case!(a_script_needs_no_run, USER);
fn a_script_needs_no_run(t: &Test) {
    t.copy(&ORDERS, "orders");
    let output = t.bprobe(&format!("-q -e '{COUNTING}' -c './orders -n 4'")).output();
    output.shows(&["@: 4"]);
    assert_eq!(output.stderr, "");
    fs::write(t.file("count"), format!("#!{}\n{COUNTING}", binary().display())).unwrap();
    assert!(t.run("sh -c 'chmod +x count && ./count -- ./orders'").contains("@: 3"));
    t.bprobe("count -f json -c ./orders").output().shows(&[r#""type":"aggregate""#]);
    t.bprobe("--dry-run count -c ./orders").output().says(&["the script attaches to 1 site"]);
    t.bprobe("count -c ./orders -- ./orders").refused(&["two commands"]);
    t.bprobe("missing.bt").refused(&["`missing.bt` is no file"]);
}

case!(a_script_has_its_own_help, ANYWHERE);
fn a_script_has_its_own_help(t: &Test) {
    fs::write(t.file("a.bt"), r#"begin { print(getopt("depth", 3, "How deep")); }"#).unwrap();
    for line in ["a.bt -- --help", "run a.bt --help"] {
        t.bprobe(line).output().shows(&["--depth=NUMBER: How deep"]);
    }
}

case!(probes_are_listed_as_scripts_spell_them, ANYWHERE);
fn probes_are_listed_as_scripts_spell_them(t: &Test) {
    t.copy(&ORDERS, "orders");
    let listed = |line: &str| t.bprobe(line).output().stdout;
    let name = "uprobe:./orders:place_order\n";
    assert_eq!(listed("-l 'u:./orders:place_o*'"), name);
    assert_eq!(listed("-l '*:./orde*:place_o*'"), name);
    assert_eq!(listed(&format!("-l -e '{COUNTING}'")), name);
    let arguments = "    struct order *order\n    int quantity\n";
    assert_eq!(listed("-lv uprobe:./orders:place_order"), format!("{name}{arguments}"));
    assert_eq!(listed("-l 'interval:m*,iter:*vma'"), "interval:ms:\niter:task_vma\n");
    assert!(listed("-lv -x ./orders 'struct order'").contains("customer"));
    t.bprobe("-l 'uprobe:./orders:no_such*'").refused(&["no_such"]);
}

case!(a_uprobe_by_line_or_in_any_file_of_a_process, USER);
fn a_uprobe_by_line_or_in_any_file_of_a_process(t: &Test) {
    t.copy(&ORDERS, "orders");
    let source = include_str!("../fixtures/orders.c");
    let line = 1 + source.lines().position(|it| it.contains("place_order(&order")).unwrap();
    let text = format!(
        "uprobe:./orders@orders.c:{line} {{ @line = count(); }} uprobe:*:fflush {{ @any = count(); }}"
    );
    t.bprobe(&format!("-e '{text}' -c ./orders")).output().shows(&["@line: 3", "@any: 1"]);
    t.bprobe("-e 'uprobe:*:fflush {}'").refused(&["names no program"]);
}
