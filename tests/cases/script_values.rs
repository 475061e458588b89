//! `bprobe run`: signs, widths, addresses and the order in which values are worked out.

use probe_tests::*;

use crate::scripts::{script, text_over};

fixture!(UNFILED, "unfiled", r#"gcc -O2 -g unfiled.c -o "$OUT""#);

case!(a_balance_falls_below_zero, USER);
fn a_balance_falls_below_zero(t: &Test) {
    let text = "ORDER {
        @a = pid; @a -= pid + 1; @b = (uint8)200; @b -= 201; @c -= arg1;
        $x = arg1; $x -= 12; print($x);
    }";
    assert_eq!(text_over(t, 1, text), "-2\n\n\n@a: -1\n@b: -1\n@c: -10\n");
}

case!(a_declared_width_is_kept, USER);
fn a_declared_width_is_kept(t: &Test) {
    let text = "ORDER {
        let $z: uint8 = 255; $old = $z++; let $w: int8 = -1; $w = quantity * 20;
        let $u: uint16; $u -= 1;
        print(($old, $z, $w, $u));
    }";
    assert_eq!(text_over(t, 1, text), "(255, 0, -56, 65535)\n");
}

case!(numbers_in_memory_have_addresses, USER);
fn numbers_in_memory_have_addresses(t: &Test) {
    let text = r#"ORDER {
        $count = &count;
        print((*$count, $count == uaddr("count"), (uint64)&order->shipping - arg0));
        print((&order->item[2] - order->item, &*order == order));
    }"#;
    assert_eq!(text_over(t, 1, text), "(1, true, 8)\n(2, true)\n");
}

case!(every_part_of_a_tuple_is_worked_out, USER);
fn every_part_of_a_tuple_is_worked_out(t: &Test) {
    let text = "ORDER { $i = 0; $a = ($i++, 5).1; $b = ($i++, $i, $i++).1; print(($a, $b, $i)); }";
    assert_eq!(text_over(t, 1, text), "(5, 2, 3)\n");
}

case!(each_entry_value_is_its_own, USER);
fn each_entry_value_is_its_own(t: &Test) {
    let text = r#"macro doubled(x) { entry(x * 2) }
        uretprobe:./orders:place_order {
            printf("%d %s ", entry({ $n = quantity; $n }), entry({ $s = "text"; $s }));
            printf("%d %d\n", doubled(quantity), doubled(order->id));
        }"#;
    assert_eq!(text_over(t, 1, text), "10 text 20 2\n");
}

case!(a_negative_length_is_undefined, USER);
fn a_negative_length_is_undefined(t: &Test) {
    let text = r#"ORDER {
        $n = quantity - 18;
        printf("%r %s %r\n", buf(order->item, $n), str(order->item, $n), buf(order->item, -1));
    }"#;
    let expected = "<undefined> <undefined> <undefined>\nnu nu <undefined>\n";
    assert_eq!(text_over(t, 2, text), expected);
}

case!(values_of_the_task, USER.only(Backend::Bpf));
fn values_of_the_task(t: &Test) {
    let text = r#"ORDER {
        printf("%s %d %d ", pcomm, pid(init) == curtask->tgid, tid(curr_ns) == tid);
        $file = curtask->mm->exe_file;
        printf("%d %s\n", path($file, 900) == path($file), path($file, 3));
    }"#;
    assert_eq!(text_over(t, 1, text), "bprobe 1 1 1 <truncated>\n");
}

case!(files_that_are_in_no_folder_have_the_names_that_proc_shows, USER.only(Backend::Bpf));
fn files_that_are_in_no_folder_have_the_names_that_proc_shows(t: &Test) {
    let text = r#"uprobe:libc:ftruncate {
        printf("%s\n", path(curtask->files->fdt->fd[arg0]));
    }"#;
    let output = script(t, "", text).command(&UNFILED.to_string()).output();
    let (by_proc, by_bprobe): (Vec<_>, Vec<_>) =
        output.stdout.lines().partition(|it| it.starts_with("proc: "));
    assert_eq!(by_proc.len(), 5, "{output}");
    assert_eq!(Vec::from_iter(by_proc.iter().map(|it| &it["proc: ".len()..])), by_bprobe);
}

case!(a_failed_assertion_ends_the_run, USER);
fn a_failed_assertion_ends_the_run(t: &Test) {
    let text = r#"begin { assert(pid > 0, "no"); print(1); assert(pid == 0, "100%"); print(2); }"#;
    let output = script(t, "", text).status(1).output();
    assert_eq!(output.stdout, "1\n");
    output.says(&["assert failed: 100%"]);
}

case!(an_endless_loop_is_told_of_its_limit, USER);
fn an_endless_loop_is_told_of_its_limit(t: &Test) {
    let text = "begin { $i = 0; while ($i >= 0) { $i++; } exit(); }";
    script(t, "", text).output().says(&["1 statement skipped", "4096 turns"]);
}

case!(other_clocks, USER);
fn other_clocks(t: &Test) {
    let text = "begin { $now = nsecs; print((nsecs(boot) + 1ms > $now, nsecs(tai) > 1e18)); }";
    assert_eq!(script(t, "", text).output().stdout, "(true, true)\n");
}

case!(an_index_into_a_constant_is_worked_out_once, USER);
fn an_index_into_a_constant_is_worked_out_once(t: &Test) {
    let text = r#"begin { $i = 2; printf("%c %d", "abcd"[$i++], $i); }"#;
    assert_eq!(text_over(t, 0, text), "c 3");
}

case!(probetype_is_the_providers_full_name, USER);
fn probetype_is_the_providers_full_name(t: &Test) {
    let text = "BEGIN, u:./orders:place_order { print(probetype); }";
    assert_eq!(text_over(t, 1, text), "begin\nuprobe\n");
}
