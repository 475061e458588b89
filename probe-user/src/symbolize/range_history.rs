//! What each range of addresses has held over time. A lookup costs the same however many there were.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint ranges by their start, each with its end and its entries, the oldest first.
#[derive(Clone)]
pub(super) struct RangeHistory<T>(BTreeMap<u64, (u64, Vec<T>)>);

impl<T> Default for RangeHistory<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone> RangeHistory<T> {
    /// The entries for an address, the oldest first.
    pub(super) fn at(&self, address: u64) -> &[T] {
        let piece = self.0.range(..=address).next_back().filter(|(_, (end, _))| address < *end);
        piece.map_or(&[], |(_, (_, entries))| entries)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &T> {
        self.0.values().flat_map(|(_, entries)| entries)
    }

    /// Adds an entry to each part of a range, unless the latest one there `is_same`. Tells whether
    /// any part got it.
    pub(super) fn add(
        &mut self,
        range: Range<u64>,
        entry: &T,
        is_same: impl Fn(&T) -> bool,
    ) -> bool {
        let (mut address, mut is_new) = (range.start, false);
        while address < range.end {
            let around = self.0.range(..=address).next_back().filter(|(_, it)| address < it.0);
            let next = self.0.range(address..range.end).next().map_or(range.end, |it| *it.0);
            let end = around.map_or(next, |(_, (end, _))| range.end.min(*end));
            if !self.at(address).last().is_some_and(&is_same) {
                [address, end].into_iter().for_each(|at| self.split(at));
                self.0.entry(address).or_insert((end, Vec::new())).1.push(entry.clone());
                is_new = true;
            }
            address = end;
        }
        is_new
    }

    fn split(&mut self, address: u64) {
        if let Some((_, (end, entries))) = self.0.range_mut(..address).next_back()
            && *end > address
        {
            let rest = (std::mem::replace(end, address), entries.clone());
            self.0.insert(address, rest);
        }
    }
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn each_address_has_its_changes(adds: Vec<(u8, u8, bool)>) {
            let ranges = adds.iter().map(|(start, len, it)| {
                (u64::from(start % 16)..u64::from(start % 16 + len % 8), *it)
            });
            let mut history = RangeHistory::default();
            for (range, entry) in ranges.clone() {
                history.add(range, &entry, |latest| *latest == entry);
            }
            for address in 0..24 {
                let around = ranges.clone().filter(|(range, _)| range.contains(&address));
                let mut expected = Vec::from_iter(around.map(|(_, entry)| entry));
                expected.dedup();
                prop_assert_eq!(history.at(address), expected);
            }
        }
    }
}
