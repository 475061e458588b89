//! The source frames that one address of a binary stands for.

use std::rc::Rc;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::Scope;
use probe_binary::debuginfo::names::demangle;
use probe_binary::debuginfo::symbols::SymbolKind;
use probe_common::stack::{Frame, Offset};
use probe_compiler::places::CodeSpot;

use super::vdso;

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
        Rc::new(Frame { address, function, module, file, line, inlined, offset, pending: None })
    };
    let mut place = (spot.file, spot.line);
    // The kernel's entry code is labels in assembly, not functions. So is a trampoline in the vDSO.
    let label = || {
        spot.binary
            .symbols()
            .down_from(spot.address())
            .next()
            .filter(|label| {
                let holds_it =
                    label.kind == SymbolKind::Label && label.range().contains(&spot.address());
                holds_it || !spot.binary.is_user()
            })
            .map(|symbol| demangle(symbol.name).into_owned())
    };
    let Some(scope) = spot.scope else {
        return vec![frame(
            spot.function_name()
                .or_else(label)
                .or_else(|| stub_name(spot))
                .or_else(|| vdso::name_by_jump(spot.binary, spot.address())),
            place,
            false,
        )];
    };
    let of_instance = |instance: Scope| {
        let name = instance.name().map(String::from).or_else(|| spot.function_name());
        frame(
            name,
            std::mem::replace(&mut place, instance.call_site()),
            instance.inlined_in().is_some(),
        )
    };
    scope.calls().map(of_instance).collect()
}

/// `NAME@plt`. A stub has no symbol, but the slot that it jumps through has a relocation.
fn stub_name(spot: &CodeSpot) -> Option<String> {
    let binary = Some(spot.binary).filter(|binary| binary.is_stub(spot.address()))?;
    // On arm64, the steps of a stub's jump are one instruction.
    let own =
        binary.instructions(spot.address()).into_iter().rfind(|it| it.address <= spot.address());
    let name = binary.image?.binding_of(binary.slot_of_stub(own?.address)?).name?;
    Some(format!("{}@plt", demangle(name)))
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
            && binary.frames().rules(address.saturating_sub(1)).is_some_and(|rules| rules.is_signal)
    };
    let is_past_call = is_return && !is_trampoline();
    of_spot(&CodeSpot::at(binary, address.saturating_sub(is_past_call.into())), address)
}
