//! Finding, changing and folding the rows of tables.

use probe_common::plan::Width::{W32, W64};
use probe_common::plan::{BufferId, Expr, Fold, LocalId, Node, TableId, Tally, Update};

use super::{Lowering, Temporary};
use crate::asm::Reg::{R0, R1, R2, R3, R4, R5};
use crate::asm::{Alu, Cond, Helper, Insn, Label, Near, Reg};
use crate::frame::{Fixed, Memory};
use crate::maps::{Books, Control, DIGEST_SIZE, MapId};

const ANY: i32 = 0;
const ONLY_IF_NEW: i32 = 1;
/// Each failed exchange means that another CPU has raised the maximum meanwhile.
const MAX_TRIES: i32 = 64;
/// For each half of a digest: an odd multiplier, and a shift.
const DIGEST_MIXERS: [(u64, i32); 2] = [(0x9e37_79b9_7f4a_7c15, 32), (0xd6e8_feb8_6659_fd93, 29)];
/// The row that a lookup leaves in `r0`.
const ROW: Memory = Memory { base: R0, offset: 0 };

/// A key as the map takes it.
#[derive(Clone, Copy)]
struct Key {
    table: TableId,
    memory: Memory,
    size: u32,
    /// The whole key, where the map takes only its digest.
    original: Option<Memory>,
}

/// An input of an update: evaluated already, or so simple that it can wait.
#[derive(Clone, Copy)]
enum Input<'a> {
    Kept(Temporary),
    Simple(&'a Expr),
}

impl Lowering<'_> {
    fn key(&mut self, table: TableId, buffer: Option<BufferId>) -> Key {
        let size = self.shared.plan.table(table).key_size;
        let word = Fixed::WORD.into();
        match buffer.filter(|_| size > 0).map(|buffer| self.frame.buffer(buffer)) {
            Some(memory) if self.shared.tables[table.index()].digests => {
                self.digest(memory, size);
                Key { table, memory: word, size: DIGEST_SIZE, original: Some(memory) }
            }
            Some(memory) => Key { table, memory, size, original: None },
            None => {
                self.asm.store(W32, Fixed::WORD, 0);
                Key { table, memory: word, size: 4, original: None }
            }
        }
    }

    /// Writes to [`Fixed::WORD`].
    fn digest(&mut self, key: Memory, size: u32) {
        for (half, (multiplier, shift)) in (0..).zip(DIGEST_MIXERS) {
            self.asm.constant(R2, multiplier);
            self.asm.mov(R0, R2);
            for offset in (0..size).step_by(8) {
                self.load(W64, R1, key.plus(offset));
                self.asm.alu(Alu::Xor, R0, R1);
                self.asm.alu(Alu::Mul, R0, R2);
                self.asm.mov(R1, R0);
                self.asm.alu(Alu::Shr, R1, shift);
                self.asm.alu(Alu::Xor, R0, R1);
            }
            self.store(W64, Memory::from(Fixed::WORD).plus(8 * half), R0);
        }
    }

    /// 0 or 1, for a table that rotates.
    pub(super) fn generation(&mut self, to: Reg, table: TableId) {
        self.asm.load(W64, to, Fixed::GENERATION);
        let bit = Control::generation_bit(self.shared.plan, table);
        if bit > 0 {
            self.asm.alu(Alu::Shr, to, bit.cast_signed());
        }
        self.asm.alu(Alu::And, to, 1);
    }

    /// Calls a helper on the table's current generation. Leaves `r3` and `r4` for it.
    fn call_with_key(&mut self, helper: Helper, key: Key) {
        self.asm.push(Insn::Map(R1, MapId::Table(key.table, 0)));
        if self.shared.plan.table(key.table).rotates {
            let chosen = self.asm.label();
            self.generation(R2, key.table);
            self.asm.branch(Cond::Eq, R2, 0, chosen);
            self.asm.push(Insn::Map(R1, MapId::Table(key.table, 1)));
            self.asm.bind(chosen);
        }
        self.input(R2, key.memory, key.size);
        self.asm.call(helper);
    }

    /// Leaves the key's row in `r0`, adding it as zeros if it is new. With no room for it, tallies
    /// a drop and goes on at `dropped`.
    fn find_or_add(&mut self, key: Key, dropped: Label) {
        let table = self.shared.plan.table(key.table);
        let (found, full) = (self.asm.label(), self.asm.label());
        self.call_with_key(Helper::MapLookupElem, key);
        self.asm.branch(Cond::Ne, R0, 0, found);
        if table.key_size > 0 {
            // Another CPU may add the key first, so only the second lookup tells.
            self.asm.push(Insn::Control(R3, Control::ZEROS));
            self.asm.mov(R4, ONLY_IF_NEW);
            self.call_with_key(Helper::MapUpdateElem, key);
            self.call_with_key(Helper::MapLookupElem, key);
            self.asm.branch(Cond::Eq, R0, 0, full);
            if let Some(original) = key.original {
                self.scoped(|this| {
                    let row = this.keep(R0);
                    this.copy(ROW.plus(table.value_size().max(8)), original, table.key_size);
                    this.recall(R0, row);
                });
            }
            self.asm.jump(found);
        }
        self.asm.bind(full);
        self.tally(key.table, Tally::Dropped);
        self.asm.jump(dropped);
        self.asm.bind(found);
    }

    pub(super) fn tally(&mut self, table: TableId, tally: Tally) {
        let word = Books::tally(table, tally, 0);
        if self.shared.plan.table(table).rotates {
            self.generation(R0, table);
            self.count_in_generation(word);
        } else {
            self.add_to_books(word, 1);
        }
    }

    pub(super) fn lookup(
        &mut self,
        table: TableId,
        key: Option<BufferId>,
        value: Option<BufferId>,
        found: LocalId,
    ) {
        let end = self.asm.label();
        let key = self.key(table, key);
        self.call_with_key(Helper::MapLookupElem, key);
        self.set_constant(found, 0);
        self.asm.branch(Cond::Eq, R0, 0, end);
        if let Some(value) = value {
            self.copy(self.frame.buffer(value), ROW, self.shared.plan.table(table).value_size());
        }
        self.set_constant(found, 1);
        self.asm.bind(end);
    }

    pub(super) fn store_row(
        &mut self,
        table: TableId,
        key: Option<BufferId>,
        value: BufferId,
        stored: Option<LocalId>,
    ) {
        let (dropped, done, end) = (self.asm.label(), self.asm.label(), self.asm.label());
        let (key, size) = (self.key(table, key), self.frame.size(value));
        let value = self.frame.buffer(value);
        if key.original.is_some() {
            self.find_or_add(key, dropped);
            self.copy(ROW, value, size);
            self.asm.jump(done);
        } else {
            self.input(R3, value, size);
            self.asm.mov(R4, ANY);
            self.call_with_key(Helper::MapUpdateElem, key);
            self.asm.branch(Cond::Eq, R0, 0, done);
            self.tally(table, Tally::Dropped);
        }
        self.asm.bind(dropped);
        if let Some(stored) = stored {
            self.set_constant(stored, 0);
            self.asm.jump(end);
        }
        self.asm.bind(done);
        stored.into_iter().for_each(|stored| self.set_constant(stored, 1));
        self.asm.bind(end);
    }

    pub(super) fn delete(&mut self, table: TableId, key: BufferId, found: Option<LocalId>) {
        let key = self.key(table, Some(key));
        self.call_with_key(Helper::MapDeleteElem, key);
        if let Some(found) = found {
            self.truth_of(Cond::Eq, R0, 0);
            self.set(found, R0);
        }
    }

    pub(super) fn accumulate(&mut self, id: TableId, key: Option<BufferId>, updates: &[Update]) {
        let table = self.shared.plan.table(id);
        self.asm.note(format!("add to {}", table.name));
        let mut exprs = updates.iter().flat_map(|update| [&update.cell, &update.value]);
        let sets_locals =
            exprs.any(|expr| Node::Expr(expr).any(|node| matches!(node, Node::Stmt(_))));
        let end = self.asm.label();
        self.scoped(|this| {
            let mut prepare = |expr| match expr {
                &Expr::Const(_) | &Expr::SiteConstant(_) => Input::Simple(expr),
                &Expr::Local(_) if !sets_locals => Input::Simple(expr),
                _ => {
                    this.value(R0, expr);
                    Input::Kept(this.keep(R0))
                }
            };
            let inputs: Vec<_> =
                updates.iter().map(|u| (prepare(&u.cell), u.fold, prepare(&u.value))).collect();
            let key = this.key(id, key);
            this.find_or_add(key, end);
            this.asm.mov(R5, R0);
            for (cell, fold, value) in inputs {
                this.fold(cell, table.cells, fold, value);
            }
        });
        self.asm.bind(end);
    }

    fn fetch(&mut self, to: Reg, input: Input<'_>) {
        match input {
            Input::Kept(temporary) => self.recall(to, temporary),
            Input::Simple(expr) => self.value(to, expr),
        }
    }

    /// Folds a value into a cell of the row at `r5`.
    fn fold(&mut self, cell: Input<'_>, cells: u32, fold: Fold, value: Input<'_>) {
        let end = self.asm.label();
        let cell = match cell {
            Input::Simple(Expr::Const(cell)) if *cell >= cells.into() => return,
            Input::Simple(Expr::Const(cell)) => {
                self.reach(Memory { base: R5, offset: 0 }.plus(8 * *cell as u32), R4)
            }
            _ => {
                self.fetch(R4, cell);
                self.asm.branch(Cond::Ge, R4, cells.cast_signed(), end);
                self.asm.alu(Alu::Shl, R4, 3);
                self.asm.alu(Alu::Add, R4, R5);
                Near(R4, 0)
            }
        };
        self.fetch(R1, value);
        match fold {
            Fold::Add => self.asm.push(Insn::AtomicAdd(cell, R1)),
            Fold::Max => self.raise(cell, end),
        }
        self.asm.bind(end);
    }

    /// Raises a cell to `r1`.
    fn raise(&mut self, cell: Near, end: Label) {
        if !self.shared.target.features.atomics {
            // The row is this CPU's own, and such kernels don't preempt a handler.
            self.asm.load(W64, R0, cell);
            self.asm.branch(Cond::Ge, R0, R1, end);
            return self.asm.store(W64, cell, R1);
        }
        self.asm.mov(R2, 0);
        let again = self.asm.here();
        self.asm.load(W64, R0, cell);
        self.asm.branch(Cond::Ge, R0, R1, end);
        self.asm.push(Insn::CompareExchange(cell, R1));
        self.asm.alu(Alu::Add, R2, 1);
        self.asm.branch(Cond::Lt, R2, MAX_TRIES, again);
    }
}
