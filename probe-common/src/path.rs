//! The path of a call: the bytes in which handlers log it, and the tree that is shown of it.
//!
//! While a traced call runs, probes inside it append rows to a log of its thread. If the call passes
//! the filter, its return copies the rows to the end of the event's record.

use crate::Status;

/// The offsets of what a row of the log starts with. The values that the step records follow.
pub struct StepHeader;

impl StepHeader {
    /// Which probe wrote it, in 4 bytes.
    pub const SITE: u32 = 0;
    /// The size of the whole row, in 4 bytes.
    pub const LENGTH: u32 = 4;
    /// How many rows the log had before it.
    pub const SEQUENCE: u32 = 8;
    /// The stack pointer. In Go it counts from the top of the goroutine's stack, as `FRAME` does.
    pub const STACK: u32 = 16;
    /// The identity of the call that the probe is in, or 0 if that can't be known.
    pub const FRAME: u32 = 24;
    pub const TIME: u32 = 32;
    /// Whether a branch is taken, where a pointer leads, or what a call has returned.
    pub const WORD: u32 = 40;
    pub const SIZE: u32 = 48;
}

/// The offsets of what a [`crate::record::Shape::Path`] holds, 8 bytes each.
pub struct PathHeader;

impl PathHeader {
    /// Where in the record the rows start and end. They are in no order.
    pub const START: u32 = 0;
    pub const END: u32 = 8;
    /// The sequence number of the call's first row, and the one after its last.
    pub const FIRST: u32 = 16;
    pub const NEXT: u32 = 24;
    pub const FRAME: u32 = 32;
    pub const BEGAN: u32 = 40;
    pub const ENDED: u32 = 48;
    /// The part of the result that tells a failure.
    pub const WORD: u32 = 56;
    pub const SIZE: u32 = 64;
}

/// What an event shows of the inside of its call. `V` is a decoded value with its name.
#[derive(Debug)]
pub struct Path<V> {
    /// The traced function, how long its call took, and whether that failed.
    pub function: Option<String>,
    pub latency: u64,
    pub has_failed: bool,
    pub steps: Vec<Step<V>>,
    /// The steps are only the chain of calls that leads to the cause.
    pub is_chain: bool,
    pub cause: Option<Cause<V>>,
    /// `truncated` if steps are missing. With any other status there are none.
    pub status: Option<Status>,
    /// How many probes fired inside the call, and about how many nanoseconds they added to it.
    pub probe_hits: u64,
    pub probe_time: Option<u64>,
}

#[derive(Debug)]
pub enum Step<V> {
    Line(Position),
    Call(Call<V>),
    /// Steps that are missing.
    Gap,
}

/// A place in the source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub function: Option<String>,
    pub file: Option<&'static str>,
    pub line: Option<u32>,
    /// The text of the line, where the source file is at hand.
    pub source: Option<String>,
}

#[derive(Debug)]
pub struct Call<V> {
    /// The callee's name, and the file and line of the call.
    pub position: Position,
    pub arguments: Vec<V>,
    pub result: Option<V>,
    /// When it began, on the events' clock.
    pub time: Option<u64>,
    pub latency: Option<u64>,
    /// By the type of its result.
    pub has_failed: bool,
    /// The path shows that its caller failed because of it.
    pub is_blamed: bool,
    pub is_inlined: bool,
    pub status: Option<Shortfall>,
    pub steps: Vec<Step<V>>,
}

/// The place that first gave a failure.
#[derive(Debug)]
pub struct Cause<V> {
    pub position: Position,
    /// The deciding instruction as a symbol and an offset, for code without lines.
    pub instruction: Option<String>,
    /// What the condition tested.
    pub values: Vec<V>,
    pub status: Option<Shortfall>,
}

/// Why a call or a cause shows less than was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// The function had no probes when it ran.
    NotFollowed,
    /// Some of its probes, or all, could not be placed.
    Refused,
    /// The call was left by an exception, a panic or `longjmp`, or its return had no probe.
    Unfinished,
    /// No condition in the function was seen to choose the failure.
    Undecided,
}

impl Shortfall {
    pub const ALL: [Self; 4] =
        [Self::NotFollowed, Self::Refused, Self::Unfinished, Self::Undecided];

    pub fn name(self) -> &'static str {
        match self {
            Self::NotFollowed => "not_followed",
            Self::Refused => "refused",
            Self::Unfinished => "unfinished",
            Self::Undecided => "undecided",
        }
    }
}
