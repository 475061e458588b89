//! The places in which a function keeps values, whichever register it reaches them through.
//!
//! A forward pass finds the registers that surely point into the frame, or at the memory for the result,
//! and those that surely hold a constant.

use probe_binary::arch::{Address, Holder, Input};
use probe_common::arch::Register;

use super::function::{Function, Transfer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Store {
    Register(Register),
    Vector(u8),
    /// Offsets count from the call's identity.
    Frame,
    /// The memory that the caller has passed for a large result.
    Result,
    /// No place at all. A register that points at its offset holds that number.
    Numbers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot {
    pub(crate) store: Store,
    /// In bytes.
    pub(crate) offset: i64,
}

impl Slot {
    pub(crate) fn of_register(register: Register) -> Self {
        Self { store: Store::Register(register), offset: 0 }
    }

    pub(super) fn plus(self, bytes: i64) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }

    /// How far it lies into the `size` bytes at `start`, if it is among them.
    pub(super) fn within(self, start: Self, size: u32) -> Option<i64> {
        let distance = self.offset.wrapping_sub(start.offset);
        (self.store == start.store && (0..size.into()).contains(&distance)).then_some(distance)
    }
}

/// The slots that hold a known pointer, each with the slot that it points at.
type Pointers = Vec<(Slot, Slot)>;

/// The pointers before each node. A node that no known way leads to has none.
pub(crate) struct Slots(Vec<Option<Pointers>>);

impl Slots {
    pub(crate) fn of(function: &Function, result_address: Register) -> Self {
        let arch = function.target.binary.arch();
        let start = |register, store| (Slot::of_register(register), Slot { store, offset: 0 });
        let mut slots = Self(vec![None; function.nodes.len()]);
        slots.0[function.entry] = Some(vec![
            start(arch.stack_pointer(), Store::Frame),
            start(result_address, Store::Result),
        ]);
        let mut pending = vec![function.entry];
        while let Some(node) = pending.pop() {
            let after = slots.after(function, node);
            for &next in &function.nodes[node].successors {
                let had = slots.0[next].as_ref().map(Vec::len);
                let known = slots.0[next].get_or_insert_with(|| after.clone());
                known.retain(|pointer| after.contains(pointer));
                pending.extend((had != Some(known.len())).then_some(next));
            }
        }
        slots
    }

    /// What a register points at, just before a node.
    pub(crate) fn pointed_at(&self, node: usize, register: Register) -> Option<Slot> {
        self.target_of(node, Slot::of_register(register))
    }

    /// A register that points into a store just before a node, with the offset that it points at.
    pub(crate) fn register_into(&self, node: usize, store: Store) -> Option<(Register, i64)> {
        self.0[node].iter().flatten().find_map(|(pointer, target)| match pointer.store {
            Store::Register(register) if target.store == store => Some((register, target.offset)),
            _ => None,
        })
    }

    fn target_of(&self, node: usize, pointer: Slot) -> Option<Slot> {
        self.0[node].iter().flatten().find(|(own, _)| *own == pointer).map(|(_, target)| *target)
    }

    /// `None` for memory that is neither the frame nor the result.
    pub(super) fn slot(&self, node: usize, holder: Holder) -> Option<Slot> {
        match holder {
            Holder::Register(register) => Some(Slot::of_register(register)),
            Holder::Vector(number) => Some(Slot { store: Store::Vector(number), offset: 0 }),
            Holder::Memory(Address::Based(base, offset)) => Some(
                self.pointed_at(node, base).filter(|it| it.store != Store::Numbers)?.plus(offset),
            ),
            Holder::Memory(_) => None,
        }
    }

    fn after(&self, function: &Function, node: usize) -> Pointers {
        let (operation, arch) = (&function.nodes[node].operation, function.target.binary.arch());
        let mut pointers = self.0[node].clone().unwrap_or_default();
        if matches!(function.nodes[node].transfer, Transfer::Call(_)) {
            pointers.retain(|(own, _)| !is_changed_by_calls(function, *own));
            return pointers;
        }
        for (output, size) in &operation.outputs {
            if let Some(start) = self.slot(node, *output) {
                pointers.retain(|(own, _)| own.within(start, *size).is_none());
            }
        }
        let copied = match operation.copies.filter(|_| operation.only_if.is_none()) {
            Some(Input::Held(from)) => {
                self.slot(node, from).and_then(|from| self.target_of(node, from))
            }
            Some(Input::Address(Address::Based(base, offset))) => {
                self.pointed_at(node, base).map(|it| it.plus(offset))
            }
            Some(Input::Constant(number)) => {
                Some(Slot { store: Store::Numbers, offset: number.cast_signed() })
            }
            _ => None,
        };
        let output = operation.outputs.first().filter(|(_, size)| *size == 8);
        pointers.extend(output.and_then(|(output, _)| self.slot(node, *output)).zip(copied));
        let stack_pointer = Slot::of_register(arch.stack_pointer());
        for (_, top) in pointers.iter_mut().filter(|(own, _)| *own == stack_pointer) {
            *top = top.plus(operation.stack_step);
        }
        pointers
    }
}

pub(super) fn is_changed_by_calls(function: &Function, slot: Slot) -> bool {
    let arch = function.target.binary.arch();
    match slot.store {
        Store::Register(register) if function.is_go => register != arch.stack_pointer(),
        Store::Register(register) => arch.caller_saved().any(|own| own == register),
        Store::Vector(_) => true,
        Store::Frame | Store::Result | Store::Numbers => false,
    }
}
