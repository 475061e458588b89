//! `&`. A script's numbers don't remember where they were read, so its operand is looked up anew.

use probe_binary::debuginfo::location::Location;
use probe_host::error::{Error, Result};

use super::Handler;
use super::value::Value;
use crate::lang::ast::Unary;
use crate::script::ast::{self, ExprKind};
use crate::values::{Number, Operand};

impl Handler<'_> {
    pub(super) fn address_of(&mut self, expr: &ast::Expr) -> Result<Value> {
        let place = self.place(expr).map_err(|error| expr.mark.blame(error))?;
        let place = place.filter(|place| !matches!(place.location, Location::Buffer(..)));
        let place = place.ok_or_else(|| {
            Error::request("this has no address in the traced program")
                .hint("`&` takes a variable of the source, a member or an element")
        })?;
        Value::of(place.address()?)
    }

    /// `None` for a value of the script's own.
    fn place(&mut self, expr: &ast::Expr) -> Result<Option<Operand>> {
        Ok(Some(match &expr.kind {
            ExprKind::Name(name) if self.builtin(name)?.is_none() => {
                self.lowerer.name(name).map_err(Error::unmarked)?
            }
            ExprKind::Member { of, name } if matches!(&of.kind, ExprKind::Name(args) if args == "args") => {
                self.named_argument(name)?
            }
            ExprKind::Member { of, name } => {
                let of = self.operand_of(of)?;
                self.lowerer.member(&of, name, &(0..0)).map_err(Error::unmarked)?
            }
            ExprKind::Index { of, index } => {
                let (of, (ty, value)) = (self.operand_of(of)?, self.integer(index)?);
                of.element(Number { value, bits: 64, signed: ty.is_signed() })?
            }
            ExprKind::Unary(Unary::Dereference, pointer) => {
                self.operand_of(pointer)?.dereference()?
            }
            _ => match self.value(expr)? {
                Value::Object(operand) => operand,
                _ => return Ok(None),
            },
        }))
    }

    fn operand_of(&mut self, expr: &ast::Expr) -> Result<Operand> {
        self.value(expr).and_then(|value| self.operand(value))
    }
}
