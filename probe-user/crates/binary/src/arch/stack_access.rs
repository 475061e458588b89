//! Which instructions of a function write to its stack frame, or take an address in it.

use probe_common::arch::Register;

use super::MachineCode;
use super::effects::{Access, RegisterSet};
use super::frame_addresses::{CfaRule, FrameAddresses, StackSlot};

#[derive(Clone, Copy)]
pub struct StackAccess {
    /// The address of the instruction.
    pub address: u64,
    pub slot: StackSlot,
    pub effect: StackEffect,
    sources: RegisterSet,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StackEffect {
    /// With the number of bytes.
    Store(u64),
    TakeAddress,
    /// A `rep movs` or `rep stos`, which may fill any part of the frame. Its slot means nothing.
    BlockStore,
}

impl StackAccess {
    /// Whether what it stores was computed from the value that the caller left in a register.
    /// Branches are not followed, so this is only a hint.
    pub fn stores_argument(&self, register: Register) -> bool {
        self.sources.contains(register)
    }
}

impl MachineCode<'_> {
    /// The code must be a contiguous part of a function.
    pub fn stack_accesses(self, cfa: CfaRule<'_>) -> (Vec<StackAccess>, FrameAddresses) {
        // For each register, the registers at the start that its value was computed from.
        let (arch, registers) = (self.arch, self.arch.register_list());
        let mut origins = [RegisterSet::default(); Register::COUNT];
        arch.registers().for_each(|register| origins[register as usize].insert(register));
        let mut accesses = Vec::new();
        let mut addresses = FrameAddresses::starting_at(arch, self.address, cfa);
        for one in self.effects() {
            let operands = one.operands.among(registers).map(|register| origins[register as usize]);
            let computed = operands.fold(RegisterSet::default(), RegisterSet::union);
            let address = one.instruction.address;
            let store = |it: &Access| match (it.is_repeated, it.stored) {
                (true, _) => Some(((Some(Register::Sp), 0), StackEffect::BlockStore, computed)),
                (false, stored) => {
                    let sources = stored.map_or(computed, |register| origins[register as usize]);
                    let slot = addresses.accessed(it, address, cfa)?;
                    Some((slot, StackEffect::Store(it.size), sources))
                }
            };
            let stores = one.accesses.iter().filter(|it| it.is_written && !it.is_indexed);
            let taken = one.address_taken.and_then(|it| addresses.slot(it, address, cfa));
            let taken = taken.map(|slot| (slot, StackEffect::TakeAddress, computed));
            for (slot, effect, sources) in stores.filter_map(store).chain(taken) {
                accesses.push(StackAccess { address, slot, effect, sources });
            }
            addresses.step(&one, cfa);
            for register in one.writes.among(registers) {
                origins[register as usize] = computed;
            }
            if one.instruction.is_call() || one.is_system_call {
                for register in
                    arch.argument_registers().iter().copied().chain([arch.result_register()])
                {
                    origins[register as usize] = RegisterSet::default();
                }
            }
        }
        (accesses, addresses)
    }
}
