//! What differs between architectures in the kernel's probes and data structures.

use super::{Arch, Register};

/// How to find a task's user-mode registers from inside the kernel. Offsets are in bytes.
#[derive(Clone, Copy)]
pub struct UserRegisters {
    /// Where their `struct pt_regs` is, from the base of the task's kernel stack.
    pub stack_offset: i32,
    /// Holds if they were saved in user mode, which a kernel thread's never were.
    pub from_user_mode: RegistersTest,
    /// Holds if the struct is at `stack_offset`. Otherwise it is `padding` bytes lower.
    pub is_unpadded: RegistersTest,
    pub padding: i32,
}

/// Tests whether the word at `offset` in `struct pt_regs` has `value` in the bits of `mask`.
#[derive(Clone, Copy)]
pub struct RegistersTest {
    pub offset: u16,
    pub mask: i32,
    pub value: i32,
}

impl Arch {
    pub const fn user_registers(self) -> UserRegisters {
        match self {
            Self::X86_64 => UserRegisters {
                // They are the last 21 words of a stack of 16 KB.
                stack_offset: (16 << 10) - 21 * 8,
                // The code segment has the privilege level in its low bits.
                from_user_mode: RegistersTest { offset: 17 * 8, mask: 3, value: 3 },
                // The last word is the stack segment, which has a fixed value in user mode.
                is_unpadded: RegistersTest { offset: 20 * 8, mask: 0xffff, value: 0x2b },
                // A kernel that is built for FRED leaves this much room above them.
                padding: 16,
            },
            Self::Arm64 => UserRegisters {
                stack_offset: (16 << 10) - 42 * 8,
                // The low bits of `pstate` have the exception level, and the mode of 32-bit code.
                from_user_mode: RegistersTest { offset: 33 * 8, mask: 0x1f, value: 0 },
                is_unpadded: RegistersTest { offset: 0, mask: 0, value: 0 },
                padding: 0,
            },
        }
    }

    /// How far past the probed instruction a kprobe sees the program counter: the size of `int3`.
    pub const fn kprobe_skid(self) -> i32 {
        match self {
            Self::X86_64 => 1,
            Self::Arm64 => 0,
        }
    }

    /// How far into a kernel function ftrace's call can stand.
    pub const fn ftrace_offset(self) -> u64 {
        match self {
            // After an `endbr64`.
            Self::X86_64 => 4,
            // After a `bti`, and a copy of the link register.
            Self::Arm64 => 8,
        }
    }

    /// Whether ftrace saves this register for a kprobe multi-link, at an entry or at a return.
    pub fn ftrace_saves(self, register: Register, is_return: bool) -> bool {
        match is_return {
            true => register == self.result_register(),
            false => register == Register::Sp || self.argument_registers().contains(&register),
        }
    }

    /// The member of `struct task_struct` that holds the user-mode thread pointer.
    pub const fn thread_pointer_member(self) -> &'static str {
        match self {
            Self::X86_64 => "thread.fsbase",
            Self::Arm64 => "thread.uw.tp_value",
        }
    }

    /// The member of `struct task_struct` that has the `preempt_count`, unless each CPU has it.
    pub const fn preempt_count_member(self) -> Option<&'static str> {
        match self {
            Self::X86_64 => None,
            Self::Arm64 => Some("thread_info.preempt_count"),
        }
    }

    /// The code of a function that only returns. For a uprobe, the kernel emulates its first
    /// instruction, or single-steps it.
    pub const fn idle_function(self, is_emulated: bool) -> &'static [u8] {
        match (self, is_emulated) {
            // jmp 1f; 1: ret
            (Self::X86_64, true) => &[0xeb, 0, 0xc3],
            (Self::X86_64, false) => &[0xc3],
            (Self::Arm64, true) => &[0xc0, 0x03, 0x5f, 0xd6],
            // mov x0, x0; ret
            (Self::Arm64, false) => &[0xe0, 0x03, 0x00, 0xaa, 0xc0, 0x03, 0x5f, 0xd6],
        }
    }

    /// The number of the system call that an optimised uprobe makes.
    pub const fn uprobe_syscall(self) -> Option<i64> {
        match self {
            Self::X86_64 => Some(336),
            Self::Arm64 => None,
        }
    }

    /// The name of the kernel function that implements a system call.
    pub fn syscall_function(self, call: &str) -> String {
        match self {
            Self::X86_64 => format!("__x64_sys_{call}"),
            Self::Arm64 => format!("__arm64_sys_{call}"),
        }
    }

    /// Whether BPF's plain atomic add is a memory barrier too.
    pub const fn orders_atomic_adds(self) -> bool {
        matches!(self, Self::X86_64)
    }

    /// The kernel's `O_LARGEFILE`.
    pub const fn large_file_flag(self) -> i32 {
        match self {
            Self::X86_64 => 0o100_000,
            Self::Arm64 => 0o400_000,
        }
    }
}
