//! What `/proc/PID/status` says of a task.

use std::fs;

/// The first number after a key such as `Uid:`.
pub fn number_in(status: &[u8], key: &str) -> Option<u32> {
    let status = String::from_utf8_lossy(status);
    status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

pub fn number_of(task: u32, key: &str) -> Option<u32> {
    number_in(&fs::read(format!("/proc/{task}/status")).ok()?, key)
}
