//! A call's path and its cause, as fields of its event.

use probe_common::path::{Cause, Position, Shortfall, Step};
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

use super::{Object, Remarks, push_after};
use crate::model::{Path, Stacks};
use crate::value::Named;

pub(super) fn push(out: &mut Vec<u8>, path: &Path) {
    push_after(out, r#","path":"#, &Steps(&path.steps));
    if let Some(status) = path.status {
        push_after(out, r#","path_status":"#, &status);
    }
    push_after(out, r#","path_function":"#, &path.function);
    push_after(out, r#","path_latency":"#, &path.latency);
    for (field, is_set) in [("path_failed", path.has_failed), ("path_is_chain", path.is_chain)] {
        if is_set {
            push_after(out, ",", &field);
            push_after(out, ":", &true);
        }
    }
    push_after(out, r#","probe_hits":"#, &path.probe_hits);
    push_after(out, r#","probe_time":"#, &path.probe_time);
    if let Some(cause) = &path.cause {
        push_after(out, r#","cause":"#, &JsonCause(cause));
    }
}

struct Steps<'a>(&'a [Step<Named<'static>>]);

/// A step, and whether steps are missing before it.
struct JsonStep<'a>(&'a Step<Named<'static>>, bool);

struct JsonCause<'a>(&'a Cause<Named<'static>>);

impl Serialize for Steps<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_gap = |step: &Step<_>| matches!(step, Step::Gap);
        let follows_gap = std::iter::once(false).chain(self.0.iter().map(is_gap));
        let steps = self.0.iter().zip(follows_gap).filter(|(step, _)| !is_gap(step));
        serializer.collect_seq(steps.map(|(step, follows_gap)| JsonStep(step, follows_gap)))
    }
}

impl Serialize for JsonStep<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        match self.0 {
            Step::Gap => {}
            Step::Line(position) => {
                map.serialize_entry("kind", "line")?;
                add_position(&mut map, position)?;
            }
            Step::Call(call) => {
                map.serialize_entry("kind", "call")?;
                add_position(&mut map, &call.position)?;
                let values = Vec::from_iter(call.arguments.iter().chain(&call.result).cloned());
                add_values(&mut map, &values, call.status)?;
                map.serialize_entry("time", &call.time)?;
                map.serialize_entry("latency", &call.latency)?;
                for (name, _) in [
                    ("failed", call.has_failed),
                    ("blamed", call.is_blamed),
                    ("inlined", call.is_inlined),
                ]
                .iter()
                .filter(|it| it.1)
                {
                    map.serialize_entry(name, &true)?;
                }
                map.serialize_entry("path", &Steps(&call.steps))?;
            }
        }
        if self.1 {
            map.serialize_entry("follows_gap", &true)?;
        }
        map.end()
    }
}

impl Serialize for JsonCause<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut map, cause) = (serializer.serialize_map(None)?, self.0);
        add_position(&mut map, &cause.position)?;
        map.serialize_entry("source", &cause.position.source)?;
        map.serialize_entry("instruction", &cause.instruction)?;
        add_values(&mut map, &cause.values, cause.status)?;
        map.end()
    }
}

fn add_position<M: SerializeMap>(map: &mut M, position: &Position) -> Result<(), M::Error> {
    map.serialize_entry("function", &position.function)?;
    map.serialize_entry("file", &position.file)?;
    map.serialize_entry("line", &position.line)
}

fn add_values<M: SerializeMap>(
    map: &mut M,
    values: &[Named<'_>],
    status: Option<Shortfall>,
) -> Result<(), M::Error> {
    map.serialize_entry("values", &Object(values))?;
    let remarks =
        Remarks::of(values.iter().map(|(name, value)| (name.as_ref(), value)), &Stacks::default());
    for (name, entries) in remarks.fields(["value_status", "value_bytes"]) {
        map.serialize_entry(name, &entries)?;
    }
    status.map_or(Ok(()), |status| map.serialize_entry("status", status.name()))
}
