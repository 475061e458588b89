//! The values and types of numbers, durations, characters and strings.

use std::iter::Peekable;
use std::str::Bytes;

use probe_host::error::{Error, Result};

use super::ast::ExprKind;
use super::{Dialect, excerpt};

pub(crate) const SECOND: u64 = 1_000_000_000;

pub(crate) fn nanoseconds_in(unit: &str) -> Option<u64> {
    Some(match unit {
        "ns" => 1,
        "us" => 1_000,
        "ms" => 1_000_000,
        "s" => SECOND,
        "m" | "min" => 60 * SECOND,
        "h" => 3600 * SECOND,
        "d" => 86_400 * SECOND,
        _ => return None,
    })
}

/// Reads `42`, `0x2a`, `052`, `1_000`, `4.2` or `10ms`. `1e6` is a float in C and an integer in a script.
pub(crate) fn number(text: &str, dialect: Dialect) -> Result<ExprKind> {
    let text = &text.replace('_', "");
    let scientific = text.split_once(['e', 'E']).and_then(|(digits, exponent)| {
        Some((digits.parse::<u64>().ok()?, exponent.parse::<u32>().ok()?))
    });
    if let (Some((digits, exponent)), Dialect::Script) = (scientific, dialect) {
        let value = 10u64.checked_pow(exponent).and_then(|scale| scale.checked_mul(digits));
        return value.map(ExprKind::long).ok_or_else(|| too_large(text));
    }
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    if let Some(nanoseconds) = nanoseconds_in(unit) {
        return duration(text, &text[..text.len() - unit.len()], nanoseconds);
    }
    let lower = text.to_ascii_lowercase();
    match lower.split_at_checked(2) {
        Some(("0x", digits)) => integer(text, digits, 16),
        Some(("0b", digits)) => integer(text, digits, 2),
        _ if lower.contains(['.', 'e']) => float(&lower).ok_or_else(|| no_number(text)),
        _ => integer(text, &lower, if lower.starts_with('0') { 8 } else { 10 }),
    }
}

/// The value of a text that a script would take for an integer literal.
pub(crate) fn script_integer(text: &str) -> Option<u64> {
    match number(text, Dialect::Script) {
        Ok(ExprKind::Integer { value, .. }) => Some(value),
        _ => None,
    }
}

fn no_number(text: &str) -> Error {
    Error::request(format!("`{}` is not a number", excerpt(text)))
        .hint("write 42, 0x2a, 052, 42ul, 4.2, or a duration in ns, us, ms, s, m, h or d")
}

fn too_large(text: &str) -> Error {
    Error::request(format!("`{}` doesn't fit in 64 bits", excerpt(text)))
}

fn integer(text: &str, body: &str, radix: u32) -> Result<ExprKind> {
    let suffix = body.trim_start_matches(|c: char| c.is_digit(radix));
    let digits = &body[..body.len() - suffix.len()];
    let (unsigned, long) = match suffix {
        _ if digits.is_empty() => return Err(no_number(text)),
        "" => (false, false),
        "u" => (true, false),
        "l" | "ll" => (false, true),
        "ul" | "lu" | "ull" | "llu" => (true, true),
        _ => return Err(no_number(text)),
    };
    let value = u64::from_str_radix(digits, radix).map_err(|_| too_large(text))?;
    let (bits, signed) = if !long && !unsigned && i32::try_from(value).is_ok() {
        (32, true)
    } else if !long && (unsigned || radix != 10) && u32::try_from(value).is_ok() {
        (32, false)
    } else {
        (64, !unsigned && i64::try_from(value).is_ok())
    };
    Ok(ExprKind::Integer { value, bits, signed })
}

fn float(text: &str) -> Option<ExprKind> {
    let value = match text.strip_suffix('f') {
        Some(digits) => digits.parse::<f32>().ok()?.into(),
        None => text.strip_suffix('l').unwrap_or(text).parse::<f64>().ok()?,
    };
    value.is_finite().then_some(ExprKind::Float(value))
}

/// Works in integers, so that `0.3s` is exact.
fn duration(text: &str, amount: &str, unit: u64) -> Result<ExprKind> {
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| no_number(text))?;
    let scale = u32::try_from(fraction.len()).ok().and_then(|len| 10u128.checked_pow(len));
    let (scaled, scale) =
        digits.checked_mul(unit.into()).zip(scale).ok_or_else(|| too_large(text))?;
    if !scaled.is_multiple_of(scale) {
        let message = format!("`{}` is not a whole number of nanoseconds", excerpt(text));
        return Err(Error::request(message));
    }
    let value = i64::try_from(scaled / scale).map_err(|_| too_large(text))?;
    Ok(ExprKind::Integer { value: value.cast_unsigned(), bits: 64, signed: true })
}

/// Reads a string or a character; `text` has both its quotes.
pub(crate) fn quoted(text: &str, dialect: Dialect) -> Result<ExprKind> {
    let bytes = unescape(&text[1..text.len() - 1])?;
    match bytes[..] {
        _ if text.starts_with('"') => Ok(ExprKind::String(bytes)),
        [byte] if dialect == Dialect::Script => Ok(ExprKind::long(byte.into())),
        [byte] => {
            let is_signed = probe_common::arch::Arch::HOST.has_signed_char();
            let value =
                if is_signed { i64::from(byte.cast_signed()).cast_unsigned() } else { byte.into() };
            Ok(ExprKind::Integer { value, bits: 32, signed: true })
        }
        _ => Err(Error::request("single quotes hold a character of one byte")
            .hint("a string goes in double quotes")),
    }
}

fn unescape(text: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut rest = text.bytes().peekable();
    while let Some(byte) = rest.next() {
        if byte != b'\\' {
            bytes.push(byte);
        } else if escape(&mut rest, &mut bytes).is_none() {
            return Err(Error::request("this holds an escape that C doesn't have")
                .hint(r"write \n, \t, \x1b, \033, \u00e9 and the like, or \\ for a backslash"));
        }
    }
    Ok(bytes)
}

fn escape(rest: &mut Peekable<Bytes<'_>>, bytes: &mut Vec<u8>) -> Option<()> {
    let byte = match digits(rest, 8, 3) {
        Some(octal) => octal.try_into().ok()?,
        None => match rest.next()? {
            b'a' => 7,
            b'b' => 8,
            b't' => b'\t',
            b'n' => b'\n',
            b'v' => 11,
            b'f' => 12,
            b'r' => b'\r',
            b'e' => 27,
            b'x' => digits(rest, 16, 2)?.try_into().ok()?,
            letter @ (b'u' | b'U') => {
                let c = char::from_u32(digits(rest, 16, if letter == b'u' { 4 } else { 8 })?)?;
                bytes.extend(c.encode_utf8(&mut [0; 4]).bytes());
                return Some(());
            }
            byte @ (b'\\' | b'\'' | b'"' | b'?') => byte,
            _ => return None,
        },
    };
    bytes.push(byte);
    Some(())
}

/// Takes from one to `most` digits.
fn digits(rest: &mut Peekable<Bytes<'_>>, radix: u32, most: usize) -> Option<u32> {
    let digit = || char::from(rest.next_if(|b| char::from(*b).is_digit(radix))?).to_digit(radix);
    std::iter::from_fn(digit).take(most).reduce(|value, digit| value * radix + digit)
}
