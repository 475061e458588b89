//! Which CPUs are online, and noticing those that come online. Any can be offline, CPU 0 too.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use super::clock::now;

const FOLDER: &str = "/sys/devices/system/cpu";
const CHECK_PERIOD_NS: u64 = 50_000_000;

pub fn online() -> io::Result<Vec<u32>> {
    aya::util::online_cpus().map_err(|(_, cause)| cause)
}

/// How many CPUs the machine can have.
pub fn possible() -> io::Result<usize> {
    aya::util::nr_cpus().map_err(|(_, cause)| cause)
}

/// The CPUs that are plugged in, online or not.
pub fn present() -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(FOLDER)?.flatten();
    Ok(entries
        .filter_map(|it| it.file_name().to_str()?.strip_prefix("cpu")?.parse().ok())
        .collect())
}

/// A CPU's NUMA node. A kernel without NUMA has only node 0.
pub fn node_of(cpu: u32) -> u32 {
    let mut entries = fs::read_dir(format!("{FOLDER}/cpu{cpu}")).into_iter().flatten().flatten();
    entries.find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok()).unwrap_or(0)
}

/// Whether perf can use the CPUs' hardware counters, which most virtual machines hide.
pub fn have_pmu() -> bool {
    let sources = fs::read_dir("/sys/bus/event_source/devices").into_iter().flatten().flatten();
    sources.into_iter().any(|source| source.path().join("events/instructions").exists())
}

/// The caller's own CPU. It is online, so it serves for a perf event where any CPU will do.
pub fn current() -> u32 {
    rustix::thread::sched_getcpu() as u32
}

/// Notices CPUs that come online. The kernel takes no CPU-wide perf event for an offline CPU, and
/// ends those of a CPU that goes offline, so they must be opened after each arrival.
#[derive(Debug)]
pub struct Hotplug {
    /// The CPUs that have their events, each with its [`generation`].
    adopted: BTreeMap<u32, u64>,
    /// When a check last left no online CPU without its events.
    complete_at: u64,
}

impl Hotplug {
    /// Call it before opening events on [`Self::cpus`].
    pub fn watch() -> io::Result<Self> {
        let adopted = online()?.into_iter().map(|cpu| (cpu, generation(cpu))).collect();
        Ok(Self { adopted, complete_at: now() })
    }

    pub fn cpus(&self) -> impl Iterator<Item = u32> {
        self.adopted.keys().copied()
    }

    pub fn is_due(&self) -> bool {
        now().saturating_sub(self.complete_at) >= CHECK_PERIOD_NS
    }

    /// Calls `adopt` for each CPU that has come online, with the longest time in nanoseconds that it
    /// can have run unnoticed. A CPU that perf doesn't take yet is offered again by the next call.
    pub fn adopt_arrivals(
        &mut self,
        mut adopt: impl FnMut(u32, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let (began, mut is_complete) = (now(), true);
        for cpu in online()? {
            let generation = generation(cpu);
            if self.adopted.get(&cpu) == Some(&generation) {
                continue;
            }
            match adopt(cpu, began.saturating_sub(self.complete_at)) {
                Err(cause) if cause.raw_os_error() == Some(libc::ENODEV) => is_complete = false,
                outcome => drop(self.adopted.insert(cpu, outcome.map(|()| generation)?)),
            }
        }
        if is_complete {
            self.complete_at = began;
        }
        Ok(())
    }
}

/// The kernel makes a CPU's `topology` folder anew each time that the CPU comes online. Its inode
/// number thus gives away a CPU that left and returned between two checks, as in a suspend.
fn generation(cpu: u32) -> u64 {
    fs::metadata(format!("{FOLDER}/cpu{cpu}/topology")).map_or(0, |folder| folder.ino())
}
