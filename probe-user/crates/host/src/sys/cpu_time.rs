//! The CPU time that processes, cgroups and the whole machine have used.

use std::fs;
use std::iter::Sum;
use std::ops::{Add, Sub};
use std::path::Path;

use super::tasks::stat_fields;

/// In nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuTime {
    pub total: u64,
    /// The part that was spent in the kernel.
    pub system: u64,
}

impl CpuTime {
    /// A process's own time, and that of the children that it has waited for.
    pub fn of_process(pid: u32) -> Option<[Self; 2]> {
        const USER_TIME: usize = 11;
        let fields = stat_fields(pid)?;
        let at = |index: usize| fields.get(USER_TIME + index)?.parse().ok();
        Some([Self::of_ticks(at(0)?, at(1)?), Self::of_ticks(at(2)?, at(3)?)])
    }

    /// Of a cgroup of version 2, with those below it.
    pub fn of_cgroup(folder: &Path) -> Option<Self> {
        let text = fs::read_to_string(folder.join("cpu.stat")).ok()?;
        let nanoseconds = |name: &str| {
            let figure = text.lines().find_map(|line| line.strip_prefix(name))?;
            figure.trim().parse::<u64>().ok()?.checked_mul(1000)
        };
        Some(Self { total: nanoseconds("usage_usec")?, system: nanoseconds("system_usec")? })
    }

    /// Without the idle time.
    pub fn of_machine() -> Option<Self> {
        let text = fs::read_to_string("/proc/stat").ok()?;
        let words = text.lines().next()?.split_whitespace().skip(1);
        let ticks = Vec::from_iter(words.flat_map(str::parse::<u64>));
        let [user, nice, system, _idle, _io_wait, irq, soft_irq, ..] = ticks[..] else {
            return None;
        };
        Some(Self::of_ticks(user + nice, system + irq + soft_irq))
    }

    fn of_ticks(user: u64, system: u64) -> Self {
        let tick = 1_000_000_000 / rustix::param::clock_ticks_per_second();
        Self { total: (user + system).saturating_mul(tick), system: system.saturating_mul(tick) }
    }
}

impl Add for CpuTime {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            total: self.total.saturating_add(other.total),
            system: self.system.saturating_add(other.system),
        }
    }
}

/// It stops at zero.
impl Sub for CpuTime {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            total: self.total.saturating_sub(other.total),
            system: self.system.saturating_sub(other.system),
        }
    }
}

impl Sum for CpuTime {
    fn sum<I: Iterator<Item = Self>>(times: I) -> Self {
        times.fold(Self::default(), Add::add)
    }
}
