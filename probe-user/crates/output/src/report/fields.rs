//! What options can name in a recording: the values of events, their context, and tables' keys.

use std::collections::BTreeSet;

use probe_host::error::Error;

use super::records::Event;
use super::values::Shapes;
use crate::{Gloss, Value};

/// What every event has beside its values.
pub(super) const CONTEXT: [&str; 7] = ["comm", "pid", "tid", "uid", "cpu", "probe", HOST];
pub(super) const HOST: &str = "host";

/// The names that an option may use.
pub struct Fields<'a> {
    pub(super) names: BTreeSet<&'a str>,
    pub(super) shapes: &'a Shapes,
    /// For messages: what has the fields, and the recordings that it is in.
    pub(super) holder: &'static str,
    pub(super) recordings: &'a str,
}

impl Fields<'_> {
    /// Whether the text is a field's name, or the expression that a field was traced with.
    pub fn has(&self, text: &str) -> bool {
        self.has_name(text) || self.shapes.names_for(text).any(|(_, name)| self.has_name(name))
    }

    pub(super) fn has_name(&self, name: &str) -> bool {
        self.names.contains(name) || self.names.contains(name.trim_start_matches('$'))
    }

    /// Whether the field is an enum, or might be.
    pub fn may_be_enum(&self, text: &str) -> bool {
        let is_context = CONTEXT.contains(&text.trim_start_matches('$')) && !self.shapes.has(text);
        !is_context && matches!(self.shapes.of(self.shapes.name_for(text)), "enum" | "")
    }

    pub fn lacks(&self, text: &str) -> Error {
        let Self { names, holder, recordings, .. } = self;
        let error = Error::request(format!("no {holder} in {recordings} has `{text}`"));
        let error = error.suggest(value_name(text), names);
        match Vec::from_iter(names.iter().copied()).join(", ") {
            names if names.is_empty() => {
                error.hint("record the tables with --by to give them keys")
            }
            names => error.hint(format!("its fields are {names}")),
        }
    }
}

/// A recording names the value `$retval` as `retval`. But `$pid` and the like keep their `$`, so
/// that they never match a variable called `pid`.
pub(super) fn value_name(field: &str) -> &str {
    field.strip_prefix('$').filter(|bare| !CONTEXT.contains(bare)).unwrap_or(field)
}

pub(super) fn of_event(event: &Event, text: &str, shapes: &Shapes) -> Option<Value<'static>> {
    let named = |name| Some(shapes.value(name, event.values.get(name)?, event));
    if let Some(value) = named(value_name(text)) {
        return Some(value);
    }
    let id = |id: Option<u32>| id.map(|id| Value::Integer(id.into(), Gloss::None));
    let value = match text.trim_start_matches('$') {
        "comm" => event.comm.clone().map(|comm| Value::Text(comm.into())),
        "probe" => Some(Value::Word(event.probe.clone().into())),
        "pid" => id(event.pid),
        "tid" => id(event.tid),
        "uid" => id(event.uid),
        "cpu" => id(event.cpu),
        HOST => Some(host(event.host.as_deref())),
        _ => return named(shapes.names_for(text).find(|(probe, _)| *probe == event.probe)?.1),
    };
    Some(value.unwrap_or(Value::Unknown))
}

/// `by` has the names of the key's parts.
pub(super) fn of_row(
    (by, key): (&[String], &[Value<'static>]),
    host_name: Option<&str>,
    text: &str,
    shapes: &Shapes,
) -> Option<Value<'static>> {
    let named = |name: &str| key.get(by.iter().position(|it| it == name)?).cloned();
    let bare = text.trim_start_matches('$');
    let traced = || shapes.names_for(text).find_map(|(_, name)| named(name));
    named(bare).or_else(traced).or_else(|| (bare == HOST).then(|| host(host_name)))
}

fn host(name: Option<&str>) -> Value<'static> {
    name.map_or(Value::Unknown, |name| Value::Text(name.to_owned().into()))
}
