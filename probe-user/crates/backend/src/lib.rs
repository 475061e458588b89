//! The ways to run a plan, behind one interface.
//!
//! A back end is opened with a run's tables and scope, and then given sites: once before the start,
//! and any number of times after it.

pub mod anchors;
mod batches;
pub mod bpf;
mod breakpoint_cost;
mod choice;
mod confinement;
mod intervals;
mod modules;
mod probed_file;
mod refusal;
mod semaphore_flags;
pub mod survey;
pub mod tracefs;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use batches::BatchId;
pub use breakpoint_cost::breakpoint_cost;
pub use choice::{Choice, Chosen, choose, expects_bpf, warm_up};
use probe_common::plan::{Counter, Plan, Reset, Snapshot, TableId};
use probe_ebpf::ScopeChecks;
use probe_host::error::{Error, Result};
use probe_host::sys::mapping::UnreadMapping;
use tracefs::semaphores::Semaphores;

/// The most containers of a scope.
pub const MAX_CONTAINERS: usize = probe_ebpf::maps::ScopeData::MAX_CONTAINERS as usize;

/// All that a back end is given.
#[derive(Clone)]
pub struct Setup<'a> {
    /// It gives the run its tables and anchors, and sizes its buffers. Its sites are not attached
    /// until it is passed to [`Backend::add_sites`].
    pub plan: &'a Plan,
    pub scope: Scope,
    /// In bytes; `None` leaves it to the back end.
    pub buffer_size: Option<u64>,
    /// How often `-v` was given. From 1 on, a verifier's log is shown; from 2 on, programs log their steps.
    pub verbosity: u8,
    /// The offset of a member of one of the running kernel's structs, such as `("cred", "uid")` or
    /// `("task_struct", "thread.fsbase")`. The first call reads debug info, so it is made only on need.
    pub kernel_member: &'a dyn Fn(&str, &str) -> Option<u32>,
    /// The id of a variable in the running kernel's BTF; as costly at first.
    pub kernel_variable: &'a dyn Fn(&str) -> Option<u32>,
    /// How many registers the arguments of a kernel function take, by its BTF.
    pub argument_words: &'a dyn Fn(&str) -> Option<u8>,
    pub code_beside: CodeBeside<'a>,
}

/// Gives the machine code of a probed file, and of those that are known to share a process with it.
pub type CodeBeside<'a> = &'a dyn Fn(&Path) -> Vec<&'static [u8]>;

/// Whose hits count. A hit must pass every part that is set.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// All threads of these processes. An empty set admits nobody.
    pub pids: Option<BTreeSet<u32>>,
    /// The descendants of those processes too, present and future.
    pub children: bool,
    /// A child of ours that is held just before its exec: it from that exec on, and its descendants.
    pub command: Option<u32>,
    pub uid: Option<u32>,
    pub comm: Option<String>,
    /// A cgroup v2 directory, with those below it.
    pub cgroup: Option<PathBuf>,
    /// The ids of cgroups, with those below them. An empty set admits nobody. Only BPF can check it.
    pub containers: Option<BTreeSet<u64>>,
}

impl Scope {
    fn checks(&self) -> ScopeChecks {
        ScopeChecks {
            pids: self.pids.is_some(),
            has_own_pid: self.pids.as_ref().is_some_and(|pids| pids.contains(&std::process::id())),
            children: self.children,
            uid: self.uid.is_some(),
            comm: self.comm.is_some(),
            cgroup: self.cgroup.is_some(),
            containers: self.containers.is_some(),
        }
    }
}

impl Setup<'_> {
    /// What both back ends do first with new sites. The result is [`Semaphores::raise`]'s.
    fn admit<'p>(
        &self,
        plan: &'p Plan,
        semaphores: &mut Semaphores,
        has_started: bool,
    ) -> Result<Cow<'p, Plan>> {
        if plan.tables != self.plan.tables || plan.anchors != self.plan.anchors {
            return Err(needs_new_run(
                "the new sites have other tables or kernel globals than the run",
            ));
        }
        confinement::note_if_impossible(plan, &self.scope);
        semaphores.raise(plan, &self.scope, has_started)
    }

    fn check_new_scope(&self, scope: &Scope) -> Result<()> {
        if (scope.checks(), scope.command) == (self.scope.checks(), self.scope.command) {
            return Ok(());
        }
        Err(needs_new_run("a run can change the values of its scope, but not what it narrows by"))
    }
}

fn needs_new_run(cause: impl std::fmt::Display) -> Error {
    Error::system(cause).hint("start the trace again")
}

/// A site that the kernel would not take.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub owner: u32,
    /// The cause, in the user's terms.
    pub reason: String,
}

/// A run in the kernel: its tables, counters, buffers and probes. Dropping it removes all that it made.
pub trait Backend {
    /// `bpf` or `tracefs`.
    fn name(&self) -> &'static str;
    /// Attaches a plan's sites, and gives those that the kernel would not take. The plan must have the
    /// tables and anchors of [`Setup::plan`]. The sites start together, their `Begin` sites first:
    /// at `start`, or before this returns if the run has started. After an error, none of them fires.
    fn add_sites(&mut self, plan: &Plan) -> Result<Vec<Refusal>>;
    /// What `remove_sites` knows the sites of the next call of `add_sites` by.
    fn next_batch(&self) -> BatchId {
        BatchId::default()
    }
    /// Detaches the uprobes that one call of `add_sites` attached.
    /// What they have counted stays. A back end may leave them in place, so nothing must hit them again.
    fn remove_sites(&mut self, _batch: BatchId) -> Result<()> {
        Ok(())
    }
    /// Changes the pids, uid, name, cgroup or containers for all hits that come after this returns. The same parts
    /// must be set as before, and COMMAND stays.
    fn set_scope(&mut self, scope: Scope) -> Result<()>;
    /// Runs the `Begin` sites, then lets the others fire. Until now, none has.
    fn start(&mut self) -> Result<()>;
    /// Moves the records that are ready to `batch`, each thread's in order, until it is full.
    /// Never waits. After `stop`, a call that adds nothing means that none are left.
    fn drain(&mut self, batch: &mut Batch) -> Result<()>;
    /// Once this returns, no handler runs any more but those of the `End` sites.
    fn stop(&mut self) -> Result<()>;
    /// Runs the `End` sites, after `stop` and a full drain. Their records are drained like any others.
    fn finish(&mut self) -> Result<()>;
    /// Makes these rotating tables switch generations, and waits until no handler uses the old ones.
    fn rotate(&mut self, tables: &[TableId]) -> Result<()>;
    /// The number of hits that went into the tables before the last `rotate`. Call it right after that.
    fn settled_hits(&mut self) -> Result<u64> {
        Ok(self.counter(Counter::Hits)?.unwrap_or(0))
    }
    /// Reads and resets a table. Of one that rotates, it takes the old generation.
    fn take(&mut self, table: TableId, reset: Reset) -> Result<Snapshot>;
    /// Reads a table without resetting it, also while probes fire. Of one that rotates, it reads the
    /// generation that handlers fill, which has all hits since the last `rotate`.
    fn read(&mut self, table: TableId) -> Result<Snapshot>;
    /// `Missed` includes the kernel's own count, and is `None` where there may be misses that nobody counts.
    /// `Unexplained` is whole only after `stop`.
    fn counter(&mut self, counter: Counter) -> Result<Option<u64>>;
    /// What the probes have done so far.
    fn work(&mut self) -> Result<Work>;
    /// As it was last set.
    fn scope(&self) -> &Scope;
}

/// The figures from which the probes' cost is estimated.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// How often a site fired within the scope, also a hidden one, and whatever the filter said.
    pub firings: u64,
    /// How often a program ran for a task outside the scope.
    pub passed_by: u64,
    /// The nanoseconds in the programs for both, if the kernel tells.
    pub handler_time: Option<u64>,
}

impl Work {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            firings: self.firings.saturating_sub(earlier.firings),
            passed_by: self.passed_by.saturating_sub(earlier.passed_by),
            handler_time: (self.handler_time.zip(earlier.handler_time))
                .map(|(now, before)| now.saturating_sub(before)),
        }
    }
}

/// The kernel skips a uretprobe that is nested too deep, and counts nothing.
fn misses_returns_unseen(plan: &Plan) -> bool {
    let mut triggers = plan.sites.iter().map(|site| &site.trigger);
    triggers.any(|trigger| trigger.in_user_space() && trigger.is_return())
}

/// The kernel checks a uprobe's instruction only where some process has the file mapped: otherwise it
/// takes any, and later fails in silence. A marker needs no check, and each mapping raises its semaphore.
fn map_probed_files(plan: &Plan) -> Vec<UnreadMapping> {
    let codes = plan.sites.iter().filter_map(|site| site.trigger.user_code());
    let paths: BTreeSet<_> =
        codes.filter(|(_, semaphore)| semaphore.is_none()).map(|(code, _)| &code.path).collect();
    paths.into_iter().filter_map(|path| UnreadMapping::new(path).ok()).collect()
}

/// Records on their way from a back end to the output.
#[derive(Debug, Default)]
pub struct Batch {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Batch {
    /// Small enough to stay in the cache, and to get back to signals and timers soon.
    const FULL: usize = 256 << 10;

    pub fn push(&mut self, record: &[u8]) {
        self.bytes.extend_from_slice(record);
        self.ends.push(self.bytes.len());
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= Self::FULL
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(start, end)| &self.bytes[*start..*end])
    }
}
