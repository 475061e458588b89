//! Long work shows progress, and only on a terminal.

use probe_tests::*;

case!(a_slow_report_shows_that_it_reads, ANYWHERE);
fn a_slow_report_shows_that_it_reads(t: &Test) {
    // The recording comes only once the terminal has shown the progress.
    let record = r#"{"type":"event","probe":"f"}"#;
    let script = format!(
        "mkfifo recording screen; exec 3<>recording
        script -qfec '\"{}\" report recording 3>&-' /dev/null >screen </dev/null 3>&- &
        exec 4<screen
        while read -r -d ' ' word <&4 && [[ $word != *reading ]]; do :; done
        echo $word; echo '{record}' >&3; exec 3>&-; cat <&4",
        binary().display()
    );
    std::fs::write(t.file("case.sh"), script).unwrap();
    let shown = t.run("env TERM=xterm bash case.sh");
    assert!(shown.contains("reading") && shown.contains("1 event by probe"), "{shown}");
}
