//! Text that is huge, saved in another way, or meant to take over a terminal.

use std::fs;

use probe_tests::*;

use crate::programs::ORDERS;
use crate::scripts::{script, text_over};

const EVENTS: &str = include_str!("../fixtures/schema-1-events.jsonl");

/// Runs `bprobe ARGUMENTS` with 1 GB of memory and a minute of CPU. The file `input` holds the text.
fn capped(t: &Test, arguments: &str, input: impl AsRef<[u8]>) -> Output {
    fs::write(t.file("input"), input).unwrap();
    let (bprobe, cache) = (binary(), t.file("cache"));
    let launcher =
        format!("env 'BPROBE_CACHE={}' prlimit --data=1000000000 --cpu=60", cache.display());
    t.spawn(&format!("{launcher} '{}' {arguments}", bprobe.display())).finish()
}

#[track_caller]
fn refused(t: &Test, arguments: &str, input: impl AsRef<[u8]>, cause: &str) {
    let output = capped(t, arguments, input).expect_status(2);
    output.says(&[cause]);
    assert!(output.stderr.len() < 4000, "the message has {} bytes", output.stderr.len());
}

#[track_caller]
fn script_refused(t: &Test, text: &str, cause: &str) {
    refused(t, "run --emit bpf input", text, cause);
}

fn begin(action: &str) -> String {
    format!("begin {{ {action} }}")
}

fn nested(before: &str, core: &str, after: &str, depth: usize) -> String {
    format!("{}{core}{}", before.repeat(depth), after.repeat(depth))
}

/// So many copies of a text, with each one's number in place of `#`, and the next in place of `^`.
fn numbered(text: &str, count: usize) -> String {
    let copy = |n: usize| text.replace('#', &n.to_string()).replace('^', &(n + 1).to_string());
    (0..count).map(copy).collect()
}

case!(endless_files_are_refused, ANYWHERE);
fn endless_files_are_refused(t: &Test) {
    refused(t, "run /dev/zero", "", "longer than 1 MB");
    refused(t, "explain -f /dev/zero", "", "longer than 16 MB");
    refused(t, "report /dev/zero", "", "no recording");
}

case!(huge_probes_are_refused, ANYWHERE);
fn huge_probes_are_refused(t: &Test) {
    for (list, cause) in [
        ("f".repeat(20_000), "the limit is 16384"),
        (format!("f {}", nested("(", "1", ")", 5000)), "200 deep"),
        (format!("f 1{}", "+1".repeat(5000)), "200 deep"),
        (format!("f 1{}", "+1".repeat(100_000)), "longer than 131072 bytes"),
        (format!("f (int{})0", "*".repeat(5000)), "64 levels"),
        (format!("f {}", numbered("# ", 10_000)), "more than 1000 values"),
        ("f\n".repeat(1_000_000), "more than 200000 probes"),
    ] {
        refused(t, &format!("explain -x {ORDERS} -f input"), list, cause);
    }
}

case!(deep_scripts_are_refused, ANYWHERE);
fn deep_scripts_are_refused(t: &Test) {
    for (action, cause) in [
        (format!("@ = pid{}", "+1".repeat(100_000)), "200 deep"),
        (format!("{} {{}}", "if pid {} else ".repeat(60_000)), "200 deep"),
        (nested("while (pid) {", "", "}", 40), "nested 16 deep"),
        (nested("unroll (1000000) {", "@++", "}", 3), "68719476736 turns"),
        (format!("$t0 = 1; {}", numbered("$t^ = ($t#, 1);", 500)), "64 tuples"),
    ] {
        script_refused(t, &begin(&action), cause);
    }
    let structs = numbered("struct s^ { struct s# *m; }\n", 20_000);
    script_refused(t, &format!("struct s0 {{ int m; }} {structs} begin {{}}"), "1000 levels");
}

case!(wide_scripts_are_refused, ANYWHERE);
fn wide_scripts_are_refused(t: &Test) {
    for (text, cause) in [
        (begin(&numbered("@m# = 1;", 5000)), "1000 maps"),
        (numbered("let @m# = hash(1);", 5000), "1000 maps"),
        (begin(&numbered("$v# = 1;", 5000)), "1024 variables"),
        (format!("macro m({}) {{}}", numbered("p#,", 5000)), "64 parameters"),
        (format!("struct s {{ {} }}", numbered("int m#;", 5000)), "4096 members"),
        (begin(&"n".repeat(500_000)), "longer than 1024 bytes"),
        (begin(&format!("@ = comm == \"{}\"", "s".repeat(500_000))), "longer than 32768 bytes"),
        (begin(r#"printf("%99999999999d", 1)"#), "the most is 4096"),
        (begin("@ = lhist(1, 0, 1e18, 1)"), "1000 steps"),
        (begin("@ = *(char[1e18][9] *)1"), "too large to keep"),
        (format!("k:{}", r#""\"#.repeat(400_000)), "longer than 16384 bytes"),
    ] {
        script_refused(t, &text, cause);
    }
}

case!(scripts_that_multiply_are_refused, ANYWHERE);
fn scripts_that_multiply_are_refused(t: &Test) {
    let doubled = begin(&nested("two(", "1", ")", 40));
    let tuples = numbered("$t^ = ($t#, $t#);", 40);
    let comparisons = "@ = $a == $a;".repeat(5000);
    for (text, cause) in [
        (format!("macro two(a) {{ (a, a) }} {doubled}"), "500000 parts"),
        (format!("#define two(a) (a, a)\n{doubled}"), "500000 tokens"),
        (format!("struct e {{}} begin {{ $t0 = *(struct e *)1; {tuples} }}"), "4096 parts"),
        (begin(&format!("$a = *(int64[500] *)1; {comparisons}")), "5000000 steps"),
        (format!("{} {{ {} }}", "begin,".repeat(90_000), "@++;".repeat(2000)), "all its sites"),
        (format!("{} {{ {} }}", "begin,".repeat(500), "@++;".repeat(200)), "million instructions"),
        (begin(&"$unset;".repeat(100_000)), "`$unset` has no value"),
    ] {
        script_refused(t, &text, cause);
    }
}

case!(scripts_near_the_limits_compile, ANYWHERE);
fn scripts_near_the_limits_compile(t: &Test) {
    for action in [
        format!("@ = pid{}", "+tid".repeat(190)),
        format!("{} {{}}", numbered("if pid == # { @++ } else ", 90)),
        format!("@ = {}", nested("\"abcdefgh\"[", "pid", "]", 60)),
        format!("@ = {}", nested("((int8[8])(int64)", "pid", ")[tid]", 40)),
        format!("@ = comm == \"{}\"", "s".repeat(32_768)),
        "1;".repeat(100_000),
    ] {
        let output = capped(t, "run --emit bpf -o listing input", begin(&action));
        output.expect_status(0);
        assert!(t.read("listing").contains("exit"));
    }
}

case!(absurd_records_are_skipped_or_refused, ANYWHERE);
fn absurd_records_are_skipped_or_refused(t: &Test) {
    let event = |value: &str| format!(r#"{{"type":"event","probe":"f","values":{{"v":{value}}}}}"#);
    refused(t, "report input", event(&nested("[", "1", "]", 100_000)), "nested over 128 deep");
    refused(t, "report input", event(&format!("[{}0]", "0,".repeat(9 << 20))), "over 16 MiB");
    refused(t, &format!("report input --sort {}x", numbered("f#,", 99)), EVENTS, "64 fields");

    let buckets = vec![json!({"min": 1, "max": 1, "count": 1}); 20_000];
    let names = vec!["k"; 4000];
    for (by, rows) in [
        (&names[..0], vec![json!({"count": 1, "buckets": buckets})]),
        (&names[..], vec![json!({"count": 1, "buckets": []}); 20_000]),
    ] {
        let table =
            json!({"type": "aggregate", "name": "t", "kind": "hist", "by": by, "rows": rows});
        capped(t, "report input", table.to_string())
            .expect_status(0)
            .says(&["skipped the table `t`"]);
    }
}

/// The ways in which editors save a text.
fn saved(text: &str) -> [String; 5] {
    [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        format!("\n \t\n{}", text.replace('\n', "\n\n")),
        text.trim_end().to_owned(),
        text.replace('\n', "\r"),
    ]
}

case!(the_way_a_file_was_saved_makes_no_difference, ANYWHERE);
fn the_way_a_file_was_saved_makes_no_difference(t: &Test) {
    fs::create_dir(t.file("my files")).unwrap();
    let main =
        "#!/usr/bin/env bprobe\nimport \"my part\";\nbegin { @a = 1; } // one\nend { @b = n; }\n";
    fs::write(t.file("my files/main.bt"), main).unwrap();
    for (name, text, arguments) in [
        (
            "my part.bt",
            "// mine\n#define N 77\nmacro n() { N }\n",
            "run --emit plan 'my files/main.bt'",
        ),
        ("main.bt", main, "run --emit plan 'my files/main.bt'"),
        (
            "a list",
            "# mine\nplace_order quantity\nplace_all\n",
            &format!("explain -x {ORDERS} -f 'my files/a list'"),
        ),
        ("a run", EVENTS, "report 'my files/a run'"),
    ] {
        let save = |bytes: &[u8]| fs::write(t.file("my files").join(name), bytes).unwrap();
        for mark in ["\u{feff}", ""] {
            save(&Vec::from_iter([mark, text].concat().encode_utf16().flat_map(u16::to_le_bytes)));
            t.bprobe(arguments).refused(&[name, "not UTF-8"]);
        }
        save(text.as_bytes());
        let clean = t.bprobe(arguments).output().stdout;
        // No editor that opens JSON ends its lines with CR alone.
        for variant in saved(text).iter().filter(|it| text != EVENTS || it.contains('\n')) {
            save(variant.as_bytes());
            assert_eq!(t.bprobe(arguments).output().stdout, clean, "{variant:?}");
        }
    }
}

const STEERING: &str = "\x1b[2J\x7f\u{9b}\u{202e}\u{200f}\u{2028}";

case!(only_a_scripts_own_text_steers_the_terminal, USER);
fn only_a_scripts_own_text_steers_the_terminal(t: &Test) {
    fs::write(t.file("note"), STEERING).unwrap();
    // Bytes in a variable are data, just as traced ones are.
    let data = format!(
        r#"begin {{ $s = "{STEERING}"; printf("%s%c", $s, $s[0]); print($s); cat("note"); @[$s] = $s; }}"#
    );
    let text = text_over(t, 0, &data);
    assert_eq!(
        text.matches(r"\u{1b}[2J\u{7f}\u{9b}\u{202e}\u{200f}\u{2028}").count(),
        5,
        "{text:?}"
    );
    let json = script(t, "--format json", &data).output().stdout;
    for output in [&text, &json] {
        assert!(output.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')), "{output:?}");
    }
    assert_eq!(script(t, "", &data).trace().rows("@")[0]["key"], json!([STEERING]));

    let own = r#"begin { printf("\033[H%s", "\033[1m"); print("\033[2J"); time("\033[0m%%"); }"#;
    assert_eq!(text_over(t, 0, own), "\x1b[H\x1b[1m\x1b[2J\n\x1b[0m%");
}

case!(names_and_lines_of_files_dont_steer_the_terminal, ANYWHERE);
fn names_and_lines_of_files_dont_steer_the_terminal(t: &Test) {
    let is_inert = |text: &str| !text.contains(|c| c > 'm' && STEERING.contains(c) || c == '\x1b');
    let program = t.copy(&ORDERS, STEERING);
    let sites = t.bprobe(&format!("explain -x {program} place_order --format json")).output();
    assert!(sites.stdout.contains(r"\u009b") && is_inert(&sites.stdout), "{:?}", sites.stdout);

    let name = format!("{STEERING}.bt");
    fs::write(t.file(&name), format!("begin {{ /* {STEERING} */ nonsense }}")).unwrap();
    let run = t.bprobe(&format!("run '{name}'")).env("CLICOLOR_FORCE", "1");
    let message = run.status(2).output().stderr;
    let steers = ["\x1b[2J", "\u{9b}", "\u{200f}"].iter().any(|it| message.contains(it));
    assert!(message.contains("nonsense") && !steers, "{message:?}");
}

case!(a_source_that_changed_since_the_build_gets_a_warning, ANYWHERE);
fn a_source_that_changed_since_the_build_gets_a_warning(t: &Test) {
    fs::write(t.file("app.c"), "int main(void) { return 0; }\n").unwrap();
    t.run("cc -g app.c -o app");
    assert_eq!(t.bprobe("lines -x ./app main").output().stderr, "");
    t.run("touch --date tomorrow app.c");
    t.bprobe("lines -x ./app main").output().says(&["app.c is newer than"]);
}
