//! The members and elements of an object. Those whose bytes stand in a record already need only
//! be described.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{IntClass, Kind, MAX_TYPE_DEPTH, Member, Type, VirtualMember};
use probe_common::Status;
use probe_common::plan::Space;
use probe_common::record::{Bits, Count, Field, Shape, Slot, Style};
use probe_host::error::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Captured, MAX_RECORD, too_large};
use crate::values::library::tuple_elements;
use crate::values::{Form, Limits, Operand};

/// Bounds the work on a damaged type, whose members may overlap or nest without end.
#[derive(Clone, Copy, Default)]
pub(super) struct Effort {
    depth: usize,
    parts: u32,
}

impl Effort {
    pub(super) fn is_at_top(self) -> bool {
        self.depth == 0
    }
}

/// A walk through an object. Each `start` is the bit of the record at which an operand's bytes
/// stand, if they do.
pub(super) trait Parts {
    fn limits(&self) -> Limits;

    fn effort(&mut self) -> &mut Effort;

    /// Whether library types are shown as their members.
    fn is_raw(&self) -> bool {
        false
    }

    /// A member of the struct called `owner`, in the style that says what its number means.
    fn with_meaning(&self, member: Operand, _owner: &str, _name: &str) -> Operand {
        member
    }

    /// Whether a struct stands for other memory than its own, as a Go string does.
    fn leads_elsewhere(&self, operand: &Operand) -> bool;

    /// A part that isn't just bytes of the record.
    fn separate(&mut self, operand: &Operand, start: Option<u64>) -> Result<Captured>;

    fn members(&mut self, object: &Operand, start: Option<u64>) -> Result<Captured> {
        if object.ty.has_too_many_members() {
            return Err(too_large());
        }
        let size = object.stride()?;
        let as_shown = |it: Member| Member { ty: it.ty.without_reference(), ..it };
        let (members, in_virtual_bases) =
            match tuple_elements(&object.ty).filter(|_| !self.is_raw()) {
                Some(elements) => (elements.into_iter().map(as_shown).collect(), Vec::new()),
                None => shown_members(&object.ty),
            };
        let (mut fields, mut body) = (Vec::new(), Vec::new());
        for member in members {
            let start = start.filter(|_| is_inside(&member, size));
            let start = start.map(|start| start + member.bit_offset);
            let (owner, name) = (object.ty.underlying().name(), member.name.as_deref());
            let field = object.field_in_its_space(&member);
            let field =
                self.with_meaning(field, owner.unwrap_or_default(), name.unwrap_or_default());
            let part = self.part(&field, start, member.bits)?;
            fields.push(Field { name: member.name.unwrap_or_default(), slot: part.slot });
            body.extend(part.body);
        }
        for inherited in in_virtual_bases {
            let part = self.part(&object.virtual_field(&inherited), None, None)?;
            fields.push(Field { name: inherited.member.name.unwrap_or_default(), slot: part.slot });
            body.extend(part.body);
        }
        Ok(Captured::at(0, Shape::Struct(fields), body))
    }

    /// A member or an element. `bits` is the width of a bit-field.
    fn part(
        &mut self,
        operand: &Operand,
        start: Option<u64>,
        bits: Option<u8>,
    ) -> Result<Captured> {
        let (limits, effort) = (self.limits(), self.effort());
        (effort.depth, effort.parts) = (effort.depth + 1, effort.parts + 1);
        if effort.depth > MAX_TYPE_DEPTH || effort.parts > MAX_RECORD {
            return Err(too_large());
        }
        let described = |start: u64, shape| Ok(Captured::at((start / 8) as u32, shape, Vec::new()));
        let unsupported = || Ok(Captured::absent(Status::Unsupported));
        let captured = match (start, operand.ty.kind()) {
            _ if is_unit(&operand.ty) => self.separate(operand, None),
            _ if is_empty_struct(&operand.ty) => described(0, Shape::Struct(Vec::new())),
            (_, Kind::Opaque { .. } | Kind::Void) => unsupported(),
            (_, Kind::Record(record)) if record.body().is_none() => unsupported(),
            (None, _) => self.separate(operand, None),
            _ if self.leads_elsewhere(operand) => self.separate(operand, start),
            _ if operand.ty.body().is_some_and(|body| body.variants.is_some()) => unsupported(),
            (_, Kind::Record(_)) => self.members(operand, start),
            (Some(start), Kind::Array { len: Some(len @ 1..), .. }) if operand.is_string() => {
                described(start, Shape::String { size: *len as u32, max: limits.max_string })
            }
            (Some(start), Kind::Array { element, len: Some(len) }) => {
                let size = element.size().unwrap_or(0);
                let (mut items, mut body) = (Vec::new(), Vec::new());
                for offset in (0..(*len).min(limits.max_array.into())).map(|index| index * size) {
                    let location = operand.location.part(offset, Some(size));
                    let element = Operand::new(element.clone(), location, operand.space);
                    let item = self.part(&element, Some(start + offset * 8), None)?;
                    items.push(item.slot);
                    body.extend(item.body);
                }
                Ok(Captured::at(0, Shape::List { items, count: Count::Fixed(*len) }, body))
            }
            (Some(bit), _) => {
                match scalar_shape(operand, bits.map(|count| ((bit % 8) as u8, count))) {
                    Some(shape) => described(bit, shape),
                    None => self.separate(operand, start),
                }
            }
        };
        self.effort().depth -= 1;
        captured
    }
}

/// A copy that a script keeps. It shows only its own bytes, since its pointers lead to memory that
/// may be long gone.
struct KeptCopy(Effort);

impl Parts for KeptCopy {
    fn limits(&self) -> Limits {
        Limits { max_string: u32::MAX, max_array: 256, ..Limits::default() }
    }

    fn effort(&mut self) -> &mut Effort {
        &mut self.0
    }

    fn leads_elsewhere(&self, _: &Operand) -> bool {
        false
    }

    fn separate(&mut self, operand: &Operand, start: Option<u64>) -> Result<Captured> {
        Ok(match (start, operand.ty.kind()) {
            (Some(start), Kind::Pointer(_)) => {
                Captured::at((start / 8) as u32, Shape::Pointer, Vec::new())
            }
            _ => Captured::absent(Status::Unsupported),
        })
    }
}

/// How to read a copy of an object that a script keeps at `offset`.
pub(in crate::values) fn slot_of_copy(ty: &Type, offset: u32) -> Slot {
    let copy = Operand::new(ty.clone(), Location::OPTIMIZED_OUT, Space::User);
    let described = KeptCopy(Effort::default()).part(&copy, Some(u64::from(offset) * 8), None);
    described.unwrap_or_else(|_| Captured::absent(Status::Unsupported)).slot
}

/// The members that a struct is shown with: its own, and those of its virtual bases. Of namesakes,
/// only one that is nearer than all others keeps its name. The others are `Class::name`.
fn shown_members(ty: &Type) -> (Vec<Member>, Vec<VirtualMember>) {
    let (own, mut inherited) = (ty.owned_members(), ty.virtual_members());
    // Several ways may lead to one virtual base.
    let mut seen = FxHashSet::default();
    inherited
        .retain(|it| seen.insert((it.owner.clone(), it.member.name.clone(), it.member.bit_offset)));

    // For each name, its least depth and how many members have that.
    let mut nearest: FxHashMap<Option<String>, (usize, usize)> = FxHashMap::default();
    let depths = own.iter().map(|it| (&it.member, it.depth));
    for (member, depth) in depths.chain(inherited.iter().map(|it| (&it.member, usize::MAX))) {
        let least = nearest.entry(member.name.clone()).or_insert((depth, 0));
        if depth <= least.0 {
            *least = (depth, if depth == least.0 { least.1 + 1 } else { 1 });
        }
    }
    let mut uses: FxHashMap<String, usize> = FxHashMap::default();
    let mut shown = |member: Member, owner: &str, depth| {
        let is_nearest = nearest.get(&member.name) == Some(&(depth, 1));
        let mut name = member.name.unwrap_or_default();
        if !is_nearest && depth > 1 {
            name = format!("{owner}::{name}");
        }
        // A class may be a base twice, and Go's structs may have several fields called `_`.
        let count = uses.entry(name.clone()).or_default();
        *count += 1;
        let name = if *count > 1 { format!("{name}#{count}") } else { name };
        // A reference is shown as an address, since objects may refer to each other in a circle.
        Member { name: Some(name), ty: member.ty.without_reference(), ..member }
    };
    let own = Vec::from_iter(own.into_iter().map(|it| shown(it.member, &it.owner, it.depth)));
    let inherited = (inherited.into_iter())
        .map(|it| VirtualMember { member: shown(it.member, &it.owner, usize::MAX), ..it });
    (own, inherited.collect())
}

/// Rust's `()`.
pub(super) fn is_unit(ty: &Type) -> bool {
    matches!(ty.kind(), Kind::Opaque { name, size: Some(0) } if name == "()")
}

/// It has no bytes, and so may have no location either.
fn is_empty_struct(ty: &Type) -> bool {
    ty.body().is_some_and(|it| it.size == 0 && it.members.is_empty() && it.variants.is_none())
}

/// Whether a copy of the record, which has `size` bytes, holds all of the member.
fn is_inside(member: &Member, size: u64) -> bool {
    let bits = match member.bits {
        Some(bits) => member.ty.is_word().then_some(bits.into()),
        None => member.ty.size().and_then(|own| own.checked_mul(8)),
    };
    let end = bits.and_then(|bits| member.bit_offset.checked_add(bits));
    member.bit_offset / 8 < size.max(1) && end.is_some_and(|end| end.div_ceil(8) <= size)
}

/// How to show a value that is just its own bytes. `field` is a bit-field's shift and width.
pub(super) fn scalar_shape(operand: &Operand, field: Option<(u8, u8)>) -> Option<Shape> {
    let bits = |size: u8, signed| {
        field.map_or(Bits::whole(size * 8, signed), |(shift, count)| Bits { shift, count, signed })
    };
    Some(match (operand.ty.kind(), &operand.form) {
        (Kind::Int { size: 0 | 9.., .. }, _) => return None,
        (Kind::Int { size, class: IntClass::Bool, .. }, _) => Shape::Bool(bits(*size, false)),
        // Rust's `char` is a code point.
        (Kind::Int { name, size: 4, .. }, _) if name == "char" => {
            Shape::Integer(bits(4, false), Style::Char)
        }
        (Kind::Int { size, signed, .. }, Form::Styled(style)) => {
            Shape::Integer(bits(*size, *signed), style.clone())
        }
        (Kind::Int { size, signed, class, .. }, _) => Shape::Integer(
            bits(*size, *signed),
            if *class == IntClass::Char { Style::Char } else { Style::Decimal },
        ),
        (Kind::Enum { size, signed, values, .. }, _) => {
            Shape::Enum(bits(*size, *signed), values.clone())
        }
        (Kind::Float { value_size, .. }, _) => Shape::Float { size: *value_size },
        (Kind::Pointer(target), _)
            if !target.is_char() && !matches!(target.kind(), Kind::Function(_)) =>
        {
            if operand.space == Space::User { Shape::Pointer } else { Shape::KernelPointer }
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use probe_binary::types::{Body, Record, Tag};

    use super::*;

    #[test]
    fn unions_within_unions_are_given_up() {
        let union_of = |ty: Type, _| {
            let member = |index: u8| Member {
                name: Some(format!("m{index}")),
                ty: ty.clone(),
                bit_offset: 0,
                bits: None,
            };
            let members: Vec<Member> = (0..16).map(member).collect();
            Kind::Record(Record::new(Tag::Union, None, move || {
                Some(Body::plain(1, members.clone()))
            }))
            .into()
        };
        let nested = |depth| slot_of_copy(&(0..depth).fold(Type::char(), union_of), 0).shape;
        assert!(matches!(nested(2), Shape::Struct(_)));
        assert_eq!(nested(8), Shape::Absent(Status::Unsupported));
    }
}
