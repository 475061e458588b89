//! Reading and writing `kprobe_events` and `uprobe_events`, and what the kernel says to a write.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};

use probe_common::plan::{Side, Trigger};
use probe_host::sys::tracefs::{Tracefs, probe_event};

use super::definition;
use crate::{anchors, refusal};

pub(super) const SIDES: [Side; 2] = [Side::Kernel, Side::User];

/// A kprobe or uprobe event, as the kernel lists it.
#[derive(Debug)]
pub struct Event {
    pub(super) group: String,
    pub name: String,
    pub(super) side: Side,
    /// One for each site.
    pub(super) lines: Vec<String>,
}

/// The events in the text of a side's file.
pub(super) fn parse(side: Side, list: &str) -> Vec<Event> {
    let mut events = BTreeMap::new();
    for line in list.lines() {
        let Some((group, name)) = probe_event(line) else { continue };
        let new = || Event { group: group.into(), name: name.into(), side, lines: Vec::new() };
        events.entry((group, name)).or_insert_with(new).lines.push(line.to_owned());
    }
    events.into_values().collect()
}

pub(super) fn events_file(side: Side) -> &'static str {
    if side == Side::User { "uprobe_events" } else { "kprobe_events" }
}

/// Opens a file of tracefs for writing. It is never truncated: that would remove everyone's events.
pub(super) fn open_to_append(tracefs: &Tracefs, file: &str) -> io::Result<File> {
    File::options().append(true).open(tracefs.path(file))
}

fn command(tracefs: &Tracefs, side: Side, line: &str) -> io::Result<()> {
    open_to_append(tracefs, events_file(side))?.write_all(format!("{line}\n").as_bytes())
}

pub(super) fn remove(tracefs: &Tracefs, side: Side, group: &str, name: &str) -> io::Result<()> {
    command(tracefs, side, &format!("-:{group}/{name}"))
}

/// Adds a probe to the event `GROUP/NAME`. The error is the reason, in the user's terms.
pub(super) fn define(
    tracefs: &Tracefs,
    trigger: &Trigger,
    max_active: Option<usize>,
    event: &str,
    arguments: impl IntoIterator<Item = (String, String)>,
) -> Result<(), String> {
    let (place, _file) = definition::reach(trigger)?;
    let arguments: Vec<_> = arguments.into_iter().collect();
    let line_at =
        |place: &str| definition::line(trigger, max_active, event, place, arguments.clone());
    let mut line = line_at(&place);
    let (side, kind) =
        if trigger.in_user_space() { (Side::User, "uprobes") } else { (Side::Kernel, "kprobes") };
    let outcome = command(tracefs, side, &line).or_else(|cause| {
        let exact = trigger.kernel_code().and_then(|code| anchors::without_namesake(code, &cause));
        line = line_at(&exact.and_then(|code| definition::kernel_place(&code)).ok_or(cause)?);
        command(tracefs, side, &line)
    });
    outcome.map_err(|cause| {
        if !tracefs.path(events_file(side)).exists() {
            return format!("this kernel was built without {kind} for tracefs");
        }
        let log = tracefs.read("error_log").unwrap_or_default();
        let is_about_place = matches!(cause.raw_os_error(), Some(libc::EILSEQ | libc::ENOENT));
        match logged_error(&log, &line).filter(|text| !text.starts_with("Failed to register")) {
            Some(text) if !is_about_place => format!("the kernel says: {text}"),
            _ => refusal::explain(trigger, &cause),
        }
    })
}

/// The log has the error on one line, and the command on the next.
fn logged_error<'a>(log: &'a str, command: &str) -> Option<&'a str> {
    let start: Vec<&str> = command.split(' ').take(2).collect();
    let is_ours = |line: &str| line.split_whitespace().skip(1).take(2).eq(start.iter().copied());
    let (error, _) =
        log.lines().zip(log.lines().skip(1)).filter(|(_, next)| is_ours(next)).last()?;
    Some(error.split_once("error: ")?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_taken_only_from_our_own_command() {
        let log = "[ 1.5] trace_kprobe: error: Invalid register name\n  Command: p:g/a f x=%zz\n    ^\n\
                   [ 2.5] trace_kprobe: error: Symbol is not unique\n  Command: p:g/b f\n    ^\n";
        assert_eq!(logged_error(log, "p:g/a f x=%zz"), Some("Invalid register name"));
        assert_eq!(logged_error(log, "p:g/c f"), None);
    }
}
