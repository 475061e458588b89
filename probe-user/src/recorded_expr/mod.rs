//! The expressions of `attach`, evaluated on a recording's values for `report`.
//!
//! It needs the compiler's parser and the output's values, and neither crate knows the other.
//! Each part of an expression is first looked up as it is written, so `order->item` finds the value
//! that was traced as that. What was not traced is computed from its parts.

mod operators;
#[cfg(test)]
mod tests;

use probe_common::Status;
use probe_compiler::lang::ast::{Argument, BaseType, Binary, Conversion, Expr, ExprKind, Unary};
use probe_compiler::lang::parser::parse_argument;
use probe_host::constants::constant;
use probe_host::error::{Error, Result};
use probe_output::Value;
use probe_output::report::{Fields, Formula, Lookup};

use self::operators::{Outcome, integer, truth};

/// Each function with its number of arguments.
const FUNCTIONS: [(&str, usize); 7] = [
    ("str", 1),
    ("strlen", 1),
    ("len", 1),
    ("startswith", 2),
    ("contains", 2),
    ("strcontains", 2),
    ("strncmp", 3),
];

pub(crate) struct RecordedExpr {
    argument: Argument,
    is_condition: bool,
}

impl RecordedExpr {
    pub(crate) fn value(text: &str) -> Result<Box<dyn Formula>> {
        Ok(Box::new(Self { argument: parse_argument(text, &|_| false)?, is_condition: false }))
    }

    pub(crate) fn condition(text: &str) -> Result<Box<dyn Formula>> {
        let argument = parse_argument(text, &|_| false)?;
        if let Some(name) = &argument.name {
            return Err(Error::request(format!("--if {text}: `=` names a value"))
                .hint(format!("to compare, write `{name} == …`")));
        }
        Ok(Box::new(Self { argument, is_condition: true }))
    }

    fn outcome(&self, lookup: Lookup<'_>) -> Outcome {
        let Argument { expr, conversion, .. } = &self.argument;
        // The parts of a script's keys are named by numbers, which elsewhere are literals.
        let named = is_literal(expr).then(|| lookup(self.text())).flatten();
        let value = named.map_or_else(|| evaluate(expr, lookup), Ok)?;
        let value = match *conversion {
            Some(Conversion::Integer { bits, signed }) => operators::cast(&value, bits, signed)?,
            Some(Conversion::Hex { bits }) => {
                Value::Hex(operators::cast(&value, bits, false)?.number().unwrap_or(0) as u64)
            }
            Some(Conversion::Radix(radix)) => {
                let number = operators::cast(&value, 64, false)?.number().unwrap_or(0) as u64;
                if radix == 8 { Value::octal(number) } else { Value::Hex(number) }
            }
            _ => value,
        };
        if self.is_condition { truth(&value).map(Value::Bool) } else { Ok(value) }
    }
}

impl Formula for RecordedExpr {
    fn text(&self) -> &str {
        spelling(&self.argument.expr)
    }

    fn check(&self, fields: &Fields<'_>) -> Result<()> {
        let Argument { expr, conversion, .. } = &self.argument;
        match conversion {
            None
            | Some(Conversion::Integer { .. } | Conversion::Hex { .. } | Conversion::Radix(_)) => {
                check(expr, fields)
            }
            Some(_) => Err(needs_program(expr, &expr.mark.file.text)),
        }
    }

    fn value(&self, lookup: Lookup<'_>) -> Value<'static> {
        self.outcome(lookup).unwrap_or_else(|why| why.map_or(Value::Unknown, Value::Absent))
    }
}

fn spelling(expr: &Expr) -> &str {
    match &expr.kind {
        ExprKind::Name(name) | ExprKind::Variable(name) => name,
        _ => expr.mark.text(),
    }
}

fn is_literal(expr: &Expr) -> bool {
    use ExprKind::{Bool, Float, Integer, String};
    matches!(expr.kind, Integer { .. } | Float(_) | Bool(_) | String(_))
}

fn needs_program(expr: &Expr, text: &str) -> Error {
    let error = Error::request(format!("`{text}` was not recorded, and a report can't compute it"));
    expr.mark.blame(error.hint("record it as a value of `bprobe attach`"))
}

fn check(expr: &Expr, fields: &Fields<'_>) -> Result<()> {
    let text = spelling(expr);
    if is_literal(expr) || fields.has(text) {
        return Ok(());
    }
    let is_enumerator = |name: &Expr, other: &Expr| {
        matches!(name.kind, ExprKind::Name(_))
            && fields.may_be_enum(spelling(other))
            && (fields.has(spelling(other)) || matches!(other.kind, ExprKind::Member { .. }))
    };
    match &expr.kind {
        ExprKind::Name(name) if constant(name).is_some() => return Ok(()),
        ExprKind::Name(_) | ExprKind::Variable(_) => return Err(fields.lacks(text)),
        ExprKind::Binary(Binary::Eq | Binary::Ne, left, right) if is_enumerator(right, left) => {
            return check(left, fields);
        }
        ExprKind::Binary(Binary::Eq | Binary::Ne, left, right) if is_enumerator(left, right) => {
            return check(right, fields);
        }
        ExprKind::Member { of, .. } => return check(of, fields).map_err(|_| fields.lacks(text)),
        ExprKind::Unary(Unary::Plus | Unary::Negate | Unary::Not | Unary::Complement, _)
        | ExprKind::Index { .. }
        | ExprKind::Binary(..)
        | ExprKind::Conditional { .. } => {}
        ExprKind::Cast(to, _)
            if to.is_plain()
                && !matches!(to.base, BaseType::Void | BaseType::Named(..) | BaseType::Of(_)) => {}
        ExprKind::Call { name, arguments }
            if FUNCTIONS.contains(&(name.as_str(), arguments.len())) => {}
        _ => return Err(needs_program(expr, text)),
    }
    expr.kind.operands().into_iter().try_for_each(|operand| check(operand, fields))
}

/// The parser bounds how deep this recurses.
fn evaluate(expr: &Expr, lookup: Lookup<'_>) -> Outcome {
    if let Some(value) = (!is_literal(expr)).then(|| lookup(spelling(expr))).flatten() {
        return operators::present(value);
    }
    let of = |operand: &Expr| evaluate(operand, lookup);
    Ok(match &expr.kind {
        ExprKind::Integer { value, .. } => integer((*value).into()),
        ExprKind::Float(number) => Value::Double(number.to_bits()),
        ExprKind::Bool(flag) => Value::Bool(*flag),
        ExprKind::String(bytes) => Value::string(bytes).detached(),
        ExprKind::Name(name) => integer(constant(name).ok_or(None)?.into()),
        ExprKind::Member { of: whole, name, .. } => operators::member(of(whole)?, name)?,
        ExprKind::Index { of: list, index } => operators::item(of(list)?, &of(index)?)?,
        ExprKind::Unary(operator, operand) => operators::unary(*operator, &of(operand)?)?,
        ExprKind::Binary(Binary::And, a, b) => Value::Bool(truth(&of(a)?)? && truth(&of(b)?)?),
        ExprKind::Binary(Binary::Or, a, b) => Value::Bool(truth(&of(a)?)? || truth(&of(b)?)?),
        ExprKind::Binary(operator, left, right) => {
            let (a, b) = (of(left), of(right));
            let (a, b) = (
                enumerator(left, &b, lookup).unwrap_or(a.clone()),
                enumerator(right, &a, lookup).unwrap_or(b),
            );
            operators::binary(*operator, &a?, &b?)?
        }
        ExprKind::Conditional { condition, then, otherwise } => {
            of(if truth(&of(condition)?)? { then } else { otherwise })?
        }
        ExprKind::Cast(to, operand) if to.is_plain() => {
            operators::cast_to(&of(operand)?, &to.base)?
        }
        ExprKind::Call { name, arguments } => {
            operators::call(name, &arguments.iter().map(of).collect::<Result<Vec<_>, _>>()?)?
        }
        // Only the events of another probe have it.
        _ => return Err(None::<Status>),
    })
}

/// A recording has an enum's value by name. So beside one, a name that is no field is an enumerator.
fn enumerator(expr: &Expr, other: &Outcome, lookup: Lookup<'_>) -> Option<Outcome> {
    let ExprKind::Name(name) = &expr.kind else { return None };
    let is_beside_name = matches!(other, Ok(Value::Word(_) | Value::Text(_)));
    (is_beside_name && lookup(name).is_none()).then(|| Ok(Value::Word(name.clone().into())))
}
