//! Keeps a run's probes and scope in step with what starts later: containers, and new builds.
//!
//! A uprobe is on a file, so a new process needs nothing from here unless it runs another file.
//! `containers` and `rebuilds` find such files, and `files` probes them.

mod containers;
mod files;
mod rebuilds;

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
    scope: Scope,
    /// The processes of `-p` after the first, until their files are probed.
    others: Vec<Process>,
    source: Source,
}

/// Where new files come from.
enum Source {
    Containers(Box<Containers>),
    Rebuilds(Rebuilds),
}

impl<'a> Follower<'a> {
    pub(crate) fn new(
        files: Files<'a>,
        scope: Scope,
        others: Vec<Process>,
        containers: Option<Containers>,
    ) -> Self {
        let source = match containers {
            Some(containers) => Source::Containers(containers.into()),
            None => Source::Rebuilds(Rebuilds::new(&files, &scope)),
        };
        Self { files, scope, others, source }
    }

    /// Call it often, and before the next drain. It gives the sites that records can have from now on.
    pub(crate) fn follow(&mut self, backend: &mut dyn Backend) -> Result<Vec<Arrival>> {
        for process in std::mem::take(&mut self.others) {
            self.files.probe_process(&process, backend);
        }
        match &mut self.source {
            Source::Containers(it) => it.follow(&mut self.files, &mut self.scope, backend)?,
            Source::Rebuilds(it) => it.follow(&mut self.files, &self.scope, backend),
        }
        Ok(self.files.take_arrivals())
    }

    /// As [`Self::conclude`] tells it, for the run so far.
    pub(crate) fn has_gaps(&self) -> bool {
        self.files.has_gaps()
    }

    /// Tells whether some process of the scope may have run without its probes. A warning has said which.
    pub(crate) fn conclude(mut self) -> bool {
        if let Source::Rebuilds(rebuilds) = &self.source {
            rebuilds.conclude(&mut self.files, &self.scope);
        }
        self.files.has_gaps()
    }
}

/// A server's work is mostly done by its children, and a trace of the parent then shows nothing.
pub(crate) fn note_untraced_children(scope: &Scope) {
    let Some(pids) = scope.pids.as_ref().filter(|_| !scope.children) else { return };
    if pids.iter().any(|pid| tasks::children(*pid).iter().any(|child| !pids.contains(child))) {
        notice::note("the process has children, which are not traced; --children takes them too");
    }
}
