//! The nops that `-fpatchable-function-entry` puts at a function's start, as in every arm64 kernel
//! with ftrace.
//!
//! For arm64 before 12.3, gcc's DWARF has the function begin after them. Calls enter at the symbol,
//! so the function is extended back to it, and all that is known of its first described
//! instruction holds in the area too.

use std::ops::Range;

use super::{Dwarf, Part, Scope, Unit};
use crate::debuginfo::symbols::Symbols;

/// In bytes. Kernels have 16 at most.
const LONGEST_AREA: u64 = 64;

impl Dwarf {
    /// For an address that DWARF gives to no function, the one whose patch area holds it.
    pub(super) fn function_after_patch_area(&'static self, address: u64) -> Option<Scope> {
        let start = self.index(Part::Code).next_start(address);
        let start = start.filter(|start| start - address <= LONGEST_AREA)?;
        let next = self.described_functions_at(start).next()?;
        next.patch_area().contains(&address).then_some(next)
    }
}

impl Unit {
    /// The area before a function that DWARF starts here. It is empty as a rule.
    pub(super) fn patch_area_before(&self, start: u64) -> Range<u64> {
        let symbol = self.has_patch_areas.then(|| {
            let read = || Symbols::of_files(&[self.dwarf.files.main], Vec::new);
            self.dwarf.symbols.get_or_init(read).containing(start)
        });
        let symbol = symbol.flatten().filter(|it| start - it.address <= LONGEST_AREA);
        symbol.map_or(start, |symbol| symbol.address)..start
    }

    /// The address under which DWARF describes this one.
    pub(super) fn past_patch_area(&self, address: u64) -> u64 {
        let function = self.has_patch_areas.then(|| self.dwarf.functions_at(address).next());
        let area = function.flatten().map(Scope::patch_area);
        area.filter(|area| area.contains(&address)).map_or(address, |area| area.end)
    }
}
