//! Floats in operators, casts and tables, by C's rules in both dialects.

use probe_binary::types::{Kind, Type};
use probe_common::aggregate::{self, Measure};
use probe_common::plan::Expr;
use probe_common::plan::float::{Calculation, SIGN};
use probe_host::error::{Error, Result, with_article};

use super::integer_rules::sized;
use super::{Lowerer, Operand, Ty, Value, plan_op};
use crate::lang::ast::Binary;

impl Value {
    pub(crate) fn is_float(&self) -> bool {
        let (Self::Object(Operand { ty, .. }) | Self::Stored(Ty::Object(ty, _), ..)) = self else {
            return false;
        };
        matches!(ty.kind(), Kind::Float { .. })
    }
}

/// An operand of a calculation, before it is converted.
enum Source {
    Single(Expr),
    Double(Expr),
    Integer { value: Expr, signed: bool },
}

impl Source {
    /// The operand as a double. With `is_single`, an integer is first rounded to a `float`.
    fn widened(self, calculation: &mut Calculation<'_>, is_single: bool) -> Expr {
        match self {
            Self::Double(bits) => calculation.operand(bits),
            Self::Single(bits) => {
                let bits = calculation.operand(bits);
                calculation.widen(&bits)
            }
            Self::Integer { value, signed } => {
                let value = calculation.operand(value);
                let bits = calculation.of_integer(&value, signed, is_single);
                if is_single { calculation.widen(&bits) } else { bits }
            }
        }
    }
}

impl Lowerer<'_> {
    fn source(&self, value: Value) -> Result<Source> {
        if !value.is_float() {
            let number = sized(self.number(value)?);
            return Ok(Source::Integer { value: number.value, signed: number.signed });
        }
        let float = self.operand(value)?;
        match float.ty.size() {
            Some(4) => Ok(Source::Single(float.location.bits(0, 32))),
            Some(8) => Ok(Source::Double(float.location.bits(0, 64))),
            _ => Err(Error::request(format!(
                "{} can be shown, but probes compute only with `float` and `double`",
                with_article(&float.ty)
            ))),
        }
    }

    /// An operator of which at least one side is a float.
    pub(super) fn float_binary(&mut self, op: Binary, left: Value, right: Value) -> Result<Value> {
        let sources = [self.source(left)?, self.source(right)?];
        let is_single = !sources.iter().any(|it| matches!(it, Source::Double(_)));
        let mut calculation = Calculation::new(&mut self.builder);
        let [a, b] = sources.map(|it| it.widened(&mut calculation, is_single));
        // A double has enough bits that rounding its result again gives the right `float`.
        let result = match op {
            Binary::Add => calculation.add(&a, &b),
            Binary::Sub => calculation.add(&a, &(b ^ SIGN)),
            Binary::Mul => calculation.multiply(&a, &b),
            Binary::Div => calculation.divide(&a, &b),
            _ if plan_op(op, true).is_comparison() => {
                let holds = calculation.compare(plan_op(op, true), &a, &b);
                let holds = calculation.finish(holds);
                return Ok(self.verdict(holds));
            }
            _ => {
                return Err(Error::request("this operator needs integers")
                    .hint("cast the float, as in `(long)x`"));
            }
        };
        let result = if is_single { calculation.narrow(&result) } else { result };
        let (ty, result) = (Type::float(if is_single { 4 } else { 8 }), calculation.finish(result));
        Ok(Value::Object(Operand::computed(ty, result, self.pointer_space())))
    }

    /// The bits of a number as a `float` or a `double`.
    pub(crate) fn as_float(&mut self, value: Value, is_single: bool) -> Result<Expr> {
        let source = self.source(value)?;
        let mut calculation = Calculation::new(&mut self.builder);
        let wide = source.widened(&mut calculation, is_single);
        let bits = if is_single { calculation.narrow(&wide) } else { wide };
        Ok(calculation.finish(bits))
    }

    /// A float's integer part. It is `undefined` where that doesn't fit in 63 bits.
    pub(super) fn truncated(&mut self, float: Value) -> Result<Expr> {
        let source = self.source(float)?;
        let mut calculation = Calculation::new(&mut self.builder);
        let wide = source.widened(&mut calculation, false);
        let whole = calculation.to_integer(&wide, 0, false);
        Ok(calculation.finish(whole))
    }

    /// A number as a table of floats takes it in.
    pub(crate) fn real_input(&mut self, value: Value, kind: aggregate::Kind) -> Result<Expr> {
        let value = self.as_float(value, false)?;
        Ok(Measure::real(kind).admit(value, &mut self.builder))
    }
}
