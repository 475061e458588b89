//! A lookup table from names and addresses to entries, in the form in which the cache keeps it.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::DieId;
use crate::debuginfo::stored::take;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Header {
    names: u32,
    entries: u32,
    spans: u32,
}

/// Where a name's text and its entries end; they start where the previous name's end.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct NameEnd {
    text: u32,
    entries: u32,
}

/// A range of addresses that belongs to a function.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct CodeSpan {
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) function: DieId,
}

#[derive(Default)]
pub(super) struct Index {
    names: &'static [NameEnd],
    entries: &'static [DieId],
    spans: &'static [CodeSpan],
    text: &'static [u8],
}

impl Index {
    /// The names must be in order, each once.
    pub(super) fn encode(
        names: &[(impl AsRef<[u8]>, Vec<DieId>)],
        mut spans: Vec<CodeSpan>,
    ) -> Vec<u8> {
        spans.sort_unstable_by_key(|span| (span.start, span.function));
        let (mut ends, mut entries, mut text) = (Vec::new(), Vec::<DieId>::new(), Vec::<u8>::new());
        for (name, own) in names {
            text.extend(name.as_ref());
            entries.extend(own);
            ends.push(NameEnd { text: text.len() as u32, entries: entries.len() as u32 });
        }
        let header = Header {
            names: ends.len() as u32,
            entries: entries.len() as u32,
            spans: spans.len() as u32,
        };
        let parts: [&[u8]; 5] = [
            bytemuck::bytes_of(&header),
            bytemuck::cast_slice(&ends),
            bytemuck::cast_slice(&entries),
            bytemuck::cast_slice(&spans),
            &text,
        ];
        parts.concat()
    }

    pub(super) fn decode(mut rest: &'static [u8]) -> Option<Self> {
        let header = take::<Header>(&mut rest, 1)?[0];
        let (names, entries) = (take(&mut rest, header.names)?, take(&mut rest, header.entries)?);
        Some(Self { names, entries, spans: take(&mut rest, header.spans)?, text: rest })
    }

    pub(super) fn get(&self, name: &[u8]) -> &'static [DieId] {
        let (mut low, mut high) = (0, self.names.len());
        while low < high {
            let middle = low.midpoint(high);
            let (text, entries) = self.row(middle);
            match text.cmp(name) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
                std::cmp::Ordering::Equal => return entries,
            }
        }
        &[]
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        (0..self.names.len()).filter_map(|row| str::from_utf8(self.row(row).0).ok())
    }

    /// The functions whose code holds the address: several, where the linker folded equal ones.
    pub(super) fn functions_at(&self, address: u64) -> impl Iterator<Item = DieId> {
        let before = &self.spans[..self.spans.partition_point(|span| span.start <= address)];
        let nearest = before.chunk_by(|a, b| a.start == b.start).next_back().unwrap_or_default();
        nearest.iter().filter(move |span| address < span.end).map(|span| span.function)
    }

    /// The first address after this one at which a function starts.
    pub(super) fn next_start(&self, address: u64) -> Option<u64> {
        Some(self.spans.get(self.spans.partition_point(|span| span.start <= address))?.start)
    }

    fn row(&self, row: usize) -> (&'static [u8], &'static [DieId]) {
        let start = row.checked_sub(1).map_or(NameEnd::zeroed(), |previous| self.names[previous]);
        let end = self.names[row];
        let range = |start: u32, end: u32| -> Range<usize> { start as usize..end as usize };
        let text = self.text.get(range(start.text, end.text)).unwrap_or_default();
        (text, self.entries.get(range(start.entries, end.entries)).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn gives_back_what_went_in(
            names in prop::collection::btree_map(prop::collection::vec(b'a'..b'e', 0..4), prop::collection::vec(any::<u32>(), 1..4), 0..20),
        ) {
            let ids = |units: Vec<u32>| units.into_iter().map(|unit| DieId { unit, offset: 11 }).collect::<Vec<_>>();
            let names: Vec<_> = names.into_iter().map(|(name, units)| (name, ids(units))).collect();
            let index = Index::decode(Index::encode(&names, Vec::new()).leak()).unwrap();
            for (name, entries) in &names {
                prop_assert_eq!(index.get(name), entries);
            }
            prop_assert!(index.get(b"z").is_empty());
        }
    }
}
