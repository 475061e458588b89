//! Gathering sites into a plan in which nothing stands twice.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::{
    Anchor, AnchorId, BufferId, Handler, HandlerBuilder, HandlerId, LayoutId, Node, Plan, Scoping,
    Site, Stmt, Table, TableId, Trigger,
};
use crate::arch::Arch;
use crate::record::Layout;

/// Numbers things in the order in which they first come.
struct Numbering<T>(FxHashMap<T, usize>);

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Hash + Eq> Numbering<T> {
    fn of(&mut self, item: T) -> usize {
        let next = self.0.len();
        *self.0.entry(item).or_insert(next)
    }

    fn into_list(self) -> Vec<T> {
        let mut numbered: Vec<_> = self.0.into_iter().collect();
        numbered.sort_by_key(|(_, number)| *number);
        numbered.into_iter().map(|(item, _)| item).collect()
    }
}

#[derive(Default)]
pub struct PlanBuilder {
    plan: Plan,
    handlers: Numbering<Handler>,
    layouts: Numbering<Layout>,
    anchors: Numbering<Anchor>,
    labels: Numbering<String>,
    numbers_given: u64,
}

impl PlanBuilder {
    pub fn arch(&self) -> Arch {
        self.plan.arch
    }

    pub fn anchor(&mut self, anchor: Anchor) -> AnchorId {
        AnchorId::new(self.anchors.of(anchor))
    }

    /// One that no other caller gets.
    pub fn unique_number(&mut self) -> u64 {
        self.numbers_given += 1;
        self.numbers_given
    }

    pub fn label(&mut self, text: &str) -> u32 {
        self.labels.of(text.to_owned()) as u32
    }

    pub fn layout(&mut self, layout: Layout) -> LayoutId {
        LayoutId::new(self.layouts.of(layout))
    }

    /// The table of that name, made on first use. `finish` grows it to what its users need.
    pub fn table(&mut self, table: Table) -> TableId {
        TableId::new(
            self.plan.tables.iter().position(|known| known.name == table.name).unwrap_or_else(
                || {
                    self.plan.tables.push(table);
                    self.plan.tables.len() - 1
                },
            ),
        )
    }

    pub fn plan_mut(&mut self) -> &mut Plan {
        &mut self.plan
    }

    pub fn add_site(
        &mut self,
        trigger: Trigger,
        owner: u32,
        scoping: Scoping,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) {
        let (handler, constants) = builder.finish(body);
        let handler = HandlerId::new(self.handlers.of(handler));
        self.plan.sites.push(Site { trigger, handler, constants, owner, scoping });
    }

    pub fn finish(self) -> Plan {
        let mut plan = Plan {
            handlers: self.handlers.into_list(),
            layouts: self.layouts.into_list(),
            anchors: self.anchors.into_list(),
            labels: self.labels.into_list(),
            ..self.plan
        };
        // Sites of different types fill one table, whose rows must have room for the largest.
        let uses: Vec<Vec<TableUse>> = plan.handlers.iter().map(table_uses).collect();
        for (handler, uses) in plan.handlers.iter().zip(&uses) {
            for (table, key, value) in uses {
                let (table, size) =
                    (&mut plan.tables[table.index()], |buffer: &Option<BufferId>| {
                        buffer.map_or(0, |buffer| handler.buffers[buffer.index()])
                    });
                table.key_size = table.key_size.max(size(key));
                table.cells = table.cells.max(size(value) / 8);
            }
        }
        for (handler, uses) in plan.handlers.iter_mut().zip(&uses) {
            for (table, key, value) in uses {
                let table = &plan.tables[table.index()];
                for (buffer, size) in key
                    .zip(Some(table.key_size))
                    .into_iter()
                    .chain(value.zip(Some(table.value_size())))
                {
                    handler.buffers[buffer.index()] = size;
                }
            }
        }
        plan
    }
}

/// A table, with the buffers of a key and a value.
type TableUse = (TableId, Option<BufferId>, Option<BufferId>);

fn table_uses(handler: &Handler) -> Vec<TableUse> {
    let mut uses = Vec::new();
    handler.walk(&mut |node| {
        uses.extend(match node {
            Node::Stmt(Stmt::Lookup { table, key, value, .. }) => Some((*table, *key, *value)),
            Node::Stmt(Stmt::Store { table, key, value, .. }) => Some((*table, *key, Some(*value))),
            Node::Stmt(Stmt::ForEach { table, key, value, .. }) => {
                Some((*table, Some(*key), Some(*value)))
            }
            Node::Stmt(Stmt::Delete { table, key, .. }) => Some((*table, Some(*key), None)),
            Node::Stmt(Stmt::Accumulate { table, key, .. }) => Some((*table, *key, None)),
            _ => None,
        });
    });
    uses
}
