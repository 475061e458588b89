//! The fixtures that several topics trace.

use probe_tests::*;

fixture!(ORDERS, "orders", r#"gcc -O2 -g -pthread orders.c -o "$OUT""#);
fixture!(SHAPES, "shapes", r#"gcc -O2 -g shapes.c -o "$OUT""#);
fixture!(SENDER, "sender", r#"gcc -O2 -g sender.c -o "$OUT""#);

/// The pid that one of these programs printed.
pub fn printed_pid(stdout: &str) -> u32 {
    let pid = stdout.lines().find_map(|line| line.strip_prefix("pid ")?.parse().ok());
    pid.unwrap_or_else(|| panic!("no pid in {stdout:?}"))
}
