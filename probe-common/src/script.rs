//! What user space must know of a script: its maps, and the actions that its handlers ask for.

use crate::aggregate::Measure;
use crate::plan::{Reset, TableId};
use crate::record::Slot;

/// A script's `@map`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Map {
    /// With its `@`.
    pub name: String,
    pub table: TableId,
    /// The parts of a key, which has no layout id. A map without keys has one row, under 8 zero bytes.
    pub key: Vec<Slot>,
    pub content: Content,
}

impl Map {
    /// Those of its key, and of its value if that is plain.
    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.key.iter().chain(match &self.content {
            Content::Plain(slot) => Some(slot),
            Content::Measured(..) => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// One value, in the row's bytes.
    Plain(Slot),
    Measured(Measure, Figure),
}

/// What a map shows of its measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    Count,
    Sum,
    Min,
    Max,
    Avg,
    Stats,
    Buckets,
}

/// Something for user space to do, with a record's fields as its arguments. Such a record starts
/// with its layout's id and has no other header. A tuple is a struct whose members are `0`, `1`, ….
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Formats the fields as `printf` does.
    Print { format: String },
    /// The same, as a warning or an error on stderr.
    Complain { format: String, is_error: bool },
    /// Prints the one field, and a newline.
    PrintValue,
    /// Prints the items of the one field, a list of strings, up to the first that is null.
    Join { separator: String },
    /// Prints the file whose path is the formatted fields.
    Cat { format: String },
    /// Prints a map of the plan, resets it, or does both in one step so that nothing falls between.
    /// The fields of a printing are how many rows to show and what to divide by, if given.
    Map { index: usize, prints: bool, reset: Option<Reset> },
    /// Ends the run, with the first field as its status.
    Exit,
}

/// A value that only user space can turn into text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rendering {
    /// 8 bytes that say whether the address has 4 bytes or 16, then 16 bytes.
    Inet,
    /// 6 bytes.
    MacAddress,
    /// A length in 8 bytes, then room for `size` bytes.
    Buffer {
        size: u32,
    },
    /// No bytes: a string of the script's own, whose escapes are meant for the terminal.
    Verbatim {
        text: String,
    },
    /// This and the rest are numbers of 8 bytes. CLOCK_MONOTONIC, in `strftime`'s format with `%f` for microseconds.
    Time {
        format: String,
    },
    ErrorText,
    SyscallName,
    SignalName,
    UserName,
    CgroupPath,
}
