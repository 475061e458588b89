//! Keeps the values that a filter has read in locals. That saves a second read, and a hit shows
//! exactly the values that passed the filter.

use std::collections::HashMap;
use std::mem;

use probe_common::plan::{BinaryOp, Context, Expr, Handler, LocalId, Node, Stmt};

use super::new_local;

struct Keeper<'a> {
    locals: &'a mut u32,
    /// How often each load stands in the handler.
    uses: HashMap<Expr, u32>,
    kept: HashMap<Expr, LocalId>,
}

/// The filters are among the statements before `passed`.
pub(super) fn keep_values(handler: &mut Handler, passed: usize) {
    let mut uses = HashMap::new();
    handler.walk(&mut |node| match node {
        Node::Expr(load @ Expr::Load { .. }) if is_steady(load) => {
            *uses.entry(load.clone()).or_default() += 1;
        }
        _ => {}
    });
    let first_local = handler.locals;
    let mut keeper = Keeper { locals: &mut handler.locals, uses, kept: HashMap::new() };
    for (position, stmt) in handler.body.iter_mut().enumerate() {
        match condition_of(stmt).filter(|_| position < passed) {
            Some(condition) => keeper.require(condition),
            None => stmt.change_exprs(&mut |expr| keeper.change(expr, false)),
        }
    }
    // The new locals start at 0, or the verifier might reject them as uninitialised: it may not see
    // that a hit which skipped the right side of `&&` goes no further.
    let start =
        (first_local..handler.locals).map(|local| Stmt::Set(LocalId(local), Expr::Const(0)));
    handler.body.splice(..0, start);
}

/// The condition of a statement that ends the handler unless that condition is true.
fn condition_of(stmt: &mut Stmt) -> Option<&mut Expr> {
    match stmt {
        Stmt::Try { body, absent, .. } if absent.last() == Some(&Stmt::Return) => {
            match &mut body[..] {
                [
                    Stmt::If {
                        condition: Expr::Binary(BinaryOp::Eq, condition, zero), then, ..
                    },
                ] if **zero == Expr::Const(0) && *then == [Stmt::Return] => Some(condition),
                _ => None,
            }
        }
        _ => None,
    }
}

/// Whether the expression is invariant in a handler: it uses no local, buffer, clock or random number.
fn is_steady(expr: &Expr) -> bool {
    !Node::Expr(expr).any(|node| match node {
        Node::Expr(Expr::Context(context)) => matches!(context, Context::Time | Context::Random),
        Node::Expr(expr) => matches!(expr, Expr::Local(_) | Expr::Peek(..)),
        Node::Stmt(_) => true,
    })
}

impl Keeper<'_> {
    /// Nothing later runs unless this is true, so both sides of an `&&` have been evaluated.
    fn require(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Select { condition, then, otherwise } if **otherwise == Expr::Const(0) => {
                self.require(condition);
                self.require(then);
            }
            _ => self.change(expr, true),
        }
    }

    /// Replaces repeated loads with locals. A load is saved only with `is_sure`, which says that
    /// `expr` dominates the rest of the handler.
    fn change(&mut self, expr: &mut Expr, is_sure: bool) {
        match expr {
            Expr::Load { .. } if let Some(local) = self.kept.get(expr) => {
                *expr = Expr::Local(*local)
            }
            Expr::Load { .. } if is_sure && self.uses.get(expr).is_some_and(|uses| *uses > 1) => {
                let (original, local) = (expr.clone(), new_local(self.locals));
                expr.change_operands(&mut |address| self.change(address, true));
                let load = mem::replace(expr, Expr::Const(0));
                *expr = Expr::Block(vec![Stmt::Set(local, load)], Box::new(Expr::Local(local)));
                self.kept.insert(original, local);
            }
            Expr::Select { condition, then, otherwise } => {
                self.change(condition, is_sure);
                self.change(then, false);
                self.change(otherwise, false);
            }
            Expr::Block(..) => expr.change_operands(&mut |inner| self.change(inner, false)),
            _ => expr.change_operands(&mut |operand| self.change(operand, is_sure)),
        }
    }
}
