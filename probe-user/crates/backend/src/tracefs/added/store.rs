//! The events that `add` made: telling them from others, and removing them.
//!
//! All in the group `bprobe` are ours. A marker's event is in its provider's group, so a receipt
//! under `/run` holds its definition, and counts only while the kernel lists that very text.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use probe_host::error::{Doing, Error, Result};
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::{in_first_pid_namespace, own_files};

use crate::tracefs::availability;
use crate::tracefs::events_file::{Event, SIDES, events_file, open_to_append, parse, remove};
use crate::tracefs::group::LOCK_FILE;

pub(super) const OWN_GROUP: &str = "bprobe";
const RECEIPTS: &str = "/run/bprobe/added";

impl Event {
    pub fn full_name(&self) -> String {
        format!("{}:{}", self.group, self.name)
    }

    /// `vmlinux`, a module's name or a path.
    pub fn module(&self) -> &str {
        let place = self.lines.first().and_then(|line| line.split(' ').nth(1));
        place.and_then(|place| place.rsplit_once(':')).map_or("vmlinux", |(module, _)| module)
    }

    fn receipt(&self) -> PathBuf {
        Path::new(RECEIPTS).join(self.full_name())
    }

    fn is_ours(&self) -> bool {
        self.group == OWN_GROUP
            || own_files::read_text(&self.receipt())
                .is_some_and(|text| text == self.lines.join("\n"))
    }
}

pub struct Store {
    pub(super) tracefs: Tracefs,
    /// Two runs that picked one name would mix their sites in one event.
    _lock: File,
}

impl Store {
    pub fn open() -> Result<Self> {
        availability()?;
        let tracefs = Tracefs::open()?;
        let lock = open_to_append(&tracefs, LOCK_FILE)
            .and_then(|file| file.lock().map(|()| file))
            .doing(|| format!("lock tracefs's {LOCK_FILE}"))?;
        Ok(Self { tracefs, _lock: lock })
    }

    /// What `add` made, by name.
    pub fn added(&self) -> Result<Vec<Event>> {
        Ok(self.listed()?.into_iter().filter(Event::is_ours).collect())
    }

    /// Everyone's kprobe and uprobe events.
    fn listed(&self) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        for side in SIDES {
            if self.tracefs.path(events_file(side)).exists() {
                events.extend(parse(side, &self.tracefs.read(events_file(side))?));
            }
        }
        events.sort_by_key(Event::full_name);
        Ok(events)
    }

    pub(super) fn exists(&self, group: &str, name: &str) -> bool {
        self.tracefs.path(format!("events/{group}/{name}")).exists()
    }

    /// Whether the group holds an event that is no kprobe or uprobe.
    pub(super) fn kernel_owns(&self, group: &str) -> Result<bool> {
        let listed = self.listed()?;
        let is_static = |entry: fs::DirEntry| {
            let is_this = |event: &Event| event.group == group && entry.file_name() == *event.name;
            entry.path().is_dir() && !listed.iter().any(is_this)
        };
        let entries = fs::read_dir(self.tracefs.path("events").join(group));
        Ok(entries.into_iter().flatten().flatten().any(is_static))
    }

    /// Marks new events as ours.
    pub(super) fn keep(&self, full_names: &[String]) -> Result<()> {
        let is_new =
            |event: &Event| event.group != OWN_GROUP && full_names.contains(&event.full_name());
        for event in self.listed()?.into_iter().filter(is_new) {
            own_files::write(&event.receipt(), |file| {
                file.write_all(event.lines.join("\n").as_bytes())
            })
            .doing(|| format!("note the event in {RECEIPTS}"))
            .map_err(|error| error.hint("an event with a --name needs no such note"))?;
        }
        Ok(())
    }

    /// Takes back new events, which nobody knows of yet.
    pub(super) fn take_back(&self, full_names: &[String]) -> Result<()> {
        let mut events = self.listed()?;
        events.retain(|event| full_names.contains(&event.full_name()));
        events.iter().try_for_each(|event| self.remove(event, true))
    }

    /// With `is_idle`, the user vouches that no perf event is open on it.
    pub fn remove(&self, event: &Event, is_idle: bool) -> Result<()> {
        let name = event.full_name();
        let in_use = || {
            Error::system(format!("{name} is in use, so it stays"))
                .hint("end the `perf record` or `trace-cmd` that uses it, or write 0 to its `enable` file")
        };
        if self.is_enabled(event) {
            return Err(in_use());
        }
        // The kernel checks for users only at the last site, when it has freed the others under them.
        if event.lines.len() > 1
            && !is_idle
            && let Some(holder) = perf_user()
        {
            return Err(Error::system(format!(
                "{name} may be in use, so it stays: {holder} has perf events open, and the kernel \
                 doesn't guard an event of several sites"
            ))
            .hint("end that process, or add --force if it doesn't use this event"));
        }
        match remove(&self.tracefs, event.side, &event.group, &event.name) {
            Err(cause) if cause.kind() == ErrorKind::ResourceBusy => return Err(in_use()),
            outcome => outcome.doing(|| format!("remove {name}"))?,
        }
        // Most have none, and one that stays matches nothing.
        let _ = fs::remove_file(event.receipt());
        Ok(())
    }

    fn is_enabled(&self, event: &Event) -> bool {
        let instances = entries(&self.tracefs.path("instances"));
        let switch = format!("events/{}/{}/enable", event.group, event.name);
        // A trigger on a disabled event shows as `0*`.
        let is_on = |root: PathBuf| {
            fs::read_to_string(root.join(&switch)).is_ok_and(|state| state.trim() != "0")
        };
        instances.chain([self.tracefs.path("")]).any(is_on)
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().map_while(io::Result::ok).map(|entry| entry.path())
}

/// Some process that has a perf event open. Nothing tells which event that is.
fn perf_user() -> Option<String> {
    if !in_first_pid_namespace() {
        return Some("a process outside this pid namespace perhaps".into());
    }
    let process = entries(Path::new("/proc"))
        .find(|process| entries(&process.join("fd")).any(|fd| holds_perf_event(process, &fd)))?;
    let comm = fs::read_to_string(process.join("comm")).unwrap_or_default();
    Some(format!("{} (pid {})", comm.trim(), process.file_name()?.display()))
}

/// A BPF link keeps its perf event after that event's own descriptor is closed.
fn holds_perf_event(process: &Path, fd: &Path) -> bool {
    let is_perf_link = || {
        let info = process.join("fdinfo").join(fd.file_name().unwrap_or_default());
        fs::read_to_string(info).is_ok_and(|info| info.contains("link_type:\tperf"))
    };
    match fs::read_link(fd).unwrap_or_default().to_str() {
        Some("anon_inode:[perf_event]") => true,
        Some("anon_inode:bpf_link" | "anon_inode:bpf-link") => is_perf_link(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use probe_common::plan::Side;

    use super::*;

    #[test]
    fn an_event_has_all_its_sites_and_knows_its_module() {
        let list = "p:bprobe/a tun:tun_open x=%di:u8\nr16:else/b vfs_read\np:bprobe/a tun:tun_close x=%si:u8\n\n";
        let events = parse(Side::Kernel, list);
        let facts = events.iter().map(|e| (e.full_name(), e.lines.len(), e.module(), e.is_ours()));
        assert_eq!(
            facts.collect::<Vec<_>>(),
            [("bprobe:a".into(), 2, "tun", true), ("else:b".into(), 1, "vmlinux", false)]
        );
    }
}
