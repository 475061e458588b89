//! Sorts types into the classes of the System V calling convention.

use crate::debuginfo::types::{Kind, MAX_TYPE_DEPTH, Passed, Type};

/// The class of eight bytes of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Empty,
    Integer,
    Sse,
    /// In the same register as the part before.
    SseUpper,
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

/// Ends a walk through a damaged type that holds itself.
#[derive(Default)]
pub(super) struct Budget(usize);

impl Budget {
    pub(super) fn spend(&mut self, depth: usize) -> Option<()> {
        self.0 += 1;
        (self.0 < 10_000 && depth < MAX_TYPE_DEPTH).then_some(())
    }
}

pub(super) fn classify(ty: &Type) -> Option<Classified> {
    match ty.kind() {
        Kind::Void => return Some(Classified::Registers(Vec::new())),
        Kind::Record(record) if record.body()?.passed == Passed::ByReference => {
            return Some(Classified::Reference);
        }
        Kind::Float { name, size: 32 } if name.contains("long") => return Some(Classified::X87),
        // An array by value is a vector, whose place depends on the compiler's options.
        Kind::Array { .. } | Kind::Opaque { .. } => return None,
        _ => {}
    }
    let size = ty.size()?;
    if size > 16 {
        // A wide vector in it may travel in a register.
        return alignment(ty).map(|_| Classified::Memory);
    }
    let mut parts =
        Parts { classes: vec![Class::Empty; size.div_ceil(8) as usize], budget: Budget::default() };
    parts.add(ty, 0, 0)?;
    Some(match parts.classes.as_mut_slice() {
        [Class::X87, Class::X87] => Classified::X87,
        classes if classes.contains(&Class::X87) || classes.contains(&Class::Memory) => {
            Classified::Memory
        }
        [Class::Integer, Class::SseUpper] => {
            Classified::Registers(vec![Class::Integer, Class::Sse])
        }
        _ => Classified::Registers(parts.classes),
    })
}

struct Parts {
    classes: Vec<Class>,
    budget: Budget,
}

impl Parts {
    fn add(&mut self, ty: &Type, offset: u64, depth: usize) -> Option<()> {
        self.budget.spend(depth)?;
        match ty.kind() {
            Kind::Record(record) => {
                let body = record.body().filter(|body| body.passed != Passed::Specially)?;
                // Only an empty C++ class has a size without members.
                if body.members.is_empty() && body.size > 1 {
                    return None;
                }
                body.members.iter().try_for_each(|member| {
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
            Kind::Float { name, size: 16 } if !is_complex(name) => {
                if name.contains("128") {
                    self.merge(0, 8, Class::Sse)?;
                    self.merge(8, 8, Class::SseUpper)
                } else {
                    self.merge(offset, 16, Class::X87)
                }
            }
            Kind::Float { .. } => self.merge(offset, ty.size()?, Class::Sse),
            _ => self.merge(offset, ty.size()?, Class::Integer),
        }
    }

    fn merge(&mut self, offset: u64, len: u64, new: Class) -> Option<()> {
        for byte in offset..offset.checked_add(len)? {
            let class = self.classes.get_mut((byte / 8) as usize)?;
            *class = match (*class, new) {
                (old, _) if old == new || old == Class::Empty => new,
                (Class::Memory, _) | (_, Class::Memory) => Class::Memory,
                (Class::Integer, _) | (_, Class::Integer) => Class::Integer,
                (Class::X87, _) | (_, Class::X87) => Class::Memory,
                _ => Class::Sse,
            };
        }
        Some(())
    }
}

pub(super) fn is_complex(name: &str) -> bool {
    name.to_ascii_lowercase().contains("complex")
}

fn scalar_alignment(ty: &Type) -> Option<u64> {
    match ty.kind() {
        Kind::Float { name, size } if is_complex(name) => Some(u64::from(size / 2)),
        Kind::Opaque { .. } => None,
        _ => ty.size(),
    }
    .filter(|alignment| alignment.is_power_of_two())
}

/// As the members imply it; none for a record that has its own.
pub(super) fn alignment(ty: &Type) -> Option<u64> {
    alignment_within(ty, &mut Budget::default(), 0)
}

fn alignment_within(ty: &Type, budget: &mut Budget, depth: usize) -> Option<u64> {
    budget.spend(depth)?;
    match ty.kind() {
        Kind::Array { element, .. } => alignment_within(element, budget, depth + 1),
        Kind::Record(record) => {
            let body = record.body().filter(|body| body.passed != Passed::Specially)?;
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
