//! DWARF's types in the common model.

use gimli::constants as dw;
use gimli::{AttributeValue, Operation};

use super::{Die, Global, Language, PARSED};
use crate::debuginfo::names::MAX_NAME;
use crate::types::{
    Body, IntClass, Kind, MAX_TYPE_DEPTH, Member, Passed, Prototype, Record, Tag, Type,
};

impl Die {
    /// The type that this variable, member or function result has.
    pub fn type_of(&self) -> Type {
        self.target_type(0)
    }

    /// The type that this entry is.
    pub fn as_type(&self) -> Type {
        self.read_type(0)
    }

    pub fn type_tag(&self) -> Option<Tag> {
        match self.tag() {
            dw::DW_TAG_structure_type | dw::DW_TAG_class_type => Some(Tag::Struct),
            dw::DW_TAG_union_type => Some(Tag::Union),
            dw::DW_TAG_enumeration_type => Some(Tag::Enum),
            _ => None,
        }
    }

    fn target_type(&self, depth: usize) -> Type {
        let Some(holder) = self.holder(dw::DW_AT_type) else { return Type::void() };
        holder
            .follow(dw::DW_AT_type)
            .map_or_else(|| Type::opaque("<unknown>"), |die| die.read_type(depth + 1))
    }

    fn read_type(&self, depth: usize) -> Type {
        let key = (self.unit.dwarf.identity(), self.id());
        if let Some(known) = PARSED.with_borrow(|parsed| parsed.types.get(&key).cloned()) {
            return known;
        }
        if depth > MAX_TYPE_DEPTH {
            return Type::too_complex();
        }
        let remember = |ty: Type| {
            PARSED.with_borrow_mut(|parsed| parsed.types.insert(key, ty.clone()));
            ty
        };
        // Go's types may hold themselves with no struct between. They then find this placeholder,
        // which ends the recursion.
        remember(Type::opaque(self.name().unwrap_or("<recursive>")));
        remember(self.convert(depth))
    }

    fn convert(&self, depth: usize) -> Type {
        if let Some(elsewhere) = self.follow(dw::DW_AT_signature) {
            return elsewhere.read_type(depth + 1);
        }
        let name = self.name().map(String::from);
        let target = || self.target_type(depth);
        let qualified = |word| Kind::Qualified { word, target: target() };
        match (self.tag(), self.type_tag()) {
            (dw::DW_TAG_base_type, _) => self.base_type(name.unwrap_or_default()),
            (dw::DW_TAG_pointer_type, _) => Kind::Pointer(target()),
            (dw::DW_TAG_reference_type | dw::DW_TAG_rvalue_reference_type, _) => {
                Kind::Reference(target())
            }
            (dw::DW_TAG_typedef, _) => {
                Kind::Typedef { name: name.unwrap_or_default(), target: target() }
            }
            (dw::DW_TAG_const_type, _) => qualified("const"),
            (dw::DW_TAG_volatile_type, _) => qualified("volatile"),
            (dw::DW_TAG_atomic_type, _) => qualified("_Atomic"),
            (dw::DW_TAG_restrict_type, _) => return target(),
            (dw::DW_TAG_array_type, _) if self.is_laid_out_as_in_c() => {
                let dimensions = self
                    .children()
                    .into_iter()
                    .rev()
                    .filter(|die| die.tag() == dw::DW_TAG_subrange_type);
                return dimensions
                    .fold(target(), |element, dimension| element.array(dimension.length()));
            }
            (dw::DW_TAG_subroutine_type, _) if self.unit.language == Language::Go => {
                Kind::Pointer(Type::void())
            }
            (dw::DW_TAG_subroutine_type | dw::DW_TAG_subprogram, _) => {
                Kind::Function(self.prototype(depth))
            }
            (_, Some(Tag::Enum)) => self.enumeration(name, depth),
            (_, Some(tag)) if !self.has_variants() => {
                let die = self.clone();
                Kind::Record(Record::new(tag, name, move || {
                    die.body().or_else(|| die.body_from_other_unit(tag))
                }))
            }
            _ => Kind::Opaque {
                name: name.unwrap_or_else(|| "<unknown>".into()),
                size: self.own_number(dw::DW_AT_byte_size),
            },
        }
        .into()
    }

    fn base_type(&self, name: String) -> Kind {
        let size = self.own_number(dw::DW_AT_byte_size);
        let Some(AttributeValue::Encoding(encoding)) = self.own(dw::DW_AT_encoding) else {
            return Kind::Opaque { name, size };
        };
        // gcc's `scalar_storage_order` swaps the bytes, and a `_BitInt` leaves its top bits undefined.
        let is_swapped =
            self.own(dw::DW_AT_endianity) == Some(AttributeValue::Endianity(dw::DW_END_big));
        let bits = self.own_number(dw::DW_AT_bit_size);
        if is_swapped || bits.is_some_and(|bits| Some(bits / 8) < size) {
            return Kind::Opaque { name, size };
        }
        let class =
            if name == "char" && size == Some(1) { IntClass::Char } else { IntClass::Number };
        let (signed, class) = match (encoding, size) {
            (dw::DW_ATE_float, Some(size)) => return Kind::float(self.unit.arch(), name, size),
            (dw::DW_ATE_boolean, _) => (false, IntClass::Bool),
            (dw::DW_ATE_signed | dw::DW_ATE_signed_char, _) => (true, class),
            (
                dw::DW_ATE_unsigned
                | dw::DW_ATE_unsigned_char
                | dw::DW_ATE_UTF
                | dw::DW_ATE_address,
                _,
            ) => (false, class),
            _ => return Kind::Opaque { name, size },
        };
        match size {
            Some(size @ 1..=16) => Kind::Int { name, size: size as u8, signed, class },
            Some(0) if name.ends_with("signed_1") => Kind::Int { name, size: 1, signed, class },
            _ => Kind::Opaque { name, size },
        }
    }

    /// Fortran's arrays, for one, start at 1, go by columns, and may be descriptors of their data.
    fn is_laid_out_as_in_c(&self) -> bool {
        let language = || self.unit.root()?.own(dw::DW_AT_language);
        self.unit.language != Language::Other
            || !matches!(language(), Some(AttributeValue::Language(own)) if own.default_lower_bound() == Some(1))
    }

    /// A Rust enum with fields is a struct whose members depend on its tag.
    fn has_variants(&self) -> bool {
        self.unit.language == Language::Rust
            && self.children().iter().any(|die| die.tag() == dw::DW_TAG_variant_part)
    }

    fn length(&self) -> Option<u64> {
        let last = || self.own_number(dw::DW_AT_upper_bound).map(|last| last.wrapping_add(1));
        self.own_number(dw::DW_AT_count).or_else(last)
    }

    fn enumeration(&self, name: Option<String>, depth: usize) -> Kind {
        let underlying = self.target_type(depth);
        let Some(size @ 1..=8) = self.own_number(dw::DW_AT_byte_size).or(underlying.size()) else {
            return Kind::Opaque { name: format!("enum {}", name.unwrap_or_default()), size: None };
        };
        let constant = |die: &Self| match die.own(dw::DW_AT_const_value)? {
            AttributeValue::Sdata(value) => Some(i128::from(value)),
            value => value.udata_value().map(i128::from),
        };
        let listed: Vec<_> =
            self.children().iter().filter_map(|die| Some((constant(die)?, die.name()?))).collect();
        let signed = match underlying.kind() {
            Kind::Int { signed, .. } => *signed,
            _ => listed.iter().any(|(value, _)| *value < 0),
        };
        let extend = |value: i128| {
            probe_common::plan::Expr::Const(value as u64).extend(size as u8 * 8, signed).as_const()
        };
        let values = listed
            .into_iter()
            .filter_map(|(value, name)| Some((extend(value)?, name.to_owned())))
            .collect();
        Kind::Enum { name, size: size as u8, signed, values }
    }

    pub(super) fn prototype(&self, depth: usize) -> Prototype {
        let packs = |die: Self| {
            if die.tag() == dw::DW_TAG_GNU_formal_parameter_pack {
                die.children()
            } else {
                vec![die]
            }
        };
        let children: Vec<Self> = self.children().into_iter().flat_map(packs).collect();
        let is_parameter = |die: &&Self| {
            die.tag() == dw::DW_TAG_formal_parameter && !die.flag(dw::DW_AT_variable_parameter)
        };
        Prototype {
            result: self.target_type(depth),
            parameters: children
                .iter()
                .filter(is_parameter)
                .map(|die| (die.name().map(String::from), die.target_type(depth)))
                .collect(),
            variadic: children.iter().any(|die| die.tag() == dw::DW_TAG_unspecified_parameters),
        }
    }

    fn body(&self) -> Option<Body> {
        let size = self
            .own_number(dw::DW_AT_byte_size)
            .filter(|_| !self.own_flag(dw::DW_AT_declaration))?;
        let children = self.children();
        let passed_by_reference = match self.own(dw::DW_AT_calling_convention) {
            Some(convention) => {
                convention == AttributeValue::CallingConvention(dw::DW_CC_pass_by_reference)
            }
            None => self.unit.language != Language::C && self.is_nontrivial(&children),
        };
        let passed = match passed_by_reference {
            true => Passed::ByReference,
            false if self.has_special_layout(&children) => Passed::Specially,
            false => Passed::AsItsMembers,
        };
        let is_virtual_base = |die: &&Self| {
            die.tag() == dw::DW_TAG_inheritance && die.entry.has_attr(dw::DW_AT_virtuality)
        };
        Some(Body {
            size,
            members: children.iter().filter_map(Self::member).collect(),
            virtual_bases: children.iter().filter(is_virtual_base).map(Self::type_of).collect(),
            passed,
        })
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
    fn body_from_other_unit(&self, tag: Tag) -> Option<Body> {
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
    fn is_nontrivial(&self, children: &[Self]) -> bool {
        let own_name = self.name().and_then(|name| name.split('<').next());
        let copies_or_moves = |method: &Self| {
            let is_own =
                |ty: &Type| ty.record().is_some_and(|record| record.name.as_deref() == self.name());
            method.tag() == dw::DW_TAG_subprogram
                && method.name() == own_name
                && matches!(&method.prototype(0).parameters[..], [_, (_, ty)] if matches!(ty.kind(), Kind::Reference(target) if is_own(target)))
        };
        let is_deleted = |method: &Self| method.own_flag(dw::DW_AT_deleted);
        let is_special = |method: &Self| {
            let is_users = !method.own_flag(dw::DW_AT_artificial)
                && method.own_number(dw::DW_AT_defaulted) != Some(1)
                && !is_deleted(method);
            is_users
                && (method.name().is_some_and(|name| name.starts_with('~'))
                    || copies_or_moves(method))
        };
        // What can be neither copied nor moved stays where the caller built it.
        let mut constructors = children.iter().filter(|child| copies_or_moves(child)).peekable();
        if constructors.peek().is_some() && constructors.all(is_deleted) {
            return true;
        }
        children.iter().any(|child| {
            child.entry.has_attr(dw::DW_AT_virtuality)
                || (child.tag() == dw::DW_TAG_subprogram && is_special(child))
        })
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
