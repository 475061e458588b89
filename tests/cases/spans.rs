//! Spans between two points, the spans that stay open, `--within` and `$cputime`.

use probe_tests::*;

fixture!(LENDING, "lending", r#"gcc -O2 -g -pthread lending.c -o "$OUT""#);
fixture!(LENDING_CXX, "lending", r#"g++ -O2 -g lending.cc -o "$OUT""#);
fixture!(LENDING_RUST, "lending", r#"rustc --edition 2021 -O -g lending.rs -o "$OUT""#);
fixture!(LENDING_GO, "lending", r#"go build -o "$OUT" lending.go"#);
fixture!(BEACON, "beacon", r#"gcc -O2 -g beacon.c -o "$OUT""#);

const LOANS: &str = "--until take_back --key book->id --until-key id";

fn loans(t: &Test, arguments: &str) -> Trace {
    t.attach_to(&LENDING, "loans", &format!("lend {arguments} {LOANS}")).trace()
}

case!(a_key_pairs_hits_of_two_threads, USER_AND_GUEST);
fn a_key_pairs_hits_of_two_threads(t: &Test) {
    let trace = loans(t, "book->title 'fine=@end(fine)' 'sum=days + @end(fine)'");
    let (kim, emma) = (
        json!({"title": "Kim", "fine": 30, "sum": 51}),
        json!({"title": "Emma", "fine": 10, "sum": 17}),
    );
    // The child process has a book 2 of its own, so both loans of that one stay unfinished.
    assert_eq!(trace.field("values"), json!([kim, emma]));
    assert_eq!(trace.summary()["unfinished"], 2);
    assert_eq!(trace.field("tid"), trace.field("pid"));
}

case!(filters_and_tables_draw_on_both_ends, USER);
fn filters_and_tables_draw_on_both_ends(t: &Test) {
    let trace = loans(t, "days --if 'days < 28 && @end(fine) > days + 5 && $latency > 0'");
    assert_eq!(trace.column("days"), json!([21]));
    assert_eq!(trace.summary()["unfinished"], 1);

    let trace = loans(t, "--sum days --latency --count --by 'book->title,@end(fine)'");
    assert_eq!(trace.counts(), json!([[["Emma", 10], 1], [["Kim", 30], 1]]));
    assert_eq!(Vec::from_iter(trace.rows("sum").iter().map(|row| &row["sum"])), [21, 7]);
    assert_eq!(trace.rows("hist(latency)").len(), 2);
}

case!(stacks_are_those_of_the_opening, USER);
fn stacks_are_those_of_the_opening(t: &Test) {
    for unwind in ["dwarf", "fp"] {
        let trace = loans(t, &format!("days --stack --unwind {unwind}"));
        assert_eq!(trace.events().len(), 2);
        for event in trace.events() {
            assert_eq!(functions(&event["ustack"])[..2], ["lend", "lend_one"], "{unwind}");
        }
    }
}

case!(texts_pair_by_their_content, USER);
fn texts_pair_by_their_content(t: &Test) {
    let arguments = "reserve title --until collect --key title";
    assert_eq!(t.attach_to(&LENDING, "loans", arguments).trace().column("title"), json!(["Emma"]));
    assert_eq!(t.attach_to(&LENDING_CXX, "", arguments).trace().events().len(), 1);
}

case!(a_point_closes_its_own_spans, USER);
fn a_point_closes_its_own_spans(t: &Test) {
    let trace = t.attach_to(&LENDING, "loans", "lend days 'next=@end(days)' --until lend").trace();
    assert_eq!(trace.column("days"), json!([7, 14, 21]));
    assert_eq!(trace.column("next"), json!([14, 21, 28]));
    // The function is a single `ret`, so both ends are at one instruction.
    let trace = t.attach_to(&LENDING, "loans", "lend days --until lend%return").trace();
    assert_eq!(trace.column("days"), json!([7, 14, 21, 28]));
}

case!(each_site_of_a_glob_has_its_own_values, USER);
fn each_site_of_a_glob_has_its_own_values(t: &Test) {
    let trace = t.attach_to(&LENDING, "printing", "'print_*' --until 'copy_*' -n 2").trace();
    assert_eq!(trace.field("probe"), json!(["print_notice", "print_receipt"]));
    assert_eq!(trace.column("number"), json!([0, null]));
}

case!(the_default_key_in_go_is_the_goroutine, USER);
fn the_default_key_in_go_is_the_goroutine(t: &Test) {
    let arguments = "main.lend id 'back=@end(id)' --until main.takeBack";
    let trace = t.attach_to(&LENDING_GO, "", arguments).trace();
    assert_eq!(trace.events().len(), 3);
    assert_eq!(trace.column("id"), trace.column("back"));
}

case!(a_leak_is_outstanding_with_its_stack, USER_AND_GUEST);
fn a_leak_is_outstanding_with_its_stack(t: &Test) {
    let arguments = "copy_page%return --until '-x libc free' --key '$retval' --until-key '$arg1' \
                     --outstanding --sum size --stack";
    let trace = t.attach_to(&LENDING, "printing", arguments).trace();
    let [row] = trace.rows("sum")[..] else { panic!("{:?}", trace.rows("sum")) };
    assert_eq!((&row["count"], &row["sum"]), (&json!(25), &json!(7500)));
    assert_eq!(functions(&row["ustack"])[..2], ["copy_page", "print_notice"]);
}

case!(markers_open_and_close_a_span, USER);
fn markers_open_and_close_a_span(t: &Test) {
    let arguments =
        "beacon:flash 'number=$arg1' 'last=@end($arg1)' --until beacon:many --key '$arg1'";
    let trace = t.attach_to(&BEACON, "", arguments).trace();
    assert_eq!(trace.field("values"), json!([{"number": 1, "last": 1}, {"number": 2, "last": 2}]));
}

case!(a_call_that_hangs_is_outstanding, USER);
fn a_call_that_hangs_is_outstanding(t: &Test) {
    let trace = t.attach_to(&LENDING, "desks", "wait_for_reader%return --outstanding").trace();
    assert_eq!(trace.column("desk"), json!([2]));
    assert_eq!(trace.summary()["unfinished"], 1);
}

case!(each_interval_lists_the_open_spans, USER);
fn each_interval_lists_the_open_spans(t: &Test) {
    let run = t.attach(&format!(
        "-x {LENDING} lend book->title latency {LOANS} --outstanding -i 20ms -n 30"
    ));
    let script = format!("sh -c '\"$0\" loans; exec tail -f /dev/null' {LENDING}");
    let trace = run.command(&script).trace();
    // The first intervals may also list the books that then come back.
    let (titles, ages) = (trace.column("title"), trace.column("latency"));
    assert_eq!([&titles[28], &titles[29]], ["Dracula"; 2], "{titles}");
    assert!(ages[28].as_u64() < ages[29].as_u64(), "{ages}");
}

case!(what_finds_no_room_or_no_key_is_counted, USER);
fn what_finds_no_room_or_no_key_is_counted(t: &Test) {
    let trace = loans(t, "days --max-keys 2");
    assert_eq!(trace.column("days"), json!([7]));
    assert_eq!(trace.summary()["spans"]["dropped"], 1);
    trace.output.says(&["1 span dropped", "--max-keys"]);

    let arguments = "lend days --until take_back --key '100 / (days - 7)' --until-key id";
    let trace = t.attach_to(&LENDING, "loans", arguments).trace();
    assert_eq!(trace.summary()["spans"]["keyless"], 1);
}

case!(within_survives_recursion_and_longjmp, USER_AND_GUEST);
fn within_survives_recursion_and_longjmp(t: &Test) {
    let trace = t.attach_to(&LENDING, "shelves", "stamp mark --within sort_shelf").trace();
    assert_eq!(trace.column("mark"), json!([0, 1, 2, 0, 0, 1]));
    assert_eq!(trace.summary()["unfinished"], 0);
}

case!(within_an_inlined_function, USER);
fn within_an_inlined_function(t: &Test) {
    let trace = t.attach_to(&LENDING, "shelves", "stamp mark --within dust").trace();
    assert_eq!(trace.column("mark"), json!([10, 11, 12, 13]));
}

case!(within_ends_with_an_exception_or_a_panic, USER);
fn within_ends_with_an_exception_or_a_panic(t: &Test) {
    for (build, prefix) in
        [(&LENDING_CXX, ""), (&LENDING_RUST, "lending::"), (&LENDING_GO, "main.")]
    {
        let arguments = format!("{prefix}stamp mark --within {prefix}audit");
        assert_eq!(
            t.attach_to(build, "", &arguments).trace().column("mark"),
            json!([1, 2]),
            "{build}"
        );
    }
}

case!(the_kernel_within_a_program_has_no_interrupts, KERNEL);
fn the_kernel_within_a_program_has_no_interrupts(t: &Test) {
    let count = |within: &str| {
        let run = t.attach(&format!("-e udp_sendmsg -e udp_rcv --by probe --within \"{within}\""));
        run.command(&format!("{LENDING} reminders")).trace().counts()
    };
    assert_eq!(count(&format!("-x {LENDING} send_reminder")), json!([[["udp_sendmsg"], 1]]));
    assert_eq!(count("net_rx_action"), json!([[["udp_rcv"], 2]]));
}

case!(a_span_from_a_program_into_the_kernel, KERNEL);
fn a_span_from_a_program_into_the_kernel(t: &Test) {
    let arguments =
        "send_reminder size 'len=@end(len)' --until '-m vmlinux syscalls:sys_enter_sendto'";
    let trace = t.attach_to(&LENDING, "reminders", arguments).trace();
    assert_eq!(trace.field("values"), json!([{"size": 3, "len": 3}]));
}

// Each call is on a CPU for less than a tick, so the scheduler's own figure would be far off.
// Not in guests: an emulated CPU stalls between two readings of a clock.
case!(cpu_time_agrees_with_the_threads_own_clock, USER.only(Backend::Bpf));
fn cpu_time_agrees_with_the_threads_own_clock(t: &Test) {
    for point in [
        "read_and_doze%return 'own=$retval'",
        "read_and_doze --until read_and_doze%return 'own=@end($retval)'",
    ] {
        let trace =
            t.attach_to(&LENDING, "reading", &format!("{point} '$cputime' latency")).trace();
        assert_eq!(trace.events().len(), 10);
        for event in trace.events() {
            let [own, cpu, all] =
                ["own", "cputime", "latency"].map(|it| event["values"][it].as_u64().unwrap());
            assert!(own <= cpu + 100_000 && cpu + 4_000_000 <= all, "{event}");
        }
    }
}

case!(cpu_time_needs_one_thread, USER);
fn cpu_time_needs_one_thread(t: &Test) {
    assert_eq!(loans(t, "'$cputime'").statuses("cputime"), json!(["undefined", "undefined"]));
}

case!(mistakes_name_their_cure, ANYWHERE);
fn mistakes_name_their_cure(t: &Test) {
    for (arguments, words) in [
        ("lend '@end(days)'", "add --until"),
        ("lend --outstanding", "add %return"),
        ("lend --until take_back --key days", "`days`"),
        ("lend --until take_back --key days,book --until-key id", "the same parts"),
        ("lend '@end(id)' --until take_back --outstanding", "only once a span closes"),
        ("lend --until 'take_back id'", "@end(EXPR)"),
        ("lend --within lend:1", "takes a function"),
    ] {
        t.bprobe(&format!("explain -x {LENDING} {arguments}")).refused(&[words]);
    }
}
