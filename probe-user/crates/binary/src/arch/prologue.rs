//! What a function's first instructions do with its registers and its frame.

use std::ops::Range;

use probe_common::arch::{Arch, Register};

use super::effects::{Effects, RegisterSet, Source};
use super::{Flow, MachineCode};

/// The effects of the code up to the first call, jump or return. Offsets count from the CFA.
#[derive(Default)]
pub struct Prologue {
    arch: Arch,
    /// The registers that it reads while they still hold what the caller put there.
    inputs: RegisterSet,
    written: RegisterSet,
    /// The registers that it pushes while they still hold that.
    pushed: RegisterSet,
    /// The registers that point into the frame.
    pointers: Vec<(Register, i64)>,
    loaded: Vec<Range<i64>>,
    stored: Vec<Range<i64>>,
    has_unknown_stores: bool,
}

impl Prologue {
    /// `code` starts at the function's entry.
    pub fn of(code: MachineCode<'_>) -> Self {
        let pointers = vec![(Register::Sp, -code.arch.pushed_by_call().cast_signed())];
        let mut prologue = Self { arch: code.arch, pointers, ..Self::default() };
        for one in code.effects() {
            if one.is_system_call
                || !matches!(one.instruction.flow, Flow::Next | Flow::Branch { .. })
            {
                prologue.has_unknown_stores = true;
                break;
            }
            prologue.step(&one);
        }
        prologue
    }

    /// Whether it uses the value that the caller left in an argument register.
    pub fn takes(&self, register: Register) -> bool {
        self.arch.argument_registers().contains(&register) && self.inputs.contains(register)
    }

    /// Whether it replaces what the caller left in a register without a look at it.
    pub fn discards(&self, register: Register) -> bool {
        self.written.without(self.inputs.union(self.pushed)).contains(register)
    }

    /// Only under Microsoft's convention must a function preserve %rsi and %rdi, but not %rcx.
    /// `saved` gives the registers that the CFI lists, which few functions need to have read.
    pub(crate) fn saves_as_microsoft(&self, saved: impl FnOnce() -> Vec<Register>) -> bool {
        const KEPT: [Register; 2] = [Register::Si, Register::Di];
        self.pushed.among(&KEPT).next().is_some() && {
            let saved = saved();
            saved.iter().any(|it| KEPT.contains(it)) && !saved.contains(&Register::Cx)
        }
    }

    pub fn loads(&self, offset: i64) -> bool {
        self.loaded.iter().any(|range| range.contains(&offset))
    }

    /// False only if it is sure to have left all of these bytes alone.
    pub(crate) fn may_store(&self, bytes: Range<i64>) -> bool {
        self.has_unknown_stores
            || self.stored.iter().any(|range| range.start < bytes.end && bytes.start < range.end)
    }

    /// Where a register and an offset lead after it.
    pub(crate) fn pointer(&self, register: Register, plus: i64) -> Option<i64> {
        let (_, offset) = self.pointers.iter().find(|(own, _)| *own == register)?;
        Some(offset.wrapping_add(plus))
    }

    fn step(&mut self, one: &Effects) {
        for access in &one.accesses {
            let start = access.base.and_then(|base| self.pointer(base, access.offset));
            match start.filter(|_| !access.is_indexed && access.size > 0) {
                Some(start) => {
                    let touched =
                        if access.is_written { &mut self.stored } else { &mut self.loaded };
                    touched.push(start..start.saturating_add_unsigned(access.size));
                }
                None => self.has_unknown_stores |= access.is_written,
            }
        }
        let pointer = |(target, source): &(Register, Source)| match *source {
            Source::Copy(base, 8) => Some((*target, self.pointer(base, 0)?)),
            Source::Sum(base, plus) => Some((*target, self.pointer(base, plus)?)),
            _ => None,
        };
        let pointers = Vec::from_iter(one.known.iter().filter_map(pointer));
        self.inputs = self.inputs.union(one.reads.without(self.written));
        if one.is_push {
            self.pushed = self.pushed.union(one.may_read.without(self.written));
        }
        self.written = self.written.union(one.writes);
        self.pointers.retain(|(own, _)| !one.writes.contains(*own));
        self.pointers.extend(pointers);
    }
}
