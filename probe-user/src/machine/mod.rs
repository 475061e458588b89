//! x86-64 machine code and calling conventions. Nothing else knows how instructions are encoded.

pub(crate) mod abi;
mod classify;
mod condition;
mod decode;
mod go_abi;
mod hazards;
mod operand;
mod reach;
mod uses;
mod walk;

pub(crate) use self::condition::Condition;
pub(crate) use self::decode::{Taken, addresses_taken, decode, disassemble, looks_like_entry};
pub(crate) use self::hazards::{FIVE_BYTE_NOP, is_vector_encoded, may_use_red_zone};
pub(crate) use self::operand::{MarkerArgument, Operand, Sum, marker_arguments};
pub(crate) use self::reach::{first_reached, repeats_without};
pub(crate) use self::uses::{result_is_read, switch_jumps, table_jumps};
pub(crate) use self::walk::{addresses_named, reached_from};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Instruction {
    pub(crate) address: u64,
    pub(crate) len: u8,
    pub(crate) flow: Flow,
    /// One that nothing leads to is padding, and not the start of a block.
    pub(crate) is_nop: bool,
}

impl Instruction {
    /// The address of the next one.
    pub(crate) fn end(&self) -> u64 {
        self.address.wrapping_add(self.len.into())
    }
}

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Next,
    /// With its target, if it is direct.
    Call(Option<u64>),
    Return,
    Jump(u64),
    Branch {
        target: u64,
        condition: Condition,
    },
    /// `jmp *slot(%rip)`, with the slot's address.
    JumpThroughSlot(u64),
    IndirectJump,
    /// `ud2`, `int3`, `hlt`, or bytes that are no instruction.
    Stop,
}
