//! `bprobe run`: the script language, with known answers.

use std::fs;

use probe_tests::*;

use crate::programs::{ORDERS, SENDER};
use crate::samples::DEPOT;

/// `bprobe run OPTIONS FILE`, where ORDER in the script stands for a probe on `place_order`.
pub(crate) fn script<'t>(t: &'t Test, options: &str, text: &str) -> Run<'t> {
    let text = text.replace("ORDER", "uprobe:./orders:place_order");
    t.run(&format!("ln -sf {ORDERS} orders"));
    fs::write(t.file("case.bt"), text).unwrap();
    t.bprobe(&format!("run case.bt {options}")).on_test_backend()
}

/// The script's text output while so many orders are placed.
#[track_caller]
pub(crate) fn text_over(t: &Test, orders: u32, text: &str) -> String {
    script(t, "-o out.txt", text).command(&format!("./orders -n {orders}")).output();
    t.read("out.txt")
}

#[track_caller]
fn trace_over(t: &Test, orders: u32, options: &str, text: &str) -> Trace {
    script(t, options, text).command(&format!("./orders -n {orders}")).trace()
}

fn printed(trace: &Trace) -> String {
    trace.of_type("print").iter().filter_map(|record| record["text"].as_str()).collect()
}

/// Each row of a map as `[key, FIGURE]`.
fn rows(trace: &Trace, map: &str, figure: &str) -> Value {
    trace.rows(map).iter().map(|row| json!([row["key"], row[figure]])).collect()
}

case!(arithmetic, USER);
fn arithmetic(t: &Test) {
    let text = r#"ORDER {
        $n = (int64)quantity;
        printf("%d %d %d %d\n", $n + 2 * 3, $n - 25, $n / 3, $n % 4);
        printf("%d %d %x %d\n", $n << 2, -$n >> 1, ($n | 5) ^ 0xf0, (int8)($n * 20));
        printf("%d %d %d %lu\n", $n > 5 && $n < 10, !$n || $n == 10, $n > 3 ? 1 : 2, (uint64)$n << 40);
        $n += 5; $n *= 2; $n--;
        printf("%5d|%-5d|%05d|%c\n", $n, $n, $n, $n + 36);
    }"#;
    let expected = "16 -15 3 2\n40 -5 ff -56\n0 1 1 10995116277760\n   29|29   |00029|A\n";
    assert_eq!(text_over(t, 1, text), expected);
}

case!(a_key_is_worked_out_once, USER);
fn a_key_is_worked_out_once(t: &Test) {
    let text = r#"ORDER {
        $i = 0; @m[$i++]++; @m[$i++] |= 4; $old = @m[$i++]--;
        printf("%d %d: %d %d %d\n", $i, $old, @m[0], @m[1], @m[2]);
        clear(@m);
    }"#;
    assert_eq!(text_over(t, 1, text), "3 0: 1 4 -1\n");
}

case!(buffers_that_start_alike_are_one_key, USER);
fn buffers_that_start_alike_are_one_key(t: &Test) {
    let text = r#"ORDER {
        $n = 2; @[buf(pton("1.2.3.4"), $n)] = 1; @[buf(pton("1.2.9.9"), $n)] = 2;
    }"#;
    assert_eq!(text_over(t, 1, text).trim(), r"@[\x01\x02]: 2");
}

case!(control_flow, USER);
fn control_flow(t: &Test) {
    let text = r#"ORDER /order->id != 2/ {
        $sum = (int64)0;
        for ($i : 0..(order->id * 2)) {
            if ($i == 1) { continue; }
            if ($i == 6) { break; }
            $sum += $i;
        }
        if (order->id == 1) { printf("first %d\n", $sum); }
        else if (order->id == 3) { printf("third %d\n", $sum); return; }
        else { printf("other %d\n", $sum); }
        $left = 3;
        while ($left > 0) { $left--; printf("%d", $left); }
        unroll (2) { printf("."); }
        printf("\n");
    }"#;
    assert_eq!(text_over(t, 4, text), "first 0\n210..\nthird 14\nother 14\n210..\n");
}

case!(aggregations_print_by_name_and_smallest_first, USER_AND_GUEST);
fn aggregations_print_by_name_and_smallest_first(t: &Test) {
    let text = "ORDER {
        @sum[str(order->item)] = sum(quantity); @count = count(); @min = min(15 - quantity);
        @max = max(quantity); @avg = avg(quantity); @stats = stats(order->id);
    }";
    let expected = "@avg: 25\n@count: 4\n@max: 40\n@min: -25\n\
        @stats: { .count = 4, .average = 2, .total = 10 }\n\
        @sum[nut]: 20\n@sum[washer]: 30\n@sum[bolt]: 50";
    assert_eq!(text_over(t, 4, text).trim(), expected);
}

case!(histograms, USER);
fn histograms(t: &Test) {
    let text = text_over(t, 3, "ORDER { @h = hist(quantity); @l = lhist(quantity, 0, 30, 15); }");
    let bar =
        |label: &str, count, length| format!("{label:16}{count:8} |{:52}|\n", "@".repeat(length));
    let powers = bar("[8, 16)", 1, 26) + &bar("[16, 32)", 2, 52);
    let steps = ["[0, 15)", "[15, 30)", "[30, ...)"].map(|label| bar(label, 1, 52)).concat();
    assert_eq!(text, format!("\n\n@h:\n{powers}\n@l:\n{steps}\n"));
}

case!(plain_maps_remember, USER);
fn plain_maps_remember(t: &Test) {
    let text = r#"ORDER {
        @by_id[order->id] = quantity;
        @calls++;
        if (has_key(@by_id, order->id - 2)) { delete(@by_id, order->id - 2); }
        printf("%d ", @by_id[order->id - 1]);
    }"#;
    assert_eq!(text_over(t, 4, text), "0 10 20 30 \n\n@by_id[3]: 30\n@by_id[4]: 40\n@calls: 4\n");
}

case!(a_loop_over_a_map, USER);
fn a_loop_over_a_map(t: &Test) {
    let text = r#"ORDER { @m[order->id] = quantity; }
        end {
            $total = (int64)0;
            for ($pair : @m) { $total += $pair.0 * $pair.1; }
            printf("%d %d\n", len(@m), $total);
            clear(@m);
        }"#;
    assert_eq!(text_over(t, 3, text), "3 140\n");
}

case!(print_takes_top_and_div, USER);
fn print_takes_top_and_div(t: &Test) {
    let text = "ORDER { @m[order->id] = sum(quantity); } end { print(@m, 2, 10); clear(@m); }";
    assert_eq!(text_over(t, 4, text), "@m[3]: 3\n@m[4]: 4\n");
}

case!(tuples, USER);
fn tuples(t: &Test) {
    let text = r#"ORDER {
        $t = (order->id, str(order->item), (true, -quantity));
        print($t);
        printf("%s %d\n", $t.1, $t.2.1);
        @m[$t.0, $t.1] = (quantity, comm);
    }"#;
    let expected = "(1, bolt, (true, -10))\nbolt -10\n\n\n@m[1, bolt]: (10, orders)\n";
    assert_eq!(text_over(t, 1, text), expected);
}

case!(strings, USER);
fn strings(t: &Test) {
    let text = r#"ORDER /comm == "orders"/ {
        $item = str(order->item);
        printf("%-7s|%4.2s|%d %d %d|%r\n", $item, $item, $item == "nut", strncmp($item, "box", 2) == 0,
            strcontains($item, "sh"), buf(order->item, 4));
    }"#;
    let expected =
        "bolt   |  bo|0 1 0|bolt\nnut    |  nu|1 0 0|nut\\x00\nwasher |  wa|0 0 1|wash\n";
    assert_eq!(text_over(t, 3, text), expected);
}

case!(defines_and_macros, USER);
fn defines_and_macros(t: &Test) {
    let text = r#"#define DOZEN 12
        macro dozens(n) { n / DOZEN }
        macro add($total, n) { $step = n; $total += $step; }
        ORDER { $step = 1; $all = (int64)0; add($all, dozens(quantity)); printf("%d %d\n", $all, $step); }"#;
    assert_eq!(text_over(t, 3, text), "0 1\n1 1\n2 1\n");
}

case!(positional_and_named_parameters, USER);
fn positional_and_named_parameters(t: &Test) {
    let text = r#"ORDER /quantity > getopt("above", 0)/ {
        printf("%d %s %d %d\n", quantity + $1, str($2), $#, getopt("loud"));
    }"#;
    let trace = script(t, "-5 'two words'", text).command("--above=20 --loud ./orders").trace();
    assert_eq!(printed(&trace), "25 two words 2 1\n");
}

case!(source_variables_and_positions_agree, USER_AND_GUEST);
fn source_variables_and_positions_agree(t: &Test) {
    let text = r#"ORDER {
        printf("%d %d %d %s %d\n", quantity, args.quantity, arg1, order->shipping, order->shipping);
    }"#;
    assert_eq!(text_over(t, 2, text), "10 10 10 COURIER 1\n20 20 20 PICKUP 0\n");
}

case!(an_enum_has_a_name_and_a_number, USER);
fn an_enum_has_a_name_and_a_number(t: &Test) {
    let text = r#"ORDER {
        $way = (enum shipping)order->id;
        printf("%s %d %d\n", $way, $way + 1, order->shipping == COURIER);
        @[order->shipping] = count();
    }"#;
    let expected = "COURIER 2 1\n2 3 0\n3 4 1\n\n\n@[PICKUP]: 1\n@[COURIER]: 2\n";
    assert_eq!(text_over(t, 3, text), expected);
}

case!(an_absent_value_is_shown_or_skipped_and_counted, USER_AND_GUEST);
fn an_absent_value_is_shown_or_skipped_and_counted(t: &Test) {
    let text =
        r#"ORDER { printf("%d\n", order->customer->credit); @ = sum(order->customer->credit); }"#;
    let trace = trace_over(t, 3, "", text);
    assert_eq!(printed(&trace), "-250\n-250\n<null>\n");
    assert_eq!(rows(&trace, "@", "sum"), json!([[[], -500]]));
    assert_eq!(trace.summary()["skipped"], 1);
    trace.output.says(&["1 statement skipped"]);
}

case!(maps_in_json, USER);
fn maps_in_json(t: &Test) {
    let text = "ORDER {
        @n[order->id % 2, comm] = count(); @h = hist(order->id); @last = (quantity, true); @top = max(quantity);
    }";
    let trace = trace_over(t, 3, "", text);
    assert_eq!(rows(&trace, "@n", "count"), json!([[[1, "orders"], 2], [[0, "orders"], 1]]));
    assert_eq!(buckets(trace.rows("@h")[0]), json!([[1, 1, 1], [2, 3, 2]]));
    assert_eq!(rows(&trace, "value", "value"), json!([[[], [30, true]]]));
    assert_eq!(rows(&trace, "stats", "max"), json!([[[], 30]]));
}

case!(an_unset_map_without_a_key_prints_as_zero, USER);
fn an_unset_map_without_a_key_prints_as_zero(t: &Test) {
    let text = "ORDER /quantity < 0/ { @n = count(); @v = 1; @h = hist(1); @keyed[1] = count(); }
        ORDER { @seen = sum(7); }
        end { print(@n); print(@v); print(@h); print(@keyed); print(@seen); clear(@seen); print(@seen); }";
    assert_eq!(text_over(t, 2, text), "@n: 0\n@v: 0\n@seen: 14\n@seen: 0\n");
}

case!(stacks_as_keys, USER.only(Backend::Bpf));
fn stacks_as_keys(t: &Test) {
    let text = "ORDER { @[ustack, comm] = count(); }";
    let trace = trace_over(t, 3, "", text);
    assert_eq!(rows(&trace, "@", "count"), json!([[["orders"], 3]]));
    assert_eq!(functions(&trace.rows("@")[0]["ustack"])[0], "place_order");
    assert!(text_over(t, 3, text).starts_with("\n\n@[\n        place_order+0\n"));
}

case!(a_frame_names_the_clone_that_its_offset_counts_from, USER.only(Backend::Bpf));
fn a_frame_names_the_clone_that_its_offset_counts_from(t: &Test) {
    t.run(&format!("ln -sf {DEPOT} depot"));
    let text = "uprobe:./depot:charge { print(ustack); }";
    let stacks = printed(&script(t, "", text).command("./depot").trace());
    assert!(stacks.starts_with("\n        charge.constprop.0+0\n        main+"), "{stacks}");
}

case!(a_full_map_says_so, USER);
fn a_full_map_says_so(t: &Test) {
    let trace = trace_over(t, 5, "--max-keys 2", "ORDER { @ids[order->id] = count(); }");
    assert_eq!(trace.rows("@ids").len(), 2);
    trace.output.says(&["3 updates dropped", "@ids", "--max-keys"]);
}

case!(begin_the_command_end_and_maps_come_in_order, USER);
fn begin_the_command_end_and_maps_come_in_order(t: &Test) {
    let text = r#"begin { print("begin"); @m = 1; } end { print("end"); }"#;
    let output = script(t, "", text).command("echo command").output();
    assert_eq!(output.stdout, "begin\ncommand\nend\n\n\n@m: 1\n");
}

case!(exit_in_begin_runs_no_command, USER);
fn exit_in_begin_runs_no_command(t: &Test) {
    let text = r#"begin { exit(7); print("late"); } end { print("end"); }"#;
    assert_eq!(script(t, "", text).command("echo command").status(7).output().stdout, "end\n");
}

case!(nothing_is_printed_after_exit_or_past_n, USER);
fn nothing_is_printed_after_exit_or_past_n(t: &Test) {
    let exits = trace_over(t, 50, "", "ORDER { print(quantity); if (order->id == 2) { exit(); } }");
    assert_eq!(printed(&exits), "10\n20\n");
    assert_eq!(printed(&trace_over(t, 50, "-n 2", "ORDER { print(quantity); }")), "10\n20\n");
}

case!(a_histogram_can_have_finer_buckets, USER);
fn a_histogram_can_have_finer_buckets(t: &Test) {
    let trace = trace_over(t, 4, "", "ORDER { @ = hist(quantity, 2); }");
    let bounds = [(10, 11), (20, 23), (28, 31), (40, 47)];
    let buckets = bounds.map(|(min, max)| json!({"min": min, "max": max, "count": 1}));
    assert_eq!(rows(&trace, "@", "buckets"), json!([[[], buckets]]));
}

case!(zero_keeps_the_keys_and_comes_after_print, USER);
fn zero_keeps_the_keys_and_comes_after_print(t: &Test) {
    let text = "begin { @a[1] = 100; @b = sum(7); print(@a); print(@b); zero(@a); zero(@b); }";
    assert_eq!(script(t, "", text).output().stdout, "@a[1]: 100\n@b: 7\n\n\n@a[1]: 0\n@b: 0\n");
}

case!(resetting_maps_loses_no_hit, USER);
fn resetting_maps_loses_no_hit(t: &Test) {
    let text = r#"ORDER { @a = count(); @b[tid] = count(); }
        ORDER /order->id % 500 == 0/ { print(@a); print(@b); printf("."); clear(@a); zero(@b); }"#;
    let trace = script(t, "", text).command("./orders -n 50000 -t 2").trace();
    for map in ["@a", "@b"] {
        let tables = trace.of_type("aggregate").into_iter().filter(|table| table["name"] == map);
        assert_eq!(
            tables.filter_map(|table| table["hits"].as_u64()).sum::<u64>(),
            100_000,
            "{map}"
        );
    }
}

case!(exit_gets_through_a_full_buffer, USER.only(Backend::Bpf));
fn exit_gets_through_a_full_buffer(t: &Test) {
    let text = r#"begin { for ($i : 0..1000) { printf("."); } exit(3); }"#;
    let output = script(t, "--buffer-size 4K", text).command("echo command").status(3).output();
    assert!(output.stdout.chars().all(|c| c == '.'), "{output}");
    output.says(&[&format!("{} records lost", 1001 - output.stdout.len()), "--buffer-size"]);
}

case!(an_interval_can_end_the_run, KERNEL);
fn an_interval_can_end_the_run(t: &Test) {
    let text = "config = { print_maps_on_exit = false }
        interval:ms:1 { @ticks++; print(@ticks + 0); if (@ticks == 3) { exit(); } }";
    assert_eq!(script(t, "", text).output().stdout, "1\n2\n3\n");
}

case!(files_and_warnings, USER);
fn files_and_warnings(t: &Test) {
    fs::write(t.file("note 1"), "one\n\x1b[2J\n").unwrap();
    let text = r#"begin { cat("note %d", 1); cat("missing"); warnf("only %d\n", 2); }"#;
    let output = script(t, "", text).output();
    assert_eq!(output.stdout, "one\n\\u{1b}[2J\n");
    output.says(&["can't read missing", "warning: only 2"]);
}

case!(check_runs_nothing, USER);
fn check_runs_nothing(t: &Test) {
    let text = r#"begin { print("begin"); } ORDER { @ = count(); }"#;
    let output = script(t, "--check", text).command("echo command").output();
    assert_eq!(output.stdout, "");
    output.says(&["2 sites"]);
}

case!(a_script_saved_on_windows, USER);
fn a_script_saved_on_windows(t: &Test) {
    let text = "\u{feff}#!/usr/bin/env bprobe\r\n#define N 2\r\n\r\n// Twice.\r\nORDER\r\n{\r\n  print(quantity * N);\r\n}\r\n";
    assert_eq!(text_over(t, 2, text), "20\n40\n");
}

case!(errors_point_at_the_text, ANYWHERE);
fn errors_point_at_the_text(t: &Test) {
    let mistakes: [(&str, &[&str]); 7] = [
        ("begin {\n  $x = 1;\n  print($y);\n}", &["case.bt:3", "print($y)"]),
        ("begin { $x = ; }", &["case.bt:1:14"]),
        ("ORDER { print(quantiy); }", &["quantiy", "`quantity`"]),
        ("ORDER { @ = count(); @ = hist(quantity); }", &["hist"]),
        (r#"begin { printf("%d %d\n", 1); }"#, &["printf"]),
        (r#"begin { printf("%y\n", 1); }"#, &["`%y`"]),
        (r#"begin { system("true"); }"#, &["system"]),
    ];
    for (text, words) in mistakes {
        script(t, "", text).refused(words);
    }
    t.bprobe("run").refused(&["--list"]);
    t.bprobe("run opensnop").refused(&["`opensnoop`"]);
    t.bprobe("run 'begin { exit(); }'").refused(&["-e"]);
}

case!(the_library_shows_its_tools, ANYWHERE);
fn the_library_shows_its_tools(t: &Test) {
    let tools = t.bprobe("run --list").records();
    assert!(tools.iter().any(|tool| tool["name"] == "opensnoop" && tool["summary"] != ""));
    let stdout = |arguments| t.bprobe(arguments).output().stdout;
    assert!(stdout("run opensnoop --source").contains("printf("));
    assert_eq!(stdout("run opensnoop --help"), stdout("run opensnoop -- --help"));
    assert!(stdout("run opensnoop -h").contains("opensnoop"));
    assert!(stdout("run --help").contains("--check"));
}

case!(listings_attach_nothing, ANYWHERE);
fn listings_attach_nothing(t: &Test) {
    let listing = |form| script(t, form, "ORDER { @ = count(); }").output().stdout;
    assert!(listing("--emit plan").starts_with("handler 0"));
    assert!(listing("--emit bpf").contains("exit"));
}

#[track_caller]
fn sending(t: &Test, sizes: &str, program: &str) -> Trace {
    let run = t.bprobe(&format!("run -e '{program}'")).on_test_backend();
    run.command(&format!("{SENDER} {sizes}")).trace()
}

case!(a_kernel_function_with_its_variables, KERNEL);
fn a_kernel_function_with_its_variables(t: &Test) {
    let program = "kprobe:tcp_sendmsg /pid == cpid/ { @[comm, sk->sk_state] = sum(size); }";
    assert_eq!(rows(&sending(t, "5 700", program), "@", "sum"), json!([[["sender", 1], 705]]));
}

case!(a_probe_that_prints_never_sees_bprobe, KERNEL.alone());
fn a_probe_that_prints_never_sees_bprobe(t: &Test) {
    let program =
        r#"begin { print(0); } t:syscalls:sys_enter_write /comm == "output"/ { print(1); }"#;
    assert_eq!(printed(&sending(t, "5", program)), "0\n");
}

case!(a_kernel_entry_and_its_return, KERNEL);
fn a_kernel_entry_and_its_return(t: &Test) {
    let program = r#"k:tcp_sendmsg /pid == cpid/ { @size[tid] = arg2; }
        kr:tcp_sendmsg /@size[tid]/ { printf("%d %d\n", @size[tid], retval); delete(@size, tid); }"#;
    let trace = sending(t, "5 700", program);
    assert_eq!(printed(&trace), "5 5\n700 700\n");
    assert!(trace.rows("@size").is_empty());
}

case!(a_tracepoint_and_a_kernel_stack, KERNEL);
fn a_tracepoint_and_a_kernel_stack(t: &Test) {
    let program = "t:syscalls:sys_enter_sendto /pid == cpid/ { @len = max(args.len); }
        k:tcp_sendmsg /pid == cpid/ { @from[kstack] = count(); }";
    let trace = sending(t, "5 700 9", program);
    assert_eq!(rows(&trace, "@len", "max"), json!([[[], 700]]));
    assert_eq!(rows(&trace, "@from", "count"), json!([[[], 3]]));
    let stack = functions(&trace.rows("@from")[0]["kstack"]);
    assert!(stack[0] == "tcp_sendmsg" && stack.contains(&"__sys_sendto"), "{stack:?}");
}

case!(a_test_of_the_unsigned_result_gets_a_note, ANYWHERE);
fn a_test_of_the_unsigned_result_gets_a_note(t: &Test) {
    t.copy(&ORDERS, "app");
    let notes = |test: &str| {
        let program = format!("uretprobe:./app:place_order /{test}/ {{ @ = count(); }}");
        t.bprobe(&format!("run --emit plan -e '{program}'")).output().stderr
    };
    assert!(notes("retval < 0").contains("(int32)retval"));
    assert_eq!(notes("(int32)retval < 0"), "");
}
