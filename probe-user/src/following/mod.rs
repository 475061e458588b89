//! Keeps a run's probes and scope in step with what starts later: containers, and new builds.
//!
//! A uprobe is on a file, so a new process needs nothing from here unless it runs another file.
//! `containers` and `rebuilds` find such files, and `files` probes them.

mod containers;
mod files;
mod rebuilds;
mod sentry;

pub(crate) use containers::{Containers, Selection};
pub(crate) use files::{Arrival, Files};
use probe_backend::{Backend, Scope};
use probe_compiler::places::Process;
use probe_host::error::Result;
use probe_host::notice;
use probe_host::sys::tasks;
use rebuilds::Rebuilds;

pub(crate) struct Follower<'a> {
    files: Files<'a>,
    /// The processes of `-p` after the first, until their files are probed.
    others: Vec<Process>,
    containers: Option<Containers>,
    /// One for each process of `-p`, or else for bprobe's own view. Containers have theirs.
    rebuilds: Vec<Rebuilds>,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(
        files: Files<'a>,
        scope: &Scope,
        others: Vec<Process>,
        containers: Option<Containers>,
    ) -> Self {
        let viewers = match (&scope.pids, &containers) {
            (_, Some(_)) => Vec::new(),
            (Some(pids), None) => pids.iter().copied().map(Some).collect(),
            (None, None) => vec![None],
        };
        let rebuilds =
            viewers.into_iter().map(|pid| Rebuilds::new(&files, scope, pid, None)).collect();
        Self { files, others, containers, rebuilds }
    }

    /// Call it often, and before the next drain. It gives the sites that records can have from now on.
    pub(crate) fn follow(&mut self, backend: &mut dyn Backend) -> Result<Vec<Arrival>> {
        for process in std::mem::take(&mut self.others) {
            self.files.probe_process(&process, backend);
        }
        let files = &mut self.files;
        self.containers.iter_mut().try_for_each(|it| it.follow(files, backend))?;
        self.rebuilds.iter_mut().try_for_each(|it| it.follow(files, backend))?;
        Ok(files.take_arrivals())
    }

    /// How often some process of the scope may have run without its probes. Warnings have said which.
    pub(crate) fn gaps(&self) -> u64 {
        self.files.gaps
    }

    /// Gives the gaps of the whole run.
    pub(crate) fn conclude(mut self, scope: &Scope) -> u64 {
        self.containers.iter_mut().for_each(|it| it.conclude(&mut self.files, scope));
        self.rebuilds.iter().for_each(|it| it.conclude(&mut self.files, scope));
        self.gaps()
    }
}

/// A server's work is mostly done by its children, and a trace of the parent then shows nothing.
pub(crate) fn note_untraced_children(scope: &Scope) {
    let Some(pids) = scope.pids.as_ref().filter(|_| !scope.children) else { return };
    if pids.iter().any(|pid| tasks::children(*pid).iter().any(|child| !pids.contains(child))) {
        notice::note("the process has children, which are not traced; --children takes them too");
    }
}
