//! Keeps the breakpoints of uprobes out of the processes that COMMAND or `-p` leaves out.
//!
//! The kernel puts a uprobe's breakpoint in a process if a perf event of that probe targets one of
//! its threads, or if any has no target. So each event is opened on the tasks of the scope, and new
//! tasks inherit it. Only an event that tracefs defines can be inherited: the `uprobe` PMU would
//! read the file's path again, from the memory of the task that forks.

mod follower;

use std::collections::HashSet;
use std::fmt::Display;
use std::io;

use perf_event_open_sys::bindings::perf_event_attr;
use probe_common::plan::{Plan, Scoping};
use probe_ebpf::ScopeChecks;
use probe_host::notice;
use probe_host::sys::perf_event::{PerfEvent, counter, dummy};
use probe_host::sys::perf_ring::Watch;
use probe_host::sys::watcher::Watcher;
use probe_host::sys::{is_withheld, tasks};

use self::follower::Follower;
use super::Scope;

/// Threads are listed until no new one appears, but at most this many times. A thread that starts
/// later inherits the event, unless every listing missed its parent.
const MOST_LISTINGS: usize = 16;

const BYSTANDERS: &str =
    "every process that maps a probed file gets the breakpoints, and is slowed at each";

/// A process where the scope begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Root {
    /// It is held before its exec. Its descendants are in the scope.
    Command(u32),
    Process(u32),
    /// A process that runs already, with its descendants.
    Family(u32),
}

impl Root {
    /// `None` if neither pids nor a COMMAND narrow the scope.
    pub(super) fn of(scope: &Scope) -> Option<Vec<Self>> {
        let root = if scope.children { Self::Family } else { Self::Process };
        let listed = scope.pids.as_ref().map(|pids| pids.iter().copied().map(root));
        listed.map(Vec::from_iter).or(scope.command.map(|pid| vec![Self::Command(pid)]))
    }

    /// The roots, if the plan has uprobes and the roots narrow them all.
    pub(super) fn of_uprobes(plan: &Plan, scope: &Scope) -> Option<Vec<Self>> {
        let roots = Self::of(scope)?;
        let mut sites = plan.sites.iter().filter(|site| site.trigger.in_user_space()).peekable();
        let (first, _) = roots.first().zip(sites.peek())?;
        let narrows = |scoping| match first {
            Self::Command(_) => scoping == Scoping::Scoped,
            Self::Process(_) | Self::Family(_) => scoping != Scoping::Everyone,
        };
        sites.all(|site| narrows(site.scoping)).then_some(roots)
    }

    pub(super) fn pid(self) -> u32 {
        let (Self::Command(pid) | Self::Process(pid) | Self::Family(pid)) = self;
        pid
    }
}

/// Which new tasks get a copy of an event from the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Heirs {
    None,
    /// Since Linux 5.13.
    Threads,
    All,
}

impl Heirs {
    fn apply(self, mut attr: perf_event_attr) -> perf_event_attr {
        attr.set_inherit((self != Self::None).into());
        attr.set_inherit_thread((self == Self::Threads).into());
        attr
    }
}

/// A perf event on one thread of the scope.
pub(super) struct TaskEvent {
    root: Root,
    pub(super) cpu: Option<u32>,
    pub(super) event: PerfEvent,
}

/// Opens perf events on the tasks of the scope. It holds some open itself, so it must be dropped
/// before their definitions are removed from tracefs.
pub(super) struct Confinement {
    takes_samples: bool,
    trees: Vec<Tree>,
    /// A tree that has left the scope may have run without its breakpoints.
    had_gaps: bool,
}

/// A root, with the tasks that inherit its events.
struct Tree {
    root: Root,
    heirs: Heirs,
    watcher: Watcher<Follower>,
    /// While events are being opened: the root's threads before the first of them.
    first_threads: Option<Vec<u32>>,
}

impl Confinement {
    /// With `takes_samples`, each thread needs the events from its first instruction on. Otherwise
    /// they only place the breakpoints, for which one thread of a process is enough.
    pub(super) fn start(
        roots: &[Root],
        takes_samples: bool,
        has_started: bool,
    ) -> io::Result<Self> {
        if has_started && matches!(roots, [Root::Command(_)]) {
            return Err(io::Error::other("COMMAND began without uprobes"));
        }
        let mut confinement = Self { takes_samples, trees: Vec::new(), had_gaps: false };
        confinement.set_roots(roots).map(|()| confinement)
    }

    /// Afterwards, the owner of each event calls [`Self::follow_roots`].
    pub(super) fn set_roots(&mut self, roots: &[Root]) -> io::Result<()> {
        self.had_gaps = self.may_have_missed();
        self.trees.retain(|tree| roots.contains(&tree.root));
        for root in roots {
            if !self.has_root(*root) {
                self.trees.push(Tree::start(*root, self.takes_samples)?);
            }
        }
        Ok(())
    }

    fn has_root(&self, root: Root) -> bool {
        self.trees.iter().any(|tree| tree.root == root)
    }

    /// Opens a new event of tracefs on each thread of the scope, once for each of `cpus`. It starts
    /// disabled. If COMMAND is still held, its exec enables the event.
    pub(super) fn open(
        &mut self,
        attr: perf_event_attr,
        cpus: &[Option<u32>],
    ) -> io::Result<Vec<TaskEvent>> {
        // The kernel checks an instruction only as it places the breakpoint, and says nothing of
        // a failure in a later `mmap`. bprobe has the files mapped, so opening the event on bprobe
        // itself makes the kernel check now.
        let _check = PerfEvent::open(counter(attr.config), Some(0), None)?;
        let events = self.open_missing(&[], attr, cpus)?;
        if events.is_empty() { Err(root_has_ended()) } else { Ok(events) }
    }

    /// Like [`Self::open`], but only under the roots that have none of the `present` events.
    fn open_missing(
        &mut self,
        present: &[TaskEvent],
        attr: perf_event_attr,
        cpus: &[Option<u32>],
    ) -> io::Result<Vec<TaskEvent>> {
        let served: HashSet<Root> = present.iter().map(|event| event.root).collect();
        let mut events = Vec::new();
        for tree in self.trees.iter_mut().filter(|tree| !served.contains(&tree.root)) {
            tree.open(attr, cpus, &mut events)?;
        }
        Ok(events)
    }

    /// Closes the events under roots that have left the scope, and adds the hits that they counted to
    /// `retired`. Then opens the event under the roots that have joined.
    pub(super) fn follow_roots(
        &mut self,
        events: &mut Vec<TaskEvent>,
        attr: perf_event_attr,
        cpus: &[Option<u32>],
        retired: &mut u64,
    ) -> io::Result<()> {
        for TaskEvent { event, .. } in events.extract_if(.., |event| !self.has_root(event.root)) {
            event.disable()?;
            *retired += event.count()?;
        }
        self.open_missing(events, attr, cpus).map(|new| events.extend(new))
    }

    /// Opens one more event, to attach a BPF program to. It is not inherited, since an inherited
    /// copy would detach the program when its task exits (`perf_event_alloc`).
    pub(super) fn open_for_program(&self, id: u64) -> io::Result<PerfEvent> {
        let mut opened = self.trees.iter().flat_map(|tree| {
            let attr = tree.not_before_exec(counter(id));
            tree.threads().into_iter().map(move |thread| PerfEvent::open(attr, Some(thread), None))
        });
        opened
            .find(|it| !it.as_ref().is_err_and(has_ended))
            .unwrap_or_else(|| Err(root_has_ended()))
    }

    /// Call it once all new events are open. If threads have started or ended meanwhile, one may have
    /// been in no listing and inherited nothing. Only the kernel's count then shows its hits.
    pub(super) fn may_have_been_outrun(&mut self) -> bool {
        self.trees.iter_mut().map(Tree::may_have_been_outrun).filter(|outrun| *outrun).count() > 0
    }

    /// Whether some task of the scope may have run without its breakpoints.
    pub(super) fn may_have_missed(&self) -> bool {
        self.had_gaps
            || self.trees.iter().any(|tree| tree.watcher.with_cpus_checked(|it| it.has_gaps))
    }
}

impl Tree {
    fn start(root: Root, takes_samples: bool) -> io::Result<Self> {
        let heirs = match root {
            Root::Command(_) | Root::Family(_) => Heirs::All,
            _ if !is_withheld("inherit_thread") && opens(Heirs::Threads.apply(dummy())) => {
                Heirs::Threads
            }
            _ if takes_samples => Heirs::All,
            Root::Process(_) => Heirs::None,
        };
        // An event on the root would hear nothing of the descendants that it has already.
        let family = Some(root.pid()).filter(|_| !matches!(root, Root::Family(_)));
        let watch = Watch { tasks: true, family, ..Watch::default() };
        let watcher = Watcher::start(watch, Follower::new(root, heirs))?;
        if family.is_none() {
            watcher.with(Follower::adopt_descendants);
        }
        Ok(Self { root, heirs, watcher, first_threads: None })
    }

    fn threads(&self) -> Vec<u32> {
        self.watcher.with(Follower::processes).into_iter().flat_map(tasks::threads).collect()
    }

    fn open(
        &mut self,
        attr: perf_event_attr,
        cpus: &[Option<u32>],
        events: &mut Vec<TaskEvent>,
    ) -> io::Result<()> {
        if self.first_threads.is_none() {
            self.watcher.with(|follower| follower.has_new_threads = false);
            self.first_threads = Some(self.threads());
        }
        self.watcher.with(|follower| follower.add_event(attr.config));
        let mut seen = HashSet::new();
        for _ in 0..MOST_LISTINGS {
            // Reading `/proc/PID/task` stops early if the thread at the cursor exits, so read twice.
            let mut threads = [(); 2].map(|()| self.threads()).concat();
            threads.retain(|thread| seen.insert(*thread));
            if threads.is_empty() {
                break;
            }
            let attr = self.not_before_exec(self.heirs.apply(attr));
            for thread in threads {
                let opened = self.watcher.with(|it| it.guard(thread)).and_then(|()| {
                    cpus.iter().try_for_each(|&cpu| {
                        let event = PerfEvent::open(attr, Some(thread), cpu)?;
                        events.push(TaskEvent { root: self.root, cpu, event });
                        Ok(())
                    })
                });
                opened.or_else(ignore_if_ended)?;
            }
        }
        Ok(())
    }

    /// Sets `enable_on_exec` while COMMAND is held. Until its exec it is a fork of bprobe, and this
    /// keeps breakpoints out of it.
    fn not_before_exec(&self, mut attr: perf_event_attr) -> perf_event_attr {
        attr.set_enable_on_exec(self.watcher.with(|follower| follower.awaits_exec).into());
        attr
    }

    fn may_have_been_outrun(&mut self) -> bool {
        let (Root::Process(pid), Some(first)) = (self.root, self.first_threads.take()) else {
            return false;
        };
        let is_unchanged = tasks::has_only_threads(pid, &first);
        self.watcher.with(|follower| {
            let has_changed = !is_unchanged || follower.has_new_threads;
            if has_changed {
                follower.require_one_of(&first);
            }
            has_changed
        })
    }
}

/// Tells the user that a scope by user, name or cgroup can't confine breakpoints. The kernel filters
/// them only by task (`uprobe_perf_filter`), and a task doesn't wait for us as it joins such a scope.
pub(super) fn note_if_impossible(plan: &Plan, scope: &Scope) {
    // A container's files are its own, or at most those of others with the same image.
    let is_narrowed = scope.checks() != ScopeChecks::default() && scope.containers.is_none();
    let has_uprobes = plan.sites.iter().any(|site| site.trigger.in_user_space());
    if is_narrowed && has_uprobes && Root::of(scope).is_none_or(|roots| roots.is_empty()) {
        notice::note(format_args!(
            "{BYSTANDERS}; only -p or a COMMAND keeps them out of the others"
        ));
    }
}

pub(super) fn warn_of_bystanders(cause: impl Display) {
    notice::warn(format_args!("{BYSTANDERS}: {cause}"));
}

fn opens(attr: perf_event_attr) -> bool {
    PerfEvent::open(attr, Some(0), None).is_ok()
}

fn root_has_ended() -> io::Error {
    io::Error::other("the process has ended")
}

fn ignore_if_ended(cause: io::Error) -> io::Result<()> {
    if has_ended(&cause) { Ok(()) } else { Err(cause) }
}

fn has_ended(cause: &io::Error) -> bool {
    cause.raw_os_error() == Some(libc::ESRCH)
}
