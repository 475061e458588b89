//! Where and when a handler runs.

use std::path::PathBuf;

use super::{HandlerId, Side, WatchedMemory, Watchpoint};
use crate::arch::SyscallId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub trigger: Trigger,
    pub handler: HandlerId,
    /// What [`super::Expr::SiteConstant`] reads. It lets sites share a handler.
    pub constants: Vec<u64>,
    /// The site that the user sees, by its id in the output. A return, say, takes several sites
    /// of the plan. They stand or fall together: when one is refused, none of them may fire.
    pub owner: u32,
    pub scoping: Scoping,
}

/// Whose hits reach a site's handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoping {
    /// Those within the run's scope, and never bprobe's own.
    Scoped,
    /// Like `Scoped`, but a COMMAND does not narrow it.
    BeyondCommand,
    /// Like `BeyondCommand`, and bprobe's own hits count too.
    BeyondCommandWithOwn,
    Everyone,
}

impl Scoping {
    pub fn leaves_out_own(self) -> bool {
        matches!(self, Self::Scoped | Self::BeyondCommand)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Trigger {
    /// The first instruction of an out-of-line function.
    Entry(Code),
    /// A function's return, caught by the kernel's return probe on this, its first instruction.
    /// The registers are those just after the return.
    Return(Code),
    /// Any instruction, just before it runs.
    Instruction(Code),
    /// A user marker, with the file offset of the semaphore to raise while it is traced.
    Marker { code: UserCode, semaphore: Option<u64> },
    /// A kernel tracepoint. [`super::Space::Record`] holds its fields.
    Tracepoint { group: String, name: String },
    /// A kernel tracepoint before it formats. [`super::Space::Record`] holds its arguments, 8 bytes each.
    RawTracepoint { name: String },
    /// The start or the end of one system call. [`super::Space::Record`] holds the fields of the
    /// tracepoint `raw_syscalls:sys_enter` or `sys_exit`, as [`SyscallRecord`] has them.
    Syscall { call: SyscallId, is_exit: bool },
    /// Each object that this BPF iterator of the kernel visits, once, just after the start.
    /// [`super::Space::Record`] holds the iterator's context.
    Iterator { name: String },
    /// A timer on each CPU.
    Timer { period_ns: u64 },
    /// A timer on one CPU.
    Interval { period_ns: u64 },
    /// A counter on each CPU, each time that it has gone up by its period.
    Counter(PerfCounter),
    /// A write to some memory, just after its instruction has run.
    Watch(Box<Watchpoint>),
    /// Once, as soon as the other sites have begun to fire.
    Started,
    /// Once, before any other site fires.
    Begin,
    /// Once, after every other site has stopped.
    End,
}

/// The offsets of the fields of a [`Trigger::Syscall`], which have 8 bytes each.
pub struct SyscallRecord;

impl SyscallRecord {
    pub const NUMBER: u64 = 8;
    /// At the start, six arguments follow the number.
    pub const ARGUMENTS: u64 = 16;
    pub const RESULT: u64 = 16;
}

/// One of perf's generic events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PerfCounter {
    pub name: &'static str,
    /// The `type` and `config` of its `perf_event_attr`.
    pub kind: u32,
    pub config: u64,
    pub period: u64,
}

impl PerfCounter {
    pub const HARDWARE: u32 = 0;
    pub const SOFTWARE: u32 = 1;
    pub const CACHE: u32 = 3;

    /// Whether the kernel counts it, and not the CPU's PMU.
    pub fn is_software(self) -> bool {
        self.kind == Self::SOFTWARE
    }
}

impl Trigger {
    /// Whether perf samples it on each CPU, with the registers of whatever runs there.
    pub fn is_sampled(&self) -> bool {
        matches!(self, Self::Timer { .. } | Self::Counter(_))
    }

    pub fn watches_program(&self) -> bool {
        matches!(self, Self::Watch(it) if matches!(it.memory, WatchedMemory::Program { .. }))
    }

    pub fn in_user_space(&self) -> bool {
        self.user_code().is_some()
    }

    /// Where its code is, if it is a kprobe or a uprobe.
    pub fn side(&self) -> Option<Side> {
        if self.in_user_space() {
            Some(Side::User)
        } else {
            self.kernel_code().map(|_| Side::Kernel)
        }
    }

    pub fn is_return(&self) -> bool {
        matches!(self, Self::Return(_))
    }

    pub fn kernel_code(&self) -> Option<&KernelCode> {
        match self.code()? {
            Code::Kernel(code) => Some(code),
            Code::User(_) => None,
        }
    }

    /// With the file offset of a marker's semaphore.
    pub fn user_code(&self) -> Option<(&UserCode, Option<u64>)> {
        match (self, self.code()) {
            (Self::Marker { code, semaphore }, _) => Some((code, *semaphore)),
            (_, Some(Code::User(code))) => Some((code, None)),
            _ => None,
        }
    }

    pub fn user_code_mut(&mut self) -> Option<&mut UserCode> {
        match self {
            Self::Marker { code, .. }
            | Self::Entry(Code::User(code))
            | Self::Return(Code::User(code))
            | Self::Instruction(Code::User(code)) => Some(code),
            _ => None,
        }
    }

    fn code(&self) -> Option<&Code> {
        match self {
            Self::Entry(code) | Self::Return(code) | Self::Instruction(code) => Some(code),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    Kernel(KernelCode),
    User(UserCode),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelCode {
    /// `None` for vmlinux. It is spelled as the kernel does, and need not be loaded yet.
    pub module: Option<String>,
    pub symbol: String,
    pub offset: u64,
    /// Where another function has the same name: the instruction, as a distance from a symbol
    /// of the same module that is unique, such as `_text`.
    pub unique: Option<(String, u64)>,
}

impl KernelCode {
    /// The `SYMBOL` or `MODULE:SYMBOL`, and the offset, by which the kernel finds exactly this
    /// instruction.
    pub fn place(&self) -> (String, u64) {
        let (symbol, offset) = self.unique.clone().unwrap_or((self.symbol.clone(), self.offset));
        match &self.module {
            Some(module) => (format!("{module}:{symbol}"), offset),
            None => (symbol, offset),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct UserCode {
    /// A path that bprobe can open; for another mount namespace, one under `/proc`.
    pub path: PathBuf,
    /// The device and inode of the file that was read. The path may lead to another by now.
    pub identity: (u64, u64),
    /// The instruction's offset in that file.
    pub offset: u64,
}

/// A kernel address that is known only once the plan attaches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Anchor {
    /// A symbol of vmlinux.
    Symbol(String),
    /// The start of a module's section.
    Section { module: String, name: String },
}

impl Anchor {
    /// The symbol at the start of the kernel's `.text`. Unlike `_text` on arm64, it is in every kallsyms.
    pub const TEXT: &str = "_stext";

    pub fn text() -> Self {
        Self::Symbol(Self::TEXT.into())
    }
}
