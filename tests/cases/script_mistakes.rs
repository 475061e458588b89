//! `bprobe run`: what is refused, and in which words.

use std::fs;

use probe_tests::*;

use crate::scripts::script;

case!(what_scripts_lack_is_named, ANYWHERE);
fn what_scripts_lack_is_named(t: &Test) {
    let mistakes = [
        ("let $w: int8 = 1; $w = 300;", "`$w` is an `int8`, which can't hold 300"),
        ("$x = 1; print(&$x);", "no address"),
        (r#"print(cgroup_path(cgroup, "memory"));"#, "`unified` hierarchy"),
        ("print(strcontains(comm, comm));", "strcontains() looks only"),
        ("@ = tseries(1, 1s, 5);", "support tseries()"),
        ("print(len(ustack));", "len() only for a whole map"),
        ("print(args);", "`args` needs a member"),
        (r#"$x = 1; $x = "a";"#, "holds an `integer`, and this is a `string`"),
        (r#"printf("%d %d", 1);"#, "takes 2 values, but gets 1"),
        (r#"printf("%d");"#, "takes 1 value, but gets 0"),
    ];
    for (action, words) in mistakes {
        script(t, "", &format!("ORDER {{ {action} }}")).refused(&[words]);
    }
}

case!(an_argument_that_is_no_number_is_shown, ANYWHERE);
fn an_argument_that_is_no_number_is_shown(t: &Test) {
    for text in ["begin { print($1 + 1); }", "begin /pid == $1/ { }", "begin { @ = sum($1); }"] {
        script(t, "abc", text).refused(&["a number is needed", "`abc`"]);
    }
}

case!(flags_of_bpftrace_get_advice, ANYWHERE);
fn flags_of_bpftrace_get_advice(t: &Test) {
    t.bprobe("run -e 'begin { }' -c 'ls -l'").refused(&["`-- ls -l`"]);
    t.bprobe("run -f json -e 'begin { }'").refused(&["`--format json`"]);
    t.bprobe("run -qe 'begin { }'").refused(&["`-q`", "stderr"]);
    t.bprobe("run -l 'kprobe:tcp*'").refused(&["`bprobe list`"]);
}

case!(scripts_and_imports_must_be_utf8, ANYWHERE);
fn scripts_and_imports_must_be_utf8(t: &Test) {
    fs::write(t.file("latin.bt"), b"begin { print(\"caf\xe9\"); }").unwrap();
    t.bprobe("run latin.bt").refused(&["latin.bt is not UTF-8"]);
    script(t, "", r#"import "latin";"#).refused(&["latin.bt is not UTF-8"]);
}
