//! Walks through the containers whose entries can't be found by an index.
//!
//! Each is one flat loop with its state in locals, since BPF allows few loops within one another.
//! The container's count ends the loop, so a walk that runs out of entries has met a contradiction.

mod go_maps;
mod swiss_tables;
mod trees;

pub(super) use go_maps::{GoBuckets, GoSwissMap};
use probe_binary::types::{Member, Type};
use probe_common::Status;
use probe_common::plan::{Expr, HandlerBuilder, Space, Stmt};
pub(super) use swiss_tables::Hashbrown;
pub(super) use trees::{BTree, RedBlackTree};

use super::paths::{find, load_word};
use crate::values::Operand;

pub(in crate::values) trait Walk {
    fn cursor(&self, builder: &mut HandlerBuilder) -> Cursor;

    /// How many turns it may take to find so many entries.
    fn turns(&self, entries: u32) -> u32;
}

pub(in crate::values) struct Cursor {
    pub(super) start: Vec<Stmt>,
    /// One turn. It ends in `Continue` unless it has reached the next entry.
    pub(super) step: Vec<Stmt>,
    /// The element, or a map's key and value, once a step has reached it.
    pub(in crate::values) entry: Vec<Operand>,
}

/// Where a node or a slot has its entry.
pub(super) struct Node {
    pub(super) parts: Vec<Member>,
    pub(super) space: Space,
}

impl Node {
    /// A C++ map's entry is a `std::pair`.
    pub(super) fn new(offset: u64, value: &Type, is_pair: bool, space: Space) -> Option<Self> {
        let value = Member { bit_offset: offset.checked_mul(8)?, ..Member::whole(value) };
        let part = |name| Some(find(&value.ty, name)?.within(&value));
        let parts = if is_pair { vec![part("first")?, part("second")?] } else { vec![value] };
        Some(Self { parts, space })
    }

    fn entry(&self, node: &Expr) -> Vec<Operand> {
        let part = |it: &Member| {
            Operand::at(it.ty.without_reference(), node + it.bit_offset / 8, self.space)
        };
        self.parts.iter().map(part).collect()
    }
}

/// A linked list.
pub(super) struct Chain {
    pub(super) first: Expr,
    /// The offset of a node's link.
    pub(super) next: u64,
    pub(super) node: Node,
}

impl Walk for Chain {
    fn cursor(&self, builder: &mut HandlerBuilder) -> Cursor {
        let [node, next] = builder.locals();
        let step = vec![
            node.set(next),
            expect(node),
            next.set(load_word(self.node.space, node + self.next)),
        ];
        Cursor { start: vec![next.set(&self.first)], step, entry: self.node.entry(&node.into()) }
    }

    fn turns(&self, entries: u32) -> u32 {
        entries
    }
}

fn expect(condition: impl Into<Expr>) -> Stmt {
    Stmt::require(condition.into(), Status::Inconsistent)
}

/// Where the condition holds, takes these steps and ends the turn.
fn detour(condition: impl Into<Expr>, mut steps: Vec<Stmt>) -> Stmt {
    steps.push(Stmt::Continue);
    Stmt::when(condition.into(), steps)
}
