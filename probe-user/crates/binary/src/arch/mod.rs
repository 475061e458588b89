//! Machine code, calling conventions and linking, for each [`Arch`]. No other code knows how
//! instructions are encoded. Registers and the stack's layout are in [`probe_common::arch`].

pub mod abi;
mod arm64;
mod classify;
mod code;
mod data_flow;
mod effects;
mod frame_addresses;
mod go_abi;
mod go_code;
mod hazard;
mod hwcaps;
pub mod linking;
mod marker;
mod operation;
mod prologue;
mod reach;
pub mod rust_abi;
mod shift;
mod stack_access;
mod uses;
mod walk;
mod ways;
mod x86;

use probe_common::arch::Arch;
use probe_common::plan::Expr;

pub use self::code::{SwitchTable, Taken, ThreadOffset, Thunk};
pub use self::data_flow::{DataFlow, Place};
pub use self::frame_addresses::{FrameAddresses, StackSlot};
pub use self::hazard::Hazard;
pub use self::hwcaps::Cpu;
pub use self::marker::{MarkerArgument, Operand, Sum, marker_arguments};
pub use self::operation::{Address, Holder, Input, Operation};
pub use self::prologue::Prologue;
pub use self::reach::Reach;
pub use self::shift::Shift;
pub use self::stack_access::{StackAccess, StackEffect};
pub use self::uses::preserved_registers;
pub use self::walk::reached_from;
pub use self::ways::{Edge, Join, Ways};
pub use self::x86::{KernelThunk, LONGEST_THUNK, Stretch};

/// The most bytes that an instruction has. The jump of arm64's PLT stub counts as one.
pub const LONGEST_INSTRUCTION: u64 = 20;

/// The bytes of an executable file at some address. Its methods decode and analyse them.
#[derive(Clone, Copy)]
pub struct MachineCode<'a> {
    pub arch: Arch,
    pub bytes: &'a [u8],
    pub address: u64,
}

impl<'a> MachineCode<'a> {
    /// The part from an address on. It is empty if the address is outside this code.
    pub fn starting_at(self, address: u64) -> Self {
        let skipped = address.wrapping_sub(self.address) as usize;
        Self { bytes: self.bytes.get(skipped..).unwrap_or_default(), address, ..self }
    }

    #[cfg(test)]
    fn at(bytes: &'a [u8], address: u64) -> Self {
        Self { arch: Arch::X86_64, bytes, address }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub address: u64,
    pub len: u8,
    pub flow: Flow,
    /// One that nothing leads to is padding, and not the start of a block.
    pub is_nop: bool,
}

impl Instruction {
    /// The address of the next one.
    pub fn end(&self) -> u64 {
        self.address.wrapping_add(self.len.into())
    }

    /// For a jump or a branch: 1 if it is about to be taken, else 0.
    pub fn is_taken(&self) -> Expr {
        match self.flow {
            Flow::Branch { condition, .. } => condition.holds(),
            _ => Expr::Const(1),
        }
    }

    pub fn is_call(&self) -> bool {
        matches!(self.flow, Flow::Call(_))
    }

    pub fn is_conditional(&self) -> bool {
        matches!(self.flow, Flow::Branch { .. })
    }

    /// Whether control can go on to the next instruction, at once or after a call.
    pub fn falls_through(&self) -> bool {
        matches!(self.flow, Flow::Next | Flow::Call(_) | Flow::Branch { .. })
    }

    /// Where a direct jump or branch leads.
    pub fn jump_target(&self) -> Option<u64> {
        match self.flow {
            Flow::Jump(target) | Flow::Branch { target, .. } => Some(target),
            _ => None,
        }
    }
}

/// When a conditional branch is taken, or a conditional move is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    X86(x86::Condition),
    Arm64(arm64::Condition),
}

impl Condition {
    /// Just before the instruction: 1 if it holds, else 0.
    pub fn holds(self) -> Expr {
        match self {
            Self::X86(own) => own.holds(),
            Self::Arm64(own) => own.holds(),
        }
    }
}

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// With its target, if it is direct.
    Call(Option<u64>),
    Return,
    Jump(u64),
    Branch {
        target: u64,
        condition: Condition,
    },
    /// `jmp *slot(%rip)` or its like, with the slot's address.
    JumpThroughSlot(u64),
    IndirectJump,
    /// A trap, or bytes that are no instruction.
    Stop,
}
