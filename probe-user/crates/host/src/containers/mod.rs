//! Finding the machine's containers, from what their runtimes keep on disk. No daemon is asked.
//!
//! Docker, containerd, CRI-O and Podman are *engines*. Each has an OCI *runtime*, runc or crun, make
//! its containers. The runtime's state gives a container's process and cgroup (`state`), and the
//! engine's annotations or files give its names (`naming`).

mod births;
mod gate;
mod lookout;
mod machine;
mod naming;
mod registry;
mod state;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, PoisonError};

use serde::Deserialize;

pub use self::births::{Births, Unseen};
pub use self::gate::Gate;
pub use self::lookout::{NameLookup, keep_learning_names};
use self::machine::Machine;
pub use self::registry::{Names, cgroups_learnt, remember};
use self::state::{StateFolder, Version};
use crate::error::Result;
pub use crate::sys::exec_gate::Held;
use crate::sys::tasks;

#[derive(Clone, Debug)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub pod: Option<String>,
    pub namespace: Option<String>,
    /// Its folder in cgroup v2.
    pub cgroup: PathBuf,
    /// Its init process, in our pid namespace.
    pub pid: u32,
    /// False while it is created, and waits for the runtime's `start`.
    pub has_started: bool,
    /// Its OCI configuration.
    pub config: PathBuf,
    /// The runtime's folder for it.
    pub state: PathBuf,
}

/// What a container runs once it is started.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Command {
    pub args: Vec<String>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    pub cwd: PathBuf,
}

impl Container {
    /// Whether even now it has not been started.
    pub fn still_waits(&self) -> bool {
        !self.has_started && state::waits_for_start(&self.state)
    }

    pub fn command(&self) -> Option<Command> {
        #[derive(Deserialize)]
        struct Config {
            process: Command,
        }
        machine::read_json(&self.config).ok()?.map(|config: Config| config.process)
    }
}

/// What the runtimes' state said at one look.
#[derive(Default)]
pub struct Census {
    /// Those that are created or running, without the sandboxes of pods.
    pub containers: Vec<Container>,
    roots: Vec<PathBuf>,
    /// The state folders whose process lives, those of sandboxes too.
    living: HashSet<PathBuf>,
    /// The state folders whose process has ended.
    ended: HashSet<PathBuf>,
}

/// All containers that are created or running, without the sandboxes of pods.
pub fn running() -> Result<Vec<Container>> {
    Ok(census()?.containers)
}

pub fn census() -> Result<Census> {
    static FINDER: LazyLock<Mutex<Finder>> = LazyLock::new(Mutex::default);
    FINDER.lock().unwrap_or_else(PoisonError::into_inner).census(&Machine::find()?)
}

/// Keeps what each state folder said, so that only new containers cost more than a few `stat`s.
#[derive(Default)]
struct Finder {
    known: HashMap<PathBuf, Known>,
}

struct Known {
    version: Version,
    /// The pid of its init, and the clock tick at which that began. `None` once it has ended.
    init: Option<(u32, u64)>,
    /// A sandbox has none.
    container: Option<Container>,
}

impl Finder {
    fn census(&mut self, machine: &Machine) -> Result<Census> {
        let (mut earlier, mut census) = (std::mem::take(&mut self.known), Census::default());
        let roots = state::roots(machine)?;
        let folders = roots.iter().map(state::Root::folders).collect::<Result<Vec<_>>>()?;
        for folder in folders.into_iter().flatten() {
            let mut known = match look_at(machine, &folder, earlier.remove(&folder.path)) {
                Ok(Some(known)) => known,
                // What a user keeps in a folder of their own must not stop anybody's trace.
                Err(error) if folder.user.is_none() => return Err(error),
                _ => continue,
            };
            known.init.take_if(|(pid, since)| !tasks::runs_since(*pid, *since));
            let listed = if known.init.is_some() { &mut census.living } else { &mut census.ended };
            listed.insert(folder.path.clone());
            if let Some(container) = known.init.and(known.container.as_mut()) {
                container.has_started = !container.still_waits();
                census.containers.push(container.clone());
            }
            self.known.insert(folder.path, known);
        }
        census.containers.sort_by(|a, b| a.id.cmp(&b.id));
        census.roots = roots.into_iter().map(|root| root.path).collect();
        Ok(census)
    }
}

/// Nothing is known of a container that is half made or half removed.
fn look_at(machine: &Machine, folder: &StateFolder, known: Option<Known>) -> Result<Option<Known>> {
    let Some(version) = folder.version()? else { return Ok(None) };
    if let Some(known) = known.filter(|known| known.version == version) {
        return Ok(Some(known));
    }
    let Some(state) = folder.read(version.runtime)? else { return Ok(None) };
    if !tasks::runs_since(state.pid, state.start_tick) {
        return Ok(Some(Known { version, init: None, container: None }));
    }
    let Some(cgroup) = folder.cgroup(machine, &state)? else { return Ok(None) };
    let container =
        naming::names(machine, folder, &state)?.map(|Names { container, pod, namespace }| {
            let (id, pid) = (folder.id.clone(), state.pid);
            let (has_started, config) = (false, machine.path(&state.bundle).join("config.json"));
            Container {
                id,
                name: container,
                pod,
                namespace,
                cgroup,
                pid,
                has_started,
                config,
                state: folder.path.clone(),
            }
        });
    Ok(Some(Known { version, init: Some((state.pid, state.start_tick)), container }))
}
