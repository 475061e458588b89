//! Where a parameter or a local is at a site.
//!
//! DWARF is the first source, but compilers emit some that is false. So each description is held
//! against the variable's type, the calling convention and the code. What can't be shown right is
//! absent. `docs/values.md` lists the cases.

mod rust_convention;

use probe_binary::arch::abi::Convention;
use probe_binary::arch::rust_abi::Passed;
use probe_binary::arch::{Flow, Holder, Input, LONGEST_INSTRUCTION, MachineCode, Operation};
use probe_binary::debuginfo::dwarf::{Description, Language, Position, Scope, Variable, View};
use probe_binary::debuginfo::location::Location;
use probe_binary::types::Kind;
use probe_common::plan::Expr;
use probe_common::site_info::SiteKind;

pub(super) use self::rust_convention::RustFunction;
use super::assignments::Assignments;
use super::convention::is_go_function;
use super::fitting::{fitted, may_be_rust_address};
use super::frame::SiteFrame;
use super::stack_slots::StackSlots;
use super::{Lowerer, Visible};
use crate::places::CodeSpot;

/// What DWARF says of one variable at one site.
struct Claim<'a, 'v> {
    code: &'a CodeSpot,
    scope: Scope,
    visible: &'v Visible,
    variable: &'v Variable,
    position: Position,
    description: Description,
}

impl<'a> Lowerer<'a> {
    pub(super) fn locate(&mut self, visible: &Visible) -> Location {
        let Some(code) = self.code() else { return Location::OPTIMIZED_OUT };
        let described = self.as_described(code, visible);
        // Proving Rust's convention takes an analysis of the code, so it only fills in for DWARF.
        let passed = (visible.parameter)
            .filter(|_| code.is_function_start && has_absent_piece(&described))
            .and_then(|at| self.rust_parameter(at));
        passed
            .filter(|it| described.absence().is_some() || !has_absent_piece(it))
            .unwrap_or(described)
    }

    /// By DWARF, or by the convention of C or Go where that is surer.
    fn as_described(&mut self, code: &'a CodeSpot, visible: &Visible) -> Location {
        let by_convention = visible
            .parameter
            .filter(|_| code.is_function_start && !code.is_inlined())
            .and_then(|at| self.passed_at(code, at));
        let Some(claim) = Claim::of(code, visible, self.spot.kind) else {
            return by_convention.unwrap_or(Location::OPTIMIZED_OUT);
        };
        if let Some(location) = by_convention
            && (self.convention_wins(code, visible, &claim.description)
                || (claim.is_before_prologue() && claim.is_for_after_prologue()))
        {
            return location;
        }
        let is_unset = self.spot.kind == SiteKind::Line && claim.is_declared_later();
        if is_unset || claim.is_untracked() || self.awaits_prologue(&claim) {
            return Location::OPTIMIZED_OUT;
        }
        let Some(names_slot_of_address) = self.names_slot_of_address(&claim) else {
            return Location::OPTIMIZED_OUT;
        };
        let Claim { scope, variable, position, .. } = claim;
        let (ty, space) = (variable.die.type_of(), self.pointer_space());
        let mut frame =
            SiteFrame { lowerer: self, binary: code.binary, position: Some((scope, position)) };
        let location = claim.description.locate(&mut frame, &ty);
        if variable.escaped_name().is_some() || names_slot_of_address {
            return Location::memory(space, location.bits(0, 64));
        }
        self.if_current(fitted(location, &ty, scope.source_unit()), &claim)
    }

    /// Where a value is passed by its address and that is on the stack, LLVM describes the slot of
    /// the address as the value's own. `None` if it can't be told which the slot holds.
    fn names_slot_of_address(&self, claim: &Claim<'_, '_>) -> Option<bool> {
        let Claim { code, scope, visible, .. } = claim;
        match (scope.source_unit().language, visible.parameter) {
            (Language::C | Language::Cpp, _) if claim.is_among_stack_arguments() => {
                // The optimiser's own conventions don't change what is passed by its address.
                let declared = scope.function().declared_convention(code.binary);
                let convention = declared.unwrap_or(Convention::standard(code.binary.arch()));
                Some(convention.passes_address_of(&visible.ty))
            }
            (Language::Rust, Some(at))
                if claim.is_among_stack_arguments() && may_be_rust_address(*scope, at) =>
            {
                match self.rust_function()?.parameter(at) {
                    Passed::Address(_) => Some(true),
                    Passed::Pieces(_) => Some(false),
                    Passed::Promoted | Passed::Unknown => None,
                }
            }
            _ => Some(false),
        }
    }

    /// Whether the description is for a frame or a register that the prologue has yet to fill.
    fn awaits_prologue(&self, claim: &Claim<'_, '_>) -> bool {
        let Claim { code, scope, variable, position, description, .. } = claim;
        if code.is_inlined() {
            return false;
        }
        let is_from_caller = || {
            description.is_in_callers_frame(*scope)
                && !scope.function().has_own_convention(code.binary)
                && !self.has_spill_slot(code, claim.visible)
        };
        if claim.is_before_prologue() {
            // At a bare address, a debugger shows what the slot of a local holds before it is set.
            let is_bare_local = !variable.is_parameter && position.view == View::Last;
            return claim.is_for_after_prologue()
                && !is_bare_local
                && !is_from_caller()
                && (description.needs_frame() || claim.reads_unset_register());
        }
        let is_in_prologue = || {
            let prologue = scope.function().entry().zip(scope.prologue_end());
            prologue.is_some_and(|(start, end)| (start..end).contains(&position.address))
        };
        (code.is_function_start && scope.is_unfilled(code.binary, variable, position.address))
            || (claim.is_for_after_prologue()
                && description.needs_frame()
                && is_in_prologue()
                && !is_from_caller())
    }

    /// Takes away what the optimiser has left out of date.
    fn if_current(&self, location: Location, claim: &Claim<'a, '_>) -> Location {
        let Claim { code, scope, variable, ref description, .. } = *claim;
        let is_start = code.is_function_start && !code.is_inlined();
        let is_statement = matches!(self.spot.kind, SiteKind::Line | SiteKind::Entry);
        let is_tracked = description.is_from_list()
            && if is_go_function(code) {
                scope.unit().is_optimized_go
            } else {
                variable.is_parameter
            };
        let slots = || self.stack_slots.get_or_init(|| StackSlots::new(code, scope));
        let is_from_another_time = || {
            Assignments::of(code, scope, variable, self.around.targets).is_some_and(|source| {
                match self.spot.kind {
                    SiteKind::Line => source.is_outdated(description, slots()),
                    // gcc tells the steps at one address apart.
                    _ => !scope.unit().is_from_gcc && source.is_premature(description),
                }
            })
        };
        let is_in_doubt = self.spot.kind == SiteKind::Line || description.is_computed();
        if is_statement && is_tracked && is_in_doubt && is_from_another_time() {
            return Location::OPTIMIZED_OUT;
        }
        let is_as_called = is_start && (claim.is_before_prologue() || !variable.is_parameter);
        if is_as_called || location.absence().is_some() {
            return location;
        }
        let is_gccs_parameter = variable.is_parameter && scope.unit().is_from_gcc;
        let is_in_memory = matches!(location, Location::Memory(..));
        if is_gccs_parameter && !code.is_inlined() && !is_start && !is_in_memory {
            return slots().unless_changed_in_frame(location, variable, self.pointer_space());
        }
        let is_llvms = !scope.unit().is_from_gcc && !is_go_function(code);
        let location = match location {
            Location::Pieces(pieces) if is_llvms && is_statement => {
                without_reused(pieces, code.binary.machine_code(&slots().straight_code_before()))
            }
            whole => whole,
        };
        if !is_statement || !(is_in_memory || description.needs_frame()) {
            return location;
        }
        slots().without_unsettled(location, &claim.visible.ty, self.spot.kind == SiteKind::Entry)
    }
}

impl<'a, 'v> Claim<'a, 'v> {
    fn of(code: &'a CodeSpot, visible: &'v Visible, kind: SiteKind) -> Option<Self> {
        let (scope, variable) = code.scope.zip(visible.variable.as_ref())?;
        let mut position = code.position;
        let mut description = variable.die.describe(Some(position));
        // LLVM describes parameters only past an `endbr64` or a `bti`, which changes nothing.
        if !description.is_readable()
            && variable.is_parameter
            && code.is_first_instruction()
            && let Some(next) =
                code.binary.code_from(code.address(), LONGEST_INSTRUCTION).past_landing_pad()
        {
            position = Position { address: next, ..position };
            description = variable.die.describe(Some(position));
        }
        // The compiler may bind a parameter a step after it marks the entry.
        if !description.is_readable()
            && variable.is_parameter
            && kind == SiteKind::Entry
            && let Some(view) = variable.die.first_view_from(position)
        {
            position = Position { view, ..position };
            description = variable.die.describe(Some(position));
        }
        Some(Self { code, scope, visible, variable, position, description })
    }

    fn is_before_prologue(&self) -> bool {
        self.code.is_first_instruction()
            || (self.code.is_function_start && is_go_function(self.code))
    }

    /// One description for the whole function holds only once the prologue has run.
    fn is_for_after_prologue(&self) -> bool {
        match &self.description {
            Description::Known(_) => false,
            listed if listed.is_from_list() => {
                listed.needs_frame() && !self.scope.unit().is_from_gcc
            }
            single => single.register().is_none() || self.reads_unset_register(),
        }
    }

    /// At a function's start: whether it names a register in which the caller has passed nothing.
    fn reads_unset_register(&self) -> bool {
        self.description.registers_read().any(|register| {
            !self.code.binary.arch().argument_registers().contains(&register)
                || self.scope.prologue(self.code.binary).discards(register)
        })
    }

    /// A local has its slot in all of its block, but a value only once its declaration has run.
    fn is_declared_later(&self) -> bool {
        let die = &self.variable.die;
        let is_same_file =
            || die.declared_file_in(self.scope.unit()).is_none_or(|it| Some(it) == self.code.file);
        !self.variable.is_parameter
            && !self.variable.is_result
            && !self.description.is_from_list()
            && self.description.needs_frame()
            && is_same_file()
            && die.declared_line().zip(self.code.line).is_some_and(|(own, line)| own >= line)
    }

    /// Where gcc doesn't track a variable, it names the registers that the variable starts in. It
    /// reuses those of a 128-bit number, and a call changes those of arguments.
    fn is_untracked(&self) -> bool {
        let Self { code, scope, description, .. } = self;
        if !scope.unit().is_from_gcc || description.is_from_list() || code.is_function_start {
            return false;
        }
        let is_wide = matches!(self.visible.ty.kind(), Kind::Int { size: 9.., .. });
        let is_past_call = || {
            let mut code_before = code.binary.instructions(code.address()).into_iter();
            code_before.any(|one| {
                matches!(one.flow, Flow::Call(_))
                    && one.address < code.address()
                    && scope.instance().contains(one.address)
            })
        };
        (is_wide && !description.registers().is_empty())
            || (self.variable.is_parameter
                && description
                    .registers_read()
                    .any(|it| code.binary.arch().argument_registers().contains(&it))
                && is_past_call())
    }

    /// Whether LLVM says that a parameter lies above the return address, among the arguments.
    fn is_among_stack_arguments(&self) -> bool {
        let Self { code, scope, description, position, .. } = self;
        self.variable.is_parameter
            && !scope.unit().is_from_gcc
            && !code.is_inlined()
            && scope.frame_offset(code.binary, description, position.address) >= Some(0)
    }
}

/// LLVM may describe a member in a register after it has put an unrelated constant there. It gives a
/// member that really is a constant as a number.
fn without_reused(pieces: Vec<(u64, Location)>, before: MachineCode<'_>) -> Location {
    let operations = before.operations();
    let has_constant = |register| {
        let sets_it =
            |it: &&Operation| it.outputs.iter().any(|(to, _)| *to == Holder::Register(register));
        operations
            .iter()
            .rfind(sets_it)
            .is_some_and(|it| matches!(it.copies, Some(Input::Constant(_))) && it.only_if.is_none())
    };
    let check = |(bits, piece)| match piece {
        Location::Word(Expr::Register(own)) if has_constant(own) => (bits, Location::OPTIMIZED_OUT),
        _ => (bits, piece),
    };
    Location::Pieces(pieces.into_iter().map(check).collect())
}

fn has_absent_piece(location: &Location) -> bool {
    match location {
        Location::Pieces(pieces) => pieces.iter().any(|(_, piece)| has_absent_piece(piece)),
        other => other.absence().is_some(),
    }
}
