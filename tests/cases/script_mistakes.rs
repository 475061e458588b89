//! `bprobe run`: what is refused, and in which words.

use std::fs;

use probe_tests::*;

use crate::scripts::script;

case!(what_scripts_lack_is_named, ANYWHERE);
fn what_scripts_lack_is_named(t: &Test) {
    let mistakes = [
        ("let $w: int8 = 1; $w = 300;", "`$w` is an `int8`, which can't hold 300"),
        ("$x = 1; print((uint64)&$x);", "no address"),
        ("let $p; { $x = 1; $p = &$x; } print(*$p);", "whose block has ended"),
        (r#"print(cgroup_path(cgroup, "memory"));"#, "`unified` hierarchy"),
        ("@ = tseries(1, 1s, 5); print(@ + 1);", "can only be printed or cleared"),
        ("@ = tseries(1, 1s, 5); @ = tseries(1, 2s, 5);", "other intervals"),
        ("print(order->customer->name[16]);", "outside an array of 16"),
        ("$r = (a = 1); print($r.b);", "no field `b`"),
        ("$r = (a = 1); $r = (b = 1);", "holds a `(a = integer)`"),
        ("print(ustack(0));", "1 or more"),
        (
            r#"if (sizeof(quantity) != 8) { fail("%s of %d", "size", sizeof(quantity)); }"#,
            "size of 4",
        ),
        (r#"system("true");"#, "--unsafe"),
        ("signal(9);", "--unsafe"),
        ("override(1);", "never does"),
        ("print(1.5 % 2);", "needs integers"),
        ("@ = order->item[0..quantity];", "pass it to str() or buf()"),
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

case!(scripts_and_imports_must_be_utf8, ANYWHERE);
fn scripts_and_imports_must_be_utf8(t: &Test) {
    fs::write(t.file("latin.bt"), b"begin { print(\"caf\xe9\"); }").unwrap();
    t.bprobe("run latin.bt").refused(&["latin.bt is not UTF-8"]);
    script(t, "", r#"import "latin";"#).refused(&["latin.bt is not UTF-8"]);
}

/// A script with so many of something, and what it prints.
type Sample = fn(u32) -> (String, u32);

fn nested_loops(depth: u32, turns: u32) -> (String, u32) {
    let heads = String::from_iter((0..depth).map(|at| format!("for ($i{at} : 0..{turns}) {{ ")));
    let tails = "}".repeat(depth as usize);
    (format!("$n = 0; {heads} $n++; {tails} print($n);"), turns.saturating_pow(depth))
}

case!(scripts_run_at_their_limits_and_not_past_them, USER.only(Backend::Bpf));
fn scripts_run_at_their_limits_and_not_past_them(t: &Test) {
    fn each(count: u32, text: fn(u32) -> String) -> String {
        (1..=count).map(text).collect()
    }
    let limits: [(u32, Sample, &str); 8] = [
        (16, |n| nested_loops(n, 1), "nested 16 deep"),
        (1 << 23, |n| nested_loops(1, n), "8388608 turns"),
        (1024, |n| (each(n, |i| format!("$v{i} = {i};")) + &format!("print($v{n});"), n), "1024"),
        (1023, |n| (format!("${0} = 7; print(${0});", "v".repeat(n as usize)), 7), "1024"),
        (
            3840,
            |n| (format!("$t = (7{}); print($t.0);", ", 1".repeat(n as usize - 1)), 7),
            "too large",
        ),
        (4096, |n| (format!(r#"printf("%{n}d\n", 7);"#), 7), "4096"),
        (1000, |n| (format!("@ = lhist(5, 0, {n}, 1); clear(@); print(7);"), 7), "1000"),
        // No probe may use them all.
        (
            1000,
            |n| {
                (
                    each(n, |i| {
                        format!(
                            "@m{i} = 0; clear(@m{i}); {}",
                            if i % 20 == 0 { "} begin {" } else { "" }
                        )
                    }) + "print(7);",
                    7,
                )
            },
            "1000 maps",
        ),
    ];
    let run = |action: &str| script(t, "", &format!("begin {{ {action} exit(); }}"));
    let prints = |(action, printed): (String, u32)| {
        assert_eq!(run(&action).output().stdout.trim(), printed.to_string(), "{action:.80}");
    };
    for (limit, sample, words) in limits {
        prints(sample(limit));
        run(&sample(limit + 1).0).refused(&[words]);
    }
    prints(nested_loops(3, 200));
    prints(nested_loops(12, 2));
    run(&nested_loops(16, 2).0).refused(&["long loops are nested too deeply", "three always fit"]);
}

case!(probes_that_bprobe_runs_may_use_more_maps_than_one_can, USER_AND_GUEST.only(Backend::Bpf));
fn probes_that_bprobe_runs_may_use_more_maps_than_one_can(t: &Test) {
    for point in ["begin", "interval:ms:200"] {
        let probe = |number| {
            let uses = (0..20).map(|map| format!("@m{number}_{map} = 0; clear(@m{number}_{map});"));
            format!("{point} {{ {} print({number}); }}", String::from_iter(uses))
        };
        let text = String::from_iter((1..=4).map(probe)) + point + " { exit(); }";
        let stdout = script(t, "", &text).output().stdout;
        assert_eq!(Vec::from_iter(stdout.split_whitespace().take(4)), ["1", "2", "3", "4"]);
    }
}
