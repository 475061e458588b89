//! Strings and buffers: `str()`, `buf()` and `strncmp()`.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::plan::{BinaryOp, Expr, Space, Span, Stmt, UnaryOp, Width};
use probe_common::script::Rendering;
use probe_host::error::{Error, Result};

use super::Handler;
use super::types::Ty;
use super::value::Value;
use crate::script::ast;
use crate::values::{Operand, copy_into, literal, string_into};

impl Handler<'_> {
    /// The bytes of an array or a struct, or those that an address leads to; and their size, if it is known.
    pub(super) fn bytes_at(&mut self, expr: &ast::Expr) -> Result<(Location, Option<u64>, Space)> {
        let value = self.value(expr)?;
        self.bytes_of(value)
    }

    fn bytes_of(&mut self, value: Value) -> Result<(Location, Option<u64>, Space)> {
        if self.type_of(&value).is_ok_and(|ty| ty.is_number()) {
            let (ty, address) = self.number(value)?;
            let space = self.address_space(&ty);
            return Ok((Location::memory(space, address.unary(UnaryOp::NonNull)), None, space));
        }
        self.operand(value).map(|operand| (operand.location, operand.ty.size(), operand.space))
    }

    /// Reads a Go or Rust string, also within a tuple. Until its text is needed it stays a struct,
    /// so that a script can name its members.
    pub(super) fn with_text_read(&mut self, value: Value) -> Result<Value> {
        match value {
            Value::Object(operand) => Ok(Value::Object(self.lowerer.terminated(operand))),
            Value::Tuple(parts) => {
                let parts = parts.into_iter().map(|part| self.with_text_read(part));
                parts.collect::<Result<_>>().map(Value::Tuple)
            }
            Value::Stored(Ty::Object(ty, space), span, fill) => {
                let header = Operand::new(ty.clone(), Location::Buffer(span, Vec::new()), space);
                if !header.is_counted_string() {
                    return Ok(Value::Stored(Ty::Object(ty, space), span, fill));
                }
                let text = self.lowerer.terminated(header);
                self.after(Value::Object(text), fill)
            }
            other => Ok(other),
        }
    }

    /// `strlen()`. A Go or Rust string knows its length, however long it is.
    pub(super) fn length_of_string(&mut self, expr: &ast::Expr) -> Result<Value> {
        let value = self.value(expr)?;
        let text = match self.operand(value.clone()) {
            Ok(operand) if operand.is_counted_string() => operand,
            _ => self.text(value).map_err(|error| expr.mark.blame(error))?,
        };
        Ok(Value::Word(Ty::U64, self.lowerer.string_length(&text)?))
    }

    /// A negative one is undefined.
    fn length(&mut self, expr: &ast::Expr) -> Result<Expr> {
        let (ty, length) = self.integer(expr)?;
        if !ty.is_signed() || length.as_const().is_some_and(|known| known.cast_signed() >= 0) {
            return Ok(length);
        }
        Ok(self.lowerer.builder.with(length, |_, length| {
            let is_negative = length.clone().with_const(BinaryOp::Lt { signed: true }, 0);
            is_negative.select(Expr::Absent(Status::Undefined), length)
        }))
    }

    pub(super) fn string_at(
        &mut self,
        address: &ast::Expr,
        length: Option<&ast::Expr>,
    ) -> Result<Value> {
        let max = u64::from(self.lowerer.around.limits.max_string);
        let value = self.value(address).and_then(|value| self.with_text_read(value))?;
        let ((location, size, space), length) =
            (self.bytes_of(value)?, length.map(|length| self.length(length)).transpose()?);
        let room = size.unwrap_or(max).min(max);
        let text = |len| Operand::new(Type::char().array(Some(len)), location.clone(), space);
        Ok(match length {
            None => Value::Object(text(room)),
            Some(Expr::Const(0)) => Value::Object(Operand::text(b"", space)),
            Some(Expr::Const(known)) => Value::Object(text(known.min(room))),
            Some(length) => {
                // Cut in a copy first, so that only zeros follow it.
                let ty = Ty::Text(room as u32 + 1);
                let (draft, mut fill) = (self.lowerer.builder.buffer(ty.size()), Vec::new());
                let length = self.lowerer.builder.keep(length, &mut fill);
                match location {
                    Location::Memory(space, address) => {
                        fill.extend([
                            Stmt::Clear(draft.buffer),
                            Stmt::Read {
                                to: draft.part(0, room as u32),
                                space,
                                address,
                                length: Some(length),
                            },
                        ]);
                    }
                    _ => {
                        fill.extend(string_into(
                            &text(room),
                            draft.part(0, room as u32 + 1),
                            None,
                        )?);
                        let cut =
                            Stmt::Poke(draft.indexed(0, length.clone()), Width::W8, Expr::Const(0));
                        fill.push(Stmt::when(
                            length.with_const(BinaryOp::Lt { signed: false }, room),
                            vec![cut],
                        ));
                    }
                }
                fill.extend(self.zeros_after_end(draft));
                Value::Stored(ty, draft, fill)
            }
        })
    }

    /// Equal strings must be equal bytes, so that they make the same key.
    fn zeros_after_end(&mut self, text: Span) -> [Stmt; 2] {
        let (at, has_ended) = (self.lowerer.builder.local(), self.lowerer.builder.local());
        let place = text.indexed(0, Expr::Local(at));
        let step = Stmt::If {
            condition: Expr::Local(has_ended),
            then: vec![Stmt::Poke(place.clone(), Width::W8, Expr::Const(0))],
            otherwise: vec![Stmt::Set(has_ended, Expr::Peek(place, Width::W8).is_zero())],
        };
        [
            Stmt::Set(has_ended, Expr::Const(0)),
            Stmt::Loop {
                counter: at,
                count: Expr::Const(text.len.into()),
                limit: text.len,
                body: vec![step],
            },
        ]
    }

    pub(super) fn buffer_at(
        &mut self,
        address: &ast::Expr,
        length: Option<&ast::Expr>,
    ) -> Result<Value> {
        let (location, size, _) = self.bytes_at(address)?;
        let length =
            length.map(|length| self.length(length)).transpose()?.or(size.map(Expr::Const));
        let length = length.ok_or_else(|| Error::request("buf() needs a length for an address"))?;
        let room = length
            .as_const()
            .unwrap_or(u64::MAX)
            .min(size.unwrap_or(u64::MAX))
            .min(self.lowerer.around.limits.max_string.into()) as u32;
        let is_whole = length.as_const().is_some();
        let ty = Ty::rendered(Rendering::Buffer { size: room });
        let span = self.lowerer.builder.buffer(ty.size());
        let mut fill = vec![Stmt::Clear(span.buffer)];
        let length = self.lowerer.builder.keep(length, &mut fill);
        let length = length
            .clone()
            .with_const(BinaryOp::Lt { signed: false }, room.into())
            .select(length, Expr::Const(room.into()));
        fill.push(span.poke(0, Width::W64, length.clone()));
        fill.extend(match location {
            Location::Memory(space, address) if room > 0 => {
                vec![Stmt::Read { to: span.part(8, room), space, address, length: Some(length) }]
            }
            other => {
                // Equal buffers must be equal bytes, so that they make the same key.
                let counter = self.lowerer.builder.local();
                let is_beyond = length.binary(BinaryOp::Le { signed: false }, Expr::Local(counter));
                let zero =
                    Stmt::Poke(span.indexed(8, Expr::Local(counter)), Width::W8, Expr::Const(0));
                let mut copy = copy_into(&other, span.part(8, room));
                copy.extend((!is_whole && room > 0).then(|| Stmt::Loop {
                    counter,
                    count: Expr::Const(room.into()),
                    limit: room,
                    body: vec![Stmt::when(is_beyond, vec![zero])],
                }));
                copy
            }
        });
        Ok(Value::Stored(ty, span, fill))
    }

    /// Zero if the strings start alike, and one if not.
    pub(super) fn compare_starts(
        &mut self,
        a: &ast::Expr,
        b: &ast::Expr,
        length: &ast::Expr,
    ) -> Result<Value> {
        let length = u64::try_from(self.constant(length)?)
            .map_err(|_| Error::request("the length must not be negative"))?;
        let (a, b) = (self.string(a)?, self.string(b)?);
        let (a, b) = (first_characters(&a, length)?, first_characters(&b, length)?);
        Ok(Value::Word(
            Ty::U64,
            if length == 0 { Expr::Const(0) } else { self.lowerer.texts_equal(&a, &b)?.is_zero() },
        ))
    }
}

/// A string cut to so many characters.
fn first_characters(text: &Operand, length: u64) -> Result<Operand> {
    Ok(match literal(text) {
        Some(known) => Operand::text(&known[..known.len().min(length as usize)], text.space),
        None if matches!(text.ty.kind(), Kind::Array { .. }) => Operand {
            ty: Type::char().array(Some(length.min(text.ty.size().unwrap_or(length)))),
            ..text.clone()
        },
        None => {
            Operand::new(Type::char().array(Some(length)), text.dereference()?.location, text.space)
        }
    })
}
