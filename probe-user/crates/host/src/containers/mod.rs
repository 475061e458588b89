//! Finding the machine's containers, from what their runtimes keep on disk. No daemon is asked.
//!
//! Docker, containerd, CRI-O and Podman are *engines*. Each has an OCI *runtime*, runc or crun, make
//! its containers. The runtime's state gives a container's process and cgroup (`state`), and the
//! engine's annotations or files give its names (`naming`).

mod gate;
mod lookout;
mod machine;
mod naming;
mod registry;
mod state;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, PoisonError};

pub use self::gate::Gate;
pub use self::lookout::{NameLookup, keep_learning_names};
use self::machine::Machine;
pub use self::registry::{Names, remember};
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
}

/// All containers that are created or running, without the sandboxes of pods.
pub fn running() -> Result<Vec<Container>> {
    static FINDER: LazyLock<Mutex<Finder>> = LazyLock::new(Mutex::default);
    FINDER.lock().unwrap_or_else(PoisonError::into_inner).running(&Machine::find()?)
}

/// Keeps what each state folder said, so that only new containers cost more than a few `stat`s.
#[derive(Default)]
struct Finder {
    known: HashMap<PathBuf, Known>,
}

struct Known {
    version: Version,
    /// The container, and the clock tick at which its init began. A sandbox has none, nor has a
    /// container that has ended.
    found: Option<(Container, u64)>,
}

impl Finder {
    fn running(&mut self, machine: &Machine) -> Result<Vec<Container>> {
        let (mut earlier, mut containers) = (std::mem::take(&mut self.known), Vec::new());
        for folder in state::folders(machine)? {
            let mut known = match look_at(machine, &folder, earlier.remove(&folder.path)) {
                Ok(Some(known)) => known,
                // What a user keeps in a folder of their own must not stop anybody's trace.
                Err(error) if folder.user.is_none() => return Err(error),
                _ => continue,
            };
            known.found.take_if(|(container, since)| !tasks::runs_since(container.pid, *since));
            if let Some((container, _)) = &mut known.found {
                container.has_started = container.has_started || !folder.waits_for_start();
                containers.push(container.clone());
            }
            self.known.insert(folder.path, known);
        }
        containers.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(containers)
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
        return Ok(Some(Known { version, found: None }));
    }
    let Some(cgroup) = folder.cgroup(machine, &state)? else { return Ok(None) };
    let found =
        naming::names(machine, folder, &state)?.map(|Names { container, pod, namespace }| {
            let (id, pid) = (folder.id.clone(), state.pid);
            let has_started = false;
            let found = Container { id, name: container, pod, namespace, cgroup, pid, has_started };
            (found, state.start_tick)
        });
    Ok(Some(Known { version, found }))
}
