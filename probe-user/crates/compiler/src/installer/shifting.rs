//! Rewrites a handler whose probe is on a neighbour of the instruction that it was written for.
//!
//! A [`Shift`] describes the instruction between the two. If the probe is on a `push rbp` and the
//! handler is for the next instruction, `sp` becomes `sp - 8`, and the pushed word is absent.

use probe_binary::arch::Shift;
use probe_common::Status;
use probe_common::plan::{BinaryOp, Context, Expr, HandlerBuilder, NodeMut, Stmt};

struct Rewriter<'a> {
    shift: &'a Shift,
    builder: &'a mut HandlerBuilder,
}

/// The same handler, in terms of the state at the probe. What can't be known there is absent.
pub(crate) fn shifted(
    mut body: Vec<Stmt>,
    shift: &Shift,
    builder: &mut HandlerBuilder,
) -> Vec<Stmt> {
    Rewriter { shift, builder }.block(&mut body);
    let guard = shift.guard.clone().map(|guard| Stmt::when(guard.is_zero(), vec![Stmt::Return]));
    guard.into_iter().chain(body).collect()
}

impl Rewriter<'_> {
    fn block(&mut self, body: &mut [Stmt]) {
        body.iter_mut().for_each(|stmt| self.stmt(stmt));
    }

    fn stmt(&mut self, stmt: &mut Stmt) {
        stmt.change_parts(&mut |part| match part {
            NodeMut::Stmt(inner) => self.stmt(inner),
            NodeMut::Expr(expr) => self.expr(expr),
        });
        if let Stmt::Read { to, address, .. } | Stmt::ReadString { to, address, .. } = stmt {
            self.avoid_stores(address, to.len);
        }
    }

    fn expr(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Register(register) => *expr = self.shift.register(*register),
            Expr::Context(Context::Call) => *expr = self.shift.call(),
            Expr::Block(body, value) => {
                self.block(body);
                self.expr(value);
            }
            Expr::Load { width, address, .. } => {
                self.expr(address);
                self.avoid_stores(address, width.bytes());
            }
            _ => expr.change_operands(&mut |operand| self.expr(operand)),
        }
    }

    /// Makes an address absent where `len` bytes from it overlap what the skipped instruction writes.
    fn avoid_stores(&mut self, address: &mut Expr, len: u32) {
        for (start, size) in &self.shift.stores {
            let last = u64::from(len).saturating_sub(1);
            *address = self.builder.with(address.clone(), |_, address| {
                let distance = address.clone().plus(last).binary(BinaryOp::Sub, start.clone());
                let overlaps = distance.with_const(BinaryOp::Lt { signed: false }, size + last);
                overlaps.select(Expr::Absent(Status::Unsupported), address)
            });
        }
    }
}
