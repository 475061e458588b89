//! The syntax tree of a C expression.

use probe_binary::types::Tag;
use probe_common::arch::Register;
use probe_host::error::TextRange;

/// An EXPR of the command line: `NAME=EXPR:TYPE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    pub name: Option<String>,
    pub expr: Expr,
    pub(crate) conversion: Option<Conversion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    Integer { bits: u8, signed: bool },
    Hex { bits: u8 },
    String,
    UserString,
    Symbol,
    Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    pub kind: ExprKind,
    /// Takes in the parentheses around it.
    pub range: TextRange,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ExprKind {
    /// With the type that C gives the literal: 32 or 64 bits. A duration is a `long` in ns.
    Integer {
        value: u64,
        bits: u8,
        signed: bool,
    },
    Float(f64),
    String(Vec<u8>),
    /// It may hold `::`, and end in `@FILE`.
    Name(String),
    /// `$name`, without the `$`.
    Context(String),
    Register(Register),
    /// Both `.` and `->`. The name may be digits, as in a Rust tuple.
    Member {
        of: Box<Expr>,
        name: String,
        name_range: TextRange,
    },
    Index {
        of: Box<Expr>,
        index: Box<Expr>,
    },
    Slice {
        of: Box<Expr>,
        from: Box<Expr>,
        to: Box<Expr>,
    },
    Unary(Unary, Box<Expr>),
    Binary(Binary, Box<Expr>, Box<Expr>),
    Conditional {
        condition: Box<Expr>,
        then: Box<Expr>,
        otherwise: Box<Expr>,
    },
    Cast(TypeName, Box<Expr>),
    SizeOfType(TypeName),
    SizeOf(Box<Expr>),
    /// `@entry(EXPR)` or `@entry(EXPR:TYPE)`.
    AtEntry(Box<Expr>, Option<Conversion>),
    /// `+OFFSET(BASE)`, as perf and tracefs spell a read of memory.
    Fetch {
        base: Box<Expr>,
        offset: u64,
        /// `+uOFFSET(BASE)` reads user memory.
        is_user: bool,
        /// How much is read there. `None` for a string.
        bits: Option<u8>,
    },
    ContainerOf {
        pointer: Box<Expr>,
        container: TypeName,
        path: Vec<String>,
    },
    Call {
        name: String,
        arguments: Vec<Expr>,
    },
}

impl ExprKind {
    /// The expressions that are evaluated with it, at the same place.
    pub fn operands(&self) -> Vec<&Expr> {
        match self {
            Self::Member { of, .. }
            | Self::Unary(_, of)
            | Self::Cast(_, of)
            | Self::Fetch { base: of, .. }
            | Self::ContainerOf { pointer: of, .. } => vec![of],
            Self::Index { of: left, index: right } | Self::Binary(_, left, right) => {
                vec![left, right]
            }
            Self::Slice { of, from, to } => vec![of, from, to],
            Self::Conditional { condition, then, otherwise } => vec![condition, then, otherwise],
            Self::Call { arguments, .. } => arguments.iter().collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Plus,
    Negate,
    Not,
    Complement,
    Dereference,
    AddressOf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub enum Binary {
    Mul, Div, Rem, Add, Sub, Shl, Shr, Lt, Le, Gt, Ge, Eq, Ne, BitAnd, BitXor, BitOr, And, Or,
}

/// A type as a cast spells it. Qualifiers are dropped.
#[derive(Clone, Debug, PartialEq)]
pub struct TypeName {
    pub base: BaseType,
    /// What is applied to the base, innermost first: `char *[4]` is a pointer, then an array.
    pub(crate) derived: Vec<Derived>,
    pub range: TextRange,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BaseType {
    Void,
    Bool,
    /// Plain `char`; `signed char` and `unsigned char` are integers of 8 bits.
    Char,
    Integer {
        bits: u8,
        signed: bool,
    },
    Float {
        size: u8,
    },
    /// A typedef, or with a tag a struct, union or enum.
    Named(Option<Tag>, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Derived {
    Pointer,
    Array(u64),
}
