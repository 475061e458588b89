//! A typed assembler with labels. It drops dead code, zeroes the stack where the verifier needs
//! that, and bridges long jumps, so that the code generator need think of none of these.

mod code;
mod flow;
mod insn;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub use code::{Code, Function};
pub(crate) use insn::{Alu, Cond, Helper, Insn, Label, Near, Operand, Reg};
use probe_common::ordered::OrderedMap;
use probe_common::plan::Width;

use crate::Error;

pub(crate) const STACK_SIZE: u32 = 512;
/// The kernel takes a million instructions. This many are too many even without their dead code.
const MAX_WRITTEN: usize = 2_000_000;

#[derive(Debug, Default)]
pub(crate) struct Assembler {
    /// The function that is being written.
    current: Vec<Insn>,
    /// The functions that it interrupted, innermost last.
    suspended: Vec<Vec<Insn>>,
    callbacks: HashMap<Label, Vec<Insn>>,
    labels: u32,
    /// How many slots were written, in all functions together.
    written: usize,
}

impl Assembler {
    pub(crate) fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels)
    }

    pub(crate) fn push(&mut self, insn: Insn) {
        // Labels and notes take no slot, but some memory.
        self.written += insn.slots().max(1);
        if !self.is_overfull() {
            self.current.push(insn);
        }
    }

    pub(crate) fn is_overfull(&self) -> bool {
        self.written > MAX_WRITTEN
    }

    pub(crate) fn bind(&mut self, label: Label) {
        self.push(Insn::Label(label));
    }

    /// A new label, at this place.
    pub(crate) fn here(&mut self) -> Label {
        let label = self.label();
        self.bind(label);
        label
    }

    pub(crate) fn note(&mut self, text: impl Into<String>) {
        self.push(Insn::Note(text.into()));
    }

    pub(crate) fn alu(&mut self, op: Alu, to: Reg, from: impl Into<Operand>) {
        self.push(Insn::Alu(op, to, from.into()));
    }

    pub(crate) fn mov(&mut self, to: Reg, from: impl Into<Operand>) {
        let from = from.into();
        if from != Operand::Reg(to) {
            self.alu(Alu::Mov, to, from);
        }
    }

    pub(crate) fn constant(&mut self, to: Reg, value: u64) {
        match immediate(value) {
            Some(small) => self.mov(to, small),
            None => self.push(Insn::Wide(to, value)),
        }
    }

    /// A constant as an operand: in the instruction if it fits there, else in `spare`.
    pub(crate) fn operand(&mut self, value: u64, spare: Reg) -> Operand {
        immediate(value).map(Operand::Imm).unwrap_or_else(|| {
            self.constant(spare, value);
            spare.into()
        })
    }

    pub(crate) fn load(&mut self, width: Width, to: Reg, at: Near) {
        self.push(Insn::Load(width, to, at));
    }

    pub(crate) fn store(&mut self, width: Width, at: Near, from: impl Into<Operand>) {
        self.push(Insn::Store(width, at, from.into()));
    }

    pub(crate) fn jump(&mut self, to: Label) {
        self.push(Insn::Jump(to));
    }

    pub(crate) fn branch(&mut self, cond: Cond, a: Reg, b: impl Into<Operand>, to: Label) {
        self.push(Insn::Branch(cond, a, b.into(), to));
    }

    pub(crate) fn call(&mut self, helper: Helper) {
        self.push(Insn::Call(helper));
    }

    pub(crate) fn exit(&mut self, result: i32) {
        self.mov(Reg::R0, result);
        self.push(Insn::Exit);
    }

    /// Sets the current function aside, to write a callback or a global function.
    pub(crate) fn begin_callback(&mut self) {
        self.suspended.push(std::mem::take(&mut self.current));
    }

    /// Points each jump that leaves the current function at a new label, which the caller must
    /// bind. Gives the new label for each old one.
    pub(crate) fn divert_escapes(&mut self) -> OrderedMap<Label, Label> {
        let bound = flow::label_places(&self.current);
        let mut escapes = OrderedMap::default();
        let mut function = std::mem::take(&mut self.current);
        for insn in &mut function {
            if let Some(old) = insn.target().filter(|label| !bound.contains_key(label)) {
                insn.retarget(*escapes.entry(old).or_insert_with(|| self.label()));
            }
        }
        self.current = function;
        escapes
    }

    /// Goes back to the function that was set aside, and names the callback.
    pub(crate) fn end_callback(&mut self) -> Label {
        let name = self.label();
        let outer = self.suspended.pop().unwrap_or_default();
        let mut body = std::mem::replace(&mut self.current, outer);
        body.insert(0, Insn::Label(name));
        self.callbacks.insert(name, body);
        name
    }

    pub(crate) fn finish(mut self) -> Result<Code, Error> {
        if self.is_overfull() {
            return Err(Error::TooLong);
        }
        let mut pending = vec![std::mem::take(&mut self.current)];
        let mut functions = Vec::new();
        while let Some(function) = pending.pop() {
            let function = flow::prepare_stack(flow::without_dead_code(function));
            pending.extend(
                function.iter().filter_map(|insn| self.callbacks.remove(&insn.function()?)),
            );
            functions.push(flow::bridge_long_jumps(function, || self.label()));
        }
        Code::new(functions)
    }
}

/// The 32-bit form of a constant, if sign extension gives it back.
pub(crate) fn immediate(value: u64) -> Option<i32> {
    i32::try_from(value.cast_signed()).ok()
}
