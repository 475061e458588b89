//! What user space must know of the table in which spans wait to be closed.

use super::{Handler, TableId};

#[derive(Clone, Debug)]
pub struct OpenSpans {
    /// It tallies the spans that it had no room for as dropped, and hits without a key as unreadable.
    pub table: TableId,
    /// With `--outstanding`, a handler and its constants. User space runs it for each row, which is
    /// then in [`super::Space::Record`]. It uses no table.
    pub listing: Option<(Handler, Vec<u64>)>,
}

impl OpenSpans {
    /// The cell of a row that has the time at which the span opened.
    pub const START: usize = 0;
}
