//! One model of types for DWARF, BTF and the types that users spell.

use std::cell::LazyCell;
use std::fmt;
use std::rc::Rc;

use probe_common::record::Names;

/// Real types nest a dozen deep. Past this, debug info is damaged, and may be circular.
pub(crate) const MAX_TYPE_DEPTH: usize = 64;
/// Ends a walk through the bases of a damaged type that holds itself.
const MAX_CLASSES: usize = 1000;

#[derive(Clone)]
pub(crate) struct Type(Rc<Kind>);

pub(crate) enum Kind {
    Void,
    Int {
        name: String,
        size: u8,
        signed: bool,
        class: IntClass,
    },
    Float {
        name: String,
        size: u8,
    },
    /// The values are extended to 64 bits by `signed`.
    Enum {
        name: Option<String>,
        size: u8,
        signed: bool,
        values: Names,
    },
    Pointer(Type),
    Reference(Type),
    Array {
        element: Type,
        len: Option<u64>,
    },
    Record(Record),
    Function(Prototype),
    Typedef {
        name: String,
        target: Type,
    },
    /// `const`, `volatile` and the like.
    Qualified {
        word: &'static str,
        target: Type,
    },
    /// Something that bprobe can't look into.
    Opaque {
        name: String,
        size: Option<u64>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IntClass {
    Number,
    /// Plain `char`, whose pointers and arrays are strings.
    Char,
    Bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Tag {
    Struct,
    Union,
    Enum,
}

/// A struct, class or union. Its body is read on first use, so a type may refer to itself.
pub(crate) struct Record {
    pub(crate) tag: Tag,
    pub(crate) name: Option<String>,
    body: LazyCell<Option<Body>, Box<dyn FnOnce() -> Option<Body>>>,
}

pub(crate) struct Body {
    pub(crate) size: u64,
    pub(crate) members: Vec<Member>,
    /// Their places are known only at run time.
    pub(crate) virtual_bases: Vec<Type>,
    pub(crate) passed: Passed,
}

/// How a record gets to and from a function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Passed {
    AsItsMembers,
    /// C++ passes its address.
    ByReference,
    /// It has a vector or an alignment of its own, which the members' types don't tell.
    Specially,
}

#[derive(Clone)]
pub(crate) struct Member {
    /// None for an anonymous struct or union, or a base class.
    pub(crate) name: Option<String>,
    pub(crate) ty: Type,
    pub(crate) bit_offset: u64,
    /// The width of a bit-field.
    pub(crate) bits: Option<u8>,
}

#[derive(Clone)]
pub(crate) struct Prototype {
    pub(crate) result: Type,
    pub(crate) parameters: Vec<(Option<String>, Type)>,
    pub(crate) variadic: bool,
}

impl Tag {
    pub(crate) fn keyword(self) -> &'static str {
        match self {
            Self::Struct => "struct",
            Self::Union => "union",
            Self::Enum => "enum",
        }
    }
}

impl Record {
    /// `read_body` gives `None` for a type that is only declared.
    pub(crate) fn new(
        tag: Tag,
        name: Option<String>,
        read_body: impl FnOnce() -> Option<Body> + 'static,
    ) -> Self {
        Self { tag, name, body: LazyCell::new(Box::new(read_body)) }
    }

    pub(crate) fn body(&self) -> Option<&Body> {
        self.body.as_ref()
    }

    pub(crate) fn members(&self) -> &[Member] {
        self.body().map_or(&[], |body| &body.members)
    }
}

impl Body {
    /// A record as plain C has it.
    pub(crate) fn plain(size: u64, members: Vec<Member>) -> Self {
        Self { size, members, virtual_bases: Vec::new(), passed: Passed::AsItsMembers }
    }

    pub(crate) fn has_layout_of(&self, other: &Self) -> bool {
        let place = |member: &Member| (member.name.clone(), member.bit_offset, member.bits);
        self.size == other.size
            && self.members.iter().map(place).eq(other.members.iter().map(place))
    }
}

impl From<Kind> for Type {
    fn from(kind: Kind) -> Self {
        Self(Rc::new(kind))
    }
}

impl Type {
    pub(crate) fn void() -> Self {
        Kind::Void.into()
    }

    /// C's integer type of that width.
    pub(crate) fn integer(bits: u8, signed: bool) -> Self {
        let name = match (bits, signed) {
            (8, true) => "signed char",
            (8, false) => "unsigned char",
            (16, true) => "short",
            (16, false) => "unsigned short",
            (32, true) => "int",
            (32, false) => "unsigned int",
            (_, true) => "long",
            (_, false) => "unsigned long",
        };
        Kind::Int { name: name.into(), size: bits / 8, signed, class: IntClass::Number }.into()
    }

    pub(crate) fn char() -> Self {
        Kind::Int { name: "char".into(), size: 1, signed: true, class: IntClass::Char }.into()
    }

    pub(crate) fn bool() -> Self {
        Kind::Int { name: "bool".into(), size: 1, signed: false, class: IntClass::Bool }.into()
    }

    pub(crate) fn opaque(name: &str) -> Self {
        Kind::Opaque { name: name.into(), size: None }.into()
    }

    pub(crate) fn pointer(&self) -> Self {
        Kind::Pointer(self.clone()).into()
    }

    pub(crate) fn array(&self, len: Option<u64>) -> Self {
        Kind::Array { element: self.clone(), len }.into()
    }

    /// What it is behind its typedefs and qualifiers.
    pub(crate) fn underlying(&self) -> &Self {
        let mut ty = self;
        while let Kind::Typedef { target, .. } | Kind::Qualified { target, .. } = &*ty.0 {
            ty = target;
        }
        ty
    }

    pub(crate) fn kind(&self) -> &Kind {
        &self.underlying().0
    }

    pub(crate) fn record(&self) -> Option<&Record> {
        match self.kind() {
            Kind::Record(record) => Some(record),
            _ => None,
        }
    }

    pub(crate) fn is_char(&self) -> bool {
        matches!(self.kind(), Kind::Int { class: IntClass::Char, .. })
    }

    pub(crate) fn size(&self) -> Option<u64> {
        match self.kind() {
            Kind::Int { size, .. } | Kind::Float { size, .. } | Kind::Enum { size, .. } => {
                Some((*size).into())
            }
            Kind::Pointer(_) | Kind::Reference(_) => Some(8),
            Kind::Array { element, len } => element.size()?.checked_mul((*len)?),
            Kind::Record(record) => record.body().map(|body| body.size),
            Kind::Opaque { size, .. } => *size,
            Kind::Void | Kind::Function(_) | Kind::Typedef { .. } | Kind::Qualified { .. } => None,
        }
    }

    /// An integer or an address, which every convention passes in one word.
    pub(crate) fn is_word(&self) -> bool {
        matches!(
            self.kind(),
            Kind::Int { size: ..=8, .. }
                | Kind::Enum { .. }
                | Kind::Pointer(_)
                | Kind::Reference(_)
        )
    }

    /// The one member with this name, also within anonymous members and base classes.
    pub(crate) fn member(&self, name: &str) -> Option<Member> {
        let mut found = self.members_called(name);
        found.pop().filter(|_| found.is_empty())
    }

    /// The members with this name that no derived class hides: several, if several bases have one.
    pub(crate) fn members_called(&self, name: &str) -> Vec<Member> {
        let mut found = Vec::new();
        let mut classes = vec![(0u64, self.clone())];
        for _ in 0..MAX_CLASSES {
            let Some(class) = classes.pop() else { break };
            let (mut parts, mut bases, before) = (vec![class], Vec::new(), found.len());
            for _ in 0..MAX_CLASSES {
                let Some((start, part)) = parts.pop() else { break };
                for member in part.record().map_or(&[][..], Record::members) {
                    let bit_offset = start.wrapping_add(member.bit_offset);
                    let is_base = || member.ty.record().is_some_and(|record| record.name.is_some());
                    match member.name.as_deref() {
                        Some(own) if own == name && found.len() == before => {
                            found.push(Member { bit_offset, ..member.clone() });
                        }
                        Some(_) => {}
                        None if is_base() => bases.push((bit_offset, member.ty.clone())),
                        None => parts.push((bit_offset, member.ty.clone())),
                    }
                }
            }
            if found.len() == before {
                classes.extend(bases);
            }
        }
        found
    }

    /// The members of its virtual base classes. Their offsets are not within this type.
    pub(crate) fn virtual_members(&self) -> Vec<Member> {
        let (mut found, mut classes) = (Vec::new(), vec![self.clone()]);
        for _ in 0..MAX_CLASSES {
            let Some(class) = classes.pop() else { break };
            let Some(body) = class.record().and_then(Record::body) else { continue };
            found.extend(body.virtual_bases.iter().flat_map(Self::named_members));
            let bases = body.members.iter().filter(|member| member.name.is_none());
            classes.extend(bases.map(|base| &base.ty).chain(&body.virtual_bases).cloned());
        }
        found
    }

    /// The members in order, with those of anonymous members and base classes in their place.
    pub(crate) fn named_members(&self) -> Vec<Member> {
        const MAX_VISITS: usize = 100_000;
        let mut named = Vec::new();
        let mut pending = vec![Member { name: None, ty: self.clone(), bit_offset: 0, bits: None }];
        // The bound ends the walk through a damaged type that holds itself.
        for _ in 0..MAX_VISITS {
            let Some(outer) = pending.pop() else { break };
            if outer.name.is_some() {
                named.push(outer);
            } else if let Some(record) = outer.ty.record() {
                let moved = |inner: &Member| Member {
                    bit_offset: outer.bit_offset.wrapping_add(inner.bit_offset),
                    ..inner.clone()
                };
                pending.extend(record.members().iter().rev().map(moved));
            }
        }
        named
    }

    /// The C declaration of `declarator` with this type.
    pub(crate) fn declare(&self, declarator: &str) -> String {
        let named = |name: &str| match declarator.chars().next() {
            None | Some('[') => format!("{name}{declarator}"),
            Some(_) => format!("{name} {declarator}"),
        };
        let tagged = |tag: Tag, name: &Option<String>| {
            named(&format!("{} {}", tag.keyword(), name.as_deref().unwrap_or("{...}")))
        };
        let indirect = |target: &Self, sign: char| match &*target.0 {
            Kind::Array { .. } | Kind::Function(_) => {
                target.declare(&format!("({sign}{declarator})"))
            }
            _ => target.declare(&format!("{sign}{declarator}")),
        };
        match &*self.0 {
            Kind::Void => named("void"),
            Kind::Int { name, .. }
            | Kind::Float { name, .. }
            | Kind::Typedef { name, .. }
            | Kind::Opaque { name, .. } => named(name),
            Kind::Enum { name, .. } => tagged(Tag::Enum, name),
            Kind::Record(record) => tagged(record.tag, &record.name),
            Kind::Pointer(target) => indirect(target, '*'),
            Kind::Reference(target) => indirect(target, '&'),
            Kind::Array { element, len } => element.declare(&format!(
                "{declarator}[{}]",
                len.map(|len| len.to_string()).unwrap_or_default()
            )),
            Kind::Function(prototype) => {
                let mut parameters: Vec<String> =
                    prototype.parameters.iter().map(|(_, ty)| ty.to_string()).collect();
                parameters.extend(prototype.variadic.then(|| "...".into()));
                let list =
                    if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
                prototype.result.declare(&format!("{declarator}({list})"))
            }
            Kind::Qualified { word, target } => match &*target.0 {
                Kind::Pointer(_) => target.declare(format!("{word} {declarator}").trim_end()),
                Kind::Array { .. } => target.declare(declarator),
                _ => format!("{word} {}", target.declare(declarator)),
            },
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.declare(""))
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
