//! Parameters that clang leaves out of its DWARF, so that the later ones seem to have other positions.

use super::{Language, Scope, Variable};
use crate::arch::abi::{Convention, Passing};
use crate::debuginfo::binary::Binary;
use crate::debuginfo::names::parameter_count;

impl Scope {
    /// Whether DWARF lacks a parameter of this function or inlined call.
    pub fn omits_parameters(self, binary: &Binary) -> bool {
        self.omits_unnamed_object() || self.omits_unused_struct(binary)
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
        let can_omit = Convention::standard(binary.arch()) == Convention::Aapcs
            && self.source_unit().language.is_c_or_cpp()
            && self.inlined_in().is_none()
            && self.is_unoptimized_by_llvm();
        if !can_omit {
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
}
