//! C's operators, with its conversions made explicit.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Kind;
use probe_common::Status;
use probe_common::plan::{BinaryOp, Expr};
use probe_host::error::{Error, Result, with_article};

use super::operand::{Number, stride};
use super::{Form, Lowerer, Operand};
use crate::lang::ast::Binary;

impl Lowerer<'_> {
    pub(super) fn binary(
        &mut self,
        op: Binary,
        left: &Operand,
        right: &Operand,
    ) -> Result<Operand> {
        let (left, right) = (&self.terminated(left.clone()), &self.terminated(right.clone()));
        let is_text = |operand: &Operand| {
            operand.is_string() || matches!(operand.form, Form::Caller | Form::IpAddress)
        };
        let is_float = |operand: &Operand| matches!(operand.ty.kind(), Kind::Float { .. });
        match op {
            Binary::And => return Ok(self.condition(left.truth()?.and_then(right.truth()?))),
            Binary::Or => return Ok(self.condition(left.truth()?.or_else(right.truth()?))),
            Binary::Eq | Binary::Ne if is_text(left) && is_text(right) => {
                let equal = self.texts_equal(left, right)?;
                return Ok(self.condition(if op == Binary::Eq { equal } else { equal.is_zero() }));
            }
            _ if plan_op(op, true).is_comparison()
                && ((left.is_string() && is_character(right))
                    || (right.is_string() && is_character(left))) =>
            {
                return Err(Error::request("this compares a string's address with a character")
                    .hint("put a text in double quotes, or compare one character, as in `s[0] == 'a'`"));
            }
            Binary::Add | Binary::Sub
                if left.element_type().is_some() || right.element_type().is_some() =>
            {
                return self.pointer_sum(op, left, right);
            }
            _ if plan_op(op, true).is_comparison() && (is_float(left) || is_float(right)) => {
                return self.compare_floats(op, left, right);
            }
            _ => {}
        }
        if [left, right]
            .iter()
            .any(|operand| operand.is_string() && matches!(operand.location, Location::Constant(_)))
        {
            return Err(Error::request(
                "a string can only be compared with another string, by == or !=",
            )
            .hint("cast a pointer to `char *` to read it as a string"));
        }
        let (a, b) = (left.number()?.promote(), right.number()?.promote());
        if let Binary::Shl | Binary::Shr = op {
            let count = self.builder.with(b.value, |_, count| {
                count
                    .clone()
                    .with_const(BinaryOp::Lt { signed: false }, a.bits.into())
                    .select(count, Expr::Absent(Status::Undefined))
            });
            return Ok(self.integer(Number {
                value: a.value.binary(plan_op(op, a.signed), count).extend(a.bits, a.signed),
                ..a
            }));
        }
        let (a, b) = balance(a, b);
        let op = plan_op(op, a.signed);
        let value = a.value.binary(op, b.value);
        if op.is_comparison() {
            return Ok(self.condition(value));
        }
        Ok(self.integer(Number {
            value: value.extend(a.bits, a.signed),
            bits: a.bits,
            signed: a.signed,
        }))
    }

    fn pointer_sum(&mut self, op: Binary, left: &Operand, right: &Operand) -> Result<Operand> {
        match (op, left.element_type(), right.element_type()) {
            (Binary::Sub, Some(element), Some(_)) => {
                let bytes = left.number()?.value.binary(BinaryOp::Sub, right.number()?.value);
                let value =
                    bytes.with_const(BinaryOp::Div { signed: true }, stride(element)?.max(1));
                Ok(self.integer(Number { value, bits: 64, signed: true }))
            }
            (_, Some(element), None) => {
                let bytes = right.number()?.value.with_const(BinaryOp::Mul, stride(element)?);
                let space = if matches!(left.ty.kind(), Kind::Array { .. }) {
                    left.address()?.space
                } else {
                    left.space
                };
                Ok(Operand::computed(
                    element.pointer(),
                    left.number()?.value.binary(plan_op(op, false), bytes),
                    space,
                ))
            }
            (Binary::Add, None, Some(_)) => self.pointer_sum(op, right, left),
            _ => Err(Error::request(format!(
                "C has no such arithmetic on {} and {}",
                with_article(&left.ty),
                with_article(&right.ty)
            ))),
        }
    }

    pub(super) fn conditional(
        &mut self,
        condition: Expr,
        then: &Operand,
        otherwise: &Operand,
    ) -> Result<Operand> {
        if then.is_string() && otherwise.is_string() {
            return self.choose_string(condition, then, otherwise);
        }
        let same_type = then.ty.to_string() == otherwise.ty.to_string();
        if let (Kind::Float { size: size @ (4 | 8), .. }, true) = (then.ty.kind(), same_type) {
            let bits = |operand: &Operand| operand.location.bits(0, size * 8);
            return Ok(Operand::computed(
                then.ty.clone(),
                condition.select(bits(then), bits(otherwise)),
                then.space,
            ));
        }
        let (a, b) = balance(then.number()?.promote(), otherwise.number()?.promote());
        let value = condition.select(a.value, b.value);
        Ok(
            match [then, otherwise]
                .into_iter()
                .find_map(|arm| Some((arm.element_type()?, arm.space)))
            {
                Some((element, space)) => Operand::computed(element.pointer(), value, space),
                None if same_type && matches!(then.ty.kind(), Kind::Enum { .. }) => {
                    Operand::computed(then.ty.clone(), value, then.space)
                }
                None => self.integer(Number { value, bits: a.bits, signed: a.signed }),
            },
        )
    }

    /// Probes have no floating point, but IEEE numbers sort as their bits do.
    fn compare_floats(&mut self, op: Binary, left: &Operand, right: &Operand) -> Result<Operand> {
        let sizes = [left, right].map(|operand| match operand.ty.kind() {
            Kind::Float { size, .. } if constant_value(operand).is_none() => Some(*size),
            _ => None,
        });
        let size = sizes[0].or(sizes[1]).unwrap_or(8);
        let mut body = Vec::new();
        let mut sides = Vec::new();
        for (operand, own_size) in [left, right].into_iter().zip(sizes) {
            let (bits, inexact) = match (constant_value(operand), size) {
                (Some(value), 4) => (
                    (value as f32).to_bits().into(),
                    value.partial_cmp(&f64::from(value as f32)).map_or(0, |order| order as i64),
                ),
                (Some(value), 8) => (value.to_bits(), 0),
                (None, 4 | 8) if own_size == Some(size) => {
                    sides.push(rank(
                        self.builder.keep(operand.location.bits(0, size * 8), &mut body),
                        size,
                        0,
                    ));
                    continue;
                }
                _ => {
                    return Err(Error::request(
                        "a float can be compared with a constant, or with a float of its own size",
                    ));
                }
            };
            sides.push(rank(Expr::Const(bits), size, inexact));
        }
        let [(a, a_is_nan), (b, b_is_nan)] =
            <[_; 2]>::try_from(sides).map_err(|_| Error::request("a comparison has two sides"))?;
        let unordered = Expr::Const((op == Binary::Ne).into());
        Ok(self.condition(
            a_is_nan
                .or_else(b_is_nan)
                .select(unordered, a.binary(plan_op(op, true), b))
                .after(body),
        ))
    }
}

/// A constant that a character literal could give. 0 is the null pointer too.
fn is_character(operand: &Operand) -> bool {
    let value = operand.number().ok().filter(|number| number.bits == 32);
    let value = value.and_then(|number| number.value.as_const());
    value.is_some_and(|value| value != 0 && i8::try_from(value.cast_signed()).is_ok())
}

fn constant_value(operand: &Operand) -> Option<f64> {
    match operand.ty.kind() {
        Kind::Float { size: 8, .. } => operand.location.bits(0, 64).as_const().map(f64::from_bits),
        Kind::Float { size: 4, .. } => {
            operand.location.bits(0, 32).as_const().map(|bits| f32::from_bits(bits as u32).into())
        }
        _ => operand.number().ok().and_then(|number| {
            let value = number.value.as_const()?;
            Some(if number.signed { value.cast_signed() as f64 } else { value as f64 })
        }),
    }
}

/// A signed integer that sorts as the float does, and whether it is NaN. The ranks of 4-byte
/// floats leave gaps, for the constants that lie just above or below one.
fn rank(bits: Expr, size: u8, inexact: i64) -> (Expr, Expr) {
    let infinity = if size == 4 { f32::INFINITY.to_bits().into() } else { f64::INFINITY.to_bits() };
    let magnitude = bits.clone().extend(size * 8 - 1, false);
    let is_negative = bits.with_const(BinaryOp::And, 1 << (size * 8 - 1));
    let rank = is_negative
        .select(Expr::Const(0).binary(BinaryOp::Sub, magnitude.clone()), magnitude.clone());
    let rank = if size == 4 {
        rank.with_const(BinaryOp::Mul, 4).plus(inexact.cast_unsigned())
    } else {
        rank
    };
    (rank, magnitude.with_const(BinaryOp::Gt { signed: false }, infinity))
}

/// C's usual arithmetic conversions, of two promoted numbers.
fn balance(a: Number, b: Number) -> (Number, Number) {
    let bits = a.bits.max(b.bits);
    let signed = [&a, &b].iter().all(|number| number.signed || number.bits < bits);
    (a.convert(bits, signed), b.convert(bits, signed))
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
