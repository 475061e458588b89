//! The syntax tree of an expression, in both dialects.

use std::rc::Rc;

use probe_binary::types::Tag;
use probe_common::arch::Register;
use probe_host::error::{Error, TextRange};

#[derive(Debug)]
pub struct SourceFile {
    /// None for a text from the command line.
    pub name: Option<String>,
    pub text: String,
}

/// Where something was written.
#[derive(Clone, Debug)]
pub struct Mark {
    pub file: Rc<SourceFile>,
    pub range: TextRange,
}

/// Two trees are equal if they say the same, wherever they were written.
impl PartialEq for Mark {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Mark {
    /// Makes an error point here, unless it points somewhere already.
    pub fn blame(&self, error: Error) -> Error {
        let error = error.at(self.range.clone()).within(&self.file.text);
        self.file.name.iter().fold(error, Error::in_origin)
    }

    pub fn text(&self) -> &str {
        self.file.text.get(self.range.clone()).unwrap_or_default()
    }

    /// The start of its text, for listings and refusals.
    pub fn label(&self) -> String {
        self.text().chars().take(60).take_while(|c| !matches!(c, '\r' | '\n')).collect()
    }
}

/// An EXPR of the command line: `NAME=EXPR:TYPE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    pub name: Option<String>,
    pub expr: Expr,
    pub conversion: Option<Conversion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    Integer {
        bits: u8,
        signed: bool,
    },
    Hex {
        bits: u8,
    },
    /// In base 8 or 16, with the value's own width.
    Radix(u8),
    String,
    UserString,
    Symbol,
    Bytes,
    Raw,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    pub kind: ExprKind,
    /// Includes the parentheses around it.
    pub mark: Mark,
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
    Bool(bool),
    String(Vec<u8>),
    /// A variable of the traced source, a constant or a builtin. It may hold `::`, and end in `@FILE`.
    Name(String),
    /// With its `$`. In `attach` it is a value of the context, and in a script a scratch variable.
    /// A macro's own variables have a suffix after `#`, which keeps them apart.
    Variable(String),
    Register(Register),
    /// Both `.` and `->`. The name may be digits, as in a Rust tuple.
    Member {
        of: Box<Expr>,
        name: String,
        name_mark: Mark,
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
    /// Also an `if` that has a value.
    Conditional {
        condition: Box<Expr>,
        then: Box<Expr>,
        otherwise: Box<Expr>,
    },
    /// `first ?: otherwise`, which is `first` if that is true.
    FirstTrue {
        first: Box<Expr>,
        otherwise: Box<Expr>,
    },
    /// A type where a value could stand: in `typeof()`, or as a macro's argument.
    Type(Box<TypeName>),
    Cast(Box<TypeName>, Box<Expr>),
    SizeOfType(Box<TypeName>),
    OffsetOf(Box<TypeName>, Vec<String>),
    SizeOf(Box<Expr>),
    /// `@entry(EXPR)` or `@entry(EXPR:TYPE)`.
    AtEntry(Box<Expr>, Option<Conversion>),
    /// `@end(EXPR)` or `@end(EXPR:TYPE)`.
    AtEnd(Box<Expr>, Option<Conversion>),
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
        container: Box<TypeName>,
        path: Vec<String>,
    },
    Call {
        name: String,
        arguments: Vec<Expr>,
    },
    /// With its `@`. `@m[a, b]` has one key, a `Tuple`. Only scripts have this and the kinds below.
    Map {
        name: String,
        key: Option<Box<Expr>>,
    },
    Tuple(Vec<Expr>),
    /// `(name = value, …)`.
    Record(Vec<(String, Expr)>),
    /// `++` or `--` on a `Variable` or a `Map`.
    Step {
        target: Box<Expr>,
        by: i64,
        gives_old: bool,
    },
    /// Statements with a scope of their own, and perhaps a value.
    Block(Vec<Stmt>, Option<Box<Expr>>),
}

impl ExprKind {
    /// An integer of 64 bits, which is signed if it can be.
    pub(crate) fn long(value: u64) -> Self {
        Self::Integer { value, bits: 64, signed: i64::try_from(value).is_ok() }
    }

    /// The subexpressions that `attach` evaluates with it, at the same site.
    pub fn operands(&self) -> Vec<&Expr> {
        match self {
            Self::Member { of, .. }
            | Self::Unary(_, of)
            | Self::Cast(_, of)
            | Self::Fetch { base: of, .. }
            | Self::ContainerOf { pointer: of, .. } => vec![of],
            Self::Index { of: left, index: right }
            | Self::Binary(_, left, right)
            | Self::FirstTrue { first: left, otherwise: right } => vec![left, right],
            Self::Slice { of, from, to } => vec![of, from, to],
            Self::Conditional { condition, then, otherwise } => vec![condition, then, otherwise],
            Self::Call { arguments, .. } => arguments.iter().collect(),
            _ => Vec::new(),
        }
    }
}

/// A statement of a script. It belongs to this tree because a block is an expression.
#[derive(Clone, Debug, PartialEq)]
pub struct Stmt {
    pub kind: StmtKind,
    pub mark: Mark,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StmtKind {
    /// Also `_ = EXPR`, and a macro's call, whose value is then a `Block`.
    Expr(Expr),
    /// The target is a `Variable` or a `Map`. With `op`, as in `+=`.
    Assign {
        target: Expr,
        op: Option<Binary>,
        value: Expr,
    },
    Let {
        name: String,
        ty: Option<TypeName>,
        value: Option<Expr>,
    },
    If {
        condition: Expr,
        then: Vec<Stmt>,
        otherwise: Vec<Stmt>,
    },
    While {
        condition: Expr,
        body: Vec<Stmt>,
    },
    /// Also `unroll (N)`, with a variable that no one can name.
    ForRange {
        variable: String,
        from: Expr,
        to: Expr,
        body: Vec<Stmt>,
    },
    ForMap {
        variable: String,
        map: String,
        body: Vec<Stmt>,
    },
    Break,
    Continue,
    Return,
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

impl TypeName {
    /// Whether it is neither a pointer nor an array.
    pub fn is_plain(&self) -> bool {
        self.derived.is_empty()
    }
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
    /// `typeof(EXPR)` or `typeof(TYPE)`.
    Of(Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Derived {
    Pointer,
    Array(u64),
}
