//! The back end for kernels without BPF. Kprobe and uprobe events fetch what the handlers will ask
//! for, perf brings the records here, and the evaluator runs the handlers on them.
//!
//! Before a hit: `needs` finds the reads, `fetch` makes arguments of them, `definition` spells
//! those, and `stream` puts them in place. After it: `reader` builds a `snapshot` for a `hit`.

pub mod added;
mod address;
mod attach;
mod cgroup;
mod definition;
mod duplicates;
mod events_file;
mod features;
mod fetch;
pub(super) mod group;
mod hit;
mod hotplug;
mod needs;
mod per_cpu;
mod probe;
mod reader;
mod run;
mod sample;
pub(super) mod semaphores;
mod snapshot;
mod stream;
pub mod sweeper;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::io::ErrorKind;

pub(crate) use self::definition::max_active;
use definition::{AnchorNames, argument_text};
use events_file::{events_file, open_to_append};
pub(crate) use features::Features;
use probe::Probes;
use probe_common::plan::{Plan, Side};
use probe_host::error::{Error, Result};
use probe_host::notice;
use probe_host::sys::tracefs::{Tracefs, why_shut_out};
pub(crate) use run::Run;

/// Whether this process can define events, or why not. It changes nothing.
pub(crate) fn availability() -> Result<()> {
    let tracefs = Tracefs::open()?;
    let open = |side| open_to_append(&tracefs, events_file(side));
    match open(Side::Kernel).or_else(|_| open(Side::User)) {
        Ok(_) => Ok(()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            Err(Error::system("this kernel's tracefs has neither kprobe nor uprobe events")
                .hint("use a kernel built with CONFIG_KPROBE_EVENTS and CONFIG_UPROBE_EVENTS"))
        }
        Err(cause) => {
            Err(Error::system(format!("can't write to tracefs: {cause}")).hint(why_shut_out()))
        }
    }
}

/// A line of `kprobe_events` or `uprobe_events` for each probe on code, as the running kernel takes
/// it. Without the right to ask that, it is for a recent one.
pub fn definitions(plan: &Plan) -> Result<Vec<String>> {
    let running = Tracefs::open().and_then(|tracefs| Features::of(&tracefs));
    definitions_for(plan, running.map_or(Features::ALL, |it| Features { cgroup_ids: true, ..it }))
}

fn definitions_for(plan: &Plan, features: Features) -> Result<Vec<String>> {
    let anchors = AnchorNames::Symbolic(plan.anchors.clone());
    let Probes { probes, refused, warnings } =
        Probes::new(plan, features, &anchors, false, &|_| Vec::new());
    if let Some(reason) = refused.values().next().filter(|_| probes.is_empty()) {
        return Err(Error::request(reason));
    }
    refused.values().chain(&warnings).for_each(notice::warn);
    let max_active = Some(max_active(probes.len()));
    let mut taken = HashSet::new();
    let mut lines = Vec::new();
    for probe in probes.iter().filter(|probe| probe.trigger.side().is_some()) {
        let place = definition::place(probe.trigger).ok_or_else(|| {
            Error::request("a tracefs definition can't hold a space, `#` or other odd character")
                .hint("name the file by a link with a plain path")
        })?;
        let label = definition::label(probe.trigger)
            + if probe.trigger.is_return() { "_return" } else { "" };
        let event = format!("bprobe/{}", definition::unused(&mut taken, &label));
        let texts = probe.arguments.iter().map(|argument| argument_text(argument, &anchors));
        let arguments = definition::readable_names(probe).into_iter().zip(texts);
        lines.push(definition::line(probe.trigger, max_active, &event, &place, arguments));
    }
    Ok(lines)
}
