//! The types of computed values, and how they are laid out in maps and records.

use std::fmt;
use std::rc::Rc;

use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::plan::{Side, Space};
use probe_common::record::{Bits, Count, Field, Names, Shape, Slot, SourcePart, Style};
use probe_common::script::Rendering;

use super::capture::slot_of_copy;
use super::type_queries::alignment_of;

/// A tuple whose parts have names is a record.
pub(crate) type FieldNames = Option<Rc<[String]>>;

#[derive(Clone)]
pub(crate) enum Ty {
    /// Takes 8 bytes wherever it is kept.
    Int {
        bits: u8,
        signed: bool,
    },
    /// An enum prints by name, and otherwise acts as its integer.
    Enum {
        bits: u8,
        signed: bool,
        names: Names,
    },
    /// A number that was written out and is not negative. It takes on the sign of what it meets.
    Literal,
    Bool,
    /// A pointer, with the type and the address space of its target.
    Pointer(Type, Space),
    /// A string, with its size including the NUL. Where it is kept, zeros follow it.
    Text(u32),
    /// The text of `func`, which also goes where a symbol is expected.
    Function(u32),
    Tuple(Vec<Ty>, FieldNames),
    /// What `&$x` gives in a script. Its word is an offset into the variable with this key, which
    /// has no address. After a cast, the bytes there are read as `target`.
    Reference {
        variable: (u32, u32),
        target: Option<Type>,
    },
    /// A struct or an array, by value.
    Object(Type, Space),
    /// Something that can only be kept and shown, such as a stack or an address.
    Shown(Shape),
}

impl Ty {
    pub(crate) const I64: Self = Self::Int { bits: 64, signed: true };
    pub(crate) const U64: Self = Self::Int { bits: 64, signed: false };

    pub(crate) fn rendered(rendering: Rendering) -> Self {
        Self::Shown(Shape::Rendered(rendering))
    }

    /// What `buf()` gives.
    pub(super) fn buffer(max: u32) -> Self {
        Self::Shown(Shape::Bytes { max, count: Count::Leading })
    }

    /// Whether it has 64 bits, of which the top one is not a sign.
    pub(crate) fn is_wide_unsigned(&self) -> bool {
        matches!(self, Self::Int { bits: 64, signed: false } | Self::Pointer(..))
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self, Self::Object(ty, _) if matches!(ty.kind(), Kind::Float { .. }))
    }

    pub(crate) fn is_signed(&self) -> bool {
        matches!(self, Self::Int { signed: true, .. } | Self::Enum { signed: true, .. })
    }

    pub(crate) fn has_sent_stack(&self) -> bool {
        match self {
            Self::Tuple(parts, _) => parts.iter().any(Self::has_sent_stack),
            _ => matches!(self, Self::Shown(Shape::SentStack(..))),
        }
    }

    /// An enum as its integer.
    pub(crate) fn unnamed(&self) -> Self {
        match *self {
            Self::Enum { bits, signed, .. } => Self::Int { bits, signed },
            _ => self.clone(),
        }
    }

    pub(crate) fn is_number(&self) -> bool {
        matches!(
            self,
            Self::Int { .. } | Self::Enum { .. } | Self::Literal | Self::Bool | Self::Pointer(..)
        )
    }

    /// Whether it fits one of the plan's words.
    pub(crate) fn is_word(&self) -> bool {
        self.is_number()
            || matches!(self, Self::Reference { .. })
            || (matches!(self, Self::Shown(_)) && self.size() == 8)
    }

    /// The bytes that it takes where it is kept, which is a multiple of 8.
    pub(crate) fn size(&self) -> u32 {
        let size = match self {
            Self::Text(room) | Self::Function(room) => *room,
            Self::Tuple(parts, _) => {
                parts.iter().fold(0u32, |total, part| total.saturating_add(part.size()))
            }
            Self::Object(ty, _) => {
                ty.size().and_then(|size| u32::try_from(size).ok()).unwrap_or(u32::MAX)
            }
            Self::Shown(Shape::Symbol | Shape::Source { .. }) => 16,
            Self::Shown(Shape::Packed { size, .. }) => *size,
            Self::Shown(Shape::Rendered(Rendering::Inet)) => 24,
            Self::Shown(Shape::Bytes { max, .. }) => max + 8,
            _ => 8,
        };
        size.saturating_add(7) & !7
    }

    /// A tuple's parts, and the parts of the tuples among them.
    pub(crate) fn part_count(&self) -> usize {
        let Self::Tuple(parts, _) = self else { return 0 };
        parts.len() + parts.iter().map(Self::part_count).sum::<usize>()
    }

    /// How many tuples stand within one another.
    pub(crate) fn depth(&self) -> usize {
        let Self::Tuple(parts, _) = self else { return 0 };
        1 + parts.iter().map(Self::depth).max().unwrap_or(0)
    }

    /// The type that can hold a value of either.
    pub(crate) fn unify(&self, other: &Self) -> Option<Self> {
        Some(match (self, other) {
            (Self::Literal, Self::Literal) | (Self::Bool, Self::Bool) => self.clone(),
            (Self::Enum { .. }, Self::Enum { .. }) if self.is_like(other) => self.clone(),
            (Self::Enum { .. }, _) | (_, Self::Enum { .. }) => {
                self.unnamed().unify(&other.unnamed())?
            }
            (Self::Pointer(own, _), Self::Pointer(..)) => {
                if matches!(own.kind(), Kind::Void) { other } else { self }.clone()
            }
            (pointer @ Self::Pointer(..), Self::Literal)
            | (Self::Literal, pointer @ Self::Pointer(..)) => pointer.clone(),
            (Self::Int { bits: a, signed }, Self::Int { bits: b, signed: same })
                if signed == same =>
            {
                Self::Int { bits: *a.max(b), signed: *signed }
            }
            (a, b) if a.is_number() && b.is_number() => {
                Self::Int { bits: 64, signed: a.is_signed() || b.is_signed() }
            }
            (Self::Function(a), Self::Function(b)) => Self::Function(*a.max(b)),
            (Self::Text(a) | Self::Function(a), Self::Text(b) | Self::Function(b)) => {
                Self::Text(*a.max(b))
            }
            (Self::Function(_), Self::Shown(Shape::Symbol))
            | (Self::Shown(Shape::Symbol), Self::Function(_)) => Self::Shown(Shape::Symbol),
            (Self::Tuple(a, names), Self::Tuple(b, _)) if a.len() == b.len() => {
                let both = |(at, own): (usize, &Self)| own.unify(&b[other.position_of(at, names)?]);
                Self::Tuple(a.iter().enumerate().map(both).collect::<Option<_>>()?, names.clone())
            }
            (
                Self::Shown(Shape::Bytes { max: a, .. }),
                Self::Shown(Shape::Bytes { max: b, .. }),
            ) => Self::buffer(*a.max(b)),
            (Self::Object(a, _), Self::Object(b, _))
                if self.is_float() && other.is_float() && a.size() == b.size() =>
            {
                self.clone()
            }
            (Self::Object(..) | Self::Shown(_) | Self::Reference { .. }, _)
                if self.is_like(other) =>
            {
                self.clone()
            }
            _ => return None,
        })
    }

    /// Whether the two are the same in all that lowering depends on.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Reference { variable: a, .. }, Self::Reference { variable: b, .. })
                if a != b =>
            {
                false
            }
            (Self::Tuple(a, names), Self::Tuple(b, same)) => {
                names == same && a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_like(b))
            }
            // A table's id may differ from round to round.
            (
                Self::Shown(Shape::InternedStack { form: a, view, .. }),
                Self::Shown(Shape::InternedStack { form: b, view: same, .. }),
            ) => (a, view) == (b, same),
            (Self::Shown(a), Self::Shown(b)) => a == b,
            (Self::Enum { names: a, .. }, Self::Enum { names: b, .. }) if a != b => false,
            (Self::Text(a), Self::Text(b)) | (Self::Function(a), Self::Function(b)) => a == b,
            _ => {
                std::mem::discriminant(self) == std::mem::discriminant(other)
                    && self.to_string() == other.to_string()
            }
        }
    }

    /// Each part of a tuple with its offset; anything else is its own only part.
    pub(crate) fn parts(&self) -> Vec<(u32, &Self)> {
        let Self::Tuple(parts, _) = self else { return vec![(0, self)] };
        parts
            .iter()
            .scan(0u32, |offset, part| {
                Some((std::mem::replace(offset, offset.saturating_add(part.size())), part))
            })
            .collect()
    }

    /// Where this tuple has the part that another has at `position`. Records go by the names, so
    /// their fields may be written in any order.
    pub(super) fn position_of(&self, position: usize, names: &FieldNames) -> Option<usize> {
        match (self, names) {
            (Self::Tuple(_, None), None) => Some(position),
            (_, Some(names)) => self.position_named(names.get(position)?),
            _ => None,
        }
    }

    pub(super) fn position_named(&self, name: &str) -> Option<usize> {
        let Self::Tuple(_, Some(names)) = self else { return None };
        names.iter().position(|own| own == name)
    }

    /// The size and the alignment that C would give it.
    pub(super) fn c_layout(&self) -> (u64, u64) {
        let size = match self {
            Self::Int { bits, .. } | Self::Enum { bits, .. } => u64::from(bits / 8).max(1),
            Self::Bool => 1,
            Self::Text(room) => return ((*room).into(), 1),
            Self::Object(ty, _) => return (ty.size().unwrap_or(0), alignment_of(ty, 0, &|_| None)),
            Self::Tuple(parts, _) => {
                let add = |(end, widest): (u64, u64), (size, alignment): (u64, u64)| {
                    (end.next_multiple_of(alignment) + size, widest.max(alignment))
                };
                let (end, alignment) = parts.iter().map(Self::c_layout).fold((0, 1), add);
                return (end.next_multiple_of(alignment), alignment);
            }
            _ => self.size().into(),
        };
        (size, size.min(8))
    }

    /// How to read one that is kept at `offset`. `adapt` fits a stack's or a string's shape to the run.
    pub(crate) fn slot(&self, offset: u32, adapt: &mut dyn FnMut(&Shape) -> Shape) -> Slot {
        let shape = match self {
            Self::Int { bits, signed } => {
                Shape::Integer(Bits::whole(*bits, *signed), Style::Decimal)
            }
            Self::Enum { bits, signed, names } => {
                Shape::Enum(Bits::whole(*bits, *signed), names.clone())
            }
            Self::Literal => Shape::Integer(Bits::whole(64, true), Style::Decimal),
            Self::Bool => Shape::Bool(Bits::whole(8, false)),
            Self::Pointer(..) => Shape::Pointer,
            Self::Text(room) => adapt(&Shape::String { size: *room, max: *room }),
            Self::Function(room) => Shape::String { size: *room, max: *room },
            Self::Reference { .. } => Shape::Absent(Status::Unsupported),
            Self::Tuple(_, names) => {
                let field = |(index, (at, part)): (usize, (u32, &Self))| Field {
                    name: names.as_ref().map_or_else(|| index.to_string(), |it| it[index].clone()),
                    slot: part.slot(offset + at, adapt),
                };
                Shape::Struct(self.parts().into_iter().enumerate().map(field).collect())
            }
            Self::Object(ty, _) => return slot_of_copy(ty, offset),
            Self::Shown(shape @ Shape::InternedStack { .. }) => adapt(shape),
            Self::Shown(shape) => shape.clone(),
        };
        Slot { offset, status: None, shape }
    }
}

impl fmt::Display for Ty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int { bits, signed } => write!(f, "{}int{bits}", if *signed { "" } else { "u" }),
            Self::Enum { .. } => write!(f, "{} enum", self.unnamed()),
            Self::Literal => f.write_str("integer"),
            Self::Bool => f.write_str("bool"),
            Self::Pointer(target, _) => target.pointer().fmt(f),
            Self::Text(_) | Self::Function(_) => f.write_str("string"),
            Self::Tuple(parts, names) => {
                let name = |at: usize| names.as_ref().map(|names| format!("{} = ", names[at]));
                let part = |(at, part)| format!("{}{part}", name(at).unwrap_or_default());
                write!(f, "({})", Vec::from_iter(parts.iter().enumerate().map(part)).join(", "))
            }
            Self::Reference { target: None, .. } => f.write_str("pointer to a variable"),
            Self::Reference { target: Some(target), .. } => {
                write!(f, "{} into a variable", target.pointer())
            }
            Self::Object(ty, _) => ty.fmt(f),
            Self::Shown(Shape::InternedStack { form, .. }) => {
                f.write_str(if form.side() == Side::User { "ustack" } else { "kstack" })
            }
            Self::Shown(Shape::SentStack(..)) => f.write_str("ustack"),
            Self::Shown(Shape::Rendered(Rendering::Inet)) => f.write_str("IP address"),
            Self::Shown(Shape::Bytes { .. }) => f.write_str("buffer"),
            Self::Shown(Shape::Rendered(Rendering::Time { .. })) => f.write_str("timestamp"),
            Self::Shown(Shape::Symbol) => f.write_str("symbol"),
            Self::Shown(Shape::Source { part: SourcePart::Line, .. }) => {
                f.write_str("looked-up line")
            }
            Self::Shown(Shape::Packed { .. }) => f.write_str("copy of a container"),
            Self::Shown(_) => f.write_str("looked-up name"),
        }
    }
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    fn any_type(choice: u8) -> Ty {
        match choice % 6 {
            0 => Ty::Literal,
            1 => Ty::Bool,
            2 | 3 => Ty::Int { bits: 8 << (choice >> 3 & 3), signed: choice % 6 == 2 },
            4 => Ty::Text(choice.into()),
            _ => Ty::Tuple(vec![any_type(choice / 6), Ty::Text(3)], None),
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        /// The rounds of lowering end because of this.
        #[test]
        fn a_unified_type_takes_both_without_growing_again(a: u8, b: u8) {
            let (a, b) = (any_type(a), any_type(b));
            prop_assert_eq!(a.unify(&b).is_some(), b.unify(&a).is_some());
            if let Some(both) = a.unify(&b).and_then(|both| both.unify(&a)?.unify(&b)) {
                prop_assert!(both.unify(&a).unwrap().is_like(&both) && both.unify(&b).unwrap().is_like(&both));
                prop_assert!(both.size() >= a.size().max(b.size()));
            }
        }
    }
}
