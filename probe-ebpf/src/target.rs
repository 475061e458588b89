//! What the code generator must know of the kernel and the run.

use std::collections::HashMap;

use probe_common::plan::Scoping;

/// What a kernel offers beyond BPF with a ring buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    /// Without them, function entries and returns go by fentry and fexit.
    pub kprobes: bool,
    /// An attachment can hand a number to its program.
    pub cookies: bool,
    /// A uprobe's program may wait for a page to come in.
    pub sleepable: bool,
    /// Compare-and-exchange.
    pub atomics: bool,
    /// `bpf_for_each_map_elem`.
    pub for_each: bool,
    /// `bpf_get_current_ancestor_cgroup_id`.
    pub cgroup_ancestors: bool,
    /// `bpf_loop`.
    pub long_loops: bool,
    /// `bpf_task_pt_regs`.
    pub task_registers: bool,
    /// A hash map takes keys of more than 512 bytes.
    pub wide_keys: bool,
    /// `bpf_probe_read_kernel`, which lockdown takes away.
    pub kernel_reads: bool,
    /// `bpf_get_func_ip` gives a uretprobe the address of its function.
    pub user_function_ip: bool,
}

impl Features {
    pub const MODERN: Self = Self {
        kprobes: true,
        cookies: true,
        sleepable: true,
        atomics: true,
        for_each: true,
        cgroup_ancestors: true,
        long_loops: true,
        task_registers: true,
        wide_keys: true,
        kernel_reads: true,
        user_function_ip: true,
    };
}

/// How programs decide whose hits count. Pids are those of [`Target::pid_namespace`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope {
    /// The tracer itself.
    pub own_pid: u32,
    /// A process from its next exec on, and its descendants.
    pub command: Option<u32>,
    /// An earlier object of the run has the programs that track those descendants.
    pub has_family: bool,
    /// Uprobes are events of tracefs, which the kernel keeps to the pids or `command` by itself.
    pub confines_uprobes: bool,
    pub checks: ScopeChecks,
}

/// What programs compare with [`crate::maps::ScopeData`]. They have no code for the other checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScopeChecks {
    pub pids: bool,
    /// The tracer is among the pids, so that check alone doesn't leave out its hits.
    pub has_own_pid: bool,
    /// The tasks that those pids start pass too.
    pub children: bool,
    pub uid: bool,
    pub comm: bool,
    pub cgroup: bool,
    pub containers: bool,
}

impl Scope {
    /// Whether a site has to look its task up among the descendants of COMMAND or of the pids. The kernel
    /// confines only a plain uprobe: a uretprobe also fires in a process where another tracer has one.
    pub(crate) fn needs_family(&self, is_plain_uprobe: bool, scoping: Scoping) -> bool {
        let by_command = self.command.is_some() && scoping == Scoping::Scoped;
        let by_children = self.checks.children && scoping != Scoping::Everyone;
        (by_command || by_children) && !(is_plain_uprobe && self.confines_uprobes)
    }
}

/// A pid namespace, by its file under `/proc/PID/ns`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PidNamespace {
    pub device: u64,
    pub inode: u64,
}

/// Where each CPU counts the interrupts that it is in.
#[derive(Clone, Copy, Debug)]
pub struct PreemptCount {
    pub place: PerCpuPlace,
    /// Where its four bits for hard interrupts begin. Those for NMIs follow them.
    pub interrupts_shift: i32,
}

/// How a program finds this CPU's copy of a per-CPU variable.
#[derive(Clone, Copy, Debug)]
pub enum PerCpuPlace {
    /// The variable's id in the kernel's BTF, and an offset in it.
    Btf { id: u32, offset: i16 },
    /// The address of `__per_cpu_offset`, to whose entry for a CPU that of the variable is added.
    Kallsyms { cpu_offsets: u64, variable: u64 },
    /// The kernel keeps it in the running task, at this offset.
    InTask(u32),
}

/// Offsets in `struct task_struct`, and of the uid in `struct cred`.
#[derive(Clone, Copy, Debug)]
pub struct TaskMembers {
    pub comm: i16,
    pub cred: i16,
    pub uid_in_cred: i16,
}

/// The ways through a task's cgroups. Each lists the offsets of the pointers to follow.
#[derive(Clone, Copy, Debug)]
pub struct CgroupMembers {
    /// From `struct task_struct` to its cgroup of version 2.
    pub of_task: [u32; 2],
    pub parent: [u32; 1],
    pub id: [u32; 2],
}

/// Offsets in `struct vm_area_struct`, and on the way from there to its file system.
#[derive(Clone, Copy, Debug, Default)]
pub struct VmaMembers {
    pub flags: i16,
    /// `None` in a kernel without userfaultfd.
    pub userfaultfd: Option<i16>,
    pub file: i16,
    pub inode_in_file: i16,
    pub superblock_in_inode: i16,
    pub magic_in_superblock: i16,
    /// `s_type` in the superblock, and `name` in that. `None` in lockdown, which hides the name.
    pub file_system_name: Option<[i16; 2]>,
}

#[derive(Clone, Debug, Default)]
pub struct Target {
    pub features: Features,
    /// How many CPUs the machine can have.
    pub cpus: u32,
    pub scope: Scope,
    /// `None` for the initial one.
    pub pid_namespace: Option<PidNamespace>,
    /// The address of each of the plan's anchors.
    pub anchors: Vec<u64>,
    /// The size of the ring buffer for records: a power of two, and at least a page.
    pub buffer_size: u32,
    /// Programs log their steps, in aya-log's format.
    pub logs: bool,
    /// The offset of the user-mode thread pointer in `struct task_struct`.
    pub task_thread_pointer: Option<u32>,
    /// The offset there of `robust_list`.
    pub task_robust_list: Option<u32>,
    /// The offset there of the word that tells of a 32-bit system call.
    pub task_compat_flag: Option<u32>,
    /// The offset of `stack` in `struct task_struct`.
    pub task_stack: Option<u32>,
    /// The offsets of `mm` in `struct task_struct`, and of `start_stack` in that. Without them, a
    /// copy of a user stack goes on past the frames.
    pub start_stack_offsets: Option<[u32; 2]>,
    /// Without them, helpers give the name and the uid.
    pub task_members: Option<TaskMembers>,
    /// With them, programs walk up a task's cgroups without the helper that does so.
    pub cgroup_members: Option<CgroupMembers>,
    /// With them, a uprobe's program may sleep to fault a page in.
    pub vma_members: Option<VmaMembers>,
    /// `kernel.perf_event_max_stack`: the most frames that the kernel follows.
    pub max_stack: Option<u32>,
    /// Without it, an interrupt that arrives while the tracer runs counts as its own work.
    pub preempt_count: Option<PreemptCount>,
    /// For fentry and fexit: how many words each function's arguments take.
    pub argument_words: HashMap<String, u8>,
}

impl Features {
    /// Whether programs have no instruction that orders their accesses: on arm64, before Linux 5.18.
    pub fn lacks_barrier(self, arch: probe_common::arch::Arch) -> bool {
        !arch.orders_atomic_adds() && !self.atomics
    }
}
