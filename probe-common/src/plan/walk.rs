//! Visiting every statement and expression of a handler.

use super::{Expr, Handler, Stmt};

#[derive(Clone, Copy, Debug)]
pub enum Node<'a> {
    Stmt(&'a Stmt),
    Expr(&'a Expr),
}

impl Handler {
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(Node<'a>)) {
        walk_all(&self.body, visit);
    }

    pub fn any(&self, test: impl Fn(Node<'_>) -> bool) -> bool {
        let mut found = false;
        self.walk(&mut |node| found |= test(node));
        found
    }
}

fn walk_all<'a>(body: &'a [Stmt], visit: &mut impl FnMut(Node<'a>)) {
    for stmt in body {
        stmt.walk(visit);
    }
}

impl Stmt {
    /// This statement and all within it.
    pub fn node_count(&self) -> usize {
        let mut count = 0;
        self.walk(&mut |_| count += 1);
        count
    }

    /// Visits this statement, then all within it, in the order of evaluation.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(Node<'a>)) {
        visit(Node::Stmt(self));
        match self {
            Self::Set(_, value) | Self::Check(value) | Self::ReadString { address: value, .. } => {
                value.walk(visit);
            }
            Self::Poke(place, _, value) => {
                value.walk(visit);
                place.index.iter().for_each(|index| index.walk(visit));
            }
            Self::Read { address, length, .. } => {
                address.walk(visit);
                length.iter().for_each(|length| length.walk(visit));
            }
            Self::Emit { length, .. } => length.iter().for_each(|length| length.walk(visit)),
            Self::If { condition, then, otherwise } => {
                condition.walk(visit);
                walk_all(then, visit);
                walk_all(otherwise, visit);
            }
            Self::Loop { count, body, .. } => {
                count.walk(visit);
                walk_all(body, visit);
            }
            Self::ForEach { body, .. } => walk_all(body, visit),
            Self::Try { body, absent, .. } => {
                walk_all(body, visit);
                walk_all(absent, visit);
            }
            Self::Accumulate { updates, .. } => {
                for update in updates {
                    update.cell.walk(visit);
                    update.value.walk(visit);
                }
            }
            Self::Clear(_)
            | Self::Fill(..)
            | Self::Copy { .. }
            | Self::Comm(_)
            | Self::Stack { .. }
            | Self::UserState { .. }
            | Self::Break
            | Self::Continue
            | Self::Return
            | Self::Count(_)
            | Self::Uncount(_)
            | Self::Lookup { .. }
            | Self::Store { .. }
            | Self::Delete { .. }
            | Self::Tally(..) => {}
        }
    }
}

impl Expr {
    /// This expression and all within it.
    pub fn node_count(&self) -> usize {
        let mut count = 0;
        self.walk(&mut |_| count += 1);
        count
    }

    /// Visits this expression, then all within it, in the order of evaluation.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(Node<'a>)) {
        visit(Node::Expr(self));
        match self {
            Self::Load { address: inner, .. } | Self::Unary(_, inner) => inner.walk(visit),
            Self::Peek(place, _) => place.index.iter().for_each(|index| index.walk(visit)),
            Self::Binary(_, a, b) => {
                a.walk(visit);
                b.walk(visit);
            }
            Self::Select { condition, then, otherwise } => {
                condition.walk(visit);
                then.walk(visit);
                otherwise.walk(visit);
            }
            Self::Block(body, value) => {
                walk_all(body, visit);
                value.walk(visit);
            }
            Self::Const(_)
            | Self::Absent(_)
            | Self::Local(_)
            | Self::SiteConstant(_)
            | Self::Anchor(_)
            | Self::Register(_)
            | Self::Context(_) => {}
        }
    }
}
