//! Walking an expression's syntax tree.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{IntClass, Kind, Type};
use probe_common::Status;
use probe_common::plan::{BinaryOp, Expr, Space, UnaryOp, Width};
use probe_common::record::Style;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result, with_article};

use super::counted::Counted;
use super::operand::{Number, stride};
use super::{Form, Lowerer, Operand, member_path};
use crate::lang::ast::{self, Argument, Conversion, ExprKind, Unary};
use crate::lang::parser::parse_argument;

/// Some operators repeat an operand, so nesting them multiplies the work.
const MAX_NODES: usize = 5000;

impl Lowerer<'_> {
    /// Parses an EXPR here, where it is known which names are types.
    pub fn parse(&mut self, text: &str) -> Result<Argument> {
        let visible = self.visible();
        let is_type = |name: &str| {
            visible.iter().all(|visible| visible.name != name)
                && self
                    .in_own_unit(probe_binary::debuginfo::dwarf::Global::Variable, name)
                    .is_none()
                && self.is_type_name(name)
        };
        parse_argument(text, &is_type)
    }

    pub fn lower(&mut self, expr: &ast::Expr) -> Result<Operand> {
        let operand = self.lower_kind(&expr.kind).map_err(|error| error.at(expr.range.clone()))?;
        if operand.location.node_count() > MAX_NODES {
            let error =
                Error::request("this takes too many steps for a probe").at(expr.range.clone());
            return Err(error.hint("record its parts, and combine them afterwards"));
        }
        Ok(operand)
    }

    pub(super) fn lower_number(&mut self, expr: &ast::Expr) -> Result<Number> {
        self.lower(expr)?.number().map_err(|error| error.at(expr.range.clone()))
    }

    pub(crate) fn lower_truth(&mut self, expr: &ast::Expr) -> Result<Expr> {
        self.lower(expr)?.truth().map_err(|error| error.at(expr.range.clone()))
    }

    pub(super) fn integer(&self, number: Number) -> Operand {
        Operand::computed(
            Type::integer(number.bits, number.signed),
            number.value,
            self.pointer_space(),
        )
    }

    /// C's comparisons give an `int`.
    pub(super) fn condition(&self, value: Expr) -> Operand {
        self.integer(Number { value, bits: 32, signed: true })
    }

    fn size(&self, ty: &Type) -> Result<Operand> {
        Ok(self.integer(Number { value: Expr::Const(stride(ty)?), bits: 64, signed: false }))
    }

    fn lower_kind(&mut self, kind: &ExprKind) -> Result<Operand> {
        match kind {
            ExprKind::Integer { value, bits, signed } => Ok(self.integer(Number {
                value: Expr::Const(*value),
                bits: *bits,
                signed: *signed,
            })),
            ExprKind::Float(value) => Ok(Operand::computed(
                Type::float(8),
                Expr::Const(value.to_bits()),
                self.pointer_space(),
            )),
            ExprKind::String(text) => Ok(Operand::text(text, self.pointer_space())),
            ExprKind::Name(name) => match name.split_once('@') {
                Some((name, file)) => self.variable_of_file(name, file),
                None => self.name(name),
            },
            ExprKind::Context(name) => self.context(name),
            ExprKind::Register(register) => self.register(*register),
            ExprKind::Member { of, name, name_range } => {
                if let ExprKind::Name(package) = &of.kind
                    && let Some(variable) = self.package_variable(package, name)?
                {
                    return Ok(variable);
                }
                let of = match &of.kind {
                    ExprKind::AtEntry(inner, None) => self.value_at_entry(inner, None, false)?,
                    _ => self.lower(of)?,
                };
                self.member(&of, name, name_range)
            }
            ExprKind::Index { of, index } => self.lower(of)?.element(self.lower_number(index)?),
            ExprKind::Slice { of, from, to } => {
                let (of, from, to) =
                    (self.lower(of)?, self.lower_number(from)?, self.lower_number(to)?);
                self.slice(&of, from, to)
            }
            ExprKind::Unary(op, inner) => {
                let inner = self.lower(inner)?;
                self.unary(*op, &inner)
            }
            ExprKind::Binary(op, left, right) => {
                let (left, right) = (self.lower(left)?, self.lower(right)?);
                self.binary(*op, &left, &right)
            }
            ExprKind::Conditional { condition, then, otherwise } => {
                let (condition, then, otherwise) =
                    (self.lower_truth(condition)?, self.lower(then)?, self.lower(otherwise)?);
                self.conditional(condition, &then, &otherwise)
            }
            ExprKind::Cast(name, inner) => {
                let (ty, inner) = (self.spelled_type(name)?, self.lower(inner)?);
                cast(&inner, ty)
            }
            ExprKind::SizeOfType(name) => self.size(&self.spelled_type(name)?),
            ExprKind::SizeOf(inner) => {
                let ty = self.lower(inner)?.ty;
                self.size(&ty)
            }
            ExprKind::AtEntry(inner, conversion) => self.value_at_entry(inner, *conversion, true),
            ExprKind::Fetch { base, offset, is_user, bits } => {
                let space = if *is_user { Space::User } else { self.pointer_space() };
                let address = self.lower_number(base)?.value.plus(*offset);
                Ok(match bits {
                    Some(bits) => Operand::new(
                        Type::integer(*bits, false),
                        Location::memory(space, address),
                        space,
                    )
                    .in_form(Form::Styled(Style::Hex)),
                    None => Operand::computed(Type::char().pointer(), address, space),
                })
            }
            ExprKind::ContainerOf { pointer, container, path } => {
                let (pointer, container) = (self.lower(pointer)?, self.spelled_type(container)?);
                let offset =
                    member_path(&container, path.iter().map(String::as_str))?.bit_offset / 8;
                let start = pointer
                    .number()?
                    .value
                    .unary(UnaryOp::NonNull)
                    .with_const(BinaryOp::Sub, offset);
                Ok(Operand::computed(container.pointer(), start, pointer.space))
            }
            ExprKind::Call { name, arguments } => self.call(name, arguments),
        }
    }

    /// `@entry()`. A string's text is copied then, since it may be gone by the return. Without
    /// `wants_text`, a Go or Rust string stays a struct, so that its members can be named.
    fn value_at_entry(
        &mut self,
        inner: &ast::Expr,
        conversion: Option<Conversion>,
        wants_text: bool,
    ) -> Result<Operand> {
        if self.spot.kind != SiteKind::Return {
            return Err(Error::request("@entry() is for a return").hint("add %return to the point"));
        }
        self.at_entry(&format!("{inner:?} {conversion:?} {wants_text}"), |entry| {
            let mut operand = entry.lower(inner)?;
            if let Some(conversion) = conversion {
                operand = entry.convert(operand, conversion)?;
            }
            if wants_text && Counted::of(&operand).is_some() {
                return Ok(entry.terminated(operand));
            }
            if operand.is_string() { entry.string_copy(&operand) } else { Ok(operand) }
        })
    }

    fn unary(&mut self, op: Unary, inner: &Operand) -> Result<Operand> {
        let arithmetic = |op: Option<UnaryOp>| {
            let Number { value, bits, signed } = inner.number()?.promote();
            let value = op.into_iter().fold(value, Expr::unary).extend(bits, signed);
            Ok(self.integer(Number { value, bits, signed }))
        };
        match (op, inner.ty.kind()) {
            (Unary::Negate, Kind::Float { size: size @ (4 | 8), .. }) => {
                let negated =
                    inner.location.bits(0, size * 8).with_const(BinaryOp::Xor, 1 << (size * 8 - 1));
                Ok(Operand::computed(inner.ty.clone(), negated, inner.space))
            }
            (Unary::Plus, _) => arithmetic(None),
            (Unary::Negate, _) => arithmetic(Some(UnaryOp::Negate)),
            (Unary::Complement, _) => arithmetic(Some(UnaryOp::Complement)),
            (Unary::Not, _) => Ok(self.condition(inner.truth()?.is_zero())),
            (Unary::Dereference, _) => inner.dereference(),
            (Unary::AddressOf, _) => inner.address(),
        }
    }

    fn slice(&mut self, of: &Operand, from: Number, to: Number) -> Result<Operand> {
        let first = of.element(from.clone())?;
        let whole = if matches!(of.ty.kind(), Kind::Array { .. }) {
            of.location.clone()
        } else {
            of.dereference()?.location
        };
        let location = match (&first.location, from.value.as_const()) {
            (Location::Memory(..) | Location::Absent(_), _) => first.location.clone(),
            (_, Some(skipped)) => whole.part(skipped.saturating_mul(first.stride()?), None),
            _ => Location::Absent(Status::Unsupported),
        };
        let count = self.builder.with(to.value.binary(BinaryOp::Sub, from.value), |_, count| {
            count
                .clone()
                .with_const(BinaryOp::Lt { signed: true }, 0)
                .select(Expr::Absent(Status::Undefined), count)
        });
        let location =
            if let Expr::Absent(status) = count { Location::Absent(status) } else { location };
        Ok(Operand::new(first.ty.array(count.as_const()), location, of.space)
            .in_form(Form::Slice(count)))
    }

    fn call(&mut self, name: &str, arguments: &[ast::Expr]) -> Result<Operand> {
        const HELPERS: [(&str, usize); 9] = [
            ("ntohs", 1),
            ("ntohl", 1),
            ("htons", 1),
            ("htonl", 1),
            ("ntop", 1),
            ("strlen", 1),
            ("startswith", 2),
            ("contains", 2),
            ("container_of", 3),
        ];
        let swapped = |lowerer: &mut Self, inner, width: Width| {
            let value = lowerer.lower_number(inner)?.value.unary(UnaryOp::SwapBytes(width));
            Ok(lowerer.integer(Number { value, bits: width.bits(), signed: false }))
        };
        match (name, arguments) {
            ("ntohs" | "htons", [inner]) => swapped(self, inner, Width::W16),
            ("ntohl" | "htonl", [inner]) => swapped(self, inner, Width::W32),
            ("ntop", [inner]) => {
                let mut address = self.lower(inner)?;
                if matches!(address.ty.kind(), Kind::Pointer(_)) {
                    address = address.dereference()?;
                }
                match address.ty.size() {
                    Some(4 | 16) => Ok(address.in_form(Form::IpAddress)),
                    _ => Err(Error::request(format!(
                        "an IP address has 4 or 16 bytes, and {} has not",
                        with_article(&address.ty)
                    ))),
                }
            }
            ("strlen", [text]) => {
                let text = self.lower(text)?;
                let value = self.string_length(&text)?;
                Ok(self.integer(Number { value, bits: 64, signed: false }))
            }
            ("startswith" | "contains", [text, part]) => {
                let (text, part) = (self.lower(text)?, self.lower(part)?);
                let (text, part) = (self.terminated(text), self.terminated(part));
                let value = if name == "contains" {
                    self.string_contains(&text, &part)?
                } else {
                    self.strings_agree(&text, &part, false)?
                };
                Ok(Operand::computed(Type::bool(), value, self.pointer_space()))
            }
            _ => Err(match HELPERS.iter().find(|(known, _)| *known == name) {
                Some((_, count)) => Error::request(format!(
                    "{name}() takes {count} argument{}",
                    if *count == 1 { "" } else { "s" }
                )),
                None => {
                    let error = Error::request(format!(
                        "there is no helper `{name}`, and probes can't call the program's functions"
                    ));
                    error
                        .suggest(name, HELPERS.map(|(name, _)| name))
                        .hint(format!("the helpers: {}", HELPERS.map(|(name, _)| name).join(", ")))
                }
            }),
        }
    }
}

fn cast(inner: &Operand, ty: Type) -> Result<Operand> {
    let inner = &Operand { space: inner.space.after_cast(), ..inner.clone() };
    let converted = |value| Ok(Operand::computed(ty.clone(), value, inner.space));
    match (ty.kind(), inner.ty.kind()) {
        // Without a type of its own, it is simply read as the new one.
        (_, Kind::Opaque { .. }) => Ok(Operand::new(ty, inner.location.clone(), inner.space)),
        (Kind::Pointer(_), Kind::Pointer(_)) => {
            Ok(Operand::new(ty, inner.location.clone(), inner.space))
        }
        (Kind::Pointer(_), Kind::Array { .. }) => Ok(Operand { ty, ..inner.address()? }),
        (Kind::Pointer(_), _) => converted(inner.number()?.value),
        (Kind::Int { class: IntClass::Bool, .. }, _) => converted(inner.truth()?),
        (Kind::Int { size: size @ ..=8, signed, .. } | Kind::Enum { size, signed, .. }, _) => {
            converted(inner.number()?.convert(size * 8, *signed).value)
        }
        (Kind::Float { size, .. }, Kind::Float { size: own, .. }) if size == own => {
            Ok(inner.clone())
        }
        (Kind::Float { .. }, _) => {
            Err(Error::request("probes can't convert a value to floating point"))
        }
        _ => Err(Error::request(format!("nothing can be cast to `{ty}`"))
            .hint(format!("to read memory as one, write `*({})p`", ty.pointer()))),
    }
}
