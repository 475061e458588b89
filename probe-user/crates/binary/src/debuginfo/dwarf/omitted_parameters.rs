//! Parameters that clang leaves out of its DWARF, so that the later ones seem to have other positions.

use super::{Language, Scope, Variable};
use crate::arch::abi::{Convention, Passing};
use crate::debuginfo::binary::Binary;
use crate::debuginfo::names::parameter_count;

/// Every call passes all the arguments, so a few are enough to look at.
const MOST_CALLS: usize = 8;

impl Scope {
    /// Whether DWARF lacks a parameter of this function or inlined call.
    pub(super) fn omits_parameters(self, binary: &Binary) -> bool {
        self.omits_unnamed_object() || self.omits_unused_struct(binary)
    }

    /// Whether the parameter that DWARF has at this position may stand further back in the source's list.
    pub fn may_misnumber(self, binary: &Binary, position: usize) -> bool {
        self.omits_parameters(binary) || self.callers_pass_omitted_struct(binary, position)
    }

    /// clang leaves out a parameter that has a destructor and no name. The mangled name has it.
    fn omits_unnamed_object(self) -> bool {
        let unit = self.source_unit();
        let is_clangs = unit.language == Language::Cpp && !unit.is_from_gcc;
        let mangled = self.die().filter(|_| is_clangs).and_then(|die| die.linkage_name());
        mangled.and_then(parameter_count).is_some_and(|declared| {
            let parameters = self.prototype().parameters;
            declared > parameters.iter().filter(|(name, _)| name.as_deref() != Some("this")).count()
        })
    }

    /// Unoptimised code stores each parameter, but DWARF leaves out a struct that Arm's convention
    /// passes by its address, if it is never used. The one after that then seems not to be stored.
    fn omits_unused_struct(self, binary: &Binary) -> bool {
        if !self.can_omit_unused_struct(binary) {
            return false;
        }
        let (prototype, prologue) = (self.prototype(), self.prologue(binary));
        let passings = Convention::Aapcs.parameters(&prototype);
        let is_stored = |own: &Variable| {
            let passing = prototype.position_of(own.name).map(|at| &passings[at]);
            passing
                .is_none_or(|it| *it == Passing::Unknown || self.takes(binary, &prologue, own, it))
        };
        !self.variables().iter().filter(|it| it.is_parameter).all(is_stored)
    }

    /// Where only floats follow such a struct, the function's own code is the same without it. Its
    /// callers then fill one general register more than DWARF accounts for.
    fn callers_pass_omitted_struct(self, binary: &Binary, position: usize) -> bool {
        let Some(entry) = self.entry().filter(|_| self.can_omit_unused_struct(binary)) else {
            return false;
        };
        let (prototype, registers) = (self.prototype(), binary.arch().argument_registers());
        let passings = Convention::Aapcs.parameters(&prototype);
        let is_general = |passing: &Passing| registers.iter().any(|it| passing.uses(*it));
        let first_unsure = passings.iter().rposition(is_general).map_or(0, |last| last + 1);
        let last_used = registers.iter().rposition(|it| passings.iter().any(|own| own.uses(*it)));
        let Some(&spare) = registers.get(last_used.map_or(0, |last| last + 1)) else {
            return false;
        };
        let fills_spare = |call_end: u64| {
            let caller = binary.piece_at(call_end.saturating_sub(1));
            caller.is_some_and(|it| {
                binary.machine_code(&(it.start..call_end)).prepares_argument(spare)
            })
        };
        // Variable arguments, or a parameter of an unknown class, may fill that register too.
        !prototype.variadic
            && !passings.contains(&Passing::Unknown)
            && first_unsure < passings.len()
            && first_unsure <= position
            && binary.scan_for_calls(entry).take(MOST_CALLS).any(fills_spare)
    }

    fn can_omit_unused_struct(self, binary: &Binary) -> bool {
        Convention::standard(binary.arch()) == Convention::Aapcs
            && self.source_unit().language.is_c_or_cpp()
            && self.inlined_in().is_none()
            && self.is_unoptimized_by_llvm()
    }
}
