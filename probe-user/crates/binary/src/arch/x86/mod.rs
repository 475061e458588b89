//! The instructions and calling conventions of x86-64. `../code.rs` describes the methods of [`Code`].

mod branches;
mod condition;
mod decode;
mod effects;
mod emulation;
mod go;
mod hazards;
pub(super) mod ms_abi;
mod operand;
mod operation;
mod references;
mod runtime_offsets;
mod shift;
mod stretch;
pub(super) mod system_v;
mod thunks;

use std::ops::Deref;

use iced_x86::{InstructionInfo, OpAccess, Register as Operand};
use probe_common::arch::Register;

pub use self::condition::Condition;
pub(super) use self::operand::marker_operand;
pub use self::stretch::Stretch;
pub use self::thunks::{KernelThunk, LONGEST_THUNK};
use super::MachineCode;

#[derive(Clone, Copy)]
pub(super) struct Code<'a>(pub(super) MachineCode<'a>);

impl<'a> Deref for Code<'a> {
    type Target = MachineCode<'a>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

fn general(operand: Operand) -> Option<Register> {
    use Register::{Ax, Bp, Bx, Cx, Di, Dx, R8, R9, R10, R11, R12, R13, R14, R15, Si, Sp};
    const BY_NUMBER: [Register; 16] =
        [Ax, Cx, Dx, Bx, Sp, Bp, Si, Di, R8, R9, R10, R11, R12, R13, R14, R15];
    BY_NUMBER.get(operand.full_register().number()).copied().filter(|_| operand.is_gpr())
}

fn writes(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

/// The full registers that an instruction may change.
fn written(info: &InstructionInfo) -> impl Iterator<Item = Operand> {
    let used = info.used_registers().iter().filter(|used| writes(used.access()));
    used.map(|used| used.register().full_register())
}
