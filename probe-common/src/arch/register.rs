//! Registers, under the names and numbers that DWARF, the kernel and perf give them.

use std::fmt;

use super::Arch;

/// A general register. Only code in an `arch` folder names a variant; all other code asks
/// [`Arch`] for a register by its role. Both architectures have `Sp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[rustfmt::skip]
pub enum Register {
    Ax, Dx, Cx, Bx, Si, Di, Bp, Sp, R8, R9, R10, R11, R12, R13, R14, R15, Ip, Flags,
    X0, X1, X2, X3, X4, X5, X6, X7, X8, X9, X10, X11, X12, X13, X14, X15, X16, X17, X18, X19, X20,
    X21, X22, X23, X24, X25, X26, X27, X28, X29, X30, Pc, Pstate,
}

/// The kernel's names, in the order of the variants.
#[rustfmt::skip]
const NAMES: [&str; Register::COUNT] = [
    "ax", "dx", "cx", "bx", "si", "di", "bp", "sp", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15", "ip", "flags",
    "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14",
    "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27",
    "x28", "x29", "x30", "pc", "pstate",
];

/// In DWARF's order. The flags have no number there.
#[rustfmt::skip]
const OF_X86_64: [Register; 18] = {
    use Register as R;
    [
        R::Ax, R::Dx, R::Cx, R::Bx, R::Si, R::Di, R::Bp, R::Sp, R::R8, R::R9, R::R10, R::R11,
        R::R12, R::R13, R::R14, R::R15, R::Ip, R::Flags,
    ]
};
/// For each of those, its word in `struct pt_regs` and its bit in perf's register mask.
const X86_64_WORDS: [u16; 18] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16, 18];
const X86_64_BITS: [u8; 18] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8, 9];

/// DWARF, `struct pt_regs` and perf all have this order.
#[rustfmt::skip]
const OF_ARM64: [Register; 34] = {
    use Register as R;
    [
        R::X0, R::X1, R::X2, R::X3, R::X4, R::X5, R::X6, R::X7, R::X8, R::X9, R::X10, R::X11,
        R::X12, R::X13, R::X14, R::X15, R::X16, R::X17, R::X18, R::X19, R::X20, R::X21, R::X22,
        R::X23, R::X24, R::X25, R::X26, R::X27, R::X28, R::X29, R::X30, R::Sp, R::Pc, R::Pstate,
    ]
};

impl Register {
    /// Of all architectures together.
    pub const COUNT: usize = Self::Pstate as usize + 1;

    /// The register of this name on any architecture.
    pub fn from_name(name: &str) -> Option<Self> {
        Arch::ALL.into_iter().find_map(|arch| arch.register_named(name))
    }

    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }
}

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.name())
    }
}

impl Arch {
    /// In DWARF's order, with the program counter and the flags last.
    pub const fn register_list(self) -> &'static [Register] {
        match self {
            Self::X86_64 => &OF_X86_64,
            Self::Arm64 => &OF_ARM64,
        }
    }

    pub fn registers(self) -> impl Iterator<Item = Register> {
        self.register_list().iter().copied()
    }

    /// Takes the kernel's name (`di`, `x29`), the assembler's (`rdi`, `fp`) or bpftrace's (`r29`).
    pub fn register_named(self, name: &str) -> Option<Register> {
        let is_it = |register: &Register| match (self, name.strip_prefix('r')) {
            _ if name == register.name() => true,
            (Self::X86_64, rest) => rest == Some(register.name()),
            (Self::Arm64, rest) => rest.is_some() && rest == register.name().strip_prefix('x'),
        };
        match (self, name) {
            (Self::Arm64, "fp") => Some(self.frame_pointer()),
            (Self::Arm64, "lr") => self.link_register(),
            _ => self.registers().find(is_it),
        }
    }

    /// The general register with this DWARF number.
    pub fn dwarf_register(self, number: u16) -> Option<Register> {
        self.registers().nth(number.into()).filter(|register| *register != self.flags())
    }

    /// A register of the other architecture is never asked for, and gets 0.
    pub fn dwarf_number(self, register: Register) -> u16 {
        self.registers().position(|own| own == register).unwrap_or(0) as u16
    }

    /// The byte offset in the kernel's `struct pt_regs`.
    pub fn pt_regs_offset(self, register: Register) -> u16 {
        let number = self.dwarf_number(register);
        8 * match self {
            Self::X86_64 => X86_64_WORDS[usize::from(number)],
            Self::Arm64 => number,
        }
    }

    /// `None` for one that perf can't sample.
    pub fn perf_bit(self, register: Register) -> Option<u8> {
        let number = self.dwarf_number(register);
        match self {
            Self::X86_64 => Some(X86_64_BITS[usize::from(number)]),
            Self::Arm64 => (register != Register::Pstate).then_some(number as u8),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_register_is_found_by_its_name_and_its_number() {
        for arch in Arch::ALL {
            for register in arch.registers().filter(|it| *it != arch.flags()) {
                assert_eq!(format!("{register:?}").to_lowercase(), register.name());
                assert_eq!(arch.register_named(register.name()), Some(register));
                assert_eq!(arch.dwarf_register(arch.dwarf_number(register)), Some(register));
            }
        }
        assert_eq!(Arch::Arm64.register_named("r8"), Some(Register::X8));
        assert_eq!(Arch::ALL.map(|arch| arch.pt_regs_offset(Register::Sp)), [152, 248]);
    }
}
