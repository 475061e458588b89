//! The values that a tracepoint or a marker brings along.

use probe_binary::arch::{self, MarkerArgument, Sum};
use probe_binary::debuginfo::location::Location;
use probe_binary::debuginfo::symbols::SymbolKind;
use probe_binary::types::{Kind, Tag, Type};
use probe_common::Status;
use probe_common::plan::{BinaryOp, Expr, Space, Trigger, Width};
use probe_common::record::Style;
use probe_host::error::Result;
use probe_host::sys::tracefs_format::{EventField, FieldForm};

use super::{Form, Lowerer, Operand};
use crate::lang::ast::{BaseType, Derived};
use crate::lang::parser::parse_type_name;
use crate::places::Source;

impl Lowerer<'_> {
    /// The names and types of the site's own values.
    pub(super) fn own_values(&self) -> Vec<(String, Type)> {
        match &self.spot.source {
            Source::Tracepoint { fields, .. } => {
                fields.iter().map(|field| (field.name.clone(), self.field_type(field))).collect()
            }
            Source::Marker(marker) => (1..)
                .zip(arch::marker_arguments(self.arch(), marker.arguments))
                .map(|(number, argument)| (format!("arg{number}"), argument_type(&argument)))
                .collect(),
            Source::Trigger(Trigger::RawTracepoint { name }) => self.tracepoint_arguments(name),
            Source::Syscall(call) => self.syscall_values(call),
            Source::Watch(watched) => super::writes::names_and_types(watched),
            _ => Vec::new(),
        }
    }

    pub(super) fn own_value(&mut self, position: usize) -> Result<Option<Operand>> {
        Ok(match &self.spot.source {
            Source::Tracepoint { fields, .. } => {
                fields.get(position).map(|field| self.tracepoint_field(field)).transpose()?
            }
            Source::Trigger(Trigger::RawTracepoint { .. }) => {
                self.own_values().get(position).and_then(|(name, _)| self.tracepoint_argument(name))
            }
            Source::Syscall(call) => Some(self.syscall_value(call, position)?),
            Source::Marker(marker) => {
                let arguments = arch::marker_arguments(self.arch(), marker.arguments);
                let Some(argument) = arguments.into_iter().nth(position) else { return Ok(None) };
                let location =
                    argument.operand.as_ref().and_then(|operand| self.marker_location(operand));
                Some(Operand::new(
                    argument_type(&argument),
                    location.unwrap_or(Location::Absent(Status::Unsupported)),
                    Space::User,
                ))
            }
            Source::Watch(watched) => self.written_value(watched, position),
            _ => None,
        })
    }

    fn marker_location(&mut self, operand: &arch::Operand<'_>) -> Option<Location> {
        Some(match operand {
            arch::Operand::Register(register, shift) => Location::Word(
                Expr::Register(*register)
                    .with_const(BinaryOp::Shr { signed: false }, (*shift).into()),
            ),
            arch::Operand::Immediate(sum) => Location::word(self.marker_sum(sum, false)?),
            arch::Operand::Memory { sum, registers, is_thread_local } => {
                let scaled = registers.iter().map(|(register, scale)| {
                    Expr::Register(*register).with_const(BinaryOp::Mul, *scale)
                });
                let from_registers =
                    scaled.fold(Expr::Const(0), |total, term| total.binary(BinaryOp::Add, term));
                Location::memory(
                    Space::User,
                    from_registers.binary(BinaryOp::Add, self.marker_sum(sum, *is_thread_local)?),
                )
            }
        })
    }

    fn marker_sum(&mut self, sum: &Sum<'_>, is_thread_local: bool) -> Option<Expr> {
        let Some(name) = sum.symbol else {
            let base = if is_thread_local { self.thread_pointer() } else { Expr::Const(0) };
            return Some(base.plus(sum.number));
        };
        let binary = self.code()?.binary;

        let mut symbols = binary.symbols().named(name);
        symbols.dedup_by_key(|symbol| symbol.address);
        let address = match symbols[..] {
            [symbol] if symbol.kind == SymbolKind::ThreadLocal => {
                self.thread_local_address(binary, Expr::Const(symbol.address))
            }
            [symbol] => self.loaded_address(binary, symbol.address),
            [] => return None,
            // Of several statics, the marker's own unit knows which is meant.
            _ => self.name_in_own_unit(name).ok()??.address().ok()?.location.bits(0, 64),
        };
        Some(address.plus(sum.number))
    }

    pub(super) fn field(&mut self, field: &EventField) -> Operand {
        let (ty, own) = (self.field_type(field), Expr::Const(field.offset.into()));
        let at = |address| {
            Operand::new(ty.clone(), Location::Memory(Space::Record, address), Space::Either)
        };
        let base = match field.form {
            FieldForm::Scalar if field.name == "ret" => {
                return at(own).in_form(Form::Styled(Style::Errno));
            }
            FieldForm::Scalar | FieldForm::Array(_) => return at(own),
            FieldForm::Dynamic => 0,
            FieldForm::Relative => u64::from(field.offset) + u64::from(field.size),
        };
        let half = |offset| Expr::load(Space::Record, Width::W16, own.clone().plus(offset));
        let array = at(half(0).plus(base));
        match array.element_type().filter(|_| !array.is_string()).and_then(Type::size) {
            Some(size) => array.in_form(Form::Slice(
                half(2).with_const(BinaryOp::Div { signed: false }, size.max(1)),
            )),
            None => array,
        }
    }

    /// The type that the format spells, as far as the kernel's types are known; else one of the field's size.
    pub(super) fn field_type(&self, field: &EventField) -> Type {
        let parsed = parse_type_name(&field.ctype).ok();
        let spelled = parsed.as_ref().and_then(|name| match &name.base {
            BaseType::Named(tag, own) => {
                Some(name.derived.iter().fold(self.kernel_type(*tag, own)?, |ty, _| ty.pointer()))
            }
            _ => self.spelled_type(name).ok(),
        });
        let is_pointer = field.ctype.ends_with('*')
            || parsed.is_some_and(|name| name.derived.contains(&Derived::Pointer));
        let plain = |size: u32| match Width::from_bytes(size.into()) {
            Some(Width::W64) if is_pointer => Type::void().pointer(),
            Some(width) => Type::integer(width.bits(), field.signed),
            None => Type::integer(8, false).array(Some(size.into())),
        };
        let fits = |ty: &Type, room: u32| {
            ty.size().is_some_and(|size| (1..=room.into()).contains(&size))
                && !matches!(ty.kind(), Kind::Opaque { .. })
        };
        match field.form {
            // A system call's arguments take 8 bytes each, whatever their types.
            FieldForm::Scalar => {
                spelled.filter(|ty| fits(ty, field.size)).unwrap_or_else(|| plain(field.size))
            }
            FieldForm::Array(len) => {
                let element =
                    spelled.filter(|ty| fits(ty, field.size.max(8))).unwrap_or_else(|| {
                        plain(len.and_then(|len| field.size.checked_div(len)).unwrap_or(1))
                    });
                element.array(
                    element
                        .size()
                        .and_then(|size| u64::from(field.size).checked_div(size))
                        .filter(|len| *len > 0),
                )
            }
            FieldForm::Dynamic | FieldForm::Relative => {
                spelled.filter(|ty| fits(ty, 8)).unwrap_or_else(|| plain(1)).array(None)
            }
        }
    }

    /// BTF answers at once, where DWARF must first be indexed.
    pub(crate) fn kernel_type(&self, tag: Option<Tag>, name: &str) -> Option<Type> {
        let vmlinux = self.vmlinux()?;
        vmlinux.btf().map_or_else(
            || super::find_type(vmlinux, tag, name).ok()?,
            |btf| btf.find_type(tag, name),
        )
    }
}

fn argument_type(argument: &MarkerArgument<'_>) -> Type {
    match (argument.is_float, argument.size) {
        (true, size @ (4 | 8)) => Type::float(size),
        (_, size) => Type::integer(size * 8, argument.signed),
    }
}
