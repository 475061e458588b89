//! Learns the names of all containers while they run, since a table may be read after their end.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::registry::{self, Names, remember};
use super::running;
use crate::error::{Doing, Result};
use crate::notice;

const PERIOD: Duration = Duration::from_millis(250);
const MOST_STRANGERS: usize = 16 << 10;

/// Looks now, and then at each period until bprobe ends.
pub fn keep_learning_names() -> Result<()> {
    running()?.iter().for_each(remember);
    let learn_for_good = || {
        loop {
            thread::sleep(PERIOD);
            learn_names();
        }
    };
    let thread = thread::Builder::new().name("containers".into()).spawn(learn_for_good);
    thread.map(drop).doing(|| "start a thread")
}

fn learn_names() {
    match running() {
        Ok(containers) => containers.iter().for_each(remember),
        Err(error) => {
            notice::warn_once(format!("new containers get no names: {}", error.message()))
        }
    }
}

#[derive(Default)]
pub struct NameLookup {
    /// The cgroups that were in no container when they were first asked for.
    strangers: HashSet<u64>,
}

impl NameLookup {
    /// A cgroup that is new may be that of a container which is younger than the period.
    pub fn of_cgroup(&mut self, cgroup: u64) -> Option<Arc<Names>> {
        registry::names_of(cgroup).or_else(|| {
            if self.strangers.len() >= MOST_STRANGERS {
                self.strangers.clear();
            }
            self.strangers.insert(cgroup).then(learn_names)?;
            registry::names_of(cgroup)
        })
    }
}
