//! The symbols that Go's linker would have written for the functions.

use std::borrow::Cow;

use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::GoTable;
use super::function::{Data, Function};
use crate::debuginfo::symbols::{Symbol, SymbolKind};

impl GoTable {
    /// The table doesn't say which functions take their arguments on the stack (ABI0), and gives a
    /// function and its wrapper for the other ABI one name. Symbols tell them apart by `.abi0`.
    pub(in crate::debuginfo) fn symbols(&self) -> Vec<Symbol> {
        let callees = self.functions.par_iter().flat_map_iter(|it| self.code(it).abi0_callees());
        let callees: FxHashSet<u64> = callees.collect();
        let is_abi0: Vec<_> =
            self.functions.par_iter().map(|it| self.is_abi0(it, &callees)).collect();
        let all = || self.functions.iter().zip(is_abi0.iter().copied());
        let with_registers = all().filter(|(_, is_abi0)| *is_abi0 == Some(false));
        let with_registers: FxHashSet<&str> = with_registers.map(|(it, _)| it.name).collect();
        // Before Go 1.17 there is no other ABI, and no mark.
        let has_marks = with_registers.contains("runtime.main");
        let symbol = |(function, is_abi0): (&Function, Option<bool>)| {
            let mut name = Cow::from(function.name);
            if name.contains('·') {
                name = name.replace('·', ".").into();
            }
            if has_marks && is_abi0.unwrap_or_else(|| with_registers.contains(function.name)) {
                name += ".abi0";
            }
            Symbol {
                name: match name {
                    Cow::Borrowed(name) => name,
                    Cow::Owned(name) => name.leak(),
                },
                address: function.range.start,
                size: function.range.end - function.range.start,
                kind: SymbolKind::Function,
                is_global: true,
                version: None,
            }
        };
        all().map(symbol).collect()
    }

    /// `None` for assembly that shows no sign. It is of the ABI that its wrapper is not of.
    fn is_abi0(&self, function: &Function, abi0_callees: &FxHashSet<u64>) -> Option<bool> {
        let uses_slots = || {
            let reads = self.reads(function);
            !reads.slots.is_empty() || (reads.writes_slots && reads.integers == 0)
        };
        match self.is_assembly(function) {
            // The assembler adds a map of the arguments only to functions of ABI0. Older ones leave it
            // out where the source spells out the package, as the runtime's does.
            true => (self.data(function, Data::ArgumentPointers).is_some()
                || abi0_callees.contains(&function.range.start)
                // Where its calls have no mark, only its use of the stack shows it.
                || (!self.image.arch.go_marks_abi0_calls() && uses_slots()))
            .then_some(true),
            false => Some(self.code(function).looks_up_goroutine().unwrap_or_else(|| {
                let reads = self.reads(function);
                reads.integers == 0 && !reads.takes_float && !reads.slots.is_empty()
            })),
        }
    }
}
