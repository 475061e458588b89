//! `--lines`, `--calls` and `--why`: the inside of a call.

use std::io::Write;

use probe_tests::*;

use crate::programs::TURNSTILE;

fixture!(TURNSTILE_CLANG, "turnstile", r#"clang -O2 -g -fno-plt turnstile.c -o "$OUT""#);
fixture!(TURNSTILE_O0, "turnstile", r#"gcc -g turnstile.c -o "$OUT""#);
fixture!(TURNSTILE_BARE, "turnstile", r#"gcc -O2 turnstile.c -o "$OUT""#);
fixture!(PERMITS, "permits", r#"rustc --edition 2021 -O -g permits.rs -o "$OUT""#);
fixture!(PERMITS_O0, "permits", r#"rustc --edition 2021 -g permits.rs -o "$OUT""#);
fixture!(VISAS, "visas", r#"go build -o "$OUT" visas.go"#);
fixture!(VISAS_O0, "visas", r#"go build -gcflags='-N -l' -o "$OUT" visas.go"#);
fixture!(BOOKINGS, "bookings", r#"g++ -std=c++17 -O2 -g bookings.cc -o "$OUT""#);
fixture!(CHECKOUT, "checkout", r#"gcc -O2 -g checkout.c -o "$OUT""#);
fixture!(CHECKOUT_CLANG, "checkout", r#"clang -O2 -g checkout.c -o "$OUT""#);
fixture!(CHECKOUT_O0, "checkout", r#"gcc -g checkout.c -o "$OUT""#);
fixture!(CLOSING, "closing", r#"rustc --edition 2021 -O -g closing.rs -o "$OUT""#);
fixture!(INTAKE, "intake", r#"go build -o "$OUT" intake.go"#);
fixture!(REBUFFED, "rebuffed", r#"gcc -O2 -g rebuffed.c -o "$OUT""#);
fixture!(TARIFFS, "tariffs", r#"gcc -O2 -g tariffs.c -o "$OUT""#);
fixture!(TARIFFS_CLANG, "tariffs", r#"clang -O2 -g tariffs.c -o "$OUT""#);
fixture!(TARIFFS_O0, "tariffs", r#"gcc -g tariffs.c -o "$OUT""#);
// As in Debian's packages, only the compiler maps the build's folder, and the linker doesn't.
fixture!(
    TURNSTILE_LTO,
    "turnstile",
    r#"gcc -O2 -g -flto -ffile-prefix-map="$PWD"=. -c turnstile.c -o "$OUT.o" && gcc -O2 -g -flto "$OUT.o" -o "$OUT""#
);

static C: [&Fixture; 3] = [&TURNSTILE, &TURNSTILE_CLANG, &TURNSTILE_O0];

/// The number of the one line of a source that has this text.
fn line_in(source: &str, text: &str) -> u64 {
    let found = Vec::from_iter((1..).zip(source.lines()).filter(|(_, line)| line.contains(text)));
    assert_eq!(found.len(), 1, "{text}");
    found[0].0
}

fn line(text: &str) -> u64 {
    line_in(include_str!("../fixtures/turnstile.c"), text)
}

fn steps(of: &Value) -> &[Value] {
    of["path"].as_array().unwrap()
}

/// The calls of a path, such as `check scan(zone)`. An inlined one is in square brackets.
fn outline(of: &Value) -> String {
    let call = |step: &Value| {
        let name = step["function"].as_str().unwrap_or("?");
        let name = if step["inlined"] == true { format!("[{name}]") } else { name.to_owned() };
        match outline(step).as_str() {
            "" => name,
            inner => format!("{name}({inner})"),
        }
    };
    Vec::from_iter(steps(of).iter().filter(|step| step["kind"] == "call").map(call)).join(" ")
}

fn lines(of: &Value) -> Vec<u64> {
    steps(of)
        .iter()
        .filter(|step| step["kind"] == "line")
        .map(|it| it["line"].as_u64().unwrap())
        .collect()
}

/// Each event's chain of calls, and the function and line of its cause.
fn causes(trace: &Trace) -> Vec<(String, String, u64)> {
    let of = |event: &Value| {
        let function = event["cause"]["function"].as_str().unwrap().to_owned();
        (outline(event), function, event["cause"]["line"].as_u64().unwrap_or(0))
    };
    trace.events().into_iter().map(of).collect()
}

case!(
    why_finds_the_deciding_line_and_its_values,
    USER_AND_GUEST.on_arm64(&[TURNSTILE, TURNSTILE_CLANG, TURNSTILE_O0])
);
fn why_finds_the_deciding_line_and_its_values(t: &Test) {
    for build in C {
        let trace = t.attach_to(build, "", "admit --why --follow 'scan_*'").trace();
        let expected = [
            ("check_day", "check_day", "wrong day"),
            ("scan_paper(check_zone)", "check_zone", "wrong zone"),
            ("find_holder", "find_holder", "no name"),
            ("", "admit", "too heavy"),
        ];
        let expected =
            expected.map(|(chain, function, at)| (chain.into(), function.into(), line(at)));
        assert_eq!(causes(&trace), expected, "{build}");
        let values =
            Vec::from_iter(trace.events().into_iter().map(|event| &event["cause"]["values"]));
        assert_eq!(*values[0], json!({"ticket->day": 6, "today": 7}), "{build}");
        assert_eq!(values[1]["zone"], 9, "{build}");
        assert_eq!(values[3]["weight"], 399 * 400 / 2, "{build}");
    }
}

case!(why_follows_recursion_and_reads_as_a_story, USER);
fn why_follows_recursion_and_reads_as_a_story(t: &Test) {
    let trace = t.attach_to(&TURNSTILE, "", "descend --why").trace();
    let chains = ["", "descend", "descend(descend)", "descend(descend(descend))"];
    assert_eq!(
        causes(&trace),
        chains.map(|chain| (chain.into(), "descend".into(), line("the cellar")))
    );
    let text = t
        .attach_to(&TURNSTILE, "", "admit '$retval' --why --if '@entry(ticket->id) == 1'")
        .output();
    text.shows(&[
        "admit retval=-62 (ETIME)\n    check_day\n    decided at ",
        &format!(
            "turnstile.c:{} with ticket->day=6 today=7\n        if (ticket->day != today)",
            line("wrong day")
        ),
    ]);
}

case!(of_two_equal_failures_why_takes_the_one_that_was_returned, USER.only(Backend::Bpf));
fn of_two_equal_failures_why_takes_the_one_that_was_returned(t: &Test) {
    for build in [&CHECKOUT, &CHECKOUT_CLANG, &CHECKOUT_O0] {
        let blamed = |point| {
            let trace = t.attach_to(build, "", &format!("'{point}' --why")).trace();
            Vec::from_iter(causes(&trace).into_iter().map(|(chain, ..)| chain))
        };
        assert_eq!(blamed("ignore_second"), ["reserve"], "{build}");
        assert_eq!(
            blamed("keep_*"),
            ["reserve", "charge", "reserve", "count", "charge"],
            "{build}"
        );
    }
}

case!(why_sees_through_a_helper_that_judges_an_error, USER.only(Backend::Bpf));
fn why_sees_through_a_helper_that_judges_an_error(t: &Test) {
    for build in [&CHECKOUT, &CHECKOUT_CLANG, &CHECKOUT_O0] {
        let found = causes(&t.attach_to(build, "", "'ask_*' --why").trace());
        let line = line_in(include_str!("../fixtures/checkout.c"), "/* out of stock */");
        assert_eq!(found[0], ("reserve".into(), "reserve".into(), line), "{build}");
        assert_eq!(found[1].0, "is_harmless", "{build}");
    }
}

case!(an_ordinary_result_is_not_blamed, USER.only(Backend::Bpf));
fn an_ordinary_result_is_not_blamed(t: &Test) {
    let line = |text| line_in(include_str!("../fixtures/tariffs.c"), text);
    let run = |build, options| {
        let points = "-e pay -e enter -e quote -e add_zone -e leave";
        t.attach_to(build, "", &format!("{points} {options}"))
    };
    let expected = [
        ("", "pay", "/* overdrawn */"),
        ("check_zone", "check_zone", "/* no such zone */"),
        ("", "quote", "/* too dear */"),
        ("", "add_zone", "/* not the next */"),
        ("check_zone", "check_zone", "/* no such zone */"),
    ];
    let expected = expected.map(|(chain, function, at)| (chain.into(), function.into(), line(at)));
    for build in [&TARIFFS, &TARIFFS_CLANG, &TARIFFS_O0] {
        assert_eq!(causes(&run(build, "--why").trace()), expected, "{build}");
    }
    // Only the probes of `--why` show that the -1 which `enter` tests was chosen.
    for (options, marks) in [("--calls=1", 1), ("--calls=1 --lines", 1), ("--calls=1 --why", 2)] {
        let output = run(&TARIFFS, options).output();
        let marked = output.lines_with("failed");
        assert_eq!(marked.len(), marks, "{options}\n{output}");
        assert!(marked.iter().all(|it| it.contains("check_zone(zone=3) = -1")), "{output}");
    }
}

case!(a_file_is_one_however_the_linker_spells_it, USER.only(Backend::Bpf));
fn a_file_is_one_however_the_linker_spells_it(t: &Test) {
    let into_admit = line("/* first */") - line(" admit(const");
    let trace = t.attach_to(&TURNSTILE_LTO, "", &format!("admit:{into_admit}")).trace();
    assert_eq!(trace.events().len(), 6);
    let trace = t.attach_to(&TURNSTILE_LTO, "", "admit --lines -n 1").trace();
    let (search, admit) = (line(" search(const"), line(" admit(const"));
    assert!(lines(trace.events()[0]).contains(&line("each bag")));
    for step in steps(trace.events()[0]) {
        let is_in_search = (search..admit).contains(&step["line"].as_u64().unwrap());
        assert_eq!(step["function"], if is_in_search { "search" } else { "admit" }, "{step}");
    }
}

case!(why_never_blames_a_rust_error_that_was_dropped, USER.only(Backend::Bpf));
fn why_never_blames_a_rust_error_that_was_dropped(t: &Test) {
    let trace = t.attach_to(&CLOSING, "", "closing::read_and_close --why").trace();
    let [both, closing] = trace.events()[..] else { panic!("{}", trace.output) };
    let cause = &both["cause"];
    assert!(cause["function"] == "closing::read" || cause["status"] == "undecided", "{cause}");
    assert_eq!(
        closing["cause"]["line"],
        line_in(include_str!("../fixtures/closing.rs"), "is_empty")
    );
}

case!(why_finds_causes_in_gos_library, USER.only(Backend::Bpf));
fn why_finds_causes_in_gos_library(t: &Test) {
    let trace = t.attach_to(&INTAKE, "", "os.OpenFile --why").trace();
    let (chain, ..) = &causes(&trace)[0];
    assert!(chain.contains("syscall.openat"), "{chain}");
    let trace = t.attach_to(&INTAKE, "", "os.Stat --why").trace();
    assert_eq!(causes(&trace)[0].1, x86_or_arm64("syscall.fstatat", "syscall.Fstatat"));
    let trace = t.attach_to(&INTAKE, "", "encoding/json.Unmarshal --why").trace();
    let found = causes(&trace);
    let [bad_byte, cut_short] = [&found[0], &found[1]];
    assert_eq!([&bad_byte.1, &cut_short.1], ["encoding/json.checkValid"; 2]);
    assert!(0 < bad_byte.2 && bad_byte.2 < cut_short.2, "{found:?}");
}

case!(a_step_has_room_for_a_go_slice_and_an_error, USER.only(Backend::Bpf));
fn a_step_has_room_for_a_go_slice_and_an_error(t: &Test) {
    let trace = t.attach_to(&INTAKE, "", "main.main --calls=1").trace();
    let is_decoder = |step: &&Value| step["function"] == "main.decode";
    let results = Vec::from_iter(
        steps(trace.events()[0]).iter().filter(is_decoder).map(|step| &step["values"]["retval"]),
    );
    assert_eq!(*results[0], json!({"r0": [1, 2], "r1": "nil"}));
    assert_eq!(results[1]["r1"]["text"], "no digits");
    let trace = t.attach_to(&INTAKE, "", "strconv.Unquote --calls=1").trace();
    let result = &steps(trace.events()[0])[0]["values"]["retval"];
    assert_eq!(*result, json!({"out": "form", "rem": "", "err": "nil"}));
}

case!(a_path_too_long_for_an_old_verifier_is_refused, USER_AND_GUEST.only(Backend::Bpf));
fn a_path_too_long_for_an_old_verifier_is_refused(t: &Test) {
    let run = |steps: u32| {
        let arguments = format!("keep_last --why --max-path {steps}");
        t.attach_to(&CHECKOUT, "", &arguments).env("BPROBE_WITHOUT", "long_loops")
    };
    run(2048).status(1).output().says(&["a path of 2048 steps", "--max-path 1024"]);
    assert_eq!(outline(run(1024).trace().events()[0]), "charge");
}

case!(paths_follow_virtual_calls_and_survive_exceptions, USER.only(Backend::Bpf));
fn paths_follow_virtual_calls_and_survive_exceptions(t: &Test) {
    let line = |text| line_in(include_str!("../fixtures/bookings.cc"), text);
    let trace = t.attach_to(&BOOKINGS, "", "Hotel::book --why --follow '*::allows'").trace();
    let expected = [
        ("LongestStay::allows", "LongestStay::allows", "// too long"),
        ("", "Hotel::book", "// no room"),
    ];
    assert_eq!(
        causes(&trace),
        expected.map(|(chain, function, at)| (chain.into(), function.into(), line(at)))
    );
    let trace = t.attach_to(&BOOKINGS, "", "wake --calls=1").trace();
    let rings = steps(trace.events()[0]).iter().filter(|step| step["function"] == "ring");
    let rings =
        Value::from_iter(rings.map(|step| json!([step["values"]["floor"], step["status"]])));
    assert_eq!(rings, json!([[9, "unfinished"], [0, null]]));
    let trace = t.attach_to(&BOOKINGS, "", "wake --lines").trace();
    assert!(lines(trace.events()[0]).contains(&line("ring(0)")), "{}", trace.output);
    assert_eq!(trace.field("path_status"), json!(["truncated"]));
}

case!(why_follows_rusts_results, USER.only(Backend::Bpf));
fn why_follows_rusts_results(t: &Test) {
    let line = |text| line_in(include_str!("../fixtures/permits.rs"), text);
    for build in [&PERMITS, &PERMITS_O0] {
        let trace = t.attach_to(build, "", "permits::grant --why").trace();
        let found =
            Vec::from_iter(causes(&trace).into_iter().map(|(_, function, line)| (function, line)));
        let expected =
            [("check_age", "age < 18"), ("check_name", "len() > 5"), ("grant", "seats == 0")];
        assert_eq!(
            found,
            expected.map(|(function, at)| (format!("permits::{function}"), line(at))),
            "{build}"
        );
        assert_eq!(trace.events()[0]["cause"]["values"]["age"], 9, "{build}");
    }
}

case!(a_call_that_comes_right_after_the_prologue_is_a_step, USER.only(Backend::Bpf));
fn a_call_that_comes_right_after_the_prologue_is_a_step(t: &Test) {
    let trace = t.attach_to(&PERMITS_O0, "", "permits::renew --calls=1").trace();
    assert_eq!(outline(trace.events()[0]), "permits::check_age");
}

case!(why_follows_gos_errors_from_goroutine_to_goroutine, USER.only(Backend::Bpf));
fn why_follows_gos_errors_from_goroutine_to_goroutine(t: &Test) {
    let line = |text| line_in(include_str!("../fixtures/visas.go"), text);
    for build in [&VISAS, &VISAS_O0] {
        let trace = t.attach_to(build, "", "main.issue --why --follow '*.lookUp'").trace();
        let mut found =
            Vec::from_iter(causes(&trace).into_iter().map(|(_, function, line)| (function, line)));
        found.sort();
        let expected = [
            ("(*ledger).lookUp", "// too long"),
            ("checkAge", "// too young"),
            ("issue", "// none left"),
        ];
        assert_eq!(
            found,
            expected.map(|(function, at)| (format!("main.{function}"), line(at))),
            "{build}"
        );
    }
}

case!(calls_form_a_tree_with_values_and_times, USER_AND_GUEST);
fn calls_form_a_tree_with_values_and_times(t: &Test) {
    for build in C {
        let arguments = "admit --calls=2 --follow scan_paper --if '@entry(ticket->id) == 4'";
        let trace = t.attach_to(build, "", arguments).trace();
        let [event] = trace.events()[..] else { panic!("{build}") };
        let bags = "weigh weigh weigh weigh weigh weigh(nanosleep) weigh weigh";
        let expected = format!("check_day scan_paper(check_zone) find_holder [search]({bags})");
        assert_eq!(outline(event), expected, "{build}");
        assert_eq!(
            steps(&steps(event)[1])[0]["values"],
            json!({"zone": 1, "retval": 0}),
            "{build}"
        );
        assert_eq!(steps(event)[2]["values"]["retval"], "Dee", "{build}");
        let slow = &steps(&steps(event)[3])[5];
        assert_eq!(
            (&slow["values"], &slow["line"]),
            (&json!({"bag": 5, "retval": 5}), &json!(line("each bag")))
        );
        assert!(slow["latency"].as_u64().unwrap() >= 20_000_000, "{slow}");
    }
}

case!(text_folds_loops_and_marks_the_slow_call, USER.only(Backend::Bpf));
fn text_folds_loops_and_marks_the_slow_call(t: &Test) {
    let text =
        t.attach_to(&TURNSTILE, "", "admit --calls=1 --if '@entry(ticket->id) == 4'").output();
    let slow = format!("weigh(bag=5) = 5  turnstile.c:{}  ◀ slow", line("each bag"));
    text.shows(&["search (inlined)", "↻ 4 more like that step", &slow, "or more to this call"]);
}

case!(lines_are_those_that_ran, USER);
fn lines_are_those_that_ran(t: &Test) {
    for build in C {
        let trace = t.attach_to(build, "", "admit --lines --if '@entry(ticket->id) < 5'").trace();
        let times = |text| {
            Vec::from_iter(
                trace
                    .events()
                    .into_iter()
                    .map(|it| lines(it).iter().filter(|at| **at == line(text)).count()),
            )
        };
        assert_eq!(times("/* first */"), [1; 5], "{build}");
        assert_eq!(times("each bag"), [2, 0, 0, 0, 8], "{build}");
        assert_eq!(times("/* admitted */"), [1, 0, 0, 0, 1], "{build}");
        assert_eq!(trace.field("path_status"), json!([null, null, null, null, null]), "{build}");
    }
}

case!(a_long_path_keeps_its_start_and_its_end, USER);
fn a_long_path_keeps_its_start_and_its_end(t: &Test) {
    let trace = t
        .attach_to(
            &TURNSTILE,
            "",
            "admit --calls=1 --why --max-path 40 --if '@entry(ticket->id) == 5'",
        )
        .trace();
    let event = trace.events()[0];
    assert_eq!(
        (&event["path_status"], &event["cause"]["line"]),
        (&json!("truncated"), &json!(line("too heavy")))
    );
    assert_eq!(steps(event)[0]["function"], "check_day");
    let last = steps(event).last().unwrap();
    assert_eq!(
        (&last["follows_gap"], &steps(last).last().unwrap()["values"]["bag"]),
        (&json!(true), &json!(399))
    );
}

case!(a_signal_handler_and_a_longjmp_leave_no_steps_behind, USER);
fn a_signal_handler_and_a_longjmp_leave_no_steps_behind(t: &Test) {
    let trace = t.attach_to(&TURNSTILE, "", "patrol --calls=1").trace();
    assert_eq!(Vec::from_iter(trace.events().into_iter().map(outline)), ["raise weigh", "weigh"]);
    assert_eq!(trace.summary()["unfinished"], 1);
    let trace =
        t.attach_to(&TURNSTILE, "", "patrol --calls=2 --follow weigh --follow check_zone").trace();
    assert!(trace.events().iter().all(|event| !outline(event).contains("check_zone")));
}

case!(a_target_is_followed_once_it_was_seen, USER);
fn a_target_is_followed_once_it_was_seen(t: &Test) {
    let fifo = t.file("requests");
    t.run(&format!("mkfifo {}", quoted(&fifo)));
    let command = format!("sh -c \"exec {TURNSTILE} on-request < requests\"");
    let run = t.attach(&format!("-x {TURNSTILE} admit --why")).command(&command);
    let text = run.output_attached(|bprobe| {
        let mut requests = std::fs::File::options().write(true).open(&fifo).unwrap();
        requests.write_all(b"x").unwrap();
        bprobe.wait_for("came from scan_paper, which had no probes");
        wait_until(|| {
            requests.write_all(b"x").unwrap();
            bprobe.has_printed("scan_paper → check_zone").then_some(()).ok_or("not followed".into())
        });
    });
    text.shows(&["with zone=9"]);
}

case!(calls_need_no_debug_info_and_lead_into_libraries, USER);
fn calls_need_no_debug_info_and_lead_into_libraries(t: &Test) {
    let trace = t.attach_to(&TURNSTILE_BARE, "", "admit --calls=1 -n 1").trace();
    assert_eq!(outline(trace.events()[0]), "check_day scan_paper find_holder weigh weigh");
    assert_eq!(steps(trace.events()[0])[0]["line"], Value::Null);
    let trace = t.attach_to(&TURNSTILE, "", "lock_up --why").trace();
    assert_eq!(outline(trace.events()[0]), "close");
}

case!(a_path_that_cant_be_had_is_refused, USER.only(Backend::Bpf));
fn a_path_that_cant_be_had_is_refused(t: &Test) {
    let refused = |arguments, words: &[&str]| t.attach_to(&TURNSTILE, "", arguments).refused(words);
    refused("admit --lines --max-probes 2", &["the path through `admit` takes", "--max-probes"]);
    refused("admit --calls --count", &["a table takes the place of events"]);
    refused("admit --why --follow 'nothing*'", &["--follow 'nothing*'"]);
    refused("on_signal --why", &["returns nothing"]);
}

case!(
    a_refused_probe_off_the_calls_way_costs_no_cause,
    KERNEL.alone().only(Backend::Bpf).on_arm64(&[])
);
fn a_refused_probe_off_the_calls_way_costs_no_cause(t: &Test) {
    // On arm64, the kernel refuses a probe at the call of `vfs_rmdir`, which this call doesn't reach.
    let is_renamed = !std::fs::read_to_string("/proc/kallsyms").unwrap().contains(" do_rmdir\n");
    let function = if is_renamed { "filename_rmdir" } else { "do_rmdir" };
    let trace =
        t.attach(&format!("{function} --why")).command("sh -c 'rmdir /etc/. || true'").trace();
    let [event] = trace.events()[..] else { panic!("{:?}", trace.events()) };
    assert_eq!(event["values"]["retval"], -22);
    assert!(
        event["cause"]["instruction"].as_str().is_some_and(|it| it.starts_with(function)),
        "{event}"
    );
}

case!(why_follows_a_system_call_through_pointers, KERNEL.alone().on_arm64(&[REBUFFED]));
fn why_follows_a_system_call_through_pointers(t: &Test) {
    let run =
        t.attach("__sys_listen --why --follow inet_listen").command(&format!("{REBUFFED} listen"));
    let trace = run.trace();
    let [event] = trace.events()[..] else { panic!("{:?}", trace.events()) };
    assert_eq!(
        (&event["values"]["retval"], &event["cause"]["function"]),
        (&json!(-22), &json!("inet_listen"))
    );
    assert!(event["cause"]["instruction"].as_str().unwrap().starts_with("inet_listen+"), "{event}");
}
