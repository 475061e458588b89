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

case!(a_signal_comes_before_the_program_goes_on, USER);
fn a_signal_comes_before_the_program_goes_on(t: &Test) {
    let text = r#"ORDER { @ = count(); if (quantity == 20) { signal("SIGUSR1"); } }"#;
    let run = |options| script(t, options, text).command("./orders -n 1000");
    run("--unsafe -o out.txt").status(128 + Signal::USR1.as_raw()).output();
    assert_eq!(t.read("out.txt").trim(), "@: 2");
    script(t, "--unsafe", "begin { signal(9); }").refused(&["runs in bprobe"]);
}
