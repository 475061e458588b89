//! Registers, under the names and numbers that DWARF, the kernel and perf give them.

use std::fmt;

/// A general register. Only code in an `arch` folder names a variant; all other code asks
/// [`super::Arch`] for a register by its role. The order is DWARF's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[rustfmt::skip]
pub enum Register {
    Ax, Dx, Cx, Bx, Si, Di, Bp, Sp, R8, R9, R10, R11, R12, R13, R14, R15, Ip, Flags,
}

/// Each register with the kernel's name for it, its word in `struct pt_regs`, and its bit in
/// perf's register mask.
const TABLE: [(Register, &str, u16, u8); 18] = [
    (Register::Ax, "ax", 10, 0),
    (Register::Dx, "dx", 12, 3),
    (Register::Cx, "cx", 11, 2),
    (Register::Bx, "bx", 5, 1),
    (Register::Si, "si", 13, 4),
    (Register::Di, "di", 14, 5),
    (Register::Bp, "bp", 4, 6),
    (Register::Sp, "sp", 19, 7),
    (Register::R8, "r8", 9, 16),
    (Register::R9, "r9", 8, 17),
    (Register::R10, "r10", 7, 18),
    (Register::R11, "r11", 6, 19),
    (Register::R12, "r12", 3, 20),
    (Register::R13, "r13", 2, 21),
    (Register::R14, "r14", 1, 22),
    (Register::R15, "r15", 0, 23),
    (Register::Ip, "ip", 16, 8),
    (Register::Flags, "flags", 18, 9),
];

impl Register {
    pub const COUNT: usize = TABLE.len();

    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.into_iter().map(|row| row.0)
    }

    /// Takes the kernel's name (`di`) or the assembler's (`rdi`).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::all().find(|r| name == r.name() || name.strip_prefix('r') == Some(r.name()))
    }

    pub fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    /// The byte offset in the kernel's `struct pt_regs`.
    pub fn pt_regs_offset(self) -> u16 {
        TABLE[self as usize].2 * 8
    }

    pub fn perf_bit(self) -> u8 {
        TABLE[self as usize].3
    }
}

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.name())
    }
}
