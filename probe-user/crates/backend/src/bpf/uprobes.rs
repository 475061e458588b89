//! Attaches uprobes so that only the processes of the scope get their breakpoints.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use probe_common::plan::Side;
use probe_ebpf::{Attachment, Program};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::{is_withheld, maps};

use super::attach::Attacher;
use super::links::Hook;
use super::multi::Attachments;
use crate::confinement::{self, Confinement, Root};
use crate::tracefs::group::Group;
use crate::{Setup, refusal};

/// Which processes get the breakpoints.
#[derive(Default)]
pub(super) enum Reach {
    #[default]
    Everyone,
    /// The process of `-p`, by the kernel's pid filter, which goes by the main thread alone.
    MainThread(u32),
    Scope(ScopedEvents),
}

/// The fields drop in their order, after the hooks: tracefs lets go of an event only once perf has.
pub(super) struct ScopedEvents {
    confinement: Confinement,
    group: Group,
}

impl Reach {
    /// The narrowest that this kernel and our rights allow. It warns if that is not the scope.
    pub(super) fn choose(setup: &Setup<'_>) -> Self {
        let Some(root) = Root::of_uprobes(setup.plan, &setup.scope) else { return Self::Everyone };
        let cause = match ScopedEvents::new(root) {
            Ok(events) => return Self::Scope(events),
            Err(error) => format!("only tracefs can follow a scope ({})", error.message()),
        };
        match root {
            Root::Process(pid) if maps::proc_folder(pid).ends_with(pid.to_string()) => {
                notice::warn(format_args!(
                    "hits may be missed if the main thread leaves or another one execs: {cause}"
                ));
                Self::MainThread(pid)
            }
            _ => {
                confinement::warn_of_bystanders(cause);
                Self::Everyone
            }
        }
    }

    pub(super) fn pid_filter(&self) -> Option<u32> {
        if let Self::MainThread(pid) = self { Some(*pid) } else { None }
    }

    pub(super) fn is_scope(&self) -> bool {
        matches!(self, Self::Scope(_))
    }

    pub(super) fn may_have_missed(&self) -> bool {
        matches!(self, Self::Scope(events) if events.confinement.may_have_missed())
    }
}

impl ScopedEvents {
    fn new(root: Root) -> Result<Self> {
        if is_withheld("uprobe_events") {
            return Err(Error::system("it has no uprobe events"));
        }
        let group = Group::claim(Tracefs::open()?)?;
        let confinement = Confinement::start(root, false).doing(|| "watch for new tasks")?;
        Ok(Self { confinement, group })
    }
}

impl Attacher<'_> {
    pub(super) fn attach_in_scope(
        &mut self,
        program: &Program,
        wanted: Attachments<'_>,
    ) -> Result<()> {
        let loaded = self.loader.load(program)?;
        let mut events: BTreeMap<u32, Attachments<'_>> = BTreeMap::new();
        for attachment in wanted {
            events.entry(attachment.event).or_default().push(attachment);
        }
        events.values().try_for_each(|probes| self.attach_as_one_event(loaded.as_fd(), probes))
    }

    fn attach_as_one_event(
        &mut self,
        program: BorrowedFd<'_>,
        probes: &[&Attachment],
    ) -> Result<()> {
        let Reach::Scope(ScopedEvents { confinement, group }) = &mut self.links.reach else {
            return Ok(());
        };
        let name = group.new_event_name("bpf");
        let (mut defined, mut refused) = (Vec::new(), Vec::new());
        for probe in probes {
            probe_host::sys::interrupt::check()?;
            match group.define(&probe.trigger, None, &name, []) {
                Ok(()) => defined.push(*probe),
                Err(reason) => refused.push((probe, reason)),
            }
        }
        let id =
            defined.first().map(|_| group.tracefs.event_id(&group.name(), &name)).transpose()?;
        let opened = id.map(|id| {
            let placing = confinement.open(confinement::counter(id), &[None])?;
            Ok((confinement.open_for_program(id)?, placing))
        });
        if matches!(opened, Some(Err(_))) {
            group.remove(Side::User, &name);
        }
        refused.iter().try_for_each(|(probe, reason)| self.refuse(probe, reason))?;

        match (opened, &defined[..]) {
            (None, _) => Ok(()),
            (Some(Ok((event, placing))), _) => {
                let link =
                    self.connect(program, &event, defined[0]).doing(|| "attach to a uprobe")?;
                let events = placing.into_iter().map(|(_, event)| event).chain([event]).collect();
                self.links.add(Hook::ScopedUprobes { _link: link, _events: events });
                Ok(())
            }
            (Some(Err(cause)), [culprit]) => self.note_failure(culprit, cause),
            (Some(Err(cause)), _) if !refusal::may_be_one_site(&cause) => {
                let reason = refusal::reason(&defined[0].trigger, cause)?;
                defined.iter().try_for_each(|probe| self.refuse(probe, &reason))
            }
            // One instruction that can't take a probe fails them all, so look for it.
            (Some(Err(_)), _) => {
                let (some, others) = defined.split_at(defined.len() / 2);
                self.attach_as_one_event(program, some)?;
                self.attach_as_one_event(program, others)
            }
        }
    }
}
