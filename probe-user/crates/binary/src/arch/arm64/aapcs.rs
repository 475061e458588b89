//! Where Arm's Procedure Call Standard (AAPCS64) puts parameters and results.

use probe_common::arch::{Arch, Register};

use crate::arch::abi::{Part, Passing, VECTOR_REGISTERS};
use crate::arch::classify::{Budget, alignment, is_by_reference};
use crate::types::{Kind, Prototype, Type};

/// The most members of a struct of floats that travels in vector registers.
const MOST_FLOATS: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::arch) enum Class {
    /// Its words go in general registers.
    Integers,
    /// It is so many floats of one size, each of which takes a vector register.
    Floats(usize),
    /// The address of a copy is passed.
    Address,
}

pub(in crate::arch) fn classify(ty: &Type) -> Option<Class> {
    match ty.kind() {
        // An array by value is a vector.
        Kind::Array { .. } | Kind::Opaque { .. } => None,
        Kind::Record(_) => {
            match (is_by_reference(ty, &mut Budget::default(), 0), classify_by_members(ty)) {
                (Some(true), _) | (_, Some(Class::Address)) => Some(Class::Address),
                (known, own) => known.and(own),
            }
        }
        Kind::Void => Some(Class::Integers),
        _ => classify_by_members(ty),
    }
}

pub(in crate::arch) fn classify_by_members(ty: &Type) -> Option<Class> {
    let size = ty.size()?;
    let floats = match size {
        ..=64 => float_size(ty, &mut Budget::default(), 0)?,
        _ => Floats::No,
    };
    Some(match floats {
        Floats::Of(own) if size / own <= MOST_FLOATS => Class::Floats((size / own) as usize),
        _ if size > 16 => Class::Address,
        _ => Class::Integers,
    })
}

/// Whether a type is made of floats of one size, without padding.
#[derive(Clone, Copy, PartialEq)]
enum Floats {
    No,
    /// It has no scalars at all.
    Empty,
    Of(u64),
}

/// `None` if it has a part of an unknown type, which may be a vector or a complex number.
fn float_size(ty: &Type, budget: &mut Budget, depth: usize) -> Option<Floats> {
    budget.spend(depth)?;
    Some(match ty.kind() {
        Kind::Opaque { .. } => return None,
        Kind::Float { size: size @ 1.., .. } => Floats::Of((*size).into()),
        Kind::Array { len: None | Some(0), .. } => Floats::No,
        Kind::Array { element, .. } => float_size(element, budget, depth + 1)?,
        Kind::Record(record) => {
            let (mut all, mut end) = (Floats::Empty, 0);
            for member in record.body()?.data_members().iter() {
                let own = float_size(&member.ty, budget, depth + 1)?;
                if own == Floats::Empty {
                    continue;
                }
                if (all != Floats::Empty && own != all) || member.bit_offset / 8 > end {
                    return Some(Floats::No);
                }
                (all, end) =
                    (own, end.max((member.bit_offset / 8).checked_add(member.ty.size()?)?));
            }
            if all == Floats::Empty || Some(end) == ty.size() { all } else { Floats::No }
        }
        _ => Floats::No,
    })
}

/// One for each parameter. After a type that can't be classified, nothing is known.
pub(in crate::arch) fn parameters(prototype: &Prototype) -> Vec<Passing> {
    let mut taken = Taken::default();
    let mut passings =
        Vec::from_iter(prototype.parameters.iter().map_while(|(_, ty)| taken.pass(ty)));
    passings.resize(prototype.parameters.len(), Passing::Unknown);
    passings
}

/// A result comes back where it would go as the first parameter.
pub(in crate::arch) fn result(ty: &Type) -> Passing {
    match classify(ty) {
        _ if matches!(ty.kind(), Kind::Void) => Passing::Parts(Vec::new()),
        Some(Class::Address) => {
            Passing::Indirect(Box::new(Passing::Parts(vec![Part::Register(Register::X8)])))
        }
        _ => Taken::default().pass(ty).unwrap_or(Passing::Unknown),
    }
}

/// What the parameters so far have taken. One that doesn't fit takes all that are left of its kind.
#[derive(Default)]
struct Taken {
    integers: usize,
    vectors: usize,
    stack: u64,
}

impl Taken {
    fn pass(&mut self, ty: &Type) -> Option<Passing> {
        let (class, size) = (classify(ty)?, ty.size()?);
        let words = size.div_ceil(8) as usize;
        match class {
            Class::Address => return Some(Passing::Indirect(Box::new(self.pass(&ty.pointer())?))),
            Class::Floats(count) => {
                self.vectors += count;
                if self.vectors <= VECTOR_REGISTERS {
                    return Some(Passing::Parts(vec![Part::Vector; words]));
                }
            }
            Class::Integers => {
                let first =
                    self.integers.next_multiple_of(if alignment(ty)? >= 16 { 2 } else { 1 });
                self.integers = first + words;
                if let Some(registers) = Arch::Arm64.argument_registers().get(first..self.integers)
                {
                    return Some(Passing::Parts(
                        registers.iter().copied().map(Part::Register).collect(),
                    ));
                }
            }
        }
        let start = self.stack.checked_next_multiple_of(alignment(ty)?.clamp(8, 16))?;
        self.stack = start.checked_add(size)?;
        Some(Passing::Stack { offset: start })
    }
}
