//! The system calls that no safe crate offers, and the running kernel's files. All `unsafe` is here.

pub(crate) mod bpf;
pub(crate) mod bpf_link;
pub(crate) mod bpf_map;
pub(crate) mod cgroups;
pub(crate) mod child;
pub(crate) mod clock;
pub(crate) mod cpus;
pub(crate) mod inputs;
pub(crate) mod interrupt;
pub(crate) mod kallsyms;
pub(crate) mod last_words;
pub(crate) mod limits;
pub(crate) mod mapping;
pub(crate) mod maps;
pub(crate) mod name_service;
pub(crate) mod own_files;
pub(crate) mod perf_event;
pub(crate) mod perf_record;
pub(crate) mod perf_ring;
pub(crate) mod regular_file;
pub(crate) mod rights;
pub(crate) mod seclusion;
pub(crate) mod signal;
pub(crate) mod status;
pub(crate) mod tracefs;
pub(crate) mod tracefs_format;
pub(crate) mod users;
pub(crate) mod watcher;

/// Whether `BPROBE_WITHOUT` asks to act as if the kernel lacked this feature.
pub(crate) fn is_withheld(feature: &str) -> bool {
    std::env::var("BPROBE_WITHOUT")
        .is_ok_and(|list| list.split(',').any(|name| name.trim() == feature))
}

/// Whether our pids are the ones that the kernel itself goes by.
pub(crate) fn in_first_pid_namespace() -> bool {
    use std::os::unix::fs::MetadataExt;
    const FIXED_INODE: u64 = 0xefff_fffc;
    std::fs::metadata("/proc/self/ns/pid").map_or(true, |link| link.ino() == FIXED_INODE)
}
