//! `&$variable`. A variable lives in the handler and has no address, so such a pointer names its
//! variable in its type, and holds only an offset. It can be kept in another variable, cast, moved
//! along and followed.

use probe_binary::debuginfo::location::{Location, words};
use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::plan::{Expr, Stmt, Word};
use probe_host::error::{Error, Result};

use super::Handler;
use crate::lang::ast::{self, Binary, ExprKind, Unary};
use crate::values::{FrontEnd, Operand, Ty, Value, type_named};

impl Handler<'_> {
    /// `None` if the expression neither makes such a pointer nor uses one in a way of its own.
    pub(super) fn with_reference(&mut self, expr: &ast::Expr) -> Result<Option<Value>> {
        let node = |kind| ast::Expr { kind, mark: expr.mark.clone() };
        let followed = |pointer| Box::new(node(ExprKind::Unary(Unary::Dereference, pointer)));
        match &expr.kind {
            ExprKind::Unary(Unary::AddressOf, of) if let ExprKind::Variable(name) = &of.kind => {
                let variable = self.key_of_variable(name)?;
                Ok(Value::Word(Ty::Reference { variable, target: None }, 0.into()))
            }
            ExprKind::Unary(Unary::Dereference, of) if self.is_reference(of) => self.follow(of),
            ExprKind::Cast(name, of) if self.is_reference(of) => {
                match (type_named(self, name)?.kind(), self.value(of)?) {
                    (
                        Kind::Pointer(target),
                        Value::Word(Ty::Reference { variable, .. }, offset),
                    ) => Ok(Value::Word(
                        Ty::Reference { variable, target: Some(target.clone()) },
                        offset,
                    )),
                    _ => Err(Error::request(
                        "a variable has no address, so this can only be cast to another pointer",
                    )),
                }
            }
            ExprKind::Member { of, name, name_mark } if self.is_reference(of) => {
                let (of, name, name_mark) = (followed(of.clone()), name.clone(), name_mark.clone());
                self.place(&node(ExprKind::Member { of, name, name_mark }))
            }
            ExprKind::Index { of, index } if self.is_reference(of) => {
                self.follow(&node(ExprKind::Binary(Binary::Add, of.clone(), index.clone())))
            }
            _ => return Ok(None),
        }
        .map(Some)
    }

    /// Tells without lowering the expression.
    fn is_reference(&self, expr: &ast::Expr) -> bool {
        match &expr.kind {
            ExprKind::Unary(Unary::AddressOf, of) => matches!(of.kind, ExprKind::Variable(_)),
            ExprKind::Variable(name) => {
                matches!(self.type_of_variable(name), Some(Ty::Reference { .. }))
            }
            ExprKind::Cast(_, of)
            | ExprKind::Step { target: of, .. }
            | ExprKind::Binary(Binary::Add | Binary::Sub, of, _) => self.is_reference(of),
            _ => false,
        }
    }

    fn follow(&mut self, pointer: &ast::Expr) -> Result<Value> {
        let Value::Word(Ty::Reference { variable, target }, offset) = self.value(pointer)? else {
            return Err(Error::request("this points to no variable"));
        };
        let value = self.read_variable_at(variable)?;
        match target {
            None => self.lowerer.after(value, vec![Stmt::Check(offset)]),
            Some(target) => self.reinterpreted(value, offset, target),
        }
    }

    /// Reads some of a value's bytes as another type. Those outside it are `undefined`.
    fn reinterpreted(&mut self, value: Value, offset: Expr, target: Type) -> Result<Value> {
        let ty = self.lowerer.type_of(&value)?;
        let size = target.size().filter(|size| (1..=ty.size().into()).contains(size));
        let size = size
            .ok_or_else(|| Error::request(format!("`{target}` doesn't fit in this variable")))?
            as u32;
        let (whole, mut steps) = self.lowerer.fresh_copy(value, &ty)?;
        let offset = self.lowerer.builder.keep(offset, &mut steps);
        let part = self.lowerer.builder.buffer(size);
        steps
            .push(Stmt::require((&offset).at_most(u64::from(ty.size() - size)), Status::Undefined));
        let copy = |(at, width)| {
            part.poke(at, width, Expr::Peek(whole.indexed(at, offset.clone()), width))
        };
        steps.extend(words(size).map(copy));
        let location = Location::Buffer(part, steps);
        Ok(Value::Object(Operand::new(target, location, self.lowerer.pointer_space())))
    }
}
