//! Statements, and the handler that they make up.

use super::{BufferId, Expr, Fold, LocalId, Place, Space, TableId, Width};

/// What runs at a site. An absence that no [`Stmt::Try`] catches ends it, like [`Stmt::Return`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Handler {
    /// How many 64-bit variables it has.
    pub locals: u32,
    /// The size of each buffer, a multiple of 8. What a buffer holds at first is unspecified.
    pub buffers: Vec<u32>,
    pub body: Vec<Stmt>,
}

/// A range of bytes that lies within a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferRange {
    pub buffer: BufferId,
    pub offset: u32,
    pub len: u32,
}

/// After a read that failed, its target's bytes are unspecified.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stmt {
    Set(LocalId, Expr),
    /// Evaluates only to see whether the value is there.
    Check(Expr),
    /// Writes the value's low bytes. The value is evaluated before the place's index.
    Poke(Place, Width, Expr),
    /// Zeroes a whole buffer.
    Clear(BufferId),
    /// Writes these bytes, and zeros in the rest of the span.
    Fill(BufferRange, Vec<u8>),
    /// The spans have one length, and don't overlap.
    Copy {
        to: BufferRange,
        from: BufferRange,
    },
    /// Copies to a place in another buffer that is known only at run time. It is `undefined` if
    /// the bytes don't fit there.
    Paste {
        to: Place,
        from: BufferRange,
    },
    /// Fills the span from memory; with a length, only so much of it (at most all).
    Read {
        to: BufferRange,
        space: Space,
        address: Expr,
        length: Option<Expr>,
    },
    /// Copies a string and ends it with a NUL, cutting it to fit. The bytes after the NUL keep
    /// their values. `length` gets the number of bytes before it. The span has at least two bytes.
    ReadString {
        to: BufferRange,
        space: Space,
        address: Expr,
        length: Option<LocalId>,
    },
    /// Writes the task's name: 16 bytes, padded with NULs.
    Comm(BufferRange),
    /// Writes the return addresses that the kernel finds, innermost first and starting with the
    /// site's own address, as many as fit, and zeros after them. `length` gets their size in bytes.
    Stack {
        to: BufferRange,
        side: Side,
        length: LocalId,
    },
    /// Writes what unwinding a user stack takes: the user registers as [`crate::record::UserState`]
    /// lays them out, then the stack from its pointer up, as far as it is readable and fits.
    /// `length` gets the size of both. `null` for a kernel thread. A back end may stop at the top of
    /// the thread's stack, and at `top` if that lies ahead.
    UserState {
        to: BufferRange,
        top: Expr,
        length: LocalId,
    },

    If {
        condition: Expr,
        then: Vec<Stmt>,
        otherwise: Vec<Stmt>,
    },
    /// Counts from 0 to just below `count` or `limit`, whichever is less. The body never sets the counter.
    Loop {
        counter: LocalId,
        count: Expr,
        limit: u32,
        /// The handler notices if it ends early, so a back end may lower the limit.
        is_elastic: bool,
        body: Vec<Stmt>,
    },
    /// Runs the body for each row, copied into the two buffers.
    ForEach {
        table: TableId,
        key: BufferId,
        value: BufferId,
        body: Vec<Stmt>,
    },
    Break,
    Continue,
    /// Ends this site's handler.
    Return,
    /// Where a value in `body` is absent, goes on with `absent`, with the status's code in `status`.
    /// `what` is the user's text for it, for listings and refusals; it may be empty.
    Try {
        what: String,
        body: Vec<Stmt>,
        status: Option<LocalId>,
        absent: Vec<Stmt>,
    },

    Count(Counter),
    /// Takes back an earlier `Count`, which may have run on another CPU.
    Uncount(Counter),
    /// Sends the buffer, or its first `length` bytes, to user space. With no room it counts as lost.
    Emit {
        record: BufferId,
        length: Option<Expr>,
    },
    /// Like `Emit`, for a record that has the stacks of a span and is no hit of its own. With no
    /// room it counts as [`Counter::LostStacks`].
    EmitStacks {
        record: BufferId,
        length: Option<Expr>,
    },

    /// Sets `found` to 1 or 0, and copies a row that is found. Here and below, a key's or value's
    /// buffer has exactly the table's size, and a table without keys takes none.
    Lookup {
        table: TableId,
        key: Option<BufferId>,
        value: Option<BufferId>,
        found: LocalId,
    },
    /// Sets a row. Where the table is full it tallies a drop; `stored` tells.
    Store {
        table: TableId,
        key: Option<BufferId>,
        value: BufferId,
        stored: Option<LocalId>,
    },
    Delete {
        table: TableId,
        key: BufferId,
        found: Option<LocalId>,
    },
    /// Folds values into a row, which starts as zeros, and loses nothing to other CPUs. Where the
    /// table is full it tallies a drop. The updates are evaluated before anything changes.
    Accumulate {
        table: TableId,
        key: Option<BufferId>,
        updates: Vec<Update>,
    },
    Tally(TableId, Tally),
    /// Sends a signal to the running process, or to its running thread, before that goes on. It
    /// is `unsupported` where the kernel refuses, as it does for a kernel thread.
    Signal {
        number: Expr,
        to_thread: bool,
    },
}

impl Stmt {
    /// The `what` of a [`Stmt::Try`] that the handler can do without. A back end that must fetch
    /// ahead fetches nothing for its body, and doesn't warn of that.
    pub const OPTIONAL: &str = "(optional)";

    /// The table whose rows it reads or changes, with the buffers of the key and the value.
    pub fn row_access(&self) -> Option<(TableId, [Option<BufferId>; 2])> {
        Some(match *self {
            Self::Lookup { table, key, value, .. } => (table, [key, value]),
            Self::Store { table, key, value, .. } => (table, [key, Some(value)]),
            Self::ForEach { table, key, value, .. } => (table, [Some(key), Some(value)]),
            Self::Delete { table, key, .. } => (table, [Some(key), None]),
            Self::Accumulate { table, key, .. } => (table, [key, None]),
            _ => return None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Update {
    /// An index below the table's `cells`; any other changes nothing.
    pub cell: Expr,
    pub fold: Fold,
    pub value: Expr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Side {
    Kernel,
    User,
}

/// A hit that a table did not take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tally {
    Dropped,
    Unreadable,
}

/// The books of a whole run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Counter {
    /// Passed scope and filter. Where a back end loses a hit before its handler runs, it counts
    /// that both here and as lost.
    Hits,
    /// There was no room for a record.
    Lost,
    /// The filter's value was absent.
    Undecided,
    /// A probe that should have fired did not, such as a return.
    Missed,
    /// A script's statement needed an absent value.
    Skipped,
    /// Calls that began, less those that ended. The sum wraps, since a call can begin on one CPU
    /// and end on another.
    Unfinished,
    /// The records that handlers sent.
    Sent,
    /// Runs of a handler that the kernel counted and that ended in no known way, such as by an
    /// absence that nothing caught. It wraps below 0 where too many are accounted for.
    Unexplained,
    /// A handler did not run, because other threads held all the scratch memory.
    NoScratch,
    /// As `Unfinished`, for the spans of `--until` and `--outstanding`.
    OpenSpans,
    /// There was no room for the stacks of such a span.
    LostStacks,
}

impl Counter {
    pub const ALL: [Self; 11] = [
        Self::Hits,
        Self::Lost,
        Self::Undecided,
        Self::Missed,
        Self::Skipped,
        Self::Unfinished,
        Self::Sent,
        Self::Unexplained,
        Self::NoScratch,
        Self::OpenSpans,
        Self::LostStacks,
    ];
}
