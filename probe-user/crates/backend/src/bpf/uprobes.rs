//! Attaches uprobes so that only the processes of the scope get their breakpoints.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use probe_common::plan::Side;
use probe_ebpf::{Attachment, Program};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::perf_event::counter;
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::{is_withheld, maps};

use super::attach::Attacher;
use super::links::{Hook, Links};
use super::multi::Attachments;
use crate::confinement::{self, Confinement, Root};
use crate::tracefs::group::Group;
use crate::{Scope, Setup, refusal};

/// Which processes get the breakpoints.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Everyone,
    /// The process of `-p`, by the kernel's pid filter, which goes by the main thread alone.
    MainThread(u32),
    /// The tasks of the scope, by [`ScopedEvents`].
    Scope,
}

/// The fields drop in their order, after the hooks: tracefs lets go of an event only once perf has.
pub(super) struct ScopedEvents {
    pub(super) confinement: Confinement,
    group: Group,
}

impl Reach {
    /// The narrowest that this kernel and our rights allow. It warns if that is not the scope.
    pub(super) fn choose(setup: &Setup<'_>, links: &mut Links, has_started: bool) -> Self {
        let Some(roots) = Root::of_uprobes(setup.plan, &setup.scope) else { return Self::Everyone };
        let cause =
            match links.scoped.take().map_or_else(|| ScopedEvents::new(&roots, has_started), Ok) {
                Ok(events) => {
                    links.scoped = Some(events);
                    return Self::Scope;
                }
                Err(error) => format!("only tracefs can follow a scope ({})", error.message()),
            };
        match roots[..] {
            [Root::Process(pid)] if maps::proc_folder(pid).ends_with(pid.to_string()) => {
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

    pub(super) fn pid_filter(self) -> Option<u32> {
        if let Self::MainThread(pid) = self { Some(pid) } else { None }
    }
}

impl Links {
    /// Moves the breakpoints of confined uprobes into the processes that join the scope, and out of
    /// those that leave. One process keeps them: that whose event runs the program.
    pub(super) fn set_scope(&mut self, scope: &Scope) -> std::io::Result<()> {
        let (Some(ScopedEvents { confinement, .. }), Some(roots)) =
            (&mut self.scoped, Root::of(scope))
        else {
            return Ok(());
        };
        confinement.set_roots(&roots)?;
        for hook in self.hooks.iter_mut() {
            if let Hook::ScopedUprobes { id, on_tasks, .. } = hook {
                confinement.follow_roots(on_tasks, counter(*id), &[None], &mut 0)?;
            }
        }
        Ok(())
    }
}

impl ScopedEvents {
    fn new(roots: &[Root], has_started: bool) -> Result<Self> {
        if is_withheld("uprobe_events") {
            return Err(Error::system("it has no uprobe events"));
        }
        let group = Group::claim(Tracefs::open()?)?;
        let confinement =
            Confinement::start(roots, false, has_started).doing(|| "watch for new tasks")?;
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
        for probes in events.values() {
            let mut attach = |some: &[_]| self.attach_as_one_event(loaded.as_fd(), some);
            for (refused, cause) in refusal::by_halves(Side::User, probes, &mut attach)? {
                self.refuse_together(&refused, cause)?;
            }
        }
        Ok(())
    }

    fn attach_as_one_event<'p>(
        &mut self,
        program: BorrowedFd<'_>,
        probes: &[&'p Attachment],
    ) -> Result<Option<refusal::Refused<&'p Attachment>>> {
        let Some(ScopedEvents { confinement, group }) = &mut self.links.scoped else {
            return Ok(None);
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
        let id = defined.first().map(|_| group.format(&name)).transpose()?.map(|it| it.id);
        let opened = id.map(|id| {
            let on_tasks = confinement.open(counter(id), &[None])?;
            Ok((id, confinement.open_for_program(id)?, on_tasks))
        });
        if matches!(opened, Some(Err(_))) {
            group.remove(Side::User, &name);
        }
        refused.iter().try_for_each(|(probe, reason)| self.refuse(probe, reason))?;

        match opened {
            None => Ok(None),
            Some(Ok((id, event, on_tasks))) => {
                let link =
                    self.connect(program, &event, defined[0]).doing(|| "attach to a uprobe")?;
                self.links.add(Hook::ScopedUprobes {
                    _link: link,
                    id,
                    on_tasks,
                    _with_program: event,
                });
                Ok(None)
            }
            Some(Err(cause)) => Ok(Some((defined, cause))),
        }
    }
}
