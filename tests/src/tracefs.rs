//! A look at a guest's tracefs, to show that a run leaves it as it was.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

const FILES: [&str; 7] = [
    "kprobe_events",
    "uprobe_events",
    "set_event",
    "current_tracer",
    "tracing_on",
    "trace_clock",
    "trace_options",
];

/// The settings, events and instances, by file name. The case must run [`alone`](crate::Needs::alone).
pub fn snapshot() -> BTreeMap<&'static str, String> {
    let root = Path::new("/sys/kernel/tracing");
    let read = |name| {
        fs::read_to_string(root.join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    };
    let mut state: BTreeMap<_, _> = FILES.map(|name| (name, read(name))).into();
    let mut instances: Vec<String> = fs::read_dir(root.join("instances"))
        .expect("tracefs's instances")
        .map(|entry| entry.expect("an instance").file_name().to_string_lossy().into_owned())
        .collect();
    instances.sort();
    state.insert("instances", instances.join(" "));
    state
}
