//! Which calling convention a function keeps to, by its debug info and by its code.

use probe_binary::arch::abi::{self, Convention, GoFrame, GoPassing, Passing};
use probe_binary::debuginfo::dwarf::{Description, Language, Position, Scope, Variable, View};
use probe_binary::types::{Prototype, Type};
use rustc_hash::FxHashSet;

use super::go_dictionary::Passed;
use crate::places::CodeSpot;

/// The convention of a C or C++ function, unless the compiler may have made up its own.
pub(super) fn of(code: &CodeSpot) -> Option<Convention> {
    if code.symbol.is_some_and(|symbol| symbol.is_clone()) {
        return None;
    }
    let arch = code.binary.arch();
    let Some(function) = code.scope.map(Scope::function) else {
        return Some(Convention::standard(arch));
    };
    let unit = function.source_unit();
    // gcc renames a function whose parameters it changes; clang does it to a static in silence.
    let is_fixed = unit.is_from_gcc
        || function.die().is_some_and(|die| die.is_external())
        || function.is_unoptimized();
    if !is_fixed || !matches!(unit.language, Language::C | Language::Cpp) {
        return None;
    }
    let declared = function.declared_convention(code.binary)?;
    // gcc doesn't mark `ms_abi`, so it is told by the registers that the function takes.
    let unmarked = Convention::unmarked(arch).filter(|_| unit.is_from_gcc && code.binary.is_user());
    [declared].into_iter().chain(unmarked).find(|convention| fits(*convention, code, function))
}

/// Whether both the DWARF and the code are consistent with the convention.
fn fits(convention: Convention, code: &CodeSpot, function: Scope) -> bool {
    let prototype = function.prototype();
    let passings = convention.parameters(&prototype);
    let arguments = code.binary.arch().argument_registers();
    let agrees = |(at, description): (usize, Description)| {
        let register = description.register().filter(|own| arguments.contains(own));
        register.is_none_or(|own| passings[at] == Passing::Unknown || passings[at].uses(own))
    };

    described_at(function, &prototype, function.entry()).all(agrees)
        && !convention.is_refuted_by(&prototype, || function.prologue(code.binary))
}

/// Each parameter's position, and what DWARF says of it at an address.
fn described_at(
    function: Scope,
    prototype: &Prototype,
    address: Option<u64>,
) -> impl Iterator<Item = (usize, Description)> {
    let position = address.map(|address| Position { address, view: View::Step(0) });
    function.variables().into_iter().filter(|own| own.is_parameter).filter_map(move |variable| {
        Some((prototype.position_of(variable.name)?, variable.die.describe(position)))
    })
}

/// Whether callers really pass the value. clang lets them skip one that the function never reads.
pub(super) fn is_supplied(
    code: &CodeSpot,
    function: Scope,
    parameter: &Variable,
    passing: &Passing,
) -> bool {
    if function.source_unit().is_from_gcc {
        // Without its symbol, a function can't be told from a clone.
        return code.symbol.is_some();
    }
    function.takes(code.binary, &function.prologue(code.binary), parameter, passing)
}

pub(super) fn is_go_function(code: &CodeSpot) -> bool {
    code.scope.map_or_else(
        || code.binary.is_go_at(code.address()),
        |scope| scope.source_unit().language == Language::Go,
    )
}

pub(super) fn go_results(function: Scope) -> Vec<Variable> {
    // Go lists those of a function with `defer` twice.
    let (mut results, mut names) = (function.variables(), FxHashSet::default());
    results.retain(|variable| variable.is_result && names.insert(variable.name));
    results
}

pub(super) fn go_frame(code: &CodeSpot, function: Scope) -> Option<GoFrame> {
    let results: Vec<Type> = go_results(function).iter().map(|own| own.die.type_of()).collect();
    let passed = Passed::of(code, function.prototype());
    let has_registers = !code.binary.is_go_abi0_at(code.address());
    let frame = abi::go_frame(code.binary.arch(), &passed.prototype, &results, has_registers)?;
    Some(GoFrame { parameters: passed.declared(frame.parameters), ..frame })
}

/// Whether Go's DWARF agrees with the place that the register ABI gives a parameter.
#[derive(PartialEq)]
pub(super) enum Evidence {
    Confirms,
    Silent,
    Contradicts,
}

/// Go's DWARF leaves out parameters without a name. They take registers all the same, so the
/// prototype is checked against the places that DWARF does give.
pub(super) fn go_evidence(code: &CodeSpot, position: usize) -> Evidence {
    let Some(function) = code.scope.map(Scope::function) else { return Evidence::Silent };
    let prototype = function.prototype();
    let passed = Passed::of(code, prototype.clone());
    let all = abi::go_parameters(code.binary.arch(), &passed.prototype);
    let passings = passed.declared(all.clone());
    let slots = go_frame(code, function).map(|frame| frame.parameters).unwrap_or_default();
    let in_registers = |passing: &GoPassing| match passing {
        GoPassing::Fields(fields) => fields.len(),
        GoPassing::Stack => 0,
    };
    let is_whole = std::cell::LazyCell::new(|| {
        spilled_registers(code)
            .is_none_or(|count| count == all.iter().map(in_registers).sum::<usize>())
    });
    let mut evidence = Evidence::Silent;
    for (at, description) in described_at(function, &prototype, Some(code.address())) {
        let fields = if let GoPassing::Fields(fields) = &passings[at] { &fields[..] } else { &[] };
        let expected = fields.iter().filter_map(|(_, _, register)| *register);
        let registers = description.registers();
        let agrees = match (description.slot(function), slots.get(at)) {
            _ if !registers.is_empty() => {
                if !registers.iter().all(|own| expected.clone().any(|other| other == *own)) {
                    false
                } else if registers.len() == expected.count() {
                    true
                } else {
                    continue;
                }
            }
            (Some((None, offset @ 0..)), Some(slot)) if offset.cast_unsigned() != *slot => false,
            // A parameter on the stack says nothing of the registers before it.
            (Some((None, 0..)), Some(_)) if !fields.is_empty() && *is_whole => true,
            _ => continue,
        };
        match agrees {
            // All that comes before a parameter in the right place is in the right place too.
            true if at >= position && evidence == Evidence::Silent => return Evidence::Confirms,
            true => {}
            false => evidence = Evidence::Contradicts,
        }
    }
    if *is_whole { evidence } else { Evidence::Contradicts }
}

/// Before a Go function grows its stack, it spills every register that holds a parameter.
fn spilled_registers(code: &CodeSpot) -> Option<usize> {
    let function = code.binary.extent(code.address()).into_iter().next()?;
    Some(code.binary.machine_code(&function).go_spills()?.len())
}
