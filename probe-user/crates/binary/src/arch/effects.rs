//! What an instruction reads and writes. The analyses of functions work on this, whatever the architecture.

use probe_common::arch::Register;

use super::Instruction;

pub(super) struct Effects {
    pub instruction: Instruction,
    /// The general registers whose values its work surely depends on, those in addresses too.
    pub reads: RegisterSet,
    /// Those, and any that it only saves or may look at.
    pub may_read: RegisterSet,
    /// The ones that it computes with. Those in the address of a load or a store are not among them.
    pub operands: RegisterSet,
    /// All that it may change.
    pub writes: RegisterSet,
    /// One bit for each vector register.
    pub vectors_read: u32,
    pub vectors_written: u32,
    pub accesses: Vec<Access>,
    /// The registers whose new values are known, in terms of the state before it.
    pub known: Vec<(Register, Source)>,
    /// It makes a pointer from this register and offset, other than to set up the frame.
    pub address_taken: Option<(Register, i64)>,
    /// That pointer also has a second register added to it.
    pub adds_index: bool,
    /// The register that it has no other purpose than to set.
    pub computed: Option<Register>,
    /// The registers that it stores as a prologue does.
    pub saved: RegisterSet,
    /// A push may only make room on the stack.
    pub is_push: bool,
    pub is_system_call: bool,
    pub sets_flags: bool,
    /// None of the earlier flags is of use after it.
    pub replaces_flags: bool,
    pub reads_flags: bool,
}

/// A load or a store. One of a pair of registers is two of them.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub base: Option<Register>,
    pub offset: i64,
    /// A second register is added to the address.
    pub is_indexed: bool,
    /// In bytes; 0 if that is not known.
    pub size: u64,
    pub is_read: bool,
    pub is_written: bool,
    /// The general register that it stores unchanged.
    pub stored: Option<Register>,
    /// It goes on from there for a number of bytes that a register has.
    pub is_repeated: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    /// So many low bytes of a register, widened.
    Copy(Register, u64),
    Load(Access),
    /// A register plus a constant, in 64 bits.
    Sum(Register, i64),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct RegisterSet(u64);

impl RegisterSet {
    pub fn contains(self, register: Register) -> bool {
        self.0 & 1 << register as u32 != 0
    }

    pub fn insert(&mut self, register: Register) {
        self.0 |= 1 << register as u32;
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Those of these registers that it has.
    pub fn among(self, registers: &[Register]) -> impl Iterator<Item = Register> {
        registers.iter().copied().filter(move |register| self.contains(*register))
    }
}

impl FromIterator<Register> for RegisterSet {
    fn from_iter<I: IntoIterator<Item = Register>>(registers: I) -> Self {
        Self(registers.into_iter().fold(0, |bits, register| bits | 1 << register as u32))
    }
}
