//! Call stacks as they are shown, and what it takes to name their addresses.

use std::hash::{Hash, Hasher};
use std::num::NonZeroU32;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::Status;
use crate::plan::Snapshot;
use crate::record::StackForm;
use crate::site_info::{hex_address, parse_hex_address};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    #[serde(serialize_with = "hex_address", deserialize_with = "parse_hex_address")]
    pub address: Option<u64>,
    pub function: Option<String>,
    pub module: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub inlined: bool,
    #[serde(skip)]
    pub offset: Option<Box<Offset>>,
    #[serde(skip)]
    pub pending: Option<Box<PendingName>>,
}

/// Each hit's stack is hashed, and an address tells frames apart far faster than their names.
impl Hash for Frame {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self.address {
            Some(address) => address.hash(state),
            None => self.function.hash(state),
        }
    }
}

/// Where to ask again for the name of JIT code. The JVM names its code only on demand or at its exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PendingName {
    /// The symbolizer's number for the process's perf map.
    pub map: u64,
    pub is_return: bool,
}

/// How far an address is from the start of its symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Offset {
    /// What the compiler appended to the function's name for this symbol, such as `.part.0`.
    pub suffix: &'static str,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<Rc<Frame>>,
    /// Set if the stack was cut short, or lacks some frames in between.
    pub status: Option<Status>,
    pub mode: StackMode,
}

impl Stack {
    /// Keeps as many frames as the view has. An inlined function shares its caller's frame.
    pub fn viewed(mut self, view: StackView) -> Self {
        let mut own_frames = self.frames.iter().enumerate().filter(|(_, frame)| !frame.inlined);
        if let Some((last, _)) = view.depth.and_then(|it| own_frames.nth(it.get() as usize - 1)) {
            self.frames.truncate(last + 1);
            self.status = None;
        }
        Self { mode: view.mode, ..self }
    }
}

/// What a script asks for with `kstack(MODE, DEPTH)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackView {
    pub depth: Option<NonZeroU32>,
    pub mode: StackMode,
}

/// How bpftrace's text shows a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum StackMode {
    /// `main+24`
    #[default]
    Names,
    /// `main+24@app.c:7`
    Lines,
    /// `401136 main+24 (/bin/app)`
    Perf,
    /// `401136`
    Raw,
}

/// The process that an address belongs to, and the time, since a process's mappings change.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    pub pid: Option<u32>,
    /// `None` for an address in a table's key.
    pub time: Option<u64>,
}

/// A stack as a handler wrote it.
pub struct RawStack<'a> {
    pub site: u32,
    pub moment: Moment,
    pub form: StackForm,
    pub bytes: &'a [u8],
    /// See [`crate::record::StackHeader::EXIT`].
    pub exit: Option<u64>,
    /// The bytes fill all the room that they had, or the kernel's limit on frames was reached.
    pub is_full: bool,
}

/// The symbol that holds an address, and how far into it the address is.
pub struct SymbolOffset {
    pub name: String,
    pub offset: u64,
}

pub trait Symbolizer {
    /// Catches up with what processes have mapped. Called after each drain, before its records are read.
    fn sync(&mut self);
    /// Whether so many processes have started that it is time for [`Self::forget_ended`].
    fn is_sweep_due(&self) -> bool {
        false
    }
    /// Frees the mappings of ended processes. It is given the time up to which all records have been
    /// decoded, and all the run's tables, whose addresses will need names later.
    fn forget_ended(&mut self, _decoded_until: u64, _tables: &[Snapshot]) {}
    fn symbol(&mut self, moment: Moment, address: u64) -> Option<SymbolOffset>;
    /// The name of the binary that holds an address, and the link-time address there.
    fn link_address(&mut self, _moment: Moment, _address: u64) -> Option<(String, u64)> {
        None
    }
    /// The function that made the call which returns to `address`.
    fn caller(&mut self, moment: Moment, address: u64) -> Option<String>;
    /// Whether a return address is one that a return probe has put in place of the real one.
    fn is_return_hook(&mut self, _moment: Moment, _address: u64) -> bool {
        false
    }
    /// The innermost frame of the instruction that starts at `address`, or with `is_past` ends there.
    fn frame(&mut self, _moment: Moment, _address: u64, _is_past: bool) -> Option<Rc<Frame>> {
        None
    }
    fn stack(&mut self, raw: &RawStack<'_>) -> Stack;
    /// The final form of a frame whose name was pending.
    fn settle(&mut self, frame: &Frame) -> Frame {
        Frame { pending: None, ..frame.clone() }
    }
}
