//! Operators and functions on recorded values. A recording has no widths, so integers are exact.

use probe_common::Status;
use probe_compiler::lang::ast::{BaseType, Binary, Unary};
use probe_host::constants::constant;
use probe_output::{Gloss, Value};

/// Why there is no value. `None` if the event or the row has no such field.
type Absence = Option<Status>;
pub(super) type Outcome = Result<Value<'static>, Absence>;

const UNDEFINED: Absence = Some(Status::Undefined);
const TRUNCATED: Absence = Some(Status::Truncated);

pub(super) fn present(value: Value<'static>) -> Outcome {
    match value {
        Value::Absent(status) => Err(Some(status)),
        Value::Unknown => Err(None),
        value => Ok(value),
    }
}

pub(super) fn integer(number: i128) -> Value<'static> {
    Value::Integer(number, Gloss::None)
}

fn double(number: f64) -> Value<'static> {
    Value::Double(number.to_bits())
}

/// An enumerator has a number only if it is one of the common constants.
fn exact(value: &Value<'_>) -> Result<i128, Absence> {
    match value {
        Value::Word(name) => constant(name).map(i128::from),
        other => other.number(),
    }
    .ok_or(UNDEFINED)
}

fn real(value: &Value<'_>) -> Result<f64, Absence> {
    if let Value::Double(bits) = value {
        Ok(f64::from_bits(*bits))
    } else {
        Ok(exact(value)? as f64)
    }
}

/// A string's bytes, and whether they are only its start.
fn bytes<'a>(value: &'a Value<'_>) -> Option<(&'a [u8], bool)> {
    match value {
        Value::Text(text) | Value::Word(text) => Some((text.as_bytes(), false)),
        Value::RawText(bytes) => Some((bytes, false)),
        Value::Truncated(start) => Some((bytes(start)?.0, true)),
        _ => None,
    }
}

/// A string that was read came from a pointer that wasn't null.
pub(super) fn truth(value: &Value<'_>) -> Result<bool, Absence> {
    match value {
        Value::Text(_) | Value::RawText(_) | Value::Truncated(_) => Ok(true),
        other => Ok(real(other)? != 0.0),
    }
}

pub(super) fn member(whole: Value<'static>, name: &str) -> Outcome {
    match (whole, name.parse()) {
        (Value::Struct(members), _) => {
            present(members.into_iter().find(|(own, _)| own == name).ok_or(UNDEFINED)?.1)
        }
        (tuple, Ok(index)) => item(tuple, &integer(index)),
        _ => Err(UNDEFINED),
    }
}

pub(super) fn item(list: Value<'static>, index: &Value<'_>) -> Outcome {
    let index = usize::try_from(exact(index)?).map_err(|_| UNDEFINED)?;
    let (list, beyond) =
        if let Value::Truncated(start) = list { (*start, TRUNCATED) } else { (list, UNDEFINED) };
    match list {
        Value::List(items) => present(items.into_iter().nth(index).ok_or(beyond)?),
        text => Ok(integer((*bytes(&text).ok_or(UNDEFINED)?.0.get(index).ok_or(beyond)?).into())),
    }
}

pub(super) fn unary(operator: Unary, value: &Value<'_>) -> Outcome {
    Ok(match (operator, value) {
        (Unary::Not, _) => Value::Bool(!truth(value)?),
        (Unary::Negate, Value::Double(_)) => double(-real(value)?),
        (Unary::Plus, Value::Double(bits)) => Value::Double(*bits),
        (Unary::Negate, _) => integer(exact(value)?.checked_neg().ok_or(UNDEFINED)?),
        (Unary::Plus, _) => integer(exact(value)?),
        (Unary::Complement, _) => integer(!exact(value)?),
        (Unary::Dereference | Unary::AddressOf, _) => return Err(None),
    })
}

pub(super) fn binary(operator: Binary, left: &Value<'_>, right: &Value<'_>) -> Outcome {
    if let (Binary::Eq | Binary::Ne, Some(a), Some(b)) = (operator, bytes(left), bytes(right)) {
        return Ok(Value::Bool(are_equal(a, b)? == (operator == Binary::Eq)));
    }
    if matches!((left, right), (Value::Double(_), _) | (_, Value::Double(_))) {
        let (a, b) = (real(left)?, real(right)?);
        return Ok(match operator {
            Binary::Add => double(a + b),
            Binary::Sub => double(a - b),
            Binary::Mul => double(a * b),
            Binary::Div => double(a / b),
            _ => compare(operator, a, b).ok_or(UNDEFINED)?,
        });
    }
    let (a, b) = (exact(left)?, exact(right)?);
    let shift = u32::try_from(b).ok().filter(|bits| *bits < 64);
    let number = match operator {
        Binary::Add => a.checked_add(b),
        Binary::Sub => a.checked_sub(b),
        Binary::Mul => a.checked_mul(b),
        Binary::Div => a.checked_div(b),
        Binary::Rem => a.checked_rem(b),
        Binary::Shl => shift.and_then(|bits| a.checked_mul(1 << bits)),
        Binary::Shr => shift.map(|bits| a >> bits),
        Binary::BitAnd => Some(a & b),
        Binary::BitXor => Some(a ^ b),
        Binary::BitOr => Some(a | b),
        _ => return compare(operator, a, b).ok_or(UNDEFINED),
    };
    number.map(integer).ok_or(UNDEFINED)
}

fn compare<T: PartialOrd>(operator: Binary, a: T, b: T) -> Option<Value<'static>> {
    Some(Value::Bool(match operator {
        Binary::Lt => a < b,
        Binary::Le => a <= b,
        Binary::Gt => a > b,
        Binary::Ge => a >= b,
        Binary::Eq => a == b,
        Binary::Ne => a != b,
        _ => return None,
    }))
}

/// A string that was cut may equal any longer one that starts like it.
fn are_equal(a: (&[u8], bool), b: (&[u8], bool)) -> Result<bool, Absence> {
    let may_go_on_as = |(start, is_cut): (&[u8], bool), (other, is_open): (&[u8], bool)| {
        is_cut && other.starts_with(start) && (is_open || other.len() > start.len())
    };
    if may_go_on_as(a, b) || may_go_on_as(b, a) { Err(TRUNCATED) } else { Ok(a == b) }
}

/// The first `length` bytes of a string, as far as they are known.
fn head((bytes, is_cut): (&[u8], bool), length: usize) -> (&[u8], bool) {
    bytes.get(..length).map_or((bytes, is_cut), |start| (start, false))
}

pub(super) fn cast(value: &Value<'_>, bits: u8, signed: bool) -> Outcome {
    let number = match value {
        Value::Double(_) => {
            Some(real(value)?).filter(|it| it.abs() < 2f64.powi(63)).ok_or(UNDEFINED)? as i128
        }
        other => exact(other)?,
    };
    let unused = 128 - u32::from(bits.clamp(1, 127));
    let high = number << unused;
    Ok(integer(if signed {
        high >> unused
    } else {
        (high.cast_unsigned() >> unused).cast_signed()
    }))
}

pub(super) fn cast_to(value: &Value<'_>, to: &BaseType) -> Outcome {
    match *to {
        BaseType::Integer { bits, signed } => cast(value, bits, signed),
        BaseType::Char => cast(value, 8, probe_common::arch::Arch::HOST.has_signed_char()),
        BaseType::Bool => truth(value).map(Value::Bool),
        BaseType::Float { size: 4 } => Ok(double((real(value)? as f32).into())),
        BaseType::Float { .. } => real(value).map(double),
        BaseType::Void | BaseType::Named(..) | BaseType::Of(_) => Err(None),
    }
}

pub(super) fn call(name: &str, arguments: &[Value<'static>]) -> Outcome {
    let string = |value| bytes(value).ok_or(UNDEFINED);
    let whole = |value| Some(string(value)?).filter(|(_, is_cut)| !is_cut).ok_or(TRUNCATED);
    Ok(match (name, arguments) {
        ("str", [text]) => string(text).map(|_| text.clone())?,
        ("strlen" | "len", [Value::Truncated(_)]) => return Err(TRUNCATED),
        ("len", [Value::List(items)]) => integer(items.len() as i128),
        ("strlen" | "len", [text]) => integer(string(text)?.0.len() as i128),
        ("startswith", [text, start]) => {
            let start = whole(start)?;
            Value::Bool(are_equal(head(string(text)?, start.0.len()), start)?)
        }
        ("contains" | "strcontains", [text, part]) => {
            let ((text, is_cut), (part, _)) = (string(text)?, whole(part)?);
            match part.is_empty() || text.windows(part.len()).any(|it| it == part) {
                false if is_cut => return Err(TRUNCATED),
                is_found => Value::Bool(is_found),
            }
        }
        ("strncmp", [a, b, length]) => {
            let length = usize::try_from(exact(length)?).map_err(|_| UNDEFINED)?;
            integer((!are_equal(head(string(a)?, length), head(string(b)?, length))?).into())
        }
        _ => return Err(None),
    })
}
