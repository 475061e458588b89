//! This run's own group of events in tracefs: defining them, and seeing to it that none stays behind.
//!
//! A run holds a lock on the byte of a tracefs file that has its group's number. tracefs is the same
//! in every container and only root can write to it, and the lock goes with the process.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;

use probe_common::plan::{Side, Trigger};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::tracefs::{Tracefs, try_lock_byte};
use probe_host::sys::tracefs_format::EventFormat;

use super::events_file::{Event, SIDES, define, events_file, open_to_append, parse, remove};
use super::sweeper::Sweeper;
use crate::semaphore_flags::Flag;

const PREFIX: &str = "bprobe_run_";
/// Every tracefs has it, and opening it for writing changes nothing.
pub(super) const LOCK_FILE: &str = "trace_marker";
/// More numbers than this are never taken in a row, unless the whole file is locked.
const MOST_RUNS: usize = 4096;

pub struct Group {
    pub tracefs: Tracefs,
    number: u32,
    events_named: u32,
    _lock: File,
    /// Holds the locks that the sweeper shares.
    lasting_locks: File,
    sweeper: io::Result<Sweeper>,
}

/// The kernel's books for one event.
#[derive(Clone, Copy, Debug, Default)]
pub struct Profile {
    pub(super) hits: u64,
    pub misses: u64,
}

impl Group {
    /// Also removes what runs that were killed have left.
    pub fn claim(tracefs: Tracefs) -> Result<Self> {
        let what = || format!("lock tracefs's {LOCK_FILE}");
        let left: BTreeSet<u32> = all_events(&tracefs).filter_map(|it| run_number(&it)).collect();
        for number in &left {
            // What someone else now uses stays, until a later run finds it free.
            let _ = remove_if_abandoned(&tracefs, *number);
        }
        let lock = open_lock_file(&tracefs).doing(what)?;
        let lasting_locks = open_lock_file(&tracefs).doing(what)?;
        for number in (std::process::id()..).take(MOST_RUNS) {
            if !left.contains(&number) && try_lock_byte(&lock, number).doing(what)? {
                // Without a sweeper, the events that a killed run leaves wait for the next.
                let sweeper = Sweeper::start(number, &lasting_locks);
                return Ok(Self {
                    tracefs,
                    number,
                    events_named: 0,
                    _lock: lock,
                    lasting_locks,
                    sweeper,
                });
            }
        }
        Err(Error::system("another program has locked tracefs").hint("`lslocks` names it"))
    }

    /// Locks one more byte for as long as the group or its sweeper lives, unless another run has it.
    pub(crate) fn try_lock(&self, byte: u32) -> bool {
        try_lock_byte(&self.lasting_locks, byte).unwrap_or(false)
    }

    pub(crate) fn lower_if_killed(&mut self, flags: &[Flag]) -> Result<()> {
        let entrusted = match &mut self.sweeper {
            Ok(sweeper) => sweeper.entrust(flags).map_err(|cause| cause.to_string()),
            Err(cause) => Err(cause.to_string()),
        };
        entrusted.map_err(|cause| {
            Error::system(format!(
                "can't start the process that lowers this marker's semaphore if bprobe is killed: {cause}"
            ))
            .hint("let bprobe start one more process: see `ulimit -u` and the cgroup's `pids.max`")
        })
    }

    pub fn name(&self) -> String {
        format!("{PREFIX}{}", self.number)
    }

    /// A name that no group has: the kernel's books list events without theirs.
    pub(crate) fn new_event_name(&mut self, label: &str) -> String {
        self.events_named += 1;
        format!("{label}_{}_{}", self.number, self.events_named)
    }

    /// See [`define`].
    pub fn define(
        &self,
        trigger: &Trigger,
        max_active: Option<usize>,
        name: &str,
        arguments: impl IntoIterator<Item = (String, String)>,
    ) -> Result<(), String> {
        define(&self.tracefs, trigger, max_active, &format!("{}/{name}", self.name()), arguments)
    }

    pub fn format(&self, event: &str) -> Result<EventFormat> {
        self.tracefs.format(&self.name(), event)
    }

    pub fn remove(&self, side: Side, event: &str) {
        // A failure shows when the whole group is removed.
        let _ = remove(&self.tracefs, side, &self.name(), event);
    }

    /// By the event's name.
    pub(crate) fn profiles(&self) -> HashMap<String, Profile> {
        let mut profiles: HashMap<String, Profile> = HashMap::new();
        for (file, has_misses) in [("kprobe_profile", true), ("uprobe_profile", false)] {
            for line in self.tracefs.read(file).unwrap_or_default().lines() {
                let mut words = line.split_whitespace().rev();
                let mut number = || words.next().and_then(|word| word.parse().ok()).unwrap_or(0);
                let misses = if has_misses { number() } else { 0 };
                let hits = number();
                let profile = profiles.entry(words.next().unwrap_or("").to_owned()).or_default();
                profile.hits = profile.hits.saturating_add(hits);
                profile.misses = profile.misses.saturating_add(misses);
            }
        }
        profiles
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Err(cause) = remove_all(&self.tracefs, self.number) {
            let group = self.name();
            notice::warn(format!(
                "can't remove the tracefs events {group}/*: {cause}; a later run will"
            ));
        }
    }
}

/// A side whose file can't be read has none.
fn all_events(tracefs: &Tracefs) -> impl Iterator<Item = Event> {
    let of_side = |side| parse(side, &tracefs.read(events_file(side)).unwrap_or_default());
    SIDES.map(of_side).into_iter().flatten()
}

/// The number of the event's group, if that is a run's.
fn run_number(event: &Event) -> Option<u32> {
    event.group.strip_prefix(PREFIX)?.parse().ok()
}

/// Each opening has locks of its own.
pub(crate) fn open_lock_file(tracefs: &Tracefs) -> io::Result<File> {
    open_to_append(tracefs, LOCK_FILE)
}

/// Removes a group's events, unless its run still lives. Tells which.
pub(super) fn remove_if_abandoned(tracefs: &Tracefs, number: u32) -> io::Result<bool> {
    let lock = open_lock_file(tracefs)?;
    let is_abandoned = try_lock_byte(&lock, number)?;
    if is_abandoned {
        remove_all(tracefs, number)?;
    }
    Ok(is_abandoned)
}

/// Goes on past a failure, and gives the last.
fn remove_all(tracefs: &Tracefs, number: u32) -> io::Result<()> {
    let mut outcome = Ok(());
    for event in all_events(tracefs).filter(|event| run_number(event) == Some(number)) {
        outcome =
            remove(tracefs, event.side, &format!("{PREFIX}{number}"), &event.name).and(outcome);
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_groups_of_runs_are_ever_removed() {
        let number = |line| parse(Side::Kernel, line).first().and_then(run_number);
        assert_eq!(number("r2048:bprobe_run_41/vfs_read_41_1 vfs_read a0=%ax:u64"), Some(41));
        for line in
            ["p:bprobe/vfs_read vfs_read", "p:bprobe_run_x/a f", "p:else/a bprobe_run_1/a", ""]
        {
            assert_eq!(number(line), None, "{line}");
        }
    }
}
