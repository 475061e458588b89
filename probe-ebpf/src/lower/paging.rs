//! Bringing in pages of the traced program, where that can't harm it.
//!
//! A sleepable program reads without faulting. Only when that fails does it look at the VMA, and
//! fault the page in if the kernel can serve the fault by itself. A fault that userfaultfd or a FUSE
//! server has to answer could wait for the very thread that is stopped in the probe.
//!
//! The work is in a global function, which the verifier checks once however many reads call it.

use probe_common::arch::SMALLEST_PAGE;
use probe_common::plan::Width::W64;

use super::Lowering;
use crate::VmaMembers;
use crate::asm::Reg::{R0, R1, R2, R3, R4, R5, R6, R10};
use crate::asm::{Alu, Assembler, Cond, Helper, Insn, Label, Near};

/// The BPF stack that the function and its two callbacks take, as the kernel rounds it.
pub(super) const PAGING_STACK: u32 = 3 * 32;
/// `bpf_find_vma` only tries the mmap lock, and fails even while a writer merely waits for a CPU.
/// So it is retried for some milliseconds if a value depends on it, but not for a mere check.
const TRIES_TO_FAULT: i32 = 1 << 14;
const TRIES_TO_CHECK: i32 = 4;

const VM_PFNMAP: i32 = 1 << 10;
const VM_IO: i32 = 1 << 14;
/// Drivers set these on the mappings whose faults they serve. hugetlbfs, where a fault takes a
/// page from a limited pool, sets the first.
const VM_DONTEXPAND: i32 = 1 << 18;
const VM_MIXEDMAP: i32 = 1 << 28;
const FUSE_SUPER_MAGIC: i32 = 0x6573_5546;
/// virtiofs uses the FUSE protocol, but its server is outside this kernel, where no probe can stop
/// it.
const VIRTIOFS: [u8; 8] = *b"virtiofs";
const EBUSY: i32 = 16;

/// What the function answers about an address.
pub(super) struct Mapping;

impl Mapping {
    /// Its pages can be faulted in.
    pub(super) const ORDINARY: i32 = 0;
    /// A device's memory, where even a read can have an effect.
    pub(super) const DEVICE: i32 = 1;
    /// Only the pages that are present may be read.
    const NO_FAULTS: i32 = 2;
}

/// The offsets of the words that the function shares with its callbacks.
const ANSWER: i16 = 0;
const ADDRESS: i16 = 8;
const END: i16 = 16;
const SPARE: i16 = 24;
const STATE_SIZE: i16 = 32;

impl Lowering<'_> {
    /// Faults in the `r2` bytes at the address in `r1`, as far as that is safe; with 0 bytes, only
    /// checks the address. Leaves in `r0` a [`Mapping`], or an errno where the fault failed or nothing
    /// is mapped, as below a stack that a fault would grow.
    pub(super) fn page_in(&mut self) {
        let Some(members) = self.shared.target.vma_members else { return };
        let function = *self.page_in.get_or_insert_with(|| members.page_in(&mut self.asm));
        self.asm.push(Insn::CallFunction(function));
    }
}

impl VmaMembers {
    /// Writes the function behind [`Lowering::page_in`].
    pub(crate) fn page_in(self, asm: &mut Assembler) -> Label {
        let (step, chosen) = (self.step(asm), asm.label());
        let state = |offset| Near(R10, offset - STATE_SIZE);
        asm.begin_callback();
        asm.note("fault in what is safe to");
        asm.store(W64, state(ANSWER), Mapping::NO_FAULTS);
        asm.store(W64, state(SPARE), 0);
        asm.store(W64, state(ADDRESS), R1);
        asm.alu(Alu::Add, R1, R2);
        asm.store(W64, state(END), R1);
        asm.mov(R1, TRIES_TO_CHECK);
        asm.branch(Cond::Eq, R2, 0, chosen);
        asm.mov(R1, TRIES_TO_FAULT);
        asm.bind(chosen);
        asm.push(Insn::Function(R2, step));
        asm.mov(R3, R10);
        asm.alu(Alu::Add, R3, -i32::from(STATE_SIZE));
        asm.mov(R4, 0);
        asm.call(Helper::Loop);
        asm.load(W64, R0, state(ANSWER));
        asm.push(Insn::Exit);
        asm.end_callback()
    }

    /// Writes the callback of `bpf_loop`, which takes care of one page or waits for the lock.
    fn step(self, asm: &mut Assembler) -> Label {
        let (classify, state) = (self.classify(asm), R6);
        let [wait, failed, stop] = [(); 3].map(|()| asm.label());
        let touch = |asm: &mut Assembler| {
            asm.mov(R1, state);
            asm.alu(Alu::Add, R1, i32::from(SPARE));
            asm.mov(R2, 1);
            asm.call(Helper::CopyFromUser);
        };
        asm.begin_callback();
        asm.mov(state, R2);
        asm.call(Helper::GetCurrentTaskBtf);
        asm.mov(R1, R0);
        asm.load(W64, R2, Near(state, ADDRESS));
        asm.push(Insn::Function(R3, classify));
        asm.mov(R4, state);
        asm.mov(R5, 0);
        asm.call(Helper::FindVma);
        asm.branch(Cond::Eq, R0, -EBUSY, wait);
        asm.branch(Cond::Ne, R0, 0, failed);
        asm.load(W64, R0, Near(state, ANSWER));
        asm.branch(Cond::Ne, R0, Mapping::ORDINARY, stop);
        asm.load(W64, R3, Near(state, ADDRESS));
        asm.load(W64, R1, Near(state, END));
        asm.branch(Cond::Ge, R3, R1, stop);
        touch(asm);
        asm.branch(Cond::Ne, R0, 0, failed);
        asm.load(W64, R3, Near(state, ADDRESS));
        asm.alu(Alu::Or, R3, SMALLEST_PAGE as i32 - 1);
        asm.alu(Alu::Add, R3, 1);
        asm.store(W64, Near(state, ADDRESS), R3);
        asm.load(W64, R1, Near(state, END));
        asm.branch(Cond::Ge, R3, R1, stop);
        asm.exit(0);
        // A fault at address 0 finds no VMA, but first waits for whoever holds the mmap lock.
        asm.bind(wait);
        asm.mov(R3, 0);
        touch(asm);
        asm.exit(0);
        asm.bind(failed);
        asm.store(W64, Near(state, ANSWER), R0);
        asm.bind(stop);
        asm.exit(1);
        asm.end_callback()
    }

    /// Writes the callback of `bpf_find_vma`, which gets the VMA in `r2` and answers through `r3`.
    fn classify(self, asm: &mut Assembler) -> Label {
        let answer = R6;
        let [device, no_faults, ordinary] = [(); 3].map(|()| asm.label());
        asm.begin_callback();
        asm.mov(answer, R3);
        asm.load(W64, R0, Near(R2, self.flags));
        for (flags, verdict) in
            [(VM_IO | VM_PFNMAP, device), (VM_DONTEXPAND | VM_MIXEDMAP, no_faults)]
        {
            asm.mov(R1, R0);
            asm.alu(Alu::And, R1, flags);
            asm.branch(Cond::Ne, R1, 0, verdict);
        }
        if let Some(context) = self.userfaultfd {
            asm.load(W64, R0, Near(R2, context));
            asm.branch(Cond::Ne, R0, 0, no_faults);
        }
        // Under overlayfs, the VMA has the file of the layer below.
        asm.load(W64, R3, Near(R2, self.file));
        asm.branch(Cond::Eq, R3, 0, ordinary);
        let follow = |asm: &mut Assembler, member| {
            asm.load(W64, R3, Near(R3, member));
            asm.branch(Cond::Eq, R3, 0, no_faults);
        };
        follow(asm, self.inode_in_file);
        follow(asm, self.superblock_in_inode);
        asm.load(W64, R0, Near(R3, self.magic_in_superblock));
        asm.branch(Cond::Ne, R0, FUSE_SUPER_MAGIC, ordinary);
        if let Some([type_in_superblock, name_in_type]) = self.file_system_name {
            follow(asm, type_in_superblock);
            follow(asm, name_in_type);
            asm.mov(R1, answer);
            asm.mov(R2, 8);
            asm.call(Helper::ProbeReadKernel);
            asm.load(W64, R0, Near(answer, ANSWER));
            asm.constant(R1, u64::from_le_bytes(VIRTIOFS));
            asm.branch(Cond::Eq, R0, R1, ordinary);
        }
        for (label, mapping) in [
            (no_faults, Mapping::NO_FAULTS),
            (device, Mapping::DEVICE),
            (ordinary, Mapping::ORDINARY),
        ] {
            asm.bind(label);
            asm.store(W64, Near(answer, ANSWER), mapping);
            asm.exit(0);
        }
        asm.end_callback()
    }
}
