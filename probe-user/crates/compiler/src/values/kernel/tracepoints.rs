//! A tracepoint's own arguments, and what its fields mean.
//!
//! Only a raw tracepoint's handler has the arguments, and only an ordinary one's has the fields. So
//! a site that reads an argument runs as the former, and a hidden site saves the fields for it.

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::plan::{Expr, Space, Trigger};
use probe_host::error::Result;
use probe_host::sys::tracefs_format::{EventField, FieldForm};

use super::Detail;
use super::print_format::Printed;
use super::syscall_flags;
use crate::places::{Source, Spot};
use crate::values::{BARE_WORDS, Form, Lowerer, Operand, Span, SpanKey};

impl Lowerer<'_> {
    /// The names and types of the arguments of the tracepoint with this name, if BTF has them.
    pub(in crate::values) fn tracepoint_arguments(&self, name: &str) -> Vec<(String, Type)> {
        let function = format!("__traceiter_{name}");
        let find = |binary: &'static Binary| binary.btf()?.prototypes(&function).pop();
        let prototype = self.around.targets.kernel().ok().and_then(|kernel| {
            find(kernel.vmlinux).or_else(|| kernel.loaded_modules().iter().copied().find_map(find))
        });
        // The first is the probe's own data.
        let parameters = prototype.into_iter().flat_map(|it| it.parameters.into_iter().skip(1));
        parameters.map(|(name, ty)| (name.unwrap_or_default(), ty)).collect()
    }

    /// The arguments of an ordinary tracepoint that can go by their names. A field comes first, and
    /// so does a word of the context such as `cpu`, except `task`.
    pub(in crate::values) fn arguments_beside_fields(&self) -> Vec<(String, Type)> {
        let Source::Tracepoint { group, name, fields, .. } = &self.spot.source else {
            return Vec::new();
        };
        if group == "syscalls" {
            return Vec::new();
        }
        let mut arguments = self.tracepoint_arguments(name);
        arguments.retain(|(name, _)| {
            fields.iter().all(|field| field.name != *name)
                && (name == "task" || !BARE_WORDS.contains(&name.as_str()))
        });
        arguments
    }

    pub(in crate::values) fn tracepoint_argument(&self, wanted: &str) -> Option<Operand> {
        let tracepoint = match &self.spot.source {
            Source::Tracepoint { name, .. } => {
                self.around.targets.want_arguments_of(name);
                name
            }
            Source::Trigger(Trigger::RawTracepoint { name }) => name,
            _ => return None,
        };
        let arguments = self.tracepoint_arguments(tracepoint);
        let (position, (_, ty)) = (0u64..).zip(arguments).find(|(_, (name, _))| name == wanted)?;
        let place = Location::Memory(Space::Record, Expr::Const(8 * position));
        let operand = Operand::new(ty, place, Space::Either).variable_in_its_space(false);
        Some(self.with_meaning(operand, tracepoint, wanted))
    }

    /// A field of the site's tracepoint, wherever the handler has it.
    pub(in crate::values) fn tracepoint_field(&mut self, field: &EventField) -> Result<Operand> {
        let Source::Tracepoint { group, name, print, .. } = &self.spot.source else {
            return Ok(self.field(field));
        };
        let operand = match self.spot.raw_twin(self.around.targets) {
            None => self.field(field),
            Some(raw) => {
                if self.span.is_none() {
                    let trigger = Trigger::Tracepoint { group: group.clone(), name: name.clone() };
                    let plain = Spot::of_trigger(raw.probe.clone(), raw.kind, trigger);
                    self.span = Some(Span::new(plain, raw, SpanKey::Thread, &mut self.builder));
                }
                self.at_entry(&field.name, |plain| match plain.field(field) {
                    text if text.is_string()
                        && !matches!(field.form, FieldForm::Scalar | FieldForm::Array(_)) =>
                    {
                        plain.string_copy(&text)
                    }
                    other => Ok(other),
                })?
            }
        };
        if !self.follows_c() || !matches!(operand.form, Form::Plain | Form::Styled(_)) {
            return Ok(operand);
        }
        if let Some(call) = name.strip_prefix("sys_enter_").filter(|_| group == "syscalls") {
            return Ok(match syscall_flags::style(call, &field.name) {
                Some(style) => operand.in_form(Form::Styled(style)),
                None => self.with_meaning(operand, "", &field.name),
            });
        }
        let operand = self.with_meaning(operand, "", &field.name);
        Ok(match self.printed_as(print, &field.name) {
            Some(Printed::Hex) if operand.form != Form::Plain => operand,
            Some(Printed::Detail(detail)) if !suits(detail, &operand.ty) => operand,
            Some(printed) => operand.in_form(printed.form()),
            None => operand,
        })
    }
}

/// Whether a field holds the very thing that is printed, and not a pointer to it.
fn suits(detail: Detail, ty: &Type) -> bool {
    let size = ty.size().filter(|_| !matches!(ty.kind(), Kind::Pointer(_)));
    match detail {
        Detail::IpAddress => matches!(size, Some(4 | 16)),
        Detail::MacAddress => size == Some(6),
        Detail::SocketAddress => size.is_some(),
        Detail::Symbol | Detail::Descriptor(_) => ty.size() == Some(8),
    }
}
