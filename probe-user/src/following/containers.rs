//! The containers of `--container` and `--pod`: those that run, and those that start later.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use probe_backend::{Backend, Scope};
use probe_compiler::compile::Compiled;
use probe_compiler::lang::glob::Glob;
use probe_compiler::places::{FoundFile, Process, Targets, remapping};
use probe_host::containers::{self, Container};
use probe_host::error::{Error, Result};
use probe_host::notice::{self, NoticeSink};
use probe_host::sys::interrupt;

use super::files::Files;
use super::rebuilds::Rebuilds;
use super::sentry::Sentry;

/// A shorter start of an id could be meant as a name, such as `db`.
const SHORTEST_ID: usize = 6;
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
    sentry: Option<Sentry>,
    /// The containers in the scope, by their keys.
    members: BTreeMap<String, Member>,
}

impl Containers {
    pub(crate) fn new(selection: Selection) -> Self {
        Self { selection, sentry: None, members: BTreeMap::new() }
    }

    /// Compiles for the first container that has the programs, and waits for one if a pod is yet to
    /// come. `compile` finds files as the process with the given pid does. `stand_by` is called
    /// often during the wait.
    pub(crate) fn compile_for_first(
        &mut self,
        compile: impl Fn(Option<u32>) -> Result<(Targets, Result<Compiled>)>,
        mut stand_by: impl FnMut() -> Result<()>,
    ) -> Result<(Targets, Compiled)> {
        // With an error, it tells whether a later container may have what this one lacks.
        let can_wait = !self.selection.pods.is_empty();
        let compile_for = |container: &Container| match compile(Some(container.pid)) {
            Ok((targets, Ok(compiled))) => Ok((targets, compiled)),
            Ok((targets, Err(error))) => Err((error, can_wait && targets.lacks_program())),
            Err(error) => Err((error, can_wait && !is_alive(container))),
        };
        let (mut tried, mut errors) = (HashSet::new(), Vec::new());
        for container in self.selection.at_start()? {
            tried.insert(key_of(&container));
            match compile_for(&container) {
                Ok(prepared) => return Ok(prepared),
                Err(error) => errors.push(error),
            }
        }
        match errors.into_iter().min_by_key(|(_, is_worth_waiting)| *is_worth_waiting) {
            Some((error, false)) => return Err(error),
            Some((error, true)) => notice::warn_about(&error),
            None => {
                let (targets, compiled) = compile(None)?;
                if !targets.has_sought_programs() {
                    return Ok((targets, compiled?));
                }
            }
        }
        self.sentry();
        stand_by()?;
        notice::plain(
            "waiting for the first container of the pods that has the program, to read it",
        );
        loop {
            interrupt::check()?;
            if self.sentry().is_scan_due() {
                let found = self.scan()?;
                tried.retain(|key| found.iter().any(|it| key_of(it) == *key));
                for container in found.iter().filter(|it| tried.insert(key_of(it))) {
                    match compile_for(container) {
                        Ok(prepared) => return Ok(prepared),
                        Err((error, _)) => notice::warn_about(&error),
                    }
                }
                self.sentry().release();
            }
            stand_by()?;
            thread::sleep(WAITING_PAUSE);
        }
    }

    fn sentry(&mut self) -> &mut Sentry {
        self.sentry.get_or_insert_with(Sentry::post)
    }

    fn scan(&mut self) -> Result<Vec<Container>> {
        let mut all = self.sentry().scan()?;
        all.retain(|container| self.selection.admits(container));
        Ok(all)
    }

    /// Once the trace runs, its tables are worth more than an early end.
    fn scan_or_warn(&mut self, files: &mut Files<'_>) -> Option<Vec<Container>> {
        let warn = |error: &Error| {
            files.note_gap(format!("new containers may be missed: {}", error.message()))
        };
        let present = self.scan().inspect_err(warn).ok();
        self.sentry().take_gaps().into_iter().for_each(|warning| files.note_gap(warning));
        present
    }

    pub(super) fn follow(
        &mut self,
        files: &mut Files<'_>,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        // What ran before bprobe has missed nothing that was asked for.
        let can_be_late = self.sentry.is_some();
        self.members.values_mut().try_for_each(|it| it.rebuilds.follow(files, backend))?;
        if !self.sentry().is_scan_due() {
            return Ok(());
        }
        let Some(present) = self.scan_or_warn(files) else {
            self.sentry().release();
            return Ok(());
        };
        let keys = HashSet::<String>::from_iter(present.iter().map(key_of));
        let ended = Vec::from_iter(self.members.extract_if(.., |key, _| !keys.contains(key)));
        let mut newcomers = present;
        newcomers.retain(|container| !self.members.contains_key(&key_of(container)));
        newcomers.iter().try_for_each(|container| self.admit(container, files, backend))?;
        if !newcomers.is_empty() || !ended.is_empty() {
            let containers = Some(self.members.values().map(|it| it.cgroup_id).collect());
            backend.set_scope(Scope { containers, ..backend.scope().clone() })?;
        }
        if can_be_late {
            newcomers
                .iter()
                .filter(|it| !it.still_waits())
                .for_each(|it| note_latecomer(it, files));
        }
        self.sentry().release();
        ended.iter().try_for_each(|(key, _)| files.release(key, backend).map(drop))
    }

    /// Call it at the end, for the containers and builds that came after the last turn.
    pub(super) fn conclude(&mut self, files: &mut Files<'_>, scope: &Scope) {
        for container in self.scan_or_warn(files).unwrap_or_default() {
            if container.has_started && !self.members.contains_key(&key_of(&container)) {
                note_latecomer(&container, files);
            }
        }
        self.members.values().for_each(|member| member.rebuilds.conclude(files, scope));
    }

    fn admit(
        &mut self,
        container: &Container,
        files: &mut Files<'_>,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        let (key, Ok(cgroup)) = (key_of(container), container.cgroup.metadata()) else {
            return Ok(());
        };
        containers::remember(container);
        let Some(process) = process_of(container) else { return Ok(()) };
        for index in 0..files.programs.len() {
            let program = &files.programs[index];
            // In bprobe's own container, the search takes a path on trust.
            let search = || {
                let found = process.find(program.name(), NoticeSink(drop)).ok();
                found.filter(|file| file.reachable.exists() && is_alive(container))
            };
            match program.seen_by(Some(container.pid)).or_else(search) {
                Some(file) => _ = files.probe(index, &file, Some(&key), backend),
                None if !is_alive(container) => {}
                None => notice::warn_once(format!(
                    "container {} has no {}, so that is not probed there",
                    container.name,
                    program.name()
                )),
            }
        }
        if let Err(error) = remapping::refuse_copied_code(&process, files.spots_of(&key)) {
            let message = format!("in container {}, {}", container.name, error.message());
            // Code that is yet to be copied must have no breakpoint, whoever else wants it there.
            if !container.has_started && !files.release(&key, backend)? {
                return Err(Error::system(message)
                    .hint("it shares that file with other containers, so the trace ends"));
            }
            files.note_gap(format!("{message}; its hits are missing"));
        }
        let rebuilds =
            Rebuilds::new(files, backend.scope(), Some(container.pid), Some(key.clone()));
        self.members.insert(key, Member { cgroup_id: cgroup.ino(), rebuilds });
        if self.members.len() > probe_backend::MAX_CONTAINERS {
            files.note_gap(format!(
                "container {} is not traced, since a run has at most {}",
                container.name,
                probe_backend::MAX_CONTAINERS
            ));
        }
        Ok(())
    }
}

/// Until its start, a container's process is still the runtime, so its configuration says what will run.
fn process_of(container: &Container) -> Option<Process> {
    let process = Process::new(Some(container.pid), &[]).ok()?;
    Some(match (!container.has_started).then(|| container.command()).flatten() {
        Some(command) => process.about_to_run(&command),
        None => process,
    })
}

fn is_alive(container: &Container) -> bool {
    FoundFile::seen_by(container.pid, Path::new("/")).is_some()
}

fn note_latecomer(container: &Container, files: &mut Files<'_>) {
    files.note_gap(format!(
        "container {} started before it was probed, so its first hits are missing",
        container.name
    ));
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
            config: "/".into(),
            state: "/".into(),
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
