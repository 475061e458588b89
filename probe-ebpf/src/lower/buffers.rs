//! Reading and writing a handler's own buffers.

use probe_common::Status;
use probe_common::plan::{BufferRange, Expr, Place, Width};

use super::Lowering;
use crate::asm::Reg::{R0, R1, R2, R3};
use crate::asm::{Alu, Cond, Helper, Insn, Operand, Reg};
use crate::frame::Memory;
use crate::maps::Control;

/// More bytes than this are copied by a helper.
const INLINE_BYTES: u32 = 512;

impl Lowering<'_> {
    pub(super) fn span(&self, span: BufferRange) -> Memory {
        self.frame.buffer(span.buffer).plus(span.offset)
    }

    /// The address of a place whose index, if it has one, is in `index`. May change that register.
    fn locate(&mut self, place: &Place, len: u32, index: Option<Reg>) -> Memory {
        let buffer = self.frame.buffer(place.buffer);
        let end = place.offset.saturating_add(len);
        let Some(last) = self.frame.size(place.buffer).checked_sub(end) else {
            self.fail(Status::Undefined);
            return buffer;
        };
        let memory = buffer.plus(place.offset);
        let Some(index) = index else { return memory };
        self.fail_if(Cond::Gt, index, last.cast_signed(), Status::Undefined);
        self.asm.alu(Alu::Add, index, memory.base);
        Memory { base: index, ..memory }
    }

    /// Evaluates the place's index in `register`, and gives its address.
    fn locate_by(&mut self, register: Reg, place: &Place, len: u32) -> Memory {
        let index = place.index.as_deref().map(|index| {
            self.value(register, index);
            register
        });
        self.locate(place, len, index)
    }

    pub(super) fn peek(&mut self, to: Reg, place: &Place, width: Width) {
        let memory = self.locate_by(to, place, width.bytes());
        self.load(width, to, memory);
    }

    pub(super) fn paste(&mut self, to: &Place, from: BufferRange) {
        let memory = self.locate_by(R0, to, from.len);
        self.copy(memory, self.span(from), from.len);
    }

    pub(super) fn poke(&mut self, place: &Place, width: Width, value: &Expr) {
        let (value, index) = match (place.index.as_deref(), self.as_immediate(value)) {
            (Some(index), _) => {
                let index = self.pair(R0, value, index);
                self.asm.mov(R1, index);
                (R0.into(), Some(R1))
            }
            (None, Some(value)) => (Operand::Imm(value), None),
            (None, None) => {
                self.value(R0, value);
                (R0.into(), None)
            }
        };
        let memory = self.locate(place, width.bytes(), index);
        self.store(width, memory, value);
    }

    pub(super) fn fill(&mut self, to: BufferRange, bytes: &[u8]) {
        let memory = self.span(to);
        // Whole words, where there is room for them.
        let mut bytes = bytes.to_vec();
        bytes.resize(bytes.len().next_multiple_of(8).min(to.len as usize), 0);
        let written = bytes.len() as u32;
        self.write_bytes(memory, &bytes);
        self.zero(memory.plus(written), to.len - written);
    }

    /// Leaves `r0` alone.
    pub(super) fn write_bytes(&mut self, to: Memory, bytes: &[u8]) {
        for (offset, width) in pieces(&[to], bytes.len() as u32) {
            let piece = &bytes[offset as usize..][..width as usize];
            let value = piece.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte));
            let value = match width {
                Width::W64 => self.asm.operand(value, R1),
                _ => Operand::Imm(value as i32),
            };
            self.store(width, to.plus(offset), value);
        }
    }

    pub(super) fn zero(&mut self, to: Memory, len: u32) {
        if self.suits_helper(len) {
            self.asm.push(Insn::Control(R3, Control::ZEROS));
            return self.copy_by_helper(to, len);
        }
        for (offset, width) in pieces(&[to], len) {
            self.store(width, to.plus(offset), 0);
        }
    }

    /// Either address may be relative to `r0`.
    pub(super) fn copy(&mut self, to: Memory, from: Memory, len: u32) {
        if self.suits_helper(len) {
            self.address(R3, from);
            return self.copy_by_helper(to, len);
        }
        for (offset, width) in pieces(&[to, from], len) {
            self.load(width, R1, from.plus(offset));
            self.store(width, to.plus(offset), R1);
        }
    }

    fn suits_helper(&self, len: u32) -> bool {
        len > INLINE_BYTES && self.shared.target.features.kernel_reads
    }

    /// Copies from the address in `r3`.
    fn copy_by_helper(&mut self, to: Memory, len: u32) {
        self.output([R1, R2], to, len);
        self.asm.call(Helper::ProbeReadKernel);
    }
}

/// Splits a length into the widest accesses. Only those on the stack must be aligned.
fn pieces(places: &[Memory], len: u32) -> Vec<(u32, Width)> {
    let mut pieces = Vec::new();
    let mut offset = 0;
    while offset < len {
        let suits = |width: &Width| {
            let aligned = |place: &Memory| place.plus(offset).offset % *width as i32 == 0;
            width.bytes() <= len - offset && places.iter().filter(|p| p.on_stack()).all(aligned)
        };
        let width = Width::ALL.into_iter().rfind(suits).unwrap_or(Width::W8);
        pieces.push((offset, width));
        offset += width.bytes();
    }
    pieces
}
