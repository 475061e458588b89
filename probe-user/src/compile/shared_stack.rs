//! Telling apart the calls of fibers that take turns on one stack, and so can have the same frame.
//!
//! An entry that finds a row at its frame can't know whether that call is suspended, or was left by
//! an exception or `longjmp`. So it sets the row aside, under a hash of the callee-saved registers
//! that the call began with. A call returns with those same registers, and finds its row by them.

use probe_common::arch::Register;
use probe_common::plan::{BinaryOp, Counter, Expr, HandlerBuilder, Span, Stmt, TableId, Width};

use super::installer::Installer;
use super::returns::{CALL, frame_at_entry};
use crate::places::CodeSpot;
use crate::values::CallState;

/// These rows have a table of their own, so that those of dead calls evict no live one.
const MAX_SET_ASIDE: u32 = 8192;
/// A hash keeps to the upper half of a word, which is free in a call's key. It is never 0.
const HASH_BITS: u64 = u64::MAX << 32;

pub(super) struct SharedStack<'a> {
    code: &'a CodeSpot,
    /// The hash in the row that the entry saves.
    hash: Span,
}

impl<'a> SharedStack<'a> {
    /// Makes room in the call's row. Go has no callee-saved registers, and no such fibers.
    pub(super) fn new(
        code: &'a CodeSpot,
        state: &mut CallState,
        builder: &mut HandlerBuilder,
    ) -> Option<Self> {
        if state.is_empty() || code.binary.is_go_at(code.address()) {
            return None;
        }
        Some(Self { code, hash: state.extend_row(builder, 8) })
    }

    /// The steps of the entry, before it stores its row.
    pub(super) fn set_aside(
        &self,
        installer: &mut Installer<'_>,
        state: &mut CallState,
    ) -> Vec<Stmt> {
        let builder = &mut state.entry_builder;
        let (value, found) = (builder.buffer(builder.size(state.saved)).buffer, builder.local());
        let frame = frame_at_entry(self.code);
        let (_, lookup) =
            installer.look_up(builder, self.code.caller(), frame.clone(), (value, found));
        let earlier = Span { buffer: value, ..self.hash }.peek(0, Width::W64);
        let (key, mut keep) = installer.inner_key(builder, self.code.caller(), frame, earlier);
        keep.push(Stmt::Store { table: table(installer), key: Some(key), value, stored: None });
        vec![
            Stmt::or_else(vec![self.hash.poke(0, Width::W64, self.registers())], Vec::new()),
            lookup,
            Stmt::when(Expr::Local(found), keep),
        ]
    }

    /// The steps of a return, after it has looked up the frame's row. If the call's own row was set
    /// aside they take that one, and otherwise they run `take_latest`.
    pub(super) fn take_back(
        &self,
        installer: &mut Installer<'_>,
        state: &CallState,
        builder: &mut HandlerBuilder,
        take_latest: Stmt,
    ) -> Vec<Stmt> {
        let (table, hash, was_aside) = (table(installer), builder.local(), builder.local());
        let latest = Span { buffer: state.restored, ..self.hash }.peek(0, Width::W64);
        let is_latest =
            Expr::Local(state.found).and_then(latest.binary(BinaryOp::Eq, Expr::Local(hash)));
        let (key, mut search) =
            installer.inner_key(builder, self.code.caller(), CALL, Expr::Local(hash));
        search.push(Stmt::Lookup { table, key: Some(key), value: None, found: was_aside });
        let take = vec![
            Stmt::Lookup { table, key: Some(key), value: Some(state.restored), found: state.found },
            Stmt::Delete { table, key, found: None },
            Stmt::Uncount(Counter::Unfinished),
        ];
        search.push(Stmt::when(Expr::Local(was_aside), take));
        let steps =
            vec![Stmt::Set(hash, self.registers()), Stmt::when(is_latest.is_zero(), search)];
        vec![
            Stmt::Set(was_aside, Expr::Const(0)),
            Stmt::or_else(steps, Vec::new()),
            // Code that keeps globals in such registers returns with others than it began with.
            Stmt::when(Expr::Local(was_aside).is_zero(), vec![take_latest]),
        ]
    }

    fn registers(&self) -> Expr {
        use Register::{Bp, Bx, R12, R13, R14, R15};
        // A prologue has changed the frame pointer by the time of an entry that is probed past it.
        let frame_pointer = self.code.is_first_instruction().then_some(Bp);
        let mix = |hash: Expr, register| {
            hash.binary(BinaryOp::Xor, Expr::Register(register))
                .with_const(BinaryOp::Mul, 0x9e37_79b9_7f4a_7c15)
        };
        let hash =
            [Bx, R12, R13, R14, R15].into_iter().chain(frame_pointer).fold(Expr::Const(0), mix);
        hash.with_const(BinaryOp::And, HASH_BITS).with_const(BinaryOp::Or, 1 << 32)
    }
}

fn table(installer: &mut Installer<'_>) -> TableId {
    installer.evicting("set_aside", MAX_SET_ASIDE)
}
