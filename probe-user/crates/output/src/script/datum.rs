//! A script's value, and how it reads.

use std::fmt::{self, Display, Formatter, Write};

use probe_common::Status;
use probe_common::stack::{Frame, Stack};
use probe_host::escape::printable;

use crate::value::{Gloss, Value, escape_invalid};

/// Follows a string or a buffer that was cut.
pub(super) const CUT: &str = "..";
const FRAME_INDENT: &str = "        ";

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Datum {
    Integer(i128),
    Bool(bool),
    Pointer(u64),
    /// The bits of an `f64`.
    Float(u64),
    Enumerator(i128, String),
    Text(String),
    /// A string that isn't UTF-8.
    RawText(Vec<u8>),
    /// A text that the script itself has worded, so its escapes are meant.
    Own(String),
    Buffer(Vec<u8>),
    Stack(Stack),
    List(Vec<Datum>),
    Tuple(Vec<Datum>),
    Struct(Vec<(String, Datum)>),
    /// The start of something longer.
    Cut(Box<Datum>),
    Absent(Status),
}

impl Datum {
    pub(super) fn cut_if(self, is_cut: bool) -> Self {
        match self {
            Self::Cut(_) | Self::Absent(_) | Self::Stack(_) => self,
            _ if is_cut => Self::Cut(Box::new(self)),
            _ => self,
        }
    }

    pub fn number(&self) -> Option<i128> {
        match self {
            Self::Integer(number) | Self::Enumerator(number, _) => Some(*number),
            Self::Bool(flag) => Some((*flag).into()),
            Self::Pointer(address) => Some((*address).into()),
            _ => None,
        }
    }

    pub(super) fn to_stack(&self) -> Option<Stack> {
        match self {
            Self::Stack(stack) => Some(stack.clone()),
            Self::Absent(status) => Some(Stack { frames: Vec::new(), status: Some(*status) }),
            _ => None,
        }
    }

    /// The form that recordings take.
    pub(super) fn to_value(&self) -> Value<'static> {
        let word = |text: String| Value::Word(text.into());
        match self {
            Self::Integer(number) => Value::Integer(*number, Gloss::None),
            Self::Bool(flag) => Value::Bool(*flag),
            Self::Pointer(address) => Value::Hex(*address),
            Self::Float(bits) => Value::Double(*bits),
            Self::Enumerator(_, name) => word(name.clone()),
            Self::Text(text) | Self::Own(text) => Value::Text(text.clone().into()),
            Self::RawText(bytes) => Value::RawText(bytes.clone()),
            Self::Buffer(bytes) => word(hex::encode(bytes)),
            Self::Stack(stack) => {
                Value::List(stack.frames.iter().map(|frame| word(frame_name(frame))).collect())
                    .truncated_if(stack.status.is_some())
            }
            Self::List(items) | Self::Tuple(items) => {
                Value::List(items.iter().map(Self::to_value).collect())
            }
            Self::Struct(members) => Value::Struct(
                members.iter().map(|(name, it)| (name.clone().into(), it.to_value())).collect(),
            ),
            Self::Cut(start) => start.to_value().truncated_if(true),
            Self::Absent(status) => Value::Absent(*status),
        }
    }
}

impl From<Value<'_>> for Datum {
    fn from(value: Value<'_>) -> Self {
        match value {
            Value::Integer(number, _) => Self::Integer(number),
            Value::Bool(flag) => Self::Bool(flag),
            Value::Single(bits) => Self::Float(f64::from(f32::from_bits(bits)).to_bits()),
            Value::Double(bits) => Self::Float(bits),
            Value::Hex(address) => Self::Pointer(address),
            Value::Word(text) | Value::Text(text) => Self::Text(text.into_owned()),
            Value::RawText(bytes) => Self::RawText(bytes),
            Value::List(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Value::Struct(members) => Self::Struct(
                members.into_iter().map(|(name, it)| (name.into_owned(), it.into())).collect(),
            ),
            Value::Truncated(start) => Self::from(*start).cut_if(true),
            Value::Absent(status) => Self::Absent(status),
            Value::Unknown => Self::Absent(Status::Unsupported),
        }
    }
}

/// Nothing in it can steer a terminal or start a line, except that a stack has a line a frame.
impl Display for Datum {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(number) => write!(f, "{number}"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Pointer(address) => write!(f, "{address:#x}"),
            Self::Float(bits) => write!(f, "{:?}", f64::from_bits(*bits)),
            Self::Enumerator(_, text) | Self::Text(text) | Self::Own(text) => {
                f.write_str(&printable(text))
            }
            Self::RawText(bytes) => {
                f.write_str(&escape_invalid(bytes, |text| printable(text).into_owned()))
            }
            Self::Buffer(bytes) => bytes.iter().try_for_each(|byte| match byte {
                b' '..=b'~' => f.write_char((*byte).into()),
                _ => write!(f, "\\x{byte:02x}"),
            }),
            Self::Stack(stack) => {
                f.write_char('\n')?;
                for frame in &stack.frames {
                    writeln!(f, "{FRAME_INDENT}{}", printable(&frame_name(frame)))?;
                }
                stack.status.iter().try_for_each(|status| writeln!(f, "{FRAME_INDENT}<{status}>"))
            }
            Self::List(items) => write!(f, "[{}]", separated(items, ",")),
            Self::Tuple(items) => write!(f, "({})", separated(items, ", ")),
            Self::Struct(members) => {
                let members =
                    members.iter().map(|(name, it)| format!(".{} = {it}", printable(name)));
                write!(f, "{{ {} }}", separated(members, ", "))
            }
            Self::Cut(start) => write!(f, "{start}{CUT}"),
            Self::Absent(status) => write!(f, "<{status}>"),
        }
    }
}

pub(super) fn separated(parts: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    parts.into_iter().map(|part| part.to_string()).collect::<Vec<_>>().join(separator)
}

fn frame_name(frame: &Frame) -> String {
    match (&frame.function, &frame.offset, frame.address) {
        (Some(function), _, _) if frame.inlined => format!("{function} (inlined)"),
        (Some(function), Some(at), _) => format!("{function}{}+{}", at.suffix, at.bytes),
        (Some(function), None, _) => function.clone(),
        (None, _, Some(address)) => format!("{address:#x}"),
        (None, _, None) => "?".to_owned(),
    }
}
