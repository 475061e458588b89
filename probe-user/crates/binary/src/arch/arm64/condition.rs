//! When a conditional branch is taken.

use probe_common::arch::Register;
use probe_common::plan::Expr;
use yaxpeax_arm::armv8::a64::Opcode;

use super::decode::Decoded;
use super::{general, immediate, width};
use crate::arch;

const NEGATIVE: u64 = 1 << 31;
const ZERO: u64 = 1 << 30;
const CARRY: u64 = 1 << 29;
const OVERFLOW: u64 = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// By its number in the encoding. Each odd one is the opposite of the one before it.
    Flags(u8),
    /// Whether any of these bits of a register is set, or whether none is.
    Bits { register: Option<Register>, mask: u64, is_any: bool },
}

impl Condition {
    pub(super) fn of_branch(one: &Decoded) -> Option<arch::Condition> {
        let [tested, bit, ..] = one.operands;
        let bits = |mask, is_any| Self::Bits { register: general(tested), mask, is_any };
        Some(arch::Condition::Arm64(match one.opcode {
            Opcode::Bcc(code) | Opcode::BCcc(code) => Self::Flags(code),
            Opcode::CBZ | Opcode::CBNZ => {
                bits(u64::MAX >> (64 - 8 * width(tested)), one.opcode == Opcode::CBNZ)
            }
            Opcode::TBZ | Opcode::TBNZ => {
                bits(1 << (immediate(bit)? % 64), one.opcode == Opcode::TBNZ)
            }
            _ => return None,
        }))
    }

    pub(in crate::arch) fn holds(self) -> Expr {
        self.holds_with(Expr::Register)
    }

    pub(super) fn holds_with(self, value: impl Fn(Register) -> Expr) -> Expr {
        let is_set = |flag: u64| (value(Register::Pstate) & flag).truth();
        let not_less = || (is_set(NEGATIVE) ^ is_set(OVERFLOW)).is_zero();
        let (test, is_opposite) = match self {
            Self::Bits { register, mask, is_any } => {
                ((register.map_or(Expr::Const(0), &value) & mask).truth(), !is_any)
            }
            Self::Flags(code) => {
                let test = match code >> 1 {
                    0 => is_set(ZERO),
                    1 => is_set(CARRY),
                    2 => is_set(NEGATIVE),
                    3 => is_set(OVERFLOW),
                    4 => is_set(CARRY) & is_set(ZERO).is_zero(),
                    5 => not_less(),
                    6 => not_less() & is_set(ZERO).is_zero(),
                    _ => return Expr::Const(1),
                };
                (test, code & 1 == 1)
            }
        };
        if is_opposite { test.is_zero() } else { test }
    }
}
