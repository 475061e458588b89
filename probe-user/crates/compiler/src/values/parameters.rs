//! Where the calling convention has a function's parameters at its start.

use probe_binary::arch::abi::{Convention, GoPassing, Part, Passing};
use probe_binary::debuginfo::dwarf::{Description, Language};
use probe_binary::debuginfo::go_table::GoParameter;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Prototype, Type};
use probe_common::Status;
use probe_common::arch::Arch;
use probe_common::plan::{Expr, Space};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::convention::{self, Evidence, is_go_function};
use super::{Lowerer, Operand, Visible, go_dictionary};
use crate::places::CodeSpot;

impl Lowerer<'_> {
    /// The prototype of the site's function, from DWARF or BTF.
    pub(crate) fn prototype(&self) -> Option<Prototype> {
        let code = self.code()?;
        if let Some(scope) = code.scope_with_variables() {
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

    /// Whether a parameter's place by the convention is surer than its description at the entry.
    pub(super) fn convention_wins(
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
    pub(super) fn has_spill_slot(&self, code: &CodeSpot, visible: &Visible) -> bool {
        code.is_function_start
            && visible
                .parameter
                .is_some_and(|at| matches!(self.go_passing(code, at), Some(GoPassing::Fields(_))))
    }

    fn go_passing(&self, code: &CodeSpot, position: usize) -> Option<GoPassing> {
        (is_go_function(code) && !code.binary.is_go_abi0_at(code.address())).then_some(())?;
        go_dictionary::passings(code, self.prototype()?).into_iter().nth(position)
    }

    fn passing(&self, code: &CodeSpot, position: usize) -> Option<Passing> {
        code.is_first_instruction().then_some(())?;
        convention::of(code)?.parameters(&self.prototype()?).into_iter().nth(position)
    }

    /// Where the caller put a parameter, if the function is known to keep to the convention.
    pub(super) fn passed_at(&self, code: &CodeSpot, position: usize) -> Option<Location> {
        if is_go_function(code) {
            (convention::go_evidence(code, position) != Evidence::Contradicts).then_some(())?;
            return go_location(&self.go_passing(code, position)?);
        }
        passed_location(self.arch(), &self.passing(code, position)?, self.pointer_space())
    }

    /// `$argN`: the function's own parameter where that is known, else by the convention.
    pub(super) fn argument(&mut self, number: usize) -> Result<Operand> {
        let code =
            self.code().filter(|code| code.is_function_start || self.spot.kind == SiteKind::Entry);
        let (Some(code), Some(position)) = (code, number.checked_sub(1)) else {
            return Err(Error::request("arguments are numbered from 1, and only at a function's entry or return, or at a marker").hint(format!("name the variable, or a register such as {}", self.arch().argument_registers()[0])));
        };
        let is_this =
            self.visible().iter().any(|it| it.parameter == Some(position) && it.name == "this");
        let has_gaps = self.may_lack_go_parameters(code, position)
            || (!is_this
                && code.scope.is_some_and(|it| it.instance().may_misnumber(code.binary, position)));
        if let Some(visible) =
            self.visible().iter().find(|visible| !has_gaps && visible.parameter == Some(position))
        {
            return self.read(visible);
        }
        if self.spot.kind == SiteKind::Return {
            let saved = self.at_entry(&format!("$arg{number}"), |entry| entry.argument(number))?;
            self.follow_go_stack(&saved, code.scope_with_variables().is_none());
            return Ok(saved);
        }
        let needs_list = !code.is_inlined() && (has_gaps || !code.binary.has_full_dwarf());
        let listed = needs_list.then(|| code.binary.go_parameters(code.address())).flatten();
        if has_gaps || listed.is_some() {
            let parameter = listed.and_then(|all| all.into_iter().nth(position).flatten());
            let untyped = self.listed_argument(parameter);
            return Ok(self.parameter_in_place_of(&untyped).unwrap_or(untyped));
        }
        // Code in assembler has no prototype, and is taken to keep to the convention.
        let is_assembly =
            self.prototype().is_none() && code.symbol.is_none_or(|symbol| !symbol.is_clone());
        let convention =
            convention::of(code).or(is_assembly.then_some(Convention::standard(self.arch())));
        let is_undeclared = self.prototype().is_none_or(|own| own.parameters.is_empty());
        let word = Type::integer(64, true);
        let mut prototype = self.prototype().unwrap_or_default();
        prototype.parameters.resize(prototype.parameters.len().max(number), (None, word));
        let location = match () {
            () if code.is_inlined() => None,
            () if is_go_function(code) && code.binary.is_go_abi0_at(code.address()) => {
                let offset = self.arch().go_arguments_offset() + 8 * position as u64;
                passed_location(self.arch(), &Passing::Stack { offset }, Space::User)
                    .filter(|_| is_undeclared)
            }
            () if is_go_function(code) => {
                go_dictionary::passings(code, prototype.clone()).get(position).and_then(go_location)
            }
            () if !code.is_first_instruction() => None,
            () => convention.and_then(|convention| {
                passed_location(
                    self.arch(),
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

    /// Before Go 1.22, DWARF leaves out parameters that are `_` or have no name, so the positions
    /// of the others may be off. Go's table of functions lists them all, but not for inlined copies.
    fn may_lack_go_parameters(&self, code: &CodeSpot, position: usize) -> bool {
        let Some(scope) = code.scope_with_variables().filter(|_| is_go_function(code)) else {
            return false;
        };
        let declared = scope.prototype().parameters.len();
        let listed = || code.binary.go_parameters(code.address()).map_or(0, |all| all.len());
        go_dictionary::minor_version(code.binary).is_none_or(|minor| minor < 22)
            && (code.is_inlined()
                || (position >= declared && !code.binary.is_go_abi0_at(code.address()))
                || listed() > declared
                || convention::go_evidence(code, position) == Evidence::Contradicts)
    }

    /// The parameter of the debug info that starts where this one does.
    fn parameter_in_place_of(&mut self, untyped: &Operand) -> Option<Operand> {
        let start = |it: &Operand| it.location.part(0, Some(1)).bits(0, 8);
        let wanted = Some(start(untyped)).filter(|it| !matches!(it, Expr::Absent(_)))?;
        let visible = self.visible();
        let parameters = visible.iter().filter(|it| it.parameter.is_some());
        parameters
            .filter_map(|it| self.read(it).ok())
            .find(|it| it.ty.size() >= untyped.ty.size() && start(it) == wanted)
    }

    /// A parameter from Go's table of functions. The entry's probe is before the frame is set up.
    fn listed_argument(&self, parameter: Option<GoParameter>) -> Operand {
        let Some(GoParameter { ty, passing, slot }) = parameter else {
            return Operand::new(Type::integer(64, true), Location::OPTIMIZED_OUT, Space::User);
        };
        let offset = self.arch().go_arguments_offset() + slot;
        let on_stack =
            || Location::Memory(Space::User, self.arch().above_cfa_without_frame(offset));
        Operand::new(ty, go_location(&passing).unwrap_or_else(on_stack), Space::User)
    }
}

pub(super) fn passed_location(arch: Arch, passing: &Passing, space: Space) -> Option<Location> {
    let of_part = |part: &Part| match part {
        Part::Register(register) => Location::Word(Expr::Register(*register)),
        Part::Vector => Location::Absent(Status::Unsupported),
        Part::Padding => Location::Word(Expr::Const(0)),
    };
    Some(match passing {
        Passing::Parts(parts) if parts.len() == 1 => of_part(&parts[0]),
        Passing::Parts(parts) => {
            Location::Pieces(parts.iter().map(|part| (64, of_part(part))).collect())
        }
        Passing::Stack { offset } => Location::Memory(space, arch.above_cfa_without_frame(*offset)),
        Passing::Indirect(pointer) => {
            Location::memory(space, passed_location(arch, pointer, space)?.bits(0, 64))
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
