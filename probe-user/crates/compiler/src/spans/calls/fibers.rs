//! Telling apart the calls of fibers that take turns on one stack, and so can have the same frame.
//!
//! An entry that finds a row at its frame can't know whether that call is suspended, or was left by
//! an exception or `longjmp`. So it sets the row aside, under a hash of the callee-saved registers
//! that the call began with. A call returns with those same registers, and finds its row by them.
//!
//! Two calls can have equal registers too, so a row also hashes the stack words above the return
//! address. The callee may change those through a pointer, so a mismatch alone proves nothing. But
//! if they match a *displaced* call, one whose row was set aside or rejected, the return may belong
//! to that call, and its entry values are absent.

use probe_binary::arch;
use probe_common::arch::{Arch, Register};
use probe_common::plan::{
    BinaryOp, BufferId, BufferRange, Counter, Expr, HandlerBuilder, Space, Stmt, TableId, Width,
};

use crate::installer::{Installer, call_at_entry};
use crate::places::CodeSpot;
use crate::values::{Span, SpanKey};

/// These rows have tables of their own, so that those of dead calls evict no live one.
const MAX_SET_ASIDE: u32 = 8192;
/// A hash uses only the upper 32 bits, which a row's key leaves free. It is never 0.
const HASH_BITS: u64 = u64::MAX << 32;
/// How many words from the CFA on are hashed.
const STACK_WORDS: u64 = 8;
/// Where a row has its two hashes. The second covers the registers and the stack.
const REGISTERS: u32 = 0;
const CALLER: u32 = 8;

pub(super) struct Fibers<'a> {
    code: &'a CodeSpot,
    key: SpanKey,
    /// The hashes in the row that the entry saves.
    hashes: BufferRange,
    /// The callee-saved registers, which have the same values at the entry's probe and at a return.
    preserved: Vec<Register>,
}

impl<'a> Fibers<'a> {
    /// Makes room in the call's row. Go has no callee-saved registers, and no such fibers.
    pub(super) fn new(
        code: &'a CodeSpot,
        span: &mut Span,
        builder: &mut HandlerBuilder,
    ) -> Option<Self> {
        let binary = code.binary;
        if span.carried.is_empty() || !binary.is_user() || binary.is_go_at(code.address()) {
            return None;
        }
        let bytes = |range| binary.machine_code(&range);
        let pieces = Vec::from_iter(binary.extent(code.address()).into_iter().map(bytes));
        let preserved =
            arch::preserved_registers(&pieces, bytes(code.function_address()..code.address()));
        Some(Self { code, key: span.key, hashes: span.carried.extend(builder, 16), preserved })
    }

    /// The steps of the entry that put the hashes in its row.
    pub(super) fn keep_hashes(&self) -> Stmt {
        let registers = self.hash(self.hashes.buffer, REGISTERS);
        let caller = caller_hash(self.code.binary.arch(), registers, call_at_entry(self.code));
        let steps = vec![
            self.hashes.poke(REGISTERS, Width::W64, self.registers()),
            self.hashes.poke(CALLER, Width::W64, caller),
        ];
        Stmt::or_else(steps, Vec::new())
    }

    /// The steps of the entry that copy an earlier row with the same call identity to the
    /// `set_aside` table before it is overwritten, if `is_live` is true of that row.
    pub(super) fn set_aside(
        &self,
        installer: &mut Installer<'_>,
        span: &mut Span,
        is_live: impl FnOnce(BufferId) -> Expr,
    ) -> Vec<Stmt> {
        let frame = call_at_entry(self.code);
        let (_, value, found, lookup) = installer.find_earlier_row(span, frame.clone());
        let builder = &mut span.carried.builder;
        let (key, mut keep) =
            installer.other_row_key(builder, self.key, frame.clone(), self.hash(value, REGISTERS));
        keep.push(Stmt::Store { table: table(installer), key: Some(key), value, stored: None });
        keep.extend(self.note_displaced(installer, builder, frame, value));
        vec![lookup, Stmt::when(found.and_then(is_live(value)), keep)]
    }

    /// The steps of a return, after it has looked up the frame's row. If the call's own row was set
    /// aside they take that one, and otherwise they run `take_latest`.
    pub(super) fn take_back(
        &self,
        installer: &mut Installer<'_>,
        span: &Span,
        builder: &mut HandlerBuilder,
        frame: Expr,
        take_latest: Stmt,
    ) -> Vec<Stmt> {
        let (table, hash, was_aside) = (table(installer), builder.local(), builder.local());
        let is_own =
            self.hash(span.carried.restored, REGISTERS).binary(BinaryOp::Eq, Expr::Local(hash));
        let is_latest = Expr::Local(span.carried.found).and_then(is_own);
        let (key, mut search) =
            installer.other_row_key(builder, self.key, frame.clone(), Expr::Local(hash));
        search.push(Stmt::Lookup { table, key: Some(key), value: None, found: was_aside });
        let take = vec![
            Stmt::Lookup {
                table,
                key: Some(key),
                value: Some(span.carried.restored),
                found: span.carried.found,
            },
            Stmt::Delete { table, key, found: None },
            Stmt::Uncount(Counter::Unfinished),
        ];
        search.push(Stmt::when(Expr::Local(was_aside), take));
        let steps =
            vec![Stmt::Set(hash, self.registers()), Stmt::when(is_latest.is_zero(), search)];
        vec![
            Stmt::Set(was_aside, Expr::Const(0)),
            Stmt::or_else(steps, Vec::new()),
            self.check_registers(span),
            Stmt::when(Expr::Local(was_aside).is_zero(), vec![take_latest]),
            self.check_stack(installer, span, builder, frame),
        ]
    }

    /// Treats the row as not found if the callee-saved registers differ from those at the entry.
    /// Assembly may break the calling convention, so only compiled code is checked.
    pub(super) fn check_registers(&self, span: &Span) -> Stmt {
        let saved = self.hash(span.carried.restored, REGISTERS);
        let differs =
            saved.clone().and_then(saved.binary(BinaryOp::Eq, self.registers()).is_zero());
        let check = Stmt::when(differs, vec![Stmt::Set(span.carried.found, Expr::Const(0))]);
        let is_sure = self.code.binary.is_compiled(self.code.address());
        Stmt::or_else(Vec::from_iter(is_sure.then_some(check)), Vec::new())
    }

    /// Treats the row as not found if the stack matches a displaced call and not the row's own.
    /// The row's call may still be suspended, so it is then recorded as displaced too.
    pub(super) fn check_stack(
        &self,
        installer: &mut Installer<'_>,
        span: &Span,
        builder: &mut HandlerBuilder,
        frame: Expr,
    ) -> Stmt {
        let (hash, has_rival) = (builder.local(), builder.local());
        let (key, mut search) =
            installer.other_row_key(builder, self.key, frame.clone(), Expr::Local(hash));
        let table = displaced(installer);
        search.push(Stmt::Lookup { table, key: Some(key), value: None, found: has_rival });
        let mut disown = vec![Stmt::Set(span.carried.found, Expr::Const(0))];
        disown.extend(self.note_displaced(
            installer,
            builder,
            frame.clone(),
            span.carried.restored,
        ));
        search.push(Stmt::when(Expr::Local(has_rival), disown));
        let is_own =
            self.hash(span.carried.restored, CALLER).binary(BinaryOp::Eq, Expr::Local(hash));
        let steps = vec![
            Stmt::Set(hash, caller_hash(self.code.binary.arch(), self.registers(), frame)),
            Stmt::when(is_own.is_zero(), search),
        ];
        Stmt::when(Expr::Local(span.carried.found), vec![Stmt::or_else(steps, Vec::new())])
    }

    fn note_displaced(
        &self,
        installer: &mut Installer<'_>,
        builder: &mut HandlerBuilder,
        frame: Expr,
        row: BufferId,
    ) -> Vec<Stmt> {
        let (key, mut steps) =
            installer.other_row_key(builder, self.key, frame, self.hash(row, CALLER));
        let (table, value) = (displaced(installer), builder.buffer(8).buffer);
        steps.extend([
            Stmt::Clear(value),
            Stmt::Store { table, key: Some(key), value, stored: None },
        ]);
        steps
    }

    fn hash(&self, row: BufferId, field: u32) -> Expr {
        BufferRange { buffer: row, ..self.hashes }.peek(field, Width::W64)
    }

    fn registers(&self) -> Expr {
        hash_of(self.preserved.iter().copied().map(Expr::Register))
    }
}

fn caller_hash(arch: Arch, registers: Expr, frame: Expr) -> Expr {
    let addresses =
        (0..STACK_WORDS).map(|word| frame.clone().plus(arch.pushed_by_call() + 8 * word));
    let words = addresses.map(|address| Expr::load(Space::User, Width::W64, address));
    hash_of([registers].into_iter().chain(words))
}

fn hash_of(words: impl Iterator<Item = Expr>) -> Expr {
    let mix = |hash: Expr, word| {
        hash.binary(BinaryOp::Xor, word).with_const(BinaryOp::Mul, 0x9e37_79b9_7f4a_7c15)
    };
    let hash = words.fold(Expr::Const(0), mix);
    hash.with_const(BinaryOp::And, HASH_BITS).with_const(BinaryOp::Or, 1 << 32)
}

fn table(installer: &mut Installer<'_>) -> TableId {
    installer.lru_table("set_aside", MAX_SET_ASIDE)
}

fn displaced(installer: &mut Installer<'_>) -> TableId {
    installer.lru_table("displaced", MAX_SET_ASIDE)
}
