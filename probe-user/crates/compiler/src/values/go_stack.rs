//! Keeps the pointers that a Go call carries from its entry good while the goroutine's stack moves.
//!
//! To grow or shrink a stack, the runtime copies it, and moves each pointer into it by the distance
//! between the two tops. It doesn't know of a span's row, so the closing handler does the same there.

use std::collections::BTreeSet;

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, MAX_TYPE_DEPTH, Type};
use probe_common::plan::{BufferRange, Expr, HandlerBuilder, Stmt, Width, Word};

use super::span::{goroutine_stack_bottom, goroutine_stack_top};
use super::{Form, Lowerer, Operand, Span, SpanKey};

/// Ends the search through a damaged type. A row has fewer words than this.
const MAX_VISITS: usize = 16_384;

pub(super) struct StackPointers {
    goroutine: Expr,
    /// The stack's top and its size, in the closing handler's copy of the row.
    bounds: BufferRange,
    /// Where that copy has pointers.
    offsets: BTreeSet<u32>,
}

impl Lowerer<'_> {
    /// Has the pointers in a carried value follow the stack. In one that `is_untyped`, any word
    /// may be a pointer.
    pub(super) fn follow_go_stack(&mut self, carried: &Operand, is_untyped: bool) {
        let arch = self.arch();
        let (Some(span), Location::Buffer(range, _)) = (&mut self.span, &carried.location) else {
            return;
        };
        let SpanKey::GoCall { is_abi0 } = span.key else { return };
        let mut offsets = pointer_offsets(&carried.ty, is_untyped);
        offsets.retain(|at| at.saturating_add(8) <= range.len.into());
        if offsets.is_empty() || matches!(carried.form, Form::Caller) {
            return;
        }
        let row = &mut span.carried;
        let mut pointers = row.stack_pointers.take().unwrap_or_else(|| {
            let (goroutine, room) = (arch.goroutine(is_abi0), row.extend(&mut self.builder, 16));
            row.saving.extend([
                room.poke(0, Width::W64, goroutine_stack_top(&goroutine)),
                room.poke(
                    8,
                    Width::W64,
                    room.peek(0, Width::W64) - goroutine_stack_bottom(&goroutine),
                ),
            ]);
            let bounds = BufferRange { buffer: row.restored, ..room };
            StackPointers { goroutine, bounds, offsets: BTreeSet::new() }
        });
        pointers.offsets.extend(offsets.into_iter().map(|at| range.offset + at as u32));
        row.stack_pointers = Some(pointers);
    }
}

impl Span {
    /// The step that brings a row's pointers up to date once it is found. It updates the row's
    /// bounds too, so a row that is stored again stays right.
    pub(crate) fn move_stack_pointers(&self, closing: &mut HandlerBuilder) -> Option<Stmt> {
        let StackPointers { goroutine, bounds, offsets } = self.carried.stack_pointers.as_ref()?;
        let [distance, bottom] = closing.locals();
        let (top, size) = (bounds.peek(0, Width::W64), bounds.peek(8, Width::W64));
        let mut moves = vec![bottom.set(&top - &size), bounds.poke(0, Width::W64, &top + distance)];
        moves.extend(offsets.iter().map(|&offset| {
            let word = BufferRange { offset, len: 8, ..*bounds };
            let pointer = word.peek(0, Width::W64);
            let moved = word.poke(0, Width::W64, &pointer + distance);
            Stmt::when((pointer - bottom).below(&size), vec![moved])
        }));
        let top_now = goroutine_stack_top(goroutine);
        let steps = vec![distance.set(top_now - top), Stmt::when(distance.into(), moves)];
        Some(Stmt::when(self.carried.found.into(), steps))
    }
}

fn pointer_offsets(ty: &Type, is_untyped: bool) -> Vec<u64> {
    let (mut found, mut pending) = (Vec::new(), vec![(ty, 0u64, 0)]);
    for _ in 0..MAX_VISITS {
        pending.truncate(MAX_VISITS);
        let Some((ty, offset, depth)) = pending.pop() else { break };
        let part = |ty, at: u64| (ty, offset.saturating_add(at), depth + 1);
        match ty.kind() {
            _ if depth > MAX_TYPE_DEPTH || ty.size() < Some(8) => {}
            Kind::Pointer(_) => found.push(offset),
            Kind::Int { .. } if is_untyped => found.push(offset),
            Kind::Array { element, len: Some(len) } if element.size() >= Some(8) => {
                let (size, indices) = (element.size().unwrap_or(0), (0..*len).take(MAX_VISITS));
                pending.extend(indices.map(|index| part(element, index * size)));
            }
            _ => {
                let members = ty.body().into_iter().flat_map(|body| &body.members);
                pending.extend(members.map(|it| part(&it.ty, it.bit_offset / 8)));
            }
        }
    }
    found
}
