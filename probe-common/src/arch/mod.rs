//! The processor architecture: its registers by role, how a call works, and the kernel's ABI.
//!
//! This folder and `arch` in `probe-binary`, which decodes instructions, hold all that bprobe
//! knows about x86-64.

mod calls;
mod register;

pub use register::Register;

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
}

pub fn is_kernel_address(address: u64) -> bool {
    address.cast_signed() < 0
}
