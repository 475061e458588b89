//! Network addresses: `ntop()`, `pton()` and `macaddr()`.

use std::net::IpAddr;

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::plan::{BinaryOp, Expr, Stmt, Width};
use probe_common::script::Rendering;
use probe_host::error::{Error, Result, with_article};

use super::Handler;
use super::types::Ty;
use super::value::Value;
use crate::script::ast;
use crate::values::{Operand, copy_into};

impl Handler<'_> {
    pub(super) fn ip_address(
        &mut self,
        family: Option<&ast::Expr>,
        address: &ast::Expr,
    ) -> Result<Value> {
        let value = self.value(address)?;
        let operand = self.operand(value)?;
        let own = if operand.number().is_ok() && operand.element_type().is_none() {
            Some(4)
        } else {
            operand.ty.size().filter(|size| [4, 16].contains(size))
        };
        let own = own.ok_or_else(|| {
            Error::request(format!(
                "an IP address is an integer, or 4 or 16 bytes, and not {}",
                with_article(&operand.ty)
            ))
        })?;
        let size = match family {
            Some(family) if own == 16 => self
                .integer(family)?
                .1
                .with_const(BinaryOp::Eq, libc::AF_INET as u64)
                .select(Expr::Const(4), Expr::Const(16)),
            _ => Expr::Const(own),
        };
        let ty = Ty::rendered(Rendering::Inet);
        let span = self.lowerer.builder.buffer(ty.size());
        Ok(Value::Stored(
            ty,
            span,
            [
                vec![Stmt::Clear(span.buffer), span.poke(0, Width::W64, size)],
                copy_into(&operand.location, span.part(8, own as u32)),
            ]
            .concat(),
        ))
    }

    pub(super) fn parsed_ip_address(&mut self, text: &ast::Expr) -> Result<Value> {
        let bytes = match self
            .literal(text)?
            .parse()
            .map_err(|_| Error::request("this is no IP address"))?
        {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        Ok(Value::Object(Operand::new(
            Type::integer(8, false).array(Some(bytes.len() as u64)),
            Location::Constant(bytes.into()),
            self.lowerer.pointer_space(),
        )))
    }

    pub(super) fn mac_address(&mut self, address: &ast::Expr) -> Result<Value> {
        Ok(Value::Word(Ty::rendered(Rendering::MacAddress), self.bytes_at(address)?.0.bits(0, 48)))
    }
}
