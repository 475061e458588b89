//! The time of day of an event.

use jiff::Timestamp;
use jiff::tz::TimeZone;

const NS_PER_SECOND: i64 = 1_000_000_000;

pub struct Clock {
    zone: TimeZone,
    realtime_offset: i64,
    /// The second that was last asked for, and how it reads.
    second: Option<i64>,
    spelled: String,
}

impl Clock {
    pub fn new(zone: TimeZone, realtime_offset: i64) -> Self {
        Self { zone, realtime_offset, second: None, spelled: String::new() }
    }

    /// `14:03:59`
    pub(super) fn time_of_day(&mut self, time: u64) -> &str {
        let second = self.since_epoch(time).div_euclid(NS_PER_SECOND);
        if self.second.replace(second) != Some(second) {
            // Every second that 64 bits of nanoseconds can name is in range.
            let local = self.zone.to_datetime(Timestamp::from_second(second).unwrap_or_default());
            self.spelled = local.time().to_string();
        }
        &self.spelled
    }

    /// `14:03:59.000120`
    pub(super) fn push_precise(&mut self, out: &mut Vec<u8>, time: u64) {
        out.extend_from_slice(self.time_of_day(time).as_bytes());
        let micros = self.since_epoch(time).rem_euclid(NS_PER_SECOND) as u32 / 1000;
        // Adding a million pads the microseconds with zeros. The decimal point replaces its 1.
        let point = out.len();
        crate::push_number(out, 1_000_000 + micros);
        out[point] = b'.';
    }

    fn since_epoch(&self, time: u64) -> i64 {
        self.realtime_offset.saturating_add_unsigned(time)
    }
}
