//! The builtins for network addresses and byte order.

use std::net::IpAddr;

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::plan::{BinaryOp, Expr, Stmt, UnaryOp, Width};
use probe_common::record::Shape;
use probe_common::script::Rendering;
use probe_host::error::{Error, Result, with_article};

use super::CallArgument;
use crate::values::copying::copy_into;
use crate::values::strings::{bytes_are, literal};
use crate::values::{Form, Lowerer, Operand, Ty, Value};

fn octets(text: &str) -> Result<Vec<u8>> {
    match text.parse().map_err(|_| Error::request(format!("`{text}` is no IP address")))? {
        IpAddr::V4(address) => Ok(address.octets().to_vec()),
        IpAddr::V6(address) => Ok(address.octets().to_vec()),
    }
}

impl Lowerer<'_> {
    /// Without a `width`, it swaps the whole number. A script's literal is as wide as its value needs.
    pub(super) fn swap_bytes(
        &self,
        number: &CallArgument<'_>,
        width: Option<Width>,
    ) -> Result<Value> {
        let (ty, value) = number.integer(self)?;
        let bits = match (ty, value.as_const()) {
            (Ty::Int { bits, .. }, _) => bits.into(),
            (_, known) => known.map_or(64, |known| 64 - known.leading_zeros()),
        };
        let fitting = || Width::ALL.into_iter().find(|width| u32::from(width.bits()) >= bits);
        let width = width.or_else(fitting).unwrap_or(Width::W64);
        let ty = Ty::Int { bits: width.bits(), signed: false };
        Ok(Value::Word(ty, value.unary(UnaryOp::SwapBytes(width))))
    }

    pub(super) fn ip_address(
        &mut self,
        family: Option<&CallArgument<'_>>,
        address: &CallArgument<'_>,
    ) -> Result<Value> {
        let mut operand = address.operand(self)?;
        if matches!(operand.ty.kind(), Kind::Pointer(_)) {
            operand = operand.dereference()?;
        } else if operand.ty.size() != Some(4)
            && operand.element_type().is_none()
            && let Ok(number) = operand.number()
        {
            operand = Operand::computed(Type::integer(32, false), number.value, operand.space);
        }
        match (operand.ty.size(), family) {
            (Some(16), Some(family)) => {
                let is_v4 = family.integer(self)?.1.with_const(BinaryOp::Eq, libc::AF_INET as u64);
                let size = is_v4.select(Expr::Const(4), Expr::Const(16));
                Ok(self.stored_ip_address(&operand, Some(size)))
            }
            (Some(4 | 16), _) => Ok(Value::Object(operand.in_form(Form::IpAddress))),
            _ => Err(Error::request(format!(
                "an IP address is an integer or has 4 or 16 bytes, unlike {}",
                with_article(&operand.ty)
            ))),
        }
    }

    /// Copies an IP address into the layout that both families share. `size` says how many of its
    /// bytes count, if not all do.
    pub(in crate::values) fn stored_ip_address(
        &mut self,
        address: &Operand,
        size: Option<Expr>,
    ) -> Value {
        let (ty, own) = (Ty::rendered(Rendering::Inet), address.ty.size().unwrap_or(4));
        let range = self.builder.buffer(ty.size());
        let mut fill = Vec::from_iter(address.location.absence().map(Stmt::fail));
        fill.extend([
            Stmt::Clear(range.buffer),
            range.poke(0, Width::W64, size.unwrap_or(Expr::Const(own))),
        ]);
        fill.extend(copy_into(&address.location, range.part(8, own as u32)));
        Value::Stored(ty, range, fill)
    }

    /// Whether `address` is the one that `text` spells. `None` if it is not an IP address at all.
    pub(in crate::values) fn is_ip_address(
        &self,
        address: &Value,
        text: &Value,
    ) -> Result<Option<Expr>> {
        let Value::Stored(Ty::Shown(Shape::Rendered(Rendering::Inet)), range, fill) = address
        else {
            return Ok(None);
        };
        let text = literal(&self.operand(text.clone())?)
            .ok_or_else(|| Error::request("this can only be compared with a string in quotes"))?;
        let wanted = octets(&String::from_utf8_lossy(&text))?;
        let has_size = range.peek(0, Width::W64).with_const(BinaryOp::Eq, wanted.len() as u64);
        let has_bytes = bytes_are(&wanted, |at, width| range.peek(8 + at, width));
        Ok(Some(has_size.and_then(has_bytes).after(fill.clone())))
    }

    pub(super) fn parsed_ip_address(&mut self, text: &CallArgument<'_>) -> Result<Value> {
        let bytes = octets(&text.literal(self)?)?;
        let ty = Type::integer(8, false).array(Some(bytes.len() as u64));
        Ok(Value::Object(Operand::new(ty, Location::Constant(bytes.into()), self.pointer_space())))
    }

    pub(super) fn mac_address(&self, address: &CallArgument<'_>) -> Result<Value> {
        let (location, ..) = self.bytes_of(address.value.clone())?;
        Ok(Value::Word(Ty::rendered(Rendering::MacAddress), location.bits(0, 48)))
    }
}
