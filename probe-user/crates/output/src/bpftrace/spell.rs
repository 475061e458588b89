//! How bpftrace spells a value.

use std::fmt::{self, Display, Formatter, Write};

use probe_common::stack::{Frame, StackMode};
use probe_host::escape::printable;

use crate::value::{Value, escape_invalid, short_name};

/// Follows a string or a buffer that was cut.
pub(super) const CUT: &str = "..";
const FRAME_INDENT: &str = "        ";

/// Nothing in its text can steer a terminal or start a line, except that a stack has a line a frame.
pub(super) struct Spelled<'a>(pub(super) &'a Value<'a>);

impl Display for Spelled<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            Value::Integer(number, _) => write!(f, "{number}"),
            Value::Bool(flag) => write!(f, "{flag}"),
            Value::Hex(number) => write!(f, "{number:#x}"),
            Value::Single(bits) => write!(f, "{:?}", f32::from_bits(*bits)),
            Value::Double(bits) => write!(f, "{:?}", f64::from_bits(*bits)),
            Value::Enumerator(_, text)
            | Value::Word(text)
            | Value::Text(text)
            | Value::Verbatim(text) => f.write_str(&printable(text)),
            Value::RawText(bytes) => {
                f.write_str(&escape_invalid(bytes, |text| printable(text).into_owned()))
            }
            Value::Bytes(bytes) => bytes.iter().try_for_each(|byte| match byte {
                b' '..=b'~' => f.write_char((*byte).into()),
                _ => write!(f, "\\x{byte:02x}"),
            }),
            Value::Stack(stack) => {
                f.write_char('\n')?;
                for line in stack.frames.iter().filter_map(|it| frame_line(it, stack.mode)) {
                    writeln!(f, "{}", printable(&line))?;
                }
                stack.status.iter().try_for_each(|status| writeln!(f, "{FRAME_INDENT}<{status}>"))
            }
            Value::List(items) | Value::Map(items) => {
                write!(f, "[{}]", separated(items.iter().map(Spelled), ","))
            }
            Value::Tuple(items) => write!(f, "({})", separated(items.iter().map(Spelled), ", ")),
            Value::Struct(members) => {
                let members = members
                    .iter()
                    .map(|(name, it)| format!(".{} = {}", printable(name), Spelled(it)));
                write!(f, "{{ {} }}", separated(members, ", "))
            }
            Value::Variant(name, content) | Value::Object(name, content) => match **content {
                Value::Struct(_) | Value::Tuple(_) => {
                    write!(f, "{}{}", printable(name), Spelled(content))
                }
                _ => write!(f, "{}({})", printable(name), Spelled(content)),
            },
            Value::Truncated(start) => write!(f, "{}{CUT}", Spelled(start)),
            Value::Absent(status) => write!(f, "<{status}>"),
            Value::Unknown => f.write_char('?'),
            Value::Explained(value, _) => Spelled(value).fmt(f),
        }
    }
}

/// `None` for a frame that the mode leaves out.
fn frame_line(frame: &Frame, mode: StackMode) -> Option<String> {
    let (name, address) = (short_name(frame), frame.address.unwrap_or(0));
    Some(match mode {
        StackMode::Lines if let Some((file, line)) = frame.file.as_ref().zip(frame.line) => {
            match frame.function.as_ref().filter(|_| frame.inlined) {
                Some(function) => format!("{FRAME_INDENT}[inlined] {function}@{file}:{line}"),
                None => format!("{FRAME_INDENT}{name}@{file}:{line}"),
            }
        }
        StackMode::Perf => match frame.module.as_ref().filter(|_| !frame.inlined) {
            Some(module) => format!("{FRAME_INDENT}{address:x} {name} ({module})"),
            None => format!("{FRAME_INDENT}{address:x} {name}"),
        },
        StackMode::Raw if frame.inlined => return None,
        StackMode::Raw => format!("{address:x}"),
        StackMode::Names | StackMode::Lines => format!("{FRAME_INDENT}{name}"),
    })
}

pub(super) fn separated(parts: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    parts.into_iter().map(|part| part.to_string()).collect::<Vec<_>>().join(separator)
}
