//! A decoded value. It borrows from its record and the plan, so that most need no allocation.

use std::borrow::Cow;

use probe_common::Status;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Value<'a> {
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
    List(Vec<Value<'a>>),
    Struct(Vec<Named<'a>>),
    /// The start of something longer.
    Truncated(Box<Value<'a>>),
    Absent(Status),
    /// Absent from a recording, which gives no reason.
    Unknown,
}

pub(crate) type Named<'a> = (Cow<'a, str>, Value<'a>);

/// What text adds to an integer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Gloss<'a> {
    None,
    Char,
    Duration,
    Name(Cow<'a, str>),
}

impl Value<'_> {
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
