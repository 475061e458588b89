//! `bprobe explain`: sites, locations and generated code, with nothing attached.

use probe_tests::*;

use crate::programs::ORDERS;

case!(a_user_site_and_its_values, ANYWHERE);
fn a_user_site_and_its_values(t: &Test) {
    let sites =
        t.bprobe(&format!("explain -x {ORDERS} place_order quantity order->item")).records();
    let [site] = &sites[..] else { panic!("expected one site: {sites:?}") };
    assert_eq!(
        json!([site["type"], site["kind"], site["function"]]),
        json!(["site", "entry", "place_order"])
    );
    let describe = |value: &Value| json!([value["name"], value["shape"], value["status"]]);
    assert_eq!(describe(&site["values"][0]), json!(["quantity", "integer", "ok"]));
    assert_eq!(describe(&site["values"][1]), json!(["item", "string", "ok"]));

    let symbols = t.run(&format!("nm {ORDERS}"));
    let address = symbols.lines().find_map(|line| line.strip_suffix(" T place_order"));
    assert_eq!(
        site["address"],
        format!("0x{}", address.expect("the symbol").trim_start_matches('0'))
    );
}

case!(as_text, ANYWHERE);
fn as_text(t: &Test) {
    let output = t.bprobe(&format!("explain -x {ORDERS} place_order quantity")).output();
    for word in ["place_order", "orders.c", "quantity", &ARGUMENT_REGISTERS[1][1..]] {
        assert!(output.stdout.contains(word), "no {word}\n{output}");
    }
}

case!(the_tracefs_definition, ANYWHERE);
fn the_tracefs_definition(t: &Test) {
    let output =
        t.bprobe(&format!("explain -x {ORDERS} place_order quantity --emit tracefs")).output();
    let lines = output.lines_with("/orders:0x");
    assert!(
        matches!(lines[..], [line] if line.starts_with("p:") && line.contains(ARGUMENT_REGISTERS[1])),
        "{output}"
    );
}

case!(the_bpf_listing_follows_the_request, ANYWHERE);
fn the_bpf_listing_follows_the_request(t: &Test) {
    let output = t
        .bprobe(&format!("explain -x {ORDERS} place_order --if 'quantity == 4660' --emit bpf"))
        .output();
    assert!(output.stdout.contains("exit"), "{output}");
    assert!(output.stdout.contains("4660") || output.stdout.contains("0x1234"), "{output}");
}

case!(needs_no_root, ANYWHERE.with(&[Feature::Root]));
fn needs_no_root(t: &Test) {
    t.copy(&ORDERS, "orders");
    t.run("chmod -R a+rwX .");
    let output = t.bprobe("explain -x ./orders place_order quantity").as_nobody().output();
    assert!(output.stdout.contains("quantity"), "{output}");
}

case!(a_kernel_member_that_is_a_macro, GUEST);
fn a_kernel_member_that_is_a_macro(t: &Test) {
    let sites = t.bprobe("explain tcp_sendmsg 'sk->sk_state'").records();
    let [site] = &sites[..] else { panic!("expected one site: {sites:?}") };
    assert_eq!(site["module"], "vmlinux");
    assert_eq!(site["values"][0]["name"], "sk_state");
    assert_eq!(site["values"][0]["expr"], "sk->__sk_common.skc_state");
    t.bprobe("explain tcp_sendmsg '((struct tcp_sock *)sk)->ca_state'")
        .refused(&["`inet_conn.icsk_ca_state`"]);
}

case!(the_kernel_accepts_the_definition, GUEST.with(&[Feature::Kprobes]).alone());
fn the_kernel_accepts_the_definition(t: &Test) {
    let output = t.bprobe("explain tcp_sendmsg 'sk->sk_state' --emit tracefs").output();
    std::fs::write(t.file("definition"), &output.stdout).unwrap();
    t.run("sh -c 'cat definition >>/sys/kernel/tracing/kprobe_events'");
    let defined = kernel_state::snapshot();
    t.run("sh -c ': >/sys/kernel/tracing/kprobe_events'");
    assert!(defined["kprobe_events"].contains(ARGUMENT_REGISTERS[0]), "{defined:?}\n{output}");
}
