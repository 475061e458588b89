//! How a call uses the stack: its identity, its CFA and its return address.
//!
//! A call's **identity** is the stack pointer at the callee's first instruction. It differs from
//! that of every other call in progress on the same stack, except that a tail call inherits it.
//! The **CFA** (canonical frame address) is the stack pointer just before the call instruction.
//!
//! ```text
//!   CFA + n    arguments on the stack
//!   CFA − 8    the return address, which `call` pushed    ◀─ the call's identity
//!   below      the callee's frame
//! ```

use super::{Arch, Register};
use crate::plan::{BinaryOp, Context, Expr, Space, Width};

impl Arch {
    /// How far a call instruction lowers the stack pointer, which is the distance from a call's
    /// identity up to its CFA.
    pub const fn pushed_by_call(self) -> u64 {
        8
    }

    /// The identity of the current call, where the function has no frame: at its first
    /// instruction, at a return instruction, or at the jump of a tail call.
    pub fn call_without_frame(self) -> Expr {
        Expr::Register(self.stack_pointer())
    }

    /// The identity of the call whose CFA this is.
    pub fn call_with_cfa(self, cfa: Expr) -> Expr {
        cfa.with_const(BinaryOp::Sub, self.pushed_by_call())
    }

    /// In a caller, the identity of the call that it is about to make, or that has just returned.
    pub fn call_from_here(self) -> Expr {
        self.call_with_cfa(Expr::Register(self.stack_pointer()))
    }

    /// The address `offset` bytes above the CFA, where the function has no frame.
    pub fn above_cfa_without_frame(self, offset: u64) -> Expr {
        self.call_without_frame().plus(offset.wrapping_add(self.pushed_by_call()))
    }

    /// Where the call with this identity returns to. Just after the return, it is still there.
    pub fn return_address(self, space: Space, call: Expr) -> Expr {
        Expr::load(space, Width::W64, call)
    }

    /// The offsets from the CFA at which a function with a frame pointer keeps its caller's frame
    /// pointer and its return address. Its own frame pointer points at the first.
    pub const fn frame_record(self) -> (i64, i64) {
        (-16, -8)
    }

    /// The address of the running goroutine's `runtime.g`. Go's register ABI keeps it in r14.
    /// With ABI0 that register is free, and it is in the word below the thread pointer.
    pub fn goroutine(self, is_abi0: bool) -> Expr {
        if is_abi0 {
            let slot = Expr::Context(Context::ThreadPointer).with_const(BinaryOp::Sub, 8);
            Expr::load(Space::User, Width::W64, slot)
        } else {
            Expr::Register(Register::R14)
        }
    }
}
