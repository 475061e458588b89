//! A script's syntax tree, once imports, `#define`s, macros and parameters have been put in.

use std::rc::Rc;

use probe_binary::types::Tag;
use probe_host::error::{Error, TextRange};

use crate::lang::ast::{Binary, TypeName, Unary};

pub struct SourceFile {
    /// None for `-e`.
    pub name: Option<String>,
    pub text: String,
}

/// Where something was written.
#[derive(Clone)]
pub struct Mark {
    pub file: Rc<SourceFile>,
    pub range: TextRange,
}

impl Mark {
    /// Makes an error point here, unless it points somewhere already.
    pub(crate) fn blame(&self, error: Error) -> Error {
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

#[derive(Default)]
pub struct Script {
    pub config: Config,
    pub definitions: Vec<Definition>,
    /// Every map that some statement assigns to, or that `let` declares.
    pub maps: Vec<MapDeclaration>,
    pub probes: Vec<Probe>,
}

#[derive(Clone, Copy, Default)]
pub struct Config {
    pub(crate) max_strlen: Option<u32>,
    pub(crate) max_map_keys: Option<u32>,
    pub missing_probes: MissingProbes,
    pub hides_maps_on_exit: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum MissingProbes {
    #[default]
    Error,
    Warn,
    Ignore,
}

pub enum Definition {
    Record { tag: Tag, name: String, members: Vec<MemberDefinition>, is_packed: bool, mark: Mark },
    Enum { name: Option<String>, values: Vec<(String, i64)> },
}

pub struct MemberDefinition {
    pub name: String,
    pub ty: TypeName,
    pub bits: Option<u8>,
}

pub struct MapDeclaration {
    /// With its `@`.
    pub name: String,
    pub max_keys: Option<u32>,
    pub(crate) evicts: bool,
}

pub struct Probe {
    pub points: Vec<(AttachPoint, Mark)>,
    pub(crate) predicate: Option<Expr>,
    pub body: Vec<Stmt>,
}

pub enum AttachPoint {
    Begin,
    End,
    Interval {
        period_ns: u64,
    },
    Profile {
        period_ns: u64,
    },
    /// `point` is in the syntax of `attach`, without `%return`.
    Code {
        provider: CodeProvider,
        binary: Option<String>,
        module: Option<String>,
        point: String,
    },
    Tracepoint {
        group: String,
        name: String,
    },
    RawTracepoint {
        name: String,
    },
    /// Without a provider in the text, that is `*`.
    Marker {
        binary: Option<String>,
        provider: String,
        name: String,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CodeProvider {
    Kprobe,
    Kretprobe,
    Uprobe,
    Uretprobe,
    Fentry,
    Fexit,
}

impl AttachPoint {
    /// Its provider's full name, however the script spells it.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Begin => "begin",
            Self::End => "end",
            Self::Interval { .. } => "interval",
            Self::Profile { .. } => "profile",
            Self::Code { provider, .. } => match provider {
                CodeProvider::Kprobe => "kprobe",
                CodeProvider::Kretprobe => "kretprobe",
                CodeProvider::Uprobe => "uprobe",
                CodeProvider::Uretprobe => "uretprobe",
                CodeProvider::Fentry => "fentry",
                CodeProvider::Fexit => "fexit",
            },
            Self::Tracepoint { .. } => "tracepoint",
            Self::RawTracepoint { .. } => "rawtracepoint",
            Self::Marker { .. } => "usdt",
        }
    }
}

impl CodeProvider {
    pub fn is_return(self) -> bool {
        matches!(self, Self::Kretprobe | Self::Uretprobe | Self::Fexit)
    }

    pub(crate) fn is_in_kernel(self) -> bool {
        !matches!(self, Self::Uprobe | Self::Uretprobe)
    }
}

#[derive(Clone)]
pub struct Stmt {
    pub kind: StmtKind,
    pub mark: Mark,
}

#[derive(Clone)]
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

#[derive(Clone)]
pub struct Expr {
    pub kind: ExprKind,
    pub mark: Mark,
}

#[derive(Clone)]
pub enum ExprKind {
    /// Also `1e6`, `10ms`, and a parameter that is a number. A negative one has a `Unary` around it.
    Integer(u64),
    Bool(bool),
    /// Also `str($1)`.
    String(Vec<u8>),
    /// A builtin, a variable of the traced source, an enumerator or a constant.
    Name(String),
    /// With its `$`. A macro's own variables have a suffix after `#`, which keeps them apart.
    Variable(String),
    /// With its `@`. `@m[a, b]` has one key, a `Tuple`.
    Map {
        name: String,
        key: Option<Box<Expr>>,
    },
    Tuple(Vec<Expr>),
    /// Both `.` and `->`; for a tuple, the name is digits.
    Member {
        of: Box<Expr>,
        name: String,
    },
    Index {
        of: Box<Expr>,
        index: Box<Expr>,
    },
    Unary(Unary, Box<Expr>),
    Binary(Binary, Box<Expr>, Box<Expr>),
    /// `++` or `--` on a `Variable` or a `Map`.
    Step {
        target: Box<Expr>,
        by: i64,
        gives_old: bool,
    },
    /// Also an `if` that has a value.
    Conditional {
        condition: Box<Expr>,
        then: Box<Expr>,
        otherwise: Box<Expr>,
    },
    /// `int8` to `uint64` are `BaseType::Integer`.
    Cast(TypeName, Box<Expr>),
    SizeOfType(TypeName),
    SizeOf(Box<Expr>),
    OffsetOf(TypeName, Vec<String>),
    Call {
        name: String,
        arguments: Vec<Expr>,
    },
    /// Statements with a scope of their own, and perhaps a value.
    Block(Vec<Stmt>, Option<Box<Expr>>),
}
