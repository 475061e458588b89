//! A hardware watchpoint, and the tables in which its handler remembers the watched value.

use super::{Anchor, TableId, UserCode};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Watchpoint {
    pub memory: WatchedMemory,
    /// In bytes, at most [`Self::MAX_SIZE`].
    pub size: u32,
    /// This table and the next two have a row for each process, by its pid; for the kernel, row 0.
    /// A row is a [`Seed`].
    pub seeds: TableId,
    /// The latest write, in [`Self::LATEST_CELLS`] cells.
    pub latest: TableId,
    /// How busy the handler is, in [`Self::ACTIVITY_CELLS`] cells.
    pub activity: TableId,
}

impl Watchpoint {
    pub const MAX_SIZE: u32 = 32;
    pub const LATEST_CELLS: usize = 2 + Self::MAX_SIZE as usize / 8;
    pub const ACTIVITY_CELLS: usize = 3;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum WatchedMemory {
    /// So far past the anchor, or without one at this address.
    Kernel { anchor: Option<Anchor>, offset: u64 },
    /// In each process of the scope that maps the file of `code`.
    Program { code: UserCode, address: ProgramAddress },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ProgramAddress {
    /// So far past where the code is mapped. The file gives it these bytes to start with.
    InFile {
        distance: u64,
        initial: Vec<u8>,
    },
    Absolute(u64),
}

/// What a handler is told about a process before the first write that it sees there.
#[derive(Clone, Debug, Default)]
pub struct Seed {
    /// Where the object is; 0 if the process has none. Hits elsewhere come from a watchpoint that
    /// has outlived an exec.
    pub address: u64,
    /// The dynamic loader's code. Its writes only give the object its first value.
    pub loader: std::ops::Range<u64>,
    pub value: Option<(Trust, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// It was read while the writers ran, so it may be the result of the first write itself.
    Sampled = 1,
    /// No code could write before the watchpoint was set.
    Initial,
}

impl Seed {
    /// The byte offsets in a row. `TRUST` is 0 without a value.
    pub const ADDRESS: u32 = 0;
    pub const LOADER_START: u32 = 8;
    pub const LOADER_END: u32 = 16;
    pub const TRUST: u32 = 24;
    pub const VALUE: u32 = 32;
    pub const SIZE: usize = (Self::VALUE + Watchpoint::MAX_SIZE) as usize;

    pub fn to_row(&self) -> [u8; Self::SIZE] {
        let (trust, value) =
            self.value.as_ref().map_or((0, &[][..]), |(trust, value)| (*trust as u64, value));
        let words = [self.address, self.loader.start, self.loader.end, trust];
        let mut bytes = words.into_iter().flat_map(u64::to_le_bytes).chain(value.iter().copied());
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    }
}
