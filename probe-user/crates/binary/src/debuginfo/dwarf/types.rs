//! DWARF's types in the common model.

use gimli::AttributeValue;
use gimli::constants as dw;

use super::{Die, Language, PARSED};
use crate::types::{IntClass, Kind, MAX_TYPE_DEPTH, Prototype, Record, Tag, Type};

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
            // Only its name tells Rust's reference, which is always valid, from a raw pointer.
            (dw::DW_TAG_pointer_type, _) => match name.filter(|name| name.starts_with('&')) {
                Some(name) => Kind::Typedef { name, target: target().pointer() },
                None => Kind::Pointer(target()),
            },
            (dw::DW_TAG_reference_type | dw::DW_TAG_rvalue_reference_type, _) => {
                Kind::Reference(target())
            }
            // Go's name for a type argument says less than that of its shape.
            (dw::DW_TAG_typedef, _) if name.as_ref().is_some_and(|it| it.starts_with(".param")) => {
                return target();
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
            (_, Some(tag)) => {
                let die = self.clone();
                Kind::Record(Record::new(tag, name, move || {
                    die.body()
                        .or_else(|| die.body_from_other_unit(tag))
                        .or_else(|| die.standard_body())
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

    fn length(&self) -> Option<u64> {
        let last = || self.own_number(dw::DW_AT_upper_bound).map(|last| last.wrapping_add(1));
        self.own_number(dw::DW_AT_count).or_else(last)
    }

    fn enumeration(&self, name: Option<String>, depth: usize) -> Kind {
        let underlying = self.target_type(depth);
        let Some(size @ 1..=8) = self.own_number(dw::DW_AT_byte_size).or(underlying.size()) else {
            let size = self.own_number(dw::DW_AT_byte_size);
            return Kind::Opaque { name: format!("enum {}", name.unwrap_or_default()), size };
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
}
