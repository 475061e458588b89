//! Walking a script's expressions.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{IntClass, Kind, Type};
use probe_common::plan::{BinaryOp, Expr, Stmt, Width};
use probe_host::error::{Error, Result, with_article};

use super::types::Ty;
use super::value::Value;
use super::{Handler, effort};
use crate::lang::ast::{Binary, TypeName, Unary};
use crate::script::ast::{self, ExprKind};
use crate::script::limits::{MAX_STRING_LEN, weight};
use crate::values::{Number, Operand, literal, member_path};

impl Handler<'_> {
    pub(super) fn value(&mut self, expr: &ast::Expr) -> Result<Value> {
        self.value_of_kind(expr)
            .and_then(|value| self.spend(1 + effort::of_value(&value)).map(|()| value))
            .map_err(|error| expr.mark.blame(error))
    }

    pub(super) fn integer(&mut self, expr: &ast::Expr) -> Result<(Ty, Expr)> {
        self.value(expr)
            .and_then(|value| self.number(value))
            .map_err(|error| expr.mark.blame(error))
    }

    pub(super) fn string(&mut self, expr: &ast::Expr) -> Result<Operand> {
        self.value(expr).and_then(|value| self.text(value)).map_err(|error| expr.mark.blame(error))
    }

    pub(super) fn condition(&mut self, expr: &ast::Expr) -> Result<Expr> {
        self.value(expr).and_then(|value| self.truth(value)).map_err(|error| expr.mark.blame(error))
    }

    pub(super) fn constant(&mut self, expr: &ast::Expr) -> Result<i64> {
        let known = self.value(expr)?.constant().map(u64::cast_signed);
        known.ok_or_else(|| {
            expr.mark
                .blame(Error::request("this must be a number that is known before the script runs"))
        })
    }

    pub(super) fn literal(&mut self, expr: &ast::Expr) -> Result<String> {
        let known =
            literal(&self.string(expr)?).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        known.ok_or_else(|| expr.mark.blame(Error::request("this must be a string in quotes")))
    }

    fn value_of_kind(&mut self, expr: &ast::Expr) -> Result<Value> {
        let size = |size: Option<u64>| {
            size.map(|size| Value::Word(Ty::Literal, Expr::Const(size)))
                .ok_or_else(|| Error::request("the size of this is not known"))
        };
        match &expr.kind {
            ExprKind::Integer(value) => Ok(Value::Word(
                if i64::try_from(*value).is_ok() { Ty::Literal } else { Ty::U64 },
                Expr::Const(*value),
            )),
            ExprKind::Bool(value) => Ok(Value::boolean(Expr::Const((*value).into()))),
            ExprKind::String(text) if text.len() > MAX_STRING_LEN => {
                Err(Error::request(format!("this string is longer than {MAX_STRING_LEN} bytes")))
            }
            ExprKind::String(text) => {
                self.spend(weight(text.len()))?;
                Ok(Value::Object(Operand::text(text, self.lowerer.pointer_space())))
            }
            ExprKind::Name(name) => self.name(name),
            ExprKind::Variable(name) => self.read_variable(name),
            ExprKind::Map { name, key } => {
                let (key, fill) = self.key(name, key.as_deref())?;
                self.read_row(name, key, fill)
            }
            ExprKind::Tuple(parts) => {
                parts.iter().map(|part| self.value(part)).collect::<Result<_>>().map(Value::Tuple)
            }
            ExprKind::Member { of, name } if matches!(&of.kind, ExprKind::Name(args) if args == "args") => {
                Value::of(self.named_argument(name)?)
            }
            ExprKind::Member { of, name } => {
                let of = self.value(of)?;
                self.member(of, name)
            }
            ExprKind::Index { of, index } => {
                let (of, (ty, value)) = (self.value(of)?, self.integer(index)?);
                match (&of, value.as_const()) {
                    (Value::Tuple(_) | Value::Stored(Ty::Tuple(_), ..), Some(index)) => {
                        self.member(of, &index.to_string())
                    }
                    _ => self.element(of, Number { value, bits: 64, signed: ty.is_signed() }),
                }
            }
            ExprKind::Unary(Unary::AddressOf, inner) => self.address_of(inner),
            ExprKind::Unary(op, inner) => {
                let inner = self.value(inner)?;
                self.unary(*op, inner)
            }
            ExprKind::Binary(op, left, right) => {
                let tests_sign = tests_sign_of_result(*op, left, right);
                let (left, right) = (self.value(left)?, self.value(right)?);
                if tests_sign && matches!(&left, Value::Word(ty, _) if ty.is_wide_unsigned()) {
                    self.inference.notes.insert(
                        "`retval` is a `uint64`, and never below 0; for an `int`, write \
                         `(int32)retval`"
                            .into(),
                    );
                }
                self.binary(*op, left, right)
            }
            ExprKind::Step { target, by, gives_old } => {
                self.stepped(target, *by, *gives_old, &expr.mark)
            }
            ExprKind::Conditional { condition, then, otherwise } => {
                match self.condition(condition)? {
                    Expr::Const(known) => self.value(if known != 0 { then } else { otherwise }),
                    condition => {
                        let (then, otherwise) = (self.value(then)?, self.value(otherwise)?);
                        self.choose(condition, then, otherwise)
                    }
                }
            }
            ExprKind::Cast(name, inner) => {
                let (ty, inner) = (self.spelled_type(name)?, self.value(inner)?);
                self.cast(inner, ty)
            }
            ExprKind::SizeOfType(name) => size(self.spelled_type(name)?.size()),
            ExprKind::SizeOf(inner) => {
                let inner = self.value(inner)?;
                size(self.operand(inner)?.ty.size())
            }
            ExprKind::OffsetOf(name, path) => size(Some(
                member_path(&self.spelled_type(name)?, path.iter().map(String::as_str))?.bit_offset
                    / 8,
            )),
            ExprKind::Call { name, arguments } => self.call(name, arguments),
            ExprKind::Block(body, last) => self.scoped(|handler| {
                let body = handler.statements(body)?;
                let value = last
                    .as_ref()
                    .map_or(Ok(Value::Nothing(Vec::new())), |last| handler.value(last))?;
                handler.after(value, body)
            }),
        }
    }

    pub(super) fn spelled_type(&self, name: &TypeName) -> Result<Type> {
        self.program.definitions.spelled(&self.lowerer, name).map_err(Error::unmarked)
    }

    pub(super) fn declared_type(&mut self, name: &TypeName) -> Result<Ty> {
        let example = Operand::computed(
            self.spelled_type(name)?,
            Expr::Const(0),
            self.lowerer.pointer_space(),
        );
        self.type_of(&Value::of(example)?)
    }

    fn member(&mut self, of: Value, name: &str) -> Result<Value> {
        let missing =
            |count: usize| Error::request(format!("this tuple has {count} parts, numbered from 0"));
        match of {
            Value::Tuple(mut parts) => {
                let count = parts.len();
                let index = name.parse().ok().filter(|index| *index < count);
                let index: usize = index.ok_or_else(|| missing(count))?;
                let mut others = parts.iter().enumerate().filter(|(at, _)| *at != index);
                if others.all(|(_, part)| part.clone().effects().is_empty()) {
                    return Ok(parts.swap_remove(index));
                }
                // All parts are worked out, in their order.
                let tuple = Value::Tuple(parts);
                let ty = self.type_of(&tuple)?;
                let (span, fill) = self.fresh_copy(tuple, &ty)?;
                self.member(Value::Stored(ty, span, fill), name)
            }
            Value::Stored(ty @ Ty::Tuple(_), span, fill) => {
                let parts = ty.parts();
                let (offset, part) = name
                    .parse::<usize>()
                    .ok()
                    .and_then(|index| parts.get(index))
                    .ok_or_else(|| missing(parts.len()))?;
                Ok(Value::load((*part).clone(), span.part(*offset, part.size()), fill))
            }
            other => {
                let of = self.operand(other)?;
                Value::of(self.lowerer.member(&of, name, &(0..0)).map_err(Error::unmarked)?)
            }
        }
    }

    fn element(&mut self, of: Value, index: Number) -> Result<Value> {
        let of = self.operand(of)?;
        if index.value.as_const().is_some() {
            return Value::of(of.element(index)?);
        }
        let width = of.element_type().and_then(Type::size).and_then(Width::from_bytes);
        match (of.ty.kind(), &of.location, width) {
            // A script's own copy can be indexed at run time, however long it is.
            (Kind::Array { element, .. }, Location::Buffer(span, fill), Some(width)) => {
                let offset = index.value.with_const(BinaryOp::Mul, width.bytes().into());
                let value = Expr::Peek(span.indexed(0, offset), width).after(fill.clone());
                Value::of(Operand::computed(element.clone(), value, of.space))
            }
            // Here each element is a choice of its own, and all share one array and one index.
            (
                Kind::Array { .. },
                Location::Word(_) | Location::Constant(_) | Location::Pieces(_),
                _,
            ) => {
                let (mut of, mut steps) = (of, Vec::new());
                if let Location::Word(word) = of.location {
                    of.location = Location::word(self.lowerer.builder.keep(word, &mut steps));
                }
                let value = self.lowerer.builder.keep(index.value, &mut steps);
                self.after(Value::of(of.element(Number { value, ..index })?)?, steps)
            }
            _ => Value::of(of.element(index)?),
        }
    }

    fn choose(&mut self, condition: Expr, then: Value, otherwise: Value) -> Result<Value> {
        if let (Value::Nothing(_), _) | (_, Value::Nothing(_)) = (&then, &otherwise) {
            return Ok(Value::Nothing(vec![Stmt::If {
                condition,
                then: then.effects(),
                otherwise: otherwise.effects(),
            }]));
        }
        let (a, b) = (self.type_of(&then)?, self.type_of(&otherwise)?);
        let ty = a.unify(&b).ok_or_else(|| {
            Error::request(format!(
                "one side is {}, and the other {}",
                with_article(&a),
                with_article(&b)
            ))
        })?;
        if let (Value::Word(_, then), Value::Word(_, otherwise)) = (&then, &otherwise) {
            return Ok(Value::Word(ty, condition.select(then.clone(), otherwise.clone())));
        }
        let span = self.lowerer.builder.buffer(ty.size());
        let choice = Stmt::If {
            condition,
            then: self.store(then, &ty, span)?,
            otherwise: self.store(otherwise, &ty, span)?,
        };
        Ok(Value::load(ty, span, vec![Stmt::Clear(span.buffer), choice]))
    }

    fn cast(&mut self, inner: Value, ty: Type) -> Result<Value> {
        let from = self.type_of(&inner)?;
        match (ty.kind(), &from) {
            (Kind::Int { class: IntClass::Bool, .. }, _) => Ok(Value::boolean(self.truth(inner)?)),
            // An array and an integer of one size are the same bytes.
            (Kind::Int { size, .. }, Ty::Object(own, _)) if own.size() == Some((*size).into()) => {
                let inner = self.operand(inner)?;
                Value::of(Operand::new(ty, inner.location, inner.space))
            }
            (Kind::Enum { size, signed, values, .. }, _) => Ok(Value::Word(
                Ty::Enum { bits: size * 8, signed: *signed, names: values.clone() },
                self.number(inner)?.1.extend(size * 8, *signed),
            )),
            (Kind::Int { size: size @ 1..=8, signed, .. }, _) => Ok(Value::Word(
                Ty::Int { bits: size * 8, signed: *signed },
                self.number(inner)?.1.extend(size * 8, *signed),
            )),
            (Kind::Pointer(target), _) => {
                let (from, address) = self.number(inner)?;
                Ok(Value::Word(
                    Ty::Pointer(target.clone(), self.address_space(&from).after_cast()),
                    address,
                ))
            }
            (Kind::Array { element, len }, _) if from.is_number() => {
                let inner = self.operand(inner)?;
                let len = len
                    .filter(|len| *len > 0)
                    .or_else(|| inner.ty.size()?.checked_div(element.size()?));
                let ty = Some(element.array(len))
                    .filter(|ty| ty.size() <= Some(8))
                    .ok_or_else(|| Error::request("an integer has 8 bytes at most"))?;
                Value::of(Operand::new(ty, inner.location, inner.space))
            }
            _ => Err(Error::request(format!("{} can't be cast to `{ty}`", with_article(&from)))
                .hint(format!("to read memory as one, write `*({})p`", ty.pointer()))),
        }
    }
}

/// As in `retval < 0` and `retval == -2`.
fn tests_sign_of_result(op: Binary, left: &ast::Expr, right: &ast::Expr) -> bool {
    matches!(&left.kind, ExprKind::Name(name) if name == "retval")
        && matches!(
            (op, &right.kind),
            (Binary::Lt | Binary::Ge, ExprKind::Integer(0))
                | (Binary::Eq | Binary::Ne, ExprKind::Unary(Unary::Negate, _))
        )
}
