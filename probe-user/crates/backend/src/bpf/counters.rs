//! Runs programs as events on each CPU overflow: `perf:` counters, and watchpoints in the kernel.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use perf_event_open_sys::bindings::{PERF_TYPE_BREAKPOINT, PERF_TYPE_SOFTWARE, perf_event_attr};
use probe_host::sys::bpf::run_count;
use probe_host::sys::cpus::Hotplug;
use probe_host::sys::perf_event::PerfEvent;

use super::links::Missed;

#[derive(Default)]
pub(super) struct Counters {
    /// From the first probe on.
    hotplug: Option<Hotplug>,
    probes: Vec<Probe>,
    /// A CPU ran for a while without its events.
    has_gaps: bool,
}

struct Probe {
    program: OwnedFd,
    /// A wide watchpoint has one for each debug register.
    attrs: Vec<perf_event_attr>,
    by_cpu: BTreeMap<u32, Vec<PerfEvent>>,
    /// The overflows of events that ended when their CPU went offline.
    retired: u64,
}

impl Counters {
    pub(super) fn add(
        &mut self,
        program: BorrowedFd<'_>,
        attrs: Vec<perf_event_attr>,
    ) -> io::Result<()> {
        let hotplug = match &mut self.hotplug {
            Some(hotplug) => hotplug,
            none => none.insert(Hotplug::watch()?),
        };
        let program = program.try_clone_to_owned()?;
        let mut probe = Probe { program, attrs, by_cpu: BTreeMap::new(), retired: 0 };
        for cpu in hotplug.cpus() {
            probe.by_cpu.insert(cpu, probe.open_on(cpu)?);
        }
        self.probes.push(probe);
        Ok(())
    }

    fn events(&self) -> impl Iterator<Item = &PerfEvent> {
        self.probes.iter().flat_map(|probe| probe.by_cpu.values().flatten())
    }

    pub(super) fn start(&self) -> io::Result<()> {
        self.events().try_for_each(PerfEvent::enable)
    }

    pub(super) fn stop(&mut self) -> io::Result<()> {
        self.follow_cpus()?;
        self.events().try_for_each(PerfEvent::disable)
    }

    pub(super) fn is_cpu_check_due(&self) -> bool {
        self.hotplug.as_ref().is_some_and(Hotplug::is_due)
    }

    /// Opens the events on the CPUs that have come online.
    pub(super) fn follow_cpus(&mut self) -> io::Result<()> {
        let Self { hotplug: Some(hotplug), probes, has_gaps } = self else { return Ok(()) };
        hotplug.adopt_arrivals(|cpu, _| {
            *has_gaps = true;
            for probe in probes.iter_mut() {
                // The ended events hold their debug registers until they are closed.
                let ended = probe.by_cpu.remove(&cpu).unwrap_or_default();
                probe.retired += probe.overflows(&ended)?;
                drop(ended);
                let events = probe.open_on(cpu)?;
                events.iter().try_for_each(PerfEvent::enable)?;
                probe.by_cpu.insert(cpu, events);
            }
            Ok(())
        })
    }

    pub(super) fn missed(&self, counts_runs: bool) -> Missed {
        let of_probe = |probe: &Probe| {
            let live = probe.by_cpu.values().map(|events| probe.overflows(events).ok());
            let overflows = live.sum::<Option<u64>>().map(|live| live + probe.retired);
            // A hardware counter stands still while the kernel throttles it or lends it to others.
            let is_whole = [PERF_TYPE_SOFTWARE, PERF_TYPE_BREAKPOINT];
            let is_whole = probe.attrs.iter().all(|attr| is_whole.contains(&attr.type_));
            let skipped = skipped_runs(probe.program.as_fd(), overflows, counts_runs);
            skipped + Missed { counted: 0, maybe_more: !is_whole || self.has_gaps }
        };
        self.probes.iter().map(of_probe).fold(Missed::default(), |sum, it| sum + it)
    }
}

/// The kernel skips an overflow's program while another BPF program runs on that CPU. Only the
/// difference between the events' count and the program's shows it.
pub(super) fn skipped_runs(
    program: BorrowedFd<'_>,
    overflows: Option<u64>,
    counts_runs: bool,
) -> Missed {
    match overflows.zip(run_count(program).ok().filter(|_| counts_runs)) {
        Some((overflows, runs)) => {
            Missed { counted: overflows.saturating_sub(runs), maybe_more: false }
        }
        None => Missed { counted: 0, maybe_more: true },
    }
}

impl Probe {
    fn open_on(&self, cpu: u32) -> io::Result<Vec<PerfEvent>> {
        let open = |attr: &perf_event_attr| {
            let event = PerfEvent::open(*attr, None, Some(cpu))?;
            event.set_program(self.program.as_fd()).map(|()| event)
        };
        self.attrs.iter().map(open).collect()
    }

    fn overflows(&self, of_one_cpu: &[PerfEvent]) -> io::Result<u64> {
        let pairs = of_one_cpu.iter().zip(&self.attrs);
        pairs.map(|(event, attr)| Ok(event.count()? / attr.sample_period.max(1))).sum()
    }
}
