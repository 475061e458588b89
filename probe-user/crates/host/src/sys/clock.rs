//! Reading the kernel's clocks, in nanoseconds.

use std::fs;
use std::sync::LazyLock;

use rustix::time::{ClockId, DynamicClockId, Timespec, clock_gettime, clock_gettime_dynamic};

/// The monotonic time, which events carry. Probes read the machine's own clock, whatever the time
/// namespace, so this does too.
pub fn now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| namespace_offset().unwrap_or(0));
    nanoseconds(clock_gettime(ClockId::Monotonic)).saturating_sub(*OFFSET).cast_unsigned()
}

/// What our time namespace adds to the monotonic clock.
fn namespace_offset() -> Option<i64> {
    // The file describes the namespace of our children, which is not ours after a bare `unshare`.
    let namespace = |name| fs::read_link(format!("/proc/self/ns/{name}")).ok();
    if namespace("time")? != namespace("time_for_children")? {
        return None;
    }
    let offsets = fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(|word| word.parse().ok());
    Some(nanoseconds(Timespec { tv_sec: numbers.next()??, tv_nsec: numbers.next()?? }))
}

/// How far a clock is ahead of the monotonic one.
pub fn lead_of(clock: DynamicClockId<'_>) -> i64 {
    clock_gettime_dynamic(clock).map_or(0, |time| nanoseconds(time) - now().cast_signed())
}

pub fn realtime_offset() -> i64 {
    lead_of(DynamicClockId::Known(ClockId::Realtime))
}

fn nanoseconds(time: Timespec) -> i64 {
    time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec)
}
