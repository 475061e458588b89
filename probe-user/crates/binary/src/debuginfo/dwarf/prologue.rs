//! How a function takes its parameters, and from where on its frame holds them.

use gimli::AttributeValue;
use gimli::constants as dw;

use super::{Description, Die, Language, Position, Scope, Variable, View};
use crate::arch::Prologue;
use crate::arch::abi::{self, Convention, Part, Passing};
use crate::debuginfo::binary::Binary;
use crate::debuginfo::frames::CallFrame;

/// How much of a function's start is searched for uses of its parameters.
const PROLOGUE_BYTES: u64 = 512;

impl Scope {
    /// Whether the function is known not to use the standard calling convention.
    pub fn has_own_convention(self, binary: &Binary) -> bool {
        self.declared_convention(binary) != Some(Convention::standard(binary.arch()))
    }

    /// None for one that bprobe doesn't know.
    pub fn declared_convention(self, binary: &Binary) -> Option<Convention> {
        let stated = self.die().and_then(|die| {
            die.holder(dw::DW_AT_calling_convention)?.own(dw::DW_AT_calling_convention)
        });
        let is_c = || self.source_unit().language.is_c_or_cpp();
        match stated {
            _ if self.omits_parameters(binary) => None,
            None if is_c()
                && (self.spills_to_callers_frame() || self.saves_as_microsoft(binary)) =>
            {
                Convention::unmarked(binary.arch())
            }
            None => Some(Convention::standard(binary.arch())),
            Some(AttributeValue::CallingConvention(code)) => {
                Convention::from_dwarf(binary.arch(), code)
            }
            Some(_) => None,
        }
    }

    /// Whether LLVM may have dropped arguments or results that nothing uses. It says so by
    /// `DW_CC_nocall`, but omits that for a function with a separate declaration, as a method has.
    pub fn may_have_dropped_values(self) -> bool {
        let Some(die) = self.function().die() else { return true };
        die.lineage().any(|die| {
            die.entry.has_attr(dw::DW_AT_calling_convention)
                || die.entry.has_attr(dw::DW_AT_specification)
        })
    }

    /// The offset from the CFA of a variable that lies whole in the stack at this address.
    pub fn frame_offset(
        self,
        binary: &Binary,
        description: &Description,
        address: u64,
    ) -> Option<i64> {
        let (base, offset) = description.slot(self)?;
        let Some(base) = base else { return Some(offset) };
        let CallFrame::Offset(register, distance) = binary.frames().call_frame(address)? else {
            return None;
        };
        if register == base {
            return offset.checked_sub(distance);
        }
        // On arm64, LLVM counts the CFA from the frame pointer, and variables from the stack pointer.
        let entry = self.function().entry()?;
        let length = address.wrapping_sub(entry).min(PROLOGUE_BYTES);
        let prologue = Prologue::of(binary.code_from(entry, length));
        prologue.pointer(base, offset).filter(|_| prologue.pointer(register, distance) == Some(0))
    }

    /// Whether DWARF puts a parameter in a slot that the code from the entry up to `address` has
    /// not filled. An optimiser moves those stores past the end of the prologue.
    pub fn is_unfilled(self, binary: &Binary, parameter: &Variable, address: u64) -> bool {
        let check = || {
            let description =
                parameter.die.describe(Some(Position { address, view: View::Step(0) }));
            let slot = self.frame_offset(binary, &description, address).filter(|slot| *slot < 0)?;
            let range = self.function().entry()?..address;
            let prologue =
                binary.code(&range).map(|_| Prologue::of(binary.machine_code(&range)))?;
            let at = |offset| slot.saturating_add_unsigned(offset);
            let scalars = abi::scalars(&parameter.die.type_of())?;
            Some(scalars.iter().any(|bytes| !prologue.may_store(at(bytes.start)..at(bytes.end))))
        };
        parameter.is_parameter && check() == Some(true)
    }

    /// Whether the function's code or its DWARF shows that it takes the parameter from that place.
    pub fn takes(
        self,
        binary: &Binary,
        prologue: &Prologue,
        parameter: &Variable,
        passing: &Passing,
    ) -> bool {
        let after_prologue = || {
            let address = self.rows().find(|row| row.ends_prologue)?.address;
            Some((parameter.die.describe(Some(Position { address, view: View::Last })), address))
        };
        match passing {
            Passing::Parts(parts) => parts.iter().all(|part| match part {
                Part::Register(register) => prologue.takes(*register),
                Part::Vector | Part::Padding => true,
            }),
            Passing::Stack { offset } => {
                let slot = offset.cast_signed();
                prologue.loads(slot)
                    || after_prologue().is_some_and(|(description, address)| {
                        self.frame_offset(binary, &description, address) == Some(slot)
                    })
            }
            // A function may only hand the address on, and then DWARF reads through it.
            Passing::Indirect(pointer) => {
                let is_it = |register| pointer.uses(register) && !prologue.discards(register);
                self.takes(binary, prologue, parameter, pointer)
                    || after_prologue()
                        .is_some_and(|(description, _)| description.registers_read().any(is_it))
            }
            Passing::Unknown => false,
        }
    }

    /// What the function's first instructions do.
    pub fn prologue(self, binary: &Binary) -> Prologue {
        let code = self.function().entry().map(|entry| binary.code_from(entry, PROLOGUE_BYTES));
        code.map(Prologue::of).unwrap_or_default()
    }

    fn saves_as_microsoft(self, binary: &Binary) -> bool {
        let Some(entry) = self.entry().filter(|_| binary.is_user()) else { return false };
        self.prologue(binary).saves_as_microsoft(|| binary.frames().saved_registers(entry))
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
        let passings = Convention::standard(self.unit().arch()).parameters(&prototype);
        passings.iter().zip(&prototype.parameters).any(|(passing, (name, _))| {
            matches!(passing, Passing::Parts(parts) if parts.iter().any(|part| *part != Part::Padding))
                && name.as_deref().is_some_and(|name| above.contains(&name))
        })
    }

    /// Without optimisation, each variable stays in one slot of the frame. Only the address of
    /// a parameter that is passed by its address moves about.
    pub fn is_unoptimized(self) -> bool {
        let is_passed_by_address = |own: &Variable| {
            own.is_parameter
                && self.is_llvms_without_call_sites()
                && Convention::standard(self.unit().arch()).passes_address_of(&own.die.type_of())
        };
        let variables = self.function().variables();
        variables.iter().all(|own| own.die.stays_in_memory() || is_passed_by_address(own))
    }

    pub fn is_unoptimized_by_llvm(self) -> bool {
        self.is_llvms_without_call_sites() && self.is_unoptimized()
    }

    /// clang describes a function's calls only if it has optimised it.
    fn is_llvms_without_call_sites(self) -> bool {
        let unit = self.function().source_unit();
        let marks = [dw::DW_AT_call_all_calls, dw::DW_AT_GNU_all_call_sites];
        let is_marked = |die: Die| marks.iter().any(|mark| die.entry.has_attr(*mark));
        !unit.is_from_gcc
            && unit.language != Language::Go
            && !self.function().die().is_some_and(is_marked)
    }

    /// Rust leaves a large parameter where the caller has it, even without optimisation.
    fn has_rust_parameters_in_frame(self) -> bool {
        let is_in_frame = |own: &Variable| own.is_parameter && own.die.stays_in_memory();
        self.source_unit().language == Language::Rust
            && self.function().variables().iter().any(is_in_frame)
    }

    /// For a function that keeps its parameters in its frame, the address by which it has put them there.
    pub fn prologue_end(self) -> Option<u64> {
        let entry = self
            .function()
            .entry()
            .filter(|_| self.is_unoptimized() || self.has_rust_parameters_in_frame())?;
        let later = || self.rows().filter(|row| row.address > entry);
        let row = later()
            .find(|row| row.ends_prologue)
            .or_else(|| later().find(|row| row.is_statement))?;
        Some(row.address)
    }
}
