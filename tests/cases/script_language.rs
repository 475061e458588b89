//! `bprobe run`: records, types, pointers to variables, strings, stacks and time series.

use probe_tests::*;

use crate::scripts::{script, text_over};

case!(records_go_by_their_names, USER);
fn records_go_by_their_names(t: &Test) {
    let text = r#"ORDER {
        $r = (id = order->id, item = str(order->item));
        $r = (item = "a longer name", id = -$r.id);
        print(($r, $r.id, $r == (id = -1, item = "a longer name")));
        @seen[(big = quantity > 10, n = 1)] = count(); @seen[(n = 1, big = true)] = count();
        @last = args; print(@last.quantity); clear(@last);
    }"#;
    let expected = "({ .id = -1, .item = a longer name }, -1, true)\n10\n\
        ({ .id = -2, .item = a longer name }, -2, false)\n20\n\n\n\
        @seen[{ .big = false, .n = 1 }]: 1\n@seen[{ .big = true, .n = 1 }]: 3\n";
    assert_eq!(text_over(t, 2, text), expected);
}

case!(types_can_be_asked_for, USER);
fn types_can_be_asked_for(t: &Test) {
    let text = r#"struct pair { char a; int b } __attribute__((aligned(16)))
    macro first(ty, address) { *(ty *)address }
    ORDER {
        let $n: typeof(quantity) = quantity * 0x10000001; let $s: string; $s = "text";
        print(($n, $s, first(typeof(order->id), arg0), sizeof(typeof(*order)), sizeof(struct pair)));
        print((is_ptr(order), is_str($s), is_literal($n), is_integer(order), typeinfo($n).full_type));
        print((sizeof(((int8)1, (int32)1)), config.max_strlen, has_cpid));
    }"#;
    let expected =
        "(-1610612726, text, 1, 32, 16)\n(true, true, false, false, int32)\n(8, 1024, true)\n";
    assert_eq!(text_over(t, 1, text), expected);
}

case!(a_pointer_to_a_variable_follows_it, USER);
fn a_pointer_to_a_variable_follows_it(t: &Test) {
    let text = r#"ORDER {
        $n = 1; $p = &$n; $n = quantity + 0x200; $t = (1, "two"); $q = &$t;
        $bytes = (uint8 *)$p;
        print((*$p, $q.1, *$bytes, $bytes[1], *++$bytes)); print($bytes[7]);
    }"#;
    assert_eq!(text_over(t, 1, text), "(522, two, 10, 2, 2)\n<undefined>\n");
}

case!(a_value_or_its_stand_in, USER);
fn a_value_or_its_stand_in(t: &Test) {
    let text = r#"ORDER {
        $i = 0; $a = $i++ ?: 7; $b = $i++ ?: 7; $empty = "";
        print(($a, $b, $i, $empty ?: "none", str(order->item) ?: "none"));
        @m[1] = "one"; $found = "old"; print((find(@m, 2, $found), $found, find(@m, 1, $found), $found));
        clear(@m);
    }"#;
    assert_eq!(text_over(t, 1, text), "(7, 1, 2, none, bolt)\n(false, old, true, one)\n");
    let trace = t.attach_to(&crate::programs::ORDERS, "-n 2", "place_order 'n=order->id % 2 ?: 9'");
    assert_eq!(trace.trace().column("n"), json!([1, 9]));
}

case!(enumerators_print_by_name, USER);
fn enumerators_print_by_name(t: &Test) {
    let text = r#"enum size { SMALL = 10, LARGE = 20 }
    ORDER { printf("%s %d %s %d\n", COURIER, COURIER, SMALL, SMALL + 1); @[(enum size)quantity] = LARGE; }"#;
    let lines = "COURIER 1 SMALL 11\n".repeat(3);
    assert_eq!(
        text_over(t, 3, text),
        lines + "\n\n@[30]: LARGE\n@[SMALL]: LARGE\n@[LARGE]: LARGE\n"
    );
}

case!(strings_are_searched_and_joined, USER_AND_GUEST);
fn strings_are_searched_and_joined(t: &Test) {
    let text = r#"config = { max_strlen = 12 }
    ORDER {
        $item = str(order->item); $all = "nut,";
        $all = str_concat($all, $item); $all = str_concat($all, ",nub");
        print(($all, strstr($all, $item), strstr($item, "t"), strcontains("a bolt", $item)));
        print(memcmp(order->item, "nut", 3) < 0);
    }"#;
    let expected = "(nut,bolt,nub, 4, 3, true)\ntrue\n(nut,nut,nub, 0, 2, false)\nfalse\n\
        (nut,washer,n.., 4, -1, false)\nfalse\n";
    assert_eq!(text_over(t, 3, text), expected);
}

case!(a_cut_string_is_marked, USER);
fn a_cut_string_is_marked(t: &Test) {
    let text = r#"ORDER { $s = str(order->item); printf("%s %s %s\n", str(order->item), $s, str(order->item, 2)); @[$s]++; }"#;
    let output = |trailer: Option<&str>| {
        let run = script(t, "-o out.txt", text).env("BPFTRACE_MAX_STRLEN", "4");
        let run =
            trailer.into_iter().fold(run, |run, it| run.env("BPFTRACE_STR_TRUNC_TRAILER", it));
        run.command("./orders -n 3").output();
        t.read("out.txt")
    };
    let expected =
        "bolt bolt bo\nnut nut nu\nwash.. wash.. wa\n\n\n@[bolt]: 1\n@[nut]: 1\n@[wash..]: 1\n";
    assert_eq!(output(None), expected);
    assert_eq!(output(Some("~")), expected.replace("..", "~"));
    let run = script(t, "", "begin {}").env("BPFTRACE_CPP_DEMANGLE", "0").env("BPFTRACE_BTF", "x");
    run.output().says(&["always demangled", "BPFTRACE_BTF has no effect"]);
}

case!(an_index_past_an_array_is_absent, USER);
fn an_index_past_an_array_is_absent(t: &Test) {
    let text = r#"ORDER { printf("%d\n", order->customer->name[quantity - 4]); }"#;
    assert_eq!(text_over(t, 2, text), "0\n<undefined>\n");
}

case!(a_map_takes_its_type_from_dead_code, USER);
fn a_map_takes_its_type_from_dead_code(t: &Test) {
    let text = r#"ORDER {
        if ($# == 1) { @who = str($1); @n = "never"; } else { @n = 1; }
        print(comm != @who);
    }"#;
    assert_eq!(text_over(t, 1, text), "true\n\n\n@n: 1\n");
}

case!(a_stack_has_a_depth_and_a_mode, USER);
fn a_stack_has_a_depth_and_a_mode(t: &Test) {
    // The orders come from two threads and from the main one, whose stacks differ further down.
    let rows = |update: &str| {
        let text = format!("ORDER {{ {update}; }}");
        script(t, "-o out.txt", &text)
            .command("sh -c './orders -n 1 -t 2; ./orders -n 1'")
            .output();
        t.read("out.txt")
    };
    let counted = rows("@[ustack(1)] = count()");
    assert_eq!(counted, "\n\n@[\n        place_order+0\n]: 3\n");
    assert_eq!(rows("@[ustack(2)] = count()").matches("place_").count(), 2);
    assert_eq!(rows("@[len(ustack(2))]++"), "\n\n@[2]: 3\n");
    let perf = text_over(t, 1, "ORDER { print(ustack(perf, 1)); print(ustack(raw, 1)); }");
    let [address, "place_order+0", file, raw] = Vec::from_iter(perf.split_whitespace())[..] else {
        panic!("{perf}")
    };
    assert!(file.ends_with("/orders)") && address == raw, "{perf}");
    let lines = "config = { show_debug_info = true } ORDER { print(ustack(1)); }";
    assert!(text_over(t, 1, lines).contains("orders.c:"));
}

case!(a_series_keeps_its_latest_intervals, USER);
fn a_series_keeps_its_latest_intervals(t: &Test) {
    // With an interval of 1 ns, each hit has one of its own.
    let text = r#"ORDER { @old = tseries(quantity, 1ns, 1); @sum[order->id % 2] = tseries(quantity, 1e18, 2, "sum"); }"#;
    let trace = script(t, "", text).command("./orders -n 300").trace();
    let figures =
        |map, figure| Value::from_iter(trace.rows(map).iter().map(|row| row[figure].clone()));
    assert_eq!(figures("@old", "value"), json!([3000]));
    assert_eq!(figures("@sum", "sum"), json!([226_500, 225_000]));
    let chart = text_over(t, 2, "ORDER { @ = tseries(quantity, 1e18, 3); }");
    assert!(
        chart.contains("hh:mm:ss |___") && chart.contains("*                         | 20\n"),
        "{chart}"
    );
}

case!(a_process_is_named_by_its_pid, USER);
fn a_process_is_named_by_its_pid(t: &Test) {
    let output =
        script(t, "", "begin { print((comm(pid), comm(1 << 30))); print(comm); }").output();
    let [both, own] = Vec::from_iter(output.stdout.lines())[..] else {
        panic!("{}", output.stdout)
    };
    assert_eq!(both, format!("({own}, <undefined>)"));
}

case!(iterators_visit_the_kernels_objects, GUEST);
fn iterators_visit_the_kernels_objects(t: &Test) {
    let text = r#"iter:task /ctx.task.pid == 2/ { print((ctx.task.comm, ppid(ctx.task), numaid)); }
        iter:task_file /ctx.task.tgid == pid && ctx.fd == 1/ { @files = count(); }"#;
    std::fs::write(t.file("case.bt"), text).unwrap();
    assert_eq!(t.bprobe("run case.bt").output().stdout, "(kthreadd, 0, 0)\n\n\n@files: 1\n");
}
