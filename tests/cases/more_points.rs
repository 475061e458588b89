//! Ranges of lines, watchpoints and counters.

use std::fs;

use probe_tests::*;

fixture!(
    LEDGER,
    "ledger",
    r#"gcc -O2 -g -shared -fPIC ledger_fees.c -o "${OUT%/*}/libfees.so"
       gcc -O2 -g -pthread ledger.c -L"${OUT%/*}" -lfees -Wl,-rpath,'$ORIGIN' -o "$OUT""#
);
fixture!(
    LEDGER_STATIC,
    "ledger",
    r#"gcc -O2 -g -static -pthread ledger.c ledger_fees.c -o "$OUT""#
);
fixture!(INTAKE_O0, "intake", r#"go build -gcflags='all=-N -l' -o "$OUT" intake.go"#);

/// The number of the line of `ledger.c` that has this comment.
fn line(comment: &str) -> usize {
    let mut lines = include_str!("../fixtures/ledger.c").lines();
    lines.position(|line| line.contains(&format!("/* {comment} */"))).expect("the comment") + 1
}

/// Each write as `[old, new]`.
fn writes(trace: &Trace) -> Value {
    let pair = |event: &Value| json!([event["values"]["old"], event["values"]["new"]]);
    trace.events().into_iter().map(pair).collect()
}

case!(each_line_says_which_it_is, USER);
fn each_line_says_which_it_is(t: &Test) {
    let [checks, warns, deposits] = ["checks", "warns", "deposits"].map(line);
    let ran = |arguments: &str| t.attach_to(&LEDGER, "", arguments).trace();
    let all = ran("'deposit:*' '$line' '$function' '$file'");
    let lines = all.column("line").as_array().expect("lines").clone();
    assert!(lines.contains(&json!(checks)) && lines.contains(&json!(deposits)), "{lines:?}");
    assert!(!lines.contains(&json!(warns)), "{lines:?}");
    assert_eq!(all.column("function")[0], "deposit");
    assert!(all.column("file")[0].as_str().expect("a file").ends_with("/ledger.c"));

    assert_eq!(ran("deposit:2-4 '$line'").column("line"), json!([checks, deposits]));
    let filtered = ran(&format!("ledger.c:{checks}-{deposits} amount --if '$line > {checks}'"));
    assert_eq!(filtered.field("label"), json!([format!("ledger.c:{deposits}")]));
    let text = t.attach_to(&LEDGER, "", "'deposit:*'").output().stdout;
    assert!(text.contains(&format!("ledger.c:{deposits}")), "{text}");
    t.attach_to(&LEDGER, "", "deposit:90-99").refused(&["no line in this range", "declaration"]);
}

case!(a_go_function_with_a_slash_is_no_file, USER);
fn a_go_function_with_a_slash_is_no_file(t: &Test) {
    let lines = |point: &str| {
        t.attach_to(&INTAKE_O0, "", &format!("'{point}' '$line'")).trace().column("line")
    };
    for end in ["*", "1", "1-5"] {
        let found = lines(&format!("encoding/hex.Decode:{end}"));
        assert_ne!(found, json!([]), "{end}");
        assert_eq!(found, lines(&format!("\"encoding/hex.Decode\":{end}")), "{end}");
    }
    t.attach_to(&INTAKE_O0, "", "encoding/hex.Nothing:3").refused(&["comes from a file"]);
}

case!(a_watchpoint_tells_who_wrote_what, USER.x86_only());
fn a_watchpoint_tells_who_wrote_what(t: &Test) {
    for program in [&LEDGER, &LEDGER_STATIC] {
        let trace = t.attach_to(program, "", "watch:total --stack").trace();
        assert_eq!(writes(&trace), json!([[7, 12], [12, 0]]));
        assert_eq!(trace.column("function"), json!(["deposit", "reset"]));
        assert_eq!(trace.column("line"), json!([line("deposits"), line("resets")]));
        let stack = &trace.events()[1]["ustack"];
        assert_eq!(
            (&functions(stack)[..2], &stack[0]["line"]),
            (&["reset", "main"][..], &json!(line("resets")))
        );
        // The loader's clearing of `.bss` is no write of the program's.
        let trace = t.attach_to(program, "", "watch:zeroed").trace();
        assert_eq!(writes(&trace), json!([[0, 0], [0, 3]]));
    }
}

case!(a_filter_leaves_the_old_value_right, USER.x86_only());
fn a_filter_leaves_the_old_value_right(t: &Test) {
    let by_line = format!("$line != {}", line("deposits"));
    for filter in ["new == 0", r#"$function == "reset""#, &by_line] {
        let trace = t.attach_to(&LEDGER, "", &format!("watch:total --if '{filter}'")).trace();
        assert_eq!(writes(&trace), json!([[12, 0]]), "{filter}");
    }
}

case!(wide_and_unaligned_objects_fire_once, USER.x86_only());
fn wide_and_unaligned_objects_fire_once(t: &Test) {
    let watch = |object: &str| t.attach_to(&LEDGER, "", &format!("watch:{object}"));
    let accounts = json!([[{"balance": 1, "limit": 2}, {"balance": 3, "limit": 4}]]);
    assert_eq!(writes(&watch("account").trace()), accounts);
    assert_eq!(writes(&watch("account.limit").trace()), json!([[2, 4]]));
    let crooked = t.attach_to(&LEDGER, "crooked", "watch:crooked.amount").trace();
    assert_eq!(writes(&crooked), json!([[0, -2]]));
    watch("journal").refused(&["100 bytes", "debug registers"]);
    watch("'opened->limit'").refused(&["pointer", "-p"]);
    let too_many = t.attach_to(&LEDGER, "", "-e watch:account -e watch:crooked.amount").status(1);
    too_many.output().says(&["debug registers are free"]);
}

case!(a_watchpoint_follows_threads_and_children, USER_AND_GUEST.only(Backend::Bpf).x86_only());
fn a_watchpoint_follows_threads_and_children(t: &Test) {
    let trace = t.attach_to(&LEDGER, "threads", "watch:total").trace();
    assert_eq!(writes(&trace), (7..807).map(|old| json!([old, old + 1])).collect::<Value>());
    for program in [&LEDGER, &LEDGER_STATIC] {
        let trace = t.attach_to(program, "children", "watch:total").trace();
        // On a busy machine, the parent can run on before bprobe has taken its first value.
        let first = if trace.statuses("old")[4] == "undefined" { Value::Null } else { json!(7) };
        assert_eq!(writes(&trace), json!([[null, 8], [8, 10], [7, 12], [12, 0], [first, 0]]));
        assert_eq!(trace.statuses("old")[0], "undefined");
    }
}

case!(a_write_by_the_kernel_is_seen, USER.x86_only());
fn a_write_by_the_kernel_is_seen(t: &Test) {
    let trace = t.attach_to(&LEDGER, "kernel", "watch:total old new").trace();
    assert_eq!(writes(&trace), json!([[7, 9], [9, 0]]));
}

case!(a_library_has_watchable_variables, USER.x86_only());
fn a_library_has_watchable_variables(t: &Test) {
    let watch = |name: &str| {
        t.attach(&format!("-x libfees watch:{name}")).command(&LEDGER.to_string()).trace()
    };
    assert_eq!(writes(&watch("fees")), json!([[0, 6]]));
    let copied = watch("shared_fee");
    assert_eq!(writes(&copied), json!([[1, 2], [2, 6]]));
    assert_eq!(copied.column("function"), json!(["main", "charge"]));
}

case!(a_running_process_is_watched, USER.x86_only());
fn a_running_process_is_watched(t: &Test) {
    let mut ledger = t.spawn(&format!("{LEDGER} wait"));
    ledger.wait_for("ready");
    let points = "-e 'watch:opened->limit' -e watch:total";
    let run = t.attach(&format!("-x {LEDGER} -p {} {points}", ledger.pid()));
    let seen = writes(&run.trace_attached(|_| ledger.signal(Signal::USR1)));
    let expected = [json!([0, 5])].into_iter().chain((8..808).map(|old| json!([old, old + 1])));
    assert_eq!(seen, expected.collect::<Value>());
}

case!(scripts_have_lines_and_watchpoints, USER.x86_only());
fn scripts_have_lines_and_watchpoints(t: &Test) {
    let script = format!(
        r#"uprobe:{LEDGER}:deposit:4-4 {{ printf("at %s:%d\n", function, $line); }}
           watchpoint:{LEDGER}:total {{ printf("%d to %d in %s:%d\n", old, new, func, line); }}
           watchpoint:{LEDGER}:total /new == 0/ {{ @was[$function] = old; }}"#
    );
    let text = t.bprobe(&format!("run -e '{script}'")).command(&LEDGER.to_string()).output().stdout;
    let (deposits, resets) = (line("deposits"), line("resets"));
    let expected = format!(
        "at deposit:{deposits}\n7 to 12 in deposit:{deposits}\n12 to 0 in reset:{resets}\n"
    );
    assert!(text.contains(&expected) && text.contains("@was[reset]: 12"), "{text}");
}

case!(a_kernel_variable_is_watched, KERNEL.alone().x86_only());
fn a_kernel_variable_is_watched(t: &Test) {
    const SETTING: &str = "/proc/sys/vm/swappiness";
    let run = t.attach("watch:vm_swappiness:s32");
    if t.backend() == Some(Backend::Tracefs) {
        return run.status(1).output().says(&["needs BPF"]);
    }
    let usual: u32 =
        fs::read_to_string(SETTING).expect("a setting").trim().parse().expect("a number");
    let set = |value: u32| fs::write(SETTING, value.to_string()).expect("a new setting");
    let trace = run.trace_during(|| [usual + 1, usual].into_iter().for_each(set));
    assert_eq!(writes(&trace), json!([[usual, usual + 1], [usual + 1, usual]]));
    assert!(trace.column("function")[0].as_str().is_some_and(|name| name.contains("proc_")));
}

case!(a_counter_fires_for_each_event, KERNEL);
fn a_counter_fires_for_each_event(t: &Test) {
    let run = t.attach("perf:page-faults --count --by '$function'");
    let trace = run.command(&format!("{LEDGER_STATIC} pages")).trace();
    let rows = trace.rows("count");
    assert_eq!((&rows[0]["key"], &rows[0]["count"]), (&json!(["touch_pages"]), &json!(200)));
}

case!(counters_and_variables_are_listed, ANYWHERE.x86_only());
fn counters_and_variables_are_listed(t: &Test) {
    let list = |glob: &str| t.bprobe(&format!("list -x {LEDGER} '{glob}'")).output().stdout;
    assert!(list("perf:*").contains("perf:page-faults"));
    let variables = list("watch:*");
    assert!(variables.contains("watch:total") && !variables.contains("watch:journal"));
    t.bprobe("explain perf:page-fault").refused(&["page-faults"]);
}
