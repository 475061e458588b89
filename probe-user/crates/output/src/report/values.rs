//! From a recording's JSON back to values and stacks.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use probe_common::Status;
use probe_common::site_info::SiteInfo;
use probe_common::stack::{Frame, Stack};
use serde_json::Value as Json;

use super::fields::value_name;
use super::records::Event;
use super::remarks::{Statuses, Subtree};
use crate::{Gloss, Stacks, Value};

/// What the sites say of the values.
#[derive(Default)]
pub(super) struct Shapes {
    /// The shape of each value by its name, which tells a string from a pointer or an enumerator.
    by_name: HashMap<String, String>,
    /// For each expression, the probes that traced it, each with its name for the value.
    traced: HashMap<String, BTreeSet<(String, String)>>,
    durations: HashSet<String>,
    /// The probes that events can come from.
    pub(super) probes: HashSet<String>,
}

/// An expression without its spaces and its outer parentheses.
fn condensed(expr: &str) -> String {
    expr.trim_matches(['(', ')']).split_whitespace().collect()
}

impl Shapes {
    pub(super) fn learn(&mut self, sites: &[SiteInfo]) {
        for site in sites {
            self.probes.extend(site.role.is_none().then(|| site.probe.clone()));
            for value in &site.values {
                let name = || value.name.clone();
                let shape = self.by_name.entry(name()).or_insert_with(|| value.shape.to_owned());
                if shape == "absent" {
                    value.shape.clone_into(shape);
                }
                let names = self.traced.entry(condensed(&value.expr)).or_default();
                names.insert((site.probe.clone(), name()));
                self.durations.extend((value.unit == Some("ns") || value.is_latency()).then(name));
            }
        }
    }

    /// The probes that traced an expression, each with its name for the value.
    pub(super) fn names_for(&self, expr: &str) -> impl Iterator<Item = (&str, &str)> + use<'_> {
        let names = self.traced.get(&condensed(expr)).into_iter().flatten();
        names.map(|(probe, name)| (probe.as_str(), name.as_str()))
    }

    /// The name of a value that is given by its name or by its expression.
    pub(super) fn name_for<'a>(&'a self, text: &'a str) -> &'a str {
        let traced = || self.names_for(text).next().map(|(_, name)| name);
        Some(value_name(text)).filter(|name| self.has(name)).or_else(traced).unwrap_or(text)
    }

    pub(super) fn is_duration(&self, text: &str) -> bool {
        self.durations.contains(self.name_for(text))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.by_name.keys()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub(super) fn of(&self, name: &str) -> &str {
        self.by_name.get(name).map_or("", String::as_str)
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

pub(super) fn take_stacks(event: &mut Event) -> Stacks {
    let (kernel, user) = (event.kstack.take(), event.ustack.take());
    let is_value = |name: &str| event.values.contains_key(name);
    stacks(kernel, user, &event.status, event.stack_status.as_ref(), is_value)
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
        (frames.is_some() || status.is_some()).then(|| Stack {
            frames: frames.unwrap_or_default(),
            status,
            ..Stack::default()
        })
    };
    Stacks { kernel: stack(kernel, Stacks::KERNEL), user: stack(user, Stacks::USER) }
}
