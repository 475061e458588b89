//! A script's arithmetic. Unlike C's, it is always done in 64 bits.

use probe_binary::types::{Kind, Type};
use probe_common::plan::{BinaryOp, Expr, Stmt, UnaryOp, Width};
use probe_host::error::{Error, Result, with_article};

use super::Handler;
use super::types::Ty;
use super::value::Value;
use crate::lang::ast::{Binary, Unary};
use crate::values::plan_op;

/// A result that is known beforehand stays as adaptable as the literals that it came from.
fn of_literals(value: Expr) -> Value {
    Value::Word(
        if value.as_const().is_some_and(|known| known.cast_signed() >= 0) {
            Ty::Literal
        } else {
            Ty::I64
        },
        value,
    )
}

impl Handler<'_> {
    /// A string is true unless it is empty.
    pub(super) fn truth(&mut self, value: Value) -> Result<Expr> {
        let value = self.with_text_read(value)?;
        match self.type_of(&value)? {
            Ty::Text(_) | Ty::Function(_) => self.operand(value)?.dereference()?.truth(),
            _ => Ok(self.number(value)?.1.truth()),
        }
    }

    pub(super) fn unary(&mut self, op: Unary, inner: Value) -> Result<Value> {
        match op {
            Unary::Not => return Ok(Value::boolean(self.truth(inner)?.is_zero())),
            Unary::Dereference if matches!(inner, Value::Object(_)) => {
                return Value::of(self.operand(inner)?.dereference()?);
            }
            _ => {}
        }
        let (ty, value) = self.number(inner)?;
        match (op, &ty) {
            (Unary::Dereference, Ty::Pointer(target, _))
                if !matches!(target.kind(), Kind::Void) =>
            {
                Value::of(self.operand(Value::Word(ty, value))?.dereference()?)
            }
            (Unary::Dereference, _) => Ok(Value::Word(
                Ty::U64,
                Expr::load(self.address_space(&ty), Width::W64, value.unary(UnaryOp::NonNull)),
            )),
            (Unary::Negate, _) => Ok(Value::Word(Ty::I64, value.unary(UnaryOp::Negate))),
            (Unary::Complement, Ty::Int { bits, signed }) => {
                Ok(Value::Word(ty.clone(), value.unary(UnaryOp::Complement).extend(*bits, *signed)))
            }
            (Unary::Complement, _) => Ok(Value::Word(Ty::U64, value.unary(UnaryOp::Complement))),
            _ => Ok(Value::Word(ty, value)),
        }
    }

    pub(super) fn binary(&mut self, op: Binary, left: Value, right: Value) -> Result<Value> {
        match op {
            Binary::And => {
                return Ok(Value::boolean(self.truth(left)?.and_then(self.truth(right)?)));
            }
            Binary::Or => return Ok(Value::boolean(self.truth(left)?.or_else(self.truth(right)?))),
            Binary::Eq => return self.equal(left, right).map(Value::boolean),
            Binary::Ne => return Ok(Value::boolean(self.equal(left, right)?.is_zero())),
            _ => {}
        }
        let ((a_type, a), (b_type, b)) = (self.number(left)?, self.number(right)?);
        let stride = |target: &Type| target.size().unwrap_or(1).max(1);
        match (op, &a_type, &b_type) {
            (Binary::Sub, Ty::Pointer(target, _), Ty::Pointer(..)) => {
                return Ok(Value::Word(
                    Ty::I64,
                    a.binary(BinaryOp::Sub, b)
                        .with_const(BinaryOp::Div { signed: true }, stride(target)),
                ));
            }
            (Binary::Add | Binary::Sub, Ty::Pointer(target, _), _) => {
                return Ok(Value::Word(
                    a_type.clone(),
                    a.binary(plan_op(op, false), b.with_const(BinaryOp::Mul, stride(target))),
                ));
            }
            (Binary::Add, _, Ty::Pointer(target, _)) => {
                return Ok(Value::Word(
                    b_type.clone(),
                    a.with_const(BinaryOp::Mul, stride(target)).binary(BinaryOp::Add, b),
                ));
            }
            (_, Ty::Literal, Ty::Literal) if !plan_op(op, true).is_comparison() => {
                return Ok(of_literals(a.binary(plan_op(op, true), b)));
            }
            _ => {}
        }
        let signed = match op {
            Binary::Shl | Binary::Shr => a_type.is_signed(),
            // As in bpftrace, so that a balance can fall below zero.
            Binary::Sub => !matches!(b_type, Ty::Pointer(..)),
            _ if a_type.is_wide_unsigned() || b_type.is_wide_unsigned() => false,
            _ => a_type.is_signed() || b_type.is_signed() || plan_op(op, true).is_comparison(),
        };
        let op = plan_op(op, signed);
        Ok(Value::Word(
            if op.is_comparison() { Ty::Bool } else { Ty::Int { bits: 64, signed } },
            a.binary(op, b),
        ))
    }

    fn equal(&mut self, left: Value, right: Value) -> Result<Expr> {
        let (left, right) = (self.with_text_read(left)?, self.with_text_read(right)?);
        let (a, b) = (self.type_of(&left)?, self.type_of(&right)?);
        let is_text = |ty: &Ty| matches!(ty, Ty::Text(_) | Ty::Function(_));
        let is_integer = |ty: &Ty| ty.is_number() && !matches!(ty, Ty::Pointer(..));
        if is_text(&a) || is_text(&b) {
            if is_integer(&a) || is_integer(&b) {
                return Err(self.not_a_number(if is_text(&a) { &left } else { &right }));
            }
            let (left, right) = (self.text(left)?, self.text(right)?);
            return self.lowerer.texts_equal(&left, &right);
        }
        if a.is_number() && b.is_number() {
            return Ok(self.number(left)?.1.binary(BinaryOp::Eq, self.number(right)?.1));
        }
        const MAX_COMPARED: u32 = 4096;
        let both = a.unify(&b).filter(|both| both.size() <= MAX_COMPARED).ok_or_else(|| {
            Error::request(format!(
                "{} can't be compared with {}",
                with_article(&a),
                with_article(&b)
            ))
        })?;
        let ((left, fill_left), (right, fill_right)) =
            (self.fresh_copy(left, &both)?, self.fresh_copy(right, &both)?);
        let differs = self.lowerer.builder.local();
        let word = |at| {
            Stmt::Set(
                differs,
                Expr::Local(differs).binary(
                    BinaryOp::Or,
                    left.peek(at, Width::W64).binary(BinaryOp::Xor, right.peek(at, Width::W64)),
                ),
            )
        };
        let compare = [Stmt::Set(differs, Expr::Const(0))]
            .into_iter()
            .chain((0..both.size()).step_by(8).map(word));
        Ok(Expr::Local(differs)
            .is_zero()
            .after([fill_left, fill_right, compare.collect()].concat()))
    }
}
