//! Gathers what the code generator must know of this machine and this run.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use probe_common::plan::{Context, Expr, KernelCode, Node, Plan, Scoping, Site, Stmt, Trigger};
use probe_ebpf::trial::Trial;
use probe_ebpf::{
    CgroupMembers, PerCpuPlace, PidNamespace, PreemptCount, Scope, Target, TaskMembers, VmaMembers,
};
use probe_host::error::{Doing, Error, Result};
use probe_host::sys::limits::max_stack;
use probe_host::sys::{cpus, in_first_pid_namespace, kallsyms};

use super::features::{Features, loads};
use crate::{Setup, anchors};

const DEFAULT_BUFFER_SIZE: u64 = 16 << 20;
/// It holds a burst of 2,000 of the largest copies.
const BUFFER_SIZE_FOR_STACKS: u64 = 64 << 20;
const LARGEST_BUFFER_SIZE: u64 = 1 << 31;
/// This variable came with a new field of `preempt_count`, which moved the counts of interrupts up.
const NMI_NESTING: &str = "nmi_nesting";

pub(super) fn running(
    setup: &Setup<'_>,
    features: Features,
    confines_uprobes: bool,
    has_family: bool,
) -> Result<Target> {
    let plan = setup.plan;
    let task_member =
        |needed: bool, name| needed.then(|| (setup.kernel_member)("task_struct", name))?;
    let reads = |wanted| {
        let is_it = |node: Node<'_>| matches!(node, Node::Expr(Expr::Context(it)) if *it == wanted);
        plan.handlers.iter().any(|handler| handler.any(is_it))
    };
    let bounds_stacks = features.btf && features.code.kernel_reads && copies_stacks(plan);
    let start_stack_offsets = task_member(bounds_stacks, "mm")
        .and_then(|mm| Some([mm, (setup.kernel_member)("mm_struct", "start_stack")?]));
    // With pages that are larger than the usual stack, the registers are elsewhere.
    let is_usual_stack = probe_host::sys::page_size() <= 16 << 10;
    let needs_task_stack =
        !features.code.task_registers && is_usual_stack && copies_user_state_in_kernel(plan);
    let by_fentry = !features.code.kprobes && features.btf;
    Ok(Target {
        scope: Scope {
            own_pid: std::process::id(),
            command: setup.scope.command,
            has_family,
            confines_uprobes,
            checks: setup.scope.checks(),
        },
        pid_namespace: pid_namespace(&setup.scope)?,
        anchors: anchors::resolve(&plan.anchors)?,
        buffer_size: buffer_size(plan, setup.buffer_size),
        logs: setup.verbosity >= 2,
        task_compat_flag: task_member(
            plan.sites.iter().any(|site| matches!(site.trigger, Trigger::Syscall { .. })),
            plan.arch.compat_call_flag().0,
        ),
        task_thread_pointer: task_member(
            reads(Context::ThreadPointer) || bounds_stacks,
            plan.arch.thread_pointer_member(),
        ),
        task_robust_list: task_member(reads(Context::RobustList), "robust_list"),
        start_stack_offsets,
        task_stack: task_member(needs_task_stack, "stack"),
        task_members: features.btf.then(|| task_members(setup)).flatten(),
        vma_members: features.code.sleepable.then(|| vma_members(setup, features)).flatten(),
        cgroup_members: (!features.code.cgroup_ancestors).then(|| cgroup_members(setup)).flatten(),
        max_stack: max_stack(),
        preempt_count: preempt_count(setup),
        argument_words: if by_fentry { argument_words(setup) } else { HashMap::new() },
        ..machine(features)?
    })
}

/// Only what is the same for every plan, which is enough to choose how tables are kept.
pub(super) fn machine(features: Features) -> Result<Target> {
    let cpus = cpus::possible().doing(|| "count the CPUs")?;
    Ok(Target { features: features.code, cpus: cpus as u32, ..Target::default() })
}

/// A recent kernel, with 0 for each address and offset that only a running one has.
pub(super) fn imagined(plan: &Plan) -> Target {
    Target {
        features: probe_ebpf::Features::MODERN,
        cpus: 1,
        anchors: vec![0; plan.anchors.len()],
        buffer_size: buffer_size(plan, None),
        task_compat_flag: Some(0),
        task_thread_pointer: Some(0),
        task_robust_list: Some(0),
        task_members: Some(TaskMembers { comm: 0, cred: 0, uid_in_cred: 0 }),
        vma_members: Some(VmaMembers { userfaultfd: Some(0), ..VmaMembers::default() }),
        ..Target::default()
    }
}

/// The kernel takes only a power of two, and the largest record must fit.
fn buffer_size(plan: &Plan, wanted: Option<u64>) -> u32 {
    let mut least = probe_host::sys::page_size();
    for handler in &plan.handlers {
        handler.walk(&mut |node| {
            if let Node::Stmt(Stmt::Emit { record, .. } | Stmt::EmitStacks { record, .. }) = node {
                least = least.max(2 * u64::from(handler.buffers[record.index()]));
            }
        });
    }
    let default = if copies_stacks(plan) { BUFFER_SIZE_FOR_STACKS } else { DEFAULT_BUFFER_SIZE };
    wanted.unwrap_or(default).max(least).min(LARGEST_BUFFER_SIZE).next_power_of_two() as u32
}

/// Only where the plan reads one: finding them in the BTF takes longer than the rest of a start.
fn task_members(setup: &Setup<'_>) -> Option<TaskMembers> {
    let reads_one = |node: Node<'_>| {
        matches!(node, Node::Stmt(Stmt::Comm(_)) | Node::Expr(Expr::Context(Context::Uid)))
    };
    setup.plan.handlers.iter().find(|handler| handler.any(reads_one))?;
    let offset = |record, name| (setup.kernel_member)(record, name)?.try_into().ok();
    let members = TaskMembers {
        comm: offset("task_struct", "comm").filter(|comm| *comm < i16::MAX - 8)?,
        cred: offset("task_struct", "cred")?,
        uid_in_cred: offset("cred", "uid")?,
    };
    loads(Trial::TaskMembers(members)).then_some(members)
}

/// Only where the scope goes by containers.
fn cgroup_members(setup: &Setup<'_>) -> Option<CgroupMembers> {
    setup.scope.containers.as_ref()?;
    let offset = setup.kernel_member;
    // `self` is a cgroup's first member, so the parent's `self` is the parent.
    offset("cgroup", "self").filter(|offset| *offset == 0)?;
    Some(CgroupMembers {
        of_task: [offset("task_struct", "cgroups")?, offset("css_set", "dfl_cgrp")?],
        parent: [offset("cgroup", "self.parent")?],
        id: [offset("cgroup", "kn")?, offset("kernfs_node", "id")?],
    })
}

/// Only where a uprobe reads the program's memory.
fn vma_members(setup: &Setup<'_>, features: Features) -> Option<VmaMembers> {
    let plan = setup.plan;
    let mut uprobes = plan.sites.iter().filter(|site| site.trigger.in_user_space());
    uprobes.find(|site| probe_ebpf::reads_user_memory(plan.handler(site.handler)))?;
    let offset = |record, name| (setup.kernel_member)(record, name)?.try_into().ok();
    let name = offset("super_block", "s_type").zip(offset("file_system_type", "name"));
    let members = VmaMembers {
        flags: offset("vm_area_struct", "vm_flags")?,
        userfaultfd: offset("vm_area_struct", "vm_userfaultfd_ctx.ctx"),
        file: offset("vm_area_struct", "vm_file")?,
        inode_in_file: offset("file", "f_inode")?,
        superblock_in_inode: offset("inode", "i_sb")?,
        magic_in_superblock: offset("super_block", "s_magic")?,
        file_system_name: name.filter(|_| features.code.kernel_reads).map(Into::into),
    };
    loads(Trial::PageIn(members)).then_some(members)
}

/// Only where a kernel probe must tell our own hits from others', or asks whether it is in an interrupt.
fn preempt_count(setup: &Setup<'_>) -> Option<PreemptCount> {
    let tells_apart = |site: &Site| {
        let is_narrowed = setup.scope.command.is_some() && site.scoping == Scoping::Scoped;
        let is_probe = !site.trigger.watches_program()
            && !matches!(site.trigger, Trigger::Begin | Trigger::End | Trigger::Interval { .. });
        is_probe && !site.trigger.in_user_space() && site.scoping.leaves_out_own() && !is_narrowed
    };
    let asks = |node: Node<'_>| matches!(node, Node::Expr(Expr::Context(Context::InterruptLevel)));
    let is_asked_for = setup.plan.handlers.iter().any(|handler| handler.any(asks));
    if !is_asked_for && (setup.scope.pids.is_some() || !setup.plan.sites.iter().any(tells_apart)) {
        return None;
    }
    let is_usable = |count: &PreemptCount| loads(Trial::PreemptCount(*count));
    if let Some(member) = setup.plan.arch.preempt_count_member() {
        let place = PerCpuPlace::InTask((setup.kernel_member)("task_struct", member)?);
        let interrupts_shift = interrupts_shift((setup.kernel_variable)(NMI_NESTING).is_some());
        return Some(PreemptCount { place, interrupts_shift });
    }
    preempt_count_by_btf(setup)
        .filter(is_usable)
        .or_else(|| preempt_count_by_kallsyms().filter(is_usable))
}

fn preempt_count_by_btf(setup: &Setup<'_>) -> Option<PreemptCount> {
    // From Linux 6.2 to 6.14 it is a member of a struct.
    let (id, offset) =
        (setup.kernel_variable)("__preempt_count").map(|id| (id, 0)).or_else(|| {
            (setup.kernel_variable)("pcpu_hot")
                .zip((setup.kernel_member)("pcpu_hot", "preempt_count"))
        })?;
    Some(PreemptCount {
        place: PerCpuPlace::Btf { id, offset: offset.try_into().ok()? },
        interrupts_shift: interrupts_shift((setup.kernel_variable)(NMI_NESTING).is_some()),
    })
}

fn preempt_count_by_kallsyms() -> Option<PreemptCount> {
    let address = |name: &str| {
        let mut of_vmlinux = kallsyms::all().iter().filter(|symbol| symbol.module.is_none());
        of_vmlinux.find(|symbol| symbol.name == name).map(|symbol| symbol.address)
    };
    // In `pcpu_hot` it follows the pointer to the current task.
    let variable = address("__preempt_count").or_else(|| Some(address("pcpu_hot")? + 8))?;
    let cpu_offsets = address("__per_cpu_offset").filter(|address| *address != 0)?;
    Some(PreemptCount {
        place: PerCpuPlace::Kallsyms { cpu_offsets, variable },
        interrupts_shift: interrupts_shift(address(NMI_NESTING).is_some()),
    })
}

fn interrupts_shift(has_nmi_nesting: bool) -> i32 {
    if has_nmi_nesting { 24 } else { 16 }
}

fn copies_user_state_in_kernel(plan: &Plan) -> bool {
    let mut in_kernel = plan.sites.iter().filter(|site| !site.trigger.in_user_space());
    in_kernel.any(|site| plan.handler(site.handler).any(is_stack_copy))
}

fn copies_stacks(plan: &Plan) -> bool {
    plan.handlers.iter().any(|handler| handler.any(is_stack_copy))
}

fn is_stack_copy(node: Node<'_>) -> bool {
    matches!(node, Node::Stmt(Stmt::UserState { .. }))
}

/// Ours, unless it is the initial one. From any other, BPF can tell only the pids of its own tasks.
pub(super) fn pid_namespace(scope: &crate::Scope) -> Result<Option<PidNamespace>> {
    let of = |process: &str| {
        let file = fs::metadata(format!("/proc/{process}/ns/pid")).ok()?;
        Some(PidNamespace { device: file.dev(), inode: file.ino() })
    };
    let own = of("self").filter(|_| !in_first_pid_namespace());
    let mut traced = scope.pids.iter().flatten().filter_map(|pid| of(&pid.to_string()));
    match own {
        Some(own) if traced.any(|other| other != own) => Err(Error::system(
            "that process is in a pid namespace within bprobe's, where BPF can't tell its pid",
        )
        .hint("run bprobe on the host or in the process's own namespace, or narrow by --cgroup")),
        _ => Ok(own),
    }
}

/// How fentry lays out the arguments of the plan's kernel functions: a word for each register.
fn argument_words(setup: &Setup<'_>) -> HashMap<String, u8> {
    let codes = setup.plan.sites.iter().filter_map(|site| site.trigger.kernel_code());
    let words =
        |code: &KernelCode| Some((code.symbol.clone(), (setup.argument_words)(&code.symbol)?));
    codes.filter_map(words).collect()
}
