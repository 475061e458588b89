//! Comparing floats. BPF has no floating point, but IEEE numbers sort as their bits do.

use probe_binary::types::Kind;
use probe_common::plan::{BinaryOp, Expr};
use probe_host::error::{Error, Result};

use super::{Lowerer, Operand, Ty, Value, plan_op};
use crate::lang::ast::Binary;

impl Value {
    pub(super) fn is_float(&self) -> bool {
        let (Self::Object(Operand { ty, .. }) | Self::Stored(Ty::Object(ty, _), ..)) = self else {
            return false;
        };
        matches!(ty.kind(), Kind::Float { .. })
    }
}

impl Lowerer<'_> {
    pub(super) fn compare_floats(
        &mut self,
        op: Binary,
        left: &Operand,
        right: &Operand,
    ) -> Result<Expr> {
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
        Ok(a_is_nan.or_else(b_is_nan).select(unordered, a.binary(plan_op(op, true), b)).after(body))
    }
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
