//! Copies what describes an open file, a socket or a socket address, for the output to spell.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::meaning::{Endpoints, OpenFile};
use probe_common::plan::{BufferRange, Expr, Space, Stmt, Width, Word};
use probe_common::record::Shape;
use probe_common::script::Rendering;
use probe_host::error::Result;

use crate::values::copying::{copy_into, copy_some};
use crate::values::{Form, Lowerer, Operand};

/// A `struct sockaddr_un` is the longest that is shown in full.
const MAX_SOCKET_ADDRESS: u32 = 112;

fn rendered(rendering: Rendering, range: BufferRange, fill: Vec<Stmt>) -> Operand {
    let bytes = Type::integer(8, false).array(Some(range.len.into()));
    Operand::new(bytes, Location::Buffer(range, fill), Space::Kernel)
        .in_form(Form::Shown(Shape::Rendered(rendering)))
}

impl Lowerer<'_> {
    /// The `struct sockaddr` of so many bytes at a place.
    pub(in crate::values) fn socket_address(&mut self, place: &Location, length: Expr) -> Operand {
        let range = self.builder.buffer(8 + MAX_SOCKET_ADDRESS);
        let mut fill = vec![Stmt::Clear(range.buffer)];
        let whole = self.builder.keep(length, &mut fill);
        let length = whole.capped_at(u64::from(MAX_SOCKET_ADDRESS));
        fill.push(range.poke(0, Width::W64, length.clone()));
        fill.extend(copy_some(place, range.part(8, MAX_SOCKET_ADDRESS), length));
        rendered(Rendering::SocketAddress, range, fill)
    }

    /// The addresses and ports of the `struct sock` at an address.
    pub(in crate::values) fn endpoints(&mut self, socket: Expr) -> Result<Operand> {
        let range = self.builder.buffer(Endpoints::SIZE);
        let fill = self.write_endpoints(socket, range)?;
        Ok(rendered(Rendering::Endpoints, range, [vec![Stmt::Clear(range.buffer)], fill].concat()))
    }

    /// It reads only what all kinds of socket have, those of requests and of TIME_WAIT too.
    fn write_endpoints(&mut self, socket: Expr, to: BufferRange) -> Result<Vec<Stmt>> {
        let mut body = Vec::new();
        let socket = self.builder.keep(socket, &mut body);
        let common = self.kernel_pointer("sock_common", socket)?;
        let copy = |member, offset, size| {
            common.reach(member).map(|it| copy_into(&it.location, to.part(offset, size)))
        };
        let addresses = |local, remote, size| -> Result<Vec<Stmt>> {
            Ok([copy(local, Endpoints::LOCAL, size)?, copy(remote, Endpoints::REMOTE, size)?]
                .concat())
        };
        body.extend(copy("skc_family", Endpoints::FAMILY, 2)?);
        body.extend(copy("skc_num", Endpoints::LOCAL_PORT, 2)?);
        body.extend(copy("skc_dport", Endpoints::REMOTE_PORT, 2)?);
        body.push(Stmt::If {
            condition: to.peek(Endpoints::FAMILY, Width::W16).equals(libc::AF_INET6 as u64),
            // A kernel without IPv6 has neither the members nor such sockets.
            then: addresses("skc_v6_rcv_saddr", "skc_v6_daddr", 16).unwrap_or_default(),
            otherwise: addresses("skc_rcv_saddr", "skc_daddr", 4)?,
        });
        Ok(body)
    }

    /// What the `struct file` at an address is.
    pub(in crate::values) fn open_file(&mut self, address: Expr) -> Result<Operand> {
        let mut fill = Vec::new();
        let address = self.builder.keep(address, &mut fill);
        let file = self.kernel_pointer("file", address)?;
        let (path, find_path) = self.path_of(&file, self.around.limits.max_string)?;
        let range = self.builder.buffer(OpenFile::PATH + path.len);
        let socket = self.kernel_pointer("socket", file.number_at("private_data")?)?;
        let ends = range.part(OpenFile::ENDPOINTS, Endpoints::SIZE);
        let is_socket = range.peek(OpenFile::MAGIC, Width::W64).equals(OpenFile::SOCKET_MAGIC);
        fill.extend([
            Stmt::Clear(range.buffer),
            range.poke(OpenFile::MAGIC, Width::W64, file.number_at("f_inode.i_sb.s_magic")?),
            range.poke(OpenFile::INODE, Width::W64, file.number_at("f_inode.i_ino")?),
            Stmt::when(is_socket, self.write_endpoints(socket.number_at("sk")?, ends)?),
        ]);
        fill.extend(find_path);
        fill.push(Stmt::Copy { to: range.part(OpenFile::PATH, path.len), from: path });
        Ok(rendered(Rendering::OpenFile, range, fill))
    }

    /// What a descriptor of the running task stands for.
    pub(super) fn file_of_descriptor(&mut self, descriptor: Expr) -> Result<Operand> {
        let task = self.kernel_task()?;
        let mut steps = Vec::new();
        let table = self.builder.keep(task.number_at("files.fdt")?, &mut steps);
        let table = self.kernel_pointer("fdtable", table)?;
        steps.push(Stmt::require(
            (&descriptor).below(table.number_at("max_fds")?),
            Status::Undefined,
        ));
        let file = table.reach("fd")?.element(descriptor)?.number()?.value;
        self.open_file(file.after(steps))
    }
}
