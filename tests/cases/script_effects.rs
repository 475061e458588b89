//! `system()` and `signal()`, which `--unsafe` allows.

use probe_tests::*;

use crate::scripts::script;

case!(traced_text_is_one_word_of_a_command, USER);
fn traced_text_is_one_word_of_a_command(t: &Test) {
    let text = r#"ORDER {
        $text = str_concat(str(order->item), " '; touch made; \"$(touch made)\" \033[H");
        system("printf '[%%s]' %s '%s' %d; echo", $text, $text, quantity);
        system("touch made %s", str(0));
    }"#;
    let output = script(t, "--unsafe -o out.txt", text).command("./orders -n 1").output();
    output.says(&["was not run", "<null>"]);
    let word = r#"[bolt '; touch made; "$(touch made)" \u{1b}[H]"#;
    assert_eq!(t.read("out.txt"), format!("{word}{word}[10]\n"));
    assert!(!t.file("made").exists());
}

case!(a_signal_comes_before_the_program_goes_on, USER.only(Backend::Bpf));
fn a_signal_comes_before_the_program_goes_on(t: &Test) {
    let text = r#"ORDER { @ = count(); if (quantity == 20) { signal("SIGUSR1"); } }"#;
    let run = |options| script(t, options, text).command("./orders -n 1000");
    run("--unsafe -o out.txt").status(128 + Signal::USR1.as_raw()).output();
    assert_eq!(t.read("out.txt").trim(), "@: 2");
    script(t, "--unsafe", "begin { signal(9); }").refused(&["runs in bprobe"]);
}

case!(a_cut_argument_keeps_a_command_from_running, USER);
fn a_cut_argument_keeps_a_command_from_running(t: &Test) {
    let text = r#"config = { max_strlen = 2; str_trunc_trailer = "" }
        ORDER { system("touch %s", str(order->item)); }"#;
    script(t, "--unsafe", text).command("./orders -n 1").output().says(&["was not run"]);
    assert!(!t.file("bo").exists());
}

case!(a_background_job_does_not_hold_up_the_run, USER);
fn a_background_job_does_not_hold_up_the_run(t: &Test) {
    t.run("mkfifo gate");
    let text = r#"begin { system("cat gate & echo first"); system("echo >gate; echo second"); }"#;
    script(t, "--unsafe", text).output().shows(&["first\nsecond\n"]);
}

case!(no_probe_signals_bprobe, KERNEL.only(Backend::Bpf).alone());
fn no_probe_signals_bprobe(t: &Test) {
    let text = r#"tracepoint:syscalls:sys_enter_write /comm == "bprobe"/ { signal("KILL"); }
        interval:ms:1 { print("alive"); exit(); }"#;
    script(t, "--unsafe", text).output().shows(&["alive"]);
}

case!(a_predicate_that_is_never_true_gets_a_warning, USER);
fn a_predicate_that_is_never_true_gets_a_warning(t: &Test) {
    let text = "uretprobe:./orders:place_order /retval < 0/ { @ = count(); }";
    script(t, "", text).command("./orders -n 1").output().says(&["this is never true"]);
}
