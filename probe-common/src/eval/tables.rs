//! Tables in memory, with the limits that they have in the kernel.

use std::collections::{BTreeMap, HashMap};
use std::mem;

use crate::plan::{Reset, Snapshot, Table, Tally};

pub(super) struct Generations<'a> {
    pub(super) current: Rows<'a>,
    /// Only for a table that rotates.
    old: Option<Rows<'a>>,
}

impl<'a> Generations<'a> {
    pub(super) fn new(table: &'a Table) -> Self {
        Self { current: Rows::new(table), old: table.rotates.then(|| Rows::new(table)) }
    }

    pub(super) fn rotate(&mut self) {
        if let Some(old) = &mut self.old {
            mem::swap(old, &mut self.current);
        }
    }

    pub(super) fn take(&mut self, reset: Reset) -> Snapshot {
        let rows = self.old.as_mut().unwrap_or(&mut self.current);
        let taken = mem::replace(rows, Rows::new(rows.table)).snapshot();
        if reset == Reset::Zeros {
            taken.rows.iter().for_each(|(key, _)| self.current.add_if_room(key));
        }
        taken
    }
}

pub(super) struct Rows<'a> {
    table: &'a Table,
    rows: HashMap<Vec<u8>, StoredRow>,
    /// For a table that evicts: the keys, by their last use.
    by_use: BTreeMap<u64, Vec<u8>>,
    clock: u64,
    dropped: u64,
    unreadable: u64,
}

struct StoredRow {
    cells: Vec<u64>,
    last_use: u64,
}

impl<'a> Rows<'a> {
    fn new(table: &'a Table) -> Self {
        let mut rows = Self {
            table,
            rows: HashMap::new(),
            by_use: BTreeMap::new(),
            clock: 0,
            dropped: 0,
            unreadable: 0,
        };
        if table.key_size == 0 {
            rows.insert(&[]);
        }
        rows
    }

    pub(super) fn find(&mut self, key: &[u8]) -> Option<&mut [u64]> {
        let row = self.rows.get_mut(key)?;
        if let Some(key) = self.by_use.remove(&row.last_use) {
            self.clock += 1;
            row.last_use = self.clock;
            self.by_use.insert(self.clock, key);
        }
        Some(&mut row.cells)
    }

    /// The key's row, new if need be. Where there is no room, it tallies a drop.
    pub(super) fn find_or_add(&mut self, key: &[u8]) -> Option<&mut [u64]> {
        if !self.rows.contains_key(key) {
            if self.rows.len() >= self.table.max_keys as usize {
                let Some((_, unused)) = self.by_use.pop_first() else {
                    self.tally(Tally::Dropped);
                    return None;
                };
                self.rows.remove(&unused);
            }
            self.insert(key);
        }
        self.find(key)
    }

    fn add_if_room(&mut self, key: &[u8]) {
        if self.rows.len() < self.table.max_keys as usize && !self.rows.contains_key(key) {
            self.insert(key);
        }
    }

    fn insert(&mut self, key: &[u8]) {
        self.clock += 1;
        let row = StoredRow { cells: vec![0; self.table.cells as usize], last_use: self.clock };
        self.rows.insert(key.to_vec(), row);
        if self.table.evicts {
            self.by_use.insert(self.clock, key.to_vec());
        }
    }

    pub(super) fn delete(&mut self, key: &[u8]) -> bool {
        self.rows.remove(key).map(|row| self.by_use.remove(&row.last_use)).is_some()
    }

    pub(super) fn tally(&mut self, tally: Tally) {
        match tally {
            Tally::Dropped => self.dropped += 1,
            Tally::Unreadable => self.unreadable += 1,
        }
    }

    /// The rows come in the order of their keys, so that runs can be compared.
    pub(super) fn snapshot(&self) -> Snapshot {
        let mut rows: Vec<_> =
            self.rows.iter().map(|(key, row)| (key.clone(), row.cells.clone())).collect();
        rows.sort_unstable();
        Snapshot { rows, dropped: self.dropped, unreadable: self.unreadable }
    }
}
