//! Where a variable is. At a function's start the calling convention knows better than DWARF,
//! which may describe a frame that the prologue has yet to build.

use probe_common::Status;
use probe_common::arch::Register;
use probe_common::plan::{Expr, Space};

use super::convention::{self, Evidence, is_go_function};
use super::fitting::{fitted, may_be_rust_address};
use super::frame::SiteFrame;
use super::{Lowerer, Operand, Visible};
use crate::debuginfo::dwarf::{Description, Language, Position, View};
use crate::debuginfo::location::Location;
use crate::debuginfo::types::{Prototype, Type};
use crate::error::{Error, Result};
use crate::machine::abi::{self, Convention, GoPassing, Part, Passing};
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
            code.is_first_instruction() || (code.is_function_start && is_go_function(code));
        if let Some(location) = &by_convention
            && self.convention_wins(code, visible, &description)
        {
            return location.clone();
        }
        let language = scope.source_unit().language;
        let is_rust_address = || {
            let offset = scope.frame_offset(code.binary, &description, position.address);
            offset.is_some_and(|offset| offset >= 0)
                && visible.parameter.is_some_and(|at| may_be_rust_address(&scope.prototype(), at))
        };
        let is_unfilled = || {
            code.is_function_start
                && !is_before_prologue
                && scope.is_unfilled(code.binary, variable, position.address)
        };
        if !code.is_inlined()
            && ((language == Language::Rust && is_rust_address()) || is_unfilled())
        {
            return Location::OPTIMIZED_OUT;
        }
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
        let is_from_caller = || {
            description.is_in_callers_frame(scope)
                && !scope.function().has_own_convention()
                && !self.has_spill_slot(code, visible)
        };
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
        let mut frame =
            SiteFrame { lowerer: self, binary: code.binary, position: Some((scope, position)) };
        fitted(description.locate(&mut frame), &variable.die.type_of(), language)
    }

    /// Whether a parameter's place by the convention is surer than its description at the entry.
    fn convention_wins(
        &self,
        code: &CodeSpot,
        visible: &Visible,
        description: &Description,
    ) -> bool {
        let Some((scope, at)) = code.scope.zip(visible.parameter) else { return false };
        if is_go_function(code) {
            return convention::go_evidence(code, at) == Evidence::Confirms;
        }
        let is_supplied = |passing| {
            visible
                .variable
                .as_ref()
                .is_some_and(|own| convention::is_supplied(code, scope.function(), own, &passing))
        };
        (!description.is_readable() || description.needs_frame())
            && self.passing(code, at).is_some_and(is_supplied)
    }

    /// Go's callers keep a slot for a parameter that they pass in registers, and leave it unfilled.
    fn has_spill_slot(&self, code: &CodeSpot, visible: &Visible) -> bool {
        code.is_function_start
            && visible
                .parameter
                .is_some_and(|at| matches!(self.go_passing(code, at), Some(GoPassing::Fields(_))))
    }

    fn go_passing(&self, code: &CodeSpot, position: usize) -> Option<GoPassing> {
        (is_go_function(code) && !code.binary.is_go_abi0_at(code.address())).then_some(())?;
        abi::go_parameters(&self.prototype()?).into_iter().nth(position)
    }

    fn passing(&self, code: &CodeSpot, position: usize) -> Option<Passing> {
        code.is_first_instruction().then_some(())?;
        convention::of(code)?.parameters(&self.prototype()?).into_iter().nth(position)
    }

    /// Where the caller put a parameter, if the function is known to keep to the convention.
    fn passed_at(&self, code: &CodeSpot, position: usize) -> Option<Location> {
        if is_go_function(code) {
            (convention::go_evidence(code, position) != Evidence::Contradicts).then_some(())?;
            return go_location(&self.go_passing(code, position)?);
        }
        passed_location(&self.passing(code, position)?, self.pointer_space())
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
        let is_assembly =
            self.prototype().is_none() && code.symbol.is_none_or(|symbol| !symbol.is_clone());
        let convention = convention::of(code).or(is_assembly.then_some(Convention::SystemV));
        let is_undeclared = self.prototype().is_none_or(|own| own.parameters.is_empty());
        let word = Type::integer(64, true);
        let mut prototype = self.prototype().unwrap_or_default();
        prototype.parameters.resize(prototype.parameters.len().max(number), (None, word));
        let location = match () {
            () if code.is_inlined() => None,
            () if is_go_function(code) && code.binary.is_go_abi0_at(code.address()) => {
                let offset = 8 * number as u64;
                passed_location(&Passing::Stack { offset }, Space::User).filter(|_| is_undeclared)
            }
            () if is_go_function(code) => {
                abi::go_parameters(&prototype).get(position).and_then(go_location)
            }
            () if !code.is_first_instruction() => None,
            () => convention.and_then(|convention| {
                passed_location(
                    convention.parameters(&prototype).get(position)?,
                    self.pointer_space(),
                )
            }),
        };
        Ok(Operand::new(
            prototype.parameters.swap_remove(position).1,
            location.unwrap_or(Location::OPTIMIZED_OUT),
            self.pointer_space(),
        ))
    }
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
