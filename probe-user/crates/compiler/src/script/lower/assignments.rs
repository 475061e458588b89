//! `=`, `+=` and `++`. A map's key is worked out once, however often its row is used.

use probe_common::plan::{BufferId, Expr, Stmt};
use probe_host::error::{Error, Result};

use super::Handler;
use super::aggregations::{figure_of, is_aggregation};
use super::statements::skippable;
use crate::lang::ast::{self, Binary, ExprKind, Mark};
use crate::values::{FrontEnd, Ty, Value};

/// What is read and then written.
#[derive(Clone, Copy)]
enum Target<'a> {
    Variable(&'a str),
    Row { map: &'a str, key: BufferId },
}

/// The operator and the operand that `++` or `--` stands for.
pub(super) fn step_by(by: i64) -> (Binary, Value) {
    let op = if by < 0 { Binary::Sub } else { Binary::Add };
    (op, Value::Word(Ty::Literal, Expr::Const(by.unsigned_abs())))
}

fn aggregates(value: &ast::Expr) -> bool {
    match &value.kind {
        ExprKind::Call { name, .. } => is_aggregation(name),
        ExprKind::Block(_, Some(last)) => aggregates(last),
        _ => false,
    }
}

fn unassignable(target: &ast::Expr) -> Error {
    target.mark.blame(Error::request("only a `$variable` or a `@map` can be assigned to"))
}

impl Handler<'_> {
    pub(super) fn assign(
        &mut self,
        target: &ast::Expr,
        value: &ast::Expr,
        mark: &Mark,
    ) -> Result<Vec<Stmt>> {
        if let ExprKind::Map { name, key } = &target.kind
            && let Some(steps) = self.aggregation(target, (name, key.as_deref()), value, mark)
        {
            return steps.map_err(|error| value.mark.blame(error));
        }
        let value = self.value(value)?;
        match &target.kind {
            ExprKind::Variable(name) => self.assign_variable(name, value, &mark.label()),
            ExprKind::Map { name, key } => {
                let (row, fill) = self.row_for(name, value)?;
                let (key, fill_key) = self.key(name, key.as_deref())?;
                Ok(skippable(
                    mark,
                    [fill, fill_key, vec![self.store_row(name, key, row)?]].concat(),
                ))
            }
            _ => Err(unassignable(target)),
        }
    }

    /// `None` unless the value is `count()` or the like, or a block that ends in one.
    fn aggregation(
        &mut self,
        target: &ast::Expr,
        (name, key): (&str, Option<&ast::Expr>),
        value: &ast::Expr,
        mark: &Mark,
    ) -> Option<Result<Vec<Stmt>>> {
        Some(match &value.kind {
            ExprKind::Call { name: function, arguments } if function == "tseries" => {
                self.scoped(|handler| handler.add_to_series(name, key, arguments, mark))
            }
            ExprKind::Call { name: function, arguments } => {
                let steps = self.measure(name, key, function, figure_of(function)?, arguments);
                steps.map(|steps| skippable(mark, steps))
            }
            ExprKind::Block(body, Some(last)) if aggregates(last) => self.scoped(|handler| {
                Ok([handler.statements(body)?, handler.assign(target, last, mark)?].concat())
            }),
            _ => return None,
        })
    }

    /// `target op= value`.
    pub(super) fn update(
        &mut self,
        target: &ast::Expr,
        op: Binary,
        value: Value,
        mark: &Mark,
    ) -> Result<Vec<Stmt>> {
        let (place, fill) = self.target(target)?;
        let steps = self.change(place, op, value, mark)?;
        Ok(match place {
            // A variable notes its own absence.
            Target::Variable(_) => steps,
            Target::Row { .. } => skippable(mark, [fill, steps].concat()),
        })
    }

    /// `++` or `--`, where its value is used.
    pub(super) fn stepped(
        &mut self,
        target: &ast::Expr,
        by: i64,
        gives_old: bool,
        mark: &Mark,
    ) -> Result<Value> {
        let ((place, fill), (op, amount)) = (self.target(target)?, step_by(by));
        let steps = self.change(place, op, amount, mark)?;
        let mut value = self.read_target(place)?;
        if gives_old {
            let (ty, (back, amount)) = (self.lowerer.type_of(&value)?, step_by(-by));
            value = self.lowerer.binary(back, value, amount)?;
            if let Ty::Int { bits, signed } = ty {
                value = Value::Word(ty, self.lowerer.number(value)?.1.extend(bits, signed));
            }
        }
        self.lowerer.after(value, [fill, steps].concat())
    }

    /// With the statements that work out its key.
    fn target<'e>(&mut self, target: &'e ast::Expr) -> Result<(Target<'e>, Vec<Stmt>)> {
        match &target.kind {
            ExprKind::Variable(name) => Ok((Target::Variable(name), Vec::new())),
            ExprKind::Map { name, key } => {
                let (key, fill) = self.key(name, key.as_deref())?;
                Ok((Target::Row { map: name, key }, fill))
            }
            _ => Err(unassignable(target)),
        }
    }

    fn read_target(&mut self, target: Target<'_>) -> Result<Value> {
        match target {
            Target::Variable(name) => self.read_variable(name),
            Target::Row { map, key } => self.read_row(map, key, Vec::new()),
        }
    }

    fn change(
        &mut self,
        target: Target<'_>,
        op: Binary,
        value: Value,
        mark: &Mark,
    ) -> Result<Vec<Stmt>> {
        if let (Target::Row { map, key }, Binary::Add | Binary::Sub) = (target, op)
            && let Some(add) = self.add_to_row(map, key, op, &value)?
        {
            return Ok(vec![add]);
        }
        let old = self.read_target(target)?;
        let new = self.lowerer.binary(op, old, value)?;
        match target {
            Target::Variable(name) => self.assign_variable(name, new, &mark.label()),
            Target::Row { map, key } => {
                let (row, mut steps) = self.row_for(map, new)?;
                steps.push(self.store_row(map, key, row)?);
                Ok(steps)
            }
        }
    }
}
