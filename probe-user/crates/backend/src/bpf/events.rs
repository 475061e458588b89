//! The kprobes that only an event in tracefs can be: one in a module, which the kernel sets again
//! each time that the module is loaded, and a return probe with room for many calls under way.

use std::io;

use probe_common::plan::{KernelCode, Trigger};
use probe_host::error::Result;
use probe_host::sys::modules;
use probe_host::sys::tracefs::Tracefs;

use super::attach::as_io;
use crate::tracefs::Features;
use crate::tracefs::group::Group;
use crate::tracefs::max_active;

/// Its events must be closed before it is dropped.
#[derive(Default)]
pub(super) struct KprobeEvents {
    /// Claimed on first use.
    group: Option<Result<Group>>,
    /// The events whose misses are true ones.
    names: Vec<String>,
    /// An older kernel counts each failed read of a program as a miss.
    has_true_misses: Option<bool>,
}

pub(super) fn waits_for_module(code: &KernelCode) -> bool {
    code.module.as_deref().is_some_and(|name| !modules::folder(name).exists())
}

impl KprobeEvents {
    /// Defines an event, and gives its id for perf. `probes` is how many share its program.
    pub(super) fn define(&mut self, trigger: &Trigger, probes: usize) -> io::Result<u64> {
        let group = self.group.get_or_insert_with(|| Group::claim(Tracefs::open()?));
        let group = group.as_mut().map_err(|error| as_io(error))?;
        let name = group.new_event_name("bpf");
        group.define(trigger, Some(max_active(probes)), &name, []).map_err(io::Error::other)?;
        let id = group.format(&name).map_err(|error| as_io(&error))?.id;
        let has_true_misses = *self
            .has_true_misses
            .get_or_insert_with(|| Features::of(&group.tracefs).is_ok_and(|it| it.true_misses));
        self.names.extend((has_true_misses || trigger.is_return()).then_some(name));
        Ok(id)
    }

    /// The hits that the kernel missed on all of them.
    pub(super) fn missed(&self) -> u64 {
        let Some(Ok(group)) = &self.group else { return 0 };
        let profiles = group.profiles();
        let misses =
            self.names.iter().filter_map(|name| profiles.get(name)).map(|books| books.misses);
        misses.fold(0, u64::saturating_add)
    }
}
