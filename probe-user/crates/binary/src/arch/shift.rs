//! The machine's state on one side of an instruction, in terms of its state on the other side.
//!
//! That is what lets a probe stand next to the instruction that its handler was written for.

use probe_common::Status;
use probe_common::arch::{Arch, Register};
use probe_common::plan::{Expr, Node};

use super::arm64;

pub(super) const UNKNOWN: Expr = Expr::Absent(Status::Unsupported);

/// All its expressions are over the state at the probe.
#[derive(Clone, Debug, Default)]
pub struct Shift {
    /// The registers that differ at the handler's place. An absent one can't be known.
    pub registers: Vec<(Register, Expr)>,
    /// The low 32 bits of some registers that can't be known whole.
    pub low_halves: Vec<(Register, Expr)>,
    /// The address and size of the memory that differs. With an absent address, any may.
    pub stores: Vec<(Expr, u64)>,
    /// Control passes the handler's place only where this is true.
    pub guard: Option<Expr>,
}

impl Shift {
    /// For a probe on a jump, and a handler for its target.
    pub fn along_jump(arch: Arch, from: u64, to: u64, is_taken: Expr) -> Self {
        let guard = Some(is_taken).filter(|is_taken| is_taken.as_const().is_none());
        Self {
            registers: vec![moved(arch.program_counter(), to.wrapping_sub(from))],
            guard,
            ..Self::default()
        }
    }

    /// For a probe where a call has returned to, and a handler for its return instruction.
    pub fn after_return(arch: Arch) -> Self {
        let popped = moved(arch.stack_pointer(), arch.pushed_by_call().wrapping_neg());
        Self { registers: vec![popped], ..Self::default() }
    }

    /// The same where the function has several return instructions, and any may have run.
    pub fn after_any_return(arch: Arch) -> Self {
        let mut shift = Self::after_return(arch);
        shift.registers.push((arch.program_counter(), UNKNOWN));
        shift
    }

    /// For a probe on a call, and a handler for the callee's first instruction.
    pub fn before_call(arch: Arch) -> Self {
        // The stack pointer is where it will be once the call has returned.
        let mut shift = Self::after_return(arch);
        let next = Expr::Register(arch.program_counter()).plus(arm64::SIZE);
        shift.registers.extend(arch.link_register().map(|link| (link, next)));
        shift
    }

    /// A register's value at the handler's place.
    pub fn register(&self, register: Register) -> Expr {
        let changed = self.registers.iter().find(|(changed, _)| *changed == register);
        changed.map_or(Expr::Register(register), |(_, value)| value.clone())
    }

    /// An expression whose low 32 bits are those of a register at the handler's place.
    pub fn low_half(&self, register: Register) -> Expr {
        let half = self.low_halves.iter().find(|(own, _)| *own == register && self.loses(register));
        half.map_or_else(|| self.register(register), |(_, value)| value.clone())
    }

    /// Whether two ranges of memory, each an address and a size, surely don't overlap.
    pub fn are_apart((one, size): (&Expr, u64), (other, other_size): (&Expr, u64)) -> bool {
        let is_global = |address: &Expr| {
            !Node::Expr(address).any(|node| match node {
                Node::Expr(Expr::Register(register)) => {
                    !matches!(register, Register::Ip | Register::Pc)
                }
                Node::Expr(Expr::Const(_) | Expr::SiteConstant(_) | Expr::Binary(..)) => false,
                _ => true,
            })
        };
        let is_on_stack =
            |address: &Expr| address.base_and_offset().0 == Some(&Expr::Register(Register::Sp));
        let ((base, offset), (other_base, other_offset)) =
            (one.base_and_offset(), other.base_and_offset());
        if base == other_base && base != Some(&UNKNOWN) {
            return other_offset.wrapping_sub(offset) >= size
                && offset.wrapping_sub(other_offset) >= other_size;
        }
        // A global's address is a constant, or counts from the instruction pointer.
        (is_on_stack(one) && is_global(other)) || (is_on_stack(other) && is_global(one))
    }

    /// The identity of the call at the handler's place, where the function has no frame.
    pub fn call(&self) -> Expr {
        self.register(Register::Sp)
    }

    pub fn keeps(&self, register: Register) -> bool {
        self.register(register) == Expr::Register(register)
    }

    pub fn loses_flags(&self) -> bool {
        Arch::ALL.iter().any(|arch| self.loses(arch.flags()))
    }

    fn loses(&self, register: Register) -> bool {
        self.register(register) == UNKNOWN
    }

    /// How many registers and ranges of memory can't be known. Few handlers read the flags.
    pub fn losses(&self) -> usize {
        let lost = self.registers.iter().filter(|(_, value)| *value == UNKNOWN);
        lost.count() - usize::from(self.loses_flags()) + self.stores.len()
    }
}

pub(super) fn moved(register: Register, distance: u64) -> (Register, Expr) {
    (register, Expr::Register(register).plus(distance))
}
