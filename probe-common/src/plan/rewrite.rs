//! Changing a handler's expressions in place, in the order of evaluation. Loops are left alone.

use super::{Expr, Stmt};

type Change<'a> = dyn FnMut(&mut Expr) + 'a;

fn each(body: &mut [Stmt], change: &mut Change<'_>) {
    body.iter_mut().for_each(|stmt| stmt.change_exprs(change));
}

impl Stmt {
    /// Hands over each outermost expression of this statement, and of those within it.
    pub fn change_exprs(&mut self, change: &mut Change<'_>) {
        match self {
            Self::Set(_, value) | Self::Check(value) | Self::ReadString { address: value, .. } => {
                change(value);
            }
            Self::Poke(place, _, value) => {
                change(value);
                place.index.as_deref_mut().into_iter().for_each(change);
            }
            Self::Read { address, length, .. } => {
                [address].into_iter().chain(length).for_each(change)
            }
            Self::Emit { length, .. } => length.iter_mut().for_each(change),
            Self::If { condition, then, otherwise } => {
                change(condition);
                each(then, change);
                each(otherwise, change);
            }
            Self::Try { body, absent, .. } => {
                each(body, change);
                each(absent, change);
            }
            Self::Accumulate { updates, .. } => {
                updates.iter_mut().flat_map(|it| [&mut it.cell, &mut it.value]).for_each(change);
            }
            Self::Loop { .. }
            | Self::ForEach { .. }
            | Self::Clear(_)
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
                each(body, change);
                change(value);
            }
            _ => {}
        }
    }
}
