//! How a call uses the stack: its identity, its CFA and its return address.
//!
//! A call's **identity** is the stack pointer at the callee's first instruction. It differs from
//! that of every other call in progress on the same stack, except that a tail call inherits it.
//! The **CFA** (canonical frame address) is the stack pointer just before the call instruction.
//!
//! On x86-64 a call pushes its return address, so the identity is the CFA less 8, and points at that
//! address. On arm64 the two are equal. The return address is in the link register, until a function
//! saves it at a place of its own choice, and it may be signed.

use super::{Arch, Register};
use crate::Status;
use crate::plan::{BinaryOp, Context, Expr, Space, Width};

impl Arch {
    /// How far a call instruction lowers the stack pointer, which is the distance from a call's
    /// identity up to its CFA.
    pub const fn pushed_by_call(self) -> u64 {
        match self {
            Self::X86_64 => 8,
            Self::Arm64 => 0,
        }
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

    /// Where the call with this identity returns to, where its function has no frame. Just after the
    /// return, that is still known.
    pub fn return_address(self, space: Space, call: Expr) -> Expr {
        match self.link_register() {
            Some(link) => self.without_signature(space, Expr::Register(link)),
            None => Expr::load(space, Width::W64, call),
        }
    }

    /// A return address without the code that pointer authentication keeps in its upper bits.
    pub fn without_signature(self, space: Space, address: Expr) -> Expr {
        match (self.address_mask(), space) {
            (u64::MAX, _) => address,
            (mask, Space::User) => address.with_const(BinaryOp::And, mask),
            (mask, _) => address.with_const(BinaryOp::Or, !mask),
        }
    }

    /// The bits of a code address that a signature leaves alone.
    pub fn address_mask(self) -> u64 {
        match self {
            Self::X86_64 => u64::MAX,
            // Kernels are built for 39 to 52 bits, and put each stack near the top of what they use.
            Self::Arm64 if self == Self::HOST => {
                let on_stack = std::ptr::from_ref(std::hint::black_box(&self)).addr() as u64;
                u64::MAX >> on_stack.leading_zeros()
            }
            Self::Arm64 => u64::MAX >> 16,
        }
    }

    /// The offsets from the CFA at which a function with a frame pointer keeps its caller's frame
    /// pointer and its return address. Its own frame pointer points at the first. On arm64 the two
    /// may lie lower in the frame.
    pub const fn frame_record(self) -> (i64, i64) {
        (-16, -8)
    }

    /// The address of the running goroutine's `runtime.g`, in Go code. On x86-64, ABI0 has it in
    /// no register.
    pub fn goroutine(self, is_abi0: bool) -> Expr {
        match self {
            Self::X86_64 if is_abi0 => self.goroutine_outside_go(),
            Self::X86_64 => Expr::Register(Register::R14),
            Self::Arm64 => Expr::Register(Register::X28),
        }
    }

    /// The same for the kernel, or for other code that a goroutine has called.
    pub fn goroutine_outside_go(self) -> Expr {
        match self {
            Self::X86_64 => {
                let slot = Expr::Context(Context::ThreadPointer).with_const(BinaryOp::Sub, 8);
                Expr::load(Space::User, Width::W64, slot)
            }
            Self::Arm64 => Expr::Absent(Status::Unsupported),
        }
    }

    /// The offset from the CFA at which Go's arguments on the stack begin. With a link register, the
    /// caller keeps its own return address below them.
    pub const fn go_arguments_offset(self) -> u64 {
        8 - self.pushed_by_call()
    }

    /// Whether Go code restores some registers after each call of ABI0, which marks such calls.
    pub const fn go_marks_abi0_calls(self) -> bool {
        matches!(self, Self::X86_64)
    }

    /// Whether Go's assembler expands some instructions to sequences that the runtime may restart.
    pub const fn go_restarts_sequences(self) -> bool {
        matches!(self, Self::Arm64)
    }

    /// The offset from the CFA of the saved frame pointer above a Go function's locals.
    pub const fn go_frame_pointer_offset(self) -> i64 {
        -8 - self.pushed_by_call().cast_signed()
    }

    /// The offset from the CFA of the return address of a Go function, whose stack pointer has moved
    /// so far. `None` while it is in the link register.
    pub fn go_return_address_offset(self, frame_size: i64) -> Option<i64> {
        match self {
            Self::X86_64 => Some(-8),
            Self::Arm64 => (frame_size != 0).then_some(-frame_size),
        }
    }
}
