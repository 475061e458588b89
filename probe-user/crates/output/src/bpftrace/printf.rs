//! `printf` and its relatives, which turn an action's arguments into text.

use probe_common::Status;
use probe_host::error::Result;
use probe_host::escape::harmless;
use probe_host::printf_format::{Conversion, Piece, parse};

use super::spell::{CUT, Spelled, separated};
use crate::value::Value;

/// As in C, a conversion without a length modifier takes an `int`.
const INT_BITS: u32 = 32;

/// The script's own text stays as it is; traced text can't steer a terminal.
pub fn printf(format: &str, arguments: &[Value<'_>]) -> Result<String> {
    fill(format, arguments, convert)
}

/// Like [`printf`], but strings stay as they are, since they name a file.
pub fn path(format: &str, arguments: &[Value<'_>]) -> Result<String> {
    fill(format, arguments, unescaped)
}

pub(super) fn unescaped(conversion: &Conversion, argument: &Value<'_>) -> String {
    match argument {
        Value::Text(text) | Value::Word(text) => {
            padded(conversion, shortened(conversion, text).to_owned())
        }
        _ => convert(conversion, argument),
    }
}

/// The strings of a list up to its null.
pub fn joined(list: &Value<'_>, separator: &str) -> String {
    let (items, is_cut) = match list {
        Value::Truncated(start) => (&**start, true),
        whole => (whole, false),
    };
    let Value::List(items) = items else { return Spelled(list).to_string() };
    let mut words = Vec::new();
    for item in items {
        match item {
            Value::Absent(Status::Null) => return separated(words, separator),
            // Whatever follows a bad pointer need not belong to the list.
            Value::Absent(_) => {
                return separated(words.iter().chain([&Spelled(item).to_string()]), separator);
            }
            _ => words.push(string(&Conversion::default(), item)),
        }
    }
    words.extend(is_cut.then(|| CUT.to_owned()));
    separated(words, separator)
}

fn fill(
    format: &str,
    arguments: &[Value<'_>],
    convert: impl Fn(&Conversion, &Value<'_>) -> String,
) -> Result<String> {
    let (mut text, mut arguments) = (String::new(), arguments.iter());
    for piece in parse(format)? {
        match piece {
            Piece::Text(own) => text.push_str(own),
            Piece::Conversion(conversion) => {
                let argument = arguments.next().unwrap_or(&Value::Absent(Status::Undefined));
                text.push_str(&convert(&conversion, argument));
            }
        }
    }
    Ok(text)
}

fn convert(conversion: &Conversion, argument: &Value<'_>) -> String {
    let text = match (conversion.letter, argument.number()) {
        ('s' | 'r', _) => string(conversion, argument),
        ('f', _) if let Value::Double(bits) = argument => {
            let (number, precision) = (f64::from_bits(*bits), conversion.precision.unwrap_or(6));
            let sign = if number.is_sign_negative() { Some('-') } else { conversion.plus };
            let (sign, zeros) =
                (String::from_iter(sign), conversion.pads_with_zeros && !conversion.aligns_left);
            let width = if zeros { conversion.width.saturating_sub(sign.len()) } else { 0 };
            format!("{sign}{:0width$.precision$}", number.abs())
        }
        ('c', Some(number)) => match number as u8 {
            byte @ ..0x80 => harmless(&char::from(byte).to_string()).into_owned(),
            byte => format!("\\x{byte:02x}"),
        },
        (_, Some(number)) => integer(conversion, number as u64),
        (_, None) => Spelled(argument).to_string(),
    };
    padded(conversion, text)
}

fn string(conversion: &Conversion, argument: &Value<'_>) -> String {
    match (argument, conversion.variant) {
        (Value::Text(text) | Value::Word(text), _) => {
            harmless(shortened(conversion, text)).into_owned()
        }
        (Value::RawText(bytes), _) => {
            harmless(shortened(conversion, &String::from_utf8_lossy(bytes))).into_owned()
        }
        (Value::Verbatim(text), _) => shortened(conversion, text).to_owned(),
        (Value::Bytes(bytes), Some('x')) => {
            bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect()
        }
        (Value::Bytes(bytes), Some(_)) => {
            separated(bytes.iter().map(|byte| format!("{byte:02x}")), " ")
        }
        (Value::Truncated(start), _) => {
            let marked = string(conversion, start) + CUT;
            shortened(conversion, &marked).to_owned()
        }
        (Value::Absent(_), _) => Spelled(argument).to_string(),
        _ => shortened(conversion, &Spelled(argument).to_string()).to_owned(),
    }
}

fn shortened<'a>(conversion: &Conversion, text: &'a str) -> &'a str {
    let end = conversion.precision.and_then(|most| text.char_indices().nth(most));
    end.and_then(|(end, _)| text.get(..end)).unwrap_or(text)
}

fn integer(conversion: &Conversion, bits: u64) -> String {
    let Conversion { letter, is_alternate, precision, .. } = *conversion;
    let spare = if letter == 'p' { 0 } else { 64 - conversion.bits.unwrap_or(INT_BITS) };
    let (unsigned, signed) = (bits << spare >> spare, (bits << spare).cast_signed() >> spare);
    let digits = match letter {
        _ if unsigned == 0 && precision == Some(0) => String::new(),
        'd' | 'i' => signed.unsigned_abs().to_string(),
        'o' => format!("{unsigned:o}"),
        'x' | 'p' => format!("{unsigned:x}"),
        'X' => format!("{unsigned:X}"),
        _ => unsigned.to_string(),
    };
    let digits = format!("{digits:0>0$}", precision.unwrap_or(0));
    let prefix = match letter {
        'd' | 'i' if signed < 0 => "-",
        'd' | 'i' if conversion.plus == Some('+') => "+",
        'd' | 'i' if conversion.plus.is_some() => " ",
        'o' if is_alternate && !digits.starts_with('0') => "0",
        'p' if unsigned != 0 => "0x",
        'x' if is_alternate && unsigned != 0 => "0x",
        'X' if is_alternate && unsigned != 0 => "0X",
        _ => "",
    };
    let fills = conversion.pads_with_zeros && !conversion.aligns_left && precision.is_none();
    let width = if fills { conversion.width.saturating_sub(prefix.len()) } else { 0 };
    format!("{prefix}{digits:0>width$}")
}

fn padded(conversion: &Conversion, text: String) -> String {
    match (conversion.width, conversion.aligns_left) {
        (0, _) => text,
        (width, true) => format!("{text:<width$}"),
        (width, false) => format!("{text:>width$}"),
    }
}
