//! The clock of a script's `interval` probes, which bprobe runs itself. The kernel would drop
//! a tick that interrupts another BPF program, and all ticks once their CPU goes offline.

use probe_common::plan::Trigger;

/// The most ticks of an interval that are made up for after a stall.
const MOST_LATE_TICKS: u64 = 1000;

/// The default never ticks.
#[derive(Default)]
pub(super) struct Intervals(Vec<Interval>);

struct Interval {
    probe: usize,
    period: u64,
    due: u64,
}

pub(super) struct Tick {
    pub(super) probe: usize,
    pub(super) due: u64,
    /// How many ticks before it were given up.
    pub(super) skipped: u64,
}

impl Intervals {
    /// Starts those of the triggers that are intervals. Each comes with the `probe` of its ticks.
    pub(super) fn add<'a>(
        &mut self,
        triggers: impl Iterator<Item = (usize, &'a Trigger)>,
        now: u64,
    ) {
        let interval = |(probe, trigger): (usize, &Trigger)| match *trigger {
            Trigger::Interval { period_ns } => Some(Interval {
                probe,
                period: period_ns.max(1),
                due: now.saturating_add(period_ns),
            }),
            _ => None,
        };
        self.0.extend(triggers.filter_map(interval));
    }

    pub(super) fn next_due(&self) -> Option<u64> {
        self.0.iter().map(|interval| interval.due).min()
    }

    /// Takes the earliest tick that is due by then.
    pub(super) fn next_until(&mut self, time: u64) -> Option<Tick> {
        let next = self.0.iter_mut().filter(|it| it.due <= time).min_by_key(|it| it.due)?;
        let skipped = ((time - next.due) / next.period).saturating_sub(MOST_LATE_TICKS);
        let due = next.due + skipped * next.period;
        next.due = due.saturating_add(next.period);
        Some(Tick { probe: next.probe, due, skipped })
    }
}
