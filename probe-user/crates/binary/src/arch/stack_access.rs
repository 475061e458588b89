//! Which instructions of a function write to its stack frame, or take an address in it.

use probe_common::arch::Register;

use super::MachineCode;
use super::effects::{Access, RegisterSet};

#[derive(Clone, Copy)]
pub struct StackAccess {
    /// The address of the instruction.
    pub address: u64,
    /// The stack pointer or the frame pointer, as it is before the instruction.
    pub base: Register,
    pub offset: i64,
    pub effect: StackEffect,
    sources: RegisterSet,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StackEffect {
    /// With the number of bytes.
    Store(u64),
    TakeAddress,
    /// A `rep movs` or `rep stos`, which may fill any part of the frame. It has no offset.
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
    pub fn stack_accesses(self) -> Vec<StackAccess> {
        // For each register, the registers at the start that its value was computed from.
        let (arch, registers) = (self.arch, self.arch.register_list());
        let mut origins = [RegisterSet::default(); Register::COUNT];
        arch.registers().for_each(|register| origins[register as usize].insert(register));
        let mut accesses = Vec::new();
        for one in self.effects() {
            let operands = one.operands.among(registers).map(|register| origins[register as usize]);
            let computed = operands.fold(RegisterSet::default(), RegisterSet::union);
            let store = |it: &Access| match (it.is_repeated, it.stored) {
                (true, _) => Some((Register::Sp, 0, StackEffect::BlockStore, computed)),
                (false, stored) => {
                    let sources = stored.map_or(computed, |register| origins[register as usize]);
                    Some((it.base?, it.offset, StackEffect::Store(it.size), sources))
                }
            };
            let stores = one.accesses.iter().filter(|it| it.is_written && !it.is_indexed);
            let taken = one
                .address_taken
                .map(|(base, offset)| (base, offset, StackEffect::TakeAddress, computed));
            for (base, offset, effect, sources) in stores.filter_map(store).chain(taken) {
                if base == arch.stack_pointer() || base == arch.frame_pointer() {
                    let address = one.instruction.address;
                    accesses.push(StackAccess { address, base, offset, effect, sources });
                }
            }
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
        accesses
    }
}
