//! What calling conventions ask of a type: its alignment, its scalars, and its classes by System V.

use std::ops::Range;

use crate::types::{Kind, MAX_TYPE_DEPTH, Passed, Type};

/// The class of eight bytes of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// No member is there. Debug info leaves out unnamed bit-fields, for which compilers differ.
    Unknown,
    /// Only empty C++ classes are there.
    Empty,
    Integer,
    Sse,
    X87,
    Memory,
}

pub(super) enum Classified {
    Registers(Vec<Class>),
    Memory,
    /// In memory as a parameter, but in a register as a result.
    X87,
    /// C++ passes its address.
    Reference,
}

/// The most members and elements that are looked at to tell how one value is passed.
const MAX_VISITS: usize = 10_000;

/// Ends a walk through a damaged type that holds itself.
#[derive(Default)]
pub(super) struct Budget(usize);

impl Budget {
    pub(super) fn spend(&mut self, depth: usize) -> Option<()> {
        self.0 += 1;
        (self.0 < MAX_VISITS && depth < MAX_TYPE_DEPTH).then_some(())
    }
}

pub(super) fn classify(ty: &Type) -> Option<Classified> {
    match ty.kind() {
        Kind::Void => return Some(Classified::Registers(Vec::new())),
        Kind::Record(_) if is_by_reference(ty, &mut Budget::default(), 0)? => {
            return Some(Classified::Reference);
        }
        // An array by value is a vector, whose place depends on the compiler's options.
        Kind::Array { .. } | Kind::Opaque { .. } => return None,
        _ => {}
    }
    classify_aggregate(ty)
}

/// A large record is returned in memory, whether or not C++ may copy its bytes.
pub(super) fn classify_result(ty: &Type) -> Option<Classified> {
    let is_large = || ty.record().is_some() && ty.size() > Some(16);
    classify(ty).or_else(|| is_large().then(|| classify_aggregate(ty))?)
}

/// By its size and its members alone.
pub(super) fn classify_aggregate(ty: &Type) -> Option<Classified> {
    let size = ty.size()?;
    if size > 16 {
        // A wide vector in it may travel in a register.
        return alignment(ty).map(|_| Classified::Memory);
    }
    let mut parts = Parts {
        classes: vec![Class::Unknown; size.div_ceil(8) as usize],
        budget: Budget::default(),
    };
    parts.add(ty, 0, 0)?;
    Some(match parts.classes.as_mut_slice() {
        [Class::X87, Class::X87] => Classified::X87,
        classes if classes.contains(&Class::X87) || classes.contains(&Class::Memory) => {
            Classified::Memory
        }
        classes if classes.contains(&Class::Unknown) => return None,
        _ => Classified::Registers(parts.classes),
    })
}

/// Whether it is, or holds, what C++ can't copy byte for byte.
pub(super) fn is_by_reference(ty: &Type, budget: &mut Budget, depth: usize) -> Option<bool> {
    budget.spend(depth)?;
    match ty.kind() {
        Kind::Array { element, .. } => is_by_reference(element, budget, depth + 1),
        Kind::Record(record) => {
            let body = record.body()?;
            let mut verdict = (body.passed != Passed::Conditionally)
                .then_some(body.passed == Passed::ByReference);
            for member in &body.members {
                if verdict == Some(true) {
                    break;
                }
                let own = is_by_reference(&member.ty, budget, depth + 1);
                verdict = if own == Some(false) { verdict } else { own };
            }
            verdict
        }
        _ => Some(false),
    }
}

struct Parts {
    classes: Vec<Class>,
    budget: Budget,
}

impl Parts {
    fn add(&mut self, ty: &Type, offset: u64, depth: usize) -> Option<()> {
        self.budget.spend(depth)?;
        match ty.kind() {
            _ if ty.size() == Some(0) => Some(()),
            Kind::Record(record) => {
                let body = record.body().filter(|body| body.passed != Passed::Specially)?;
                let members = body.data_members();
                // Only an empty C++ class has a size without members.
                if members.is_empty() {
                    return self.merge(offset, body.size, Class::Empty).filter(|()| body.size <= 1);
                }
                members.iter().try_for_each(|member| {
                    let start = offset.checked_add(member.bit_offset / 8)?;
                    match member.bits {
                        Some(bits) => {
                            let len = (member.bit_offset % 8 + u64::from(bits)).div_ceil(8);
                            self.merge(start, len, Class::Integer)
                        }
                        None => self.add(&member.ty, start, depth + 1),
                    }
                })
            }
            Kind::Array { element, len } => (0..len.unwrap_or(0)).try_for_each(|index| {
                self.add(
                    element,
                    offset.checked_add(index.checked_mul(element.size()?)?)?,
                    depth + 1,
                )
            }),
            _ if !offset.is_multiple_of(scalar_alignment(ty)?) => self.merge(0, 1, Class::Memory),
            Kind::Float { size: 16, .. } => self.merge(offset, 16, Class::X87),
            Kind::Float { .. } => self.merge(offset, ty.size()?, Class::Sse),
            _ => self.merge(offset, ty.size()?, Class::Integer),
        }
    }

    fn merge(&mut self, offset: u64, len: u64, new: Class) -> Option<()> {
        for byte in offset..offset.checked_add(len)? {
            let class = self.classes.get_mut((byte / 8) as usize)?;
            *class = match (*class, new) {
                (Class::Unknown | Class::Empty, _) => new,
                (old, _) if old == new || new == Class::Empty => old,
                (Class::Memory, _) | (_, Class::Memory) => Class::Memory,
                (Class::Integer, _) | (_, Class::Integer) => Class::Integer,
                (Class::X87, _) | (_, Class::X87) => Class::Memory,
                _ => Class::Sse,
            };
        }
        Some(())
    }
}

fn scalar_alignment(ty: &Type) -> Option<u64> {
    match ty.kind() {
        Kind::Opaque { .. } => None,
        _ => ty.size(),
    }
    .filter(|alignment| alignment.is_power_of_two())
}

/// As the members imply it, or as rustc states it. None for a C record that has its own.
pub fn alignment(ty: &Type) -> Option<u64> {
    alignment_within(ty, &mut Budget::default(), 0)
}

fn alignment_within(ty: &Type, budget: &mut Budget, depth: usize) -> Option<u64> {
    budget.spend(depth)?;
    match ty.kind() {
        Kind::Array { element, .. } => alignment_within(element, budget, depth + 1),
        Kind::Record(record) => {
            let body = record.body().filter(|body| body.passed != Passed::Specially)?;
            if body.alignment.is_some() {
                return body.alignment;
            }
            let (mut largest, mut is_packed) = (1, false);
            for member in &body.members {
                let own = alignment_within(&member.ty, budget, depth + 1)?;
                is_packed |= member.bits.is_none() && !(member.bit_offset / 8).is_multiple_of(own);
                largest = largest.max(own);
            }
            Some(if is_packed || !body.size.is_multiple_of(largest) { 1 } else { largest })
        }
        _ => scalar_alignment(ty),
    }
}

/// The bytes of each member that has no members itself, in the order of declaration.
/// Those of a union, or of the variants of a Rust enum, overlap.
pub fn scalars(ty: &Type) -> Option<Vec<Range<u64>>> {
    Some(typed_scalars(ty)?.into_iter().map(|(bytes, _)| bytes).collect())
}

pub fn typed_scalars(ty: &Type) -> Option<Vec<(Range<u64>, Type)>> {
    let (mut found, mut pending) = (Vec::new(), vec![(ty.clone(), 0u64, 0)]);
    let mut budget = Budget::default();
    while let Some((ty, offset, depth)) = pending.pop() {
        budget.spend(depth)?;
        match ty.kind() {
            Kind::Record(record) => {
                for member in record.body()?.data_members().iter().rev() {
                    let start = offset.checked_add(member.bit_offset / 8)?;
                    pending.push((member.ty.clone(), start, depth + 1));
                }
            }
            Kind::Array { element, len: Some(1) } => {
                pending.push((element.clone(), offset, depth + 1));
            }
            _ => found.push((offset..offset.checked_add(ty.size()?)?, ty.clone())),
        }
    }
    found.retain(|(bytes, _)| !bytes.is_empty());
    Some(found)
}
