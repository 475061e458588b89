//! The types and signs with which each dialect computes.
//!
//! `attach` follows C: operands are promoted to `int` and balanced, and a result wraps to its type.
//! Scripts follow bpftrace: all arithmetic is done in 64 bits, and a literal takes on the sign of
//! what it meets.

use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::plan::{BinaryOp, Expr, UnaryOp};
use probe_host::error::Result;

use super::operand::stride;
use super::{Lowerer, Number, Operand, Ty, Value};
use crate::lang::Dialect;
use crate::lang::ast::{Binary, Unary};

impl Lowerer<'_> {
    pub(super) fn follows_c(&self) -> bool {
        self.around.dialect == Dialect::Attach
    }

    pub(super) fn integer_literal(&self, value: u64, bits: u8, signed: bool) -> Value {
        let ty = match self.around.dialect {
            Dialect::Attach => Ty::Int { bits, signed },
            Dialect::Script if i64::try_from(value).is_ok() => Ty::Literal,
            Dialect::Script => Ty::U64,
        };
        Value::Word(ty, Expr::Const(value))
    }

    /// The result of `sizeof` or `offsetof`.
    pub(super) fn size_value(&self, bytes: u64) -> Value {
        self.integer_literal(bytes, 64, false)
    }

    /// The result of a comparison or a logical operator, which in C is an `int`.
    pub(super) fn verdict(&self, value: Expr) -> Value {
        Value::Word(
            if self.follows_c() { Ty::Int { bits: 32, signed: true } } else { Ty::Bool },
            value,
        )
    }

    /// How many bytes `+ 1` adds to a pointer. A script counts in bytes where no size is known.
    pub(super) fn pointer_step(&self, target: &Type) -> Result<u64> {
        if self.follows_c() { stride(target) } else { Ok(target.size().unwrap_or(1).max(1)) }
    }

    /// `+`, `-` or `~`.
    pub(super) fn integer_unary(&self, op: Unary, (ty, value): (Ty, Expr)) -> Value {
        let apply = |value: Expr| match op {
            Unary::Negate => value.unary(UnaryOp::Negate),
            Unary::Complement => value.unary(UnaryOp::Complement),
            _ => value,
        };
        match (op, ty) {
            (_, ty) if self.follows_c() => {
                let Number { value, bits, signed } = promoted((ty, value));
                Number { value: apply(value).extend(bits, signed), bits, signed }.into()
            }
            (Unary::Negate, _) => Value::Word(Ty::I64, apply(value)),
            (Unary::Complement, ty @ Ty::Int { bits, signed }) => {
                Value::Word(ty, apply(value).extend(bits, signed))
            }
            (Unary::Complement, _) => Value::Word(Ty::U64, apply(value)),
            (_, ty) => Value::Word(ty, value),
        }
    }

    pub(super) fn integer_binary(&mut self, op: Binary, a: (Ty, Expr), b: (Ty, Expr)) -> Value {
        if !self.follows_c() {
            return script_binary(op, a, b);
        }
        let (mut a, mut b) = (promoted(a), promoted(b));
        if let Binary::Shl | Binary::Shr = op {
            b.value = self.builder.with(b.value, |_, count| {
                let fits = count.clone().with_const(BinaryOp::Lt { signed: false }, a.bits.into());
                fits.select(count, Expr::Absent(Status::Undefined))
            });
        } else {
            (a, b) = balance(a, b);
        }
        let op = plan_op(op, a.signed);
        match a.value.binary(op, b.value) {
            value if op.is_comparison() => self.verdict(value),
            value => Number { value: value.extend(a.bits, a.signed), ..a }.into(),
        }
    }

    /// C's `?:` on two numbers. Two values of one enum keep their names.
    pub(super) fn choose_number(
        &self,
        condition: Expr,
        then: Value,
        otherwise: Value,
    ) -> Result<Value> {
        let common_enum = match (&then, &otherwise) {
            (Value::Object(a), Value::Object(b)) => match (a.ty.kind(), b.ty.kind()) {
                (Kind::Enum { values, .. }, Kind::Enum { values: same, .. }) if values == same => {
                    Some(a.ty.clone())
                }
                _ => None,
            },
            _ => None,
        };
        let (a, b) = (self.number(then)?, self.number(otherwise)?);
        let pointer = [&a.0, &b.0].into_iter().find(|ty| matches!(ty, Ty::Pointer(..))).cloned();
        let (a, b) = balance(promoted(a), promoted(b));
        let value = condition.select(a.value, b.value);
        Ok(match (pointer, common_enum) {
            (Some(ty), _) => Value::Word(ty, value),
            (_, Some(ty)) => Value::Object(Operand::computed(ty, value, self.pointer_space())),
            _ => Number { value, ..a }.into(),
        })
    }
}

/// A number with its width and sign.
pub(super) fn sized((ty, value): (Ty, Expr)) -> Number {
    let (bits, signed) = match ty {
        Ty::Int { bits, signed } => (bits, signed),
        Ty::Bool => (8, false),
        other => (64, !other.is_wide_unsigned()),
    };
    Number { value, bits, signed }
}

/// C computes with nothing narrower than `int`.
pub(super) fn promoted(number: (Ty, Expr)) -> Number {
    let number = sized(number);
    if number.bits < 32 { number.convert(32, true) } else { number }
}

/// C's usual arithmetic conversions, of two promoted numbers.
pub(super) fn balance(a: Number, b: Number) -> (Number, Number) {
    let bits = a.bits.max(b.bits);
    let signed = [&a, &b].iter().all(|number| number.signed || number.bits < bits);
    (a.convert(bits, signed), b.convert(bits, signed))
}

fn script_binary(op: Binary, (a_type, a): (Ty, Expr), (b_type, b): (Ty, Expr)) -> Value {
    let is_comparison = plan_op(op, true).is_comparison();
    let signed = match (op, &a_type, &b_type) {
        (Binary::Ne, ..) => return Value::boolean(a.binary(BinaryOp::Eq, b).is_zero()),
        // A result that is known beforehand stays as adaptable as the literals that it came from.
        (_, Ty::Literal, Ty::Literal) if !is_comparison => {
            let value = a.binary(plan_op(op, true), b);
            let is_natural = value.as_const().is_some_and(|known| known.cast_signed() >= 0);
            return Value::Word(if is_natural { Ty::Literal } else { Ty::I64 }, value);
        }
        (Binary::Shl | Binary::Shr, ..) => a_type.is_signed(),
        // As in bpftrace, a difference is signed, so that a balance can fall below zero.
        (Binary::Sub, ..) => !matches!(b_type, Ty::Pointer(..)),
        _ if a_type.is_wide_unsigned() || b_type.is_wide_unsigned() => false,
        _ => a_type.is_signed() || b_type.is_signed() || is_comparison,
    };
    let ty = if is_comparison { Ty::Bool } else { Ty::Int { bits: 64, signed } };
    Value::Word(ty, a.binary(plan_op(op, signed), b))
}

pub(crate) fn plan_op(op: Binary, signed: bool) -> BinaryOp {
    match op {
        Binary::Mul => BinaryOp::Mul,
        Binary::Div => BinaryOp::Div { signed },
        Binary::Rem => BinaryOp::Rem { signed },
        Binary::Add => BinaryOp::Add,
        Binary::Sub => BinaryOp::Sub,
        Binary::Shl => BinaryOp::Shl,
        Binary::Shr => BinaryOp::Shr { signed },
        Binary::Lt => BinaryOp::Lt { signed },
        Binary::Le => BinaryOp::Le { signed },
        Binary::Gt => BinaryOp::Gt { signed },
        Binary::Ge => BinaryOp::Ge { signed },
        Binary::Eq => BinaryOp::Eq,
        Binary::Ne => BinaryOp::Ne,
        Binary::BitAnd | Binary::And => BinaryOp::And,
        Binary::BitXor => BinaryOp::Xor,
        Binary::BitOr | Binary::Or => BinaryOp::Or,
    }
}
