//! A look at a guest's probes and tracefs, to show that a run leaves it as it was.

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

/// tracefs's settings, events and instances, by file name. The case must run [`alone`](crate::Needs::alone).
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

/// The same, with all that the kernel frees a moment after a process has ended.
pub fn with_probes() -> BTreeMap<&'static str, String> {
    let mut state = snapshot();
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    state.extend([
        ("BPF programs", aya::programs::loaded_programs().flatten().count().to_string()),
        ("BPF maps", aya::maps::loaded_maps().flatten().count().to_string()),
        ("BPF links", aya::programs::loaded_links().flatten().count().to_string()),
        ("kprobes", read("/sys/kernel/debug/kprobes/list")),
        ("hooked functions", read("/sys/kernel/tracing/enabled_functions")),
        ("taint", read("/proc/sys/kernel/tainted")),
    ]);
    state
}

/// Waits until [`with_probes`] is as it was.
#[track_caller]
pub fn wait_for(before: &BTreeMap<&'static str, String>) {
    crate::wait_until(|| {
        let now = with_probes();
        let changed = Vec::from_iter(now.iter().filter(|(name, value)| before[*name] != **value));
        if changed.is_empty() { Ok(()) } else { Err(format!("the kernel still has {changed:?}")) }
    });
}
