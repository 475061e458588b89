//! The instructions and the calling convention of arm64. `../code.rs` describes the methods of [`Code`].

pub(super) mod aapcs;
mod addresses;
mod classes;
mod condition;
mod decode;
mod effects;
mod hazards;
mod operand;
mod operation;
mod runtime;
mod shift;
mod slot_calls;
#[cfg(test)]
mod tests;

use std::ops::Deref;

use probe_common::arch::{Arch, Register};
use yaxpeax_arm::armv8::a64::{Operand, SizeCode};

pub use self::condition::Condition;
pub(super) use self::hazards::SIGNAL_TRAMPOLINE;
pub(super) use self::operand::marker_operand;
use super::MachineCode;

/// Of every instruction, in bytes.
pub(super) const SIZE: u64 = 4;
/// This number means the stack pointer in some operands, and the constant 0 in all others.
const STACK_OR_ZERO: u16 = 31;

#[derive(Clone, Copy)]
pub(super) struct Code<'a>(pub(super) MachineCode<'a>);

impl<'a> Deref for Code<'a> {
    type Target = MachineCode<'a>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// The register with this number, where 31 is the stack pointer.
fn base(number: u16) -> Register {
    Arch::Arm64.register_list()[usize::from(number % 32)]
}

/// The same, where 31 is no register.
fn numbered(number: u16) -> Option<Register> {
    (number != STACK_OR_ZERO).then(|| base(number))
}

/// The general register that an operand names, whether or not it is shifted.
fn general(operand: Operand) -> Option<Register> {
    match operand {
        Operand::Register(_, number) | Operand::RegShift(.., number) => numbered(number),
        Operand::RegisterOrSP(_, number) => Some(base(number)),
        _ => None,
    }
}

fn is_zero(operand: Operand) -> bool {
    matches!(operand, Operand::Register(_, STACK_OR_ZERO) | Operand::RegShift(.., STACK_OR_ZERO))
}

/// How many bytes of a general register an operand names.
fn width(operand: Operand) -> u64 {
    use Operand::{RegShift, Register, RegisterOrSP};
    match operand {
        Register(SizeCode::W, _)
        | RegisterOrSP(SizeCode::W, _)
        | RegShift(_, _, SizeCode::W, _) => 4,
        _ => 8,
    }
}

fn immediate(operand: Operand) -> Option<u64> {
    Some(match operand {
        Operand::Immediate(value) => value.into(),
        Operand::Imm16(value) => value.into(),
        Operand::Imm64(value) => value,
        Operand::ImmShift(value, shift) => u64::from(value).checked_shl(shift.into())?,
        _ => return is_zero(operand).then_some(0),
    })
}
