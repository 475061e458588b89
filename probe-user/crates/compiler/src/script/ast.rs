//! A script's syntax tree, once imports, `#define`s, macros and parameters have been put in.

use probe_binary::types::Tag;

use probe_common::plan::PerfCounter;
use probe_common::stack::StackMode;

use crate::lang::ast::{Expr, Mark, Stmt, TypeName};

/// The BPF iterators that a script can name.
pub(crate) const ITERATORS: [&str; 3] = ["task", "task_file", "task_vma"];

#[derive(Default)]
pub struct Script {
    pub config: Config,
    pub definitions: Vec<Definition>,
    /// Every map that some statement assigns to, or that `let` declares.
    pub maps: Vec<MapDeclaration>,
    pub probes: Vec<Probe>,
    /// A line of help for each named parameter that `getopt` asks for.
    pub options: Vec<String>,
}

#[derive(Default)]
pub struct Config {
    pub(crate) max_strlen: Option<u32>,
    pub(crate) max_map_keys: Option<u32>,
    pub missing_probes: MissingProbes,
    pub hides_maps_on_exit: bool,
    pub hides_zero_rows: bool,
    pub(crate) max_cat_bytes: Option<u32>,
    pub(crate) stack_mode: StackMode,
    /// `show_debug_info`, which adds the source line to each frame.
    pub(crate) shows_lines: bool,
    /// What `uprobe:*:` stands for in a run without a program or a process.
    pub(crate) default_binary: Option<String>,
    pub(crate) cut_mark: Option<String>,
    /// About each setting that would change bpftrace's output, and doesn't change bprobe's.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum MissingProbes {
    #[default]
    Error,
    Warn,
    Ignore,
}

pub enum Definition {
    Record { tag: Tag, name: String, members: Vec<MemberDefinition>, packing: Packing, mark: Mark },
    Enum { name: Option<String>, values: Vec<(String, i64)> },
}

/// What the attributes `packed` and `aligned(N)` say.
#[derive(Clone, Copy, Default)]
pub struct Packing {
    pub is_packed: bool,
    pub least_alignment: u64,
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

#[derive(Clone)]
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
    /// One of [`ITERATORS`].
    Iterator {
        name: &'static str,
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
            Self::Iterator { .. } => "iter",
            Self::Marker { .. } => "usdt",
        }
    }

    /// The name of its program or library, if it is a uprobe or a marker.
    pub(crate) fn binary_mut(&mut self) -> Option<&mut Option<String>> {
        match self {
            Self::Code { provider, binary, .. } if !provider.is_in_kernel() => Some(binary),
            Self::Marker { binary, .. } => Some(binary),
            _ => None,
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
