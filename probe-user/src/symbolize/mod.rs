//! Naming the addresses in records: function pointers, callers and stacks.

mod frames;
mod kernel;
mod modules;
mod names;
mod processes;
mod unwind;
mod vdso;

use std::rc::Rc;

pub(crate) use names::Names;
use probe_common::Status;
use probe_common::record::StackForm;
use serde::{Deserialize, Serialize};

use crate::site_info::{hex_address, parse_hex_address};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Frame {
    #[serde(serialize_with = "hex_address", deserialize_with = "parse_hex_address")]
    pub(crate) address: Option<u64>,
    pub(crate) function: Option<String>,
    pub(crate) module: Option<String>,
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u32>,
    pub(crate) inlined: bool,
    #[serde(skip)]
    pub(crate) offset: Option<Box<Offset>>,
}

/// How far an address is from the start of its symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Offset {
    /// What tells that symbol from the function's own, such as `.part.0`.
    pub(crate) suffix: &'static str,
    pub(crate) bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Stack {
    /// Innermost first.
    pub(crate) frames: Vec<Rc<Frame>>,
    /// Set when it was cut short, or lacks frames on the way.
    pub(crate) status: Option<Status>,
}

/// Whose address something is, and when: a process's mappings change.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moment {
    pub(crate) pid: Option<u32>,
    /// A table's key has none.
    pub(crate) time: Option<u64>,
}

/// A stack as a handler wrote it.
pub(crate) struct RawStack<'a> {
    pub(crate) site: u32,
    pub(crate) moment: Moment,
    pub(crate) form: StackForm,
    pub(crate) bytes: &'a [u8],
    /// The bytes fill all the room that they had, or the kernel's limit on frames was reached.
    pub(crate) is_full: bool,
}

pub(crate) trait Symbolizer {
    /// Catches up with what processes have mapped. Called after each drain, before its records are read.
    fn sync(&mut self);
    /// `name` or `name+0x10`.
    fn symbol(&mut self, moment: Moment, address: u64) -> Option<String>;
    /// The function that made the call which returns to `address`.
    fn caller(&mut self, moment: Moment, address: u64) -> Option<String>;
    fn stack(&mut self, raw: &RawStack<'_>) -> Stack;
}
