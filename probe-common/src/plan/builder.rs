//! Gathering sites into a plan in which nothing stands twice.

use super::{
    Anchor, AnchorId, BufferId, Handler, HandlerBuilder, HandlerId, LayoutId, Node, Plan, Scoping,
    Site, Stmt, Table, TableId, Trigger,
};
use crate::arch::Arch;
use crate::ordered::OrderedSet;
use crate::record::Layout;

#[derive(Default)]
pub struct PlanBuilder {
    plan: Plan,
    handlers: OrderedSet<Handler>,
    layouts: OrderedSet<Layout>,
    anchors: OrderedSet<Anchor>,
    labels: OrderedSet<String>,
    numbers_given: u64,
    /// For more sites of a run, how many anchors and labels that run has.
    inherited: Option<[usize; 2]>,
}

impl PlanBuilder {
    /// A builder for more sites of a run in progress. They can use its tables, anchors and labels,
    /// and no others.
    pub fn continuing(run: &Plan) -> Self {
        Self {
            plan: Plan { arch: run.arch, tables: run.tables.clone(), ..Plan::default() },
            anchors: run.anchors.iter().cloned().collect(),
            labels: run.labels.iter().cloned().collect(),
            inherited: Some([run.anchors.len(), run.labels.len()]),
            ..Self::default()
        }
    }

    /// A builder for sites that join a run with layouts and labels of their own. All that the run
    /// has keeps its id.
    pub fn extending(run: &Plan) -> Self {
        let layouts = run.layouts.iter().cloned().collect();
        Self { layouts, inherited: None, ..Self::continuing(run) }
    }

    /// Takes back the anchors and labels that the run in progress lacks, and tells if there were any.
    pub fn forget_additions(&mut self) -> bool {
        let Some([anchors, labels]) = self.inherited else { return false };
        let has_grown = self.anchors.len() > anchors || self.labels.len() > labels;
        self.anchors.truncate(anchors);
        self.labels.truncate(labels);
        has_grown
    }

    pub fn arch(&self) -> Arch {
        self.plan.arch
    }

    pub fn note_container_names(&mut self) {
        self.plan.names_containers = true;
    }

    pub fn anchor(&mut self, anchor: Anchor) -> AnchorId {
        AnchorId::new(self.anchors.insert_full(anchor).0)
    }

    /// One that no other caller gets.
    pub fn unique_number(&mut self) -> u64 {
        self.numbers_given += 1;
        self.numbers_given
    }

    pub fn label(&mut self, text: &str) -> u32 {
        self.labels.insert_full(text.to_owned()).0 as u32
    }

    pub fn layout(&mut self, layout: Layout) -> LayoutId {
        LayoutId::new(self.layouts.insert_full(layout).0)
    }

    /// The table of that name, made on first use. `finish` grows it to what its users need.
    pub fn table(&mut self, table: Table) -> TableId {
        let tables = &mut self.plan.tables;
        let known = tables.iter().position(|known| known.name == table.name);
        TableId::new(known.unwrap_or_else(|| {
            tables.push(table);
            tables.len() - 1
        }))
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
        let handler = HandlerId::new(self.handlers.insert_full(handler).0);
        self.plan.sites.push(Site { trigger, handler, constants, owner, scoping });
    }

    pub fn finish(self) -> Plan {
        let mut plan = Plan {
            handlers: self.handlers.into_iter().collect(),
            layouts: self.layouts.into_iter().collect(),
            anchors: self.anchors.into_iter().collect(),
            labels: self.labels.into_iter().collect(),
            ..self.plan
        };
        // Sites of different types fill one table, whose rows must have room for the largest.
        for handler in &plan.handlers {
            let size = |buffer: BufferId| handler.buffers[buffer.index()];
            for (table, [key, value]) in row_accesses(handler) {
                let table = &mut plan.tables[table.index()];
                table.key_size = table.key_size.max(key.map_or(0, size));
                table.cells = table.cells.max(value.map_or(0, size) / 8);
            }
        }
        for handler in &mut plan.handlers {
            for (table, buffers) in row_accesses(handler) {
                let table = &plan.tables[table.index()];
                for (buffer, size) in buffers.into_iter().zip([table.key_size, table.value_size()])
                {
                    if let Some(buffer) = buffer {
                        handler.buffers[buffer.index()] = size;
                    }
                }
            }
        }
        plan.choose_gathered();
        plan
    }
}

fn row_accesses(handler: &Handler) -> Vec<(TableId, [Option<BufferId>; 2])> {
    let mut accesses = Vec::new();
    handler.walk(&mut |node| {
        if let Node::Stmt(stmt) = node {
            accesses.extend(stmt.row_access());
        }
    });
    accesses
}
