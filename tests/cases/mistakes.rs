//! A wrong request is refused with the faulty text and what was probably meant.

use probe_tests::*;

use crate::programs::ORDERS;

fn explain<'a>(t: &'a Test, arguments: &str) -> Run<'a> {
    t.bprobe(&format!("explain -x {ORDERS} {arguments}"))
}

case!(a_misspelt_function, ANYWHERE);
fn a_misspelt_function(t: &Test) {
    explain(t, "place_ordre").refused(&["place_ordre", "place_order"]);
}

case!(a_misspelt_variable, ANYWHERE);
fn a_misspelt_variable(t: &Test) {
    explain(t, "place_order quantiy").refused(&["quantiy", "quantity"]);
}

case!(a_misspelt_member, ANYWHERE);
fn a_misspelt_member(t: &Test) {
    explain(t, "place_order order->custmer").refused(&["order->custmer", "customer", "^"]);
}

case!(a_broken_expression, ANYWHERE);
fn a_broken_expression(t: &Test) {
    explain(t, "place_order 'quantity +'").refused(&["quantity +", "^"]);
    explain(t, "place_order --if '(quantity > 1'").refused(&["(quantity > 1", "^"]);
}

case!(the_command_never_starts, USER);
fn the_command_never_starts(t: &Test) {
    t.attach(&format!("-x {ORDERS} place_ordre"))
        .command("touch started")
        .refused(&["place_order"]);
    assert!(!t.file("started").exists());
}

case!(misspelt_kernel_names, GUEST);
fn misspelt_kernel_names(t: &Test) {
    t.bprobe("explain tcp_sendmgs").refused(&["tcp_sendmgs", "tcp_sendmsg"]);
    t.bprobe("explain tcp_sendmsg 'sk->sk_sndbfu'").refused(&["sk_sndbfu", "sk_sndbuf"]);
}
