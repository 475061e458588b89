//! What names mean within one call of a macro.

use probe_host::error::{Error, Result};

use crate::lang::ast::{Expr, ExprKind};
use crate::lang::parser::is_parameter;
use crate::script::syntax::item::Macro;

/// None in a probe's own text.
#[derive(Clone, Copy)]
pub(super) struct Scope<'s>(pub(super) Option<&'s Call<'s>>);

pub(super) struct Call<'s> {
    pub(super) name: &'s str,
    pub(super) called: &'s Macro,
    /// As written, so their names belong to `caller`.
    pub(super) arguments: &'s [Expr],
    pub(super) caller: Scope<'s>,
    /// Keeps this call's variables apart from all others.
    pub(super) serial: usize,
}

impl<'s> Scope<'s> {
    /// What was passed for a parameter, and the scope that it was written in.
    pub(super) fn argument(self, parameter: &str) -> Option<(&'s Expr, Self)> {
        let call = self.0?;
        let index = call.called.parameters.iter().position(|name| name == parameter)?;
        Some((call.arguments.get(index)?, call.caller))
    }

    /// Follows a name to the expression that was passed for it.
    pub(super) fn resolve(self, expr: &'s Expr) -> (&'s Expr, Self) {
        let passed = if let ExprKind::Name(name) = &expr.kind { self.argument(name) } else { None };
        passed.map_or((expr, self), |(expr, scope)| scope.resolve(expr))
    }

    pub(super) fn variable(self, name: &str) -> String {
        let Some(call) = self.0 else { return name.to_owned() };
        match self.argument(name).map(|(expr, scope)| scope.resolve(expr)) {
            Some((Expr { kind: ExprKind::Variable(outer), .. }, scope)) => scope.variable(outer),
            _ => format!("{name}#{}", call.serial),
        }
    }

    pub(super) fn map(self, name: &str) -> Result<String> {
        let Some(call) = self.0 else { return Ok(name.to_owned()) };
        match self.argument(name).map(|(expr, scope)| scope.resolve(expr)) {
            Some((Expr { kind: ExprKind::Map { name, .. }, .. }, scope)) => scope.map(name),
            _ => Err(Error::request(format!("the macro `{}` can't see `{name}`", call.name))
                .hint(format!("add `{name}` to its parameters, and pass the map in"))),
        }
    }

    pub(super) fn is_within(self, called: &Macro) -> bool {
        std::iter::successors(self.0, |call| call.caller.0)
            .any(|call| std::ptr::eq(call.called, called))
    }

    /// Whether these arguments, written here, suit a macro's parameters.
    pub(super) fn suits(self, arguments: &'s [Expr], called: &Macro) -> bool {
        let fits = |(parameter, argument): (&String, &'s Expr)| match &self.resolve(argument).0.kind
        {
            ExprKind::Variable(name) if parameter.starts_with('$') => !is_parameter(name),
            ExprKind::Map { key: None, .. } if parameter.starts_with('@') => true,
            _ => !parameter.starts_with(['$', '@']),
        };
        arguments.len() == called.parameters.len()
            && called.parameters.iter().zip(arguments).all(fits)
    }
}
