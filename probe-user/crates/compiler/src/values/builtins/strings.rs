//! The builtins for strings and buffers.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::plan::{BinaryOp, BufferRange, Expr, Space, Stmt, UnaryOp, Width, Word};
use probe_host::error::{Error, Result};

use super::CallArgument;
use crate::values::copying::copy_into;
use crate::values::library::View;
use crate::values::string_search::NOT_FOUND;
use crate::values::strings::{literal, string_into};
use crate::values::{Form, Lowerer, Operand, Ty, Value};

impl Lowerer<'_> {
    /// The bytes of an array or a struct, or those that an address leads to; and their size, if it is known.
    pub(super) fn bytes_of(&self, value: Value) -> Result<(Location, Option<u64>, Space)> {
        if self.type_of(&value).is_ok_and(|ty| ty.is_number()) {
            let (ty, address) = self.number(value)?;
            let space = self.address_space(&ty);
            return Ok((Location::memory(space, address.unary(UnaryOp::NonNull)), None, space));
        }
        self.operand(value).map(|operand| (operand.location, operand.ty.size(), operand.space))
    }

    /// `strlen()`. A library's string knows its length, however long it is.
    pub(super) fn length_of_string(&mut self, text: &CallArgument<'_>) -> Result<Value> {
        let text = match text.operand(self) {
            Ok(operand) if operand.is_library_text() => operand,
            _ => text.string(self)?,
        };
        Ok(Value::Word(Ty::U64, self.length_of(&text)?))
    }

    pub(super) fn length_of_any(&mut self, of: &CallArgument<'_>) -> Result<Value> {
        let operand = of.operand(self)?;
        Ok(Value::Word(Ty::I64, self.length_of(&operand).map_err(|error| of.blame(error))?))
    }

    /// The argument of `str()` or `buf()`, with a library type's content in its place.
    fn content<'e>(&mut self, of: &CallArgument<'e>) -> Result<CallArgument<'e>> {
        let value = match of.operand(self) {
            Ok(operand) if View::of(&operand).is_some() => Value::Object(self.content_of(operand)?),
            _ => of.value.clone(),
        };
        Ok(CallArgument { value, expr: of.expr })
    }

    pub(super) fn starts_with(
        &mut self,
        text: &CallArgument<'_>,
        start: &CallArgument<'_>,
    ) -> Result<Value> {
        let (text, start) = (text.string(self)?, start.string(self)?);
        self.strings_agree(&text, &start, false).map(Value::boolean)
    }

    pub(super) fn contains(
        &mut self,
        text: &CallArgument<'_>,
        part: &CallArgument<'_>,
    ) -> Result<Value> {
        if let Ok(container) = text.operand(self)
            && let Some(found) = self.has_item(&container, &part.value)?
        {
            return Ok(Value::boolean(found));
        }
        let (text, part) = (text.string(self)?, part.string(self)?);
        Ok(Value::boolean(self.string_position(&text, &part)?.differs_from(NOT_FOUND)))
    }

    pub(super) fn position(
        &mut self,
        text: &CallArgument<'_>,
        part: &CallArgument<'_>,
    ) -> Result<Value> {
        let (text, part) = (text.string(self)?, part.string(self)?);
        Ok(Value::Word(Ty::I64, self.string_position(&text, &part)?))
    }

    pub(super) fn concatenation(
        &mut self,
        first: &CallArgument<'_>,
        second: &CallArgument<'_>,
    ) -> Result<Value> {
        let (first, second) = (first.string(self)?, second.string(self)?);
        self.joined_strings(&first, &second)
    }

    /// The size of a string's array, or else its length.
    pub(super) fn capacity(&mut self, text: &CallArgument<'_>) -> Result<Value> {
        let size = text.string(self)?.ty;
        match size.size().filter(|_| matches!(size.kind(), Kind::Array { .. })) {
            Some(size) => Ok(Value::Word(Ty::I64, size.into())),
            None => self.length_of_string(text),
        }
    }

    /// The difference of the first bytes that differ, or zero.
    pub(super) fn compare_bytes(
        &mut self,
        sides: [&CallArgument<'_>; 2],
        count: &CallArgument<'_>,
    ) -> Result<Value> {
        let most = self.around.limits.max_string;
        let count = u32::try_from(count.constant(self)?).ok().filter(|count| *count <= most);
        let count =
            count.ok_or_else(|| Error::request(format!("memcmp() compares 0 to {most} bytes")))?;
        let [at, difference] = self.builder.locals();
        let (mut steps, mut bytes) = (Vec::new(), Vec::new());
        for side in sides {
            let ((location, size, _), copy) =
                (self.bytes_of(side.value.clone())?, self.builder.buffer(count + 1));
            if let Some(size) = size.filter(|size| *size < count.into()) {
                return Err(side.blame(Error::request(format!("this has only {size} bytes"))));
            }
            steps.extend(copy_into(&location, copy.part(0, count)));
            bytes.push(Expr::Peek(copy.indexed(0, at.into()), Width::W8));
        }
        let body = vec![
            difference.set(&bytes[0] - &bytes[1]),
            Stmt::when(difference.into(), vec![Stmt::Break]),
        ];
        steps.extend([
            difference.set(0),
            Stmt::Loop {
                counter: at,
                count: u64::from(count).into(),
                limit: count,
                is_elastic: false,
                body,
            },
        ]);
        Ok(Value::Word(
            Ty::I64,
            if count == 0 { 0.into() } else { Expr::Local(difference).after(steps) },
        ))
    }

    /// How many bytes `str()` or `buf()` is asked for: the `given` number, or else those of a
    /// slice. A negative number is undefined.
    fn length(
        &mut self,
        of: &CallArgument<'_>,
        given: Option<&CallArgument<'_>>,
    ) -> Result<Option<Expr>> {
        let (ty, length) = match (given, &of.value) {
            (Some(given), _) => given.integer(self)?,
            (None, Value::Object(slice @ Operand { form: Form::Slice(count), .. })) => {
                (Ty::U64, count.clone().with_const(BinaryOp::Mul, slice.dereference()?.stride()?))
            }
            (None, Value::Object(text)) if let Some(length) = text.counted_length() => {
                (Ty::U64, length)
            }
            _ => return Ok(None),
        };
        if !ty.is_signed() || length.as_const().is_some_and(|known| known.cast_signed() >= 0) {
            return Ok(Some(length));
        }
        Ok(Some(self.builder.with(length, |_, length| {
            let is_negative = length.clone().with_const(BinaryOp::Lt { signed: true }, 0);
            is_negative.select(Expr::Absent(Status::Undefined), length)
        })))
    }

    /// The most bytes that `str()` or `buf()` counts. That is one more than are shown, so that a
    /// longer value can be marked as cut.
    fn most_bytes(&self) -> u64 {
        u64::from(self.around.limits.max_string) + 1
    }

    pub(super) fn string_at(
        &mut self,
        address: &CallArgument<'_>,
        length: Option<&CallArgument<'_>>,
    ) -> Result<Value> {
        let max = self.most_bytes();
        let address = &match address.operand(self).ok().and_then(|it| self.untyped_go_text(&it)) {
            Some(text) => CallArgument { value: Value::Object(text), expr: address.expr },
            None => self.content(address)?,
        };
        let value = address.value.clone();
        if let (Value::Object(Operand { form: Form::Counted, .. }), None) = (&value, length) {
            return Ok(value);
        }
        let ((location, size, space), length) =
            (self.bytes_of(value)?, self.length(address, length)?);
        let room = size.unwrap_or(max).min(max);
        let text = |len| {
            Operand::new(Type::char().array(Some(len)), location.clone(), space).in_form(Form::Text)
        };
        Ok(match length {
            None => Value::Object(text(room)),
            Some(Expr::Const(0)) => Value::Object(Operand::text(b"", space)),
            Some(Expr::Const(known)) => Value::Object(text(known.min(room))),
            Some(length) => {
                // Cut in a copy first, so that only zeros follow it.
                let ty = Ty::Text(room as u32 + 1);
                let (draft, mut fill) = (self.builder.buffer(ty.size()), Vec::new());
                let length = self.builder.keep(length, &mut fill);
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
    pub(in crate::values) fn zeros_after_end(&mut self, text: BufferRange) -> [Stmt; 2] {
        let (at, has_ended) = (self.builder.local(), self.builder.local());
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
                is_elastic: false,
                body: vec![step],
            },
        ]
    }

    pub(super) fn buffer_at(
        &mut self,
        address: &CallArgument<'_>,
        length: Option<&CallArgument<'_>>,
    ) -> Result<Value> {
        let address = &self.content(address)?;
        let (location, size, _) = self.bytes_of(address.value.clone())?;
        let length = self.length(address, length)?.or(size.map(Expr::Const));
        let length = length.ok_or_else(|| Error::request("buf() needs a length for an address"))?;
        let wanted = length.as_const().unwrap_or(u64::MAX).min(size.unwrap_or(u64::MAX));
        let (room, most) = (
            wanted.min(self.around.limits.max_string.into()) as u32,
            wanted.min(self.most_bytes()),
        );
        let is_whole = length.as_const().is_some();
        let ty = Ty::buffer(room);
        let range = self.builder.buffer(ty.size());
        let mut fill = vec![Stmt::Clear(range.buffer)];
        let length = self.builder.keep(length, &mut fill);
        let length = length
            .clone()
            .with_const(BinaryOp::Lt { signed: false }, most)
            .select(length, Expr::Const(most));
        fill.push(range.poke(0, Width::W64, length.clone()));
        fill.extend(match location {
            Location::Memory(space, address) if room > 0 => {
                vec![Stmt::Read { to: range.part(8, room), space, address, length: Some(length) }]
            }
            other => {
                // Equal buffers must be equal bytes, so that they make the same key.
                let counter = self.builder.local();
                let is_beyond = length.binary(BinaryOp::Le { signed: false }, Expr::Local(counter));
                let zero =
                    Stmt::Poke(range.indexed(8, Expr::Local(counter)), Width::W8, Expr::Const(0));
                let mut copy = copy_into(&other, range.part(8, room));
                copy.extend((!is_whole && room > 0).then(|| Stmt::Loop {
                    counter,
                    count: Expr::Const(room.into()),
                    limit: room,
                    is_elastic: false,
                    body: vec![Stmt::when(is_beyond, vec![zero])],
                }));
                copy
            }
        });
        Ok(Value::Stored(ty, range, fill))
    }

    /// Zero if the strings start alike, and one if not.
    pub(super) fn compare_starts(
        &mut self,
        a: &CallArgument<'_>,
        b: &CallArgument<'_>,
        length: &CallArgument<'_>,
    ) -> Result<Value> {
        let length = u64::try_from(length.constant(self)?)
            .map_err(|_| Error::request("the length must not be negative"))?;
        let (a, b) = (a.string(self)?, b.string(self)?);
        let (a, b) = (first_characters(&a, length)?, first_characters(&b, length)?);
        Ok(Value::Word(
            Ty::U64,
            if length == 0 { Expr::Const(0) } else { self.texts_equal(&a, &b)?.is_zero() },
        ))
    }
}

/// A string cut to so many characters.
fn first_characters(text: &Operand, length: u64) -> Result<Operand> {
    Ok(match literal(text) {
        Some(known) => Operand::text(&known[..known.len().min(length as usize)], text.space),
        None if matches!(text.ty.kind(), Kind::Array { .. }) => Operand {
            ty: Type::char().array(Some(length.min(text.ty.size().unwrap_or(length)))),
            form: Form::Plain,
            ..text.clone()
        },
        None => {
            Operand::new(Type::char().array(Some(length)), text.dereference()?.location, text.space)
        }
    })
}
