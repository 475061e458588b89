//! Containers of a real OCI runtime, made as an engine makes them: `create`, and then `start`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::{Fixture, Process, Test, quoted, wait_until};

pub struct Container<'t> {
    test: &'t Test,
    runtime: &'static str,
    pub id: String,
    /// The bundle's `config.json`.
    pub config: Value,
    /// The runtime's `create`, whose stdin and output the container inherits.
    creation: Option<Process>,
}

impl<'t> Container<'t> {
    /// One with an empty root, which is yet to be created.
    pub fn new(test: &'t Test, runtime: &'static str, arguments: &[&str]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let id = format!(
            "{runtime}-{}-{:03}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        let namespaces = ["pid", "mount", "ipc", "uts", "cgroup"].map(|kind| json!({"type": kind}));
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "root"},
            "process": {"args": arguments, "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            ],
            "linux": {"cgroupsPath": format!("/pods/{id}"), "namespaces": namespaces},
        });
        let container = Self { test, runtime, id, config, creation: None };
        fs::create_dir_all(container.root()).expect("a bundle");
        container
    }

    pub fn root(&self) -> PathBuf {
        self.test.file(&self.id).join("root")
    }

    /// Gives it a static program as its first argument's path.
    pub fn with_program(self, fixture: &Fixture) -> Self {
        let path = self.config["process"]["args"][0].as_str().expect("a program");
        let copy = quoted(&self.root().join(path.trim_start_matches('/')));
        self.test.run(&format!("install -D {fixture} {copy}"));
        self
    }

    /// Annotates it as containerd does.
    pub fn in_pod(mut self, namespace: &str, pod: &str, name: &str) -> Self {
        self.config["annotations"] = json!({
            "io.kubernetes.cri.container-type": "container",
            "io.kubernetes.cri.container-name": name,
            "io.kubernetes.cri.sandbox-name": pod,
            "io.kubernetes.cri.sandbox-namespace": namespace,
        });
        self
    }

    pub fn mount(&mut self, kind: &str, source: &Path, destination: &str, options: &[&str]) {
        let mount =
            json!({"type": kind, "source": source, "destination": destination, "options": options});
        self.config["mounts"].as_array_mut().expect("mounts").push(mount);
    }

    #[track_caller]
    pub fn start(mut self) -> Self {
        let Self { test, runtime, id, .. } = &self;
        fs::write(test.file(id).join("config.json"), self.config.to_string()).expect("a bundle");
        let mut creation = test.spawn(&format!("{runtime} create --bundle {id} {id}"));
        creation.wait_for_success();
        test.run(&format!("{runtime} start {id}"));
        self.creation = Some(creation);
        self
    }

    /// Waits until the container has printed `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let creation = self.creation.as_mut().expect("a started container");
        let cgroup = format!("/sys/fs/cgroup/pods/{}/cgroup.procs", self.id);
        wait_until(|| {
            let has_ended = fs::read(&cgroup).unwrap_or_default().is_empty();
            let has_printed = creation.has_printed(text);
            assert!(has_printed || !has_ended, "it ended without `{text}`:\n{}", creation.output());
            has_printed
                .then_some(())
                .ok_or_else(|| format!("no `{text}` in:\n{}", creation.output()))
        });
    }

    pub fn close_stdin(&mut self) {
        self.creation.as_mut().expect("a started container").close_stdin();
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        let delete = ["delete", "--force", &self.id];
        let _ = std::process::Command::new(self.runtime).args(delete).output();
    }
}
