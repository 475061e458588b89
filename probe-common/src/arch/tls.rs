//! The layout of thread-local storage (TLS). The blocks of a program and of the libraries that it
//! starts with lie below the thread pointer on x86-64, and above it on arm64. The ELF ABI calls these
//! variant II and variant I.

use std::ops::Range;

use super::Arch;
use crate::plan::{BinaryOp, Expr, Word};

/// On arm64, the thread pointer points at a control block of this size.
const CONTROL_BLOCK: u64 = 16;
/// No program is mapped below this address, and the static blocks are together much smaller.
const LOWEST_POINTER: u64 = 4 << 20;

impl Arch {
    /// The offset from the thread pointer of a program's own block, given its `PT_TLS` segment.
    pub fn program_tls_offset(self, segment: Range<u64>, align: u64) -> Option<u64> {
        let align = align.max(1);
        Some(match self {
            Self::X86_64 => {
                segment.start.wrapping_sub(segment.end.checked_next_multiple_of(align)?)
            }
            Self::Arm64 => CONTROL_BLOCK + segment.start.wrapping_sub(CONTROL_BLOCK) % align,
        })
    }

    /// Whether compilers give a thread-local variable a location in DWARF.
    pub const fn describes_thread_locals(self) -> bool {
        matches!(self, Self::X86_64)
    }

    /// Whether a TLS descriptor's argument is an offset from the thread pointer, and not a pointer.
    pub fn is_tls_offset(self, argument: Expr) -> Expr {
        match self {
            Self::X86_64 => argument.with_const(BinaryOp::Lt { signed: true }, 0),
            Self::Arm64 => argument.below(LOWEST_POINTER),
        }
    }

    /// Where glibc keeps the pointer to the thread's DTV (dynamic thread vector).
    pub fn dtv_pointer_address(self, thread_pointer: Expr) -> Expr {
        match self {
            Self::X86_64 => thread_pointer.plus(8),
            Self::Arm64 => thread_pointer,
        }
    }

    /// The same for musl.
    pub fn musl_dtv_pointer_address(self, thread_pointer: Expr) -> Expr {
        match self {
            Self::X86_64 => thread_pointer.plus(8),
            Self::Arm64 => thread_pointer.with_const(BinaryOp::Sub, 8),
        }
    }

    /// Whether a program sets its thread pointer without the kernel, whose copy is then that of the
    /// last context switch.
    pub const fn hides_thread_pointer(self) -> bool {
        matches!(self, Self::Arm64)
    }
}
