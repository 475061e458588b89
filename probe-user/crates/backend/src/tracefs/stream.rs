//! Putting probes in place: their events in tracefs, and a perf event for each of those on each CPU.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use perf_event_open_sys::bindings::perf_event_attr;
use probe_common::ordered::groups;
use probe_common::plan::{Scoping, Side, Trigger};
use probe_host::error::{Error, Result};
use probe_host::sys::in_first_pid_namespace;
use probe_host::sys::interrupt;
use probe_host::sys::perf_event::{counter, cpu_clock, sampling};
use probe_host::sys::perf_record::for_ring;
use probe_host::sys::perf_ring::Rings;

use super::definition::{AnchorNames, argument_text, label, max_active};
use super::features::Features;
use super::fetch::Argument;
use super::group::Group;
use super::per_cpu::{PerCpuEvents, Recipe};
use super::probe::Probe;
use super::reader::{IN_HARD_INTERRUPT, IN_SOFT_INTERRUPT};
use super::sample::SampleFormat;
use crate::confinement::Confinement;
use crate::refusal;

/// The kernel compares each probe that joins an event with all that are in it.
const MOST_PROBES_IN_EVENT: usize = 512;

/// One event that the kernel sends us the hits of.
pub(super) struct Stream {
    /// Of a kprobe or uprobe event, to find its counts in tracefs.
    pub(super) name: Option<String>,
    /// Positions among the probes. With several, a record's first argument says which it is from.
    pub(super) probes: Vec<usize>,
    /// The offset of the probed address in a record; at a return, of the address returned to.
    /// The arguments follow it.
    pub(super) ip_at: usize,
    pub(super) format: SampleFormat,
    pub(super) events: PerCpuEvents,
    /// The times whose hits count. Events are enabled and disabled one by one, and a hit from
    /// between those steps could lack its partner, as a return lacks its entry.
    pub(super) live: Range<u64>,
}

pub(super) struct Installer<'a, 'p> {
    pub(super) group: &'a mut Group,
    pub(super) rings: &'a Rings,
    /// Of the rings.
    pub(super) lane: usize,
    pub(super) features: Features,
    pub(super) anchors: &'a AnchorNames,
    pub(super) cgroup: Option<&'a Rc<File>>,
    pub(super) confinement: Option<&'a mut Confinement>,
    pub(super) probes: &'a [Probe<'p>],
    pub(super) streams: Vec<Stream>,
    /// The reasons, by position among the probes.
    pub(super) refused: BTreeMap<usize, String>,
}

impl Installer<'_, '_> {
    /// The events start disabled.
    pub(super) fn install_all(&mut self) -> Result<()> {
        let mut on_code = Vec::new();
        for (index, probe) in self.probes.iter().enumerate() {
            interrupt::check()?;
            match probe.trigger {
                Trigger::Tracepoint { group, name } => self.tracepoint(index, group, name)?,
                Trigger::Timer { period_ns } => {
                    self.open_or_refuse(for_ring(cpu_clock(*period_ns)), index)?
                }
                Trigger::Counter(it) => self.open_or_refuse(for_ring(sampling(*it)), index)?,
                trigger => on_code.extend(trigger.side().map(|_| index)),
            }
        }
        // A function runs its newest kprobe first, and those at its entry must see the return
        // address before a return probe replaces it.
        on_code.sort_by_key(|index| {
            let trigger = self.probes[*index].trigger;
            !trigger.is_return() || trigger.in_user_space()
        });
        // Removing an event makes the kernel wait for all CPUs, so alike probes share one.
        let alike = groups(on_code, |index| self.kinship(&self.probes[*index]));
        let most = if self.features.shared_events { MOST_PROBES_IN_EVENT } else { 1 };
        alike.iter().flat_map(|all| all.chunks(most)).try_for_each(|some| {
            interrupt::check()?;
            self.probe_event(some)
        })
    }

    /// What the probes of one event must have in common.
    fn kinship(&self, probe: &Probe<'_>) -> impl Eq + std::hash::Hash + use<> {
        let type_of = |argument: &Argument| match argument {
            Argument::Register(_) | Argument::Word(_) => Some((8, 1)),
            Argument::Echo { .. } => Some((1, 1)),
            Argument::Numbers { width, count, .. } => Some((*width, *count)),
            // A string that is a symbol's name is a type of its own.
            Argument::SymbolCheck(_) => Some((0, 0)),
            _ => None,
        };
        let types: Vec<_> = probe.arguments.iter().map(type_of).collect();
        let filters = (is_narrowed(probe), leaves_us_out(probe));
        (probe.trigger.side(), probe.trigger.is_return(), types, SampleFormat::of(probe), filters)
    }

    fn tracepoint(&mut self, index: usize, group: &str, name: &str) -> Result<()> {
        match self.group.tracefs.event_id(group, name) {
            Ok(id) => self.open_or_refuse(trace_attributes(id), index),
            Err(error) => {
                self.refused.insert(index, error.message().to_owned());
                Ok(())
            }
        }
    }

    fn probe_event(&mut self, members: &[usize]) -> Result<()> {
        let side = members.first().and_then(|index| self.probes[*index].trigger.side());
        let Some(side) = side else { return Ok(()) };
        let mut open = |some: &[usize]| self.open_as_one_event(side, some);
        for (refused, cause) in refusal::by_halves(side, members, &mut open)? {
            let reason = match cause.raw_os_error() {
                // These don't mean the place here: the definition has passed those checks.
                Some(libc::EINVAL | libc::ENOENT | libc::ERANGE) => {
                    format!("the kernel would not enable it: {cause}")
                }
                _ => refusal::reason(self.probes[refused[0]].trigger, cause)?,
            };
            self.refused.extend(refused.iter().map(|index| (*index, reason.clone())));
        }
        Ok(())
    }

    fn open_as_one_event(
        &mut self,
        side: Side,
        members: &[usize],
    ) -> Result<Option<refusal::Refused<usize>>> {
        let first = &self.probes[members[0]];
        let name = self.group.new_event_name(&label(first.trigger));
        let mut defined = Vec::new();
        for (number, index) in members.iter().enumerate() {
            match self.define(&name, &self.probes[*index], (members.len() > 1).then_some(number)) {
                Ok(()) => defined.push(*index),
                Err(reason) => drop(self.refused.insert(*index, reason)),
            }
        }
        if defined.is_empty() {
            return Ok(None);
        }
        let format = self.group.format(&name)?;
        let ip = format.fields.get(usize::from(first.trigger.is_return()));
        let ip_at =
            ip.ok_or_else(|| Error::system(format!("the event {name} has no address")))?.offset;
        match self.open(trace_attributes(format.id), members) {
            Ok(stream) => {
                self.streams.push(Stream { name: Some(name), ip_at: ip_at as usize, ..stream })
            }
            Err(cause) => {
                self.group.remove(side, &name);
                return Ok(Some((defined, cause)));
            }
        }
        Ok(None)
    }

    fn define(&self, name: &str, probe: &Probe<'_>, number: Option<usize>) -> Result<(), String> {
        let texts = probe.arguments.iter().map(|argument| argument_text(argument, self.anchors));
        let texts = number.map(|number| format!("\\{number}:u32")).into_iter().chain(texts);
        let arguments = (0..).map(|position| format!("a{position}")).zip(texts);
        let max_active = self.features.max_active.then(|| max_active(self.probes.len()));
        self.group.define(probe.trigger, max_active, name, arguments)
    }

    fn open_or_refuse(&mut self, attr: perf_event_attr, index: usize) -> Result<()> {
        match self.open(attr, &[index]) {
            Ok(stream) => self.streams.push(stream),
            Err(cause) => drop(
                self.refused.insert(index, refusal::reason(self.probes[index].trigger, cause)?),
            ),
        }
        Ok(())
    }

    fn open(&mut self, mut attr: perf_event_attr, members: &[usize]) -> io::Result<Stream> {
        let probe = &self.probes[members[0]];
        let mut format = SampleFormat::of(probe);
        format.cgroup = format.cgroup && self.features.cgroup_ids;
        format.request(&mut attr);
        let cgroup = self.cgroup.filter(|_| is_narrowed(probe)).cloned();
        let filter = (leaves_us_out(probe) && in_first_pid_namespace())
            .then(|| {
                let (own, interrupts) = (std::process::id(), IN_HARD_INTERRUPT | IN_SOFT_INTERRUPT);
                CString::new(format!("common_pid != {own} || common_flags & {interrupts}"))
            })
            .transpose()?;
        let period_ns =
            matches!(probe.trigger, Trigger::Timer { .. }).then_some(attr.sample_period);
        let is_profiled = probe.trigger.side().is_some();
        let confinement = self.confinement.as_deref_mut().filter(|_| probe.trigger.in_user_space());
        let is_confined = confinement.is_some();
        let recipe = Recipe { attr, cgroup, filter, is_confined, period_ns, is_profiled };
        let mut events = PerCpuEvents::new(recipe, confinement)?;
        for (cpu, ring) in self.rings.outputs(self.lane) {
            events.open_on(cpu, ring, false)?;
        }
        let (probes, live) = (members.to_vec(), 0..u64::MAX);
        Ok(Stream { name: None, probes, ip_at: 0, format, events, live })
    }
}

fn trace_attributes(id: u64) -> perf_event_attr {
    let mut attr = for_ring(counter(id));
    attr.sample_period = 1;
    attr
}

fn is_narrowed(probe: &Probe<'_>) -> bool {
    probe.sites.iter().any(|site| site.scoping != Scoping::Everyone)
}

/// Whether the kernel should drop our own hits before they take room.
fn leaves_us_out(probe: &Probe<'_>) -> bool {
    !probe.sites.is_empty()
        && probe.sites.iter().all(|site| site.scoping.leaves_out_own())
        && !probe.trigger.is_sampled()
}
