//! A script's syntax tree, once imports, `#define`s, macros and parameters have been put in.

use probe_binary::types::Tag;

use probe_common::plan::PerfCounter;

use crate::lang::ast::{Expr, Mark, Stmt, TypeName};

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
    pub hides_zero_rows: bool,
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
    Counter(PerfCounter),
    /// `object` is an expression, as in `watch:EXPR`.
    Watch {
        binary: Option<String>,
        object: String,
    },
    /// `point` is what the user wrote after the binary or the module, such as `parse:8`.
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
    Syscall {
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
            Self::Counter(counter) if counter.is_software() => "software",
            Self::Counter(_) => "hardware",
            Self::Watch { .. } => "watchpoint",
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
            Self::Syscall { .. } => "syscall",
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
