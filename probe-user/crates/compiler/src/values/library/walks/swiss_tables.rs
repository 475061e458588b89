//! Hash tables that keep a control byte for each slot, and are read eight slots at a time.

use probe_common::plan::{Expr, HandlerBuilder, LocalId, Stmt, UnaryOp, Word};

use super::{Cursor, Node, Walk, detour, expect};
use crate::values::library::paths::load_word;

pub(super) const TOP_BITS: u64 = 0x8080_8080_8080_8080;

/// A table that was emptied keeps its slots, so a walk may pass this many groups without an entry.
pub(super) const EMPTY_GROUPS: u32 = 1024;

/// The top bit of each byte whose slot is in use.
pub(super) fn full_slots(control_bytes: Expr) -> Expr {
    control_bytes.unary(UnaryOp::Complement) & TOP_BITS
}

/// Takes the first slot out of `pending`, and sets `slot` to its number within the group.
pub(super) fn take_first(pending: LocalId, slot: LocalId) -> [Stmt; 2] {
    let up_to_first = pending ^ (pending - 1);
    [slot.set(up_to_first.unary(UnaryOp::BitLength) / 8 - 1), pending.set(pending & (pending - 1))]
}

/// Rust's `HashMap`. The slots lie before the control bytes, in reverse order.
pub(in crate::values::library) struct Hashbrown {
    pub(in crate::values::library) control: Expr,
    pub(in crate::values::library) buckets: Expr,
    pub(in crate::values::library) slot_size: u64,
    pub(in crate::values::library) node: Node,
}

impl Walk for Hashbrown {
    fn cursor(&self, builder: &mut HandlerBuilder) -> Cursor {
        let [next_group, pending, slot] = builder.locals();
        let advance = vec![
            expect(next_group.below(&self.buckets)),
            pending.set(full_slots(load_word(self.node.space, &self.control + next_group))),
            next_group.set(next_group + 8),
        ];
        let mut step = vec![detour(pending.equals(0), advance)];
        step.extend(take_first(pending, slot));
        step.push(slot.set(&self.control - (next_group - 7 + slot) * self.slot_size));
        let start = vec![next_group.set(0), pending.set(0)];
        Cursor { start, step, entry: self.node.entry(&slot.into()) }
    }

    fn turns(&self, entries: u32) -> u32 {
        2 * entries + EMPTY_GROUPS
    }
}
