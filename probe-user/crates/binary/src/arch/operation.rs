//! What an instruction does with values, in terms that no architecture owns.

use probe_common::arch::Register;
use probe_common::plan::Expr;

use super::{Condition, Instruction};

/// Something that holds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Register(Register),
    /// A vector register, by its number.
    Vector(u8),
    Memory(Address),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// A link-time address.
    Fixed(u64),
    Based(Register, i64),
    /// It has an index or a segment.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Held(Holder),
    /// One of 32 bits is sign-extended, since that is how an error number widens.
    Constant(u64),
    /// The address itself, which also stands for a register plus a constant.
    Address(Address),
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub instruction: Instruction,
    /// What it writes, each with its size in bytes. A push or a pop leaves out the stack pointer.
    pub outputs: Vec<(Holder, u32)>,
    /// Its first output gets this unchanged, or merely widened.
    pub copies: Option<Input>,
    /// How many bytes of the input that copy takes.
    pub copied_size: u64,
    /// It copies only if this holds, and otherwise leaves its output as it was.
    pub only_if: Option<Condition>,
    /// The values that it computes with. The registers within an address are not among them.
    pub inputs: Vec<Holder>,
    pub sets_flags: bool,
    pub reads_flags: bool,
    /// How far a push or a pop moves the stack pointer.
    pub stack_step: i64,
    /// Where an indirect call or jump is about to lead.
    pub target: Option<Expr>,
    /// It is the trap that the kernel's `WARN` and `BUG` are made of.
    pub is_assertion: bool,
    pub is_breakpoint: bool,
}
