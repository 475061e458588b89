//! What this kernel's BPF can do, found by trying.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::OnceLock;

use aya::maps::{HashMap, MapData, MapType};
use aya::programs::ProgramType::KProbe;
use aya::sys::{BpfHelper, is_helper_supported, is_map_supported};
use probe_ebpf::maps::{MapId, MapKind};
use probe_ebpf::trial::Trial;
use probe_host::sys::bpf::{AttachType, Load, ProgramType};
use probe_host::sys::bpf_link::{Link, Uprobe};
use probe_host::sys::{self, is_withheld, rights};

use super::loader::NO_PREALLOC;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Availability {
    Yes,
    /// The kernel lacks something.
    No(String),
    /// The kernel would not say, for want of rights.
    Denied(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// Those that shape the generated code.
    pub code: probe_ebpf::Features,
    pub btf: bool,
    pub(crate) kprobe_multi: bool,
    pub(crate) uprobe_multi: bool,
    /// A uprobe multi-link's pid covers all the process's threads. At first it meant just one.
    pub(crate) uprobe_multi_by_process: bool,
}

pub(crate) fn availability() -> Availability {
    static FOUND: OnceLock<Availability> = OnceLock::new();
    FOUND.get_or_init(try_bpf).clone()
}

/// Only where BPF is available do these tell about the kernel, and not about our rights.
pub fn features() -> Features {
    static FOUND: OnceLock<Features> = OnceLock::new();
    *FOUND.get_or_init(try_features)
}

/// The number by which perf knows the kernel's `kprobe` or `uprobe` events.
pub(crate) fn event_source(name: &str) -> Option<u32> {
    sys::setting(&format!("/sys/bus/event_source/devices/{name}/type"))
}

fn load(trial: Trial, attach_type: AttachType, sleepable: bool) -> io::Result<OwnedFd> {
    let code = trial.code().map_err(io::Error::other)?;
    let instructions = &code.linked(|_| -1);
    let program_type = ProgramType::Kprobe;
    Load {
        name: "bprobe_trial",
        program_type,
        attach_type,
        attach_btf_id: 0,
        sleepable,
        instructions,
        function_starts: code.function_starts(),
    }
    .load()
}

pub(super) fn loads(trial: Trial) -> bool {
    load(trial, AttachType::None, matches!(trial, Trial::PageIn(_))).is_ok()
}

/// Whether probes may use a hash table that allocates its rows on demand, which is safe from Linux 6.1 on.
/// The trial is a perf event's program: an older kernel refuses that, but takes a kprobe's and warns.
pub(super) fn can_grow_tables() -> bool {
    static FOUND: OnceLock<bool> = OnceLock::new();
    let load = || {
        let definition = aya_obj::Map::new_from_params(MapKind::Hash as u32, 8, 8, 1, NO_PREALLOC);
        let table = MapData::create(definition, "bprobe_trial", None).ok()?;
        let code = Trial::Map(MapId::Family).code().ok()?;
        Load {
            name: "bprobe_trial",
            program_type: ProgramType::PerfEvent,
            attach_type: AttachType::None,
            attach_btf_id: 0,
            sleepable: false,
            instructions: &code.linked(|_| table.fd().as_fd().as_raw_fd()),
            function_starts: code.function_starts(),
        }
        .load()
        .ok()
    };
    *FOUND.get_or_init(|| !is_withheld("growing") && load().is_some())
}

fn try_bpf() -> Availability {
    let ring_buffer = load(Trial::Empty, AttachType::None, false)
        .and_then(|_| is_map_supported(MapType::RingBuf).map_err(|error| error.io_error));
    match ring_buffer {
        Ok(true) if !is_withheld("ringbuf") => Availability::Yes,
        Ok(_) => Availability::No("this kernel's BPF has no ring buffer".into()),
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            Availability::Denied(rights::why_denied())
        }
        Err(cause) if cause.raw_os_error() == Some(libc::ENOSYS) => {
            Availability::No("this kernel has no BPF".into())
        }
        Err(cause) => Availability::No(format!("this kernel's BPF can't trace: {cause}")),
    }
}

fn try_features() -> Features {
    availability();
    let has_helper = |helper| is_helper_supported(KProbe, helper).unwrap_or(false);
    let btf = sys::has_btf("vmlinux");
    let code = probe_ebpf::Features {
        kprobes: !is_withheld("kprobes") && event_source("kprobe").is_some(),
        cookies: !is_withheld("cookies") && has_helper(BpfHelper::BPF_FUNC_get_attach_cookie),
        sleepable: btf
            && !is_withheld("sleepable")
            && load(Trial::Empty, AttachType::None, true).is_ok(),
        atomics: !is_withheld("atomics") && loads(Trial::CompareExchange),
        for_each: has_helper(BpfHelper::BPF_FUNC_for_each_map_elem),
        cgroup_ancestors: has_helper(BpfHelper::BPF_FUNC_get_current_ancestor_cgroup_id),
        long_loops: !is_withheld("long_loops") && has_helper(BpfHelper::BPF_FUNC_loop),
        task_registers: btf && loads(Trial::TaskRegisters),
        kernel_reads: has_helper(BpfHelper::BPF_FUNC_probe_read_kernel),
        wide_keys: HashMap::<MapData, [u64; 65], u64>::create(1, 0).is_ok(),
        user_function_ip: false,
    };
    let multi = code.cookies && !is_withheld("multi");
    let program = |attach_type| load(Trial::Empty, attach_type, false).ok().filter(|_| multi);
    let kprobe_multi = code.kprobes
        && program(AttachType::KprobeMulti)
            .is_some_and(|program| Link::has_kprobes(program.as_fd()));
    // A link to `/` always fails. EBADF means that the kernel has uprobe multi-links, and found `/` to
    // be no regular file. EINVAL for a negative pid means that it has the fix for threads (Linux 6.10).
    let for_uprobes = program(AttachType::UprobeMulti);
    let objection = |pid| {
        let probes = [Uprobe { offset: 0, semaphore: 0, cookie: 0 }];
        Link::uprobes(for_uprobes.as_ref()?.as_fd(), c"/", &probes, false, pid)
            .err()?
            .raw_os_error()
    };
    let uprobe_multi = objection(None) == Some(libc::EBADF);
    Features {
        // The helper learned of uprobes in Linux 6.6, as multi-links did. Before, it loads and gives 0.
        code: probe_ebpf::Features { user_function_ip: uprobe_multi, ..code },
        btf,
        kprobe_multi,
        uprobe_multi,
        uprobe_multi_by_process: uprobe_multi && objection(Some(u32::MAX)) == Some(libc::EINVAL),
    }
}
