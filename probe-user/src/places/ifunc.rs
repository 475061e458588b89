//! An IFUNC's symbol is code that picks the function for this CPU, and not the function itself.

use super::Copy;
use crate::machine;

/// The copy itself or, for a resolver, all the functions that it picks from. Only one of them runs.
pub(super) fn implementations(copy: Copy) -> Vec<Copy> {
    if !copy.is_resolver() {
        return vec![copy];
    }
    let binary = copy.binary;
    let ranges = binary.extent(copy.address).into_iter();
    let mut addresses: Vec<u64> = ranges
        .flat_map(|range| {
            machine::addresses_taken(binary.code(&range).unwrap_or_default(), range.start)
        })
        .collect();
    addresses.retain(|address| binary.is_code(*address));
    addresses.sort_unstable();
    let implementation = |address| match binary.symbols().starting_at(address).first() {
        Some(symbol) => Copy::of_symbol(binary, copy.name.clone(), symbol),
        None => Copy { address, scope: None, symbol: None, ..copy.clone() },
    };
    addresses.into_iter().map(implementation).collect()
}
