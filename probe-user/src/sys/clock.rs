//! Reading the kernel's clocks, in nanoseconds.

use rustix::time::{ClockId, DynamicClockId, Timespec, clock_gettime, clock_gettime_dynamic};

/// The monotonic time, which events carry.
pub(crate) fn now() -> u64 {
    nanoseconds(clock_gettime(ClockId::Monotonic)).cast_unsigned()
}

/// How far a clock is ahead of the monotonic one.
pub(crate) fn lead_of(clock: DynamicClockId<'_>) -> i64 {
    clock_gettime_dynamic(clock).map_or(0, |time| nanoseconds(time) - now().cast_signed())
}

pub(crate) fn realtime_offset() -> i64 {
    lead_of(DynamicClockId::Known(ClockId::Realtime))
}

fn nanoseconds(time: Timespec) -> i64 {
    time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec)
}
