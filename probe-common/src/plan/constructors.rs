//! Making handlers. The constructors fold what is already known, so that plans stay small.

use super::{
    BinaryOp, BufferId, BufferRange, Context, Counter, Expr, Handler, LocalId, Node, Place, Space,
    Stmt, UnaryOp, Width,
};
use crate::Status;
use crate::record::UNKNOWN;

/// Hands out a handler's locals and buffers, and its site's constants.
#[derive(Clone, Debug, Default)]
pub struct HandlerBuilder {
    locals: u32,
    buffers: Vec<u32>,
    constants: Vec<u64>,
}

impl HandlerBuilder {
    /// One that goes on with a finished handler, whose site keeps its constants.
    pub fn reopening(handler: &Handler) -> Self {
        Self { locals: handler.locals, buffers: handler.buffers.clone(), constants: Vec::new() }
    }

    pub fn local(&mut self) -> LocalId {
        self.locals += 1;
        LocalId(self.locals - 1)
    }

    pub fn locals<const N: usize>(&mut self) -> [LocalId; N] {
        std::array::from_fn(|_| self.local())
    }

    /// A new buffer, as a span of the size asked for.
    pub fn buffer(&mut self, size: u32) -> BufferRange {
        let buffer = BufferId::new(self.buffers.len());
        self.buffers.push(0);
        self.extend(buffer, size, 1)
    }

    /// Makes room at a buffer's end.
    pub fn extend(&mut self, buffer: BufferId, len: u32, align: u32) -> BufferRange {
        let size = &mut self.buffers[buffer.index()];
        let offset = size.checked_next_multiple_of(align).unwrap_or(u32::MAX);
        *size = offset.saturating_add(len);
        BufferRange { buffer, offset, len }
    }

    pub fn size(&self, buffer: BufferId) -> u32 {
        self.buffers[buffer.index()]
    }

    /// A number that differs between sites whose code is otherwise the same.
    pub fn site_constant(&mut self, value: u64) -> Expr {
        self.constants.push(value);
        Expr::SiteConstant(self.constants.len() as u32 - 1)
    }

    /// Evaluates `value` once, as part of `body`, and gives a cheap way to use it again.
    pub fn keep(&mut self, value: Expr, body: &mut Vec<Stmt>) -> Expr {
        if matches!(value, Expr::Const(_) | Expr::SiteConstant(_)) {
            return value;
        }
        let local = self.local();
        body.push(Stmt::Set(local, value));
        Expr::Local(local)
    }

    /// An expression that uses `value` several times, and evaluates it once.
    pub fn with(&mut self, value: Expr, make: impl FnOnce(&mut Self, Expr) -> Expr) -> Expr {
        let mut body = Vec::new();
        let kept = self.keep(value, &mut body);
        make(self, kept).after(body)
    }

    /// The handler, and the constants of its site.
    pub fn finish(self, body: Vec<Stmt>) -> (Handler, Vec<u64>) {
        let buffers = self.buffers.iter().map(|size| size.saturating_add(7).max(8) & !7).collect();
        (Handler { locals: self.locals, buffers, body }, self.constants)
    }
}

impl BufferRange {
    pub fn part(self, offset: u32, len: u32) -> Self {
        Self { buffer: self.buffer, offset: self.offset + offset, len }
    }

    pub fn at(self, offset: u32) -> Place {
        Place { buffer: self.buffer, offset: self.offset + offset, index: None }
    }

    pub fn indexed(self, offset: u32, index: Expr) -> Place {
        Place { index: Some(Box::new(index)), ..self.at(offset) }
    }

    pub fn peek(self, offset: u32, width: Width) -> Expr {
        Expr::Peek(self.at(offset), width)
    }

    pub fn poke(self, offset: u32, width: Width, value: Expr) -> Stmt {
        Stmt::Poke(self.at(offset), width, value)
    }

    /// Writes a pid or the like: [`UNKNOWN`] where it is absent, or none is given.
    pub fn poke_id(self, offset: u32, width: Width, id: Option<Context>) -> Stmt {
        let unknown = self.poke(offset, width, Expr::Const(UNKNOWN.into()));
        let Some(id) = id else { return unknown };
        Stmt::or_else(vec![self.poke(offset, width, Expr::Context(id))], vec![unknown])
    }
}

impl Handler {
    /// The most [`Self::weight`] that one program should have. It keeps far from the verifier's limits.
    pub const MOST_WEIGHT: usize = 8000;

    /// A rough measure of the verifier's work on it, which goes through each turn of a loop.
    pub fn weight(&self) -> usize {
        /// What surrounds each handler, counted in nodes.
        const OVERHEAD: usize = 20;
        let mut weight = OVERHEAD;
        self.walk(&mut |node| {
            weight = weight.saturating_add(match node {
                Node::Stmt(stmt @ Stmt::Loop { limit, .. }) => stmt.node_count() * *limit as usize,
                Node::Stmt(Stmt::ForEach { .. }) => Self::MOST_WEIGHT,
                _ => 1,
            });
        });
        weight
    }

    /// Whether it belongs to a site that the user sees. In such a handler, an absence that nothing
    /// catches is a bug, and counts as [`Counter::Unexplained`].
    pub fn counts_hits(&self) -> bool {
        self.any(|node| matches!(node, Node::Stmt(Stmt::Count(Counter::Hits))))
    }
}

impl Stmt {
    pub fn when(condition: Expr, then: Vec<Self>) -> Self {
        Self::If { condition, then, otherwise: Vec::new() }
    }

    /// Ends the handler unless `condition` holds. A hit for which it has no value counts as undecided.
    pub fn filter(what: String, condition: Expr) -> Self {
        let body = vec![Self::when(condition.is_zero(), vec![Self::Return])];
        let absent = vec![Self::Count(super::Counter::Undecided), Self::Return];
        Self::Try { what, body, status: None, absent }
    }

    pub fn fail(status: Status) -> Self {
        Self::Check(Expr::Absent(status))
    }

    /// Is absent for that reason unless the condition holds.
    pub fn require(condition: Expr, status: Status) -> Self {
        match condition {
            Expr::Const(0) => Self::fail(status),
            Expr::Const(_) | Expr::Absent(_) => Self::Check(condition),
            _ => Self::when(condition.is_zero(), vec![Self::fail(status)]),
        }
    }

    /// Runs `absent` where a value in `body` is absent, whatever the reason.
    pub fn or_else(body: Vec<Self>, absent: Vec<Self>) -> Self {
        Self::Try { what: String::new(), body, status: None, absent }
    }
}

impl From<Result<u64, Status>> for Expr {
    fn from(result: Result<u64, Status>) -> Self {
        result.map_or_else(Self::Absent, Self::Const)
    }
}

impl Expr {
    pub fn as_const(&self) -> Option<u64> {
        match self {
            Self::Const(value) => Some(*value),
            _ => None,
        }
    }

    /// Splits off the constant that is added last. A constant alone has no base.
    pub fn base_and_offset(&self) -> (Option<&Self>, u64) {
        match self {
            Self::Const(offset) => (None, *offset),
            Self::Binary(BinaryOp::Add, base, offset) if let Self::Const(offset) = **offset => {
                (Some(base), offset)
            }
            base => (Some(base), 0),
        }
    }

    pub fn load(space: Space, width: Width, address: Self) -> Self {
        match address {
            Self::Absent(_) => address,
            _ => Self::Load { space, width, address: Box::new(address) },
        }
    }

    #[must_use]
    pub fn unary(self, op: UnaryOp) -> Self {
        match (op, &self) {
            (_, Self::Const(value)) => op.apply(*value).into(),
            (_, Self::Absent(_)) => self,
            (UnaryOp::ZeroExtend(bits), _) if self.unsigned_bits() <= bits => self,
            (UnaryOp::SignExtend(bits), _) if self.unsigned_bits() < bits => self,
            (UnaryOp::SignExtend(bits), Self::Unary(UnaryOp::SignExtend(had), _))
                if *had <= bits =>
            {
                self
            }
            _ => Self::Unary(op, Box::new(self)),
        }
    }

    #[must_use]
    pub fn binary(self, op: BinaryOp, other: Self) -> Self {
        use BinaryOp::{Add, Mul, Or, Shl, Shr, Sub, Xor};
        match (op, self, other) {
            (_, Self::Const(a), Self::Const(b)) => op.apply(a, b).into(),
            (_, Self::Absent(status), _) | (_, _, Self::Absent(status)) => Self::Absent(status),
            (Add | Sub | Or | Xor | Shl | Shr { .. }, a, Self::Const(0))
            | (Mul, a, Self::Const(1)) => a,
            (Sub, a, Self::Const(b)) => a.plus(b.wrapping_neg()),
            (Add | Mul | Or, a @ Self::Const(_), b) => b.binary(op, a),
            (Add, Self::Binary(Add, a, inner), b @ Self::Const(_))
                if inner.as_const().is_some() =>
            {
                a.binary(Add, inner.binary(Add, b))
            }
            (_, a, b) => Self::Binary(op, Box::new(a), Box::new(b)),
        }
    }

    #[must_use]
    pub fn with_const(self, op: BinaryOp, value: u64) -> Self {
        self.binary(op, Self::Const(value))
    }

    #[must_use]
    pub fn plus(self, offset: u64) -> Self {
        self.with_const(BinaryOp::Add, offset)
    }

    /// Keeps the low bits, as an integer of that size and sign.
    #[must_use]
    pub fn extend(self, bits: u8, signed: bool) -> Self {
        match (bits, signed) {
            (64.., _) | (0, _) => self,
            (_, true) => self.unary(UnaryOp::SignExtend(bits)),
            (_, false) => self.unary(UnaryOp::ZeroExtend(bits)),
        }
    }

    /// 1 for any value but 0.
    #[must_use]
    pub fn truth(self) -> Self {
        if self.unsigned_bits() <= 1 { self } else { self.with_const(BinaryOp::Ne, 0) }
    }

    #[must_use]
    pub fn is_zero(self) -> Self {
        self.with_const(BinaryOp::Eq, 0)
    }

    #[must_use]
    pub fn select(self, then: Self, otherwise: Self) -> Self {
        match self {
            Self::Const(0) => otherwise,
            Self::Const(_) => then,
            Self::Absent(_) => self,
            _ => Self::Select {
                condition: Box::new(self),
                then: Box::new(then),
                otherwise: Box::new(otherwise),
            },
        }
    }

    /// C's `&&`.
    #[must_use]
    pub fn and_then(self, other: Self) -> Self {
        self.select(other.truth(), Self::Const(0))
    }

    /// C's `||`.
    #[must_use]
    pub fn or_else(self, other: Self) -> Self {
        self.select(Self::Const(1), other.truth())
    }

    /// This value, once `body` has run.
    #[must_use]
    pub fn after(self, body: Vec<Stmt>) -> Self {
        if let Some(status) = certain_absence(&body) {
            return Self::Absent(status);
        }
        if body.is_empty() { self } else { Self::Block(body, Box::new(self)) }
    }

    /// A number of low bits that surely holds the whole value.
    fn unsigned_bits(&self) -> u8 {
        match self {
            Self::Const(value) => (64 - value.leading_zeros()) as u8,
            Self::Load { width, .. }
            | Self::Peek(_, width)
            | Self::Unary(UnaryOp::SwapBytes(width), _) => width.bits(),
            Self::Unary(UnaryOp::ZeroExtend(bits), _) => *bits,
            Self::Binary(op, ..) if op.is_comparison() => 1,
            Self::Select { then, otherwise, .. } => {
                then.unsigned_bits().max(otherwise.unsigned_bits())
            }
            _ => 64,
        }
    }
}

/// The status with which `body` is sure to be abandoned, if it has no other effect before.
fn certain_absence(body: &[Stmt]) -> Option<Status> {
    body.iter().take_while(|stmt| matches!(stmt, Stmt::Set(..) | Stmt::Check(_))).find_map(|stmt| {
        match stmt {
            Stmt::Set(_, Expr::Absent(status)) | Stmt::Check(Expr::Absent(status)) => Some(*status),
            _ => None,
        }
    })
}
