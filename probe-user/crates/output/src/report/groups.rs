//! Events grouped by the fields of `--sort`. Only the groups are kept, never the events.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::hash::RandomState;
use std::mem;
use std::rc::Rc;

use indexmap::IndexMap;
use probe_common::aggregate::Kind;

use super::fields::{self, value_name};
use super::order::compare_each;
use super::records::Event;
use super::request::Order;
use super::values::Shapes;
use crate::{Figures, Group, Key, Leaf, Leaves, Row, Stacks, Table, Value};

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

/// A [`Key`] in less room, since a recording may have millions.
#[derive(PartialEq, Eq, Hash)]
struct GroupKey {
    values: Box<[Value<'static>]>,
    stacks: Option<Box<Stacks>>,
}

#[derive(Default)]
struct Tally {
    count: u64,
    leaves: Leaves,
}

pub(super) struct Groups {
    fields: Vec<String>,
    detail: Detail,
    tallies: IndexMap<GroupKey, Tally, RandomState>,
    /// Each list of names that a leaf has.
    leaf_names: HashSet<Rc<[String]>>,
    max_keys: usize,
    /// The events whose key was new when there were `max_keys` groups.
    pub(super) dropped: u64,
}

impl Groups {
    pub(super) fn new(fields: Vec<String>, detail: Detail, max_keys: usize) -> Self {
        let (tallies, leaf_names) = Default::default();
        Self { fields, detail, tallies, leaf_names, max_keys, dropped: 0 }
    }

    pub(super) fn add(&mut self, event: &Event, stacks: Stacks, shapes: &Shapes) {
        let field = |name: &String| fields::of_event(event, name, shapes).unwrap_or(Value::Unknown);
        let key = GroupKey {
            values: self.fields.iter().map(field).collect(),
            stacks: (self.detail == Detail::Stacks).then(|| Box::new(stacks)),
        };
        if self.tallies.len() >= self.max_keys && !self.tallies.contains_key(&key) {
            self.dropped += 1;
            return;
        }
        let tally = self.tallies.entry(key).or_default();
        tally.count += 1;
        if self.detail == Detail::Leaves {
            let is_other = |name: &str| !self.fields.iter().any(|it| value_name(it) == name);
            let others = event.values.iter().filter(|(name, _)| is_other(name));
            let (names, values) =
                others.map(|(name, json)| (name, shapes.value(name, json, event))).unzip();
            add_leaf(&mut tally.leaves, names, values, &mut self.leaf_names);
        }
    }

    pub(super) fn has_leaves(&self) -> bool {
        self.detail == Detail::Leaves
    }

    /// The groups to show, in order, and the events of the others. `top` keeps the first groups if
    /// `keeps_first`, and otherwise the largest.
    pub(super) fn arranged(
        &mut self,
        order: Order,
        top: Option<usize>,
        keeps_first: bool,
    ) -> (Vec<Group<'_>>, u64) {
        for Tally { leaves, .. } in self.tallies.values_mut() {
            leaves.listed.sort_by(|a, b| compare_each(&a.values, &b.values, order));
        }
        let mut groups = Vec::from_iter(self.tallies.iter().map(|(key, tally)| Group {
            key: &key.values,
            count: tally.count,
            leaves: &tally.leaves,
        }));
        let in_order = |a: &Group<'_>, b: &Group<'_>| compare_each(a.key, b.key, order);
        let mut omitted = 0;
        if let Some(top) = top.filter(|top| *top < groups.len()) {
            groups.select_nth_unstable_by(top, |a, b| match keeps_first {
                true => in_order(a, b),
                false => (Reverse(a.count), a.key).cmp(&(Reverse(b.count), b.key)),
            });
            omitted = groups.drain(top..).map(|group| group.count).sum();
        }
        groups.sort_unstable_by(in_order);
        (groups, omitted)
    }

    /// Takes the counts out, in the order of their keys.
    pub(super) fn take_rows(&mut self) -> Vec<Row> {
        let row = |(GroupKey { values, stacks }, Tally { count, .. })| {
            let key =
                Key { values: values.into(), stacks: stacks.map(|it| *it).unwrap_or_default() };
            Row { key, count, figures: Figures::None }
        };
        let mut rows: Vec<Row> = mem::take(&mut self.tallies).into_iter().map(row).collect();
        rows.sort_unstable_by(|left, right| left.key.cmp(&right.key));
        rows
    }

    /// The table of the counts, without its rows.
    pub(super) fn empty_table(&self, lost: u64) -> Table {
        Table {
            name: "count".to_owned(),
            kind: Some(Kind::Count),
            by: self.fields.iter().map(|name| name.trim_start_matches('$').to_owned()).collect(),
            lost,
            dropped: self.dropped,
            ..Table::default()
        }
    }
}

fn add_leaf(
    leaves: &mut Leaves,
    names: Vec<&String>,
    values: Vec<Value<'static>>,
    known_names: &mut HashSet<Rc<[String]>>,
) {
    let has_room = leaves.listed.len() < MOST_LEAVES;
    let is_it =
        |leaf: &&mut Leaf| *leaf.values == values && leaf.names.iter().eq(names.iter().copied());
    match leaves.listed.iter_mut().find(is_it) {
        Some(leaf) => leaf.count += 1,
        None if has_room => {
            let names: Rc<[String]> = names.into_iter().cloned().collect();
            let names = known_names.get(&names).cloned().unwrap_or(names);
            known_names.insert(names.clone());
            // Most groups have one leaf, and a `Vec` would make room for four.
            leaves.listed.reserve_exact(1);
            leaves.listed.push(Leaf { names, values: values.into(), count: 1 });
        }
        None => leaves.unlisted += 1,
    }
}
