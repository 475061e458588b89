//! Statements. One that needs an absent value is skipped and counted.

use std::collections::BTreeSet;

use probe_common::Status;
use probe_common::plan::{BinaryOp, Counter, Expr, Stmt};

use super::Handler;
use super::assignments::step_by;
use super::map_actions::Fusion;
use super::types::Ty;
use super::value::Value;
use crate::error::{Error, Result};
use crate::script::ast::{self, ExprKind, Mark, StmtKind};

/// The most turns of a loop whose count is written out.
const MAX_TURNS: u64 = 1 << 23;
/// A loop whose count comes at run time gets as many turns as an old kernel's verifier can follow.
const LOOP_BUDGET: u32 = 100_000;

/// The start of a statement's text, for listings and refusals.
pub(super) fn label(mark: &Mark) -> String {
    mark.text().lines().next().unwrap_or_default().chars().take(60).collect()
}

pub(super) fn skippable(mark: &Mark, body: Vec<Stmt>) -> Vec<Stmt> {
    vec![Stmt::Try {
        what: label(mark),
        body,
        status: None,
        absent: vec![Stmt::Count(Counter::Skipped)],
    }]
}

fn affordable_turns(body: &[Stmt]) -> u32 {
    let mut nodes = 10;
    body.iter().for_each(|stmt| stmt.walk(&mut |_| nodes += 1));
    (LOOP_BUDGET / nodes).clamp(64, 4096)
}

impl Handler<'_> {
    /// Statements with a scope of their own.
    pub(super) fn block(&mut self, body: &[ast::Stmt]) -> Vec<Stmt> {
        self.scoped(|handler| handler.statements(body))
    }

    pub(super) fn scoped<T>(&mut self, lower: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.variables.len();
        let lowered = lower(self);
        self.variables.truncate(outer);
        lowered
    }

    pub(super) fn statements(&mut self, body: &[ast::Stmt]) -> Vec<Stmt> {
        let (mut lowered, mut taken_over) = (Vec::new(), BTreeSet::new());
        for (position, stmt) in body.iter().enumerate() {
            let outcome = match Fusion::starting(&body[position..]) {
                _ if taken_over.remove(&position) => continue,
                Some(fusion) => {
                    taken_over.insert(position + fusion.distance);
                    self.fused(&fusion).map(|steps| skippable(&stmt.mark, steps))
                }
                None => self.statement(stmt),
            };
            lowered.extend(
                self.recover(outcome.map_err(|error| stmt.mark.blame(error))).unwrap_or_default(),
            );
        }
        lowered
    }

    fn statement(&mut self, stmt: &ast::Stmt) -> Result<Vec<Stmt>> {
        let mark = &stmt.mark;
        Ok(match &stmt.kind {
            StmtKind::Expr(ast::Expr { kind: ExprKind::Step { target, by, .. }, .. }) => {
                let (op, amount) = step_by(*by);
                self.update(target, op, amount, mark)?
            }
            StmtKind::Expr(expr) => skippable(mark, self.value(expr)?.effects()),
            StmtKind::Assign { target, op: None, value } => self.assign(target, value, mark)?,
            StmtKind::Assign { target, op: Some(op), value } => {
                let value = self.value(value)?;
                self.update(target, *op, value, mark)?
            }
            StmtKind::Let { name, ty, value } => {
                let value = value.as_ref().map(|value| self.value(value)).transpose()?;
                let declared = ty.as_ref().map(|name| self.declared_type(name)).transpose()?;
                let from_value = value.as_ref().map(|value| self.type_of(value)).transpose()?;
                let start = match declared {
                    Some(ty) => self.declare_as(name, ty),
                    None => self.declare(name, from_value),
                };
                [
                    start,
                    value.map_or(Ok(Vec::new()), |value| {
                        self.assign_variable(name, value, &label(mark))
                    })?,
                ]
                .concat()
            }
            StmtKind::If { condition, then, otherwise } => match self.condition(condition)? {
                // A parameter may switch off code that makes no sense with it.
                Expr::Const(known) => self.block(if known != 0 { then } else { otherwise }),
                test => skippable(
                    &condition.mark,
                    vec![Stmt::If {
                        condition: test,
                        then: self.block(then),
                        otherwise: self.block(otherwise),
                    }],
                ),
            },
            StmtKind::While { condition, body } => {
                let (test, counter, has_ended) = (
                    self.condition(condition)?,
                    self.lowerer.builder.local(),
                    self.lowerer.builder.local(),
                );
                let mut turn = vec![
                    Stmt::Set(has_ended, Expr::Const(1)),
                    Stmt::when(test.is_zero(), vec![Stmt::Break]),
                ];
                let own = self.loop_body(|handler| Ok(handler.statements(body)))?;
                let limit = affordable_turns(&own);
                turn.push(Stmt::when(
                    Expr::Local(counter).with_const(BinaryOp::Eq, (limit - 1).into()),
                    vec![Stmt::Set(has_ended, Expr::Const(0)), Stmt::Break],
                ));
                turn.extend(own);
                let run =
                    Stmt::Loop { counter, count: Expr::Const(limit.into()), limit, body: turn };
                skippable(
                    mark,
                    vec![
                        Stmt::Set(has_ended, Expr::Const(0)),
                        run,
                        Stmt::when(
                            Expr::Local(has_ended).is_zero(),
                            vec![Stmt::fail(Status::Truncated)],
                        ),
                    ],
                )
            }
            StmtKind::ForRange { variable, from, to, body } => {
                skippable(mark, self.for_range(variable, from, to, body)?)
            }
            StmtKind::ForMap { variable, map, body } => {
                let Some((each, row)) = self.rows(map)? else { return Ok(Vec::new()) };
                let body = self.loop_body(|handler| {
                    Ok([handler.bind(variable, row, &label(mark))?, handler.statements(body)]
                        .concat())
                })?;
                vec![each.running(body)]
            }
            StmtKind::Break | StmtKind::Continue if self.loop_depth == 0 => {
                return Err(Error::request("this is in no loop"));
            }
            StmtKind::Break => vec![Stmt::Break],
            StmtKind::Continue => vec![Stmt::Continue],
            StmtKind::Return => vec![Stmt::Return],
        })
    }

    fn loop_body(
        &mut self,
        lower: impl FnOnce(&mut Self) -> Result<Vec<Stmt>>,
    ) -> Result<Vec<Stmt>> {
        self.loop_depth += 1;
        let body = self.scoped(lower);
        self.loop_depth -= 1;
        body
    }

    fn for_range(
        &mut self,
        variable: &str,
        from: &ast::Expr,
        to: &ast::Expr,
        body: &[ast::Stmt],
    ) -> Result<Vec<Stmt>> {
        let ((from_type, from), (to_type, to)) = (self.integer(from)?, self.integer(to)?);
        let ty = Ty::Int { bits: 64, signed: from_type.is_signed() || to_type.is_signed() };
        let (builder, mut steps) = (&mut self.lowerer.builder, Vec::new());
        let (from, to, counter) =
            (builder.keep(from, &mut steps), builder.keep(to, &mut steps), builder.local());
        let is_empty = to.clone().binary(BinaryOp::Le { signed: ty.is_signed() }, from.clone());
        let count = builder.keep(
            is_empty.select(Expr::Const(0), to.binary(BinaryOp::Sub, from.clone())),
            &mut steps,
        );
        let current = Value::Word(ty, Expr::Local(counter).binary(BinaryOp::Add, from));
        let body = self.loop_body(|handler| {
            Ok([handler.bind(variable, current, "")?, handler.statements(body)].concat())
        })?;
        let limit = match count.as_const() {
            Some(0) => return Ok(Vec::new()),
            Some(known) if known > MAX_TURNS => {
                return Err(Error::request(format!("a loop may have {MAX_TURNS} turns at most")));
            }
            Some(known) => known as u32,
            None => affordable_turns(&body),
        };
        // Half of a loop would give a wrong answer.
        steps.push(Stmt::when(
            count.clone().with_const(BinaryOp::Gt { signed: false }, limit.into()),
            vec![Stmt::fail(Status::Truncated)],
        ));
        steps.push(Stmt::Loop { counter, count, limit, body });
        Ok(steps)
    }
}
