//! Events grouped by the fields of `--sort`. Only the groups are kept, never the events.

use std::collections::{BTreeSet, HashMap};

use probe_common::aggregate::Kind;

use super::records::Event;
use super::values::{self, Shapes};
use crate::{Figures, Gloss, Key, Leaves, Named, Row, Stacks, Table, Value};

/// What every event has beside its values.
pub(super) const CONTEXT: [&str; 6] = ["comm", "pid", "tid", "uid", "cpu", "probe"];
/// How many different sets of other values a group lists.
const MOST_LEAVES: usize = 10;

/// What a group holds beside its key's values and its count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    None,
    Leaves,
    /// The stacks are part of the key.
    Stacks,
}

pub(super) struct Groups {
    fields: Vec<String>,
    detail: Detail,
    counts: HashMap<Key, u64>,
    pub(super) leaves: HashMap<Key, Leaves>,
    /// The names of all values so far.
    pub(super) names: BTreeSet<String>,
    pub(super) has_stacks: bool,
}

impl Groups {
    pub(super) fn new(fields: Vec<String>, detail: Detail) -> Self {
        let (counts, leaves, names) = Default::default();
        Self { fields, detail, counts, leaves, names, has_stacks: false }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub(super) fn add(&mut self, mut event: Event, shapes: &Shapes) {
        for name in event.values.keys() {
            if !self.names.contains(name) {
                self.names.insert(name.clone());
            }
        }
        let is_value = |name: &str| event.values.contains_key(name);
        let stacks = values::stacks(
            event.kstack.take(),
            event.ustack.take(),
            &event.status,
            event.stack_status.as_ref(),
            is_value,
        );
        self.has_stacks |= stacks != Stacks::default();
        let key = Key {
            values: self.fields.iter().map(|name| field(&event, name, shapes)).collect(),
            stacks: if self.detail == Detail::Stacks { stacks } else { Stacks::default() },
        };
        if self.detail == Detail::Leaves {
            let is_other = |name: &str| !self.fields.iter().any(|it| value_name(it) == name);
            let others = event.values.iter().filter(|(name, _)| is_other(name));
            let others =
                others.map(|(name, json)| (name.clone().into(), shapes.value(name, json, &event)));
            add_leaf(self.leaves.entry(key.clone()).or_default(), others.collect());
        }
        *self.counts.entry(key).or_default() += 1;
    }

    /// Takes the counts out, in the order of their keys.
    pub(super) fn take_table(&mut self, lost: u64) -> Table {
        let row = |(key, count)| Row { key, count, figures: Figures::None };
        let mut rows: Vec<Row> = self.counts.drain().map(row).collect();
        rows.sort_unstable_by(|left, right| left.key.cmp(&right.key));
        Table {
            name: "count".to_owned(),
            kind: Some(Kind::Count),
            by: self.fields.iter().map(|name| name.trim_start_matches('$').to_owned()).collect(),
            rows,
            lost,
            ..Table::default()
        }
    }
}

/// A recording names the value `$retval` as `retval`. But `$pid` and the like keep their `$`, so
/// that they never match a variable called `pid`.
pub(super) fn value_name(field: &str) -> &str {
    field.strip_prefix('$').filter(|bare| !CONTEXT.contains(bare)).unwrap_or(field)
}

fn field(event: &Event, name: &str, shapes: &Shapes) -> Value<'static> {
    if let Some(json) = event.values.get(value_name(name)) {
        return shapes.value(value_name(name), json, event);
    }
    let id = |id: Option<u32>| id.map(|id| Value::Integer(id.into(), Gloss::None));
    let value = match name.trim_start_matches('$') {
        "comm" => event.comm.clone().map(|comm| Value::Text(comm.into())),
        "probe" => Some(Value::Word(event.probe.clone().into())),
        "pid" => id(event.pid),
        "tid" => id(event.tid),
        "uid" => id(event.uid),
        "cpu" => id(event.cpu),
        _ => None,
    };
    value.unwrap_or(Value::Unknown)
}

fn add_leaf(leaves: &mut Leaves, values: Vec<Named<'static>>) {
    let has_room = leaves.listed.len() < MOST_LEAVES;
    match leaves.listed.iter_mut().find(|(listed, _)| *listed == values) {
        Some((_, count)) => *count += 1,
        None if has_room => leaves.listed.push((values, 1)),
        None => leaves.unlisted += 1,
    }
}
