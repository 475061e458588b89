//! The integer constants that are needed while a script is read: sizes, enumerators and `#if`.

use crate::lang::ast::{Binary, Expr, ExprKind, Unary};
use crate::values::plan_op;

/// `None` if the expression is not constant. `named` gives the value of a name.
pub(super) fn fold(expr: &Expr, named: &impl Fn(&str) -> Option<i64>) -> Option<i64> {
    let of = |inner: &Expr| fold(inner, named);
    match &expr.kind {
        ExprKind::Integer { value, .. } => Some(value.cast_signed()),
        ExprKind::Bool(value) => Some((*value).into()),
        ExprKind::Name(name) => named(name),
        ExprKind::Unary(Unary::Plus, inner) => of(inner),
        ExprKind::Unary(Unary::Negate, inner) => of(inner).map(i64::wrapping_neg),
        ExprKind::Unary(Unary::Complement, inner) => of(inner).map(|value| !value),
        ExprKind::Unary(Unary::Not, inner) => of(inner).map(|value| (value == 0).into()),
        ExprKind::Binary(Binary::And, left, right) => {
            Some((of(left)? != 0 && of(right)? != 0).into())
        }
        ExprKind::Binary(Binary::Or, left, right) => {
            Some((of(left)? != 0 || of(right)? != 0).into())
        }
        ExprKind::Binary(op, left, right) => {
            let [left, right] = [of(left)?, of(right)?].map(i64::cast_unsigned);
            plan_op(*op, true).apply(left, right).ok().map(u64::cast_signed)
        }
        ExprKind::Conditional { condition, then, otherwise } => {
            of(if of(condition)? != 0 { then } else { otherwise })
        }
        _ => None,
    }
}
