//! What the back ends find on this machine, in the user's terms. Nothing is attached.

use std::fmt::Display;

use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::{has_btf, is_withheld, rights};
use rustix::thread::CapabilitySet;
use serde::Serialize;

use super::bpf::{self, Availability};
use super::tracefs;

pub const AS_ROOT: &str = "run `sudo bprobe doctor`, and trace with sudo";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Yes,
    No,
    Unknown,
}

#[derive(Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub state: State,
    pub detail: String,
    /// What brings it, or else an answer.
    pub fix: Option<String>,
}

impl Finding {
    pub fn new(name: &'static str, is_there: Option<bool>, detail: impl Display) -> Self {
        let state = is_there.map_or(State::Unknown, |is| if is { State::Yes } else { State::No });
        Self { name, state, detail: detail.to_string(), fix: None }
    }

    pub fn fix(self, fix: impl Display) -> Self {
        Self { fix: (self.state != State::Yes).then(|| fix.to_string()), ..self }
    }

    fn since(name: &'static str, is_there: Option<bool>, gives: &str, version: &str) -> Self {
        let finding = Self::new(name, is_there, gives);
        match is_there {
            Some(_) => finding.fix(format_args!("use Linux {version} or later")),
            None => finding.fix(AS_ROOT),
        }
    }
}

/// The back end that `auto` takes.
pub fn verdict() -> Option<&'static str> {
    match bpf::availability() {
        Availability::Yes => Some("bpf"),
        _ => tracefs::availability().is_ok().then_some("tracefs"),
    }
}

/// Whether a refusal by tracefs is about the kernel, and not about us.
fn may_ask_tracefs() -> bool {
    rustix::process::geteuid().is_root() && rights::has(CapabilitySet::SYS_ADMIN)
}

pub fn back_ends() -> Vec<Finding> {
    let bpf = match bpf::availability() {
        Availability::Yes => {
            Finding::new("bpf", Some(true), "filters and tables run in the kernel")
        }
        Availability::No(reason) => Finding::new("bpf", Some(false), reason)
            .fix("use Linux 5.8 or later, built with CONFIG_BPF_SYSCALL and CONFIG_BPF_EVENTS"),
        Availability::Denied(reason) => Finding::new("bpf", None, reason).fix(AS_ROOT),
    };
    let tracefs = match tracefs::availability() {
        Ok(()) => Finding::new("tracefs", Some(true), "the fallback, tracepoints and `add`"),
        Err(error) if may_ask_tracefs() => Finding::new("tracefs", Some(false), error.message())
            .fix("use a kernel built with CONFIG_KPROBE_EVENTS and CONFIG_UPROBE_EVENTS, and not in lockdown"),
        Err(error) => Finding::new("tracefs", None, error.message()).fix(AS_ROOT),
    };
    let kprobes = probes("kprobe");
    let fentry = match bpf::availability() {
        Availability::Yes if has_btf("vmlinux") => {
            "; in their place bprobe tries fentry and fexit, for vmlinux's entries and returns"
        }
        _ => "",
    };
    let fentry = if kprobes == Some(false) { fentry } else { "" };
    vec![
        bpf,
        tracefs,
        Finding::new("kprobes", kprobes, format!("probes on kernel code{fentry}"))
            .fix("use a kernel built with CONFIG_KPROBE_EVENTS"),
        Finding::new("uprobes", probes("uprobe"), "probes on programs, and markers")
            .fix("use a kernel built with CONFIG_UPROBE_EVENTS"),
    ]
}

/// perf lists them for everyone from Linux 4.17 on; before that, only tracefs tells.
fn probes(kind: &str) -> Option<bool> {
    if is_withheld(&format!("{kind}s")) {
        return Some(false);
    }
    if bpf::event_source(kind).is_some() {
        return Some(true);
    }
    Tracefs::open().ok()?.path(format!("{kind}_events")).try_exists().ok()
}

pub fn bpf_features() -> Vec<Finding> {
    let found = match bpf::availability() {
        Availability::Yes => Some(bpf::features()),
        Availability::No(_) => return Vec::new(),
        Availability::Denied(_) => None,
    };
    let since = |name, has: fn(bpf::Features) -> bool, version, gives| {
        Finding::since(name, found.map(has), gives, version)
    };
    vec![
        since("cookies", |f| f.code.cookies, "5.15", "many sites share one program"),
        since(
            "kprobe_multi",
            |f| f.kprobe_multi,
            "5.18",
            "quick start and end for many kernel functions",
        )
        .fix(found.map_or(AS_ROOT, |_| "use Linux 5.18 or later, built with CONFIG_FPROBE")),
        since("uprobe_multi", |f| f.uprobe_multi, "6.6", "quick start and end for many user sites"),
        since("sleepable", |f| f.code.sleepable, "6.0", "uprobes read memory that is not paged in"),
        since("atomics", |f| f.code.atomics, "5.12", "compare-and-exchange in generated code"),
        since("for_each", |f| f.code.for_each, "5.13", "a script's loops over a map"),
        since("long_loops", |f| f.code.long_loops, "5.17", "loops of many turns"),
    ]
}

pub fn tracefs_features() -> Vec<Finding> {
    let found = Tracefs::open().and_then(|tracefs| tracefs::Features::of(&tracefs)).ok();
    if found.is_none() && may_ask_tracefs() {
        return Vec::new();
    }
    let since = |name, has: fn(tracefs::Features) -> bool, version, gives| {
        Finding::since(name, found.map(has), gives, version)
    };
    vec![
        since("comm", |f| f.kernel_comm, "4.9", "a kprobe fetches the task's name"),
        since("maxactive", |f| f.max_active, "4.12", "room for many returns under way"),
        since("arrays", |f| f.arrays, "4.20", "long strings and arrays fit in an event"),
        since("semaphores", |f| f.semaphores, "4.20", "markers that have a semaphore"),
        since("ustring", |f| f.ustring, "5.3", "a uprobe tells zeros from a failed read"),
        since("shared_events", |f| f.shared_events, "5.4", "several sites in one event"),
    ]
}
