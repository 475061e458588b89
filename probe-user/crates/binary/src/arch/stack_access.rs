//! Which instructions of a function write to its stack frame, or take an address in it.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};
use probe_common::arch::Register;

use super::MachineCode;
use super::shift::{general, writes, written};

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

/// One bit for each register, by its number.
type RegisterSet = u32;

impl StackAccess {
    /// Whether what it stores was computed from the value that the caller left in a register.
    /// Branches are not followed, so this is only a hint.
    pub fn stores_argument(&self, register: Register) -> bool {
        self.sources & 1 << register as u32 != 0
    }
}

impl MachineCode<'_> {
    /// The code must be a contiguous part of a function.
    pub fn stack_accesses(self) -> Vec<StackAccess> {
        // For each register, the registers at the start that its value was computed from.
        let mut origins: [RegisterSet; 16] = std::array::from_fn(|number| 1 << number);
        let (mut factory, mut accesses) = (InstructionInfoFactory::new(), Vec::new());
        for one in self.instructions() {
            let info = factory.info(&one);
            let is_read = |at: &u32| info.op_access(*at) != OpAccess::Write;
            let operands = (0..one.op_count()).filter(is_read).map(|at| one.op_register(at));
            let summed = (one.mnemonic() == Mnemonic::Lea).then(|| one.memory_base());
            let sources = (operands.chain(summed).filter_map(general))
                .fold(0, |all, register| all | origins[register as usize]);
            let stores = info.used_memory().iter().filter(|memory| writes(memory.access()));
            let stores =
                stores.filter(|memory| memory.index() == iced_x86::Register::None).map(|memory| {
                    match one.has_rep_prefix() {
                        true => (iced_x86::Register::RSP, 0, StackEffect::BlockStore),
                        false => {
                            let size = memory.memory_size().size() as u64;
                            (memory.base(), memory.displacement(), StackEffect::Store(size))
                        }
                    }
                });
            let taken =
                address_taken(&one).map(|(base, offset)| (base, offset, StackEffect::TakeAddress));
            for (base, offset, effect) in stores.chain(taken) {
                if let Some(base @ (Register::Sp | Register::Bp)) = general(base) {
                    let offset = offset.cast_signed();
                    accesses.push(StackAccess { address: one.ip(), base, offset, effect, sources });
                }
            }
            for register in written(info).filter_map(general) {
                origins[register as usize] = sources;
            }
            if matches!(one.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
                for register in self.arch.argument_registers().iter().copied().chain([Register::Ax])
                {
                    origins[register as usize] = 0;
                }
            }
        }
        accesses
    }
}

fn address_taken(one: &Instruction) -> Option<(iced_x86::Register, u64)> {
    match one.mnemonic() {
        Mnemonic::Lea => Some((one.memory_base(), one.memory_displacement64())),
        Mnemonic::Mov if one.op1_kind() == OpKind::Register => {
            let is_frame_setup = one.op0_register() == iced_x86::Register::RBP;
            (one.op1_register() == iced_x86::Register::RSP && !is_frame_setup)
                .then_some((iced_x86::Register::RSP, 0))
        }
        _ => None,
    }
}
