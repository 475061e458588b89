//! The architecture that the cases run on, and the facts in which the two differ.

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Arch {
    X86,
    Arm64,
}

pub const ARCH: Arch = if cfg!(target_arch = "aarch64") { Arch::Arm64 } else { Arch::X86 };

/// The one of two values that holds on this architecture.
pub const fn x86_or_arm64<T: Copy>(x86: T, arm64: T) -> T {
    match ARCH {
        Arch::X86 => x86,
        Arch::Arm64 => arm64,
    }
}

/// The registers of a C function's first integer arguments.
pub const ARGUMENT_REGISTERS: [&str; 3] =
    x86_or_arm64(["%di", "%si", "%dx"], ["%x0", "%x1", "%x2"]);

/// A kernel function that is in the stack of each system call.
pub const SYSCALL_ENTRY: &str = x86_or_arm64("do_syscall_64", "do_el0_svc");
