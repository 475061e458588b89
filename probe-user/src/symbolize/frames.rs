//! The source frames that one address of a binary stands for.

use std::rc::Rc;

use super::Frame;
use crate::debuginfo::binary::Binary;
use crate::places::CodeSpot;

/// The frame of the spot's own function, then of each that it was inlined in.
pub(super) fn of_spot(spot: &CodeSpot, address: u64) -> Vec<Rc<Frame>> {
    let symbol = spot.binary.symbols().containing(spot.address());
    let offset = symbol.and_then(|symbol| address.checked_sub(symbol.address));
    let frame = |function, (file, line): (Option<&str>, Option<u32>), inlined| {
        let (address, module) =
            (spot.binary.shown_address(address), Some(spot.binary.name.clone()));
        let file = file.map(String::from);
        Rc::new(Frame { address, function, module, file, line, inlined, offset })
    };
    let mut place = (spot.file, spot.line);
    // The kernel's entry code is labels in assembly, not functions.
    let label = || {
        spot.binary
            .symbols()
            .iter()
            .take_while(|symbol| symbol.address <= spot.address())
            .last()
            .filter(|_| !spot.binary.is_user())
            .map(|symbol| symbol.name.to_owned())
    };
    let Some(scope) = spot.scope else {
        return vec![frame(spot.function_name().or_else(label), place, false)];
    };
    let instances = std::iter::successors(Some(scope.instance()), |instance| instance.inlined_in())
        .filter(|instance| !instance.is_rejoined_part());
    let of_instance = |instance: crate::debuginfo::dwarf::Scope| {
        let name = instance.name().map(String::from).or_else(|| spot.function_name());
        frame(
            name,
            std::mem::replace(&mut place, instance.call_site()),
            instance.inlined_in().is_some(),
        )
    };
    instances.map(of_instance).collect()
}

/// A return address is past its call, and may be on the next line or even in the next function.
pub(super) fn of_address(binary: &'static Binary, address: u64, is_return: bool) -> Vec<Rc<Frame>> {
    // No call leads to a signal's trampoline: a handler "returns" to its first instruction.
    let is_trampoline = || {
        binary.is_user()
            && !binary.symbols().starting_at(address).is_empty()
            && binary.frames().rules(address).is_some_and(|rules| rules.is_signal)
    };
    let is_past_call = is_return && !is_trampoline();
    of_spot(&CodeSpot::at(binary, address.saturating_sub(is_past_call.into())), address)
}
