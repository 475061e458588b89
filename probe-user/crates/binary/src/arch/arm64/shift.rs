//! The [`Shift`] across one instruction.

use probe_common::arch::{Arch, Register};
use probe_common::plan::{BinaryOp, Expr, Space, Width};
use yaxpeax_arm::armv8::a64::{Opcode, Operand, ShiftStyle};

use super::decode::Decoded;
use super::{Code, SIZE, general, immediate, width};
use crate::arch::Flow;
use crate::arch::effects::{Access, Effects, Source};
use crate::arch::shift::{Shift, UNKNOWN, moved};

impl Code<'_> {
    pub fn predicting(self) -> Option<Shift> {
        let (one, effects) = self.plain_instruction()?;
        let mut results = one.results();
        results.extend(sums(&effects, 1));
        let mut shift = shift_with(&effects, SIZE, &results);
        shift.stores = stores_of(&effects, Expr::Register);
        Some(shift)
    }

    pub fn undoing(self) -> Option<Shift> {
        let (_, effects) = self.plain_instruction()?;
        let mut shift =
            shift_with(&effects, SIZE.wrapping_neg(), &Vec::from_iter(sums(&effects, -1)));
        shift.stores = stores_of(&effects, |register| shift.register(register));
        Some(shift)
    }

    /// The first instruction, if it surely goes on to the next one, and soon.
    fn plain_instruction(self) -> Option<(Decoded, Effects)> {
        let one = self.instructions().next()?;
        let effects = one.effects();
        let is_plain = effects.instruction.flow == Flow::Next && !effects.is_system_call;
        (is_plain && one.opcode != Opcode::Invalid).then_some((one, effects))
    }
}

/// The registers that an instruction moves by a constant, in a direction, 1 or -1.
fn sums(effects: &Effects, direction: i64) -> impl Iterator<Item = (Register, Expr)> {
    effects.known.iter().filter_map(move |(target, source)| match *source {
        Source::Sum(base, by) if base == *target => {
            Some(moved(base, by.wrapping_mul(direction).cast_unsigned()))
        }
        _ => None,
    })
}

/// Gives up on each written register that is not among `known`. Signing the return address, or
/// checking that, counts as no change, since whatever reads it drops the signature.
fn shift_with(effects: &Effects, distance: u64, known: &[(Register, Expr)]) -> Shift {
    let value = |register| {
        let own = known.iter().find(|(own, _)| *own == register);
        own.cloned().unwrap_or((register, UNKNOWN))
    };
    let mut registers = vec![moved(Register::Pc, distance)];
    registers.extend(effects.sets_flags.then_some((Register::Pstate, UNKNOWN)));
    registers.extend(effects.writes.among(Arch::Arm64.register_list()).map(value));
    Shift { registers, ..Shift::default() }
}

/// `before` gives a register's value before the instruction.
fn address_of(access: &Access, before: impl Fn(Register) -> Expr) -> Expr {
    let base = access.base.filter(|_| !access.is_indexed && access.size > 0);
    base.map_or(UNKNOWN, before).plus(access.offset.cast_unsigned())
}

fn stores_of(effects: &Effects, before: impl Fn(Register) -> Expr) -> Vec<(Expr, u64)> {
    let stores = effects.accesses.iter().filter(|access| access.is_written);
    stores.map(|access| (address_of(access, &before), access.size)).collect()
}

impl Decoded {
    /// What one of the simple instructions that set up arguments and results writes.
    fn results(&self) -> Vec<(Register, Expr)> {
        use Opcode::{LDPSW, LDRSB, LDRSH, LDRSW, LDURSB, LDURSH, LDURSW};
        let is_signed =
            matches!(self.opcode, LDPSW | LDRSB | LDRSH | LDRSW | LDURSB | LDURSH | LDURSW);
        let loaded = |(target, access): (Operand, Access)| {
            let size = Width::from_bytes(access.size).filter(|_| !access.is_written)?;
            let value = Expr::load(Space::User, size, address_of(&access, Expr::Register));
            Some((target, value.extend(size.bits(), is_signed)))
        };
        let computed = self.computed().map(|value| (self.operands[0], value));
        let all = self.accesses().into_iter().filter_map(loaded).chain(computed);
        all.filter_map(|(to, value)| Some((general(to)?, value.extend(8 * width(to) as u8, false))))
            .collect()
    }

    fn computed(&self) -> Option<Expr> {
        let [target, first, second, last] = self.operands;
        let binary = |op| Some(value_of(first)?.binary(op, value_of(second)?));
        match self.opcode {
            Opcode::ADD | Opcode::ADDS => binary(BinaryOp::Add),
            Opcode::SUB | Opcode::SUBS => binary(BinaryOp::Sub),
            Opcode::AND | Opcode::ANDS => binary(BinaryOp::And),
            Opcode::ORR => binary(BinaryOp::Or),
            Opcode::EOR => binary(BinaryOp::Xor),
            Opcode::UBFM | Opcode::SBFM | Opcode::BFM => {
                // It takes a field from bit `start` to bit `top`, or puts the low bits up to `top` higher.
                let (start, top, bits) =
                    (immediate(second)? % 64, immediate(last)? % 64, 8 * width(target));
                let (from, length, to) = if top >= start {
                    (start, top - start + 1, 0)
                } else {
                    (0, top + 1, bits.checked_sub(start)?)
                };
                let field = (value_of(first)? >> from)
                    .extend(length as u8, self.opcode == Opcode::SBFM)
                    << to;
                let others = !(u64::MAX >> (64 - length) << to);
                Some(if self.opcode == Opcode::BFM {
                    value_of(target)? & others | field
                } else {
                    field
                })
            }
            Opcode::MOVK if let Operand::ImmShift(_, shift) = first => {
                Some(value_of(target)? & !(0xffff << shift) | immediate(first)?)
            }
            // The loader moves code by whole pages.
            Opcode::ADR | Opcode::ADRP => {
                Some(Expr::Register(Register::Pc).plus(self.relative()?.wrapping_sub(self.address)))
            }
            _ => self.constant().map(Expr::Const),
        }
    }
}

/// Only as many low bits are right as the instruction's target has.
fn value_of(operand: Operand) -> Option<Expr> {
    let Some(register) = general(operand).map(Expr::Register) else {
        return immediate(operand).map(Expr::Const);
    };
    let Operand::RegShift(style, amount, ..) = operand else { return Some(register) };
    let extended = match style {
        ShiftStyle::LSL => register.extend(8 * width(operand) as u8, false),
        ShiftStyle::UXTW => register.extend(32, false),
        ShiftStyle::SXTW => register.extend(32, true),
        _ => return None,
    };
    Some(extended.with_const(BinaryOp::Shl, amount.into()))
}
