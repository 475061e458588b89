//! A row's key as labels. Whatever a traced program puts in a key stays within its quotes.

use probe_common::aggregate::Aggregate;
use probe_common::plan::Plan;
use probe_common::record::Shape;
use probe_common::script::Rendering;
use probe_common::stack::Stack;
use probe_host::escape::harmless;

use super::names;
use crate::rows::stack_positions;
use crate::value::{Gloss, escape_invalid, short_name};
use crate::{Key, Stacks, Value, text};

/// In bytes. Each of a row's series repeats its labels.
const LONGEST_VALUE: usize = 1024;
/// The label for an assigned value that is no number.
pub(super) const VALUE: &str = "value";

/// The names of the labels of one aggregate's keys, apart from its stacks.
pub(super) struct Labels(Vec<String>);

/// A script's keys have no names, but dashboards expect these three by theirs.
fn container_word(aggregate: &Aggregate, index: usize) -> Option<&'static str> {
    match aggregate.key.as_ref()?.get(index)?.shape {
        Shape::Rendered(Rendering::Container(part)) => Some(part.word()),
        _ => None,
    }
}

impl Labels {
    pub(super) fn new(plan: &Plan, aggregate: &Aggregate) -> Self {
        let stacks = stack_positions(plan, aggregate);
        let is_value = |(index, _): &(usize, _)| stacks.iter().all(|(at, _)| at != index);
        let keys = aggregate.by.iter().map(String::as_str).enumerate().filter(is_value);
        let mut reserved = vec!["le", "quantile", Stacks::KERNEL, Stacks::USER];
        reserved.extend(aggregate.measure().is_none().then_some(VALUE));
        Self(names::of_labels(
            keys.map(|(index, key)| container_word(aggregate, index).unwrap_or(key)),
            &reserved,
        ))
    }

    /// The labels, joined by commas. Two keys can give the same.
    pub(super) fn of(&self, key: &Key) -> String {
        let values = self.0.iter().zip(&key.values).map(|(name, it)| label(name, &spell(it)));
        let stacks = key.stacks.named().map(|(name, stack)| label(name, &spell_stack(stack)));
        Vec::from_iter(values.chain(stacks)).join(",")
    }
}

pub(super) fn label(name: &str, value: &str) -> String {
    let end = value.floor_char_boundary(LONGEST_VALUE);
    let rest = if end < value.len() { "..." } else { "" };
    format!("{name}=\"{}{rest}\"", escaped(&value[..end]).replace('"', "\\\""))
}

/// The format has escapes only for these two and the quote. Other control characters are spelled out.
pub(super) fn escaped(text: &str) -> String {
    harmless(text).replace('\\', r"\\").replace('\n', r"\n")
}

/// A string has no quotes and a number no gloss, so that a query can match them.
pub(super) fn spell(value: &Value<'_>) -> String {
    match value {
        Value::Text(text) | Value::Verbatim(text) => text.to_string(),
        Value::RawText(bytes) => escape_invalid(bytes, str::to_owned),
        Value::Integer(number, Gloss::Duration) => (*number as f64 / 1e9).to_string(),
        Value::Integer(number, _) => number.to_string(),
        Value::Explained(value, _) => spell(value),
        Value::Truncated(start) => spell(start) + "...",
        Value::Stack(stack) => spell_stack(stack),
        other => text::key(other),
    }
}

/// The functions, innermost first, so that a cut takes the outer ones.
fn spell_stack(stack: &Stack) -> String {
    let frames =
        stack.frames.iter().map(|it| it.function.clone().unwrap_or_else(|| short_name(it)));
    Vec::from_iter(frames.chain(stack.status.map(|status| format!("<{status}>")))).join(";")
}
