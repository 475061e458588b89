//! Rewrites a handler whose probe is on another instruction than it was written for.
//!
//! A [`Shift`] describes the instructions between the two. If the probe is on a `push rbp` and the
//! handler is for the next instruction, `sp` becomes `sp - 8`, and the pushed word is absent.

use probe_binary::arch::Shift;
use probe_common::Status;
use probe_common::plan::{
    BinaryOp, Context, Expr, Handler, HandlerBuilder, NodeMut, Space, Stmt, UnaryOp, Width,
};

struct Rewriter<'a> {
    shift: &'a Shift,
    builder: &'a mut HandlerBuilder,
    /// Some value may be absent at the probe that is there at the handler's place.
    has_lost: bool,
}

/// The same handler, in terms of the state at the probe. What can't be known there is absent.
pub(crate) fn shifted(body: Vec<Stmt>, shift: &Shift, builder: &mut HandlerBuilder) -> Vec<Stmt> {
    Rewriter { shift, builder, has_lost: false }.handler(body)
}

/// The same for several shifts in turn. `None` unless the handler then gives the very same values.
pub(crate) fn shifted_exactly(handler: &Handler, shifts: &[Shift]) -> Option<Handler> {
    let (mut builder, mut body) = (HandlerBuilder::reopening(handler), handler.body.clone());
    for shift in shifts {
        let mut rewriter = Rewriter { shift, builder: &mut builder, has_lost: false };
        body = Some(rewriter.handler(body)).filter(|_| !rewriter.has_lost)?;
    }
    Some(builder.finish(body).0)
}

impl Rewriter<'_> {
    fn handler(&mut self, mut body: Vec<Stmt>) -> Vec<Stmt> {
        self.block(&mut body);
        let skip = |guard: Expr| Stmt::when(guard.is_zero(), vec![Stmt::Return]);
        self.shift.guard.clone().map(skip).into_iter().chain(body).collect()
    }

    fn block(&mut self, body: &mut [Stmt]) {
        body.iter_mut().for_each(|stmt| self.stmt(stmt));
    }

    fn stmt(&mut self, stmt: &mut Stmt) {
        if let Stmt::Poke(place, Width::W8 | Width::W16 | Width::W32, value @ Expr::Register(_)) =
            stmt
            && place.index.is_none()
        {
            return self.low_half(value);
        }
        stmt.change_parts(&mut |part| match part {
            NodeMut::Stmt(inner) => self.stmt(inner),
            NodeMut::Expr(expr) => self.expr(expr),
        });
        if let Stmt::Read { to, space, address, .. } | Stmt::ReadString { to, space, address, .. } =
            stmt
        {
            self.avoid_stores(*space, address, to.len);
        }
    }

    fn expr(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Register(register) => *expr = self.noted(self.shift.register(*register)),
            Expr::Context(Context::Call) => *expr = self.noted(self.shift.call()),
            Expr::Unary(UnaryOp::ZeroExtend(..=32) | UnaryOp::SignExtend(..=32), inner) => {
                self.low_half(inner);
            }
            Expr::Block(body, value) => {
                self.block(body);
                self.expr(value);
            }
            Expr::Load { space, width, address } => {
                self.expr(address);
                self.avoid_stores(*space, address, width.bytes());
            }
            // Constants are folded, so that an address stays a base and an offset.
            Expr::Binary(BinaryOp::Add, base, offset) if let Expr::Const(offset) = **offset => {
                self.expr(base);
                *expr = std::mem::replace(&mut **base, Expr::Const(0)).plus(offset);
            }
            _ => expr.change_operands(&mut |operand| self.expr(operand)),
        }
    }

    /// For an expression of which only the low 32 bits count.
    fn low_half(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Register(register) => *expr = self.noted(self.shift.low_half(*register)),
            _ => self.expr(expr),
        }
    }

    fn noted(&mut self, value: Expr) -> Expr {
        self.has_lost |= matches!(value, Expr::Absent(_));
        value
    }

    /// Makes an address absent where `len` bytes from it overlap what the skipped instructions write.
    fn avoid_stores(&mut self, space: Space, address: &mut Expr, len: u32) {
        let may_overlap = |(start, size): &&(Expr, u64)| {
            space != Space::Kernel && !Shift::are_apart((start, *size), (address, len.into()))
        };
        for (start, size) in Vec::from_iter(self.shift.stores.iter().filter(may_overlap)) {
            self.has_lost = true;
            let last = u64::from(len).saturating_sub(1);
            *address = self.builder.with(address.clone(), |_, address| {
                let distance = address.clone().plus(last).binary(BinaryOp::Sub, start.clone());
                let overlaps = distance.with_const(BinaryOp::Lt { signed: false }, size + last);
                overlaps.select(Expr::Absent(Status::Unsupported), address)
            });
        }
    }
}
