//! Where a handler's locals and buffers live: on the BPF stack, or in a slot of scratch memory.
//!
//! The verifier follows what each stack slot holds, and walks a path again for every combination
//! that it has not seen. It follows nothing in scratch memory. So only what is small, and varies
//! little between paths, goes on the stack.

use std::ops::RangeInclusive;

use probe_common::arch::SMALLEST_PAGE;
use probe_common::plan::{BufferId, Counter, Handler, LocalId, Node, Stmt};

use crate::Error;
use crate::asm::{Near, Reg};
use crate::usage::{Usage, buffers_of, local_of};

/// The program's context.
pub(crate) const CONTEXT: Reg = Reg::R6;
/// The scratch slot, or 0 while none is claimed.
pub(crate) const SCRATCH: Reg = Reg::R7;
/// This CPU's books.
pub(crate) const BOOKS: Reg = Reg::R8;
/// The first temporary. The others are on the stack.
pub(crate) const TEMPORARY: Reg = Reg::R9;

/// The stack slots that every function has.
pub(crate) struct Fixed;

impl Fixed {
    /// 16 bytes for a helper's key or result.
    pub(crate) const WORD: Near = Near(Reg::R10, -16);
    /// The tid, then the pid, 4 bytes each.
    pub(crate) const IDS: Near = Near(Reg::R10, -24);
    pub(crate) const GENERATION: Near = Near(Reg::R10, -32);
    /// The address of the attachment's row in the control data.
    pub(crate) const ROW: Near = Near(Reg::R10, -40);
    /// The address that, with [`crate::Ledger::left`], gives the count to raise at the end.
    pub(crate) const IN_FLIGHT: Near = Near(Reg::R10, -48);
    /// The registers that a callback takes over.
    pub(crate) const SAVED: [(Reg, Near); 3] = [
        (CONTEXT, Near(Reg::R10, -56)),
        (SCRATCH, Near(Reg::R10, -64)),
        (BOOKS, Near(Reg::R10, -72)),
    ];
    pub(crate) const SIZE: u32 = 72;
}

/// The header of a scratch slot. It follows the first word, which counts the claims on the slot.
pub(crate) struct ScratchHeader;

impl ScratchHeader {
    /// Where a callback wants its caller to go on.
    pub(crate) const ESCAPE: Near = Near(SCRATCH, 8);
    /// How much of a user stack is copied, before and after the current page.
    pub(crate) const COPIED: Near = Near(SCRATCH, 16);
    pub(crate) const COPYING: Near = Near(SCRATCH, 24);
    /// How much of it is worth copying.
    pub(crate) const IN_USE: Near = Near(SCRATCH, 32);
    const SIZE: u32 = 40;
}

pub(crate) const SCRATCH_LIMIT: u32 = 2 << 20;
const STACK_LOCALS: usize = 12;
const STACK_BUFFER_BYTES: u32 = 272;
/// How many branching statements may touch the buffers on the stack.
const STACK_BUFFER_FORKS: u32 = 5;

/// An address, at any distance from a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Memory {
    pub(crate) base: Reg,
    pub(crate) offset: i32,
}

impl Memory {
    pub(crate) fn plus(self, bytes: u32) -> Self {
        Self { offset: self.offset + bytes.cast_signed(), ..self }
    }

    pub(crate) fn on_stack(self) -> bool {
        self.base == Reg::R10
    }
}

impl From<Near> for Memory {
    fn from(Near(base, offset): Near) -> Self {
        Self { base, offset: offset.into() }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Frame {
    locals: Vec<Memory>,
    buffers: Vec<(Memory, u32)>,
    pub(crate) stack_size: u32,
    /// 0 where the handler needs none.
    pub(crate) scratch_size: u32,
}

impl Frame {
    /// With `spare_stack`, everything goes in scratch memory, where callbacks reach it too.
    pub(crate) fn new(handler: &Handler, spare_stack: bool) -> Result<Self, Error> {
        let usage = Usage::of(handler);
        let mut stack_size = Fixed::SIZE;
        let mut on_stack = |size: u32| {
            stack_size += size;
            Memory { base: Reg::R10, offset: -stack_size.cast_signed() }
        };
        let mut scratch_size = u64::from(ScratchHeader::SIZE);
        let mut in_scratch = |size: u32| {
            let offset = scratch_size as i32;
            scratch_size += u64::from(size);
            Memory { base: SCRATCH, offset }
        };

        let mut locals = vec![Memory::from(Fixed::WORD); usage.locals.len()];
        let mut lives: Vec<(usize, &RangeInclusive<u32>)> = usage
            .locals
            .iter()
            .enumerate()
            .filter_map(|(i, l)| Some((i, l.life.as_ref()?)))
            .collect();
        lives.sort_by_key(|(_, life)| life.start());
        // Each stack slot, with the position at which the last value in it is no longer needed.
        let mut slots: Vec<(Memory, u32)> = Vec::new();
        for (local, life) in lives {
            let suits = !spare_stack && !usage.locals[local].changes_in_loop;
            let free = slots.iter().position(|(_, until)| until < life.start());
            locals[local] = match free {
                Some(slot) if suits => {
                    slots[slot].1 = *life.end();
                    slots[slot].0
                }
                None if suits && slots.len() < STACK_LOCALS => {
                    let slot = on_stack(8);
                    slots.push((slot, *life.end()));
                    slot
                }
                _ => in_scratch(8),
            };
        }

        let mut buffers = vec![(Memory::from(Fixed::WORD), 0); handler.buffers.len()];
        let mut by_size: Vec<usize> =
            (0..buffers.len()).filter(|i| usage.buffers[*i].used).collect();
        by_size.sort_by_key(|buffer| handler.buffers[*buffer]);
        let (mut bytes, mut forks) = (0, 0);
        for buffer in by_size {
            let (size, usage) = (handler.buffers[buffer], &usage.buffers[buffer]);
            let fits =
                size <= STACK_BUFFER_BYTES - bytes && forks + usage.forks <= STACK_BUFFER_FORKS;
            buffers[buffer] = if fits && !spare_stack && !usage.irregular {
                (bytes, forks) = (bytes + size, forks + usage.forks);
                (on_stack(size), size)
            } else {
                (in_scratch(size), size)
            };
        }

        if handler.any(|node| matches!(node, Node::Stmt(Stmt::UserState { .. }))) {
            // The verifier can't see that the last page of a stack is cut to fit.
            in_scratch(SMALLEST_PAGE as u32);
        }
        let scratch_size = match u32::try_from(scratch_size) {
            Ok(ScratchHeader::SIZE) if !spare_stack => 0,
            Ok(size @ ..=SCRATCH_LIMIT) => size,
            _ => return Err(Error::TooLarge(scratch_size)),
        };
        Ok(Self { locals, buffers, stack_size, scratch_size })
    }

    pub(crate) fn local(&self, local: LocalId) -> Memory {
        self.locals[local.index()]
    }

    pub(crate) fn buffer(&self, buffer: BufferId) -> Memory {
        self.buffers[buffer.index()].0
    }

    pub(crate) fn size(&self, buffer: BufferId) -> u32 {
        self.buffers[buffer.index()].1
    }

    /// Whether a scratch slot must be held by the time that this node itself runs.
    pub(crate) fn needs_scratch(&self, node: Node<'_>) -> bool {
        let counts_hit = matches!(node, Node::Stmt(Stmt::Count(Counter::Hits)));
        // A failed claim counts as missed, so the claim comes before the handler's own count.
        (counts_hit && self.scratch_size > 0)
            || local_of(node).is_some_and(|local| !self.local(local).on_stack())
            || buffers_of(node).any(|buffer| !self.buffer(buffer).on_stack())
    }
}
