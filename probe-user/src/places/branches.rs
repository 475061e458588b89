//! Finding the calls and jumps that lead to an address, without decoding a whole binary.

use std::collections::{BTreeMap, BTreeSet};

use crate::debuginfo::binary::Binary;
use crate::machine::{self, Flow, Instruction};

/// The calls and jumps through one of these GOT entries, in PLT stubs or elsewhere.
pub(super) fn through(binary: &Binary, got_entries: &[u64]) -> Vec<Instruction> {
    let ends = displacements_to(binary, &got_entries.iter().copied().collect());
    let is_indirect =
        |it: &Instruction| matches!(it.flow, Flow::JumpThroughSlot(_) | Flow::Call(None));
    let around = instructions_around(binary, ends.iter().map(|end| end - 1));
    around.filter(|it| ends.contains(&it.end()) && is_indirect(it)).collect()
}

/// The ends of all 4 bytes in the code that, taken as a displacement, lead to one of the targets.
fn displacements_to(binary: &Binary, targets: &BTreeSet<u64>) -> BTreeSet<u64> {
    let mut ends = BTreeSet::new();
    let Some((lowest, highest)) = targets.first().zip(targets.last()) else { return ends };
    for section in binary.layout().into_iter().flat_map(|file| file.code_sections()) {
        let code = binary.code(&section.range).unwrap_or_default();
        for (offset, bytes) in (4..).zip(code.array_windows()) {
            let end = section.range.start.wrapping_add(offset);
            let target = end.wrapping_add_signed(i32::from_le_bytes(*bytes).into());
            if (*lowest..=*highest).contains(&target) && targets.contains(&target) {
                ends.insert(end);
            }
        }
    }
    ends
}

/// The instructions of the functions around the addresses, each once. Only decoding a function
/// from its start shows whether bytes that look like a branch are one.
fn instructions_around(
    binary: &Binary,
    addresses: impl Iterator<Item = u64>,
) -> impl Iterator<Item = Instruction> {
    let mut pieces = BTreeMap::new();
    for address in addresses {
        let section = binary.layout().and_then(|file| file.section_at(address));
        let ranges = match section.filter(|section| section.name.contains("plt")) {
            Some(stubs) => vec![stubs.range.clone()],
            None => binary.extent(address),
        };
        pieces.extend(ranges.into_iter().map(|range| (range.start, range)));
    }
    let pieces = pieces.into_values();
    pieces.flat_map(|range| machine::decode(binary.code(&range).unwrap_or_default(), range.start))
}
