//! What an expression gives, and its conversions to a number, a string or an operand.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{IntClass, Kind, Type};
use probe_common::plan::{BufferRange, Expr, Space, Stmt, Width};
use probe_host::error::{Error, Result, with_article};

use super::library::View;
use super::storing::site_text_room;
use super::strings::{literal, string_room};
use super::value_type::FieldNames;
use super::{Form, Lowerer, Number, Operand, Ty};
use crate::lang::excerpt;
use crate::lang::limits::{MAX_TUPLE_DEPTH, MAX_TUPLE_PARTS, MAX_VALUE_SIZE, too_many};

#[derive(Clone)]
pub(crate) enum Value {
    /// A computed number, extended to 64 bits as its type says.
    Word(Ty, Expr),
    /// Something with a C type and a location, which is read only as far as it is used.
    Object(Operand),
    /// In a buffer, once the statements have run.
    Stored(Ty, BufferRange, Vec<Stmt>),
    Tuple(Vec<Value>, FieldNames),
    /// The name of the probed function.
    Function(String),
    /// What a call such as `printf` gives.
    Nothing(Vec<Stmt>),
}

impl From<Number> for Value {
    fn from(Number { value, bits, signed }: Number) -> Self {
        Self::Word(Ty::Int { bits, signed }, value)
    }
}

/// The type of an operand that is one number or pointer.
fn scalar_type(operand: &Operand) -> Option<Ty> {
    Some(match operand.ty.kind() {
        _ if matches!(operand.form, Form::Caller) => return None,
        Kind::Int { class: IntClass::Bool, .. } => Ty::Bool,
        Kind::Enum { size, signed, values, .. } => {
            Ty::Enum { bits: size * 8, signed: *signed, names: values.clone() }
        }
        Kind::Int { size: size @ 1..=8, signed, .. } => Ty::Int { bits: size * 8, signed: *signed },
        Kind::Pointer(target) => Ty::Pointer(target.clone(), operand.space),
        _ => return None,
    })
}

impl Value {
    /// Reads a number or a pointer into a word. Anything else stays where it is.
    pub(crate) fn read(operand: Operand) -> Result<Self> {
        match scalar_type(&operand) {
            // A pointer that was optimised away has no value, but its target can still be read.
            // One that stands for a library type, as `&String` does, stays that.
            Some(ty)
                if !matches!(operand.location, Location::PointerTo(_))
                    && View::of(&operand).is_none() =>
            {
                Ok(Self::Word(ty, operand.number()?.value))
            }
            _ => Ok(Self::Object(operand)),
        }
    }

    /// The pointer that an owner stands for. Any other value stays as it is.
    pub(super) fn without_owner(self) -> Self {
        if let Self::Object(operand) = self { Self::Object(operand.without_owner()) } else { self }
    }

    pub(crate) fn boolean(value: Expr) -> Self {
        Self::Word(Ty::Bool, value)
    }

    pub(crate) fn record(fields: impl IntoIterator<Item = (impl Into<String>, Self)>) -> Self {
        let (names, parts): (Vec<String>, _) =
            fields.into_iter().map(|(name, it)| (name.into(), it)).unzip();
        Self::Tuple(parts, Some(names.into()))
    }

    /// What evaluating it does, apart from giving a value.
    pub(crate) fn effects(self) -> Vec<Stmt> {
        match self {
            Self::Word(_, Expr::Const(_)) | Self::Object(_) | Self::Function(_) => Vec::new(),
            Self::Word(_, value) => vec![Stmt::Check(value)],
            Self::Stored(.., body) | Self::Nothing(body) => body,
            Self::Tuple(parts, _) => parts.into_iter().flat_map(Self::effects).collect(),
        }
    }

    /// A value of this type that stands in a buffer once `fill` has run.
    pub(crate) fn in_buffer(ty: Ty, range: BufferRange, fill: Vec<Stmt>) -> Self {
        if ty.is_word() {
            Self::Word(ty, range.peek(0, Width::W64).after(fill))
        } else {
            Self::Stored(ty, range, fill)
        }
    }

    /// How many of the plan's expressions and statements it is made of.
    pub(crate) fn node_count(&self) -> usize {
        let of_statements = |body: &[Stmt]| body.iter().map(Stmt::node_count).sum::<usize>();
        match self {
            Self::Word(_, word) => word.node_count(),
            Self::Object(operand) => operand.location.node_count(),
            Self::Stored(ty, _, fill) => ty.part_count() + of_statements(fill),
            Self::Tuple(parts, _) => parts.iter().map(Self::node_count).sum(),
            Self::Function(_) => 0,
            Self::Nothing(body) => of_statements(body),
        }
    }

    /// The inverse of [`Lowerer::recordable`].
    pub(super) fn from_recordable(operand: Operand) -> Self {
        let Form::Shown(shape) = operand.form else { return Self::Object(operand) };
        match operand.location {
            Location::Buffer(range, fill) => Self::in_buffer(Ty::Shown(shape), range, fill),
            location => Self::Word(Ty::Shown(shape), location.bits(0, 64)),
        }
    }
}

impl Lowerer<'_> {
    /// What an lvalue gives where its value is used.
    pub(crate) fn rvalue(&mut self, place: Value) -> Result<Value> {
        let Value::Object(operand) = place else { return Ok(place) };
        if matches!(operand.form, Form::IpAddress) {
            return Ok(self.stored_ip_address(&operand, None));
        }
        match Value::from_recordable(self.outlasting(operand)?.without_owner()) {
            Value::Object(operand) if !self.follows_c() => Value::read(operand),
            other => Ok(other),
        }
    }

    /// The type with which the value would be kept.
    pub(crate) fn type_of(&self, value: &Value) -> Result<Ty> {
        let ty = match value {
            Value::Word(ty, _) | Value::Stored(ty, ..) => ty.clone(),
            Value::Object(operand) => self.type_of_operand(operand)?,
            Value::Tuple(parts, names) => Ty::Tuple(
                parts.iter().map(|part| self.type_of(part)).collect::<Result<_>>()?,
                names.clone(),
            ),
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

    fn type_of_operand(&self, operand: &Operand) -> Result<Ty> {
        Ok(match (&operand.form, operand.ty.kind()) {
            (Form::Caller, _) => {
                return Err(Error::request("the caller's name can only be printed or compared")
                    .hint("in a script, kstack and ustack can be kept"));
            }
            (Form::Slice(_), Kind::Array { len: None, .. }) => {
                return Err(Error::request("a slice whose length varies can't be kept as it is")
                    .hint("print it, or pass it to str() or buf()"));
            }
            (_, Kind::Array { .. }) if operand.is_string() => {
                Ty::Text(string_room(operand, self.around.limits.max_string)?)
            }
            (_, Kind::Array { element, len: None }) => Ty::Pointer(element.clone(), operand.space),
            _ => scalar_type(operand)
                .unwrap_or_else(|| Ty::Object(operand.ty.clone(), operand.space)),
        })
    }

    /// The value as an integer or an address. An array or a function gives its address.
    pub(crate) fn number(&self, value: Value) -> Result<(Ty, Expr)> {
        let operand = match value {
            Value::Word(ty, value) if ty.is_number() => return Ok((ty.unnamed(), value)),
            Value::Object(operand)
                if !operand.is_copied_array() && operand.ty.record().is_none() =>
            {
                operand
            }
            other => return Err(self.not_a_number(&other)),
        };
        let Number { value, bits, signed } = operand.number()?;
        let ty = match operand.ty.kind() {
            Kind::Pointer(target) => Ty::Pointer(target.clone(), operand.space),
            Kind::Array { element, .. } => Ty::Pointer(element.clone(), operand.address()?.space),
            _ => Ty::Int { bits, signed },
        };
        Ok((ty, value))
    }

    /// The error quotes a constant string, since the script's own text may only say `$1`.
    pub(super) fn not_a_number(&self, value: &Value) -> Error {
        let known = if let Value::Object(operand) = value { literal(operand) } else { None };
        let found = match (known, self.type_of(value)) {
            (Some(text), _) => format!("the string `{}`", excerpt(&String::from_utf8_lossy(&text))),
            (None, Ok(ty)) => with_article(&ty),
            (None, Err(error)) => return error,
        };
        Error::request(format!("a number is needed here, not {found}"))
    }

    /// The value in C's terms, for members, elements and the like.
    pub(crate) fn operand(&self, value: Value) -> Result<Operand> {
        let space = self.pointer_space();
        Ok(match value {
            Value::Object(operand) => operand,
            Value::Word(Ty::Pointer(target, space), value) => {
                Operand::computed(target.pointer(), value, space)
            }
            Value::Word(Ty::Int { bits, signed } | Ty::Enum { bits, signed, .. }, value) => {
                Operand::computed(Type::integer(bits, signed), value, space)
            }
            Value::Word(Ty::Bool, value) if self.follows_c() => {
                Operand::computed(Type::bool(), value, space)
            }
            Value::Word(Ty::Literal | Ty::Bool, value) => {
                Operand::computed(Type::integer(64, true), value, space)
            }
            Value::Stored(Ty::Text(room) | Ty::Function(room), range, fill) => Operand::new(
                Type::char().array(Some((room - 1).into())),
                Location::Buffer(range, fill),
                space,
            ),
            Value::Stored(Ty::Object(ty, space), range, fill) => {
                Operand::new(ty, Location::Buffer(range, fill), space)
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

    /// As `operand`, but also for a value that can only be shown, such as a symbol.
    pub(super) fn recordable(&self, value: Value) -> Result<Operand> {
        let (shape, location) = match value {
            Value::Word(Ty::Shown(shape), word) => (shape, Location::word(word)),
            Value::Stored(Ty::Shown(shape), range, fill) => (shape, Location::Buffer(range, fill)),
            Value::Function(name) if self.follows_c() => return Ok(self.label(&name)),
            other => return self.operand(other),
        };
        let shown = Ty::Shown(shape.clone());
        let target = Type::integer(8, false).array(Some(shown.size().into()));
        let ty = Kind::Typedef { name: shown.to_string(), target }.into();
        Ok(Operand::new(ty, location, self.pointer_space()).in_form(Form::Shown(shape)))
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

    /// Reads a library's string, also within a tuple. Until its text is needed it stays a struct,
    /// so that its members can be named.
    pub(crate) fn with_text_read(&mut self, value: Value) -> Result<Value> {
        self.with_objects_changed(value, Operand::is_library_text, Self::counted_text)
    }

    /// The value as a map's key, with copies of all that its library types hold.
    pub(crate) fn as_key(&mut self, value: Value) -> Result<Value> {
        self.with_objects_changed(value, Operand::holds_library_type, |this, it| {
            this.self_contained(it, true)
        })
    }

    /// The value as a map keeps it. A struct stays one, so that its members can be named later.
    pub(crate) fn as_row(&mut self, value: Value) -> Result<Value> {
        self.with_objects_changed(
            value,
            |it| View::of(it).is_some(),
            |this, it| this.self_contained(it, true),
        )
    }

    fn with_objects_changed(
        &mut self,
        value: Value,
        applies: fn(&Operand) -> bool,
        change: fn(&mut Self, Operand) -> Result<Operand>,
    ) -> Result<Value> {
        match value {
            Value::Tuple(parts, names) => {
                let parts =
                    parts.into_iter().map(|it| self.with_objects_changed(it, applies, change));
                parts.collect::<Result<_>>().map(|parts| Value::Tuple(parts, names))
            }
            Value::Object(_) | Value::Stored(Ty::Object(..), ..)
                if let Some(object) = self.operand(value.clone()).ok().filter(applies) =>
            {
                change(self, object).map(Value::from_recordable)
            }
            other => Ok(other),
        }
    }

    pub(crate) fn address_space(&self, ty: &Ty) -> Space {
        if let Ty::Pointer(_, space) = ty { *space } else { self.pointer_space() }
    }
}
