//! Random handlers that use every statement and expression whose result can be foreseen.

use std::hash::{BuildHasher, Hash};

use probe_common::Status;
use probe_common::plan::{
    BinaryOp, BufferId, BufferRange, Counter, Expr, Fold, Handler, HandlerBuilder, HandlerId,
    LocalId, Place, Plan, Scoping, Site, Space, Stmt, Table, TableId, Tally, Trigger, UnaryOp,
    Update, Width,
};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustc_hash::FxBuildHasher;

/// How much of the test's memory handlers may read.
pub const MEMORY_SIZE: u64 = 2048;
const CELLS: u32 = 3;
const SUMS: TableId = TableId(0);
const TOTAL: TableId = TableId(1);
const ROWS: TableId = TableId(2);
const WIDE: TableId = TableId(3);
const WIDE_KEY: u32 = 520;

fn tables() -> Vec<Table> {
    let table = |key_size, max_cells: &[u32], rotates| Table {
        name: "random".into(),
        key_size,
        cells: CELLS,
        max_cells: max_cells.to_vec(),
        max_keys: 5,
        evicts: false,
        rotates,
    };
    vec![
        table(8, &[2], true),
        table(0, &[2], false),
        table(8, &[], false),
        table(WIDE_KEY, &[], false),
    ]
}

struct Generator {
    rng: TestRng,
    builder: HandlerBuilder,
    /// The address of the memory that can be read.
    memory: u64,
    callbacks: bool,
    variables: Vec<LocalId>,
    /// The variables, and the other locals that are set at this place.
    readable: Vec<LocalId>,
    buffers: Vec<BufferRange>,
    loops: u32,
}

impl Generator {
    fn handler(seed: u64, memory: u64, callbacks: bool) -> (Handler, Vec<u64>) {
        let rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
        let builder = HandlerBuilder::default();
        let (variables, readable, buffers) = Default::default();
        let mut this =
            Self { rng, builder, memory, callbacks, variables, readable, buffers, loops: 0 };
        let mut body = Vec::new();
        for _ in 0..this.pick(&[2, 4, 20]) {
            let (local, value) = (this.builder.local(), this.number());
            // Read from memory, a value is unknown to the verifier, which would otherwise fold it.
            let start =
                if this.below(2) == 0 { Expr::Const(value) } else { this.load_at(value % 64) };
            body.push(Stmt::Set(local, start));
            this.variables.push(local);
        }
        this.readable = this.variables.clone();
        for _ in 0..3 {
            let size = this.pick(&[16, 24, 64, 64, 128, 1024, 40_000]);
            let buffer = this.builder.buffer(size);
            body.push(Stmt::Clear(buffer.buffer));
            this.buffers.push(buffer);
        }
        // What the filter reads is kept, and after it loads may share their reads.
        let tested = [8, 200].map(|offset| this.load_at(offset));
        let [first, second] = tested.clone().map(|word| word.with_const(BinaryOp::And, 15));
        let filter = Stmt::when(first.and_then(second).is_zero(), vec![Stmt::Return]);
        body.push(Stmt::or_else(vec![filter], vec![Stmt::Return]));
        body.push(Stmt::Count(Counter::Hits));
        for _ in 0..this.pick(&[1, 3, 8]) {
            body.push(this.attempt(3));
        }
        let values = this.variables.iter().map(|local| Expr::Local(*local)).chain(tested).collect();
        body.extend(send(&mut this.builder, values));
        body.extend(
            this.buffers.iter().map(|span| Stmt::Emit { record: span.buffer, length: None }),
        );
        this.builder.finish(body)
    }

    fn below(&mut self, limit: u32) -> u32 {
        self.rng.random_range(0..limit)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize].clone()
    }

    fn variable(&mut self) -> LocalId {
        self.pick(&self.variables.clone())
    }

    fn number(&mut self) -> u64 {
        let any: u64 = self.rng.random();
        let edges = [0, 1, u64::MAX, 1 << 63, 1 << 31, 1 << 32, u32::MAX.into(), 64];
        let choices =
            [any, any % 70, any >> (any % 64), (any % 70).wrapping_neg(), self.pick(&edges)];
        self.pick(&choices)
    }

    fn load_at(&mut self, offset: u64) -> Expr {
        Expr::load(Space::User, Width::W64, Expr::Const(self.memory + offset))
    }

    /// Mostly in the first half of the test's memory, and else in the first page, where none is.
    fn address(&mut self, depth: u32) -> Expr {
        let base = if self.below(8) == 0 { 0 } else { self.memory };
        if self.below(2) == 0 {
            // Members of one struct, whose address may change in between.
            let start = Expr::Local(self.variables[0]).with_const(BinaryOp::And, 511);
            return start.plus(base + u64::from(self.below(160)));
        }
        self.masked(depth, MEMORY_SIZE / 2 - 1).plus(base)
    }

    fn masked(&mut self, depth: u32, mask: u64) -> Expr {
        self.expr(depth).with_const(BinaryOp::And, mask)
    }

    fn span(&mut self, longest: u32) -> BufferRange {
        let buffer = self.pick(&self.buffers.clone());
        let len = 1 + self.below(buffer.len.min(longest));
        buffer.part(self.below(buffer.len - len + 1), len)
    }

    fn place(&mut self, depth: u32, width: Width) -> Place {
        let buffer = self.pick(&self.buffers.clone());
        let offset = self.below(buffer.len);
        match self.below(8) {
            0 => buffer.indexed(offset, self.masked(depth, 31)),
            1 => buffer.at(offset),
            _ => buffer.at(offset - offset % width.bytes()),
        }
    }

    fn expr(&mut self, depth: u32) -> Expr {
        let (width, signed) = (self.pick(&Width::ALL), self.below(2) == 0);
        let Some(depth) = depth.checked_sub(1) else {
            let (number, local) = (self.number(), self.pick(&self.readable.clone()));
            return match self.below(60) {
                0 => Expr::Absent(self.pick(&Status::ALL)),
                1..10 => self.builder.site_constant(number),
                10..25 => Expr::Const(number),
                _ => Expr::Local(local),
            };
        };
        let inner = |this: &mut Self| {
            let depth = if this.below(4) == 0 { 0 } else { depth };
            Box::new(this.expr(depth))
        };
        match self.below(16) {
            0 | 1 => {
                Expr::load(self.pick(&[Space::User, Space::Either]), width, self.address(depth))
            }
            2 => Expr::Peek(self.place(depth, width), width),
            3..6 => {
                use UnaryOp::*;
                let bits = 1 + self.below(63) as u8;
                let ops = [
                    Negate,
                    Complement,
                    ZeroExtend(bits),
                    ZeroExtend(32),
                    SignExtend(bits),
                    SwapBytes(width),
                    BitLength,
                    NonNull,
                    LikelyBelow(4),
                ];
                Expr::Unary(self.pick(&ops), inner(self))
            }
            6 => Expr::Select { condition: inner(self), then: inner(self), otherwise: inner(self) },
            7 => Expr::Block(vec![Stmt::Set(self.variable(), *inner(self))], inner(self)),
            _ => {
                use BinaryOp::*;
                let ops = [
                    Add,
                    Sub,
                    Mul,
                    Div { signed },
                    Rem { signed },
                    And,
                    Or,
                    Xor,
                    Shl,
                    Shr { signed },
                    Eq,
                    Ne,
                    Lt { signed },
                    Le { signed },
                    Gt { signed },
                    Ge { signed },
                ];
                Expr::Binary(self.pick(&ops), inner(self), inner(self))
            }
        }
    }

    fn block(&mut self, depth: u32) -> Vec<Stmt> {
        (0..=self.below(3)).flat_map(|_| self.statements(depth)).collect()
    }

    fn attempt(&mut self, depth: u32) -> Stmt {
        let status = Some(self.variable()).filter(|_| self.below(4) > 0);
        Stmt::Try { what: "random".into(), body: self.block(depth), status, absent: self.block(0) }
    }

    fn statements(&mut self, depth: u32) -> Vec<Stmt> {
        let (width, inner) = (self.pick(&Width::ALL), depth.saturating_sub(1));
        vec![match self.below(if depth == 0 { 14 } else { 20 }) {
            0..4 => Stmt::Set(self.variable(), self.expr(4)),
            4..6 => Stmt::Poke(self.place(1, width), width, self.expr(3)),
            6 => {
                let span = self.span(700);
                let len = self.below(span.len.min(20) + 1);
                Stmt::Fill(span, (0..len).map(|_| self.rng.random()).collect())
            }
            7 => {
                let (to, from) = (self.span(700), self.span(700));
                let len = to.len.min(from.len);
                let (to, from) = (to.part(0, len), from.part(0, len));
                let copy = match len % 3 {
                    0 => Stmt::Paste { to: to.indexed(0, self.masked(1, 15)), from },
                    _ => Stmt::Copy { to, from },
                };
                if to.buffer == from.buffer { Stmt::Check(self.expr(2)) } else { copy }
            }
            8 => self.read(),
            9..12 => return self.table_statements(),
            12 => Stmt::Emit { record: self.span(8).buffer, length: Some(self.masked(1, 63)) },
            13 => {
                let ways =
                    [Stmt::Return, Stmt::Count(Counter::Skipped), Stmt::Break, Stmt::Continue];
                let way = self.pick(&ways[..if self.loops > 0 { 4 } else { 2 }]);
                Stmt::when(self.masked(1, 3).is_zero(), vec![way])
            }
            14..17 => Stmt::If {
                condition: self.expr(3),
                then: self.block(inner),
                otherwise: self.block(inner),
            },
            17 => self.attempt(inner),
            _ => self.repetition(inner),
        }]
    }

    /// What a read leaves behind is unspecified if it fails, and beyond a string's end in part.
    fn read(&mut self) -> Stmt {
        let (to, space, address) = (self.span(600), Space::User, self.address(1));
        let zero = Stmt::Fill(to, Vec::new());
        let body = match self.below(3) {
            0 => Stmt::Read { to, space, address, length: None },
            1 if to.len > 1 => {
                Stmt::ReadString { to, space, address, length: Some(self.variable()) }
            }
            _ => Stmt::Read { to, space, address, length: Some(self.masked(1, 63)) },
        };
        Stmt::or_else(vec![zero.clone(), body], vec![zero])
    }

    fn repetition(&mut self, depth: u32) -> Stmt {
        let (counter, count) = (self.builder.local(), self.masked(1, 7));
        // So high a limit makes the loop a callback.
        let limit = if self.callbacks && self.below(3) == 0 { 30_000 } else { self.below(5) };
        self.loops += 1;
        self.readable.push(counter);
        let body = self.block(depth.min(1));
        self.readable.pop();
        self.loops -= 1;
        Stmt::Loop { counter, count, limit, is_elastic: false, body }
    }

    fn table_statements(&mut self) -> Vec<Stmt> {
        let table = self.pick(&[SUMS, TOTAL, ROWS, ROWS, WIDE]);
        let span = self.builder.buffer(if table == WIDE { WIDE_KEY } else { 8 });
        let (value, found) = (self.builder.buffer(8 * CELLS), self.variable());
        let key = Some(span.buffer).filter(|_| table != TOTAL);
        let mut body =
            vec![Stmt::Clear(span.buffer), span.poke(span.len - 8, Width::W8, self.masked(1, 7))];
        body.extend([Stmt::Clear(value.buffer), value.poke(8, Width::W64, self.expr(1))]);
        let has_max = table == SUMS || table == TOTAL;
        body.push(match self.below(if has_max { 2 } else { 6 }) {
            0 if self.below(3) == 0 => Stmt::Tally(table, Tally::Unreadable),
            0 | 1 => {
                let cell = self.masked(1, 1).with_const(BinaryOp::Mul, self.pick(&[1, 3]));
                let fold = if has_max { Fold::Max } else { Fold::Add };
                let first = Update { cell, fold: Fold::Add, value: self.expr(2) };
                let second = Update { cell: Expr::Const(2), fold, value: self.expr(1) };
                Stmt::Accumulate { table, key, updates: vec![first, second] }
            }
            2 => Stmt::Store { table, key, value: value.buffer, stored: Some(found) },
            3 => Stmt::Delete { table, key: span.buffer, found: Some(found) },
            // Rows come in no order, so the body only adds.
            4 if self.callbacks && self.loops == 0 => {
                let row = value
                    .peek(8, Width::W64)
                    .binary(BinaryOp::Xor, span.peek(span.len - 8, Width::W8));
                let sum = Stmt::Set(found, Expr::Local(found).binary(BinaryOp::Add, row));
                body.push(Stmt::ForEach {
                    table,
                    key: span.buffer,
                    value: value.buffer,
                    body: vec![sum],
                });
                return body;
            }
            _ => Stmt::Lookup { table, key, value: Some(value.buffer), found },
        });
        body.push(Stmt::Set(self.variable(), value.peek(8, Width::W64)));
        body
    }
}

/// Sites that share their tables, and run once each.
pub fn random_plan(seed: u64, memory: u64, callbacks: bool) -> Plan {
    let mut plan = Plan { tables: tables(), ..Plan::default() };
    for owner in 0..6 {
        let (handler, constants) =
            Generator::handler(seed * 6 + u64::from(owner), memory, callbacks);
        plan.handlers.push(handler);
        let trigger = if owner < 3 { Trigger::Begin } else { Trigger::End };
        plan.sites.push(Site {
            trigger,
            handler: HandlerId(owner),
            constants,
            owner,
            scoping: Scoping::Everyone,
        });
    }
    plan
}

/// Sends the values as one record of words.
pub fn send(builder: &mut HandlerBuilder, values: Vec<Expr>) -> Vec<Stmt> {
    let record = builder.buffer(8 * values.len() as u32);
    let pokes = (0..).zip(values).map(|(place, value)| record.poke(8 * place, Width::W64, value));
    pokes
        .chain([Stmt::Count(Counter::Hits), Stmt::Emit { record: record.buffer, length: None }])
        .collect()
}

/// Of a long buffer, so many bytes get dirty.
const DIRTY_BYTES: u32 = 1024;

pub fn noise(of: impl Hash) -> u64 {
    FxBuildHasher.hash_one(FxBuildHasher.hash_one(of))
}

/// The plan with handlers that first fill their buffers and locals with noise.
pub fn dirtied(plan: &Plan, seed: u64) -> Plan {
    let mut plan = plan.clone();
    for handler in &mut plan.handlers {
        let locals =
            (0..handler.locals).map(|id| Stmt::Set(LocalId(id), Expr::Const(noise((seed, id)))));
        let buffers = (0..).zip(&handler.buffers).map(|(id, size)| {
            let span = BufferRange { buffer: BufferId(id), offset: 0, len: DIRTY_BYTES.min(*size) };
            Stmt::Fill(span, (0..span.len).map(|at| noise((seed, id, at)) as u8).collect())
        });
        handler.body = locals.chain(buffers).chain(handler.body.clone()).collect();
    }
    plan
}
