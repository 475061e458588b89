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
        UserRegisters {
            // They are the last 21 words of a stack of 16 KB.
            stack_offset: (16 << 10) - 21 * 8,
            // The code segment has the privilege level in its low bits.
            from_user_mode: RegistersTest { offset: 17 * 8, mask: 3, value: 3 },
            // The last word is the stack segment, which has a fixed value in user mode.
            is_unpadded: RegistersTest { offset: 20 * 8, mask: 0xffff, value: 0x2b },
            // A kernel that is built for FRED leaves this much room above them.
            padding: 16,
        }
    }

    /// How far past the probed instruction a kprobe sees the program counter: the size of `int3`.
    pub const fn kprobe_skid(self) -> i32 {
        1
    }

    /// Whether ftrace saves this register for a kprobe multi-link, at an entry or at a return.
    pub fn ftrace_saves(self, register: Register, is_return: bool) -> bool {
        match is_return {
            true => register == Register::Ax,
            false => register == Register::Sp || self.argument_registers().contains(&register),
        }
    }

    /// The member of `struct task_struct` that holds the user-mode thread pointer.
    pub const fn thread_pointer_member(self) -> &'static str {
        "thread.fsbase"
    }

    /// The code of a function that only returns. For a uprobe, the kernel emulates its first
    /// instruction, a `jmp`, or single-steps it, a `ret`.
    pub const fn idle_function(self, is_emulated: bool) -> &'static [u8] {
        if is_emulated { &[0xeb, 0, 0xc3] } else { &[0xc3] }
    }

    /// The number of the system call that an optimised uprobe makes.
    pub const fn uprobe_syscall(self) -> Option<i64> {
        Some(336)
    }

    /// The name of the kernel function that implements a system call.
    pub fn syscall_function(self, call: &str) -> String {
        format!("__x64_sys_{call}")
    }
}
