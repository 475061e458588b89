//! This run's own group of events in tracefs: defining them, and seeing to it that none stays behind.
//!
//! A run holds a lock on the byte of a tracefs file that has its group's number. tracefs is the same
//! in every container and only root can write to it, and the lock goes with the process.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};

use probe_common::plan::Side;

use crate::error::{Doing, Error, Result};
use crate::notice;
use crate::sys::tracefs::{Tracefs, probe_event, try_lock_byte};

const PREFIX: &str = "bprobe_run_";
/// Every tracefs has it, and opening it for writing changes nothing.
pub(super) const LOCK_FILE: &str = "trace_marker";
pub(super) const SIDES: [Side; 2] = [Side::Kernel, Side::User];

pub(crate) struct Group {
    pub(crate) tracefs: Tracefs,
    number: u32,
    events_named: u32,
    _lock: File,
}

/// The kernel's books for one event.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Profile {
    pub(super) hits: u64,
    pub(crate) misses: u64,
}

pub(super) fn events_file(side: Side) -> &'static str {
    if side == Side::User { "uprobe_events" } else { "kprobe_events" }
}

/// Opens a file of tracefs for writing. It is never truncated: that would remove everyone's events.
pub(super) fn open_to_append(tracefs: &Tracefs, file: &str) -> io::Result<File> {
    File::options().append(true).open(tracefs.path(file))
}

impl Group {
    /// Also removes what runs that were killed have left.
    pub(crate) fn claim(tracefs: Tracefs) -> Result<Self> {
        let lock = || open_to_append(&tracefs, LOCK_FILE);
        let what = || format!("lock tracefs's {LOCK_FILE}");
        let left = events_of_runs(&tracefs);
        for number in left.iter().map(|event| event.number).collect::<BTreeSet<_>>() {
            let file = lock().doing(what)?;
            if try_lock_byte(&file, number).doing(what)? {
                // What someone else now uses stays, until a later run finds it free.
                let _ = remove_all(&tracefs, number);
            }
        }
        let file = lock().doing(what)?;
        for number in std::process::id()..u32::MAX {
            if left.iter().all(|event| event.number != number)
                && try_lock_byte(&file, number).doing(what)?
            {
                return Ok(Self { tracefs, number, events_named: 0, _lock: file });
            }
        }
        Err(Error::system("another program has locked tracefs"))
    }

    pub(crate) fn name(&self) -> String {
        format!("{PREFIX}{}", self.number)
    }

    /// A name that no group has: the kernel's books list events without theirs.
    pub(crate) fn new_event_name(&mut self, label: &str) -> String {
        self.events_named += 1;
        format!("{label}_{}_{}", self.number, self.events_named)
    }

    /// The error is the reason, in the user's terms.
    pub(crate) fn define(&self, side: Side, line: &str) -> Result<(), String> {
        define(&self.tracefs, side, line)
    }

    pub(super) fn remove(&self, side: Side, event: &str) {
        // A failure shows when the whole group is removed.
        let _ = command(&self.tracefs, side, &format!("-:{}/{event}", self.name()));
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

/// The error is the reason, in the user's terms.
pub(super) fn define(tracefs: &Tracefs, side: Side, line: &str) -> Result<(), String> {
    command(tracefs, side, line).map_err(|cause| reason(tracefs, side, line, &cause))
}

fn reason(tracefs: &Tracefs, side: Side, line: &str, cause: &io::Error) -> String {
    let kind = if side == Side::User { "uprobes" } else { "kprobes" };
    if !tracefs.path(events_file(side)).exists() {
        return format!("this kernel was built without {kind} for tracefs");
    }
    let log = tracefs.read("error_log").unwrap_or_default();
    let logged = logged_error(&log, line).filter(|text| !text.starts_with("Failed to register"));
    match (cause.raw_os_error(), side, logged) {
        (Some(libc::EILSEQ), ..) => "it is not the start of an instruction".to_owned(),
        (Some(libc::ENOENT), Side::Kernel, _) => "the running kernel has no such symbol".to_owned(),
        (Some(libc::EPERM), ..) => format!("the kernel is in lockdown, which forbids {kind}"),
        (.., Some(text)) => format!("the kernel says: {text}"),
        (Some(libc::EINVAL), Side::Kernel, None) if is_blacklisted(line) => {
            "the function is on the kernel's blacklist for kprobes".to_owned()
        }
        (Some(libc::EINVAL), Side::Kernel, None) => {
            "the kernel allows no probe here: the code is blacklisted, `notrace` or freed \
                 after init, or the instruction can't be probed"
                .to_owned()
        }
        _ => format!("the kernel refused it: {cause}"),
    }
}

pub(super) fn command(tracefs: &Tracefs, side: Side, line: &str) -> io::Result<()> {
    open_to_append(tracefs, events_file(side))?.write_all(format!("{line}\n").as_bytes())
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct RunEvent {
    number: u32,
    side: Side,
    name: String,
}

fn events_of_runs(tracefs: &Tracefs) -> BTreeSet<RunEvent> {
    let mut events = BTreeSet::new();
    for side in SIDES {
        let list = tracefs.read(events_file(side)).unwrap_or_default();
        events.extend(list.lines().filter_map(|line| run_event(side, line)));
    }
    events
}

fn run_event(side: Side, line: &str) -> Option<RunEvent> {
    let (group, name) = probe_event(line)?;
    Some(RunEvent {
        number: group.strip_prefix(PREFIX)?.parse().ok()?,
        side,
        name: name.to_owned(),
    })
}

/// Goes on past a failure, and gives the last.
fn remove_all(tracefs: &Tracefs, number: u32) -> io::Result<()> {
    let mut outcome = Ok(());
    for event in events_of_runs(tracefs).iter().filter(|event| event.number == number) {
        outcome = command(tracefs, event.side, &format!("-:{PREFIX}{number}/{}", event.name))
            .and(outcome);
    }
    outcome
}

/// The log has the error on one line, and the command on the next.
fn logged_error<'a>(log: &'a str, command: &str) -> Option<&'a str> {
    let start: Vec<&str> = command.split(' ').take(2).collect();
    let is_ours = |line: &str| line.split_whitespace().skip(1).take(2).eq(start.iter().copied());
    let (error, _) =
        log.lines().zip(log.lines().skip(1)).filter(|(_, next)| is_ours(next)).last()?;
    Some(error.split_once("error: ")?.1)
}

/// The list is there only where debugfs is mounted.
fn is_blacklisted(line: &str) -> bool {
    let place = line.split(' ').nth(1).and_then(|place| place.split('+').next());
    let symbol = place.and_then(|place| place.rsplit(':').next());
    let list = fs::read_to_string("/sys/kernel/debug/kprobes/blacklist").unwrap_or_default();
    list.lines().any(|entry| entry.split_whitespace().nth(1) == symbol)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_groups_of_runs_are_ever_removed() {
        let number = |line| run_event(Side::Kernel, line).map(|event| event.number);
        assert_eq!(number("r2048:bprobe_run_41/vfs_read_41_1 vfs_read a0=%ax:u64"), Some(41));
        for line in
            ["p:bprobe/vfs_read vfs_read", "p:bprobe_run_x/a f", "p:else/a bprobe_run_1/a", ""]
        {
            assert_eq!(number(line), None, "{line}");
        }
    }

    #[test]
    fn an_error_is_taken_only_from_our_own_command() {
        let log = "[ 1.5] trace_kprobe: error: Invalid register name\n  Command: p:g/a f x=%zz\n    ^\n\
                   [ 2.5] trace_kprobe: error: Symbol is not unique\n  Command: p:g/b f\n    ^\n";
        assert_eq!(logged_error(log, "p:g/a f x=%zz"), Some("Invalid register name"));
        assert_eq!(logged_error(log, "p:g/c f"), None);
    }
}
