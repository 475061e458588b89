//! Expressions: 64-bit words, or a [`Status`] in their place.
//!
//! Absence works like an exception. It abandons the expression and the statements around it, up
//! to the innermost [`Stmt::Try`]. Operands are evaluated left to right.

use super::{AnchorId, BufferId, LocalId, Stmt};
use crate::Status;
use crate::arch::Register;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    Const(u64),
    Absent(Status),
    /// It has been set on every path that leads here.
    Local(LocalId),
    /// An entry of [`super::Site::constants`].
    SiteConstant(u32),
    Anchor(AnchorId),
    /// `unsupported` where the trigger has no such register.
    Register(Register),
    /// `unsupported` where the back end can't know it.
    Context(Context),
    /// Zero-extended. `fault` if the memory can't be read.
    Load {
        space: Space,
        width: Width,
        address: Box<Expr>,
    },
    /// Reads one of the handler's buffers, zero-extended.
    Peek(Place, Width),
    Unary(UnaryOp, Box<Expr>),
    Binary(BinaryOp, Box<Expr>, Box<Expr>),
    /// Evaluates only the arm that is chosen. Any condition but 0 is true.
    Select {
        condition: Box<Expr>,
        then: Box<Expr>,
        otherwise: Box<Expr>,
    },
    /// Runs the statements first.
    Block(Vec<Stmt>, Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Width {
    W8 = 1,
    W16 = 2,
    W32 = 4,
    W64 = 8,
}

impl Width {
    pub const ALL: [Self; 4] = [Self::W8, Self::W16, Self::W32, Self::W64];

    pub fn from_bytes(bytes: u64) -> Option<Self> {
        Self::ALL.into_iter().find(|width| u64::from(width.bytes()) == bytes)
    }

    pub fn bytes(self) -> u32 {
        self as u32
    }

    pub fn bits(self) -> u8 {
        self as u8 * 8
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Space {
    User,
    Kernel,
    /// The address tells which: a pointer in the kernel may be to either.
    Either,
    /// The trigger's own record. Addresses are offsets into it.
    Record,
    /// The address is an offset into each CPU's own memory. A read there is `unsupported`.
    PerCpu,
}

impl Space {
    /// A cast overrules what a pointer's old type implied, but an offset stays out of user memory.
    pub fn after_cast(self) -> Self {
        match self {
            Self::PerCpu => Self::Kernel,
            Self::Kernel => Self::Either,
            other => other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Context {
    /// CLOCK_MONOTONIC, in nanoseconds.
    Time,
    Cpu,
    /// In bprobe's pid namespace.
    Pid,
    /// In bprobe's pid namespace.
    Tid,
    Uid,
    Gid,
    /// The id of the task's cgroup v2.
    Cgroup,
    /// The address of the kernel's `current`.
    Task,
    /// Tells the running thread from every other that lives, idle tasks too. Never absent.
    Thread,
    /// Tells a call from the thread's other calls under way. It is the same at the call's
    /// `Entry` and `Return`, and at an `Instruction` that has the entry's stack pointer.
    Call,
    /// The base of the user thread's thread-local storage, as the kernel last saw it.
    ThreadPointer,
    /// Where the user thread has its list of robust futexes; see set_robust_list(2).
    RobustList,
    /// The first byte that the debug register of a watchpoint's hit covers.
    WatchedAddress,
    /// 0 in a task's own work, 1 in a soft interrupt and 2 in a hard one. A timer has the level
    /// of the code that it interrupts.
    InterruptLevel,
    /// 32 random bits.
    Random,
}

/// A position in a buffer. It need not be aligned. Past the buffer's end it is `undefined`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub buffer: BufferId,
    pub offset: u32,
    /// More bytes to add, known only at run time.
    pub index: Option<Box<Expr>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    Negate,
    Complement,
    /// Keeps so many low bits (1 to 63).
    ZeroExtend(u8),
    /// Keeps so many low bits (1 to 63), and repeats the highest of them.
    SignExtend(u8),
    /// Reverses the low bytes, and clears the rest.
    SwapBytes(Width),
    /// How many bits it takes to write the value: 0 for 0, 64 with the top bit set.
    BitLength,
    /// The value itself, but `null` if it is 0.
    NonNull,
    /// The value itself. It is probably below this, as an index into an array of known length is:
    /// a back end that must fetch ahead can fetch the whole range.
    LikelyBelow(u32),
}

/// Arithmetic wraps. Comparisons give 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Rounds towards zero; `undefined` for a divisor of 0.
    Div {
        signed: bool,
    },
    /// Takes the dividend's sign; `undefined` for a divisor of 0.
    Rem {
        signed: bool,
    },
    And,
    Or,
    Xor,
    /// The count is taken modulo 64.
    Shl,
    /// The count is taken modulo 64.
    Shr {
        signed: bool,
    },
    Eq,
    Ne,
    Lt {
        signed: bool,
    },
    Le {
        signed: bool,
    },
    Gt {
        signed: bool,
    },
    Ge {
        signed: bool,
    },
}

impl UnaryOp {
    pub fn apply(self, value: u64) -> Result<u64, Status> {
        let spare = |bits: u8| 64u32.saturating_sub(bits.into());
        Ok(match self {
            Self::Negate => value.wrapping_neg(),
            Self::Complement => !value,
            Self::ZeroExtend(bits) => value.wrapping_shl(spare(bits)).wrapping_shr(spare(bits)),
            Self::SignExtend(bits) => {
                let high = value.wrapping_shl(spare(bits)).cast_signed();
                high.wrapping_shr(spare(bits)).cast_unsigned()
            }
            Self::SwapBytes(width) => value.swap_bytes() >> spare(width.bits()),
            Self::BitLength => (64 - value.leading_zeros()).into(),
            Self::NonNull if value == 0 => return Err(Status::Null),
            Self::NonNull | Self::LikelyBelow(_) => value,
        })
    }
}

impl BinaryOp {
    pub fn apply(self, a: u64, b: u64) -> Result<u64, Status> {
        let (sa, sb) = (a.cast_signed(), b.cast_signed());
        let order = |signed| if signed { sa.cmp(&sb) } else { a.cmp(&b) };
        Ok(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div { .. } | Self::Rem { .. } if b == 0 => return Err(Status::Undefined),
            Self::Div { signed: true } => sa.wrapping_div(sb).cast_unsigned(),
            Self::Div { signed: false } => a / b,
            Self::Rem { signed: true } => sa.wrapping_rem(sb).cast_unsigned(),
            Self::Rem { signed: false } => a % b,
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Shl => a << (b % 64),
            Self::Shr { signed: true } => (sa >> (b % 64)).cast_unsigned(),
            Self::Shr { signed: false } => a >> (b % 64),
            Self::Eq => (a == b).into(),
            Self::Ne => (a != b).into(),
            Self::Lt { signed } => order(signed).is_lt().into(),
            Self::Le { signed } => order(signed).is_le().into(),
            Self::Gt { signed } => order(signed).is_gt().into(),
            Self::Ge { signed } => order(signed).is_ge().into(),
        })
    }

    pub fn is_comparison(self) -> bool {
        use BinaryOp::{Eq, Ge, Gt, Le, Lt, Ne};
        matches!(self, Eq | Ne | Lt { .. } | Le { .. } | Gt { .. } | Ge { .. })
    }
}
