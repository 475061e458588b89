//! Why an instruction must not take a uprobe. Each architecture's `hazards.rs` has the rules.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    /// `is_prefix_bad` refuses it. For a program that starts later, the kernel refuses in silence.
    Prefix,
    /// The table `good_insns_64` refuses it, or it is no instruction.
    Opcode,
    /// The kernel means to refuse these, but never looks at its table of two-byte opcodes. While it
    /// steps one, signals stay blocked, and the child of a `clone` starts in the copy.
    SystemCall,
    /// A hypervisor or the kernel may emulate it, and the single step then ends too late.
    SystemInstruction,
    /// The kernel reads the opcode after a VEX, EVEX or XOP prefix as a plain one, and so takes some
    /// of these for a jump, a `nop` or a `ret`.
    Vector,
    /// `xchg %r8, %rax` has the opcode of `nop`, and is emulated as one.
    Exchange,
    /// Each turn of a `rep` ends the single step, so the probe fires again.
    Repeat,
    /// `pushf` would save the trap flag of the single step, and a later `popf` would raise SIGTRAP.
    TrapFlag,
    /// A trap aborts a transaction, an exclusive access or a restartable sequence, or takes the code out of its range.
    CriticalSection,
    /// Unwinders know the signal trampoline by its bytes.
    SignalTrampoline,
    /// Some kernels turn a uprobe on a 5-byte `nop` into a call, which writes below the stack pointer.
    /// It is a hazard only where the function has data in the red zone.
    LongNop,
    /// The kernel neither steps nor emulates an instruction that authenticates a pointer.
    Authentication,
    /// Nor one that loads from beside the code.
    LiteralLoad,
    /// Nor a load or a store that is exclusive or ordered.
    Exclusive,
    /// Go's runtime goes back to the start of a sequence that it has preempted, so the probe fires
    /// again. The preemption's signal often arrives during the slow trap.
    Restart,
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Prefix => "uprobes can't take an instruction with a lock or segment prefix",
            Self::Opcode => "uprobes can't take a trap or a privileged instruction",
            Self::SystemCall => "a uprobe on a system call would block the program's signals",
            Self::SystemInstruction => "uprobes can't safely step over a system instruction",
            Self::Vector => "uprobes can't step over an AVX instruction",
            Self::Exchange => "a uprobe would skip this `xchg`",
            Self::Repeat => "a uprobe on a `rep` instruction would fire on each turn",
            Self::TrapFlag => "a uprobe on `pushf` or `popf` would change the program's flags",
            Self::CriticalSection => {
                "a uprobe would break this transaction, exclusive access or rseq section"
            }
            Self::SignalTrampoline => "a uprobe would hide the signal trampoline from unwinders",
            Self::LongNop => "a uprobe on this 5-byte `nop` could overwrite the function's locals",
            Self::Authentication => {
                "uprobes can't take an instruction that authenticates a pointer"
            }
            Self::LiteralLoad => "uprobes can't take a load relative to the program counter",
            Self::Exclusive => "uprobes can't take an exclusive or ordered load or store",
            Self::Restart => "Go may run this instruction again after a preemption",
        })
    }
}
