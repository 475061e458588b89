//! Retpolines and return thunks: the code that stands in for `jmp *%reg` and `ret` in a program
//! that is hardened against Spectre.
//!
//! Both begin with a call that jumps over a speculation trap. What follows either overwrites the
//! return address of that call, or drops it, and then returns. They are known by that shape, since
//! each compiler has its own names for them, and can also inline them.

use iced_x86::{Code, Instruction, Register};
use probe_common::arch;
use probe_common::plan::Expr;

use super::general;
use crate::arch::{Flow, Thunk};

/// The most bytes that a thunk has, padding included.
pub const LONGEST_THUNK: u64 = 48;

/// A thunk of the kernel. It has many variants, which only their names tell.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KernelThunk {
    Return,
    /// It leads to the address in this register.
    Jump(arch::Register),
}

impl KernelThunk {
    pub fn named(symbol: &str) -> Option<Self> {
        if symbol.ends_with("_return_thunk") {
            return Some(Self::Return);
        }
        let (kind, register) = symbol.rsplit_once('_')?;
        let is_jump = kind.starts_with("__x86_indirect_") || kind == "__x86_retpoline";
        arch::Arch::X86_64.register_named(register).filter(|_| is_jump).map(Self::Jump)
    }
}

impl super::Code<'_> {
    pub fn thunk(self) -> Option<Thunk> {
        let call = self.instructions().find(|one| one.code() != Code::Endbr64)?;
        let target = call.is_call_near().then(|| call.near_branch_target())?;
        let mut tail = Self(self.starting_at(target)).instructions();
        let (change, ret) = (tail.next()?, tail.next().filter(|last| last.code() == Code::Retnq)?);
        let is_at = |one: &Instruction, offset| {
            (one.memory_base(), one.memory_index(), one.memory_displacement64())
                == (Register::RSP, Register::None, offset)
        };
        let sets_stack_pointer = change.op0_register() == Register::RSP;
        let flow = match change.code() {
            Code::Mov_rm64_r64 if is_at(&change, 0) => Flow::IndirectJump,
            Code::Lea_r64_m if sets_stack_pointer && is_at(&change, 8) => Flow::Return,
            Code::Add_rm64_imm8 if sets_stack_pointer && change.immediate(1) == 8 => Flow::Return,
            _ => return None,
        };
        Some(Thunk {
            flow,
            end: ret.next_ip(),
            target: general(change.op1_register()).map(Expr::Register),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::MachineCode;

    #[test]
    fn thunks_are_known_by_what_they_do_to_the_return_address() {
        // call 1f; 2: pause; lfence; jmp 2b; 1: CHANGE; ret
        let flow = |change| {
            let code = hex::decode(format!("e807000000f3900faee8ebf9{change}c3")).unwrap();
            MachineCode::at(&code, 0x1000).thunk().map(|thunk| thunk.flow)
        };
        assert_eq!(flow("4c891c24"), Some(Flow::IndirectJump));
        assert_eq!(flow("488d642408"), Some(Flow::Return));
        assert_eq!(flow("488b0424"), None);
    }
}
