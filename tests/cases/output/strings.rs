//! Strings that are very long, not UTF-8, or of Go and Rust; and the names beside negative results.

use probe_tests::*;

use crate::advice::VERDICT;
use crate::scripts::script;

fixture!(LABELS, "labels", r#"gcc -O2 -g labels.c -o "$OUT""#);
fixture!(CHANT_GO, "chant", r#"go build -o "$OUT" chant.go"#);
fixture!(CHANT_RUST, "chant", r#"rustc -O -g chant.rs -o "$OUT""#);

fn text_of(t: &Test, program: &Fixture, text: &str) -> String {
    script(t, "-o out.txt", text).command(&program.to_string()).output();
    t.read("out.txt")
}

case!(a_very_long_string_never_gets_an_earlier_answer, USER.only(Backend::Bpf));
fn a_very_long_string_never_gets_an_earlier_answer(t: &Test) {
    let probe = r#"label 'n=strlen(text)' 'has=contains(text, "v")'"#;
    let trace = t.attach_to(&LABELS, "", probe).trace();
    assert_eq!(trace.column("n"), json!([5, null, 5, 5]));
    assert_eq!(trace.column("has"), json!([true, null, true, true]));
    assert_eq!(trace.statuses("n")[1], "truncated");
    let text = format!(r#"uprobe:{LABELS}:label {{ printf("%d ", strlen(text)); }}"#);
    assert_eq!(text_of(t, &LABELS, &text), "5 <truncated> 5 5 ");
}

case!(keys_that_are_not_utf8_keep_their_rows, USER);
fn keys_that_are_not_utf8_keep_their_rows(t: &Test) {
    let probe = "label --by text --sum 'text[2] & 255' --if 'text[0] == 110'";
    let live = t.attach_to(&LABELS, "", probe).output();
    assert!(live.lines_with(r#""na\xeeve""#)[0].contains(" 476 "), "{live}");
    assert!(live.lines_with(r#""na\xefve""#)[0].contains(" 239 "), "{live}");
    t.attach_to(&LABELS, "", &format!("{probe} -o saved.jsonl")).output();
    let report = t.bprobe("report saved.jsonl").output();
    assert_eq!([" 476 ", " 239 "].map(|sum| report.lines_with(sum).len()), [1, 1], "{report}");
    let text = format!("uprobe:{LABELS}:label /text[0] == 110/ {{ @[str(text)] = count(); }}");
    assert_eq!(text_of(t, &LABELS, &text).trim(), "@[na\\xefve]: 1\n@[na\\xeeve]: 2");
}

case!(a_recorded_value_named_kstack_is_no_stack, USER);
fn a_recorded_value_named_kstack_is_no_stack(t: &Test) {
    t.attach_to(&LABELS, "", "label kstack -o saved.jsonl").output();
    t.bprobe("report saved.jsonl --format folded").refused(&["no stacks"]);
}

case!(scripts_take_go_and_rust_strings_as_text, USER);
fn scripts_take_go_and_rust_strings_as_text(t: &Test) {
    for (program, function, word) in [
        (&CHANT_GO, "main.chant", "word"),
        (&CHANT_RUST, "chant::chant", "word"),
        (&CHANT_RUST, "chant::chant", "*owned"),
    ] {
        let text = format!(
            r#"uprobe:{program}:"{function}" {{
                $kept = {word}; @longest = max(strlen({word}));
                if (strlen($kept) > 9) {{ return; }}
                printf("%s,%s,%s;", $kept, str({word}), str({word}, 3));
                @bare[{word}] = count(); @pair[$kept, 1] += 1;
                if ({word} == "heave" && $kept != "hea" && strcontains({word}, "av")) {{ @equal++; }}
            }}"#
        );
        let printed = text_of(t, program, &text);
        let lines = [
            "ho,ho,ho;heave,heave,hea;ho,ho,ho;,,;",
            "@bare[ho]: 2",
            "@bare[]: 1",
            "@pair[ho, 1]: 2",
            "@equal: 1",
            "@longest: 5000",
        ];
        assert!(lines.iter().all(|line| printed.contains(line)), "{text}\n{printed}");
    }
}

case!(a_cut_go_string_is_not_compared_past_its_cut, USER);
fn a_cut_go_string_is_not_compared_past_its_cut(t: &Test) {
    let probe = r#"main.chant --max-string 8 'same=startswith(word, "oooooooooo")' 'short=word == "heave"'"#;
    let trace = t.attach_to(&CHANT_GO, "", probe).trace();
    assert_eq!(trace.column("same"), json!([false, false, false, false, null]));
    assert_eq!(trace.statuses("same")[4], "truncated");
    assert_eq!(trace.column("short"), json!([0, 1, 0, 0, 0]));
}

case!(a_buffer_ends_at_the_length_beside_it, USER);
fn a_buffer_ends_at_the_length_beside_it(t: &Test) {
    let trace = t.attach_to(&LABELS, "", "put_*").trace();
    let expected = json!([
        {"buf": "ab", "count": 2},
        {"buf": "xxx", "count": 3},
        {"buf": "abcdef", "count": -1},
        {"key_len": 4, "key": "colo", "path": "/etc", "length": 1},
    ]);
    assert_eq!(trace.field("values"), expected);
    assert!(trace.events()[1].get("status").is_none(), "{}", trace.output);
}

case!(only_a_function_that_negates_errnos_gets_their_names, USER);
fn only_a_function_that_negates_errnos_gets_their_names(t: &Test) {
    let output = t.attach_to(&LABELS, "", "put_*%return retval").output();
    let results = output.stdout.lines().filter_map(|line| Some(line.split_once("retval=")?.1));
    assert_eq!(Vec::from_iter(results), ["-28 (ENOSPC)", "-28 (ENOSPC)", "-1", "-3"]);
}

case!(a_report_tells_strings_apart_by_their_bytes, USER);
fn a_report_tells_strings_apart_by_their_bytes(t: &Test) {
    for (shown, report) in [("text", "--sort text"), ("--by text", "")] {
        t.attach_to(&LABELS, "", &format!("label {shown} -o saved.jsonl")).output();
        let report = t.bprobe(&format!("report saved.jsonl {report}")).output();
        let rows = [r"na\xeeve", r"na\xefve"].map(|text| report.lines_with(text).len());
        assert_eq!(rows, [1, 1], "{report}");
    }
}

case!(a_value_and_a_stack_of_one_name_have_a_status_each, USER);
fn a_value_and_a_stack_of_one_name_have_a_status_each(t: &Test) {
    let probe = "label 'ustack=*(char *)0' --stack -o saved.jsonl";
    t.attach_to(&LABELS, "", probe).output();
    let event: Value = serde_json::from_str(t.read("saved.jsonl").lines().nth(1).unwrap()).unwrap();
    assert_eq!(
        (&event["status"], &event["stack_status"]),
        (&json!({"ustack": "null"}), &json!({}))
    );
    let folded = t.bprobe("report saved.jsonl --format folded").output();
    assert!(folded.stdout.starts_with("_start;"), "{folded}");
}

case!(a_rust_string_that_is_kept_is_read_at_once, USER.only(Backend::Bpf));
fn a_rust_string_that_is_kept_is_read_at_once(t: &Test) {
    let text = format!(
        r#"uprobe:{VERDICT}:"verdict::shout" {{ $kept = word; @direct = word; @indirect = $kept; }}"#
    );
    let printed = text_of(t, &VERDICT, &text);
    assert!(
        printed.contains("@direct: order") && printed.contains("@indirect: order"),
        "{printed}"
    );
    let probe = "verdict::shout%return then=@entry(word) now=word @entry(word).length";
    let values = json!([{"then": "order", "now": "ORDER", "length": 5}]);
    assert_eq!(t.attach_to(&VERDICT, "", probe).trace().field("values"), values);
}
