//! The system calls that no safe crate offers, and the running kernel's files. All `unsafe` is here.

pub(crate) mod bpf;
pub(crate) mod bpf_link;
pub(crate) mod bpf_map;
pub(crate) mod child;
pub(crate) mod clock;
pub(crate) mod kallsyms;
pub(crate) mod mapping;
pub(crate) mod maps;
pub(crate) mod perf_event;
pub(crate) mod perf_record;
pub(crate) mod perf_ring;
pub(crate) mod seclusion;
pub(crate) mod signal;
pub(crate) mod tracefs;
pub(crate) mod tracefs_format;

/// Whether `BPROBE_WITHOUT` asks to act as if the kernel lacked this feature.
pub(crate) fn is_withheld(feature: &str) -> bool {
    std::env::var("BPROBE_WITHOUT")
        .is_ok_and(|list| list.split(',').any(|name| name.trim() == feature))
}
