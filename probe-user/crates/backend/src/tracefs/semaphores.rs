//! Raises the semaphores that the kernel would get wrong: see [`crate::semaphore_flags::layout`].
//!
//! A process that starts later gets them as its loader maps the file. They are lowered at the end,
//! by the sweeper if the run is killed. The locks and the sweeper are those of a tracefs group, also
//! when the probes run on BPF.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use probe_common::plan::{Plan, Trigger};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::perf_record::{Record, RecordKind};
use probe_host::sys::perf_ring::Watch;
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::watcher::{Listener, Watcher};

use super::group::{Group, open_lock_file};
use crate::Scope;
use crate::batches::{BatchId, ByBatch};
use crate::confinement::Root;
use crate::semaphore_flags::layout::Layouts;
use crate::semaphore_flags::{Flag, Flags};

/// The bits of a semaphore's high byte, but for the sign: the kernel takes it for a `short`.
const BITS: u32 = 7;
/// A run owns a bit of a file's semaphores by the lock on one byte from here on. Groups lock lower ones.
const FIRST_LOCK: u32 = 1 << 30;
const TOO_LATE: &str = "a process started before bprobe had raised a marker's semaphore, which the \
                        kernel can't do in a file with this layout";

#[derive(Default)]
pub(crate) struct Semaphores {
    raised: ByBatch<Raised>,
    /// A watcher that is gone now was late.
    was_late: bool,
}

/// The semaphores of the sites that were added together.
struct Raised {
    flags: Arc<Flags>,
    /// One for each root of the scope, or one under `None` for the whole machine.
    watchers: HashMap<Option<Root>, Watcher<Raiser>>,
    /// It holds the locks and the sweeper.
    _group: Group,
}

impl Semaphores {
    /// Raises those that the kernel can't, and gives the plan without them.
    pub(crate) fn raise<'p>(
        &mut self,
        plan: &'p Plan,
        scope: &Scope,
        has_started: bool,
    ) -> Result<Cow<'p, Plan>> {
        let mut layouts = Layouts::default();
        let flags = plan.sites.iter().map(|site| layouts.aliased_semaphore(&site.trigger));
        let flags: Vec<Option<Flag>> = flags.collect();
        let aliased: HashSet<Flag> = flags.iter().flatten().cloned().collect();
        if aliased.is_empty() {
            return Ok(Cow::Borrowed(plan));
        }
        let mut rest = plan.clone();
        for (site, flag) in rest.sites.iter_mut().zip(&flags) {
            if let (Trigger::Marker { semaphore, .. }, Some(_)) = (&mut site.trigger, flag) {
                *semaphore = None;
            }
        }

        let mut group = Tracefs::open().and_then(Group::claim).map_err(|error| {
            error.hint("bprobe has to raise this marker's semaphore itself, which takes root")
        })?;
        let flags = aliased.into_iter().map(|flag| with_free_bit(flag, &group));
        let flags = flags.collect::<Result<Vec<_>>>()?;
        group.lower_if_killed(&flags)?;
        let write_lock = open_lock_file(&group.tracefs).doing(|| "open a lock for semaphores")?;
        let flags = Arc::new(Flags::new(flags, write_lock));

        let mut raised = Raised { flags, watchers: HashMap::new(), _group: group };
        // A new watcher can't find the descendants that a process has by now.
        let has_descendants = scope.children || (scope.pids.is_none() && has_started);
        match Root::of(scope).filter(|_| !has_descendants) {
            Some(roots) => roots.into_iter().try_for_each(|root| raised.cover(Some(root)))?,
            None => raised.cover(None)?,
        }
        self.raised.push(raised);
        Ok(Cow::Owned(rest))
    }

    pub(crate) fn seal(&mut self, batch: BatchId) {
        self.raised.seal(batch);
    }

    /// Lowers those of some sites, and frees their watchers and locks.
    pub(crate) fn lower(&mut self, batch: BatchId) {
        self.was_late = self.may_have_missed();
        self.raised.remove(batch);
    }

    /// Raises the semaphores in the processes that join the scope, and lowers them in those that leave.
    pub(crate) fn set_scope(&mut self, scope: &Scope) -> Result<()> {
        let (Some(pids), false) = (&scope.pids, scope.children) else { return Ok(()) };
        self.was_late = self.may_have_missed();
        for raised in self.raised.iter_mut() {
            let has_left =
                |root: &Option<Root>, _: &mut _| root.is_some_and(|it| !pids.contains(&it.pid()));
            for (root, watcher) in raised.watchers.extract_if(has_left) {
                drop(watcher);
                // This fails only for a process that has ended.
                root.into_iter().for_each(|root| drop(raised.flags.set(root.pid(), false)));
            }
            pids.iter().try_for_each(|pid| raised.cover(Some(Root::Process(*pid))))?;
        }
        Ok(())
    }

    /// Whether some process may have passed a marker before its semaphore was raised.
    pub(crate) fn may_have_missed(&self) -> bool {
        let mut watchers = self.raised.iter().flat_map(|raised| raised.watchers.values());
        self.was_late || watchers.any(|watcher| watcher.with_cpus_checked(|it| it.was_late))
    }
}

impl Raised {
    /// Raises the semaphores under a root, now and whenever a process there maps their file.
    fn cover(&mut self, root: Option<Root>) -> Result<()> {
        if self.watchers.contains_key(&root) {
            return Ok(());
        }
        let flags = self.flags.clone();
        let raiser = Raiser { flags, root, served: HashSet::new(), was_late: false };
        let watch = Watch { data_mappings: true, family: root.map(Root::pid), ..Watch::default() };
        let watcher = Watcher::start(watch, raiser).doing(|| "watch for new mappings")?;
        self.watchers.insert(root, watcher);
        match root {
            Some(Root::Command(_) | Root::Family(_)) => {}
            Some(Root::Process(pid)) => {
                let raised = self.flags.set(pid, true);
                raised.doing(|| format!("raise a marker's semaphore in process {pid}"))?;
            }
            None => self.flags.set_everywhere(true),
        }
        Ok(())
    }
}

impl Drop for Raised {
    fn drop(&mut self) {
        self.watchers.clear();
        self.flags.set_everywhere(false);
    }
}

/// Other runs may raise the same semaphore, and end at other times.
fn with_free_bit(flag: Flag, group: &Group) -> Result<Flag> {
    let locks = FIRST_LOCK + (flag.inode as u32 & 0xff_ffff) * BITS;
    let bit = (0..BITS).find(|bit| group.try_lock(locks + bit)).ok_or_else(|| {
        Error::system(format!("{BITS} other runs raise the semaphores of this marker's file"))
            .hint("end one of them")
    })?;
    Ok(Flag { mask: 1 << bit, ..flag })
}

struct Raiser {
    flags: Arc<Flags>,
    root: Option<Root>,
    /// The living processes in which a semaphore was raised.
    served: HashSet<u32>,
    was_late: bool,
}

impl Raiser {
    fn serve(&mut self, pid: u32) {
        match self.flags.set(pid, true) {
            Ok(outcome) if outcome.was_relocated => self.note_gap(TOO_LATE),
            Ok(outcome) if outcome.maps_file => {
                self.served.extend(outcome.has_changed.then_some(pid))
            }
            // The process has ended, or is done with the file.
            _ if self.served.contains(&pid) => {}
            _ => self.note_gap(TOO_LATE),
        }
    }

    fn note_gap(&mut self, cause: &str) {
        if !std::mem::replace(&mut self.was_late, true) {
            notice::warn(format_args!("hits may be missed: {cause}"));
        }
    }
}

impl Listener for Raiser {
    fn hear(&mut self, record: &Record<'_>) {
        let pid = record.task.pid;
        let is_other = matches!(self.root, Some(Root::Process(only)) if only != pid);
        let is_wanted = !is_other && pid != std::process::id();
        match record.kind {
            RecordKind::Mapping(it)
                if is_wanted
                    && self
                        .flags
                        .all
                        .iter()
                        .any(|flag| flag.is_in(it.inode, it.file_offset, it.len)) =>
            {
                self.serve(pid)
            }
            RecordKind::Exit if record.task.tid == pid => drop(self.served.remove(&pid)),
            RecordKind::Lost(_) => self.note_gap(TOO_LATE),
            _ => {}
        }
    }

    fn note_unwatched_cpu(&mut self) {
        self.note_gap(
            "a CPU came online, and a process may have started there without a marker's semaphore",
        );
        // The gap is told, whether or not this ends it.
        match self.root {
            Some(root) => drop(self.flags.set(root.pid(), true)),
            None => self.flags.set_everywhere(true),
        }
    }
}
