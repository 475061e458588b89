//! Expressions and conditions.

use probe_common::Status;
use probe_common::plan::{BinaryOp, Expr, UnaryOp, Width};

use super::{Constant, Lowering};
use crate::asm::Reg::{R0, R1, R2, R3, R4, R5};
use crate::asm::{Alu, Cond, Insn, Label, Operand, Reg, immediate};
use crate::frame::{Fixed, Memory};

/// The registers that expressions use.
const POOL: [Reg; 6] = [R0, R1, R2, R3, R4, R5];
/// What an expression needs that calls a helper.
pub(super) const ALL_REGISTERS: usize = POOL.len();

/// The register so many places up the pool. [`Lowering::registers_needed`] makes sure of one.
pub(super) fn above(reg: Reg, places: usize) -> Reg {
    POOL[reg as usize + places]
}

impl Lowering<'_> {
    /// How many registers it takes to evaluate this. With [`ALL_REGISTERS`] it must start at `r0`.
    fn registers_needed(&self, expr: &Expr) -> usize {
        let of = |expr| self.registers_needed(expr);
        let needed = match expr {
            Expr::Const(_)
            | Expr::Absent(_)
            | Expr::Local(_)
            | Expr::SiteConstant(_)
            | Expr::Anchor(_) => 1,
            Expr::Register(_) | Expr::Context(_) if self.calls_helper(expr) => ALL_REGISTERS,
            Expr::Register(_) | Expr::Context(_) => 1,
            Expr::Load { space, width, address } => {
                self.direct_field(*space, *width, address).map_or(ALL_REGISTERS, |_| 1)
            }
            Expr::Peek(place, _) => place.index.as_deref().map_or(1, of),
            Expr::Unary(UnaryOp::BitLength, inner) => of(inner).max(3),
            Expr::Unary(_, inner) => of(inner),
            Expr::Binary(BinaryOp::Div { .. } | BinaryOp::Rem { .. }, a, b) => {
                of(a).max(of(b) + 1).max(4)
            }
            Expr::Binary(_, a, b) => of(a).max(of(b) + 1),
            Expr::Select { condition, then, otherwise } => {
                of(condition).max(of(then)).max(of(otherwise))
            }
            Expr::Block(..) => ALL_REGISTERS,
        };
        needed.min(ALL_REGISTERS)
    }

    /// Evaluates into `to`, and leaves the pool's registers below it alone.
    pub(super) fn value(&mut self, to: Reg, expr: &Expr) {
        match expr {
            Expr::Const(value) => self.asm.constant(to, *value),
            Expr::Absent(status) => self.fail(*status),
            Expr::Local(local) => self.load(Width::W64, to, self.frame.local(*local)),
            Expr::SiteConstant(index) => self.site_constant(to, self.constants[*index as usize]),
            Expr::Anchor(anchor) => self.anchor(to, *anchor),
            Expr::Register(register) => self.register(to, *register),
            Expr::Context(context) => self.context(to, *context),
            Expr::Load { space, width, address } => self.load_value(to, *space, *width, address),
            Expr::Peek(place, width) => self.peek(to, place, *width),
            Expr::Unary(op, inner) => {
                self.value(to, inner);
                self.unary(to, *op);
            }
            Expr::Binary(op, a, b) => {
                let b = self.pair(to, a, b);
                self.binary(to, *op, b);
            }
            Expr::Select { condition, then, otherwise } => {
                let (other, end) = (self.asm.label(), self.asm.label());
                self.jump_if(to, condition, false, other);
                self.value(to, then);
                self.asm.jump(end);
                self.asm.bind(other);
                self.value(to, otherwise);
                self.asm.bind(end);
            }
            Expr::Block(body, value) => {
                self.block(body);
                self.value(to, value);
            }
        }
    }

    pub(super) fn site_constant(&mut self, to: Reg, constant: Constant) {
        match constant {
            Constant::Fixed(value) => self.asm.constant(to, value),
            Constant::InRow(offset) => {
                self.asm.load(Width::W64, to, Fixed::ROW);
                self.load(Width::W64, to, Memory { base: to, offset: 0 }.plus(offset));
            }
        }
    }

    /// The value, if it is known now and fits in an instruction.
    pub(super) fn as_immediate(&self, expr: &Expr) -> Option<i32> {
        match expr {
            Expr::Const(value) => immediate(*value),
            Expr::SiteConstant(index) => match self.constants[*index as usize] {
                Constant::Fixed(value) => immediate(value),
                Constant::InRow(_) => None,
            },
            _ => None,
        }
    }

    /// Evaluates `a` into `to`, then `b` into the register above, unless it is a small constant.
    pub(super) fn pair(&mut self, to: Reg, a: &Expr, b: &Expr) -> Operand {
        self.value(to, a);
        if let Some(value) = self.as_immediate(b) {
            return value.into();
        }
        let second = above(to, 1);
        if second as usize + self.registers_needed(b) <= ALL_REGISTERS {
            self.value(second, b);
        } else {
            self.scoped(|this| {
                let first = this.keep(to);
                this.value(to, b);
                this.asm.mov(second, to);
                this.recall(to, first);
            });
        }
        second.into()
    }

    /// Jumps if the truth of `condition` is `wanted`. Uses the pool from `free` up.
    pub(super) fn jump_if(&mut self, free: Reg, condition: &Expr, wanted: bool, to: Label) {
        match condition {
            Expr::Const(value) if (*value != 0) == wanted => self.asm.jump(to),
            Expr::Const(_) => {}
            Expr::Binary(op @ (BinaryOp::Eq | BinaryOp::Ne), inner, zero)
                if zero.as_const() == Some(0) =>
            {
                self.jump_if(free, inner, wanted == (*op == BinaryOp::Ne), to);
            }
            Expr::Binary(op, a, b) if let Some(cond) = comparison(*op) => {
                let b = self.pair(free, a, b);
                self.asm.branch(if wanted { cond } else { cond.negated() }, free, b, to);
            }
            Expr::Select { condition, then, otherwise } => {
                let (other, end) = (self.asm.label(), self.asm.label());
                self.jump_if(free, condition, false, other);
                self.jump_if(free, then, wanted, to);
                self.asm.jump(end);
                self.asm.bind(other);
                self.jump_if(free, otherwise, wanted, to);
                self.asm.bind(end);
            }
            _ => {
                self.value(free, condition);
                self.asm.branch(if wanted { Cond::Ne } else { Cond::Eq }, free, 0, to);
            }
        }
    }

    fn unary(&mut self, reg: Reg, op: UnaryOp) {
        match op {
            UnaryOp::Negate => self.asm.push(Insn::Negate(reg)),
            UnaryOp::Complement => self.asm.alu(Alu::Xor, reg, -1),
            UnaryOp::ZeroExtend(bits @ ..32) => {
                self.asm.alu(Alu::And, reg, i32::MAX >> (31 - bits))
            }
            UnaryOp::ZeroExtend(32) => self.asm.push(Insn::Low32(reg)),
            UnaryOp::SwapBytes(Width::W8) => self.asm.alu(Alu::And, reg, 0xff),
            UnaryOp::SwapBytes(width) => self.asm.push(Insn::Swap(reg, width)),
            UnaryOp::ZeroExtend(bits) => self.extend(reg, bits, Alu::Shr),
            UnaryOp::SignExtend(bits) => self.extend(reg, bits, Alu::SignedShr),
            UnaryOp::BitLength => self.bit_length(reg),
            UnaryOp::NonNull => self.fail_if(Cond::Eq, reg, 0, Status::Null),
            UnaryOp::LikelyBelow(_) => {}
        }
    }

    fn extend(&mut self, reg: Reg, bits: u8, shift_back: Alu) {
        let spare = (64 - i32::from(bits)) & 63;
        self.asm.alu(Alu::Shl, reg, spare);
        self.asm.alu(shift_back, reg, spare);
    }

    /// A binary search without a branch, so that the verifier sees one path and not 65.
    fn bit_length(&mut self, reg: Reg) {
        let (length, step) = (above(reg, 1), above(reg, 2));
        self.asm.mov(length, 0);
        for power in (0..6).rev() {
            // `step` becomes 2^power if any bit from there up is set, and else 0.
            self.asm.mov(step, reg);
            self.asm.alu(Alu::Shr, step, 1 << power);
            self.asm.push(Insn::Negate(step));
            self.asm.alu(Alu::Shr, step, 63);
            if power > 0 {
                self.asm.alu(Alu::Shl, step, power);
            }
            self.asm.alu(Alu::Shr, reg, step);
            self.asm.alu(Alu::Add, length, step);
        }
        self.asm.alu(Alu::Add, reg, length);
    }

    fn binary(&mut self, reg: Reg, op: BinaryOp, other: Operand) {
        match op {
            BinaryOp::Add => self.asm.alu(Alu::Add, reg, other),
            BinaryOp::Sub => self.asm.alu(Alu::Sub, reg, other),
            BinaryOp::Mul => self.asm.alu(Alu::Mul, reg, other),
            BinaryOp::And => self.asm.alu(Alu::And, reg, other),
            BinaryOp::Or => self.asm.alu(Alu::Or, reg, other),
            BinaryOp::Xor => self.asm.alu(Alu::Xor, reg, other),
            BinaryOp::Shl => self.shift(Alu::Shl, reg, other),
            BinaryOp::Shr { signed: false } => self.shift(Alu::Shr, reg, other),
            BinaryOp::Shr { signed: true } => self.shift(Alu::SignedShr, reg, other),
            BinaryOp::Div { signed } => self.divide(Alu::Div, signed, reg, other),
            BinaryOp::Rem { signed } => self.divide(Alu::Rem, signed, reg, other),
            _ => comparison(op).into_iter().for_each(|cond| self.truth_of(cond, reg, other)),
        }
    }

    /// Replaces `reg` with 1 if the comparison holds, and else with 0.
    pub(super) fn truth_of(&mut self, cond: Cond, reg: Reg, other: impl Into<Operand>) {
        let (holds, end) = (self.asm.label(), self.asm.label());
        self.asm.branch(cond, reg, other, holds);
        self.asm.mov(reg, 0);
        self.asm.jump(end);
        self.asm.bind(holds);
        self.asm.mov(reg, 1);
        self.asm.bind(end);
    }

    fn shift(&mut self, op: Alu, reg: Reg, count: Operand) {
        match count {
            Operand::Imm(count) => self.asm.alu(op, reg, count & 63),
            Operand::Reg(count) => {
                self.asm.alu(Alu::And, count, 63);
                self.asm.alu(op, reg, count);
            }
        }
    }

    /// Older kernels divide only unsigned numbers, so signs are taken off and put back.
    fn divide(&mut self, op: Alu, signed: bool, reg: Reg, by: Operand) {
        let [divisor, sign, divisor_sign] = [1, 2, 3].map(|places| above(reg, places));
        self.asm.mov(divisor, by);
        if !matches!(by, Operand::Imm(value) if value != 0) {
            self.fail_if(Cond::Eq, divisor, 0, Status::Undefined);
        }
        if !signed {
            return self.asm.alu(op, reg, divisor);
        }
        for (value, sign) in [(reg, sign), (divisor, divisor_sign)] {
            self.asm.mov(sign, value);
            self.asm.alu(Alu::SignedShr, sign, 63);
            self.negate_by_mask(value, sign);
        }
        self.asm.alu(op, reg, divisor);
        if op == Alu::Div {
            self.asm.alu(Alu::Xor, sign, divisor_sign);
        }
        self.negate_by_mask(reg, sign);
    }

    /// Negates `reg` if `mask` is all ones, and leaves it if that is 0.
    fn negate_by_mask(&mut self, reg: Reg, mask: Reg) {
        self.asm.alu(Alu::Xor, reg, mask);
        self.asm.alu(Alu::Sub, reg, mask);
    }
}

fn comparison(op: BinaryOp) -> Option<Cond> {
    let either = |signed, if_signed, if_unsigned| if signed { if_signed } else { if_unsigned };
    Some(match op {
        BinaryOp::Eq => Cond::Eq,
        BinaryOp::Ne => Cond::Ne,
        BinaryOp::Lt { signed } => either(signed, Cond::SignedLt, Cond::Lt),
        BinaryOp::Le { signed } => either(signed, Cond::SignedLe, Cond::Le),
        BinaryOp::Gt { signed } => either(signed, Cond::SignedGt, Cond::Gt),
        BinaryOp::Ge { signed } => either(signed, Cond::SignedGe, Cond::Ge),
        _ => return None,
    })
}
