//! Reading the kernel's `preempt_count`, which tells whether this CPU is in an interrupt.

use probe_common::plan::Width::{W32, W64};

use crate::asm::Reg::{R0, R1, R2, R3, R10};
use crate::asm::{Alu, Assembler, Helper, Insn, Near};
use crate::{PerCpuPlace, PreemptCount};

impl PreemptCount {
    /// Leaves this CPU's count in `r0`. It may overwrite the word of the stack at `scratch`.
    pub(crate) fn load(self, asm: &mut Assembler, scratch: Near) {
        match self.place {
            PerCpuPlace::Btf { id, offset } => {
                asm.push(Insn::KernelVariable(R1, id));
                asm.call(Helper::ThisCpuPtr);
                asm.load(W32, R0, Near(R0, offset));
            }
            PerCpuPlace::Kallsyms { cpu_offsets, variable } => {
                let read_past_r0 = |asm: &mut Assembler, distance, size| {
                    asm.constant(R3, distance);
                    asm.alu(Alu::Add, R3, R0);
                    asm.mov(R1, R10);
                    asm.alu(Alu::Add, R1, i32::from(scratch.1));
                    asm.mov(R2, size);
                    asm.call(Helper::ProbeReadKernel);
                };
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
