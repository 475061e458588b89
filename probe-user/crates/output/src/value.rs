//! A decoded value. It borrows from its record and the plan, so that most need no allocation.

use std::borrow::Cow;

use probe_common::Status;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Value<'a> {
    Integer(i128, Gloss<'a>),
    Bool(bool),
    /// The bits of an `f32`, which has a shorter spelling than the `f64` that equals it.
    Single(u32),
    /// The bits of an `f64`.
    Double(u64),
    Hex(u64),
    /// A string that text shows bare: an enumerator, a symbol, an IP address.
    Word(Cow<'a, str>),
    /// A string of the traced program's.
    Text(Cow<'a, str>),
    /// One that isn't UTF-8. It keeps its bytes, so that different strings stay different keys.
    RawText(Vec<u8>),
    List(Vec<Value<'a>>),
    Struct(Vec<Named<'a>>),
    /// The start of something longer.
    Truncated(Box<Value<'a>>),
    Absent(Status),
    /// Absent from a recording, which gives no reason.
    Unknown,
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
    pub(super) fn string(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes)
            .map_or_else(|_| Self::RawText(bytes.to_vec()), |text| Self::Text(text.into()))
    }

    /// Adds the bytes of its strings that aren't UTF-8, each with a NUL after it.
    pub(super) fn collect_raw_text(&self, found: &mut Vec<u8>) {
        match self {
            Self::RawText(bytes) => found.extend(bytes.iter().chain(&[0])),
            Self::Truncated(start) => start.collect_raw_text(found),
            Self::List(items) => items.iter().for_each(|item| item.collect_raw_text(found)),
            Self::Struct(members) => members.iter().for_each(|(_, it)| it.collect_raw_text(found)),
            _ => {}
        }
    }

    fn has_raw_text(&self) -> bool {
        match self {
            Self::RawText(_) => true,
            Self::Truncated(start) => start.has_raw_text(),
            Self::List(items) => items.iter().any(Self::has_raw_text),
            Self::Struct(members) => members.iter().any(|(_, value)| value.has_raw_text()),
            _ => false,
        }
    }

    /// Adds its strings that aren't UTF-8 in hex, by the same paths as statuses.
    pub(super) fn collect_raw_hex(&self, path: &str, found: &mut Vec<(String, String)>) {
        match self {
            Self::RawText(bytes) => found.push((path.to_owned(), hex::encode(bytes))),
            Self::Truncated(start) => start.collect_raw_hex(path, found),
            Self::List(items) => {
                for (index, item) in items.iter().enumerate().filter(|(_, it)| it.has_raw_text()) {
                    item.collect_raw_hex(&format!("{path}[{index}]"), found);
                }
            }
            Self::Struct(members) => {
                for (name, value) in members.iter().filter(|(_, it)| it.has_raw_text()) {
                    value.collect_raw_hex(&format!("{path}.{name}"), found);
                }
            }
            _ => {}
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
    pub(crate) fn detached(&self) -> Value<'static> {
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
            Self::Bool(flag) => Value::Bool(*flag),
            Self::Single(bits) => Value::Single(*bits),
            Self::Double(bits) => Value::Double(*bits),
            Self::Hex(number) => Value::Hex(*number),
            Self::Word(word) => Value::Word(own(word)),
            Self::Text(text) => Value::Text(own(text)),
            Self::RawText(bytes) => Value::RawText(bytes.clone()),
            Self::List(items) => Value::List(items.iter().map(Value::detached).collect()),
            Self::Struct(members) => Value::Struct(
                members.iter().map(|(name, value)| (own(name), value.detached())).collect(),
            ),
            Self::Truncated(start) => Value::Truncated(Box::new(start.detached())),
            Self::Absent(status) => Value::Absent(*status),
            Self::Unknown => Value::Unknown,
        }
    }

    /// Whether it or a part of it has a status.
    fn has_status(&self) -> bool {
        match self {
            Self::Absent(_) | Self::Truncated(_) => true,
            Self::List(items) => items.iter().any(Self::has_status),
            Self::Struct(members) => members.iter().any(|(_, value)| value.has_status()),
            _ => false,
        }
    }

    /// Adds its own status and those of its parts, by paths such as `item.label` and `argv[2]`.
    pub(crate) fn collect_statuses(&self, path: &str, found: &mut Vec<(String, Status)>) {
        match self {
            Self::Absent(status) => found.push((path.to_owned(), *status)),
            Self::Truncated(start) => {
                found.push((path.to_owned(), Status::Truncated));
                start.collect_statuses(path, found);
            }
            Self::List(items) => {
                for (index, item) in items.iter().enumerate().filter(|(_, item)| item.has_status())
                {
                    item.collect_statuses(&format!("{path}[{index}]"), found);
                }
            }
            Self::Struct(members) => {
                for (name, value) in members.iter().filter(|(_, value)| value.has_status()) {
                    value.collect_statuses(&format!("{path}.{name}"), found);
                }
            }
            _ => {}
        }
    }
}

/// Spells the valid stretches of a string with `spell`, and each other byte as `\xe9`.
pub(super) fn escape_invalid(bytes: &[u8], spell: impl Fn(&str) -> String) -> String {
    let chunks = bytes.utf8_chunks();
    chunks.map(|it| format!("{}{}", spell(it.valid()), it.invalid().escape_ascii())).collect()
}
