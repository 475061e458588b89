//! Tables: what handlers keep between hits.

/// A map from keys to values, both of a fixed size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub name: String,
    /// A multiple of 8. With 0 the table has exactly one row, which starts as zeros.
    pub key_size: u32,
    /// The value's size in 64-bit cells.
    pub cells: u32,
    /// The cells that fold by [`Fold::Max`]. The others add up.
    pub max_cells: Vec<u32>,
    pub max_keys: u32,
    /// When it is full, a new key replaces the least used one and is not refused.
    pub evicts: bool,
    /// It has two generations: handlers fill one while the other is read and reset.
    pub rotates: bool,
}

impl Table {
    /// How many tables can switch generations each by itself. Any more switch with one of those.
    pub const SWITCHES: usize = 64;

    /// One whose cells add up, and that neither evicts nor rotates.
    pub fn plain(name: impl Into<String>, key_size: u32, cells: u32, max_keys: u32) -> Self {
        let (name, max_cells) = (name.into(), Vec::new());
        Self { name, key_size, cells, max_cells, max_keys, evicts: false, rotates: false }
    }

    pub fn value_size(&self) -> u32 {
        self.cells * 8
    }

    /// Merges one share of a row, such as one CPU's, into the total.
    pub fn merge(&self, total: &mut [u64], share: &[u64]) {
        for (cell, (total, share)) in (0..).zip(total.iter_mut().zip(share)) {
            let fold = if self.max_cells.contains(&cell) { Fold::Max } else { Fold::Add };
            *total = fold.apply(*total, *share);
        }
    }
}

/// What is left of a table once it is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reset {
    Empty,
    /// Each key, with a value of zeros.
    Zeros,
}

/// How a cell takes in a value. Zero is neutral to both, so new rows need no setup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    Add,
    /// Unsigned.
    Max,
}

impl Fold {
    pub fn apply(self, cell: u64, value: u64) -> u64 {
        match self {
            Self::Add => cell.wrapping_add(value),
            Self::Max => cell.max(value),
        }
    }
}

/// A table's content at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// Keys with their cells, in no order.
    pub rows: Vec<(Vec<u8>, Vec<u64>)>,
    pub dropped: u64,
    pub unreadable: u64,
}
