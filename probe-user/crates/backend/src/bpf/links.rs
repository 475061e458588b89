//! The live probes: what keeps each attached, what the kernel missed there, and taking them down.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use probe_host::sys::bpf::recursion_misses;
use probe_host::sys::bpf_link::Link;
use probe_host::sys::perf_event::PerfEvent;

use super::counters::Counters;
use super::events::KprobeEvents;
use super::timers::Profiles;
use super::uprobes::ScopedEvents;
use super::watchpoints::Watchpoints;
use crate::batches::ByBatch;
use crate::confinement::TaskEvent;

/// Closing a link mostly waits for a grace period of the kernel, and many can share one.
const CLOSING_THREADS: usize = 64;
const CLOSING_STACK: usize = 64 << 10;

/// Keeps one probe, or many, in place.
pub(super) enum Hook {
    /// One kprobe, with the link that a kernel of 5.15 or later gives it.
    Kprobe {
        link: Option<Link>,
        _event: PerfEvent,
    },
    ManyKprobes(Link),
    /// Many uprobes in one event of tracefs, which is open on each thread where the scope begins.
    ScopedUprobes {
        _link: Option<Link>,
        id: u64,
        on_tasks: Vec<TaskEvent>,
        _with_program: PerfEvent,
    },
    /// A probe with no count of misses of its own.
    Other {
        link: Option<Link>,
        _event: Option<PerfEvent>,
    },
}

#[derive(Default)]
pub(super) struct Links {
    /// Once one is dropped, its program runs no more.
    pub(super) hooks: ByBatch<Hook>,
    /// The programs that the kernel skips while another one runs.
    skippable: Vec<OwnedFd>,
    closing: Vec<JoinHandle<()>>,
    pub(super) events: KprobeEvents,
    pub(super) profiles: Profiles,
    /// Those that have yet to run.
    pub(super) iterators: Vec<Link>,
    pub(super) counters: Counters,
    pub(super) watchpoints: Watchpoints,
    /// The kernel counts how often each program runs.
    pub(super) counts_runs: bool,
    /// It is made for the first uprobes that can be confined to the scope.
    pub(super) scoped: Option<ScopedEvents>,
}

impl Links {
    pub(super) fn add(&mut self, hook: Hook) {
        self.hooks.push(hook);
    }

    pub(super) fn add_skippable(&mut self, program: OwnedFd) {
        self.skippable.push(program);
    }

    pub(super) fn missed(&self) -> Missed {
        let by_hooks = self.hooks.iter().map(|hook| match hook {
            Hook::Kprobe { link, .. } => link.as_ref()?.kprobe_missed(),
            Hook::ManyKprobes(link) => link.kprobes_missed(),
            Hook::ScopedUprobes { .. } | Hook::Other { .. } => Some(0),
        });
        let by_programs = self.skippable.iter().map(|program| {
            // Before Linux 6.7 the field is there, but stays 0 for most kinds of program.
            recursion_misses(program.as_fd()).filter(|count| *count > 0 || self.tells_of_misses())
        });
        let by_events = Missed {
            counted: self.events.missed(),
            maybe_more: self.scoped.as_ref().is_some_and(|it| it.confinement.may_have_missed()),
        };
        // A `profile:` tick that interrupts another BPF program is dropped, and nothing counts that.
        let by_profiles = [
            self.profiles.missed(),
            (self.profiles.is_empty() || self.skippable.is_empty()).then_some(0),
        ];
        let by_events = by_events
            + self.counters.missed(self.counts_runs)
            + self.watchpoints.missed(self.counts_runs);
        by_hooks.chain(by_programs).chain(by_profiles).fold(by_events, |sum, count| {
            sum + Missed { counted: count.unwrap_or(0), maybe_more: count.is_none() }
        })
    }

    fn tells_of_misses(&self) -> bool {
        self.hooks.iter().any(|hook| match hook {
            Hook::Kprobe { link: Some(link), .. }
            | Hook::ManyKprobes(link)
            | Hook::Other { link: Some(link), .. } => link.kprobe_missed().is_some(),
            _ => false,
        })
    }

    pub(super) fn close_and_wait(&mut self) {
        self.close();
        self.closing.drain(..).for_each(|thread| drop(thread.join()));
    }

    /// Takes the probes down in the background. Dropping `self` waits for that.
    pub(super) fn close(&mut self) {
        (self.profiles, self.counters, self.watchpoints) = Default::default();
        let hooks = self.hooks.take_all();
        let threads = hooks.len().min(CLOSING_THREADS);
        let hooks = Arc::new(Mutex::new(hooks));
        for _ in 0..threads {
            let hooks = Arc::clone(&hooks);
            let next = move || hooks.lock().unwrap_or_else(PoisonError::into_inner).pop();
            let close_all = move || std::iter::from_fn(next).for_each(drop);
            // With no thread at all, the hooks are closed here, as the last reference goes.
            self.closing.extend(thread::Builder::new().stack_size(CLOSING_STACK).spawn(close_all));
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.close_and_wait();
    }
}

/// The hits that the kernel skipped.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Missed {
    pub(super) counted: u64,
    /// Some probe has no such count on this kernel.
    pub(super) maybe_more: bool,
}

impl std::ops::Add for Missed {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let counted = self.counted.saturating_add(other.counted);
        Self { counted, maybe_more: self.maybe_more || other.maybe_more }
    }
}
