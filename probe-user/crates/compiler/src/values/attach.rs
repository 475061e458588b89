//! The front end of `attach`. Its names and sigils need nothing but the site.

use probe_binary::debuginfo::dwarf::Global;
use probe_binary::types::Type;
use probe_common::plan::PlanBuilder;
use probe_host::error::{Error, Result};

use super::{EntryValue, FrontEnd, Lowerer, Operand, Value, builtin_names};
use crate::lang::ast::{Argument, Expr, ExprKind, TypeName};
use crate::lang::parser::parse_argument;

/// Some operators repeat an operand, so nesting them multiplies the work.
const MAX_NODES: usize = 5000;

impl Lowerer<'_> {
    /// Parses an EXPR here, where it is known which names are types.
    pub fn parse(&mut self, text: &str) -> Result<Argument> {
        let (spot, mut scratch) = (self.other_end.clone(), PlanBuilder::default());
        let mut other = spot.as_ref().map(|spot| Lowerer::new(self.around, spot, &mut scratch));
        let visible = [Some(self.visible()), other.as_mut().map(Lowerer::visible)];
        let is_type = |name: &str| {
            let first = name.split('.').next();
            let mut visible = visible.iter().flatten().flat_map(|all| all.iter());
            visible.all(|visible| Some(visible.name.as_str()) != first)
                && self.in_own_unit(Global::Variable, name).is_none()
                && (self.is_type_name(name) || other.iter().any(|it| it.is_type_name(name)))
        };
        parse_argument(text, &is_type)
    }

    pub(crate) fn lower(&mut self, expr: &Expr) -> Result<Operand> {
        self.place(expr).and_then(|value| self.recordable(value))
    }

    /// Lowers an EXPR, and applies its `:TYPE`.
    pub(crate) fn lower_argument(&mut self, argument: &Argument) -> Result<Operand> {
        let operand = self.lower(&argument.expr)?;
        match argument.conversion {
            Some(conversion) => self.convert(operand, conversion),
            None => Ok(operand),
        }
    }
}

impl<'a> FrontEnd<'a> for Lowerer<'a> {
    fn lowerer(&mut self) -> &mut Self {
        self
    }

    fn own_value(&mut self, expr: &Expr) -> Result<Option<Value>> {
        if let Some(operand) = self.value_of_span(expr)? {
            return Ok(Some(Value::from_recordable(operand)));
        }
        let operand = match &expr.kind {
            ExprKind::Name(name) => self.source_name(name)?,
            ExprKind::Variable(name) => self.context(name.trim_start_matches('$'))?,
            ExprKind::Register(register) => self.register(*register)?,
            _ => return Ok(None),
        };
        Ok(Some(Value::from_recordable(operand)))
    }

    fn resolve_type(&self, name: &TypeName) -> Result<Type> {
        self.spelled_type(name)
    }

    /// Equal expressions share one saved value, wherever they stand.
    fn save_at_entry(&mut self, wanted: &EntryValue) -> Result<Operand> {
        if let Some((_, saved)) = self.entry_values.iter().find(|(other, _)| other == wanted) {
            return Ok(saved.clone());
        }
        let saved =
            self.carry_from_entry(&wanted.expr.mark.label(), |entry| wanted.lower(entry))?;
        self.entry_values.push((wanted.clone(), saved.clone()));
        Ok(saved)
    }

    fn charge(&mut self, value: &Value) -> Result<()> {
        if value.node_count() <= MAX_NODES {
            return Ok(());
        }
        Err(Error::request("this takes too many steps for a probe")
            .hint("record its parts, and combine them afterwards"))
    }

    fn unknown_function(&self, name: &str) -> Error {
        let message =
            format!("there is no helper `{name}`, and probes can't call the program's functions");
        Error::request(message)
            .suggest(name, builtin_names())
            .hint(format!("the helpers: {}", Vec::from_iter(builtin_names()).join(", ")))
    }
}
