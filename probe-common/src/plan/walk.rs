//! Visiting or changing the statements and expressions of a handler, in the order of evaluation.

use super::{Expr, Handler, Place, Stmt, Update};

#[derive(Clone, Copy, Debug)]
pub enum Node<'a> {
    Stmt(&'a Stmt),
    Expr(&'a Expr),
}

pub enum NodeMut<'a> {
    Stmt(&'a mut Stmt),
    Expr(&'a mut Expr),
}

/// Calls `$visit` with each part that stands directly in a node. It is a macro so that one list
/// serves both [`Node`] and [`NodeMut`].
macro_rules! each_part {
    ($Node:ident, $node:expr, $visit:ident) => {{
        let (expr, stmt) = ($Node::Expr, $Node::Stmt);
        match $node {
            $Node::Stmt(node) => match node {
                Stmt::Set(_, value)
                | Stmt::Check(value)
                | Stmt::UserState { top: value, .. }
                | Stmt::Signal { number: value, .. }
                | Stmt::ReadString { address: value, .. } => $visit(expr(value)),
                Stmt::Poke(Place { index, .. }, _, value) => {
                    $visit(expr(value));
                    index.into_iter().for_each(|index| $visit(expr(index)));
                }
                Stmt::Paste { to: Place { index, .. }, .. } => {
                    index.into_iter().for_each(|index| $visit(expr(index)));
                }
                Stmt::Read { address, length, .. } => {
                    [address].into_iter().chain(length).map(expr).for_each($visit);
                }
                Stmt::Emit { length, .. } | Stmt::EmitStacks { length, .. } => {
                    length.into_iter().map(expr).for_each($visit)
                }
                Stmt::If { condition, then, otherwise } => {
                    $visit(expr(condition));
                    then.into_iter().chain(otherwise).map(stmt).for_each($visit);
                }
                Stmt::Loop { count, body, .. } => {
                    $visit(expr(count));
                    body.into_iter().map(stmt).for_each($visit);
                }
                Stmt::ForEach { body, .. } => body.into_iter().map(stmt).for_each($visit),
                Stmt::Try { body, absent, .. } => {
                    body.into_iter().chain(absent).map(stmt).for_each($visit);
                }
                Stmt::Accumulate { updates, .. } => {
                    for Update { cell, value, .. } in updates {
                        $visit(expr(cell));
                        $visit(expr(value));
                    }
                }
                Stmt::Clear(_)
                | Stmt::Fill(..)
                | Stmt::Copy { .. }
                | Stmt::Comm(_)
                | Stmt::Stack { .. }
                | Stmt::Break
                | Stmt::Continue
                | Stmt::Return
                | Stmt::Count(_)
                | Stmt::Uncount(_)
                | Stmt::Lookup { .. }
                | Stmt::Store { .. }
                | Stmt::Delete { .. }
                | Stmt::Tally(..) => {}
            },
            $Node::Expr(node) => match node {
                Expr::Load { address: inner, .. }
                | Expr::Unary(_, inner)
                | Expr::Peek(Place { index: Some(inner), .. }, _) => $visit(expr(inner)),
                Expr::Binary(_, a, b) => {
                    $visit(expr(a));
                    $visit(expr(b));
                }
                Expr::Select { condition, then, otherwise } => {
                    $visit(expr(condition));
                    $visit(expr(then));
                    $visit(expr(otherwise));
                }
                Expr::Block(body, value) => {
                    body.into_iter().map(stmt).for_each(&mut *$visit);
                    $visit(expr(value));
                }
                Expr::Const(_)
                | Expr::Absent(_)
                | Expr::Local(_)
                | Expr::SiteConstant(_)
                | Expr::Anchor(_)
                | Expr::Register(_)
                | Expr::Context(_)
                | Expr::Peek(Place { index: None, .. }, _) => {}
            },
        }
    }};
}

impl<'a> Node<'a> {
    /// Visits this node, then all within it.
    pub fn walk(self, visit: &mut impl FnMut(Self)) {
        visit(self);
        let descend = &mut |part: Self| part.walk(visit);
        each_part!(Node, self, descend);
    }

    /// Whether this node, or any within it, passes the test.
    pub fn any(self, test: impl Fn(Node<'_>) -> bool) -> bool {
        let mut found = false;
        self.walk(&mut |node| found = found || test(node));
        found
    }

    fn count(self) -> usize {
        let mut count = 0;
        self.walk(&mut |_| count += 1);
        count
    }
}

impl NodeMut<'_> {
    pub fn change_parts(self, change: &mut dyn FnMut(NodeMut<'_>)) {
        each_part!(NodeMut, self, change);
    }

    fn change_exprs(self, change: &mut dyn FnMut(&mut Expr)) {
        self.change_parts(&mut |part| match part {
            NodeMut::Stmt(stmt) => stmt.change_exprs(change),
            NodeMut::Expr(expr) => change(expr),
        });
    }
}

impl Handler {
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(Node<'a>)) {
        self.body.iter().for_each(|stmt| Node::Stmt(stmt).walk(visit));
    }

    pub fn any(&self, test: impl Fn(Node<'_>) -> bool) -> bool {
        self.body.iter().any(|stmt| Node::Stmt(stmt).any(&test))
    }
}

impl Stmt {
    /// This statement and all within it.
    pub fn node_count(&self) -> usize {
        Node::Stmt(self).count()
    }

    /// Hands over the expressions and statements that stand directly in this one.
    pub fn change_parts(&mut self, change: &mut dyn FnMut(NodeMut<'_>)) {
        NodeMut::Stmt(self).change_parts(change);
    }

    /// Hands over each outermost expression of this statement and of those within it, except in loops.
    pub fn change_exprs(&mut self, change: &mut dyn FnMut(&mut Expr)) {
        if !matches!(self, Self::Loop { .. } | Self::ForEach { .. }) {
            NodeMut::Stmt(self).change_exprs(change);
        }
    }
}

impl Expr {
    /// This expression and all within it.
    pub fn node_count(&self) -> usize {
        Node::Expr(self).count()
    }

    /// Hands over each outermost expression within this one.
    pub fn change_operands(&mut self, change: &mut dyn FnMut(&mut Self)) {
        NodeMut::Expr(self).change_exprs(change);
    }
}
