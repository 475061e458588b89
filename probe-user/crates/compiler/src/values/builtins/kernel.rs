//! The kernel's own helpers, as its source spells them.

use probe_common::Status;
use probe_common::plan::{Expr, UnaryOp, Word};
use probe_host::error::{Error, Result, with_article};

use super::CallArgument;
use crate::values::returns::is_errno;
use crate::values::{Lowerer, Operand, Ty, Value};

/// What the offset of a header is until the network stack has found that header.
const UNSET_HEADER: u64 = 0xffff;
const MINOR_BITS: u64 = 20;

impl Lowerer<'_> {
    /// `IS_ERR()`, or with `or_null`, `IS_ERR_OR_NULL()`.
    pub(super) fn is_error_pointer(
        &mut self,
        pointer: &CallArgument<'_>,
        or_null: bool,
    ) -> Result<Value> {
        let address = pointer.integer(self)?.1;
        Ok(Value::boolean(match or_null {
            true => self.builder.with(address, |_, it| it.clone().is_zero() | is_errno(it)),
            false => is_errno(address),
        }))
    }

    pub(super) fn pointer_error(&self, pointer: &CallArgument<'_>) -> Result<Value> {
        Ok(Value::Object(self.error_code(pointer.integer(self)?.1)))
    }

    /// `MAJOR()` or `MINOR()`.
    pub(super) fn device_part(&self, device: &CallArgument<'_>, is_major: bool) -> Result<Value> {
        let device = device.integer(self)?.1.extend(32, false);
        let part = if is_major { device >> MINOR_BITS } else { device & ((1 << MINOR_BITS) - 1) };
        Ok(Value::Word(Ty::Int { bits: 32, signed: false }, part))
    }

    /// A `struct sock *` as the larger struct that starts with it.
    pub(super) fn socket_as(&self, socket: &CallArgument<'_>, record: &str) -> Result<Value> {
        let address = self.pointer_to(socket, "sock")?.number()?.value;
        self.kernel_pointer(record, address).map(Value::Object)
    }

    /// One of a packet's headers. `offset` is the member of `struct sk_buff` that says where it is.
    pub(super) fn packet_header(
        &mut self,
        packet: &CallArgument<'_>,
        offset: &str,
        record: &str,
    ) -> Result<Value> {
        let packet = self.pointer_to(packet, "sk_buff")?;
        let head = packet.number_at("head")?.unary(UnaryOp::NonNull);
        let address = self.builder.with(packet.number_at(offset)?, |_, offset| {
            (&offset)
                .equals(UNSET_HEADER)
                .select(Expr::Absent(Status::Undefined), head + offset.clone())
        });
        self.kernel_pointer(record, address).map(Value::Object)
    }

    pub(super) fn file_inode(&self, file: &CallArgument<'_>) -> Result<Value> {
        self.pointer_to(file, "file")?.reach("f_inode").map(Value::Object)
    }

    /// A number or a `void *` is taken to point to that struct, as `arg0` and `skaddr` must be.
    fn pointer_to(&self, argument: &CallArgument<'_>, record: &str) -> Result<Operand> {
        let operand = argument.operand(self)?;
        if operand.pointee_name().is_some_and(|own| own != record) {
            let error =
                format!("a `struct {record} *` is needed here, not {}", with_article(&operand.ty));
            return Err(argument.blame(Error::request(error)));
        }
        self.kernel_pointer(record, argument.integer(self)?.1)
    }
}
