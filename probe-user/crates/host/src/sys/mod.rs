//! The system calls that no safe crate offers, and the running kernel's files. All `unsafe` is here.

pub mod bpf;
pub mod bpf_link;
pub mod bpf_map;
pub mod cgroups;
pub mod child;
pub mod clock;
pub mod cpu_time;
pub mod cpus;
pub mod exec_gate;
pub mod fatal_errors;
pub mod idle_function;
pub mod inputs;
pub mod interrupt;
pub mod kallsyms;
pub mod limits;
pub mod mapping;
pub mod maps;
pub mod modules;
pub mod name_service;
pub mod own_files;
pub mod perf_event;
pub mod perf_record;
pub mod perf_ring;
pub mod regular_file;
pub mod rights;
pub mod signal;
pub mod status;
pub mod tasks;
pub mod tracefs;
pub mod tracefs_format;
pub mod uprobe_syscall;
pub mod users;
pub mod watcher;

/// Whether `BPROBE_WITHOUT` asks to act as if the kernel lacked this feature.
pub fn is_withheld(feature: &str) -> bool {
    std::env::var("BPROBE_WITHOUT")
        .is_ok_and(|list| list.split(',').any(|name| name.trim() == feature))
}

/// A file of /proc or /sys that holds one value.
pub fn setting<T: std::str::FromStr>(path: &str) -> Option<T> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Whether the running kernel has BTF for `vmlinux`, or for a module of this name.
pub fn has_btf(name: &str) -> bool {
    !is_withheld("btf") && std::path::Path::new("/sys/kernel/btf").join(name).exists()
}

/// Whether our pids are the ones that the kernel itself goes by.
pub fn in_first_pid_namespace() -> bool {
    use std::os::unix::fs::MetadataExt;
    const FIXED_INODE: u64 = 0xefff_fffc;
    std::fs::metadata("/proc/self/ns/pid").map_or(true, |link| link.ino() == FIXED_INODE)
}

/// The running kernel's. On arm64 it is 4, 16 or 64 KB.
pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}
