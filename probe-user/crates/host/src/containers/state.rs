//! The state that runc and crun keep: a folder for each container, named by its id.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::machine::{Machine, read_json, subfolders, unless_gone};
use crate::error::{Error, Result};
use crate::sys::cgroups;

/// Where cgroup v2 is mounted: alone, or beside version 1.
const CGROUP_MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

pub struct StateFolder {
    pub id: String,
    pub path: PathBuf,
    /// The owner of a rootless container, who can write anything here.
    pub user: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Runtime {
    Runc,
    Crun,
}

/// Tells one writing of a state file from the next.
#[derive(Clone, Copy, PartialEq)]
pub struct Version {
    pub runtime: Runtime,
    inode: u64,
    changed: (i64, i64),
}

pub struct State {
    pub pid: u32,
    pub start_tick: u64,
    /// The path below the root of cgroup v2. It is empty if the container has no cgroup there.
    cgroup: PathBuf,
    pub bundle: PathBuf,
    pub annotations: HashMap<String, String>,
    pub mounts: Vec<Mount>,
}

#[derive(Deserialize)]
pub struct Mount {
    #[serde(default)]
    pub source: PathBuf,
}

/// A folder in which a runtime keeps its state folders. It need not exist.
pub struct Root {
    pub path: PathBuf,
    user: Option<u32>,
}

pub fn roots(machine: &Machine) -> Result<Vec<Root>> {
    let run = machine.path("/run");
    // Podman and CRI-O leave each runtime its default folder.
    let defaults = |run: &Path| [run.join("runc"), run.join("crun")];
    let mut roots = Vec::from(defaults(&run));
    // containerd has a folder for each of its namespaces, and so has each runtime of Docker.
    let docker = subfolders(&run.join("docker"))?.into_iter();
    let docker = docker.filter(|(name, _)| name.starts_with("runtime-")).map(|(_, path)| path);
    for parent in docker.chain([run.join("containerd/runc")]) {
        roots.extend(subfolders(&parent)?.into_iter().map(|(_, path)| path));
    }
    let mut roots = Vec::from_iter(roots.into_iter().map(|path| Root { path, user: None }));
    for (uid, run) in subfolders(&run.join("user")).unwrap_or_default() {
        let Ok(uid) = uid.parse() else { continue };
        roots.extend(defaults(&run).map(|path| Root { path, user: (uid != 0).then_some(uid) }));
    }
    Ok(roots)
}

impl Root {
    pub fn folders(&self) -> Result<Vec<StateFolder>> {
        let found = match subfolders(&self.path) {
            Err(_) if self.user.is_some() => Vec::new(),
            found => found?,
        };
        Ok(found.into_iter().map(|(id, path)| StateFolder { id, path, user: self.user }).collect())
    }
}

/// Both runtimes make the init process wait on this pipe, and remove it at `start`.
pub fn waits_for_start(folder: &Path) -> bool {
    folder.join("exec.fifo").exists()
}

impl StateFolder {
    fn file_of(&self, runtime: Runtime) -> PathBuf {
        self.path.join(match runtime {
            Runtime::Runc => "state.json",
            Runtime::Crun => "status",
        })
    }

    pub fn version(&self) -> Result<Option<Version>> {
        for runtime in [Runtime::Runc, Runtime::Crun] {
            let path = self.file_of(runtime);
            if let Some(file) = unless_gone(fs::metadata(&path), &path)? {
                let changed = (file.ctime(), file.ctime_nsec());
                return Ok(Some(Version { runtime, inode: file.ino(), changed }));
            }
        }
        Ok(None)
    }

    pub fn read(&self, runtime: Runtime) -> Result<Option<State>> {
        let path = self.file_of(runtime);
        Ok(match runtime {
            Runtime::Runc => read_json(&path)?.and_then(RuncState::into_state),
            Runtime::Crun => {
                let (status, config) =
                    (read_json(&path)?, read_json(&self.path.join("config.json"))?);
                status.zip(config).map(|(status, config)| CrunStatus::into_state(status, config))
            }
        })
    }

    /// The folder of a running container's cgroup. The runtime's word is taken, and not that of
    /// /proc/PID/cgroup, since an init such as systemd moves itself further down.
    pub fn cgroup(&self, machine: &Machine, state: &State) -> Result<Option<PathBuf>> {
        let mut mounts = CGROUP_MOUNTS.into_iter().map(|mount| machine.path(mount));
        let Some(mount) = mounts.find(|mount| cgroups::is_cgroup(mount)) else {
            let error = Error::system("can't tell containers apart: cgroup v2 is not mounted");
            return Err(error.hint("boot with systemd.unified_cgroup_hierarchy=1, or use -p"));
        };
        let folder = mount.join(&state.cgroup);
        let is_own = |it: fs::Metadata| self.user.is_none_or(|user| it.uid() == user);
        let exists = state.cgroup.file_name().is_some() && fs::metadata(&folder).is_ok_and(is_own);
        Ok((exists && cgroups::is_cgroup(&folder)).then_some(folder))
    }
}

#[derive(Deserialize)]
struct RuncState {
    init_process_pid: u32,
    init_process_start: u64,
    created: String,
    config: RuncConfig,
    /// By controller. That of cgroup v2 has no name.
    cgroup_paths: Option<HashMap<String, PathBuf>>,
}

#[derive(Deserialize)]
struct RuncConfig {
    /// The annotations and the bundle, each as `KEY=VALUE`.
    labels: Option<Vec<String>>,
    mounts: Option<Vec<Mount>>,
}

impl RuncState {
    fn into_state(self) -> Option<State> {
        // Newer versions also save a state before the container has its root, with Go's zero time.
        if self.created.starts_with("0001-") {
            return None;
        }
        let labels = self.config.labels.iter().flatten().filter_map(|it| it.split_once('='));
        let mut annotations: HashMap<_, _> =
            labels.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        let folder = self.cgroup_paths.and_then(|mut paths| paths.remove("")).unwrap_or_default();
        let cgroup = CGROUP_MOUNTS.iter().rev().find_map(|mount| folder.strip_prefix(mount).ok());
        Some(State {
            pid: self.init_process_pid,
            start_tick: self.init_process_start,
            cgroup: cgroup.map(Path::to_owned).unwrap_or_default(),
            bundle: annotations.remove("bundle").unwrap_or_default().into(),
            annotations,
            mounts: self.config.mounts.unwrap_or_default(),
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct CrunStatus {
    pid: u32,
    process_start_time: u64,
    cgroup_path: String,
    bundle: PathBuf,
}

/// The bundle's `config.json`, of which crun keeps a copy.
#[derive(Deserialize)]
struct OciConfig {
    annotations: Option<HashMap<String, String>>,
    mounts: Option<Vec<Mount>>,
}

impl CrunStatus {
    fn into_state(self, config: OciConfig) -> State {
        State {
            pid: self.pid,
            start_tick: self.process_start_time,
            cgroup: self.cgroup_path.trim_start_matches('/').into(),
            bundle: self.bundle,
            annotations: config.annotations.unwrap_or_default(),
            mounts: config.mounts.unwrap_or_default(),
        }
    }
}
