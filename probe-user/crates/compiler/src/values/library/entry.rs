//! Library objects that are carried from a function's entry to its return.
//!
//! A function may free or move what a parameter owns, so a copy of the parameter's own bytes leads
//! nowhere by the return. Whatever follows its pointers is therefore done at the entry.

use probe_binary::debuginfo::location::Location;
use probe_host::error::Result;

use super::Tenure;
use crate::values::{Lowerer, Operand};

impl Lowerer<'_> {
    /// The operand as the entry's handler has it, if it is a copy whose content must be read there.
    fn as_at_entry(&self, operand: &Operand) -> Option<Operand> {
        let Location::Buffer(range, _) = &operand.location else { return None };
        let (saved, is_wanted_whole) = self.span.as_ref()?.carried.source_of(*range)?;
        let must = match is_wanted_whole {
            true => operand.holds_library_type(),
            // What a reference leads to is read at the return, as in C.
            false => operand
                .holds_view(|ty, view| ty.record().is_some() && view.tenure() == Tenure::Owned),
        };
        must.then(|| Operand { location: Location::Buffer(saved, Vec::new()), ..operand.clone() })
    }

    pub(in crate::values) fn is_outlived(&self, operand: &Operand) -> bool {
        self.as_at_entry(operand).is_some()
    }

    /// Applies `read` to the operand while its content is alive: here, or else at the entry.
    pub(in crate::values) fn while_alive(
        &mut self,
        operand: &Operand,
        read: impl FnOnce(&mut Lowerer<'_>, &Operand) -> Result<Operand>,
    ) -> Result<Operand> {
        let (Some(saved), Location::Buffer(_, checks)) =
            (self.as_at_entry(operand), &operand.location)
        else {
            return read(self, operand);
        };
        let carried = self.carry_from_entry("", |entry| read(entry, &saved))?;
        self.want_whole_at_entry(&carried);
        Ok(carried.after(checks.clone()))
    }

    /// Notes that all that a carried value holds is to be seen as it was at the entry.
    pub(in crate::values) fn want_whole_at_entry(&mut self, carried: &Operand) {
        if let (Some(span), Location::Buffer(range, _)) = (&mut self.span, &carried.location) {
            span.carried.wanted_whole.push(*range);
        }
    }

    /// The operand in a form that is still good here, if it is such a copy.
    pub(in crate::values) fn outlasting(&mut self, operand: Operand) -> Result<Operand> {
        if !self.is_outlived(&operand) {
            return Ok(operand);
        }
        self.while_alive(&operand, |entry, operand| entry.self_contained(operand.clone(), false))
    }
}
