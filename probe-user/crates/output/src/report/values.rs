//! From a recording's JSON back to values and stacks, and the order of values.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::rc::Rc;

use probe_common::Status;
use probe_common::stack::{Frame, Stack};
use serde_json::Value as Json;

use super::Order;
use super::records::{Event, Site};
use super::remarks::{Statuses, Subtree};
use crate::{Gloss, Stacks, Value};

/// The shape of each value by its name, which tells a string from a pointer or an enumerator.
#[derive(Default)]
pub(super) struct Shapes(HashMap<String, String>);

impl Shapes {
    pub(super) fn learn(&mut self, sites: &[Site]) {
        let values = sites.iter().flat_map(|site| &site.values);
        for value in values {
            let shape = self.0.entry(value.name.clone()).or_insert_with(|| value.shape.clone());
            if shape == "absent" {
                shape.clone_from(&value.shape);
            }
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(super) fn of(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub(super) fn value(&self, name: &str, json: &Json, event: &Event) -> Value<'static> {
        value(json, self.of(name), event.status.of(name), event.bytes.of(name))
    }
}

/// The parser bounds how deep this recurses.
pub(super) fn value(
    json: &Json,
    shape: &str,
    statuses: Subtree<'_, Status>,
    raw: Subtree<'_, String>,
) -> Value<'static> {
    let status = statuses.own().copied();
    let value = match json {
        Json::Null => return status.map_or(Value::Unknown, Value::Absent),
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => match (number.as_i128(), number.as_f64()) {
            (Some(integer), _) => Value::Integer(integer, Gloss::None),
            (None, float) => float.map_or(Value::Unknown, |it| Value::Double(it.to_bits())),
        },
        Json::String(text) => match raw.own().map(hex::decode) {
            // JSON has U+FFFD for the bytes that aren't UTF-8.
            Some(Ok(bytes)) if text.contains(char::REPLACEMENT_CHARACTER) => Value::RawText(bytes),
            _ => string(text, shape),
        },
        Json::Array(items) => {
            let item = |(index, item)| value(item, "", statuses.item(index), raw.item(index));
            Value::List(items.iter().enumerate().map(item).collect())
        }
        Json::Object(members) => {
            let member = |(name, member): (&String, _)| {
                (name.clone().into(), value(member, "", statuses.member(name), raw.member(name)))
            };
            Value::Struct(members.iter().map(member).collect())
        }
    };
    value.truncated_if(status == Some(Status::Truncated))
}

fn string(text: &str, shape: &str) -> Value<'static> {
    let hex = text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
    match (shape, hex.filter(|number| format!("{number:#x}") == text)) {
        ("string", _) | ("", None) => Value::Text(text.to_owned().into()),
        (_, Some(number)) => Value::Hex(number),
        ("float", _) if let Ok(number) = text.parse::<f64>() => Value::Double(number.to_bits()),
        _ => Value::Word(text.to_owned().into()),
    }
}

pub(super) fn stacks(
    kernel: Option<Vec<Rc<Frame>>>,
    user: Option<Vec<Rc<Frame>>>,
    statuses: &Statuses,
    stack_statuses: Option<&Statuses>,
    is_value: impl Fn(&str) -> bool,
) -> Stacks {
    let stack = |frames: Option<_>, name| {
        // A value may be named `kstack` too. Older recordings then have one status for both.
        let status = match stack_statuses.filter(|_| is_value(name)) {
            Some(own) => own.of(name).own().copied(),
            None => {
                statuses.of(name).own().copied().filter(|_| frames.is_some() || !is_value(name))
            }
        };
        (frames.is_some() || status.is_some())
            .then(|| Stack { frames: frames.unwrap_or_default(), status })
    };
    Stacks { kernel: stack(kernel, Stacks::KERNEL), user: stack(user, Stacks::USER) }
}

/// Absent values come last in either order.
pub(super) fn compare(left: &Value<'_>, right: &Value<'_>, order: Order) -> Ordering {
    let is_absent = |value: &Value<'_>| matches!(value, Value::Absent(_) | Value::Unknown);
    let natural = rank(left).cmp(&rank(right)).then_with(|| left.cmp(right));
    let directed = if order == Order::Desc { natural.reverse() } else { natural };
    is_absent(left).cmp(&is_absent(right)).then(directed)
}

pub(super) fn compare_each(left: &[Value<'_>], right: &[Value<'_>], order: Order) -> Ordering {
    let mut each = left.iter().zip(right).map(|(left, right)| compare(left, right, order));
    each.find(|ordering| ordering.is_ne()).unwrap_or_else(|| left.len().cmp(&right.len()))
}

/// What a value counts as in an order, whichever way it is spelled.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank<'a> {
    /// The nearest float, as bits that sort like it, and then the exact integer to break ties.
    Number(i64, i128),
    Text(&'a [u8]),
    Stack(&'a Stack),
    Parts(Vec<Rank<'a>>),
    Absent,
}

fn rank<'a>(value: &'a Value<'_>) -> Rank<'a> {
    let number = |float: f64, exact| {
        let magnitude = float.abs().to_bits().cast_signed();
        Rank::Number(if float < 0.0 { -magnitude } else { magnitude }, exact)
    };
    let integer = |exact: i128| number(exact as f64, exact);
    let float = |float: f64| number(float, float as i128);
    match value {
        Value::Integer(exact, _) | Value::Enumerator(exact, _) => integer(*exact),
        Value::Hex(exact) => integer((*exact).into()),
        Value::Bool(flag) => integer((*flag).into()),
        Value::Single(bits) => float(f32::from_bits(*bits).into()),
        Value::Double(bits) => float(f64::from_bits(*bits)),
        Value::Word(text) | Value::Text(text) | Value::Verbatim(text) => {
            Rank::Text(text.as_bytes())
        }
        Value::RawText(bytes) => Rank::Text(bytes),
        Value::Bytes(bytes) => Rank::Text(bytes),
        Value::Stack(stack) => Rank::Stack(stack),
        Value::List(items) | Value::Tuple(items) | Value::Map(items) => {
            Rank::Parts(items.iter().map(rank).collect())
        }
        Value::Struct(members) => Rank::Parts(members.iter().map(|(_, it)| rank(it)).collect()),
        Value::Variant(_, start) | Value::Object(_, start) | Value::Truncated(start) => rank(start),
        Value::Absent(_) | Value::Unknown => Rank::Absent,
    }
}
