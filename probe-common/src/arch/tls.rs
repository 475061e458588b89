//! The layout of thread-local storage (TLS). x86-64 has the ELF ABI's variant II, in which the
//! blocks of a program and of the libraries that it starts with lie below the thread pointer.

use std::ops::Range;

use super::Arch;
use crate::plan::{BinaryOp, Context, Expr};

impl Arch {
    /// The offset from the thread pointer of a program's own block, given its `PT_TLS` segment.
    pub fn program_tls_offset(self, segment: Range<u64>, align: u64) -> Option<u64> {
        Some(segment.start.wrapping_sub(segment.end.checked_next_multiple_of(align.max(1))?))
    }

    /// Whether a TLS descriptor's argument is an offset from the thread pointer, and not a pointer.
    pub fn is_tls_offset(self, argument: Expr) -> Expr {
        argument.with_const(BinaryOp::Lt { signed: true }, 0)
    }

    /// Where glibc keeps the pointer to the thread's DTV (dynamic thread vector).
    pub fn dtv_pointer_address(self) -> Expr {
        Expr::Context(Context::ThreadPointer).plus(8)
    }
}
