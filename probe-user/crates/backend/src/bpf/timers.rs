//! Runs programs by the clock: `profile:` on each CPU's own, and `interval:` from a thread of ours.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use probe_common::plan::Trigger;
use probe_host::sys::bpf::run_once;
use probe_host::sys::clock::now;
use probe_host::sys::cpus::Hotplug;
use probe_host::sys::perf_event::{PerfEvent, cpu_clock};
use probe_host::worker::Worker;

use crate::intervals::Intervals;

/// The `profile:` probes.
#[derive(Default)]
pub(super) struct Profiles {
    /// From the first probe on.
    hotplug: Option<Hotplug>,
    probes: Vec<Profile>,
}

struct Profile {
    program: OwnedFd,
    period_ns: u64,
    clocks: BTreeMap<u32, PerfEvent>,
    /// The ticks that no clock in `clocks` can tell of: those of ended clocks, and of a CPU without one.
    missed: u64,
}

impl Profiles {
    pub(super) fn add(&mut self, program: BorrowedFd<'_>, period_ns: u64) -> io::Result<()> {
        let hotplug = match &mut self.hotplug {
            Some(hotplug) => hotplug,
            none => none.insert(Hotplug::watch()?),
        };
        let program = program.try_clone_to_owned()?;
        let mut probe = Profile { program, period_ns, clocks: BTreeMap::new(), missed: 0 };
        for cpu in hotplug.cpus() {
            probe.clocks.insert(cpu, probe.open_clock(cpu)?);
        }
        self.probes.push(probe);
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.probes.is_empty()
    }

    pub(super) fn start(&self) -> io::Result<()> {
        self.probes.iter().flat_map(|probe| probe.clocks.values()).try_for_each(PerfEvent::enable)
    }

    pub(super) fn is_cpu_check_due(&self) -> bool {
        self.hotplug.as_ref().is_some_and(Hotplug::is_due)
    }

    /// Starts clocks on the CPUs that have come online.
    pub(super) fn follow_cpus(&mut self) -> io::Result<()> {
        let Self { hotplug: Some(hotplug), probes } = self else { return Ok(()) };
        hotplug.adopt_arrivals(|cpu, unseen_ns| {
            for probe in probes.iter_mut() {
                let clock = probe.open_clock(cpu)?;
                if let Some(ended) = probe.clocks.remove(&cpu) {
                    probe.missed += ended.throttled_ticks(probe.period_ns)?;
                }
                clock.enable()?;
                probe.clocks.insert(cpu, clock);
                probe.missed += unseen_ns / probe.period_ns.max(1);
            }
            Ok(())
        })
    }

    pub(super) fn missed(&self) -> Option<u64> {
        let of_probe = |probe: &Profile| {
            let throttled =
                probe.clocks.values().map(|clock| clock.throttled_ticks(probe.period_ns).ok());
            Some(probe.missed + throttled.sum::<Option<u64>>()?)
        };
        self.probes.iter().map(of_probe).sum()
    }
}

impl Profile {
    fn open_clock(&self, cpu: u32) -> io::Result<PerfEvent> {
        let event = PerfEvent::open(cpu_clock(self.period_ns), None, Some(cpu))?;
        event.set_program(self.program.as_fd())?;
        Ok(event)
    }
}

/// The programs that user space runs itself: those of `Begin`, `End` and `Interval` sites.
pub(super) type DirectPrograms = Arc<[(Trigger, OwnedFd)]>;

/// The threads that run the `interval:` probes. They go on while the output keeps the rest waiting.
#[derive(Default)]
pub(super) struct Ticker {
    threads: Vec<Worker>,
    missed: Arc<AtomicU64>,
}

impl Ticker {
    /// Runs those of the programs whose trigger is an interval.
    pub(super) fn start(&mut self, programs: &DirectPrograms) -> io::Result<()> {
        let mut intervals = Intervals::default();
        intervals.add(programs.iter().map(|(trigger, _)| trigger).enumerate(), now());
        if intervals.next_due().is_none() {
            return Ok(());
        }
        let (programs, missed) = (Arc::clone(programs), Arc::clone(&self.missed));
        let thread = Worker::spawn(move |sleep| {
            while let Some(due) = intervals.next_due()
                && sleep(Duration::from_nanos(due.saturating_sub(now())))
            {
                if let Some(tick) = intervals.next_until(now()) {
                    let has_failed = run_once(programs[tick.probe].1.as_fd()).is_err();
                    missed.fetch_add(tick.skipped + u64::from(has_failed), Ordering::Relaxed);
                }
            }
        })?;
        self.threads.push(thread);
        Ok(())
    }

    pub(super) fn stop(&mut self) {
        self.threads.clear();
    }

    pub(super) fn missed(&self) -> u64 {
        self.missed.load(Ordering::Relaxed)
    }
}
