//! A script's values, and moving them in and out of buffers.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{IntClass, Kind, Type};
use probe_common::plan::{Context, Expr, Space, Span, Stmt, Width};
use probe_common::record::Shape;
use probe_host::error::{Error, Result, with_article};

use super::Handler;
use super::types::Ty;
use crate::lang::excerpt;
use crate::script::limits::{MAX_TUPLE_DEPTH, MAX_TUPLE_PARTS, MAX_VALUE_SIZE, too_many};
use crate::values::{Form, Operand, copy_into, literal, string_into, string_room};

#[derive(Clone)]
pub(super) enum Value {
    Word(Ty, Expr),
    /// A string, array or struct of the traced program's, which is read only as far as it is used.
    Object(Operand),
    /// In a buffer, once the statements have run.
    Stored(Ty, Span, Vec<Stmt>),
    Tuple(Vec<Value>),
    /// `func`.
    Function(String),
    /// What a call such as `printf` gives.
    Nothing(Vec<Stmt>),
}

impl Value {
    pub(super) fn of(operand: Operand) -> Result<Self> {
        let ty = match (operand.ty.kind(), &operand.location) {
            _ if matches!(operand.form, Form::Caller) => {
                return Err(Error::request("scripts have no `caller`").hint("use kstack or ustack"));
            }
            (Kind::Int { class: IntClass::Bool, .. }, _) => Ty::Bool,
            (Kind::Enum { size, signed, values, .. }, _) => {
                Ty::Enum { bits: size * 8, signed: *signed, names: values.clone() }
            }
            (Kind::Int { size: size @ 1..=8, signed, .. }, _) => {
                Ty::Int { bits: size * 8, signed: *signed }
            }
            (Kind::Pointer(_), Location::PointerTo(_)) => return Ok(Self::Object(operand)),
            (Kind::Pointer(target), _) => Ty::Pointer(target.clone(), operand.space),
            _ => return Ok(Self::Object(operand)),
        };
        Ok(Self::Word(ty, operand.number()?.value))
    }

    pub(super) fn boolean(value: Expr) -> Self {
        Self::Word(Ty::Bool, value)
    }

    pub(super) fn constant(&self) -> Option<u64> {
        if let Self::Word(_, value) = self { value.as_const() } else { None }
    }

    /// What evaluating it does, apart from giving a value.
    pub(super) fn effects(self) -> Vec<Stmt> {
        match self {
            Self::Word(_, Expr::Const(_)) | Self::Object(_) | Self::Function(_) => Vec::new(),
            Self::Word(_, value) => vec![Stmt::Check(value)],
            Self::Stored(.., body) | Self::Nothing(body) => body,
            Self::Tuple(parts) => parts.into_iter().flat_map(Self::effects).collect(),
        }
    }

    /// A value of this type that stands in a buffer once `fill` has run.
    pub(super) fn load(ty: Ty, span: Span, fill: Vec<Stmt>) -> Self {
        if ty.is_word() {
            Self::Word(ty, span.peek(0, Width::W64).after(fill))
        } else {
            Self::Stored(ty, span, fill)
        }
    }
}

impl Handler<'_> {
    pub(super) fn type_of(&self, value: &Value) -> Result<Ty> {
        let ty = match value {
            Value::Word(ty, _) | Value::Stored(ty, ..) => ty.clone(),
            Value::Object(operand) => match operand.ty.kind() {
                Kind::Pointer(target) => Ty::Pointer(target.clone(), operand.space),
                _ if operand.is_string() => {
                    Ty::Text(string_room(operand, self.lowerer.around.limits.max_string)?)
                }
                Kind::Array { element, len: None } => Ty::Pointer(element.clone(), operand.space),
                _ => Ty::Object(operand.ty.clone(), operand.space),
            },
            Value::Tuple(parts) => {
                Ty::Tuple(parts.iter().map(|part| self.type_of(part)).collect::<Result<_>>()?)
            }
            Value::Function(name) => Ty::Function(site_text_room(name)),
            Value::Nothing(_) => return Err(Error::request("this gives no value")),
        };
        if ty.part_count() > MAX_TUPLE_PARTS {
            return Err(too_many("parts in a tuple", MAX_TUPLE_PARTS));
        }
        if ty.depth() > MAX_TUPLE_DEPTH {
            return Err(too_many("tuples within one another", MAX_TUPLE_DEPTH));
        }
        if ty.size() > MAX_VALUE_SIZE {
            return Err(Error::request(format!(
                "{} is too large to keep, or its size is not known",
                excerpt(&with_article(&ty))
            ))
            .hint("keep a pointer to it, or some of its members"));
        }
        Ok(ty)
    }

    /// The value as an integer or an address.
    pub(super) fn number(&self, value: Value) -> Result<(Ty, Expr)> {
        match value {
            Value::Word(ty, value) if ty.is_number() => Ok((ty.unnamed(), value)),
            Value::Object(operand)
                if operand.element_type().is_some()
                    && !matches!(
                        operand.location,
                        Location::Constant(_) | Location::Buffer(..)
                    ) =>
            {
                let target = operand.element_type().cloned().unwrap_or_else(Type::void);
                let space = if let (Kind::Array { .. }, Location::Memory(space, _)) =
                    (operand.ty.kind(), &operand.location)
                {
                    *space
                } else {
                    operand.space
                };
                Ok((Ty::Pointer(target, space), operand.number()?.value))
            }
            Value::Object(operand)
                if matches!(operand.ty.kind(), Kind::Opaque { .. } | Kind::Float { .. }) =>
            {
                Ok((Ty::U64, operand.number()?.value))
            }
            other => Err(self.not_a_number(&other)),
        }
    }

    /// Shows a known string, since the script may only say `$1`.
    pub(super) fn not_a_number(&self, value: &Value) -> Error {
        let known = if let Value::Object(operand) = value { literal(operand) } else { None };
        let found = match (known, self.type_of(value)) {
            (Some(text), _) => format!("the string `{}`", excerpt(&String::from_utf8_lossy(&text))),
            (None, Ok(ty)) => with_article(&ty),
            (None, Err(error)) => return error,
        };
        Error::request(format!("a number is needed here, not {found}"))
    }

    /// The value in C's terms, for the operators that scripts share with `attach`.
    pub(super) fn operand(&mut self, value: Value) -> Result<Operand> {
        let space = self.lowerer.pointer_space();
        Ok(match value {
            Value::Object(operand) => operand,
            Value::Word(Ty::Pointer(target, space), value) => {
                Operand::computed(target.pointer(), value, space)
            }
            Value::Word(Ty::Int { bits, signed } | Ty::Enum { bits, signed, .. }, value) => {
                Operand::computed(Type::integer(bits, signed), value, space)
            }
            Value::Word(Ty::Literal | Ty::Bool, value) => {
                Operand::computed(Type::integer(64, true), value, space)
            }
            Value::Stored(Ty::Text(room) | Ty::Function(room), span, fill) => Operand::new(
                Type::char().array(Some((room - 1).into())),
                Location::Buffer(span, fill),
                space,
            ),
            Value::Stored(Ty::Object(ty, space), span, fill) => {
                Operand::new(ty, Location::Buffer(span, fill), space)
            }
            Value::Function(name) => Operand::text(name.as_bytes(), space),
            other => {
                return Err(Error::request(format!(
                    "{} can only be kept, printed or used as a key",
                    with_article(&self.type_of(&other)?)
                )));
            }
        })
    }

    /// The value as a string; a pointer to characters is followed.
    pub(super) fn text(&mut self, value: Value) -> Result<Operand> {
        let value = self.with_text_read(value)?;
        let ty = self.type_of(&value)?;
        self.operand(value).ok().filter(Operand::is_string).ok_or_else(|| {
            Error::request(format!("a string is needed here, not {}", with_article(&ty)))
                .hint("str() reads one from an address")
        })
    }

    /// Writes a value as a `ty` that can hold it. Bytes that it doesn't need keep their values.
    pub(super) fn store(&mut self, value: Value, ty: &Ty, to: Span) -> Result<Vec<Stmt>> {
        Ok(match (value, ty) {
            (Value::Word(_, value), _) => vec![to.poke(0, Width::W64, value)],
            (Value::Tuple(parts), _) => {
                let stores = parts
                    .into_iter()
                    .zip(ty.parts())
                    .map(|(part, (at, ty))| self.store(part, ty, to.part(at, ty.size())));
                stores.collect::<Result<Vec<_>>>()?.concat()
            }
            (Value::Stored(own @ Ty::Tuple(_), from, fill), _) => {
                let parts = own.parts().into_iter().map(|(at, part)| {
                    Value::load(part.clone(), from.part(at, part.size()), Vec::new())
                });
                [fill, self.store(Value::Tuple(parts.collect()), ty, to)?].concat()
            }
            (Value::Stored(Ty::Function(_), ..), Ty::Shown(_)) => {
                return Err(Error::request(
                    "this holds a function's name, where a symbol is needed",
                ));
            }
            (Value::Stored(_, from, fill), _) => {
                let len = from.len.min(to.len);
                [fill, vec![Stmt::Copy { to: to.part(0, len), from: from.part(0, len) }]].concat()
            }
            (Value::Function(_), Ty::Shown(Shape::Symbol)) => {
                let address = self.lowerer.own_address();
                write_symbol(address, self.lowerer.spot.is_in_user_space(), to)
            }
            (Value::Function(name), _) => self.write_site_text(&name, to),
            (Value::Object(operand), Ty::Text(room)) => {
                string_into(&operand, to.part(0, *room), None)?
            }
            (Value::Object(operand), Ty::Object(own, _)) => {
                copy_into(&operand.location, to.part(0, own.size().unwrap_or(0) as u32))
            }
            (other, _) => vec![to.poke(0, Width::W64, self.number(other)?.1)],
        })
    }

    /// Writes a text that differs from site to site, without making their code differ.
    pub(super) fn write_site_text(&mut self, text: &str, to: Span) -> Vec<Stmt> {
        let mut bytes = text.as_bytes().to_vec();
        bytes.resize(site_text_room(text).min(to.len) as usize, 0);
        let word = |(at, word): (u32, &[u8; 8])| {
            to.poke(
                at * 8,
                Width::W64,
                self.lowerer.builder.site_constant(u64::from_le_bytes(*word)),
            )
        };
        (0..).zip(bytes.as_chunks().0).map(word).collect()
    }

    /// A new buffer that holds the value as a `ty`, with zeros in all that it leaves unused.
    pub(super) fn fresh_copy(&mut self, value: Value, ty: &Ty) -> Result<(Span, Vec<Stmt>)> {
        let span = self.lowerer.builder.buffer(ty.size().max(8));
        let is_full = ty.size() > 0 && ty.parts().iter().all(|(_, part)| part.is_word());
        Ok((
            span,
            (!is_full)
                .then_some(Stmt::Clear(span.buffer))
                .into_iter()
                .chain(self.store(value, ty, span)?)
                .collect(),
        ))
    }

    /// The value, once `body` has run.
    pub(super) fn after(&mut self, value: Value, body: Vec<Stmt>) -> Result<Value> {
        Ok(match value {
            value if body.is_empty() => value,
            Value::Word(ty, value) => Value::Word(ty, value.after(body)),
            Value::Nothing(own) => Value::Nothing([body, own].concat()),
            other => {
                let ty = self.type_of(&other)?;
                let (span, fill) = self.fresh_copy(other, &ty)?;
                Value::load(ty, span, [body, fill].concat())
            }
        })
    }

    pub(super) fn address_space(&self, ty: &Ty) -> Space {
        if let Ty::Pointer(_, space) = ty { *space } else { self.lowerer.pointer_space() }
    }
}

/// Names of a similar length take the same room, so that a glob's sites share their code.
pub(super) fn site_text_room(text: &str) -> u32 {
    (text.len() as u32 + 1).next_multiple_of(64)
}

pub(super) fn write_symbol(address: Expr, is_user: bool, to: Span) -> Vec<Stmt> {
    let pid = is_user.then_some(Context::Pid);
    vec![to.poke(0, Width::W64, address), to.poke_id(8, Width::W64, pid)]
}
