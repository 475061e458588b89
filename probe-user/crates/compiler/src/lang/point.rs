//! Probe points.

mod fragment;
mod parse;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

pub(crate) use parse::has_source_suffix;
pub use parse::line_range;
use probe_common::plan::PerfCounter;

/// What `FUNC:*` asks for.
pub(crate) const ALL_LINES: RangeInclusive<u32> = 0..=u32::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Point {
    Code {
        place: CodePlace,
        modifier: Option<Modifier>,
    },
    /// `provider:name`: a tracepoint or a marker. Either part may be a glob. `NAME:*` is read as
    /// this too, since only the target can tell a provider from a function.
    Static {
        kind: Option<StaticKind>,
        provider: String,
        name: String,
    },
    Profile {
        hertz: u32,
    },
    Counter(PerfCounter),
    /// With the text of the expression that names the object.
    Watch(String),
    /// The system calls that match a glob.
    Syscall(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CodePlace {
    Function(FunctionName, Within),
    FileLine { file: String, line: u32 },
    FileLines { file: String, lines: RangeInclusive<u32> },
    FilePattern { file: String, pattern: String },
    Address(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FunctionName {
    pub name: String,
    /// It has `*`, `?` or `[`, and no quotes.
    pub(crate) is_glob: bool,
    /// What follows `@` or `@@`: a symbol version or a file.
    pub(crate) qualifier: Option<String>,
}

impl FunctionName {
    pub(crate) fn glob(pattern: &str) -> Self {
        Self {
            name: pattern.to_owned(),
            is_glob: pattern.contains(['*', '?', '[']),
            qualifier: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Within {
    Entry,
    Offset(u64),
    /// Lines after the declaration's.
    Line(u32),
    /// Each line with code in this range, counted like `Line`.
    Lines(RangeInclusive<u32>),
    Pattern(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modifier {
    Return,
    Next,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StaticKind {
    Tracepoint,
    Marker,
}
