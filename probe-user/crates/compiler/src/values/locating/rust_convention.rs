//! Collects the evidence of how a Rust function is called, and locates what that proves.
//!
//! [`rust_abi`] has the rules. The evidence is the places that DWARF gives the parameters, what the
//! function and its callers do with registers, and the declaration, if the source is at hand.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use probe_binary::arch::rust_abi::{self, Abi, Callee, Carrier, Changes, Passed, Sighting};
use probe_binary::arch::{DataFlow, Flow, Place};
use probe_binary::debuginfo::dwarf::{Position, Scope, Variable, View};
use probe_binary::debuginfo::frames::CallFrame;
use probe_binary::debuginfo::location::Location;
use probe_common::Status;
use probe_common::arch::Register;
use probe_common::plan::Expr;

use crate::places::{CodeSpot, Targets};
use crate::values::Lowerer;

/// How many calls of a function are searched for a use of its result.
const MAX_CALLS: usize = 16;

pub(in crate::values) struct RustFunction<'a> {
    code: &'a CodeSpot,
    entry: u64,
    /// As far as its symbol and its DWARF tell.
    changes: Changes,
    callee: Rc<Callee>,
    /// Some of the calls of it, each with the analysis of the function that it is in.
    calls: OnceCell<Vec<(u64, DataFlow)>>,
}

impl<'a> Lowerer<'a> {
    /// The out-of-line function around the site, if rustc compiled it with a known convention.
    pub(in crate::values) fn rust_function(&self) -> Option<Rc<RustFunction<'a>>> {
        let analyse = || RustFunction::of(self.code()?, self.around.targets).map(Rc::new);
        self.rust_function.get_or_init(analyse).clone()
    }

    /// Where a parameter is at the start of its function, if that is proved.
    pub(in crate::values) fn rust_parameter(&self, position: usize) -> Option<Location> {
        let function = self.rust_function()?;
        let space = self.pointer_space();
        let location = match function.parameter(position) {
            Passed::Address(place) => Location::memory(space, self.passed_in(place, 8).bits(0, 64)),
            passed => assembled(&passed, |place, size| self.passed_in(place, size)),
        };
        location.absence().is_none().then_some(location)
    }

    /// Where the result is at a return. `None` for a function that is not known to be Rust's.
    pub(in crate::values) fn rust_result(&mut self) -> Option<Location> {
        let function = self.rust_function()?;
        let (register, space) = (self.arch().result_register(), self.pointer_space());
        Some(match function.result() {
            Passed::Address(place)
                if (function.changes == Changes::None && self.arch().returns_result_address())
                    || function.callee.flow.returns_argument(place, register) =>
            {
                Location::Memory(space, Expr::Register(register))
            }
            // LLVM may spare the function the work of handing the address back.
            Passed::Address(place) => self.result_at(|entry| entry.passed_in(place, 8)),
            passed => assembled(&passed, |place, _| match place {
                Place::Register(register) => Location::Word(Expr::Register(register)),
                Place::Stack(_) => Location::Absent(Status::Unsupported),
            }),
        })
    }

    /// The register in which callers pass the address for a result in memory.
    pub(crate) fn result_address_register(&self) -> Register {
        match self.rust_function().map(|function| function.result()) {
            Some(Passed::Address(Place::Register(register))) => register,
            _ => self.arch().result_address_register(),
        }
    }

    /// What the caller left in a place. The site may be past a prologue that has moved it.
    fn passed_in(&self, place: Place, size: u64) -> Location {
        let Some(function) = self.rust_function() else { return Location::OPTIMIZED_OUT };
        self.held_in(function.callee.flow.holder_of(place, size, function.code.address()))
    }
}

/// The location of a value that is passed in pieces.
fn assembled(passed: &Passed, locate: impl Fn(Place, u64) -> Location) -> Location {
    let Passed::Pieces(pieces) = passed else { return Location::Absent(Status::Unsupported) };
    let (mut padded, mut end, mut absences) = (Vec::new(), 0, Vec::new());
    for piece in pieces {
        let location = match piece.carrier {
            Carrier::At(place) if piece.is_flag => Location::word(locate(place, 1).bits(0, 8) & 1),
            Carrier::At(place) => locate(place, piece.size()),
            Carrier::Dropped => Location::OPTIMIZED_OUT,
            Carrier::Vector | Carrier::Unknown => Location::Absent(Status::Unsupported),
        };
        let gap = piece.bytes.start.saturating_sub(end);
        absences.push(location.absence());
        padded.extend((gap > 0).then_some((gap * 8, Location::Word(Expr::Const(0)))));
        padded.push((piece.size().saturating_mul(8), location));
        end = piece.bytes.end;
    }
    match (absences.into_iter().min(), padded.len()) {
        (None, _) => Location::Constant([].into()),
        (Some(Some(status)), _) => Location::Absent(status),
        (_, 1) => padded.remove(0).1,
        // A pair may end in padding too.
        _ => Location::Pieces([padded, vec![(64, Location::Word(Expr::Const(0)))]].concat()),
    }
}

impl<'a> RustFunction<'a> {
    fn of(code: &'a CodeSpot, targets: &Targets) -> Option<Self> {
        let function = code.scope.filter(|_| !code.is_inlined())?.function();
        (function.source_unit().rustc_version? >= rust_abi::FIRST_VERSION).then_some(())?;
        let name = function.die()?.name()?.split('<').next()?;
        let abis = if is_closure(name) { &[Abi::Rust] } else { declared_abis(code, name, targets) };
        let (entry, callee) = (function.entry()?, shared_callee(code, function, name, abis)?);
        // ThinLTO exports a local function under such a name, perhaps after it was changed.
        let is_exported = code.symbol.is_some_and(|it| it.is_global && it.suffix().is_empty());
        let changes = match () {
            () if is_exported => Changes::None,
            () if function.may_have_dropped_values() => Changes::Dropped,
            () => Changes::Promoted,
        };
        Some(Self { code, entry, changes, callee, calls: OnceCell::new() })
    }

    pub(in crate::values) fn parameter(&self, position: usize) -> Passed {
        self.proved(|changes| self.callee.parameter(position, changes))
    }

    fn result(&self) -> Passed {
        let is_set =
            |register| self.callee.flow.sets_for_caller(register) || self.is_read_back(register);
        self.proved(|changes| self.callee.result(changes, is_set))
    }

    /// LLVM can't change a function that is called through a pointer. Finding out takes a scan of
    /// the whole binary, so that is done only where it matters.
    fn proved(&self, answer: impl Fn(Changes) -> Passed) -> Passed {
        let (cautious, binary) = (answer(self.changes), self.code.binary);
        if self.changes == Changes::None || !binary.is_user() {
            return cautious;
        }
        let unchanged = answer(Changes::None);
        let is_readable = match &unchanged {
            Passed::Pieces(pieces) => pieces.iter().any(|it| matches!(it.carrier, Carrier::At(_))),
            other => matches!(other, Passed::Address(_)),
        };
        let is_pointed_to = || {
            binary.references().is_in_data(self.entry)
                || binary.users_of(self.entry).any(|user| user.flow == Flow::Next)
        };
        if unchanged != cautious && is_readable && is_pointed_to() { unchanged } else { cautious }
    }

    /// Whether a caller uses what the function leaves in a register.
    fn is_read_back(&self, register: Register) -> bool {
        let binary = self.code.binary;
        let find = || {
            let through_got = binary.users_through_got(&[], binary, self.entry);
            let calls = binary.users_of(self.entry).chain(through_got).filter(|it| it.is_call());
            let with_caller = calls.filter_map(|call| {
                let caller = binary.machine_code(&binary.piece_at(call.address)?);
                Some((call.address, DataFlow::of(caller)))
            });
            with_caller.take(MAX_CALLS).collect()
        };
        // Where results come in the registers of arguments, handing one on takes no instruction.
        let takes_it = |callee| {
            let code = binary.piece_at(callee).map(|piece| binary.machine_code(&piece));
            code.is_some_and(|code| DataFlow::of(code).reads(Place::Register(register), 8))
        };
        let is_used = |(call, caller): &(u64, DataFlow)| {
            caller.reads_result(*call, register) || caller.handed_on(*call, register).any(takes_it)
        };
        binary.is_user() && self.calls.get_or_init(find).iter().any(is_used)
    }
}

/// Closures and coroutines have names in braces.
fn is_closure(name: &str) -> bool {
    name.starts_with('{')
}

/// Keeps the last function's evidence, since each value that a return saves at the entry asks anew.
fn shared_callee(
    code: &CodeSpot,
    function: Scope,
    name: &str,
    abis: &'static [Abi],
) -> Option<Rc<Callee>> {
    thread_local! {
        static LAST: RefCell<Option<(Scope, Rc<Callee>)>> = const { RefCell::new(None) };
    }
    let last = LAST.take().filter(|(own, callee)| *own == function && callee.abis == abis);
    let callee = match last {
        Some((_, callee)) => callee,
        None => Rc::new(collect_evidence(code, function, name, abis)?),
    };
    LAST.set(Some((function, callee.clone())));
    Some(callee)
}

fn collect_evidence(
    code: &CodeSpot,
    function: Scope,
    name: &str,
    abis: &'static [Abi],
) -> Option<Callee> {
    let (entry, prototype) = (function.entry()?, function.prototype());
    let extent = function.ranges().find(|range| range.start == entry)?;
    let flow = DataFlow::of(code.binary.machine_code(&extent));
    let variables = function.variables();
    let sightings = prototype.parameters.iter().map(|(name, _)| {
        let is_it = |own: &&Variable| own.is_parameter && name.as_deref() == Some(own.name);
        let variable = variables.iter().find(is_it);
        variable.map(|own| sightings(code, function, own, &flow)).unwrap_or_default()
    });
    let ends_in_tuple = || prototype.parameters.last()?.1.name().map(|it| it.starts_with('('));
    Some(Callee {
        sightings: sightings.collect(),
        abis,
        has_environment: is_closure(name),
        spreads_tuple: matches!(name, "call" | "call_mut" | "call_once")
            && ends_in_tuple() == Some(true),
        prototype,
        flow,
        searches: rust_abi::Searches::default(),
    })
}

/// The conventions that a function may have, by its declaration.
fn declared_abis(code: &CodeSpot, name: &str, targets: &Targets) -> &'static [Abi] {
    let declared = || {
        let (file, line) = code.scope?.function().declared_at()?;
        // These crates' few `extern "C"` functions take only words, which both conventions pass alike.
        let standard = ["/library/core/", "/library/alloc/", "/library/std/"];
        if file.starts_with("/rustc/") && standard.iter().any(|folder| file.contains(folder)) {
            return Some(Abi::Rust);
        }
        abi_in(code.source(targets)?.get((line as usize).checked_sub(1)?)?, name)
    };
    match declared() {
        Some(Abi::Rust) => &[Abi::Rust],
        Some(Abi::C) => &[Abi::C],
        None => &[Abi::Rust, Abi::C],
    }
}

/// The convention that a line of source declares a function with.
fn abi_in(line: &str, name: &str) -> Option<Abi> {
    let (before, after) = line.split_once(&format!("fn {name}"))?;
    after.starts_with(['(', '<']).then_some(())?;
    let qualifiers = before.rsplit(['{', '}', ';', ']']).next()?;
    match qualifiers.split_once("extern").map(|(_, abi)| abi.trim()) {
        // A macro's parameter may stand for `extern`.
        None => (!qualifiers.contains(['$', '#'])).then_some(Abi::Rust),
        Some("" | "\"C\"" | "\"C-unwind\"" | "\"system\"") => Some(Abi::C),
        Some(_) => None,
    }
}

/// Where DWARF first has a parameter, traced back to where the caller left it.
fn sightings(
    code: &CodeSpot,
    function: Scope,
    parameter: &Variable,
    flow: &DataFlow,
) -> Vec<Sighting> {
    let at = |address| Position { address, view: View::Step(0) };
    let Some(first) = parameter.die.first_placed().or(function.entry().map(at)) else {
        return Vec::new();
    };
    let description = parameter.die.describe(Some(first));
    let source = |register| flow.argument_in(register, first.address);
    if !description.is_from_list() && description.needs_frame() {
        // The offset counts from the finished frame, which a function may set up only on some paths.
        let frameless = Some(CallFrame::without_frame(code.binary.arch()));
        let has_frame = |address: &u64| code.binary.frames().call_frame(*address) != frameless;
        let ready = function.rows().find(|row| row.ends_prologue).map(|row| row.address);
        let ready =
            ready.filter(|at| has_frame(at) || !function.rows().any(|it| has_frame(&it.address)));
        let size = parameter.die.type_of().size().unwrap_or(0);
        return match ready.and_then(|at| function.frame_offset(code.binary, &description, at)) {
            _ if size == 0 => Vec::new(),
            Some(slot @ 0..) => vec![Sighting::Slot(slot)],
            Some(slot) => Vec::from_iter(flow.spilled_arguments().filter_map(|(start, place)| {
                let within = u64::try_from(start.checked_sub(slot)?).ok()?;
                (within < size).then_some(Sighting::Bytes(within, place))
            })),
            None => Vec::new(),
        };
    }
    if let Some(slot @ 0..) = function.frame_offset(code.binary, &description, first.address) {
        return vec![Sighting::Slot(slot)];
    }
    if let Some((Some(register), 0)) = description.slot(function) {
        return Vec::from_iter(source(register).map(Sighting::Address));
    }
    // Nothing tells which part of a wider value a lone register holds.
    let whole = description.register().filter(|_| parameter.die.type_of().size() <= Some(8));
    let pieces = description.register_pieces().into_iter().chain(whole.map(|it| (0, it)));
    pieces
        .filter_map(|(offset, register)| Some(Sighting::Bytes(offset, source(register)?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_declaration_names_its_convention() {
        for (line, abi) in [
            ("    pub(crate) const fn get<T>(&self) -> T {", Some(Abi::Rust)),
            ("#[unsafe(no_mangle)] pub unsafe extern \"C\" fn get(at: u8) {", Some(Abi::C)),
            ("extern \"C\" fn other() {} fn get() {}", Some(Abi::Rust)),
            ("extern \"win64\" fn get() {", None),
            ("$($qualifier)* fn get() {", None),
            ("fn get_all() {", None),
            ("#[derive(Getters)]", None),
        ] {
            assert!(abi_in(line, "get") == abi, "{line}");
        }
    }
}
