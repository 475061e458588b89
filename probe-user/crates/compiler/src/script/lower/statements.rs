//! Statements. One that needs an absent value is skipped and counted.

use std::collections::BTreeSet;

use probe_common::Status;
use probe_common::plan::{BinaryOp, Counter, Expr, LocalId, Stmt};
use probe_host::error::{Error, Result};

use super::assignments::step_by;
use super::map_actions::Fusion;
use super::{Handler, LastResort, effort};
use crate::lang::ast::{self, ExprKind, Mark, StmtKind, TypeName};
use crate::lang::limits::{MAX_LOOP_DEPTH, MAX_NESTED_TURNS, MAX_TURNS};
use crate::values::{FrontEnd, Ty, Value};

/// A loop whose count comes at run time gets as many turns as an old kernel's verifier can follow.
const LOOP_BUDGET: usize = 100_000;

/// The loops around a statement.
#[derive(Clone, Copy)]
pub(super) struct Loops {
    depth: u32,
    /// The product of those counts that are written out.
    turns: u64,
}

impl Loops {
    pub(super) const NONE: Self = Self { depth: 0, turns: 1 };

    /// Within one more loop.
    fn entered(self, known_turns: Option<u64>) -> Result<Self> {
        let own = known_turns.unwrap_or(1);
        let (depth, turns) = (self.depth + 1, self.turns.saturating_mul(own));
        let limit = if depth > MAX_LOOP_DEPTH {
            format!("loops may be nested {MAX_LOOP_DEPTH} deep")
        } else if own > MAX_TURNS {
            format!("a loop may have {MAX_TURNS} turns")
        } else if turns > MAX_NESTED_TURNS {
            format!("loops within one another may have {MAX_NESTED_TURNS} turns")
        } else {
            return Ok(Self { depth, turns });
        };
        Err(Error::request(format!("{limit} at most")))
    }
}

pub(super) fn skippable(mark: &Mark, body: Vec<Stmt>) -> Vec<Stmt> {
    vec![try_or_skip(mark.label(), body, None)]
}

/// Counts the statement as skipped if a value is absent. `status` then gets the reason.
pub(super) fn try_or_skip(what: String, body: Vec<Stmt>, status: Option<LocalId>) -> Stmt {
    Stmt::Try { what, body, status, absent: vec![Stmt::Count(Counter::Skipped)] }
}

fn affordable_turns(body: &[Stmt]) -> u32 {
    (LOOP_BUDGET / (10 + effort::of_statements(body))).clamp(64, 4096) as u32
}

impl Handler<'_> {
    /// Statements with a scope of their own.
    pub(super) fn block(&mut self, body: &[ast::Stmt]) -> Result<Vec<Stmt>> {
        self.scoped(|handler| handler.statements(body))
    }

    pub(super) fn scoped<T>(&mut self, lower: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.variables.len();
        let lowered = lower(self);
        self.variables.truncate(outer);
        lowered
    }

    /// Fails only where lowering can't go on at all.
    pub(super) fn statements(&mut self, body: &[ast::Stmt]) -> Result<Vec<Stmt>> {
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
            let outcome =
                outcome.and_then(|steps| self.spend(effort::of_statements(&steps)).map(|()| steps));
            lowered.extend(self.recover(outcome, &stmt.mark)?.unwrap_or_default());
        }
        Ok(lowered)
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
                self.declaration(name, ty.as_ref(), value.as_ref(), mark)?
            }
            StmtKind::If { condition, then, otherwise } => match self.condition(condition)? {
                // A parameter may switch off code that makes no sense with it.
                Expr::Const(known) => {
                    let (live, dead) =
                        if known != 0 { (then, otherwise) } else { (otherwise, then) };
                    self.learn_map_types(dead);
                    self.block(live)?
                }
                test => skippable(
                    &condition.mark,
                    vec![Stmt::If {
                        condition: test,
                        then: self.block(then)?,
                        otherwise: self.block(otherwise)?,
                    }],
                ),
            },
            StmtKind::While { condition, body } => {
                skippable(mark, self.while_loop(condition, body)?)
            }
            StmtKind::ForRange { variable, from, to, body } => {
                skippable(mark, self.for_range(variable, from, to, body)?)
            }
            StmtKind::ForMap { variable, map, body } => {
                let Some((each, row)) = self.rows(map)? else { return Ok(Vec::new()) };
                let body = self.loop_body(None, |handler| {
                    Ok([handler.bind(variable, row, &mark.label())?, handler.statements(body)?]
                        .concat())
                })?;
                vec![each.running(body)]
            }
            StmtKind::Break | StmtKind::Continue if self.loops.depth == 0 => {
                return Err(Error::request("this is in no loop"));
            }
            StmtKind::Break => vec![Stmt::Break],
            StmtKind::Continue => vec![Stmt::Continue],
            StmtKind::Return => vec![Stmt::Return],
        })
    }

    /// Takes from code that never runs the types of the maps that no other code gives one.
    fn learn_map_types(&mut self, dead: &[ast::Stmt]) {
        if self.inference.last_resort == LastResort::None || self.inference.untyped_maps() == 0 {
            return;
        }
        let (known, own) = (&self.inference, (self.variables.clone(), self.declared));
        let (mut maps, rest) =
            (known.maps.clone(), (known.variables.clone(), known.error.clone(), known.has_changed));
        _ = self.block(dead);
        let known = &mut *self.inference;
        (known.variables, known.error, known.has_changed) = rest;
        (self.variables, self.declared) = own;
        for (name, learnt) in std::mem::take(&mut known.maps) {
            if learnt.held.is_some() && maps.get(&name).is_some_and(|it| it.held.is_none()) {
                known.has_changed = true;
                maps.insert(name, learnt);
            }
        }
        known.maps = maps;
    }

    fn declaration(
        &mut self,
        name: &str,
        ty: Option<&TypeName>,
        value: Option<&ast::Expr>,
        mark: &Mark,
    ) -> Result<Vec<Stmt>> {
        let value = value.map(|value| self.value(value)).transpose()?;
        let declared = ty.map(|name| self.declared_type(name)).transpose()?;
        let from_value = value.as_ref().map(|value| self.lowerer.type_of(value)).transpose()?;
        let mut steps = match declared {
            Some(ty) => self.declare_as(name, ty)?,
            None => self.declare(name, from_value)?,
        };
        if let Some(value) = value {
            steps.extend(self.assign_variable(name, value, &mark.label())?);
        }
        Ok(steps)
    }

    fn loop_body(
        &mut self,
        known_turns: Option<u64>,
        lower: impl FnOnce(&mut Self) -> Result<Vec<Stmt>>,
    ) -> Result<Vec<Stmt>> {
        let outer = self.loops;
        self.loops = outer.entered(known_turns)?;
        let body = self.scoped(lower);
        self.loops = outer;
        body
    }

    fn while_loop(&mut self, condition: &ast::Expr, body: &[ast::Stmt]) -> Result<Vec<Stmt>> {
        let test = self.condition(condition)?;
        let (counter, has_ended) = (self.lowerer.builder.local(), self.lowerer.builder.local());
        let own = self.loop_body(None, |handler| handler.statements(body))?;
        let limit = affordable_turns(&own);
        let is_last = Expr::Local(counter).with_const(BinaryOp::Eq, (limit - 1).into());
        let mut turn = vec![
            Stmt::Set(has_ended, Expr::Const(1)),
            Stmt::when(test.is_zero(), vec![Stmt::Break]),
            Stmt::when(is_last, vec![Stmt::Set(has_ended, Expr::Const(0)), Stmt::Break]),
        ];
        turn.extend(own);
        Ok(vec![
            Stmt::Set(has_ended, Expr::Const(0)),
            Stmt::Loop {
                counter,
                count: Expr::Const(limit.into()),
                is_elastic: false,
                limit,
                body: turn,
            },
            Stmt::when(Expr::Local(has_ended).is_zero(), vec![Stmt::fail(Status::Truncated)]),
        ])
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
        let body = self.loop_body(count.as_const(), |handler| {
            Ok([handler.bind(variable, current, "")?, handler.statements(body)?].concat())
        })?;
        let limit = match count.as_const() {
            Some(0) => return Ok(Vec::new()),
            Some(known) => known as u32,
            None => affordable_turns(&body),
        };
        // Half of a loop would give a wrong answer.
        steps.push(Stmt::when(
            count.clone().with_const(BinaryOp::Gt { signed: false }, limit.into()),
            vec![Stmt::fail(Status::Truncated)],
        ));
        steps.push(Stmt::Loop { counter, count, limit, is_elastic: false, body });
        Ok(steps)
    }
}
