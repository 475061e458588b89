//! What `/proc/PID/status` says of a task.

use std::fs;

/// The first number after a key such as `Uid:`.
pub fn number_in(status: &[u8], key: &str) -> Option<u32> {
    numbers_in(status, key).first().copied()
}

fn numbers_in(status: &[u8], key: &str) -> Vec<u32> {
    let status = String::from_utf8_lossy(status);
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    line.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

pub fn number_of(task: u32, key: &str) -> Option<u32> {
    numbers_of(task, key).first().copied()
}

/// All the numbers after a key; none if the task is gone.
pub fn numbers_of(task: u32, key: &str) -> Vec<u32> {
    numbers_in(&fs::read(format!("/proc/{task}/status")).unwrap_or_default(), key)
}
