//! The containers of `--container` and `--pod`: those that run, and those that start later.
//!
//! A runtime first creates a container, and then runs its own binary again to start it. The gate
//! holds that exec until the container is in the scope and its files are probed.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, Instant};

use probe_backend::{Backend, Scope};
use probe_compiler::compile::Compiled;
use probe_compiler::lang::glob::Glob;
use probe_compiler::places::{FoundFile, Process, Targets};
use probe_host::containers::{self, Container, Gate, Held};
use probe_host::error::{Error, Result};
use probe_host::notice::{self, NoticeSink};
use probe_host::sys::interrupt;

use super::files::{Files, has_root};
use super::rebuilds::Rebuilds;

/// A shorter start of an id could be meant as a name, such as `db`.
const SHORTEST_ID: usize = 6;
const SCAN_PERIOD: Duration = Duration::from_millis(500);
/// `runc run` creates and starts in one exec, so for this long after any exec, each turn scans.
const ALERT_TIME: Duration = Duration::from_secs(2);
const WAITING_PAUSE: Duration = Duration::from_millis(16);

/// A container must match one of the names and one of the pods, where any are given.
pub(crate) struct Selection {
    names: Vec<String>,
    /// Each is a namespace, if one was given, and a pod.
    pods: Vec<(Option<Glob>, Glob)>,
}

impl Selection {
    pub(crate) fn new(names: &[String], pods: &[String]) -> Option<Self> {
        let pod = |text: &String| match text.split_once('/') {
            Some((namespace, pod)) => (Some(Glob::new(namespace)), Glob::new(pod)),
            None => (None, Glob::new(text)),
        };
        let is_given = !names.is_empty() || !pods.is_empty();
        is_given.then(|| Self { names: names.to_vec(), pods: pods.iter().map(pod).collect() })
    }

    fn admits(&self, container: &Container) -> bool {
        let fits =
            |glob: &Glob, text: &Option<String>| text.as_ref().is_some_and(|it| glob.matches(it));
        let is_in = |(namespace, pod): &(Option<Glob>, Glob)| {
            fits(pod, &container.pod) && namespace.iter().all(|it| fits(it, &container.namespace))
        };
        (self.names.is_empty() || self.names.iter().any(|name| is_named(container, name)))
            && (self.pods.is_empty() || self.pods.iter().any(is_in))
    }

    /// Pods come and go, but a container that is named without one must be there.
    pub(crate) fn at_start(&self) -> Result<Vec<Container>> {
        let mut all = containers::running()?;
        let is_unknown = |name: &&String| !all.iter().any(|container| is_named(container, name));
        if let Some(name) = self.names.iter().find(is_unknown).filter(|_| self.pods.is_empty()) {
            return Err(Error::request(format!(
                "no running container has the name or id `{name}`"
            ))
            .suggest(name, all.iter().map(|container| container.name.as_str()))
            .hint("`docker ps`, `podman ps` or `crictl ps` lists them"));
        }
        all.retain(|container| self.admits(container));
        Ok(all)
    }
}

fn is_named(container: &Container, name: &str) -> bool {
    container.name == name || (name.len() >= SHORTEST_ID && container.id.starts_with(name))
}

/// A container that is started again keeps its id, and gets another process and cgroup.
fn key_of(container: &Container) -> String {
    format!("{}/{}", container.id, container.pid)
}

struct Member {
    cgroup_id: u64,
    rebuilds: Rebuilds,
}

pub(crate) struct Containers {
    selection: Selection,
    /// `None` until containers are first awaited.
    gate: Option<std::io::Result<Gate>>,
    held: Vec<Held>,
    /// The containers in the scope, by their keys.
    members: BTreeMap<String, Member>,
    next_scan: Instant,
    alert_until: Instant,
}

impl Containers {
    pub(crate) fn new(selection: Selection) -> Self {
        let (now, held, members) = (Instant::now(), Vec::new(), BTreeMap::new());
        Self { selection, gate: None, held, members, next_scan: now, alert_until: now }
    }

    /// Compiles for the first container that has the programs, and waits for one if a pod is yet to
    /// come. `compile` finds files as the process with the given pid does.
    pub(crate) fn compile_for_first(
        &mut self,
        compile: impl Fn(Option<u32>) -> Result<(Targets, Result<Compiled>)>,
    ) -> Result<(Targets, Compiled)> {
        let compile_for = |container: &Container| {
            compile(Some(container.pid)).and_then(|(targets, compiled)| Ok((targets, compiled?)))
        };
        let mut first_error = None;
        for container in self.selection.at_start()? {
            match compile_for(&container) {
                Ok(prepared) => return Ok(prepared),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        first_error.map_or(Ok(()), Err)?;
        let (targets, compiled) = compile(None)?;
        if !targets.has_sought_programs() {
            return Ok((targets, compiled?));
        }
        self.open_gate();
        notice::plain("waiting for the first container of the pods, to read its program");
        let mut tried = HashSet::new();
        loop {
            interrupt::check()?;
            let found = if self.is_scan_due() { self.scan()? } else { Vec::new() };
            for container in found.iter().filter(|it| tried.insert(key_of(it))) {
                match compile_for(container) {
                    Ok(prepared) => return Ok(prepared),
                    Err(error) => notice::warn_about(&error),
                }
            }
            self.held.clear();
            thread::sleep(WAITING_PAUSE);
        }
    }

    fn open_gate(&mut self) {
        let warn = |cause: &std::io::Error| {
            notice::warn(format_args!(
                "can't hold new containers until they are probed ({cause}), so their first hits will be missing"
            ));
        };
        self.gate.get_or_insert_with(|| Gate::open().inspect_err(warn));
    }

    fn is_scan_due(&mut self) -> bool {
        self.held.extend(self.gate.iter_mut().flatten().flat_map(|gate| gate.arrivals()));
        let now = Instant::now();
        if !self.held.is_empty() {
            self.alert_until = now + ALERT_TIME;
        }
        now < self.alert_until || now >= self.next_scan
    }

    fn scan(&mut self) -> Result<Vec<Container>> {
        self.next_scan = Instant::now() + SCAN_PERIOD;
        let mut all = containers::running()?;
        all.retain(|container| self.selection.admits(container));
        Ok(all)
    }

    /// Once the trace runs, its tables are worth more than an early end.
    fn scan_or_warn(&mut self, files: &mut Files<'_>) -> Option<Vec<Container>> {
        let warn = |error: &Error| {
            files.note_gap(format!("new containers may be missed: {}", error.message()))
        };
        self.scan().inspect_err(warn).ok()
    }

    pub(super) fn follow(
        &mut self,
        files: &mut Files<'_>,
        scope: &mut Scope,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        // What ran before bprobe has missed nothing that was asked for.
        let can_be_late = self.gate.is_some();
        self.open_gate();
        if matches!(self.gate, Some(Err(_))) {
            files.gaps = files.gaps.max(1);
        }
        self.members.values_mut().try_for_each(|it| it.rebuilds.follow(files, scope, backend))?;
        if !self.is_scan_due() {
            return Ok(());
        }
        let Some(present) = self.scan_or_warn(files) else {
            self.held.clear();
            return Ok(());
        };
        let keys = HashSet::<String>::from_iter(present.iter().map(key_of));
        let ended = Vec::from_iter(self.members.extract_if(.., |key, _| !keys.contains(key)));
        let mut newcomers = present;
        newcomers.retain(|container| !self.members.contains_key(&key_of(container)));
        newcomers.iter().for_each(|container| self.admit(container, files, scope, backend));
        if !newcomers.is_empty() || !ended.is_empty() {
            scope.containers = Some(self.members.values().map(|it| it.cgroup_id).collect());
            backend.set_scope(scope.clone())?;
        }
        if can_be_late && !newcomers.is_empty() {
            self.note_latecomers(&newcomers, files);
        }
        self.held.clear();
        ended.iter().try_for_each(|(key, _)| files.release(key, backend))
    }

    pub(super) fn rebuilds(&self) -> impl Iterator<Item = &Rebuilds> {
        self.members.values().map(|member| &member.rebuilds)
    }

    fn admit(
        &mut self,
        container: &Container,
        files: &mut Files<'_>,
        scope: &Scope,
        backend: &mut dyn Backend,
    ) {
        let (key, Ok(cgroup)) = (key_of(container), container.cgroup.metadata()) else { return };
        containers::remember(container);
        for index in 0..files.programs.len() {
            let (program, pid) = (&files.programs[index], Some(container.pid));
            let search =
                || Process::new(pid, &[]).ok()?.find(program.name(), NoticeSink(drop)).ok();
            // In bprobe's own container, the search takes a path on trust.
            let is_there = |file: &FoundFile| file.reachable.exists() && has_root(container.pid);
            match program.seen_by(pid).or_else(search).filter(is_there) {
                Some(file) => _ = files.probe(index, &file, Some(&key), backend),
                None => notice::warn_once(format!(
                    "container {} has no {}, so that is not probed there",
                    container.name,
                    program.name()
                )),
            }
        }
        let rebuilds = Rebuilds::new(files, scope, Some(container.pid), Some(key.clone()));
        self.members.insert(key, Member { cgroup_id: cgroup.ino(), rebuilds });
        if self.members.len() > probe_backend::MAX_CONTAINERS {
            files.note_gap(format!(
                "container {} is not traced, since a run has at most {}",
                container.name,
                probe_backend::MAX_CONTAINERS
            ));
        }
    }

    /// A container that still waits for its start has missed nothing.
    fn note_latecomers(&mut self, newcomers: &[Container], files: &mut Files<'_>) {
        let present = self.scan_or_warn(files).unwrap_or_default();
        let waiting = Vec::from_iter(present.iter().filter(|it| !it.has_started).map(key_of));
        for late in newcomers.iter().filter(|container| !waiting.contains(&key_of(container))) {
            files.note_gap(format!(
                "container {} started before it was probed, so its first hits are missing",
                late.name
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(names: &[&str], pods: &[&str]) -> bool {
        let container = Container {
            id: "db5f0c1e77aa".into(),
            name: "app".into(),
            pod: Some("web-1".into()),
            namespace: Some("shop".into()),
            cgroup: "/".into(),
            pid: 1,
            has_started: true,
        };
        let owned = |texts: &[&str]| Vec::from_iter(texts.iter().map(|it| it.to_string()));
        Selection::new(&owned(names), &owned(pods)).unwrap().admits(&container)
    }

    #[test]
    fn a_container_goes_by_its_name_or_the_start_of_its_id() {
        assert!(admits(&["other", "app"], &[]) && admits(&["db5f0c"], &[]));
        assert!(!admits(&["db"], &[]) && !admits(&["ap"], &[]));
    }

    #[test]
    fn a_name_narrows_the_pods() {
        assert!(admits(&[], &["web-*"]) && admits(&["app"], &["shop/web-?"]));
        assert!(!admits(&[], &["test/web-*"]) && !admits(&["proxy"], &["web-*"]));
    }
}
