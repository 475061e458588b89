//! `:TYPE`, which says how to show a value.

use probe_binary::arch::abi;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::plan::{BinaryOp, Expr, Space, Stmt, Width};
use probe_common::record::Style;
use probe_host::error::{Error, Result};

use super::copying::copy_some;
use super::{Form, Lowerer, Operand};
use crate::lang::ast::Conversion;

fn holds_pointer(ty: &Type) -> bool {
    abi::typed_scalars(ty)
        .into_iter()
        .flatten()
        .any(|(_, ty)| matches!(ty.kind(), Kind::Pointer(_)))
}

impl Lowerer<'_> {
    /// A library's string as its text, and its sequence as a slice. Any other value stays as it is.
    pub(super) fn content_of(&mut self, operand: Operand) -> Result<Operand> {
        let operand = self.counted_text(operand)?;
        Ok(self.library_slice(&operand, None)?.unwrap_or(operand))
    }

    /// Applies `:TYPE`.
    pub(crate) fn convert(&mut self, operand: Operand, conversion: Conversion) -> Result<Operand> {
        let operand = match conversion {
            Conversion::Raw => return Ok(operand.in_form(Form::Raw)),
            Conversion::String | Conversion::UserString
                if let Some(text) = self.untyped_go_text(&operand) =>
            {
                text
            }
            Conversion::String | Conversion::UserString | Conversion::Bytes => {
                self.content_of(operand)?
            }
            _ => operand.without_owner(),
        };
        let address = |operand: &Operand| match operand.ty.kind() {
            Kind::Opaque { .. } => Ok::<_, Error>(Location::word(operand.location.bits(0, 64))),
            Kind::Pointer(_) => Ok(operand.location.clone()),
            _ => operand.number().map(|number| Location::word(number.value)),
        };
        let integer = |bits: u8, signed: bool| {
            let value = match operand.ty.kind() {
                Kind::Opaque { .. } | Kind::Record(_) => operand.location.bits(0, bits),
                Kind::Float { size: size @ (4 | 8), .. } if !signed && size * 8 == bits => {
                    operand.location.bits(0, bits)
                }
                Kind::Int { size: 9.., .. } => operand.location.bits(0, bits),
                _ => operand.number()?.value,
            };
            Ok::<_, Error>(Operand::computed(Type::integer(bits, signed), value, operand.space))
        };
        match (conversion, operand.ty.kind()) {
            (Conversion::Integer { bits, signed }, _) => integer(bits, signed),
            (Conversion::Hex { bits }, _) => {
                Ok(integer(bits, false)?.in_form(Form::Styled(Style::Hex)))
            }
            (Conversion::Radix(radix), kind) => {
                let size = operand.ty.size().filter(|_| !matches!(kind, Kind::Array { .. }));
                let bits = size.and_then(Width::from_bytes).map_or(64, Width::bits);
                let style = if radix == 8 { Style::Octal } else { Style::Hex };
                Ok(integer(bits, false)?.in_form(Form::Styled(style)))
            }
            (Conversion::Raw, _) => Ok(operand),
            (Conversion::Bytes, _) => {
                let count = match &operand.form {
                    Form::Slice(count) => {
                        count.clone().with_const(BinaryOp::Mul, operand.dereference()?.stride()?)
                    }
                    _ => operand.counted_length().unwrap_or(Expr::Const(operand.stride()?)),
                };
                Ok(operand.in_form(Form::Bytes(count)))
            }
            (Conversion::Symbol, _) => {
                Ok(Operand::new(Type::function().pointer(), address(&operand)?, operand.space))
            }
            (Conversion::String | Conversion::UserString, kind) => {
                let space =
                    if conversion == Conversion::UserString { Space::User } else { operand.space };
                match (&operand.form, kind) {
                    (Form::Slice(count), _) => {
                        let room = self.builder.buffer(self.around.limits.max_string + 2);
                        let bytes = count
                            .clone()
                            .with_const(BinaryOp::Mul, operand.dereference()?.stride()?);
                        let fill = [
                            vec![Stmt::Clear(room.buffer)],
                            copy_some(&operand.location, room.part(0, room.len - 1), bytes),
                        ]
                        .concat();
                        Ok(Operand::new(
                            Type::char().array(Some(room.len.into())),
                            Location::Buffer(room, fill),
                            space,
                        ))
                    }
                    // It is shown as a string anyway.
                    (Form::Shown(_), _) => Ok(operand),
                    (Form::Counted, _) => Ok(operand),
                    (_, Kind::Record(_)) if holds_pointer(&operand.ty) => Err(Error::request(
                        format!("`{}` holds a pointer, so its own bytes are no text", operand.ty),
                    )
                    .hint("name the member that points to the text, with its length: `s.ptr[0..s.len]:string`")),
                    (_, Kind::Array { .. } | Kind::Record(_)) => Ok(Operand::new(
                        Type::char().array(operand.ty.size()),
                        operand.location,
                        space,
                    )),
                    _ => Ok(Operand::new(Type::char().pointer(), address(&operand)?, space)),
                }
            }
        }
    }
}
