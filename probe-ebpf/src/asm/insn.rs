//! The instructions of eBPF that bprobe uses, and how they read in a listing.

use std::fmt;

use probe_common::plan::Width;

use crate::maps::MapId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rustfmt::skip]
pub(crate) enum Reg {
    R0, R1, R2, R3, R4, R5, R6, R7, R8, R9,
    /// The read-only frame pointer.
    R10,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Reg(Reg),
    /// Sign-extended to 64 bits.
    Imm(i32),
}

impl From<Reg> for Operand {
    fn from(reg: Reg) -> Self {
        Self::Reg(reg)
    }
}

impl From<i32> for Operand {
    fn from(value: i32) -> Self {
        Self::Imm(value)
    }
}

/// A 64-bit operation. The values are the opcodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alu {
    Add = 0x00,
    Sub = 0x10,
    Mul = 0x20,
    Div = 0x30,
    Or = 0x40,
    And = 0x50,
    Shl = 0x60,
    Shr = 0x70,
    Rem = 0x90,
    Xor = 0xa0,
    Mov = 0xb0,
    SignedShr = 0xc0,
}

/// A comparison of 64-bit values. The values are the opcodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cond {
    Eq = 0x10,
    Gt = 0x20,
    Ge = 0x30,
    Ne = 0x50,
    SignedGt = 0x60,
    SignedGe = 0x70,
    Lt = 0xa0,
    Le = 0xb0,
    SignedLt = 0xc0,
    SignedLe = 0xd0,
}

impl Cond {
    pub(crate) fn negated(self) -> Self {
        match self {
            Self::Eq => Self::Ne,
            Self::Ne => Self::Eq,
            Self::Gt => Self::Le,
            Self::Le => Self::Gt,
            Self::Ge => Self::Lt,
            Self::Lt => Self::Ge,
            Self::SignedGt => Self::SignedLe,
            Self::SignedLe => Self::SignedGt,
            Self::SignedGe => Self::SignedLt,
            Self::SignedLt => Self::SignedGe,
        }
    }
}

/// The kernel's helper functions, by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Helper {
    MapLookupElem = 1,
    MapUpdateElem = 2,
    MapDeleteElem = 3,
    KtimeGetNs = 5,
    GetPrandomU32 = 7,
    GetSmpProcessorId = 8,
    TailCall = 12,
    GetCurrentPidTgid = 14,
    GetCurrentUidGid = 15,
    GetCurrentComm = 16,
    GetCurrentTask = 35,
    CurrentTaskUnderCgroup = 37,
    GetStack = 67,
    GetCurrentCgroupId = 80,
    SendSignal = 109,
    ProbeReadUser = 112,
    ProbeReadKernel = 113,
    ProbeReadUserStr = 114,
    ProbeReadKernelStr = 115,
    SendSignalThread = 117,
    GetNsCurrentPidTgid = 120,
    GetCurrentAncestorCgroupId = 123,
    RingbufOutput = 130,
    RingbufReserve = 131,
    RingbufSubmit = 132,
    CopyFromUser = 148,
    ThisCpuPtr = 154,
    GetCurrentTaskBtf = 158,
    ForEachMapElem = 164,
    GetFuncIp = 173,
    GetAttachCookie = 174,
    TaskPtRegs = 175,
    FindVma = 180,
    Loop = 181,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Label(pub(super) u32);

/// An address that one instruction can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Near(pub(crate) Reg, pub(crate) i16);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Insn {
    Alu(Alu, Reg, Operand),
    Negate(Reg),
    /// Clears the upper half.
    Low32(Reg),
    /// Reverses the low bytes, and clears the rest.
    Swap(Reg, Width),
    Wide(Reg, u64),
    Map(Reg, MapId),
    /// The address of a byte of [`MapId::Control`].
    Control(Reg, u32),
    /// The address of a variable of the kernel, by its id in BTF.
    KernelVariable(Reg, u32),
    /// The address of a callback.
    Function(Reg, Label),
    Load(Width, Reg, Near),
    Store(Width, Near, Operand),
    AtomicAdd(Near, Reg),
    /// The same, with the word's old value left in the register. Only this one is a memory barrier.
    FetchAdd(Near, Reg),
    /// Stores the register if the word equals `r0`. Leaves the word's old value in `r0`.
    CompareExchange(Near, Reg),
    Jump(Label),
    Branch(Cond, Reg, Operand, Label),
    Call(Helper),
    /// Calls a global function, which takes two numbers and gives one.
    CallFunction(Label),
    Exit,

    // These take no room in the program.
    Label(Label),
    Note(String),
    /// The next helper reads so many bytes of the stack, from this offset on.
    ReadsStack(i16, u16),
    /// The next helper writes them.
    WritesStack(i16, u16),
    /// Where to zero the stack slots that would otherwise be read before they are written.
    PrepareStack,
}

impl Insn {
    /// How many 8-byte slots it takes.
    pub(super) fn slots(&self) -> usize {
        match self {
            Self::Wide(..)
            | Self::Map(..)
            | Self::Control(..)
            | Self::KernelVariable(..)
            | Self::Function(..) => 2,
            Self::Label(_)
            | Self::Note(_)
            | Self::ReadsStack(..)
            | Self::WritesStack(..)
            | Self::PrepareStack => 0,
            _ => 1,
        }
    }

    pub(super) fn target(&self) -> Option<Label> {
        match self {
            Self::Jump(label) | Self::Branch(.., label) => Some(*label),
            _ => None,
        }
    }

    /// The function that it calls, or whose address it takes.
    pub(super) fn function(&self) -> Option<Label> {
        match self {
            Self::Function(_, label) | Self::CallFunction(label) => Some(*label),
            _ => None,
        }
    }

    pub(super) fn retarget(&mut self, to: Label) {
        if let Self::Jump(label) | Self::Branch(.., label) = self {
            *label = to;
        }
    }

    pub(super) fn falls_through(&self) -> bool {
        !matches!(self, Self::Jump(_) | Self::Exit)
    }
}

impl fmt::Display for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{}", *self as u8)
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reg(reg) => reg.fmt(f),
            Self::Imm(value) => value.fmt(f),
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "L{}", self.0)
    }
}

impl fmt::Display for Near {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.0, if self.1 < 0 { '-' } else { '+' }, self.1.unsigned_abs())
    }
}

impl fmt::Display for Alu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Add => "+=",
            Self::Sub => "-=",
            Self::Mul => "*=",
            Self::Div => "/=",
            Self::Or => "|=",
            Self::And => "&=",
            Self::Shl => "<<=",
            Self::Shr => ">>=",
            Self::Rem => "%=",
            Self::Xor => "^=",
            Self::Mov => "=",
            Self::SignedShr => "s>>=",
        })
    }
}

impl fmt::Display for Cond {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Eq => "==",
            Self::Ne => "!=",
            Self::Gt => ">",
            Self::Ge => ">=",
            Self::Lt => "<",
            Self::Le => "<=",
            Self::SignedGt => "s>",
            Self::SignedGe => "s>=",
            Self::SignedLt => "s<",
            Self::SignedLe => "s<=",
        })
    }
}

impl fmt::Display for Helper {
    /// The kernel's name, such as `bpf_map_lookup_elem`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bpf")?;
        format!("{self:?}").chars().try_for_each(|letter| {
            let gap = if letter.is_ascii_uppercase() { "_" } else { "" };
            write!(f, "{gap}{}", letter.to_ascii_lowercase())
        })
    }
}

impl fmt::Display for Insn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Alu(op, to, from) => write!(f, "{to} {op} {from}"),
            Self::Negate(reg) => write!(f, "{reg} = -{reg}"),
            Self::Low32(reg) => write!(f, "{reg} = (u32){reg}"),
            Self::Swap(reg, width) => write!(f, "{reg} = be{} {reg}", width.bits()),
            Self::Wide(reg, value) => write!(f, "{reg} = {value:#x}"),
            Self::Map(reg, map) => write!(f, "{reg} = map[{map}]"),
            Self::Control(reg, offset) => write!(f, "{reg} = &control[{offset}]"),
            Self::KernelVariable(reg, id) => write!(f, "{reg} = &kernel[{id}]"),
            Self::Function(reg, label) => write!(f, "{reg} = &{label}"),
            Self::Load(width, to, at) => write!(f, "{to} = *(u{} *)({at})", width.bits()),
            Self::Store(width, at, from) => write!(f, "*(u{} *)({at}) = {from}", width.bits()),
            Self::AtomicAdd(at, from) => write!(f, "lock *(u64 *)({at}) += {from}"),
            Self::FetchAdd(at, from) => write!(f, "{from} = atomic_fetch_add({at}, {from})"),
            Self::CompareExchange(at, from) => write!(f, "r0 = cmpxchg({at}, r0, {from})"),
            Self::Jump(label) => write!(f, "goto {label}"),
            Self::Branch(cond, a, b, label) => write!(f, "if {a} {cond} {b} goto {label}"),
            Self::Call(helper) => write!(f, "call {helper}"),
            Self::CallFunction(label) => write!(f, "call {label}"),
            Self::Exit => f.write_str("exit"),
            Self::Label(label) => write!(f, "{label}:"),
            Self::Note(text) => write!(f, "; {}", text.replace(char::is_control, " ")),
            Self::ReadsStack(..) | Self::WritesStack(..) | Self::PrepareStack => Ok(()),
        }
    }
}
