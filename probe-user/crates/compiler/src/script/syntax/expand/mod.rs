//! Copies the probes with macros and parameters put in, and notes the maps that they assign to.

mod scope;
mod weights;

use probe_host::error::{Error, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use self::scope::{Call, Scope};
use super::Parameters;
use super::item::{Items, Macro};
use super::parameters::Arguments;
use crate::lang::ast::{BaseType, Binary, Expr, ExprKind, Mark, Stmt, StmtKind, TypeName};
use crate::lang::limits::{MAX_DEPTH, MAX_EXPANSION, MAX_MAPS, too_deep, too_many};
use crate::lang::parser::{discarding, is_parameter};
use crate::script::ast::{MapDeclaration, Script};
use crate::values::{CONTEXT_WORDS, builtin_names};

struct Expander<'a> {
    macros: &'a FxHashMap<String, Vec<Macro>>,
    arguments: Arguments<'a>,
    maps: &'a mut Vec<MapDeclaration>,
    map_names: FxHashSet<String>,
    depth: usize,
    nodes: usize,
    calls: usize,
}

pub(super) fn expand(items: Items, parameters: &Parameters) -> Result<Script> {
    let Items { mut script, macros, .. } = items;
    let mut expander = Expander {
        macros: &macros,
        arguments: Arguments::new(parameters),
        map_names: script.maps.iter().map(|map| map.name.clone()).collect(),
        maps: &mut script.maps,
        depth: 0,
        nodes: 0,
        calls: 0,
    };
    for probe in &mut script.probes {
        probe.predicate = expander.optional(probe.predicate.as_ref(), Scope(None))?;
        probe.body = expander.statements(&probe.body, Scope(None))?;
    }
    script.options = expander.arguments.finish()?;
    Ok(script)
}

impl Expander<'_> {
    /// Makes one node, within the limits.
    fn node<T>(&mut self, mark: &Mark, make: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.nodes += 1;
        self.depth += 1;
        let made = self.check_limits().and_then(|()| make(self));
        self.depth -= 1;
        made.map_err(|error| mark.blame(error))
    }

    fn check_limits(&self) -> Result<()> {
        if self.nodes > MAX_EXPANSION {
            let message = format!("the script expands to more than {MAX_EXPANSION} parts");
            return Err(Error::request(message)
                .hint("a macro copies an argument at each use; keep it in a variable"));
        }
        if self.depth > MAX_DEPTH { Err(too_deep()) } else { Ok(()) }
    }

    fn statements(&mut self, body: &[Stmt], scope: Scope<'_>) -> Result<Vec<Stmt>> {
        let mut made = Vec::new();
        for Stmt { kind, mark } in body {
            made.push(match self.node(mark, |this| this.statement(kind, scope))? {
                StmtKind::Expr(expr) => discarding(expr),
                kind => Stmt { kind, mark: mark.clone() },
            });
        }
        Ok(made)
    }

    fn statement(&mut self, kind: &StmtKind, scope: Scope<'_>) -> Result<StmtKind> {
        let mut made = self.header(kind, scope)?;
        self.nodes += weights::of_statement(&made);
        match (&mut made, kind) {
            (StmtKind::If { then, otherwise, .. }, StmtKind::If { then: a, otherwise: b, .. }) => {
                *then = self.statements(a, scope)?;
                *otherwise = self.statements(b, scope)?;
            }
            (StmtKind::While { body, .. }, StmtKind::While { body: written, .. })
            | (StmtKind::ForRange { body, .. }, StmtKind::ForRange { body: written, .. })
            | (StmtKind::ForMap { body, .. }, StmtKind::ForMap { body: written, .. }) => {
                *body = self.statements(written, scope)?;
            }
            _ => {}
        }
        Ok(made)
    }

    /// A statement without the statements in it. Apart, its large frame isn't stacked up by them.
    fn header(&mut self, kind: &StmtKind, scope: Scope<'_>) -> Result<StmtKind> {
        let body = Vec::new();
        Ok(match kind {
            StmtKind::Expr(expr) => StmtKind::Expr(self.expression(expr, scope)?),
            StmtKind::Assign { target, op, value } => StmtKind::Assign {
                target: self.target(target, scope)?,
                op: *op,
                value: self.expression(value, scope)?,
            },
            StmtKind::Let { name, ty, value } => StmtKind::Let {
                name: scope.variable(name),
                ty: ty.as_ref().map(|ty| self.type_name(ty, scope)).transpose()?.map(|ty| *ty),
                value: self.optional(value.as_ref(), scope)?,
            },
            StmtKind::If { condition, .. } => {
                let condition = self.expression(condition, scope)?;
                StmtKind::If { condition, then: body, otherwise: Vec::new() }
            }
            StmtKind::While { condition, .. } => {
                StmtKind::While { condition: self.expression(condition, scope)?, body }
            }
            StmtKind::ForRange { variable, from, to, .. } => StmtKind::ForRange {
                variable: scope.variable(variable),
                from: self.expression(from, scope)?,
                to: self.expression(to, scope)?,
                body,
            },
            StmtKind::ForMap { variable, map, .. } => {
                StmtKind::ForMap { variable: scope.variable(variable), map: scope.map(map)?, body }
            }
            StmtKind::Break | StmtKind::Continue | StmtKind::Return => kind.clone(),
        })
    }

    fn target(&mut self, target: &Expr, scope: Scope<'_>) -> Result<Expr> {
        let target = self.expression(target, scope)?;
        if let ExprKind::Map { name, .. } = &target.kind
            && self.map_names.insert(name.clone())
        {
            if self.maps.len() >= MAX_MAPS {
                return Err(target.mark.blame(too_many("maps", MAX_MAPS)));
            }
            self.maps.push(MapDeclaration { name: name.clone(), max_keys: None, evicts: false });
        }
        Ok(target)
    }

    fn optional(&mut self, expr: Option<&Expr>, scope: Scope<'_>) -> Result<Option<Expr>> {
        expr.map(|expr| self.expression(expr, scope)).transpose()
    }

    fn boxed(&mut self, expr: &Expr, scope: Scope<'_>) -> Result<Box<Expr>> {
        self.expression(expr, scope).map(Box::new)
    }

    fn each(&mut self, exprs: &[Expr], scope: Scope<'_>) -> Result<Vec<Expr>> {
        let mut made = Vec::new();
        for expr in exprs {
            made.push(self.expression(expr, scope)?);
        }
        Ok(made)
    }

    fn expression(&mut self, expr: &Expr, scope: Scope<'_>) -> Result<Expr> {
        let (Expr { kind, mark }, scope) = scope.resolve(expr);
        let kind = self.node(mark, |this| match kind {
            ExprKind::Name(name) => match this.find_macro(name, &[], scope) {
                Some(called) => this.macro_call(name, called, &[], scope),
                None => Ok(kind.clone()),
            },
            ExprKind::Call { name, arguments } => this.call(name, arguments, mark, scope),
            ExprKind::Block(body, value) => this.block(body, value.as_deref(), scope),
            _ => this.operation(kind, mark, scope),
        })?;
        self.nodes += weights::of_expression(&kind);
        Ok(Expr { kind, mark: mark.clone() })
    }

    /// A macro's parameter can stand for a type.
    fn type_name(&mut self, ty: &TypeName, scope: Scope<'_>) -> Result<Box<TypeName>> {
        let base = match &ty.base {
            BaseType::Of(inner) => BaseType::Of(self.boxed(inner, scope)?),
            BaseType::Named(None, name) if let Some((passed, outer)) = scope.argument(name) => {
                BaseType::Of(self.boxed(passed, outer)?)
            }
            other => other.clone(),
        };
        Ok(Box::new(TypeName { base, derived: ty.derived.clone(), range: ty.range.clone() }))
    }

    /// A block that is only a value gives way to it, so that a constant stays one.
    fn block(&mut self, body: &[Stmt], value: Option<&Expr>, scope: Scope<'_>) -> Result<ExprKind> {
        Ok(match (self.statements(body, scope)?, self.optional(value, scope)?) {
            (body, Some(value)) if body.is_empty() => value.kind,
            (body, value) => ExprKind::Block(body, value.map(Box::new)),
        })
    }

    fn operation(&mut self, kind: &ExprKind, mark: &Mark, scope: Scope<'_>) -> Result<ExprKind> {
        Ok(match kind {
            ExprKind::Variable(name) if is_parameter(name) => {
                self.arguments.positional(name, mark)?
            }
            ExprKind::Variable(name) => ExprKind::Variable(scope.variable(name)),
            ExprKind::Map { name, key } => ExprKind::Map {
                name: scope.map(name)?,
                key: self.optional(key.as_deref(), scope)?.map(Box::new),
            },
            ExprKind::Tuple(items) => ExprKind::Tuple(self.each(items, scope)?),
            ExprKind::Record(fields) => {
                let field = |(name, value): &(String, Expr)| {
                    Ok((name.clone(), self.expression(value, scope)?))
                };
                ExprKind::Record(fields.iter().map(field).collect::<Result<_>>()?)
            }
            ExprKind::FirstTrue { first, otherwise } => ExprKind::FirstTrue {
                first: self.boxed(first, scope)?,
                otherwise: self.boxed(otherwise, scope)?,
            },
            ExprKind::Type(ty) => ExprKind::Type(self.type_name(ty, scope)?),
            ExprKind::SizeOfType(ty) => ExprKind::SizeOfType(self.type_name(ty, scope)?),
            ExprKind::OffsetOf(ty, path) => {
                ExprKind::OffsetOf(self.type_name(ty, scope)?, path.clone())
            }
            ExprKind::Member { of, name, name_mark } => ExprKind::Member {
                of: self.boxed(of, scope)?,
                name: name.clone(),
                name_mark: name_mark.clone(),
            },
            ExprKind::Slice { of, from, to } => ExprKind::Slice {
                of: self.boxed(of, scope)?,
                from: self.boxed(from, scope)?,
                to: self.boxed(to, scope)?,
            },
            &ExprKind::Fetch { ref base, offset, is_user, bits } => {
                ExprKind::Fetch { base: self.boxed(base, scope)?, offset, is_user, bits }
            }
            ExprKind::ContainerOf { pointer, container, path } => ExprKind::ContainerOf {
                pointer: self.boxed(pointer, scope)?,
                container: self.type_name(container, scope)?,
                path: path.clone(),
            },
            ExprKind::Index { of, index } => {
                ExprKind::Index { of: self.boxed(of, scope)?, index: self.boxed(index, scope)? }
            }
            ExprKind::Unary(op, of) => ExprKind::Unary(*op, self.boxed(of, scope)?),
            ExprKind::Binary(op, left, right) => {
                ExprKind::Binary(*op, self.boxed(left, scope)?, self.boxed(right, scope)?)
            }
            &ExprKind::Step { ref target, by, gives_old } => {
                ExprKind::Step { target: Box::new(self.target(target, scope)?), by, gives_old }
            }
            ExprKind::Conditional { condition, then, otherwise } => ExprKind::Conditional {
                condition: self.boxed(condition, scope)?,
                then: self.boxed(then, scope)?,
                otherwise: self.boxed(otherwise, scope)?,
            },
            ExprKind::Cast(ty, of) => {
                ExprKind::Cast(self.type_name(ty, scope)?, self.boxed(of, scope)?)
            }
            ExprKind::SizeOf(of) => ExprKind::SizeOf(self.boxed(of, scope)?),
            leaf => leaf.clone(),
        })
    }
}

impl<'a> Expander<'a> {
    /// Of several that suit, the one that asks for the most variables and maps.
    fn find_macro(&self, name: &str, arguments: &[Expr], scope: Scope<'_>) -> Option<&'a Macro> {
        let suited = self.macros.get(name)?.iter().filter(|found| scope.suits(arguments, found));
        suited.max_by_key(|found| {
            found.parameters.iter().filter(|name| name.starts_with(['$', '@'])).count()
        })
    }

    fn call(
        &mut self,
        name: &str,
        arguments: &[Expr],
        mark: &Mark,
        scope: Scope<'_>,
    ) -> Result<ExprKind> {
        if let Some(called) = self.find_macro(name, arguments, scope) {
            return self.macro_call(name, called, arguments, scope);
        }
        // A builtin stays in reach with the arguments that no macro of its name takes.
        let is_builtin = || CONTEXT_WORDS.contains(&name) || builtin_names().any(|it| it == name);
        if let Some(namesakes) = self.macros.get(name).filter(|_| !is_builtin()) {
            return Err(unsuited(name, namesakes));
        }
        if name == "str"
            && let Some(text) = self.parameter_text(arguments, scope)?
        {
            return Ok(ExprKind::String(text));
        }
        let arguments = self.each(arguments, scope)?;
        match name {
            "getopt" => self.arguments.getopt(&arguments, mark),
            _ => Ok(ExprKind::Call { name: name.to_owned(), arguments }),
        }
    }

    fn macro_call(
        &mut self,
        name: &str,
        called: &Macro,
        arguments: &[Expr],
        caller: Scope<'_>,
    ) -> Result<ExprKind> {
        if caller.is_within(called) {
            let error = Error::request(format!("the macro `{name}` calls itself"));
            return Err(error.hint("a macro is copied to where it is called; use a loop"));
        }
        self.calls += 1;
        let call = Call { name, called, arguments, caller, serial: self.calls };
        self.expression(&called.body, Scope(Some(&call))).map(|expr| expr.kind)
    }

    /// The value of `str($1)`, `str($1 + SKIP)` or `str($1, LENGTH)`, given the arguments.
    fn parameter_text(&self, arguments: &[Expr], scope: Scope<'_>) -> Result<Option<Vec<u8>>> {
        let Some((first, inner)) = arguments.first().map(|first| scope.resolve(first)) else {
            return Ok(None);
        };
        let (parameter, skip) = match &first.kind {
            ExprKind::Binary(Binary::Add, left, right) => {
                (inner.resolve(left).0, Some(inner.resolve(right).0))
            }
            _ => (first, None),
        };
        let text = match &parameter.kind {
            ExprKind::Variable(name) if is_parameter(name) => self.arguments.text(name)?,
            _ => return Ok(None),
        };
        let constant = |expr: &Expr| match expr.kind {
            ExprKind::Integer { value, .. } => Ok(usize::try_from(value).unwrap_or(usize::MAX)),
            _ => Err(expr.mark.blame(Error::request("with a parameter, this must be a number"))),
        };
        let skip = skip.map_or(Ok(0), constant)?;
        let len = arguments.get(1).map_or(Ok(usize::MAX), |len| constant(scope.resolve(len).0))?;
        Ok(Some(text.unwrap_or_default().bytes().skip(skip).take(len).collect()))
    }
}

fn unsuited(name: &str, namesakes: &[Macro]) -> Error {
    let error = Error::request(format!("these arguments don't suit the macro `{name}`"));
    namesakes.iter().fold(error, |error, found| {
        error.hint(format!("it is `{name}({})`", found.parameters.join(", ")))
    })
}
