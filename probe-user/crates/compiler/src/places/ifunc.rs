//! GNU indirect functions. An IFUNC's symbol is a resolver, which picks an implementation for this
//! CPU at load time.

use probe_binary::arch::Taken;
use probe_binary::debuginfo::binary::Binary;

use super::Copy;

/// The copy itself or, for a resolver, all the functions that it picks from. Only one of them runs.
pub(super) fn implementations(copy: Copy) -> Vec<Copy> {
    if !copy.is_resolver() {
        return vec![copy];
    }
    let binary = copy.binary;
    let ranges = binary.extent(copy.address).into_iter();
    let mut addresses: Vec<u64> = ranges
        .flat_map(|range| binary.machine_code(&range).addresses_taken())
        .filter_map(|taken| function_taken(binary, taken))
        .collect();
    addresses.sort_unstable();
    let implementation = |address| match binary.symbols().starting_at(address).next() {
        Some(symbol) => Copy::of_symbol(binary, copy.name.clone(), symbol),
        None => Copy { address, scope: None, symbol: None, ..copy.clone() },
    };
    addresses.into_iter().map(implementation).collect()
}

fn function_taken(binary: &Binary, taken: Taken) -> Option<u64> {
    // Any number may happen to lie within the code, and a probe inside an instruction does harm.
    let starts_function = |address: &u64| {
        binary.symbols().starting_at(*address).any(|symbol| symbol.is_function())
            || binary.extent(*address).iter().any(|range| range.start == *address)
    };
    let address = match taken {
        Taken::Relative(address) => Some(address),
        Taken::Immediate(number) => {
            binary.image?.is_at_fixed_address().then_some(number).filter(starts_function)
        }
        Taken::FromSlot(slot) => binary.image?.binding_of(slot).address.filter(starts_function),
    };
    address.filter(|address| binary.is_code(*address))
}
