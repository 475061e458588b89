//! One model of types for DWARF, BTF and the types that users spell.

mod declare;
mod members;

use std::borrow::Cow;
use std::cell::LazyCell;
use std::rc::Rc;

pub use members::{Hop, OwnedMember, VirtualMember};
use probe_common::arch::Arch;
use probe_common::record::Names;

/// Real types nest a dozen deep. Past this, debug info is damaged, and may be circular.
pub const MAX_TYPE_DEPTH: usize = 64;
/// The most types that one is spelled with. A chain of prototypes can double them at each link.
const MAX_TYPE_PARTS: usize = 2000;

/// One that would be past those limits is opaque instead, so that code can recurse on any.
#[derive(Clone)]
pub struct Type(Rc<Node>);

struct Node {
    kind: Kind,
    /// Both count what it is made of, but not a record's members.
    depth: usize,
    parts: usize,
}

pub enum Kind {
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
        /// How many of its bytes hold the value. The rest is padding.
        value_size: u8,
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
pub enum IntClass {
    Number,
    /// Plain `char`, whose pointers and arrays are strings.
    Char,
    Bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tag {
    Struct,
    Union,
    Enum,
}

/// A struct, class or union. Its body is read on first use, so a type may refer to itself.
pub struct Record {
    pub tag: Tag,
    pub name: Option<String>,
    body: LazyCell<Option<Body>, Box<dyn FnOnce() -> Option<Body>>>,
}

pub struct Body {
    pub size: u64,
    pub members: Vec<Member>,
    pub(crate) virtual_bases: Vec<VirtualBase>,
    pub passed: Passed,
    /// Only rustc states it for every type.
    pub(crate) alignment: Option<u64>,
    /// The types among its template's arguments.
    pub arguments: Vec<Type>,
    /// A Rust enum with fields has these in place of members.
    pub variants: Option<Variants>,
    /// What a Go type is, whatever its name.
    pub go_kind: Option<GoKind>,
}

/// A base class whose place is known only at run time.
pub(crate) struct VirtualBase {
    pub(crate) ty: Type,
    /// Its offset stands so many bytes before what the object's vtable pointer points to.
    pub(crate) vtable_slot: Option<u64>,
}

pub struct Variants {
    /// The integer that tells them apart. There is none if only one of them can exist.
    pub tag: Option<Member>,
    /// Each with its tag's value. One without a value takes all that the others leave.
    pub all: Vec<(Option<u64>, Member)>,
}

/// The number of a `reflect.Kind`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct GoKind(pub u64);

impl GoKind {
    pub const BOOL: Self = Self(1);
    pub const INT: Self = Self(2);
    pub const UINT: Self = Self(7);
    pub const UINTPTR: Self = Self(12);
    pub const FLOAT32: Self = Self(13);
    pub const FLOAT64: Self = Self(14);
    pub const ARRAY: Self = Self(17);
    pub const CHANNEL: Self = Self(18);
    pub const FUNCTION: Self = Self(19);
    pub const MAP: Self = Self(21);
    pub const POINTER: Self = Self(22);
    pub const SLICE: Self = Self(23);
    pub const STRING: Self = Self(24);
    pub const STRUCT: Self = Self(25);
    pub const UNSAFE_POINTER: Self = Self(26);
}

/// How a record gets to and from a function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passed {
    AsItsMembers,
    /// C++ passes its address, and that of any record that holds it.
    ByReference,
    /// Constraints choose between a trivial constructor or destructor and one that is not, and
    /// gcc's debug info doesn't say which.
    Conditionally,
    /// It has a vector or an alignment of its own, which the members' types don't tell.
    Specially,
}

#[derive(Clone)]
pub struct Member {
    /// None for an anonymous struct or union, or a base class.
    pub name: Option<String>,
    pub ty: Type,
    pub bit_offset: u64,
    /// The width of a bit-field, from 1 to 64.
    pub bits: Option<u8>,
}

#[derive(Clone)]
pub struct Prototype {
    pub result: Type,
    pub parameters: Vec<(Option<String>, Type)>,
    pub variadic: bool,
}

impl Prototype {
    pub fn position_of(&self, parameter: &str) -> Option<usize> {
        self.parameters.iter().position(|(name, _)| name.as_deref() == Some(parameter))
    }
}

impl Default for Prototype {
    fn default() -> Self {
        Self { result: Type::void(), parameters: Vec::new(), variadic: false }
    }
}

impl Kind {
    /// All formats but those of `float`, `double` and `long double` are opaque.
    pub(super) fn float(arch: Arch, name: String, size: u64) -> Self {
        let float =
            |name, size| Self::Float { name, size, value_size: arch.float_value_size(size) };
        match size {
            4 | 8 if !name.contains("complex") => float(name, size as u8),
            16 if name == "long double" => float(name, 16),
            _ => Self::Opaque { name, size: Some(size) },
        }
    }
}

impl Tag {
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Struct => "struct",
            Self::Union => "union",
            Self::Enum => "enum",
        }
    }
}

impl Record {
    /// `read_body` gives `None` for a type that is only declared.
    pub fn new(
        tag: Tag,
        name: Option<String>,
        read_body: impl FnOnce() -> Option<Body> + 'static,
    ) -> Self {
        Self { tag, name, body: LazyCell::new(Box::new(read_body)) }
    }

    pub fn body(&self) -> Option<&Body> {
        self.body.as_ref()
    }
}

impl Body {
    /// A record as plain C has it.
    pub fn plain(size: u64, members: Vec<Member>) -> Self {
        Self {
            size,
            members,
            virtual_bases: Vec::new(),
            passed: Passed::AsItsMembers,
            alignment: None,
            arguments: Vec::new(),
            variants: None,
            go_kind: None,
        }
    }

    /// Its members or, for a Rust enum, its tag and the fields of all its variants.
    pub(crate) fn data_members(&self) -> Cow<'_, [Member]> {
        let Some(variants) = &self.variants else { return Cow::Borrowed(&self.members) };
        let fields = variants.all.iter().flat_map(|(_, variant)| {
            let own = variant.ty.body().into_iter().flat_map(|body| body.members.clone());
            own.map(|field| field.within(variant))
        });
        variants.tag.iter().cloned().chain(fields).collect()
    }

    pub fn has_layout_of(&self, other: &Self) -> bool {
        let place = |member: &Member| (member.name.clone(), member.bit_offset, member.bits);
        self.size == other.size
            && self.members.iter().map(place).eq(other.members.iter().map(place))
    }
}

impl From<Kind> for Type {
    fn from(kind: Kind) -> Self {
        let (inner, parameters) = match &kind {
            Kind::Pointer(inner)
            | Kind::Reference(inner)
            | Kind::Array { element: inner, .. }
            | Kind::Typedef { target: inner, .. }
            | Kind::Qualified { target: inner, .. } => (inner, &[][..]),
            Kind::Function(prototype) => (&prototype.result, &prototype.parameters[..]),
            _ => return Self(Rc::new(Node { kind, depth: 0, parts: 1 })),
        };
        let all = || parameters.iter().map(|(_, ty)| &ty.0).chain([&inner.0]);
        let depth = all().map(|node| node.depth + 1).fold(0, usize::max);
        let parts = match kind {
            Kind::Typedef { .. } => 1,
            _ => all().map(|node| node.parts).sum::<usize>() + 1,
        };
        if depth > MAX_TYPE_DEPTH || parts > MAX_TYPE_PARTS {
            return Self::too_complex();
        }
        Self(Rc::new(Node { kind, depth, parts }))
    }
}

impl Type {
    pub fn void() -> Self {
        Kind::Void.into()
    }

    /// C's integer type of that width.
    pub fn integer(bits: u8, signed: bool) -> Self {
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

    /// A character of the text that bprobe itself makes, such as a string literal.
    pub fn char() -> Self {
        Self::char_with_sign(true)
    }

    /// C's plain `char`, as a compiler for this architecture has it.
    pub fn c_char(arch: Arch) -> Self {
        Self::char_with_sign(arch.has_signed_char())
    }

    fn char_with_sign(signed: bool) -> Self {
        Kind::Int { name: "char".into(), size: 1, signed, class: IntClass::Char }.into()
    }

    pub fn bool() -> Self {
        Kind::Int { name: "bool".into(), size: 1, signed: false, class: IntClass::Bool }.into()
    }

    /// `float` for 4 bytes, else `double`.
    pub fn float(size: u8) -> Self {
        let name = if size == 4 { "float" } else { "double" };
        Kind::Float { name: name.into(), size, value_size: size }.into()
    }

    pub fn long_double(arch: Arch) -> Self {
        Kind::float(arch, "long double".into(), 16).into()
    }

    /// A function of which nothing is known.
    pub fn function() -> Self {
        Kind::Function(Prototype::default()).into()
    }

    pub(super) fn too_complex() -> Self {
        Self::opaque("<too complex a type>")
    }

    pub fn opaque(name: &str) -> Self {
        Kind::Opaque { name: name.into(), size: None }.into()
    }

    pub fn pointer(&self) -> Self {
        Kind::Pointer(self.clone()).into()
    }

    /// A reference as the pointer that it is. Any other type stays.
    pub fn without_reference(&self) -> Self {
        if let Kind::Reference(target) = self.kind() { target.pointer() } else { self.clone() }
    }

    pub fn array(&self, len: Option<u64>) -> Self {
        Kind::Array { element: self.clone(), len }.into()
    }

    /// What it is behind its typedefs and qualifiers.
    pub fn underlying(&self) -> &Self {
        let mut ty = self;
        while let Kind::Typedef { target, .. } | Kind::Qualified { target, .. } = &ty.0.kind {
            ty = target;
        }
        ty
    }

    /// The name of the typedef that it is, or the name of its record.
    pub fn name(&self) -> Option<&str> {
        match &self.0.kind {
            Kind::Typedef { name, .. } => Some(name),
            Kind::Qualified { target, .. } => target.name(),
            Kind::Record(record) => record.name.as_deref(),
            _ => None,
        }
    }

    pub fn is_qualified(&self, wanted: &str) -> bool {
        match &self.0.kind {
            Kind::Qualified { word, .. } if *word == wanted => true,
            Kind::Typedef { target, .. } | Kind::Qualified { target, .. } => {
                target.is_qualified(wanted)
            }
            _ => false,
        }
    }

    pub fn kind(&self) -> &Kind {
        &self.underlying().0.kind
    }

    pub fn record(&self) -> Option<&Record> {
        match self.kind() {
            Kind::Record(record) => Some(record),
            _ => None,
        }
    }

    /// Its members and the like, if it is a record that is defined.
    pub fn body(&self) -> Option<&Body> {
        self.record()?.body()
    }

    pub fn is_char(&self) -> bool {
        matches!(self.kind(), Kind::Int { class: IntClass::Char, .. })
    }

    pub fn is_signed(&self) -> bool {
        matches!(self.kind(), Kind::Int { signed: true, .. } | Kind::Enum { signed: true, .. })
    }

    pub fn size(&self) -> Option<u64> {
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
    pub fn is_word(&self) -> bool {
        matches!(
            self.kind(),
            Kind::Int { size: ..=8, .. }
                | Kind::Enum { .. }
                | Kind::Pointer(_)
                | Kind::Reference(_)
        )
    }
}
