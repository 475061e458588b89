//! The evaluator: runs a plan's handlers in user space, on whatever [`Machine`] it is given.
//!
//! It does the work that a back end can't do in the kernel, and generated code is tested against it.

mod machine;
mod run;
mod tables;
#[cfg(test)]
mod tests;

pub use machine::{COMM_SIZE, Machine, MemoryMachine, ThreadState, padded_comm};
use tables::Generations;

use crate::plan::{Counter, Handler, Plan, Reset, Site, Snapshot, TableId};

/// A plan's tables and counters, and the means to run its handlers on them.
pub struct Evaluator<'a> {
    plan: &'a Plan,
    tables: Vec<Generations<'a>>,
    counters: [u64; Counter::ALL.len()],
    /// Kept from hit to hit, so that a hit allocates nothing.
    locals: Vec<u64>,
    buffers: Vec<Vec<u8>>,
    updates: Vec<(u64, u64)>,
}

impl<'a> Evaluator<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self {
            plan,
            tables: plan.tables.iter().map(Generations::new).collect(),
            counters: Default::default(),
            locals: Vec::new(),
            buffers: Vec::new(),
            updates: Vec::new(),
        }
    }

    /// Runs one site's handler for one hit. `emit` is given each record that it sends.
    pub fn run(&mut self, site: &Site, machine: &dyn Machine, emit: &mut dyn FnMut(&[u8])) {
        self.run_handler(self.plan.handler(site.handler), &site.constants, machine, emit);
    }

    /// The handler may be from another plan, as long as that has the same tables.
    pub fn run_handler(
        &mut self,
        handler: &Handler,
        constants: &[u64],
        machine: &dyn Machine,
        emit: &mut dyn FnMut(&[u8]),
    ) {
        self.locals.resize(self.locals.len().max(handler.locals as usize), 0);
        self.buffers.resize(self.buffers.len().max(handler.buffers.len()), Vec::new());
        for (buffer, size) in self.buffers.iter_mut().zip(&handler.buffers) {
            buffer.resize(*size as usize, 0);
        }
        let mut hit = run::Hit { state: self, constants, machine, emit };
        if matches!(hit.block(&handler.body), Err(run::Leave::Absent(_))) && handler.counts_hits() {
            self.count(Counter::Unexplained, 1);
        }
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.counters[counter as usize]
    }

    /// Enters in the books what happened outside the handlers.
    pub fn count(&mut self, counter: Counter, amount: u64) {
        let total = &mut self.counters[counter as usize];
        *total = total.wrapping_add(amount);
    }

    /// Makes those of the tables that rotate switch generations.
    pub fn rotate(&mut self, tables: &[TableId]) {
        tables.iter().for_each(|table| self.tables[table.index()].rotate());
    }

    /// Reads and resets a table; one that rotates, its old generation.
    pub fn take(&mut self, table: TableId, reset: Reset) -> Snapshot {
        self.tables[table.index()].take(reset)
    }

    /// Reads the generation of a table that handlers now fill.
    pub fn read(&self, table: TableId) -> Snapshot {
        self.tables[table.index()].current.snapshot()
    }
}
