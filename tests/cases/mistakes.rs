//! A wrong request is refused with the faulty text and what was probably meant.

use probe_tests::*;

use crate::programs::ORDERS;

fixture!(BARE, "bare", r#"echo 'int main(void) { return 0; }' | gcc -x c - -o "$OUT""#);
fixture!(
    MODULE,
    "idle.ko",
    r#"echo 'int opened; int idle_open(void) { return opened++; }' | gcc -g -c -x c - -o "$OUT""#
);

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

case!(a_string_compared_with_a_character, ANYWHERE);
fn a_string_compared_with_a_character(t: &Test) {
    explain(t, r#"main --if "argv[0] == 'a'""#).refused(&["with a character", "double quotes"]);
    explain(t, r#"main --if "argv[0] != 0 && argv[0][0] == 'a'""#).output();
}

case!(a_global_of_a_module_that_is_not_loaded, GUEST);
fn a_global_of_a_module_that_is_not_loaded(t: &Test) {
    t.bprobe(&format!("explain -m {MODULE} idle_open opened")).refused(&["opened", "not loaded"]);
}

case!(parameters_without_debug_info, ANYWHERE);
fn parameters_without_debug_info(t: &Test) {
    t.bprobe(&format!("explain -x {BARE} main")).output().says(&["no debug info", "$arg1"]);
}
