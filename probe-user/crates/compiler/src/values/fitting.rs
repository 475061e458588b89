//! Checks a location from DWARF against the variable's type, since compilers emit some that are false.

use std::ops::Range;

use probe_binary::arch::abi;
use probe_binary::debuginfo::dwarf::{Language, Scope, Unit};
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::arch::Arch;
use probe_common::plan::Expr;

/// Returns the location if its pieces add up to the type, or a repaired one if only padding is
/// missing. Otherwise the value is `optimized_out`.
pub(super) fn fitted(location: Location, ty: &Type, unit: &Unit) -> Location {
    let is_llvm = !unit.is_from_gcc && unit.language != Language::Go;
    let location = if is_llvm { without_bad_spills(unit.arch(), location, ty) } else { location };
    let Some(bits) = ty.size().map(|size| size.saturating_mul(8)) else { return location };
    match location {
        Location::Pieces(pieces) => {
            let total = pieces.iter().fold(0u64, |sum, (bits, _)| sum.saturating_add(*bits));
            match unit.language {
                Language::Go => with_padding(&pieces, ty),
                // The last piece may be a whole register, but none starts past the end.
                _ if pieces.last().is_some_and(|(last, _)| total.saturating_sub(*last) >= bits) => {
                    None
                }
                _ => Some(Location::Pieces(pieces)),
            }
            .unwrap_or(Location::OPTIMIZED_OUT)
        }
        // Nothing tells which part of the record the register holds.
        Location::Word(Expr::Register(_)) if bits > 64 && ty.record().is_some() => {
            Location::OPTIMIZED_OUT
        }
        location => location,
    }
}

/// LLVM loses track of what it spills. It may give the address of the slot in place of the value, or
/// give the place of one member for another too.
fn without_bad_spills(arch: Arch, location: Location, ty: &Type) -> Location {
    let checked = |piece: &Location, bit: u64| match piece {
        Location::Word(value) if is_from_stack_pointer(arch, value) && !has_pointer_at(ty, bit) => {
            Location::OPTIMIZED_OUT
        }
        other => other.clone(),
    };
    let Location::Pieces(pieces) = &location else { return checked(&location, 0) };
    let starts = pieces
        .iter()
        .scan(0u64, |end, (bits, _)| Some(std::mem::replace(end, end.saturating_add(*bits))));
    let placed = Vec::from_iter(starts.zip(pieces));
    // Two numbers can be equal and share a register, but a pointer is never its own length.
    let clashes = |(start, piece): (u64, &Location), (other_start, other): (u64, &Location)| match (
        piece, other,
    ) {
        _ if start == other_start => false,
        (Location::Memory(_, a), Location::Memory(_, b)) => a == b,
        (Location::Word(Expr::Register(a)), Location::Word(Expr::Register(b))) => {
            a == b && has_pointer_at(ty, start) != has_pointer_at(ty, other_start)
        }
        _ => false,
    };
    let check = |(start, (bits, piece)): &(u64, &(u64, Location))| {
        let is_shared =
            placed.iter().any(|(at, (_, other))| clashes((*start, piece), (*at, other)));
        (*bits, if is_shared { Location::OPTIMIZED_OUT } else { checked(piece, *start) })
    };
    Location::Pieces(placed.iter().map(check).collect())
}

/// Whether it is computed from the stack pointer itself, and not from what lies there.
fn is_from_stack_pointer(arch: Arch, value: &Expr) -> bool {
    let is = |part| is_from_stack_pointer(arch, part);
    match value {
        Expr::Register(register) => *register == arch.stack_pointer(),
        Expr::Unary(_, inner) => is(inner),
        Expr::Binary(_, a, b) => is(a) || is(b),
        Expr::Select { then, otherwise, .. } => is(then) || is(otherwise),
        _ => false,
    }
}

fn has_pointer_at(ty: &Type, bit: u64) -> bool {
    abi::typed_scalars(ty).into_iter().flatten().any(|(bytes, ty)| {
        bytes.start == bit / 8 && matches!(ty.kind(), Kind::Pointer(_) | Kind::Reference(_))
    })
}

/// Go lists a piece for each scalar. Those for the padding between them are missing, or misplaced.
fn with_padding(pieces: &[(u64, Location)], ty: &Type) -> Option<Location> {
    let in_bits = |bytes: Range<u64>| bytes.start.saturating_mul(8)..bytes.end.saturating_mul(8);
    let scalars: Vec<_> = abi::scalars(ty)?.into_iter().map(in_bits).collect();
    let is_given = |piece: &&(u64, Location)| piece.1.absence() != Some(Status::OptimizedOut);
    let given: Vec<_> = pieces.iter().filter(is_given).collect();
    let is_one_each = |pieces: &Vec<&(u64, Location)>| {
        scalars.iter().map(|bits| bits.end - bits.start).eq(pieces.iter().map(|(bits, _)| *bits))
    };
    let Some(own) = [given, pieces.iter().collect()].into_iter().find(is_one_each) else {
        // Some scalars have no place. The others count if the pieces lie as the type's members do.
        let mut end = 0u64;
        let is_in_place = pieces.iter().all(|piece| {
            let start = end;
            end = end.saturating_add(piece.0);
            !is_given(&piece) || scalars.contains(&(start..end))
        });
        return (is_in_place && end >= scalars.last()?.end)
            .then(|| Location::Pieces(pieces.to_vec()));
    };
    let (mut padded, mut end) = (Vec::new(), 0);
    for (scalar, piece) in scalars.iter().zip(own) {
        let gap = scalar.start.checked_sub(end)?;
        padded.extend((gap > 0).then_some((gap, Location::Word(Expr::Const(0)))));
        padded.push(piece.clone());
        end = scalar.end;
    }
    Some(Location::Pieces(padded))
}

/// Rust passes a large value by its address. Once the registers are used up that goes on the stack,
/// and LLVM may then describe the address's slot as the value's own. An `extern "C"` function does
/// have the value there, and DWARF doesn't say which kind a function is.
pub(super) fn may_be_rust_address(function: Scope, position: usize) -> bool {
    let prototype = function.prototype();
    // A closure also takes what it has captured.
    let hidden = usize::from(function.name().is_some_and(|name| name.contains("closure")));
    let size = |ty: &Type| ty.size().unwrap_or(0);
    let most_registers = |(_, ty): &(_, Type)| match (ty.kind(), size(ty)) {
        (Kind::Float { .. }, _) | (_, 0) => 0,
        (Kind::Record(_) | Kind::Opaque { .. }, 2..=32) | (_, 16) => 2,
        _ => 1,
    };
    let before: usize = prototype.parameters.iter().take(position).map(most_registers).sum();
    hidden + before + usize::from(size(&prototype.result) > 8)
        >= function.unit().arch().argument_registers().len()
        && prototype.parameters.get(position).is_some_and(|(_, ty)| size(ty) > 8)
}
