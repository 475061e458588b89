//! The details that text shows with a kernel's value, such as a file's path.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::plan::{Expr, Space, Stmt};
use probe_common::record::{Shape, Style};
use probe_common::script::Rendering;
use probe_host::constants::family;
use probe_host::error::Result;

use super::{Capture, Captured};
use crate::values::kernel::Detail;
use crate::values::{Form, Operand, Ty, Value};

/// Each starts with a `struct sock_common`.
const SOCKETS: [&str; 6] =
    ["sock", "sock_common", "inet_sock", "inet_connection_sock", "tcp_sock", "udp_sock"];

impl Capture<'_, '_> {
    /// A value at the top of a record, with its detail if it has one.
    pub(super) fn with_detail(&mut self, operand: &Operand) -> Result<Captured> {
        let plain = match &operand.form {
            Form::SocketAddress(length) => {
                let place = operand.dereference()?.location;
                let address = self.lowerer.socket_address(&place, length.clone());
                // A null pointer is the reason, whatever else is wrong.
                return self.value(&address.after(vec![Stmt::Check(place.bits(0, 8))]));
            }
            Form::Explained(Detail::Descriptor(_)) => {
                let mut names = family("AT_");
                names.retain(|(_, name)| name == "AT_FDCWD");
                operand.clone().in_form(Form::Styled(Style::Named(names.into())))
            }
            Form::Explained(_) => operand.clone().in_form(Form::Plain),
            _ => operand.clone(),
        };
        let value = self.value(&plain)?;
        // A kernel whose types are unknown still shows the value itself.
        let detail = (!matches!(value.slot.shape, Shape::Absent(_))).then(|| self.detail(operand));
        let Some(Ok(Some((detail, replaces)))) = detail else { return Ok(value) };
        let own = std::mem::replace(&mut self.what, Stmt::OPTIONAL);
        let detail = self.value(&detail);
        self.what = own;
        let Captured { slot, body } = detail?;
        let shape = Shape::Explained { slots: Box::new([value.slot, slot]), replaces };
        Ok(Captured::at(0, shape, [value.body, body].concat()))
    }

    /// With whether text shows it in the value's place.
    fn detail(&mut self, operand: &Operand) -> Result<Option<(Operand, bool)>> {
        let lowerer = &mut *self.lowerer;
        // What a pointer leads to costs more reads, and would split the rows of a table.
        let follows_pointers = lowerer.adds_details && !self.is_key;
        let is_kernels = matches!(operand.form, Form::Plain | Form::Styled(Style::Errno))
            && operand.space != Space::User
            && lowerer.follows_c();
        let as_address = || operand.clone().in_form(Form::IpAddress);
        let after = |detail| (detail, false);
        Ok(match (&operand.form, operand.pointee_name()) {
            (Form::Explained(Detail::Symbol), _) => {
                let address = Location::word(operand.location.bits(0, 64));
                Some((Operand::new(Type::function().pointer(), address, Space::Kernel), true))
            }
            (Form::Explained(Detail::IpAddress), _) => Some((as_address(), true)),
            (Form::Explained(Detail::MacAddress), _) => {
                let bytes =
                    Value::Word(Ty::rendered(Rendering::MacAddress), operand.location.bits(0, 48));
                Some((lowerer.recordable(bytes)?, true))
            }
            (Form::Explained(Detail::SocketAddress), _) => {
                let size = Expr::Const(operand.stride()?);
                Some((lowerer.socket_address(&operand.location, size), true))
            }
            (Form::Explained(Detail::Descriptor(register)), _) if follows_pointers => {
                lowerer.file_at_entry(*register)?.map(after)
            }
            _ if is_kernels && operand.ty.name() == Some("in6_addr") => Some((as_address(), true)),
            (_, Some("file")) if is_kernels && follows_pointers => {
                Some(after(lowerer.open_file(operand.number()?.value)?))
            }
            (_, Some(record)) if is_kernels && follows_pointers && SOCKETS.contains(&record) => {
                Some(after(lowerer.endpoints(operand.number()?.value)?))
            }
            _ => None,
        })
    }
}
