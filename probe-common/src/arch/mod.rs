//! The processor architecture: its registers by role, how a call works, and the kernel's ABI.
//!
//! This folder and `arch` in `probe-binary`, which decodes instructions, hold all that bprobe
//! knows about x86-64 and arm64.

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

#[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")))]
compile_error!("bprobe is not ported to this architecture: it supports only x86-64 and arm64");

/// The smallest size that a page can have. What lies within so many aligned bytes lies within one
/// page, whatever the kernel's own size is.
pub const SMALLEST_PAGE: u64 = 4096;

/// The architecture that a binary was built for, or that a plan is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    X86_64,
    Arm64,
}

impl Default for Arch {
    fn default() -> Self {
        Self::HOST
    }
}

impl Arch {
    /// The architecture of bprobe itself, and so of the running kernel.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::X86_64 };

    pub const ALL: [Self; 2] = [Self::X86_64, Self::Arm64];

    pub const fn program_counter(self) -> Register {
        match self {
            Self::X86_64 => Register::Ip,
            Self::Arm64 => Register::Pc,
        }
    }

    pub const fn stack_pointer(self) -> Register {
        Register::Sp
    }

    pub const fn frame_pointer(self) -> Register {
        match self {
            Self::X86_64 => Register::Bp,
            Self::Arm64 => Register::X29,
        }
    }

    /// The register in which a call leaves the return address, unless it pushes that.
    pub const fn link_register(self) -> Option<Register> {
        match self {
            Self::X86_64 => None,
            Self::Arm64 => Some(Register::X30),
        }
    }

    /// The register that holds the condition codes.
    pub const fn flags(self) -> Register {
        match self {
            Self::X86_64 => Register::Flags,
            Self::Arm64 => Register::Pstate,
        }
    }

    /// The registers in which the C calling convention passes integer arguments, in order.
    pub const fn argument_registers(self) -> &'static [Register] {
        use Register::{Cx, Di, Dx, R8, R9, Si};
        match self {
            Self::X86_64 => &[Di, Si, Dx, Cx, R8, R9],
            Self::Arm64 => self.register_list().split_at(8).0,
        }
    }

    /// The registers in which it returns an integer, and the second half of a wide one.
    pub const fn result_registers(self) -> [Register; 2] {
        match self {
            Self::X86_64 => [Register::Ax, Register::Dx],
            Self::Arm64 => [Register::X0, Register::X1],
        }
    }

    pub const fn result_register(self) -> Register {
        self.result_registers()[0]
    }

    /// The register in which a caller passes the address for a large result.
    pub const fn result_address_register(self) -> Register {
        match self {
            Self::X86_64 => Register::Di,
            Self::Arm64 => Register::X8,
        }
    }

    /// Whether a function must give that address back in the result register.
    pub const fn returns_result_address(self) -> bool {
        matches!(self, Self::X86_64)
    }

    /// The registers that the C calling convention lets a call change. Go's lets it change any.
    pub fn caller_saved(self) -> impl Iterator<Item = Register> {
        use Register::{Ax, Cx, Di, Dx, R8, R9, R10, R11, Si};
        let scratch = match self {
            Self::X86_64 => &[Ax, Cx, Dx, Si, Di, R8, R9, R10, R11],
            Self::Arm64 => &self.register_list()[..19],
        };
        scratch.iter().copied().chain(self.link_register())
    }

    /// The registers that a function must give back as it found them, other than the stack pointer.
    pub fn callee_saved(self) -> &'static [Register] {
        use Register::{Bp, Bx, R12, R13, R14, R15};
        match self {
            Self::X86_64 => &[Bx, Bp, R12, R13, R14, R15],
            Self::Arm64 => &self.register_list()[19..30],
        }
    }

    /// Whether C's plain `char` is signed.
    pub const fn has_signed_char(self) -> bool {
        matches!(self, Self::X86_64)
    }

    /// Whether the kernel, when a copy from a program runs into a hole, gives every byte before that.
    /// On arm64 it gives at most the first byte of the word that fails.
    pub const fn copies_up_to_hole(self) -> bool {
        matches!(self, Self::X86_64)
    }

    /// How far the kernel refuses kprobes after what it takes for an exclusive load. On arm64 that
    /// includes `ldar` and `casa`.
    pub const fn kprobe_free_instructions_after_atomic(self) -> usize {
        match self {
            Self::X86_64 => 0,
            Self::Arm64 => 32,
        }
    }

    /// How many bytes of a floating-point type hold its value. On x86-64, `long double` is the x87's
    /// 80-bit format, padded to 16 bytes.
    pub fn float_value_size(self, type_size: u8) -> u8 {
        match self {
            Self::X86_64 => type_size.min(10),
            Self::Arm64 => type_size,
        }
    }

    /// Whether machine code seems to move this constant into a register. It is a quick search that
    /// decodes nothing, so it may say yes wrongly.
    pub fn may_load_constant(self, code: &[u8], constant: u32) -> bool {
        match self {
            Self::X86_64 => memchr::memmem::find_iter(code, &constant.to_le_bytes())
                .any(|at| at > 0 && (0xb8..=0xbf).contains(&code[at - 1])),
            Self::Arm64 => {
                // A `movz` or a `movn` with the low half and a `movk` with the high one, in either width.
                let has = |wanted: u32| {
                    let mut words = code.as_chunks().0.iter().copied().map(u32::from_le_bytes);
                    words.any(|word| word & 0x7fff_ffe0 == wanted)
                };
                (has(0x5280_0000 | (constant & 0xffff) << 5)
                    || has(0x1280_0000 | (!constant & 0xffff) << 5))
                    && has(0x72a0_0000 | (constant >> 16) << 5)
            }
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::X86_64 => "x86-64",
            Self::Arm64 => "arm64",
        })
    }
}

pub fn is_kernel_address(address: u64) -> bool {
    address.cast_signed() < 0
}
