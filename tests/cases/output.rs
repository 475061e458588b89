//! Where the data goes, and how it looks as text.

mod strings;

use probe_tests::*;

use crate::programs::{ORDERS, SENDER, printed_pid};

case!(an_event_is_one_line_of_text, USER);
fn an_event_is_one_line_of_text(t: &Test) {
    let output = t.attach_to(&ORDERS, "-n 2", "place_order order->id quantity").output();
    let lines = output.lines_with("quantity=");
    assert_eq!(lines.len(), 2, "{output}");
    let pid = printed_pid(&output.stdout).to_string();
    let mut rest = lines[1];
    for part in ["orders", &pid, "place_order", "id=2", "quantity=20"] {
        rest =
            rest.split_once(part).unwrap_or_else(|| panic!("no {part} in its place\n{output}")).1;
    }
    assert!(!output.stdout.contains('\x1b'), "colour in a file\n{output}");
    output.says(&["attached"]);
}

case!(a_time_namespace_does_not_shift_the_time_of_day, USER);
fn a_time_namespace_does_not_shift_the_time_of_day(t: &Test) {
    let run = t.attach_to(&ORDERS, "-n 1", "place_order quantity");
    let trace = run.under("unshare --time --monotonic 100000 --fork").trace();
    let since_epoch = trace.start()["realtime_offset"].as_i64().unwrap()
        + trace.events()[0]["time"].as_i64().unwrap();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(now.abs_diff(since_epoch as u64 / 1_000_000_000) < 600, "{}", trace.output);
}

case!(kernel_events_as_text, KERNEL.only(Backend::Bpf));
fn kernel_events_as_text(t: &Test) {
    let output =
        t.attach("tcp_sendmsg 'sk->sk_state' size").command(&format!("{SENDER} 5 700")).output();
    assert_eq!(output.lines_with("sk_state=1").len(), 2, "{output}");
    assert_eq!(output.lines_with("size=700").len(), 1, "{output}");
}

case!(json_on_stdout_moves_the_commands_output_aside, USER);
fn json_on_stdout_moves_the_commands_output_aside(t: &Test) {
    let output = t.attach_to(&ORDERS, "", "place_order quantity --format json").output();
    output.says(&["pid "]);
    let trace = Trace::parse(&output.stdout.clone(), output);
    assert_eq!(trace.column("quantity"), json!([10, 20, 30]));
}

case!(text_goes_to_a_file, USER);
fn text_goes_to_a_file(t: &Test) {
    let output = t.attach_to(&ORDERS, "", "place_order quantity -o 'my trace.txt'").output();
    assert!(output.lines_with("quantity=").is_empty(), "{output}");
    assert_eq!(t.read("my trace.txt").matches("quantity=").count(), 3);
}

case!(the_files_suffix_chooses_json, USER);
fn the_files_suffix_chooses_json(t: &Test) {
    let output = t.attach_to(&ORDERS, "", "place_order quantity -o saved.jsonl").output();
    let trace = Trace::parse(&t.read("saved.jsonl"), output);
    assert_eq!(trace.column("quantity"), json!([10, 20, 30]));
    assert_eq!(trace.start()["sites"][0]["function"], "place_order");
}

case!(the_program_logs_each_hit_when_asked, USER_AND_GUEST.only(Backend::Bpf));
fn the_program_logs_each_hit_when_asked(t: &Test) {
    let log_lines = |orders: usize| {
        let trace =
            t.attach_to(&ORDERS, &format!("-n {orders}"), "place_order quantity -vv").trace();
        assert_eq!(trace.events().len(), orders);
        trace.output.stderr.lines().count()
    };
    assert!(log_lines(21) >= log_lines(1) + 20, "20 more hits gave fewer than 20 more lines");
}
