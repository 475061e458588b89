//! How a function takes its parameters, and from where on its frame holds them.

use gimli::AttributeValue;
use gimli::constants as dw;

use super::{Language, Scope, Variable};
use crate::machine::abi::{self, Part, Passing};

impl Scope {
    /// Whether the function is known not to be called in the System V way.
    pub(crate) fn has_own_convention(self) -> bool {
        let stated = self.die().and_then(|die| {
            die.holder(dw::DW_AT_calling_convention)?.own(dw::DW_AT_calling_convention)
        });
        match stated {
            Some(stated) => stated != AttributeValue::CallingConvention(dw::DW_CC_normal),
            None => {
                matches!(self.source_unit().language, Language::C | Language::Cpp)
                    && self.spills_to_callers_frame()
            }
        }
    }

    /// gcc doesn't mark `ms_abi`, but only there does the caller make room for what comes in registers.
    fn spills_to_callers_frame(self) -> bool {
        let is_above = |variable: &Variable| {
            variable.is_parameter && variable.die.describe(None).is_in_callers_frame(self)
        };
        let above: Vec<&str> =
            self.variables().into_iter().filter(is_above).map(|variable| variable.name).collect();
        if above.is_empty() {
            return false;
        }
        let prototype = self.prototype();
        abi::parameters(&prototype).iter().zip(&prototype.parameters).any(|(passing, (name, _))| {
            matches!(passing, Passing::Parts(parts) if parts.iter().any(|part| *part != Part::Padding))
                && name.as_deref().is_some_and(|name| above.contains(&name))
        })
    }

    /// Without optimisation, each variable stays in one slot of the frame.
    pub(crate) fn is_unoptimized(self) -> bool {
        self.function().variables().iter().all(|variable| variable.die.stays_in_memory())
    }

    /// For an unoptimised function, the address by which it has put its parameters in its frame.
    pub(crate) fn prologue_end(self) -> Option<u64> {
        let entry = self.function().entry().filter(|_| self.is_unoptimized())?;
        let later = || self.rows().filter(|row| row.address > entry);
        let row = later()
            .find(|row| row.ends_prologue)
            .or_else(|| later().find(|row| row.is_statement))?;
        Some(row.address)
    }
}
