//! The processor architecture: its registers by role, how a call works, and the kernel's ABI.
//!
//! This folder and `arch` in `probe-binary`, which decodes instructions, hold all that bprobe
//! knows about x86-64.

mod calls;
mod debug_registers;
mod kernel;
mod register;
mod syscalls;
mod tls;

use std::fmt;

pub use kernel::{RegistersTest, UserRegisters};
pub use register::Register;

pub use self::syscalls::SyscallId;

#[cfg(not(target_arch = "x86_64"))]
compile_error!("bprobe is not ported to this architecture: it supports only x86-64");

pub const PAGE_SIZE: u64 = 4096;

/// The architecture that a binary was built for, or that a plan is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    X86_64,
}

impl Default for Arch {
    fn default() -> Self {
        Self::HOST
    }
}

impl Arch {
    /// The architecture of bprobe itself, and so of the running kernel.
    pub const HOST: Self = Self::X86_64;

    pub const fn program_counter(self) -> Register {
        Register::Ip
    }

    pub const fn stack_pointer(self) -> Register {
        Register::Sp
    }

    pub const fn frame_pointer(self) -> Register {
        Register::Bp
    }

    /// The register that holds the condition codes.
    pub const fn flags(self) -> Register {
        Register::Flags
    }

    /// The registers in which the C calling convention passes integer arguments, in order.
    pub const fn argument_registers(self) -> &'static [Register] {
        &[Register::Di, Register::Si, Register::Dx, Register::Cx, Register::R8, Register::R9]
    }

    /// The register in which the C calling convention returns an integer.
    pub const fn result_register(self) -> Register {
        Register::Ax
    }

    /// The general register with this DWARF number.
    pub fn dwarf_register(self, number: u16) -> Option<Register> {
        Register::all().nth(number.into()).filter(|register| *register != Register::Flags)
    }

    pub const fn dwarf_number(self, register: Register) -> u16 {
        register as u16
    }

    /// Whether C's plain `char` is signed.
    pub const fn has_signed_char(self) -> bool {
        true
    }

    /// How many bytes of a floating-point type hold its value. `long double` is the x87's 80-bit
    /// format, padded to 16 bytes.
    pub fn float_value_size(self, type_size: u8) -> u8 {
        type_size.min(10)
    }

    /// Whether machine code seems to move this constant into a register. It is a quick search that
    /// decodes nothing, so it may say yes wrongly.
    pub fn may_load_constant(self, code: &[u8], constant: u32) -> bool {
        let is_move = |opcode| (0xb8..=0xbf).contains(&opcode);
        memchr::memmem::find_iter(code, &constant.to_le_bytes())
            .any(|at| at > 0 && is_move(code[at - 1]))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::X86_64 => f.write_str("x86-64"),
        }
    }
}

pub fn is_kernel_address(address: u64) -> bool {
    address.cast_signed() < 0
}
