//! The kernel's internal constants, which are macros and so are in no debug info.
//!
//! They are no part of its ABI, and some have moved. So each comes from the kernel itself, or has
//! had one value in all kernels that show a certain trait. Any other is unknown.

use probe_binary::types::{Tag, Type};
use probe_common::meaning::{Flag, Phrase};
use probe_common::plan::Expr;
use probe_host::sys::tracefs::Tracefs;

use crate::values::{Lowerer, Operand};

/// What shows that a kernel has these values.
#[derive(Clone, Copy)]
enum Evidence {
    /// They have been the same since Linux 4.1.
    None,
    /// It has BTF, which came after they did.
    Btf,
    /// A struct has this member, which came with them.
    Member(&'static str, &'static str),
    /// `sched_switch` reports a parked task by the bit that it has had since the states were reordered.
    ParkedTasks,
}

/// Where names share bits, the first is the one to show.
#[rustfmt::skip]
const GROUPS: [(Evidence, &[(&str, u64)]); 5] = [
    (Evidence::None, &[
        ("TASK_RUNNING", 0), ("TASK_INTERRUPTIBLE", 1), ("TASK_UNINTERRUPTIBLE", 2),
        ("TASK_NORMAL", 3), ("__TASK_STOPPED", 4), ("__TASK_TRACED", 8), ("TASK_COMM_LEN", 16),
        ("EXIT_DEAD", 0x10), ("EXIT_ZOMBIE", 0x20),
    ]),
    (Evidence::ParkedTasks, &[
        ("TASK_PARKED", 0x40), ("TASK_DEAD", 0x80), ("TASK_WAKEKILL", 0x100), ("TASK_WAKING", 0x200),
        ("TASK_NOLOAD", 0x400), ("TASK_NEW", 0x800), ("TASK_KILLABLE", 0x102), ("TASK_STOPPED", 0x104),
        ("TASK_IDLE", 0x402), ("TASK_REPORT", 0x7f), ("TASK_REPORT_IDLE", 0x80), ("TASK_REPORT_MAX", 0x100),
    ]),
    (Evidence::None, &[
        ("FMODE_READ", 1), ("FMODE_WRITE", 2), ("FMODE_LSEEK", 4), ("FMODE_PREAD", 8),
        ("FMODE_PWRITE", 0x10), ("FMODE_EXEC", 0x20), ("FMODE_32BITHASH", 0x200),
        ("FMODE_64BITHASH", 0x400), ("FMODE_NOCMTIME", 0x800), ("FMODE_RANDOM", 0x1000),
        ("FMODE_PATH", 0x4000), ("FMODE_ATOMIC_POS", 0x8000), ("FMODE_WRITER", 0x1_0000),
        ("FMODE_CAN_READ", 0x2_0000), ("FMODE_CAN_WRITE", 0x4_0000),

        ("VM_NONE", 0), ("VM_READ", 1), ("VM_WRITE", 2), ("VM_EXEC", 4), ("VM_SHARED", 8),
        ("VM_MAYREAD", 0x10), ("VM_MAYWRITE", 0x20), ("VM_MAYEXEC", 0x40), ("VM_MAYSHARE", 0x80),
        ("VM_GROWSDOWN", 0x100), ("VM_PFNMAP", 0x400), ("VM_LOCKED", 0x2000), ("VM_IO", 0x4000),
        ("VM_SEQ_READ", 0x8000), ("VM_RAND_READ", 0x1_0000), ("VM_DONTCOPY", 0x2_0000),
        ("VM_DONTEXPAND", 0x4_0000), ("VM_ACCOUNT", 0x10_0000), ("VM_NORESERVE", 0x20_0000),
        ("VM_HUGETLB", 0x40_0000), ("VM_DONTDUMP", 0x400_0000), ("VM_MIXEDMAP", 0x1000_0000),
        ("VM_HUGEPAGE", 0x2000_0000), ("VM_NOHUGEPAGE", 0x4000_0000), ("VM_MERGEABLE", 0x8000_0000),

        ("PF_EXITING", 4), ("PF_WQ_WORKER", 0x20), ("PF_FORKNOEXEC", 0x40), ("PF_SUPERPRIV", 0x100),
        ("PF_DUMPCORE", 0x200), ("PF_SIGNALED", 0x400), ("PF_MEMALLOC", 0x800), ("PF_NOFREEZE", 0x8000),
        ("PF_KTHREAD", 0x20_0000), ("PF_RANDOMIZE", 0x40_0000), ("PF_NO_SETAFFINITY", 0x400_0000),

        ("MAY_EXEC", 1), ("MAY_WRITE", 2), ("MAY_READ", 4), ("MAY_APPEND", 8), ("MAY_ACCESS", 0x10),
        ("MAY_OPEN", 0x20), ("MAY_CHDIR", 0x40), ("MAY_NOT_BLOCK", 0x80),

        ("TCPHDR_FIN", 1), ("TCPHDR_SYN", 2), ("TCPHDR_RST", 4), ("TCPHDR_PSH", 8), ("TCPHDR_ACK", 0x10),
        ("TCPHDR_URG", 0x20), ("TCPHDR_ECE", 0x40), ("TCPHDR_CWR", 0x80),

        ("MINORBITS", 20), ("SECTOR_SHIFT", 9), ("NSEC_PER_USEC", 1000), ("NSEC_PER_MSEC", 1_000_000),
        ("NSEC_PER_SEC", 1_000_000_000),
    ]),
    (Evidence::Btf, &[
        ("FMODE_OPENED", 0x8_0000), ("FMODE_CREATED", 0x10_0000), ("FMODE_STREAM", 0x20_0000),
        ("FMODE_NOWAIT", 0x800_0000), ("FMODE_NEED_UNMOUNT", 0x1000_0000), ("FMODE_NOACCOUNT", 0x2000_0000),
        ("VM_LOCKONFAULT", 0x8_0000), ("VM_SYNC", 0x80_0000), ("VM_WIPEONFORK", 0x200_0000),
        ("PF_IDLE", 2), ("PF_KSWAPD", 0x2_0000),
    ]),
    (Evidence::Member("address_space_operations", "swap_rw"), &[("FMODE_CAN_ODIRECT", 0x40_0000)]),
];

impl Lowerer<'_> {
    pub(in crate::values) fn kernel_constant(&self, name: &str) -> Option<Operand> {
        let value = match name.trim_start_matches('_').starts_with("GFP_") {
            true => self.gfp_flags().iter().find(|flag| flag.name == name)?.value,
            false => self.known_constants(|own| own == name).first()?.1,
        };
        let ty = match i32::try_from(value) {
            Ok(_) => Type::integer(32, true),
            Err(_) => Type::integer(64, false),
        };
        Some(Operand::computed(ty, Expr::Const(value), self.pointer_space()))
    }

    /// The single bits of a family such as `FMODE_`, and its name for 0.
    pub(super) fn kernel_flags(&self, prefix: &str) -> Vec<Flag> {
        let is_flag = |name: &str| {
            name.trim_start_matches('_').starts_with(prefix)
                && !name.contains("REPORT")
                && !name.ends_with("_LEN")
        };
        let all = self.known_constants(is_flag).into_iter();
        let bits = all.filter(|(_, value)| value.count_ones() <= 1);
        bits.map(|(name, value)| Flag::of_bits(name, value)).collect()
    }

    fn known_constants(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<(&'static str, u64)> {
        let mut known = Vec::new();
        for (evidence, group) in GROUPS {
            let wanted = Vec::from_iter(group.iter().copied().filter(|(name, _)| is_wanted(name)));
            if !wanted.is_empty() && self.shows(evidence) {
                known.extend(wanted);
            }
        }
        known
    }

    fn shows(&self, evidence: Evidence) -> bool {
        match evidence {
            Evidence::None => true,
            Evidence::Btf => self.vmlinux().is_some_and(|kernel| kernel.btf().is_some()),
            Evidence::Member(record, member) => self
                .kernel_type(Some(Tag::Struct), record)
                .is_some_and(|ty| ty.member(member).is_some()),
            Evidence::ParkedTasks => self
                .printed_flags("sched", "sched_switch", "prev_state")
                .iter()
                .any(|flag| flag.name == "P" && flag.value == 0x40),
        }
    }

    /// They move often, and the kernel spells them all out for its tracepoints.
    pub(super) fn gfp_flags(&self) -> &[Flag] {
        let read = || self.printed_flags("kmem", "mm_page_alloc", "gfp_flags");
        self.around.targets.gfp_flags.get_or_init(read)
    }

    /// The flags with which the running kernel prints a tracepoint's field.
    fn printed_flags(&self, group: &str, name: &str, field: &str) -> Vec<Flag> {
        let is_running = self.around.targets.kernel().is_ok_and(|kernel| kernel.is_running());
        let format = is_running.then(|| Tracefs::open().ok()?.format(group, name).ok()).flatten();
        let phrase = format.and_then(|format| self.printed_as(&format.print, field)?.phrase());
        phrase.and_then(first_flags).unwrap_or_default()
    }
}

fn first_flags(phrase: Phrase) -> Option<Vec<Flag>> {
    match phrase {
        Phrase::Flags { flags, .. } => Some(flags),
        Phrase::If(_, then, otherwise) => first_flags(*then).or_else(|| first_flags(*otherwise)),
        Phrase::Joined(parts) => parts.into_iter().find_map(first_flags),
        Phrase::Text(_) | Phrase::Symbol(..) => None,
    }
}
