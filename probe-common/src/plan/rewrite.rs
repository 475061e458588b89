//! Changing a handler in place, in the order of evaluation.

use super::{Expr, Stmt};

type Change<'a> = dyn FnMut(&mut Expr) + 'a;

pub enum NodeMut<'a> {
    Stmt(&'a mut Stmt),
    Expr(&'a mut Expr),
}

impl Stmt {
    /// Hands over each outermost expression of this statement and of those within it, except in loops.
    pub fn change_exprs(&mut self, change: &mut Change<'_>) {
        if !matches!(self, Self::Loop { .. } | Self::ForEach { .. }) {
            self.change_parts(&mut |part| match part {
                NodeMut::Stmt(stmt) => stmt.change_exprs(change),
                NodeMut::Expr(expr) => change(expr),
            });
        }
    }

    /// Hands over the expressions and statements that stand directly in this one.
    pub fn change_parts(&mut self, change: &mut dyn FnMut(NodeMut<'_>)) {
        let (exprs, bodies): (Vec<&mut Expr>, Vec<&mut Vec<Self>>) = match self {
            Self::Set(_, value) | Self::Check(value) | Self::ReadString { address: value, .. } => {
                (vec![value], vec![])
            }
            Self::Poke(place, _, value) => {
                ([value].into_iter().chain(place.index.as_deref_mut()).collect(), vec![])
            }
            Self::Read { address, length, .. } => {
                ([address].into_iter().chain(length).collect(), vec![])
            }
            Self::Emit { length, .. } => (Vec::from_iter(length), vec![]),
            Self::If { condition, then, otherwise } => (vec![condition], vec![then, otherwise]),
            Self::Try { body, absent, .. } => (vec![], vec![body, absent]),
            Self::Loop { count, body, .. } => (vec![count], vec![body]),
            Self::ForEach { body, .. } => (vec![], vec![body]),
            Self::Accumulate { updates, .. } => {
                (updates.iter_mut().flat_map(|it| [&mut it.cell, &mut it.value]).collect(), vec![])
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
            | Self::Tally(..) => return,
        };
        let stmts = bodies.into_iter().flatten().map(NodeMut::Stmt);
        exprs.into_iter().map(NodeMut::Expr).chain(stmts).for_each(change);
    }
}

impl Expr {
    /// Hands over each outermost expression within this one.
    pub fn change_operands(&mut self, change: &mut Change<'_>) {
        match self {
            Self::Load { address: inner, .. } | Self::Unary(_, inner) => change(inner),
            Self::Peek(place, _) => place.index.as_deref_mut().into_iter().for_each(change),
            Self::Binary(_, a, b) => [a, b].into_iter().for_each(|operand| change(operand)),
            Self::Select { condition, then, otherwise } => {
                [condition, then, otherwise].into_iter().for_each(|operand| change(operand));
            }
            Self::Block(body, value) => {
                body.iter_mut().for_each(|stmt| stmt.change_exprs(change));
                change(value);
            }
            _ => {}
        }
    }
}
