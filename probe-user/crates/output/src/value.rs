//! A decoded value. It borrows from its record and the plan, so that most need no allocation.

use std::borrow::Cow;

use probe_common::Status;
use probe_common::stack::{Frame, Stack};

/// The derived order breaks ties between a table's rows, so the order of the variants shows.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Value<'a> {
    Integer(i128, Gloss<'a>),
    /// An enumerator that sorts by its number, and that `%d` can print.
    Enumerator(i128, Cow<'a, str>),
    Bool(bool),
    /// The bits of an `f32`, which has a shorter spelling than the `f64` that equals it.
    Single(u32),
    /// The bits of an `f64`.
    Double(u64),
    Hex(u64),
    /// A name that text shows without quotes: an enumerator, a symbol, an IP address.
    Word(Cow<'a, str>),
    /// Raw memory, which most formats show in hex.
    Bytes(Cow<'a, [u8]>),
    /// A string of the traced program's.
    Text(Cow<'a, str>),
    /// A string that isn't UTF-8. It keeps its bytes, so that different strings stay different keys.
    RawText(Vec<u8>),
    /// A string that the script itself has worded, so `printf` passes its escapes on.
    Verbatim(Cow<'a, str>),
    /// A stack within another value, or one more than an event or a row has room for.
    Stack(Stack),
    List(Vec<Value<'a>>),
    Tuple(Vec<Value<'a>>),
    Struct(Vec<Named<'a>>),
    /// Its entries, each a `List` of a key and a value.
    Map(Vec<Value<'a>>),
    /// An alternative with its content, such as `Some(7)`.
    Variant(Cow<'a, str>, Box<Value<'a>>),
    /// An object with the name of its dynamic type, which only text shows.
    Object(Cow<'a, str>, Box<Value<'a>>),
    /// The start of something longer.
    Truncated(Box<Value<'a>>),
    Absent(Status),
    /// Absent from a recording, which gives no reason.
    Unknown,
    /// A value with what it means. Only text shows that.
    Explained(Box<Value<'a>>, Remark),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Remark {
    /// In parentheses, after the value.
    After(String),
    Instead(String),
}

pub type Named<'a> = (Cow<'a, str>, Value<'a>);

/// What text adds to an integer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Gloss<'a> {
    None,
    Char,
    Duration,
    Name(Cow<'a, str>),
}

impl<'a> Value<'a> {
    /// A string of the traced program's.
    pub fn string(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes)
            .map_or_else(|_| Self::RawText(bytes.to_vec()), |text| Self::Text(text.into()))
    }

    /// A number as C writes it in base 8.
    pub fn octal(number: u64) -> Self {
        Self::Word(if number == 0 { "0".into() } else { format!("0{number:o}").into() })
    }

    /// The integer that it stands for, if it is one.
    pub fn number(&self) -> Option<i128> {
        match self {
            Self::Integer(number, _) | Self::Enumerator(number, _) => Some(*number),
            Self::Bool(flag) => Some((*flag).into()),
            Self::Explained(value, _) => value.number(),
            Self::Hex(number) => Some((*number).into()),
            _ => None,
        }
    }

    pub(crate) fn truncated_if(self, is_cut: bool) -> Self {
        if is_cut && !matches!(self, Self::Truncated(_) | Self::Absent(_)) {
            Self::Truncated(Box::new(self))
        } else {
            self
        }
    }

    /// A copy that outlives the record.
    pub fn detached(&self) -> Value<'static> {
        let own = |text: &str| Cow::Owned(text.to_owned());
        match self {
            Self::Integer(number, gloss) => Value::Integer(
                *number,
                match gloss {
                    Gloss::None => Gloss::None,
                    Gloss::Char => Gloss::Char,
                    Gloss::Duration => Gloss::Duration,
                    Gloss::Name(name) => Gloss::Name(own(name)),
                },
            ),
            Self::Enumerator(number, name) => Value::Enumerator(*number, own(name)),
            Self::Bool(flag) => Value::Bool(*flag),
            Self::Single(bits) => Value::Single(*bits),
            Self::Double(bits) => Value::Double(*bits),
            Self::Hex(number) => Value::Hex(*number),
            Self::Word(word) => Value::Word(own(word)),
            Self::Text(text) => Value::Text(own(text)),
            Self::RawText(bytes) => Value::RawText(bytes.clone()),
            Self::Bytes(bytes) => Value::Bytes(bytes.to_vec().into()),
            Self::Verbatim(text) => Value::Verbatim(own(text)),
            Self::Stack(stack) => Value::Stack(stack.clone()),
            Self::List(items) => Value::List(items.iter().map(Value::detached).collect()),
            Self::Tuple(items) => Value::Tuple(items.iter().map(Value::detached).collect()),
            Self::Struct(members) => Value::Struct(
                members.iter().map(|(name, value)| (own(name), value.detached())).collect(),
            ),
            Self::Map(entries) => Value::Map(entries.iter().map(Value::detached).collect()),
            Self::Variant(name, inner) => Value::Variant(own(name), Box::new(inner.detached())),
            Self::Object(name, inner) => Value::Object(own(name), Box::new(inner.detached())),
            Self::Truncated(start) => Value::Truncated(Box::new(start.detached())),
            Self::Absent(status) => Value::Absent(*status),
            Self::Unknown => Value::Unknown,
            Self::Explained(value, remark) => {
                Value::Explained(Box::new(value.detached()), remark.clone())
            }
        }
    }
}

/// What stands for a frame without a name, and for the frames that a stack has lost.
pub(crate) const UNKNOWN: &str = "[unknown]";
pub(crate) const TRUNCATED: &str = "[truncated]";

/// A frame's function, or else its module in brackets.
pub(crate) fn function_name(frame: &Frame) -> Cow<'_, str> {
    let function = frame.function.as_deref().filter(|name| !name.is_empty());
    let module = frame.module.as_deref().and_then(|path| path.rsplit('/').next());
    match (function, module.map(|name| name.trim_matches(['[', ']']))) {
        (Some(function), _) => function.into(),
        (None, None | Some("")) => UNKNOWN.into(),
        (None, Some(module)) => format!("[{module}]").into(),
    }
}

/// A frame in one word, as in `main+24`. The offset is decimal, as bpftrace prints it.
pub(crate) fn short_name(frame: &Frame) -> String {
    match (&frame.function, &frame.offset, frame.address) {
        (Some(function), _, _) if frame.inlined => format!("{function} (inlined)"),
        (Some(function), Some(at), _) => format!("{function}{}+{}", at.suffix, at.bytes),
        (Some(function), None, _) => function.clone(),
        (None, _, Some(address)) => format!("{address:#x}"),
        (None, _, None) => "?".to_owned(),
    }
}

/// Spells the valid stretches of a string with `spell`, and each other byte as `\xe9`.
pub(super) fn escape_invalid(bytes: &[u8], spell: impl Fn(&str) -> String) -> String {
    let chunks = bytes.utf8_chunks();
    chunks.map(|it| format!("{}{}", spell(it.valid()), it.invalid().escape_ascii())).collect()
}
