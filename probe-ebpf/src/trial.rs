//! Tiny programs that load only where the kernel has some feature.

use probe_common::plan::Width;

use crate::asm::Reg::{R0, R1, R2, R10};
use crate::asm::{Assembler, Helper, Insn, Near};
use crate::maps::MapId;
use crate::{Code, Error, PreemptCount, TaskMembers, VmaMembers};

#[derive(Clone, Copy, Debug)]
pub enum Trial {
    /// Needs nothing. It tries what goes with the load, such as a flag.
    Empty,
    CompareExchange,
    /// Refers to a map, which the kernel then checks against the kind of the program.
    Map(MapId),
    TaskRegisters,
    PreemptCount(PreemptCount),
    TaskMembers(TaskMembers),
    /// It must be loaded as sleepable.
    PageIn(VmaMembers),
}

impl Trial {
    pub fn code(self) -> Result<Code, Error> {
        let mut asm = Assembler::default();
        match self {
            Self::Empty => {}
            Self::Map(id) => asm.push(Insn::Map(R1, id)),
            Self::CompareExchange => {
                asm.mov(R0, 0);
                asm.store(Width::W64, Near(R10, -8), R0);
                asm.push(Insn::CompareExchange(Near(R10, -8), R0));
            }
            Self::PreemptCount(count) => count.load(&mut asm, Near(R10, -8)),
            Self::TaskMembers(members) => {
                members.load_comm(&mut asm);
                members.load_uid(&mut asm);
            }
            Self::PageIn(members) => {
                let function = members.page_in(&mut asm);
                asm.mov(R1, 0);
                asm.mov(R2, 0);
                asm.push(Insn::CallFunction(function));
            }
            Self::TaskRegisters => {
                asm.call(Helper::GetCurrentTaskBtf);
                asm.mov(R1, R0);
                asm.call(Helper::TaskPtRegs);
            }
        }
        asm.exit(0);
        asm.finish()
    }
}
