//! The addresses that an entry covers.

use std::ops::Range;

use gimli::DebuggingInformationEntry;

use super::{SectionBytes, Unit};

impl Unit {
    /// In the order given.
    pub(super) fn ranges(
        &self,
        entry: &DebuggingInformationEntry<SectionBytes>,
    ) -> Vec<Range<u64>> {
        let mut found = Vec::new();
        if let Ok(mut ranges) = self.raw().die_ranges(entry) {
            while let Ok(Some(range)) = ranges.next()
                && (found.is_empty() || self.dwarf.units().may_read(1))
            {
                found.push(range.begin..range.end);
            }
        }
        found
    }
}

/// By address, and without those that overlap an earlier one.
pub(in crate::debuginfo) fn disjoint(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| later.start < earlier.end);
    ranges
}
