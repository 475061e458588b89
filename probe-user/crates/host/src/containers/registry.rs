//! The names behind a cgroup's id, which outlast the container.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use super::Container;
use super::machine::subfolders;

/// Past this many cgroups, the half that has gone unused the longest is forgotten.
const MOST_CGROUPS: usize = 16 << 10;

#[derive(Debug, PartialEq)]
pub struct Names {
    pub container: String,
    pub pod: Option<String>,
    pub namespace: Option<String>,
}

#[derive(Default)]
pub(super) struct Registry {
    /// With the turn at which each was last seen or asked for.
    by_cgroup: HashMap<u64, (Arc<Names>, u64)>,
    turn: u64,
    learnt: u64,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a container's names for its cgroup, and for those that are below it now.
pub fn remember(container: &Container) {
    registry().remember(container);
}

/// A number that grows whenever a container or one of its cgroups is new.
pub fn cgroups_learnt() -> u64 {
    registry().learnt
}

pub fn names_of(cgroup: u64) -> Option<Arc<Names>> {
    registry().get(cgroup)
}

impl Registry {
    pub fn remember(&mut self, container: &Container) {
        let Container { name, pod, namespace, .. } = container.clone();
        let names = Arc::new(Names { container: name, pod, namespace });
        let mut unseen = vec![container.cgroup.clone()];
        while let Some(path) = unseen.pop() {
            let Ok(folder) = fs::metadata(&path) else { continue };
            self.insert(folder.ino(), names.clone());
            // A folder with two links has no folders in it.
            if folder.nlink() != 2 {
                unseen.extend(subfolders(&path).into_iter().flatten().map(|(_, path)| path));
            }
        }
    }

    fn insert(&mut self, cgroup: u64, names: Arc<Names>) {
        self.turn += 1;
        self.learnt += u64::from(self.by_cgroup.insert(cgroup, (names, self.turn)).is_none());
        if self.by_cgroup.len() > MOST_CGROUPS {
            let mut turns = Vec::from_iter(self.by_cgroup.values().map(|(_, turn)| *turn));
            let median = *turns.select_nth_unstable(MOST_CGROUPS / 2).1;
            self.by_cgroup.retain(|_, (_, turn)| *turn >= median);
        }
    }

    pub fn get(&mut self, cgroup: u64) -> Option<Arc<Names>> {
        let (names, turn) = self.by_cgroup.get_mut(&cgroup)?;
        self.turn += 1;
        *turn = self.turn;
        Some(names.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_bounded_and_keeps_the_names_in_use() {
        let mut registry = Registry::default();
        let names = Arc::new(Names { container: "web".into(), pod: None, namespace: None });
        for cgroup in 0..5 * MOST_CGROUPS as u64 {
            registry.insert(cgroup, names.clone());
            assert!(registry.get(0).is_some() && registry.by_cgroup.len() <= MOST_CGROUPS);
        }
        assert_eq!(registry.get(1), None);
    }
}
