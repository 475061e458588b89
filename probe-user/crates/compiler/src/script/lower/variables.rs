//! `$scratch` variables. One whose assignment was skipped is absent, never stale.

use std::collections::BTreeSet;

use probe_common::Status;
use probe_common::plan::{BinaryOp, BufferRange, Expr, LocalId, Stmt};
use probe_host::error::{Error, Result, with_article};

use super::Handler;
use super::statements::try_or_skip;
use crate::lang::limits::{MAX_VARIABLES, too_many};
use crate::values::{Ty, Value, possible_absences};

/// The site, and how many variables it has declared before.
pub(super) type VariableKey = (u32, u32);

#[derive(Clone, Default)]
pub(super) struct VariableType {
    ty: Option<Ty>,
    absences: BTreeSet<Status>,
}

#[derive(Clone)]
pub(super) struct Variable {
    name: String,
    key: VariableKey,
    /// `None` until its type is known.
    home: Option<(Ty, Home)>,
    status: LocalId,
    /// The type that `let` gave it.
    declared: Option<Ty>,
}

#[derive(Clone, Copy)]
enum Home {
    Local(LocalId),
    Buffer(BufferRange),
}

fn shown(name: &str) -> &str {
    name.split('#').next().unwrap_or(name)
}

impl Handler<'_> {
    fn find(&self, name: &str) -> Option<usize> {
        self.variables.iter().rposition(|variable| variable.name == name)
    }

    /// Brings a variable into scope, with the statements that make it zero.
    pub(super) fn declare(&mut self, name: &str, ty: Option<Ty>) -> Result<Vec<Stmt>> {
        if self.variables.len() >= MAX_VARIABLES {
            return Err(too_many("variables", MAX_VARIABLES));
        }
        self.declared += 1;
        let key = (self.id, self.declared);
        let known = self.inference.variables.entry(key).or_default();
        known.ty = known.ty.take().or(ty);
        let home = known.ty.clone().map(|ty| self.new_home(ty));
        let status = self.lowerer.builder.local();
        let zero = home.iter().map(|(_, home)| match home {
            Home::Local(local) => Stmt::Set(*local, Expr::Const(0)),
            Home::Buffer(range) => Stmt::Clear(range.buffer),
        });
        let body = zero.chain([Stmt::Set(status, Expr::Const(0))]).collect();
        self.variables.push(Variable { name: name.to_owned(), key, home, status, declared: None });
        Ok(body)
    }

    /// As `declare`, for a type that was written out. An integer then keeps its width.
    pub(super) fn declare_as(&mut self, name: &str, ty: Ty) -> Result<Vec<Stmt>> {
        let body = self.declare(name, Some(ty.clone()))?;
        if let Some(variable) = self.variables.last_mut() {
            variable.declared = Some(ty);
        }
        Ok(body)
    }

    /// Wraps a number to the variable's declared width. A constant must fit.
    fn fitted(&self, name: &str, value: Value) -> Result<Value> {
        let declared = self.find(name).and_then(|at| self.variables[at].declared.clone());
        let Some(ty @ Ty::Int { bits, signed }) = declared else { return Ok(value) };
        let (_, number) = self.lowerer.number(value)?;
        let (known, wrapped) = (number.as_const(), number.extend(bits, signed));
        match known.filter(|known| wrapped.as_const() != Some(*known)) {
            Some(known) => {
                let (name, known) = (shown(name), known.cast_signed());
                Err(Error::request(format!(
                    "`{name}` is {}, which can't hold {known}",
                    with_article(&ty)
                ))
                .hint(format!("declare a wider type, or cast with `({ty})`")))
            }
            None => Ok(Value::Word(ty, wrapped)),
        }
    }

    /// A variable that stands for what the loop has put in a local or a buffer.
    pub(super) fn bind(&mut self, name: &str, value: Value, what: &str) -> Result<Vec<Stmt>> {
        let ty = self.lowerer.type_of(&value)?;
        Ok([self.declare(name, Some(ty))?, self.assign_variable(name, value, what)?].concat())
    }

    fn new_home(&mut self, ty: Ty) -> (Ty, Home) {
        let builder = &mut self.lowerer.builder;
        let home = if ty.is_word() {
            Home::Local(builder.local())
        } else {
            Home::Buffer(builder.buffer(ty.size()))
        };
        (ty, home)
    }

    pub(super) fn read_variable(&mut self, name: &str) -> Result<Value> {
        if self.find(name).is_none()
            && let Some(part) = crate::values::source_part(name.trim_start_matches('$'))
        {
            return self.lowerer.source_place(part);
        }
        if self.find(name).is_none()
            && let Some(value) = self.lowerer.container_name(name.trim_start_matches('$'))
        {
            return Ok(value);
        }
        self.read_variable_at(self.key_of_variable(name)?)
    }

    pub(super) fn type_of_variable(&self, name: &str) -> Option<&Ty> {
        self.variables[self.find(name)?].home.as_ref().map(|(ty, _)| ty)
    }

    pub(super) fn key_of_variable(&self, name: &str) -> Result<VariableKey> {
        self.find(name).map(|at| self.variables[at].key).ok_or_else(|| {
            let names = self.variables.iter().map(|variable| shown(&variable.name));
            Error::request(format!("`{}` has no value here", shown(name)))
                .suggest(shown(name), names)
                .hint("assign to it first, in this block or one around it")
        })
    }

    pub(super) fn read_variable_at(&mut self, key: VariableKey) -> Result<Value> {
        let variable = self.variables.iter().rfind(|variable| variable.key == key).cloned();
        let variable = variable
            .ok_or_else(|| Error::request("this points to a variable whose block has ended"))?;
        let Some((ty, home)) = variable.home else {
            return Ok(Value::Word(Ty::Literal, Expr::Const(0)));
        };
        let absences = self
            .inference
            .variables
            .get(&variable.key)
            .map(|known| known.absences.clone())
            .unwrap_or_default();
        let raise = |status: Status| {
            Stmt::when(
                Expr::Local(variable.status).with_const(BinaryOp::Eq, status.code().into()),
                vec![Stmt::fail(status)],
            )
        };
        let check: Vec<Stmt> = (!absences.is_empty())
            .then(|| {
                Stmt::when(Expr::Local(variable.status), absences.into_iter().map(raise).collect())
            })
            .into_iter()
            .collect();
        Ok(match home {
            Home::Local(local) => Value::Word(ty, Expr::Local(local).after(check)),
            Home::Buffer(range) => Value::Stored(ty, range, check),
        })
    }

    pub(super) fn assign_variable(
        &mut self,
        name: &str,
        value: Value,
        what: &str,
    ) -> Result<Vec<Stmt>> {
        let value = self.fitted(name, value)?;
        let own = self.lowerer.type_of(&value)?;
        let is_new = self.find(name).is_none();
        let start = if is_new { self.declare(name, Some(own.clone()))? } else { Vec::new() };
        let at = self.find(name).unwrap_or_default();
        let Variable { key, home, status, .. } = self.variables[at].clone();
        let mismatch = |known: &Ty| {
            Error::request(format!(
                "`{}` holds {}, and this is {}",
                shown(name),
                with_article(known),
                with_article(&own)
            ))
        };
        let ty = home.as_ref().map_or(Ok(own.clone()), |(known, _)| {
            known.unify(&own).ok_or_else(|| mismatch(known))
        })?;
        let home = match home {
            Some((known, home)) if known.is_like(&ty) => home,
            _ => {
                self.inference.has_changed = true;
                self.inference.variables.entry(key).or_default().ty = Some(ty.clone());
                let grown = self.new_home(ty.clone());
                self.variables[at].home.insert(grown).1
            }
        };
        let mut body = match (home, value) {
            (Home::Local(local), Value::Word(_, value)) => vec![Stmt::Set(local, value)],
            (Home::Local(local), value) => vec![Stmt::Set(local, self.lowerer.number(value)?.1)],
            (Home::Buffer(range), value) if is_new => self.lowerer.store(value, &ty, range)?,
            // The new value may be made from the old.
            (Home::Buffer(to), value) => {
                let (from, fill) = self.lowerer.fresh_copy(value, &ty)?;
                [fill, vec![Stmt::Copy { to, from: from.part(0, to.len) }]].concat()
            }
        };
        let (absences, known) = (
            possible_absences(&body),
            &mut self.inference.variables.entry(key).or_default().absences,
        );
        self.inference.has_changed |= !is_new && !absences.is_subset(known);
        known.extend(absences);
        body.push(Stmt::Set(status, Expr::Const(0)));
        Ok([start, vec![try_or_skip(what.to_owned(), body, Some(status))]].concat())
    }
}
