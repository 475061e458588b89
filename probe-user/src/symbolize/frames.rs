//! The source frames that one address of a binary stands for.

use std::rc::Rc;

use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::{Frame, Offset};
use crate::debuginfo::binary::Binary;
use crate::debuginfo::names::demangle;
use crate::machine::{self, Flow};
use crate::places::CodeSpot;

/// The frame of the spot's own function, then of each that it was inlined in.
pub(super) fn of_spot(spot: &CodeSpot, address: u64) -> Vec<Rc<Frame>> {
    let symbol = spot.binary.symbols().containing(spot.address());
    let offset = symbol.and_then(|symbol| {
        Some(Offset { suffix: symbol.suffix(), bytes: address.checked_sub(symbol.address)? })
    });
    let frame = |function, (file, line): (Option<&str>, Option<u32>), inlined| {
        let (address, module) =
            (spot.binary.shown_address(address), Some(spot.binary.name.clone()));
        let file = file.map(String::from);
        let offset = offset.map(Box::new);
        Rc::new(Frame { address, function, module, file, line, inlined, offset })
    };
    let mut place = (spot.file, spot.line);
    // The kernel's entry code is labels in assembly, not functions.
    let label = || {
        spot.binary
            .symbols()
            .down_from(spot.address())
            .next()
            .filter(|_| !spot.binary.is_user())
            .map(|symbol| symbol.name.to_owned())
    };
    let Some(scope) = spot.scope else {
        return vec![frame(
            spot.function_name().or_else(label).or_else(|| stub_name(spot)),
            place,
            false,
        )];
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

/// `NAME@plt`. A stub has no symbol, but the slot that it jumps through has a relocation.
fn stub_name(spot: &CodeSpot) -> Option<String> {
    const LONGEST_STUB: u64 = 16;
    let (image, address) = (spot.binary.image?, spot.address());
    let stubs = image.section_at(address).filter(|section| section.name.starts_with(".plt"))?;
    let rest = address..stubs.range.end.min(address.saturating_add(LONGEST_STUB));
    let code = machine::decode(spot.binary.code(&rest)?, address);
    let jump = code.iter().find(|instruction| instruction.flow != Flow::Next)?;
    let Flow::JumpThroughSlot(slot) = jump.flow else { return None };
    let (_, relocation) = image.file.dynamic_relocations()?.find(|(at, _)| *at == slot)?;
    let RelocationTarget::Symbol(index) = relocation.target() else { return None };
    let symbol = image.file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
    Some(format!("{}@plt", demangle(symbol.name().ok()?)))
}

/// The frame of a function that returns. It has a line only if it leaves by an instruction of its own.
pub(super) fn of_return(entry: &CodeSpot, exit: Option<u64>) -> Vec<Rc<Frame>> {
    let binary = entry.binary;
    let is_own = |exit: &u64| {
        binary.is_user() && binary.extent(entry.address()).iter().any(|own| own.contains(exit))
    };
    let at_exit = exit.filter(is_own).and_then(|exit| of_address(binary, exit, false).pop());
    let without_line = |frame: Rc<Frame>| Rc::new(Frame { line: None, ..(*frame).clone() });
    let frame = at_exit.or_else(|| of_spot(entry, entry.address()).pop().map(without_line));
    frame.into_iter().collect()
}

/// A return address is past its call, and may be on the next line or even in the next function.
pub(super) fn of_address(binary: &'static Binary, address: u64, is_return: bool) -> Vec<Rc<Frame>> {
    // No call leads to a signal's trampoline: a handler "returns" to its first instruction.
    let is_trampoline = || {
        binary.is_user()
            && binary.symbols().starting_at(address).next().is_some()
            && binary.frames().rules(address).is_some_and(|rules| rules.is_signal)
    };
    let is_past_call = is_return && !is_trampoline();
    of_spot(&CodeSpot::at(binary, address.saturating_sub(is_past_call.into())), address)
}
