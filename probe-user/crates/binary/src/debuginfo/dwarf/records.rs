//! The bodies of DWARF's structs, classes, unions and Rust enums.

use gimli::constants as dw;
use gimli::{AttributeValue, Operation};

use super::{Die, Global, Language};
use crate::debuginfo::names::MAX_NAME;
use crate::types::{Body, Kind, MAX_TYPE_DEPTH, Member, Passed, Tag, Type, Variants, VirtualBase};

impl Die {
    pub(super) fn body(&self) -> Option<Body> {
        let size = self
            .own_number(dw::DW_AT_byte_size)
            .filter(|_| !self.own_flag(dw::DW_AT_declaration))?;
        let children = self.children();
        let passed_by_reference = match self.own(dw::DW_AT_calling_convention) {
            Some(convention) => {
                Some(convention == AttributeValue::CallingConvention(dw::DW_CC_pass_by_reference))
            }
            None if self.unit.language == Language::C => Some(false),
            None => self.is_nontrivial(&children),
        };
        let variant_part = children.iter().find(|die| die.tag() == dw::DW_TAG_variant_part);
        let is_rust = self.unit.language == Language::Rust;
        let is_special = || match is_rust {
            true => self.name().is_some_and(is_rust_vector),
            false => variant_part.is_some() || self.has_special_layout(&children),
        };
        let passed = match passed_by_reference {
            Some(true) => Passed::ByReference,
            _ if is_special() => Passed::Specially,
            Some(false) => Passed::AsItsMembers,
            None => Passed::Conditionally,
        };
        let is_virtual_base = |die: &&Self| {
            die.tag() == dw::DW_TAG_inheritance && die.entry.has_attr(dw::DW_AT_virtuality)
        };
        let is_argument = |die: &&Self| die.tag() == dw::DW_TAG_template_type_parameter;
        Some(Body {
            size,
            members: children.iter().filter_map(Self::member).collect(),
            virtual_bases: children
                .iter()
                .filter(is_virtual_base)
                .map(Self::virtual_base)
                .collect(),
            passed,
            alignment: (self.own_number(dw::DW_AT_alignment))
                .filter(|alignment| is_rust && alignment.is_power_of_two()),
            arguments: children.iter().filter(is_argument).map(Self::type_of).collect(),
            variants: variant_part.map(Self::variants),
            go_kind: self.go_kind(),
        })
    }

    /// DWARF gives the way to it as "duplicate, load, subtract a constant, load, add".
    fn virtual_base(&self) -> VirtualBase {
        let slot = || {
            let AttributeValue::Exprloc(way) = self.own(dw::DW_AT_data_member_location)? else {
                return None;
            };
            let steps: Result<Vec<_>, _> = way.operations(self.unit.raw().encoding()).collect();
            match steps.ok()?[..] {
                [
                    Operation::Pick { index: 0 },
                    Operation::Deref { .. },
                    Operation::UnsignedConstant { value },
                    Operation::Minus,
                    Operation::Deref { .. },
                    Operation::Plus,
                ] => Some(value),
                _ => None,
            }
        };
        VirtualBase { ty: self.type_of(), vtable_slot: slot() }
    }

    /// The alternatives of a `DW_TAG_variant_part`.
    fn variants(&self) -> Variants {
        let tag = self.follow(dw::DW_AT_discr).and_then(|die| die.member());
        let is_signed = tag.as_ref().is_some_and(|tag| tag.ty.is_signed());
        let variant = |die: &Self| {
            let value = die.own(dw::DW_AT_discr_value).and_then(|value| match value {
                // The low half is enough to tell the values of a 128-bit tag apart.
                AttributeValue::Block(bytes) => {
                    bytes.first_chunk().copied().map(u64::from_le_bytes)
                }
                _ if is_signed => value.sdata_value().map(i64::cast_unsigned),
                _ => value.udata_value().or(value.sdata_value().map(i64::cast_unsigned)),
            });
            Some((value, die.children().first()?.member()?))
        };
        let children = self.children();
        let all = children.iter().filter(|die| die.tag() == dw::DW_TAG_variant).filter_map(variant);
        Variants { all: all.collect(), tag }
    }

    fn has_special_layout(&self, children: &[Self]) -> bool {
        // Nothing that is passed is aligned to less than a word.
        let is_special = |die: &Self| {
            die.own_number(dw::DW_AT_alignment) > Some(8) || die.own_flag(dw::DW_AT_GNU_vector)
        };
        let mut members = children.iter().filter(|die| die.tag() == dw::DW_TAG_member);
        is_special(self)
            || members
                .any(|member| is_special(member) || member.held_types().any(|die| is_special(&die)))
    }

    /// A member's type, and those behind its typedefs, qualifiers and arrays.
    fn held_types(&self) -> impl Iterator<Item = Self> {
        let is_held = |die: &Self| {
            !matches!(
                die.tag(),
                dw::DW_TAG_pointer_type
                    | dw::DW_TAG_reference_type
                    | dw::DW_TAG_rvalue_reference_type
            )
        };
        std::iter::successors(self.follow(dw::DW_AT_type), |die| die.follow(dw::DW_AT_type))
            .take(MAX_TYPE_DEPTH)
            .take_while(is_held)
    }

    /// A declared type has a body if all the units that define it agree.
    pub(super) fn body_from_other_unit(&self, tag: Tag) -> Option<Body> {
        // A name that was cut may be that of another type too.
        let name = self.name().filter(|name| name.len() + char::MAX_LEN_UTF8 <= MAX_NAME)?;
        let full_name = self.full_name();
        let definitions = self.unit.dwarf.globals(Global::of_type(Some(tag)), name);
        let mut bodies =
            definitions.filter(|die| die.full_name() == full_name).filter_map(|die| die.body());
        let first = bodies.next()?;
        bodies.all(|other| first.has_layout_of(&other)).then_some(first)
    }

    /// Whether C++ must call code of its own to copy or destroy it, which gcc doesn't say outright.
    /// `None` if that depends on constraints. Its members are not looked at.
    fn is_nontrivial(&self, children: &[Self]) -> Option<bool> {
        let own_name = self.name().and_then(|name| name.split('<').next());
        let copies_or_moves = |method: &Self| {
            let is_own =
                |ty: &Type| ty.record().is_some_and(|record| record.name.as_deref() == self.name());
            method.tag() == dw::DW_TAG_subprogram
                && method.name() == own_name
                && matches!(&method.prototype(0).parameters[..], [_, (_, ty)] if matches!(ty.kind(), Kind::Reference(target) if is_own(target)))
        };
        let is_deleted = |method: &Self| method.own_flag(dw::DW_AT_deleted);
        let is_defaulted = |method: &Self| method.own_number(dw::DW_AT_defaulted) == Some(1);
        let is_special = |method: &&Self| {
            let is_users = method.tag() == dw::DW_TAG_subprogram
                && !method.own_flag(dw::DW_AT_artificial)
                && !is_defaulted(method)
                && !is_deleted(method);
            is_users
                && (method.name().is_some_and(|name| name.starts_with('~'))
                    || copies_or_moves(method))
        };
        // What can be neither copied nor moved stays where the caller built it.
        let mut constructors = children.iter().filter(|child| copies_or_moves(child)).peekable();
        if constructors.peek().is_some() && constructors.all(is_deleted) {
            return Some(true);
        }
        if children.iter().any(|child| child.entry.has_attr(dw::DW_AT_virtuality)) {
            return Some(true);
        }
        // Only constraints let a class declare one signature twice.
        let has_defaulted_twin = |method: &Self| {
            let mut defaulted = children.iter().filter(|it| is_defaulted(it) && !is_deleted(it));
            defaulted.any(|it| it.name() == method.name() && it.takes_the_same_as(method))
        };
        let special = Vec::from_iter(children.iter().filter(is_special));
        match special.first() {
            None => Some(false),
            Some(_) if special.iter().all(|it| has_defaulted_twin(it)) => {
                self.is_nontrivial_in_library()
            }
            Some(_) => Some(true),
        }
    }

    /// Compares two methods' parameters after `this`.
    fn takes_the_same_as(&self, other: &Self) -> bool {
        let types = |method: &Self| {
            let children = method.children().into_iter();
            let declared = children.filter(|it| !it.own_flag(dw::DW_AT_artificial));
            Vec::from_iter(declared.map(|it| it.follow(dw::DW_AT_type).map(|ty| ty.id())))
        };
        types(self) == types(other)
    }

    /// The classes of libstdc++ whose constraints are known.
    fn is_nontrivial_in_library(&self) -> Option<bool> {
        match self.full_name()?.split_once('<')? {
            // The last two arguments say whether the value is trivial to copy and to move.
            ("std::_Optional_base", arguments) => Some(!arguments.ends_with(", true, true>")),
            // It has code of its own only where one of its members has.
            ("std::expected", _) => Some(false),
            _ => None,
        }
    }

    fn member(&self) -> Option<Member> {
        if !matches!(self.tag(), dw::DW_TAG_member | dw::DW_TAG_inheritance)
            || self.own_flag(dw::DW_AT_declaration)
        {
            return None;
        }
        let ty = self.type_of();
        let offset = match self.own(dw::DW_AT_data_member_location) {
            None => 0,
            Some(AttributeValue::Exprloc(expression)) => {
                // Anything else finds a virtual base class at run time.
                let operations: Vec<_> =
                    expression.operations(self.unit.raw().encoding()).collect();
                let [Ok(Operation::PlusConstant { value })] = operations[..] else { return None };
                value
            }
            Some(offset) => offset.udata_value()?,
        };
        let bits = self.own_number(dw::DW_AT_bit_size);
        let from_top = self
            .entry
            .attr(dw::DW_AT_bit_offset)
            .and_then(|given| given.udata_value().or(given.sdata_value().map(i64::cast_unsigned)));
        let within = match (self.own_number(dw::DW_AT_data_bit_offset), from_top) {
            (Some(within), _) => within,
            // DWARF 3 counts from the top bit of a storage unit.
            (None, Some(from_top)) => {
                let unit = self.own_number(dw::DW_AT_byte_size).or_else(|| ty.size())?;
                unit.wrapping_mul(8).wrapping_sub(from_top).wrapping_sub(bits?)
            }
            (None, None) => 0,
        };
        let bits = match bits {
            Some(bits @ 1..=64) => Some(bits as u8),
            Some(_) => return None,
            None => None,
        };
        // Rust numbers a tuple's fields as `__0`, and its users write `.0`.
        let name = self.name().map(|name| {
            name.strip_prefix("__")
                .filter(|rest| self.unit.language == Language::Rust && rest.parse::<u8>().is_ok())
                .unwrap_or(name)
        });
        Some(Member {
            name: name.map(String::from),
            ty,
            bit_offset: offset.wrapping_mul(8).wrapping_add(within),
            bits,
        })
    }
}

/// Only its name tells a SIMD type from a struct that holds an array.
fn is_rust_vector(name: &str) -> bool {
    name.starts_with("__m") || name.starts_with("Simd<")
}
