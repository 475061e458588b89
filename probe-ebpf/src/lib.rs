//! Turns a plan into eBPF programs and maps. It makes no system call and reads no debug info.
//!
//! This crate is internal to bprobe and makes no promise of a stable interface.

mod asm;
mod compile;
mod elastic;
mod elf;
mod fewer_reads;
mod frame;
mod ledger;
mod lower;
pub mod maps;
mod object;
mod syscall_table;
mod target;
pub mod trial;
mod uprobe_events;
mod usage;

pub use asm::{Code, Function};
pub use compile::{compile, reads_user_memory};
pub use ledger::Ledger;
pub use lower::AnchorWords;
pub use object::{Attachment, Kind, LICENSE, Object, Program};
pub use target::{
    CgroupMembers, Features, PerCpuPlace, PidNamespace, PreemptCount, Scope, ScopeChecks, Target,
    TaskMembers, VmaMembers,
};

/// Why a plan can't become BPF.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("an expression is nested too deeply for the 512 bytes of BPF's stack")]
    StackFull,
    #[error("long loops are nested too deeply for the 512 bytes of BPF's stack")]
    LoopsTooDeep,
    #[error("a loop's body is too long for BPF's jumps")]
    JumpTooFar,
    #[error("a probe needs more than the million instructions that BPF allows")]
    TooLong,
    #[error("a probe's values take {0} bytes, which is more than BPF can hold")]
    TooLarge(u64),
    #[error("this kernel's BPF can't loop over a map (Linux 5.13 and later can)")]
    NoForEach,
}
