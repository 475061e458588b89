//! Reading the kernel's `preempt_count`, which tells whether this CPU is in an interrupt.

use probe_common::Status;
use probe_common::plan::Width::{W32, W64};

use super::Lowering;
use crate::asm::Reg::{R0, R1, R2, R3, R10};
use crate::asm::{Alu, Assembler, Cond, Helper, Insn, Near};
use crate::frame::Fixed;
use crate::{Kind, PerCpuPlace, PreemptCount};

/// The bit of the kernel's `preempt_count` that is set in a soft interrupt.
const SOFT_INTERRUPT: i32 = 8;

impl Lowering<'_> {
    /// Leaves [`probe_common::plan::Context::InterruptLevel`] in `r0`.
    pub(super) fn interrupt_level(&mut self) {
        let Some(count) = self.shared.target.preempt_count else {
            return self.fail(Status::Unsupported);
        };
        let end = self.asm.label();
        count.load_fields(&mut self.asm, Fixed::WORD);
        self.asm.mov(R0, R1);
        // A timer's own interrupt doesn't count.
        if self.routine.kind == Kind::Timer {
            self.asm.alu(Alu::Add, R3, 1);
        }
        // A kprobe's breakpoint counts as an NMI, and each NMI as a hard interrupt too.
        self.asm.branch(Cond::Le, R2, R3, end);
        self.asm.mov(R0, 2);
        self.asm.bind(end);
    }
}

impl PreemptCount {
    /// Leaves the depths of soft interrupts, hard interrupts and NMIs in `r1`, `r2` and `r3`.
    pub(super) fn load_fields(self, asm: &mut Assembler, scratch: Near) {
        self.load(asm, scratch);
        let mut field = |to, shift, mask| {
            asm.mov(to, R0);
            asm.alu(Alu::Shr, to, shift);
            asm.alu(Alu::And, to, mask);
        };
        field(R1, SOFT_INTERRUPT, 1);
        field(R2, self.interrupts_shift, 0xf);
        field(R3, self.interrupts_shift + 4, 0xf);
    }

    /// Leaves this CPU's count in `r0`. It may overwrite the word of the stack at `scratch`.
    pub(crate) fn load(self, asm: &mut Assembler, scratch: Near) {
        let read_past_r0 = |asm: &mut Assembler, distance, size| {
            asm.constant(R3, distance);
            asm.alu(Alu::Add, R3, R0);
            asm.mov(R1, R10);
            asm.alu(Alu::Add, R1, i32::from(scratch.1));
            asm.mov(R2, size);
            asm.call(Helper::ProbeReadKernel);
        };
        match self.place {
            PerCpuPlace::InTask(offset) => {
                asm.call(Helper::GetCurrentTask);
                read_past_r0(asm, offset.into(), 4);
                asm.load(W32, R0, scratch);
            }
            PerCpuPlace::Btf { id, offset } => {
                asm.push(Insn::KernelVariable(R1, id));
                asm.call(Helper::ThisCpuPtr);
                asm.load(W32, R0, Near(R0, offset));
            }
            PerCpuPlace::Kallsyms { cpu_offsets, variable } => {
                asm.call(Helper::GetSmpProcessorId);
                asm.alu(Alu::Shl, R0, 3);
                read_past_r0(asm, cpu_offsets, 8);
                asm.load(W64, R0, scratch);
                read_past_r0(asm, variable, 4);
                asm.load(W32, R0, scratch);
            }
        }
    }
}
