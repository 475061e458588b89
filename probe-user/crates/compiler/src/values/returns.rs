//! What a call gives back, how long it took, and who made it.

mod failure;

use std::cell::LazyCell;
use std::ops::Range;

pub(super) use failure::is_errno;
use probe_binary::arch::abi::{self, Convention, Passing};
use probe_binary::arch::{DataFlow, Place};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Language, Scope, Variable};
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Body, Kind, Member, Record, Tag, Type};
use probe_common::Status;
use probe_common::plan::{BinaryOp, Context, Expr, Space};
use probe_common::record::Style;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::convention::{self, Evidence, is_go_function};
use super::parameters::{go_location, passed_location};
use super::stack_slots::StackSlots;
use super::{Form, Lowerer, Operand};
use crate::lang::point::FunctionName;
use crate::places::{CodeSpot, Copy, Inlines, find_copies};

/// The most address ranges that one comparison of `$caller` may test.
pub(super) const MAX_RANGES: usize = 500;

impl<'a> Lowerer<'a> {
    pub(super) fn returning(&self, word: &str) -> Result<&'a CodeSpot> {
        let code = self.code().filter(|_| self.spot.kind == SiteKind::Return);
        code.ok_or_else(|| {
            Error::request(format!("{word} is known only at a return"))
                .hint("add %return to the point")
        })
    }

    pub(crate) fn has_result(&self) -> bool {
        match self
            .code()
            .and_then(|code| code.scope_with_variables().filter(|_| is_go_function(code)))
        {
            Some(function) => function.variables().iter().any(|variable| variable.is_result),
            None => self
                .prototype()
                .is_none_or(|prototype| !matches!(prototype.result.kind(), Kind::Void)),
        }
    }

    /// Fails unless the site is at the end of a function's call or of a system call.
    pub(super) fn require_end_of_call(&self, word: &str) -> Result<()> {
        if self.ending_syscall().is_some() { Ok(()) } else { self.returning(word).map(drop) }
    }

    /// A `long` that is shown with its error's name.
    pub(super) fn error_code(&self, value: Expr) -> Operand {
        Operand::computed(Type::integer(64, true), value, self.pointer_space())
            .in_form(Form::Styled(Style::Errno))
    }

    pub(crate) fn result(&mut self) -> Result<Operand> {
        if let Some(call) = self.ending_syscall() {
            return Ok(self.syscall_result(call));
        }
        let (code, space) = (self.returning("$retval")?, self.pointer_space());
        if !self.has_result() {
            return Err(Error::request("this function returns nothing"));
        }
        let in_rust = self.rust_result();
        let is_proved = in_rust.is_some();
        let in_register = Location::Word(Expr::Register(self.arch().result_register()));
        let (ty, location) = match (code.scope_with_variables(), self.prototype()) {
            (Some(function), _) if is_go_function(code) => go_results(code, function),
            (_, None) if is_go_function(code) && code.binary.is_go_abi0_at(code.address()) => {
                (Type::integer(64, true), Location::Absent(Status::Unsupported))
            }
            (_, None) => (Type::integer(64, true), in_register),
            (_, Some(prototype)) if let Some(location) = in_rust => (prototype.result, location),
            (scope, Some(prototype)) => {
                let is_c = scope.is_none_or(|scope| {
                    matches!(scope.source_unit().language, Language::C | Language::Cpp)
                });
                let is_scalar = matches!(
                    prototype.result.kind(),
                    Kind::Int { .. } | Kind::Enum { .. } | Kind::Pointer(_) | Kind::Reference(_)
                );
                // Other languages have their own ways with structs, and so has an optimiser that
                // sees all the callers.
                let is_gccs_clone = is_c
                    && scope.is_some_and(|scope| scope.source_unit().is_from_gcc)
                    && code.symbol.is_some_and(|symbol| symbol.is_clone());
                let location = convention::of(code)
                    .or((is_scalar || is_gccs_clone).then_some(Convention::standard(self.arch())))
                    .and_then(|own| match own.result(&prototype.result) {
                        Passing::Indirect(_) if !self.arch().returns_result_address() => {
                            Some(self.result_at(|entry| entry.passed_result_address()))
                        }
                        passing => passed_location(self.arch(), &passing, space),
                    });
                (prototype.result, location.unwrap_or(Location::Absent(Status::Unsupported)))
            }
        };
        let location = if is_proved || location.absence().is_some() || keeps_result(code) {
            location
        } else {
            Location::OPTIMIZED_OUT
        };
        // Error numbers come as an `int` or wider.
        let is_narrow = ty.size().is_some_and(|size| size < 4);
        let result = Operand::new(ty, location, space);
        Ok(if is_narrow { result } else { result.in_form(Form::Styled(Style::Errno)) })
    }

    pub(super) fn latency(&mut self) -> Result<Operand> {
        self.require_end_of_call("$latency")?;
        if self.syscall().is_some_and(|call| !call.returns()) {
            return Ok(self.duration(Expr::Absent(Status::Undefined)));
        }
        let nanoseconds = |value, space| Operand::computed(Type::integer(64, false), value, space);
        let start = self.at_entry("$latency", |entry| {
            Ok(nanoseconds(Expr::Context(Context::Time), entry.pointer_space()))
        })?;
        // A filter and a table must see the same value.
        let fresh = self.builder.local();
        let now = Expr::Local(*self.span()?.now.get_or_insert(fresh));
        Ok(nanoseconds(now.binary(BinaryOp::Sub, start.location.bits(0, 64)), start.space)
            .in_form(Form::Styled(Style::Duration)))
    }

    pub(super) fn caller(&mut self) -> Result<Operand> {
        let code = self.code().ok_or_else(|| {
            Error::request("only a place in code has a caller")
                .hint("--stack shows where a hit comes from")
        })?;
        if let Some(name) = code.scope.and_then(|scope| scope.calls().nth(1)?.name()) {
            return Ok(self.label(&name));
        }
        let space = self.pointer_space();
        let address = match self.spot.kind {
            SiteKind::Return if code.binary.is_user() || self.return_probe_hides_caller() => {
                return self.at_entry("$caller", |entry| entry.caller());
            }
            // By now the kernel's return probe has been in the return address's place.
            SiteKind::Return => Expr::Register(self.arch().program_counter()),
            _ => self.return_address(),
        };
        Ok(Operand::computed(Type::void().pointer(), address, space).in_form(Form::Caller))
    }

    /// The address to put first in a kernel stack, where the walk starts with a wrong one. That is at
    /// a return probe that hides the caller, if the return address was in a link register.
    pub(crate) fn first_frame_at_return(&mut self) -> Option<Expr> {
        let is_kernel_return = self.spot.kind == SiteKind::Return && !self.code()?.binary.is_user();
        let is_wrong = is_kernel_return
            && self.arch().link_register().is_some()
            && self.return_probe_hides_caller();
        let saved = is_wrong.then(|| self.caller())?;
        Some(saved.map_or(Expr::Absent(Status::Unsupported), |it| it.location.bits(0, 64)))
    }

    /// Kernels whose trampoline still has this name report its address as the one returned to.
    fn return_probe_hides_caller(&self) -> bool {
        self.vmlinux()
            .is_some_and(|kernel| !kernel.symbols().named("kretprobe_trampoline").is_empty())
    }

    /// A result in memory, whose address the caller has passed at the entry in this place.
    pub(super) fn result_at(
        &mut self,
        place: impl FnOnce(&mut Lowerer<'_>) -> Location,
    ) -> Location {
        let space = self.pointer_space();
        if let Some(address) = &self.result_address {
            return Location::Memory(space, address.clone());
        }
        let address = |entry: &mut Lowerer<'_>| {
            Ok(Operand::new(Type::integer(64, false), place(entry), space))
        };
        match self.at_entry("the address of the result", address) {
            Ok(saved) => Location::memory(space, saved.location.bits(0, 64)),
            Err(_) => Location::OPTIMIZED_OUT,
        }
    }

    /// At an entry, the address for a large result. The site may be past a prologue that has moved it.
    fn passed_result_address(&self) -> Location {
        let register = self.arch().result_address_register();
        match self.code() {
            Some(code) if !code.is_first_instruction() => {
                let function =
                    code.binary.extent(code.address()).into_iter().next().unwrap_or_default();
                let flow = DataFlow::of(code.binary.machine_code(&function));
                self.held_in(flow.holder_of(Place::Register(register), 8, code.address()))
            }
            _ => Location::Word(Expr::Register(register)),
        }
    }

    pub(super) fn held_in(&self, place: Option<Place>) -> Location {
        match place {
            Some(Place::Register(register)) => Location::Word(Expr::Register(register)),
            Some(Place::Stack(offset)) => Location::memory(
                self.pointer_space(),
                self.call_frame().plus(offset.cast_unsigned()),
            ),
            None => Location::OPTIMIZED_OUT,
        }
    }

    /// Whether the call was made by a function of that name, which must be in the site's binary.
    pub(super) fn is_called_by(&mut self, caller: &Operand, name: &str) -> Result<Expr> {
        let binary =
            self.code().ok_or_else(|| Error::request("only a place in code has a caller"))?.binary;
        let ranges = self.code_of_function(binary, name).map_err(|error| {
                error.hint("$caller compares only with functions of the probed binary; --by '$caller' names any")
            })?;
        if ranges.len() > MAX_RANGES {
            return Err(Error::request(format!(
                "`{name}` is inlined in too many places to compare with"
            ))
            .hint("group by it: --by '$caller'"));
        }
        Ok(self.ends_in(caller.location.bits(0, 64), ranges))
    }

    /// The code of all the copies of a function, without what was inlined in them.
    pub(super) fn code_of_function(
        &self,
        binary: &'static Binary,
        name: &str,
    ) -> Result<Vec<(&'static Binary, Range<u64>)>> {
        let wanted = FunctionName { name: name.to_owned(), is_glob: false, qualifier: None };
        let copies = find_copies(&self.around.targets.around(binary), &wanted, Inlines::Default)?;
        Ok(copies
            .iter()
            .flat_map(|copy| own_code(copy).into_iter().map(|range| (copy.binary, range)))
            .collect())
    }

    /// Whether the instruction that ends at this address lies in one of the ranges.
    pub(super) fn ends_in(
        &mut self,
        end: Expr,
        ranges: Vec<(&'static Binary, Range<u64>)>,
    ) -> Expr {
        let mut body = Vec::new();
        let call = self.builder.keep(end.with_const(BinaryOp::Sub, 1), &mut body);
        let tests = ranges.into_iter().map(|(binary, range)| {
            call.clone()
                .binary(BinaryOp::Sub, self.loaded_address(binary, range.start))
                .with_const(BinaryOp::Lt { signed: false }, range.end - range.start)
        });
        tests.fold(Expr::Const(0), |any, test| any.binary(BinaryOp::Or, test)).after(body)
    }
}

/// The code of a copy itself, without what was inlined in it.
fn own_code(copy: &Copy) -> Vec<Range<u64>> {
    let Some(scope) = copy.scope else { return copy.binary.extent(copy.address) };
    let inner = scope
        .instances()
        .filter(|inner| inner.inlined_in() == Some(scope) && !inner.is_rejoined_part());
    inner.flat_map(Scope::ranges).fold(scope.ranges().collect(), |own: Vec<Range<u64>>, hole| {
        let around = |range: Range<u64>| {
            [range.start..range.end.min(hole.start), range.start.max(hole.end)..range.end]
        };
        own.into_iter().flat_map(around).filter(|range| !range.is_empty()).collect()
    })
}

/// An optimiser that sees all of a function's callers drops a result that none of them uses.
fn keeps_result(code: &CodeSpot) -> bool {
    let is_clone = code.symbol.is_some_and(|symbol| symbol.is_clone());
    let is_at_its_mercy =
        code.scope.is_some_and(|scope| !scope.source_unit().is_from_gcc && !scope.is_unoptimized())
            && code.symbol.is_none_or(|symbol| !symbol.is_global);
    let text = code
        .binary
        .layout()
        .filter(|file| !file.is_relocatable())
        .and_then(|file| file.section_at(code.address()));
    let Some(text) =
        text.map(|text| code.binary.machine_code(&text.range)).filter(|it| !it.bytes.is_empty())
    else {
        return !is_clone;
    };
    if is_go_function(code) || !(is_clone || is_at_its_mercy) {
        return true;
    }
    // A caller that knows the register to be left alone may go on to read what it had put there.
    let register = code.binary.arch().result_register();
    let extent = code.binary.extent(code.address());
    if !extent.iter().any(|piece| code.binary.machine_code(piece).may_change(register)) {
        return false;
    }
    let mut readers = text.result_is_read(code.function_address()).peekable();
    (readers.peek().is_none() && !is_clone) || readers.any(|reads| reads)
}

/// Where the convention puts results on the stack. That depends on parameters that DWARF may leave
/// out, so the others must be in their places, and the code must fill the first result's slot.
fn go_result_slots(code: &CodeSpot, function: Scope) -> Option<Vec<Option<u64>>> {
    let slots = convention::go_frame(code, function)?.results;
    let first = *slots.iter().flatten().next()?;
    let fits = convention::go_evidence(code, usize::MAX) != Evidence::Contradicts;
    (fits && StackSlots::new(code, function).fills(first.cast_signed())).then_some(slots)
}

/// A Go function's result; several make a struct.
fn go_results(code: &CodeSpot, function: Scope) -> (Type, Location) {
    let results = convention::go_results(function);
    let types: Vec<Type> = results.iter().map(|result| result.die.type_of()).collect();
    let has_registers = !code.binary.is_go_abi0_at(code.address());
    let described = |result: &Variable| match result.die.describe(None).slot(function)? {
        (None, offset @ 0..) => Some(offset.cast_unsigned()),
        _ => None,
    };
    let slots = LazyCell::new(|| go_result_slots(code, function).unwrap_or_default());
    let locate = |(at, (passing, result))| {
        let in_registers = go_location(passing).filter(|_| has_registers);
        let on_stack = || {
            let offset = described(result).or_else(|| *slots.get(at)?)?;
            Some(Location::Memory(Space::User, code.binary.arch().above_cfa_without_frame(offset)))
        };
        in_registers.or_else(on_stack).unwrap_or(Location::Absent(Status::Unsupported))
    };
    let passings = abi::go_results(code.binary.arch(), &types);
    let locations: Vec<_> = passings.iter().zip(&results).enumerate().map(locate).collect();
    if let ([ty], [location]) = (&types[..], &locations[..]) {
        return (ty.clone(), location.clone());
    }
    let (mut members, mut pieces, mut bit_offset) = (Vec::new(), Vec::new(), 0u64);
    for ((result, ty), location) in results.iter().zip(types).zip(locations) {
        let bits = ty.size().unwrap_or(0).saturating_mul(8);
        members.push(Member {
            name: Some(result.name.trim_start_matches('~').to_owned()),
            ty,
            bit_offset,
            bits: None,
        });
        pieces.push((bits, location));
        bit_offset = bit_offset.saturating_add(bits);
    }
    let body = Body::plain(bit_offset / 8, members);
    (Kind::Record(Record::new(Tag::Struct, None, || Some(body))).into(), Location::Pieces(pieces))
}
