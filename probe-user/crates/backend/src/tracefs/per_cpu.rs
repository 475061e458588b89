//! A stream's perf events, one on each CPU, and what it takes to open one on a CPU that comes online.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;

use perf_event_open_sys::bindings::perf_event_attr;
use probe_host::sys::cpus;
use probe_host::sys::perf_event::{PerfEvent, counter};
use probe_host::sys::perf_record;

use crate::confinement::{Confinement, TaskEvent};

/// How the events are opened.
pub(super) struct Recipe {
    pub(super) attr: perf_event_attr,
    pub(super) cgroup: Option<Rc<File>>,
    pub(super) filter: Option<CString>,
    /// It is a uprobe whose events are on the tasks of the scope, and not on whole CPUs.
    pub(super) is_confined: bool,
    /// For a timer.
    pub(super) period_ns: Option<u64>,
    /// Tracefs counts the hits on all CPUs: it is a kprobe or uprobe event.
    pub(super) is_profiled: bool,
}

/// What the events have counted.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    /// The hits that the kernel tried to put in a ring. For a timer, nanoseconds.
    pub(super) sent: u64,
    /// The hits that reached perf, with those that a filter or the cgroup then kept from us.
    pub(super) seen: u64,
    /// The ticks that a timer left out.
    pub(super) throttled: u64,
}

struct CpuEvents {
    sampler: PerfEvent,
    /// Counts without the filter and the cgroup, so that the count can be held against that of tracefs.
    witness: Option<PerfEvent>,
}

pub(super) struct PerCpuEvents {
    pub(super) recipe: Recipe,
    by_cpu: BTreeMap<u32, CpuEvents>,
    /// With a confinement, these take the place of `by_cpu`. They outlast hotplug.
    on_tasks: Vec<TaskEvent>,
    /// The counts of events that ended when their CPU went offline, or their task left the scope.
    retired: Counts,
}

impl PerCpuEvents {
    pub(super) fn new(recipe: Recipe, confinement: Option<&mut Confinement>) -> io::Result<Self> {
        let on_tasks = match confinement {
            Some(confinement) => confinement.open(recipe.attr, &present_cpus()?)?,
            None => Vec::new(),
        };
        Ok(Self { recipe, by_cpu: BTreeMap::new(), on_tasks, retired: Counts::default() })
    }

    /// Brings the events on tasks in line with the confinement's roots. New ones are not connected
    /// to a ring until [`Self::open_on`].
    pub(super) fn follow_roots(&mut self, confinement: &mut Confinement) -> io::Result<()> {
        let Self { recipe, on_tasks, retired, .. } = self;
        confinement.follow_roots(on_tasks, recipe.attr, &present_cpus()?, &mut retired.sent)
    }

    /// Opens a CPU's events, in place of any that it had.
    pub(super) fn open_on(&mut self, cpu: u32, ring: &PerfEvent, enable: bool) -> io::Result<()> {
        if self.recipe.is_confined {
            for TaskEvent { event, .. } in self.on_tasks.iter().filter(|it| it.cpu == Some(cpu)) {
                event.redirect_to(ring)?;
                if enable {
                    event.enable()?;
                }
            }
            return Ok(());
        }
        let Recipe { attr, cgroup, filter, is_profiled, .. } = &self.recipe;
        let sampler = match cgroup {
            Some(cgroup) => PerfEvent::open_in_cgroup(*attr, cgroup.as_fd(), cpu)?,
            None => PerfEvent::open(*attr, None, Some(cpu))?,
        };
        sampler.redirect_to(ring)?;
        filter.iter().try_for_each(|filter| sampler.set_filter(filter))?;
        let counting = perf_record::for_ring(counter(attr.config));
        let witness = (*is_profiled && (cgroup.is_some() || filter.is_some()))
            .then(|| PerfEvent::open(counting, None, Some(cpu)))
            .transpose()?;
        let new = CpuEvents { sampler, witness };
        if let Some(old) = self.by_cpu.remove(&cpu) {
            old.all().try_for_each(PerfEvent::disable)?;
            self.retired = self.add_counts(self.retired, &old)?;
        }
        new.all().filter(|_| enable).try_for_each(PerfEvent::enable)?;
        self.by_cpu.insert(cpu, new);
        Ok(())
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &PerfEvent> {
        self.by_cpu
            .values()
            .flat_map(CpuEvents::all)
            .chain(self.on_tasks.iter().map(|it| &it.event))
    }

    pub(super) fn counts(&self) -> io::Result<Counts> {
        if self.recipe.is_confined {
            let sent =
                self.retired.sent + self.all().map(PerfEvent::count).sum::<io::Result<u64>>()?;
            return Ok(Counts { sent, seen: sent, throttled: 0 });
        }
        self.by_cpu.values().try_fold(self.retired, |sum, events| self.add_counts(sum, events))
    }

    fn add_counts(&self, mut sum: Counts, events: &CpuEvents) -> io::Result<Counts> {
        let sent = events.sampler.count()?;
        sum.sent += sent;
        sum.seen += events.witness.as_ref().map_or(Ok(sent), PerfEvent::count)?;
        if let Some(period_ns) = self.recipe.period_ns {
            sum.throttled += events.sampler.throttled_ticks(period_ns)?;
        }
        Ok(sum)
    }
}

/// Events on tasks are opened for offline CPUs too: a later one would not reach the descendants
/// that exist by then.
fn present_cpus() -> io::Result<Vec<Option<u32>>> {
    Ok(cpus::present()?.into_iter().map(Some).collect())
}

impl CpuEvents {
    fn all(&self) -> impl Iterator<Item = &PerfEvent> {
        std::iter::once(&self.sampler).chain(&self.witness)
    }
}
