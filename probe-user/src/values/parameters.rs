//! Where a variable is. At a function's start the calling convention knows better than DWARF,
//! which may describe a frame that the prologue has yet to build.

use probe_common::Status;
use probe_common::arch::Register;
use probe_common::plan::{Expr, Space};

use super::frame::SiteFrame;
use super::{Lowerer, Operand, Visible};
use crate::debuginfo::dwarf::{Description, Language, Position, View};
use crate::debuginfo::location::Location;
use crate::debuginfo::types::{Prototype, Type};
use crate::error::{Error, Result};
use crate::machine::abi::{self, GoPassing, Part, Passing};
use crate::places::CodeSpot;
use crate::site_info::SiteKind;

impl Lowerer<'_> {
    /// The prototype of the site's function, from DWARF or BTF.
    pub(super) fn prototype(&self) -> Option<Prototype> {
        let code = self.code()?;
        if let Some(scope) = code.scope {
            // An assembler describes a function, but not its parameters.
            return (scope.source_unit().language != Language::Other).then(|| scope.prototype());
        }
        // BTF goes by name alone, and so can't say which of several statics is which.
        let name = code.symbol?.stem();
        let is_ambiguous = code
            .binary
            .symbols()
            .with_stem(name)
            .iter()
            .filter(|symbol| symbol.is_function() && !symbol.is_clone())
            .count()
            > 1;
        let mut prototypes = code.binary.btf()?.prototypes(name);
        prototypes.pop().filter(|_| prototypes.is_empty() && !is_ambiguous)
    }

    pub(super) fn locate(&mut self, visible: &Visible) -> Location {
        let Some(code) = self.code() else { return Location::OPTIMIZED_OUT };
        let by_convention = visible
            .parameter
            .filter(|_| code.is_function_start && !code.is_inlined())
            .and_then(|at| self.passed_at(code, at));
        let Some((scope, variable)) = code.scope.zip(visible.variable.as_ref()) else {
            return by_convention.unwrap_or(Location::OPTIMIZED_OUT);
        };
        let mut position = code.position;
        let mut description = variable.die.describe(Some(position));
        if !description.is_readable() && variable.is_parameter && self.spot.kind == SiteKind::Entry
        {
            // The compiler may bind a parameter a step after it marks the entry.
            if let Some(view) = variable.die.first_view_from(position) {
                position = Position { view, ..position };
                description = variable.die.describe(Some(position));
            }
        }
        let is_before_prologue =
            code.is_first_instruction() || (code.is_function_start && code.binary.is_go());
        let is_for_later = match &description {
            Description::Known(_) => false,
            _ if description.is_from_list() => {
                description.needs_frame() && !scope.unit().is_from_gcc
            }
            _ => description
                .register()
                .is_none_or(|register| !Register::ARGUMENTS.contains(&register)),
        };
        let is_in_prologue = || {
            let prologue = scope.function().entry().zip(scope.prologue_end());
            prologue.is_some_and(|(start, end)| (start..end).contains(&position.address))
        };
        let is_from_caller =
            || description.is_in_callers_frame(scope) && !scope.function().has_own_convention();
        if is_before_prologue && is_for_later && !code.is_inlined() {
            match by_convention {
                Some(location) => return location,
                // At a bare address, a debugger shows what the slot of a local holds before it is set.
                None if !variable.is_parameter && position.view == View::Last => {}
                None if is_from_caller() => {}
                None if description.needs_frame() || description.register().is_some() => {
                    return Location::OPTIMIZED_OUT;
                }
                None => {}
            }
        } else if is_for_later
            && !code.is_inlined()
            && description.needs_frame()
            && is_in_prologue()
            && !is_from_caller()
        {
            return Location::OPTIMIZED_OUT;
        }
        description.locate(&mut SiteFrame {
            lowerer: self,
            binary: code.binary,
            position: Some((scope, position)),
        })
    }

    /// Where the caller put a parameter, if the function is known to keep to the convention.
    fn passed_at(&self, code: &CodeSpot, position: usize) -> Option<Location> {
        let prototype = self.prototype()?;
        if is_go_function(code) {
            return go_location(abi::go_parameters(&prototype).get(position)?);
        }
        if !code.is_first_instruction() || !keeps_convention(code) {
            return None;
        }
        passed_location(abi::parameters(&prototype).get(position)?, self.pointer_space())
    }

    /// `$argN`: the function's own parameter where that is known, else by the convention.
    pub(super) fn argument(&mut self, number: usize) -> Result<Operand> {
        let code =
            self.code().filter(|code| code.is_function_start || self.spot.kind == SiteKind::Entry);
        let (Some(code), Some(position)) = (code, number.checked_sub(1)) else {
            return Err(Error::request("arguments are numbered from 1, and only at a function's entry or return, or at a marker").hint("name the variable, or a register such as %di"));
        };
        if let Some(visible) =
            self.visible().iter().find(|visible| visible.parameter == Some(position))
        {
            return self.read(visible);
        }
        if self.spot.kind == SiteKind::Return {
            return self.at_entry(&format!("$arg{number}"), |entry| entry.argument(number));
        }
        // Code in assembler has no prototype, and is taken to keep to the convention.
        let is_conventional = keeps_convention(code)
            || (self.prototype().is_none() && code.symbol.is_none_or(|symbol| !symbol.is_clone()));
        let word = Type::integer(64, true);
        let mut prototype = self.prototype().unwrap_or_default();
        prototype.parameters.resize(prototype.parameters.len().max(number), (None, word));
        let location = match () {
            () if code.is_inlined() => None,
            () if is_go_function(code) => {
                abi::go_parameters(&prototype).get(position).and_then(go_location)
            }
            () if !code.is_first_instruction() || !is_conventional => None,
            () => abi::parameters(&prototype)
                .get(position)
                .and_then(|passing| passed_location(passing, self.pointer_space())),
        };
        Ok(Operand::new(
            prototype.parameters.swap_remove(position).1,
            location.unwrap_or(Location::OPTIMIZED_OUT),
            self.pointer_space(),
        ))
    }
}

pub(super) fn is_go_function(code: &CodeSpot) -> bool {
    code.scope.map_or(
        code.binary.is_go() && code.symbol.is_some_and(|symbol| symbol.name.contains('.')),
        |scope| scope.source_unit().language == Language::Go,
    )
}

pub(super) fn keeps_convention(code: &CodeSpot) -> bool {
    let by_dwarf = code.scope.is_none_or(|scope| {
        let (function, unit) = (scope.function(), scope.function().source_unit());
        // gcc renames a function whose parameters it changes; clang does it to a static in silence.
        let is_fixed = unit.is_from_gcc
            || function.die().is_some_and(|die| die.is_external())
            || function.is_unoptimized();
        matches!(unit.language, Language::C | Language::Cpp)
            && is_fixed
            && !function.has_own_convention()
    });
    by_dwarf && code.symbol.is_none_or(|symbol| !symbol.is_clone())
}

pub(super) fn passed_location(passing: &Passing, space: Space) -> Option<Location> {
    let of_part = |part: &Part| match part {
        Part::Register(register) => Location::Word(Expr::Register(*register)),
        Part::Sse => Location::Absent(Status::Unsupported),
        Part::Padding => Location::Word(Expr::Const(0)),
    };
    Some(match passing {
        Passing::Parts(parts) if parts.len() == 1 => of_part(&parts[0]),
        Passing::Parts(parts) => {
            Location::Pieces(parts.iter().map(|part| (64, of_part(part))).collect())
        }
        Passing::Stack { offset } => {
            Location::Memory(space, Expr::Register(Register::Sp).plus(*offset))
        }
        Passing::Indirect(pointer) => {
            Location::memory(space, passed_location(pointer, space)?.bits(0, 64))
        }
        Passing::Unknown => return None,
    })
}

pub(super) fn go_location(passing: &GoPassing) -> Option<Location> {
    let GoPassing::Fields(fields) = passing else { return None };
    let (mut pieces, mut end) = (Vec::new(), 0);
    for (offset, size, register) in fields {
        pieces.extend(
            (*offset > end)
                .then(|| ((offset - end).saturating_mul(8), Location::Word(Expr::Const(0)))),
        );
        pieces.push((
            u64::from(*size) * 8,
            register.map_or(Location::Absent(Status::Unsupported), |register| {
                Location::Word(Expr::Register(register))
            }),
        ));
        end = offset.saturating_add((*size).into());
    }
    Some(if pieces.len() == 1 { pieces.remove(0).1 } else { Location::Pieces(pieces) })
}
