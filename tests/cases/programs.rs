//! The fixtures that several topics trace.

use probe_tests::*;

fixture!(ORDERS, "orders", r#"gcc -O2 -g -pthread orders.c -o "$OUT""#);
fixture!(SHAPES, "shapes", r#"gcc -O2 -g shapes.c -o "$OUT""#);
fixture!(SENDER, "sender", r#"gcc -O2 -g sender.c -o "$OUT""#);
fixture!(TURNSTILE, "turnstile", r#"gcc -O2 -g turnstile.c -o "$OUT""#);

/// The pid that one of these programs printed.
pub fn printed_pid(stdout: &str) -> u32 {
    let pid = stdout.lines().find_map(|line| line.strip_prefix("pid ")?.parse().ok());
    pid.unwrap_or_else(|| panic!("no pid in {stdout:?}"))
}

/// For [`wait_until`]. A process that nobody has reaped yet has ended too.
pub fn has_ended(pid: u32) -> Result<(), String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    match status.lines().find(|line| line.starts_with("State:")) {
        Some(state) if !state.contains("zombie") => Err(format!("process {pid} has {state}")),
        _ => Ok(()),
    }
}
