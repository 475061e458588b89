//! A system call's parameters: their types, their registers, and what each is for.

use probe_binary::types::{Kind, Type};
use probe_host::sys::tracefs_format::EventField;

use crate::places::Syscall;
use crate::values::Lowerer;

/// Pointers to bytes that are no string, and whose size is the next parameter.
const BUFFERS: [&str; 7] = ["buf", "ubuf", "buff", "list", "value", "optval", "u_msg_ptr"];
/// Addresses that the kernel declares as integers or as strings. What `envp` points to is gone after
/// an exec.
const ADDRESSES: [&str; 9] =
    ["addr", "start", "brk", "new_addr", "newsp", "tls", "shmaddr", "optval", "envp"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Plain,
    Descriptor,
    /// Bytes for the kernel. The next parameter has their number.
    Input,
    /// Bytes from the kernel. The result has their number.
    Output,
    /// A socket address for the kernel. The next parameter has its size.
    AddressIn,
    /// One from the kernel. The next parameter points to its size.
    AddressOut,
    /// These two belong to an exec, which takes away the memory that they point to.
    Program,
    Argv,
}

pub(super) struct Parameter {
    pub(super) name: String,
    pub(super) ty: Type,
    pub(super) role: Role,
    /// Which of the six registers has it.
    pub(super) register: u8,
    /// In a 32-bit call, the next register has its upper half.
    pub(super) is_split: bool,
}

impl Lowerer<'_> {
    pub(super) fn syscall_parameters(&self, call: &Syscall) -> Vec<Parameter> {
        let mut register = 0;
        let parameter = |(at, field): (usize, &EventField)| {
            let role = role_of(call, field, call.parameters.get(at + 1));
            let is_split =
                call.id.is_compat && (field.ctype == "loff_t" || field.ctype.ends_with("u64"));
            let own = if is_split { self.arch().compat_pair_start(register) } else { register };
            register = own + 1 + u8::from(is_split);
            let ty = self.parameter_type(call, field, role);
            Parameter { name: field.name.clone(), ty, role, register: own, is_split }
        };
        call.parameters.iter().enumerate().map(parameter).collect()
    }

    fn parameter_type(&self, call: &Syscall, field: &EventField, role: Role) -> Type {
        let ty = self.field_type(field);
        match (role, ty.kind()) {
            (Role::Descriptor, _) => Type::integer(32, true),
            (Role::Plain, _) if ADDRESSES.contains(&field.name.as_str()) => Type::void().pointer(),
            // The kernel's types are not those of a 32-bit program.
            (Role::Plain, Kind::Pointer(target))
                if call.id.is_compat && !matches!(target.kind(), Kind::Int { size: ..=4, .. }) =>
            {
                Type::void().pointer()
            }
            _ => ty,
        }
    }
}

fn role_of(call: &Syscall, field: &EventField, next: Option<&EventField>) -> Role {
    let (name, is_pointer) = (field.name.as_str(), |field: &EventField| field.ctype.contains('*'));
    let points_to = |word: &str| is_pointer(field) && field.ctype.contains(word);
    let has_size = next.is_some_and(|next| !is_pointer(next));
    let is_descriptor = ["fildes", "fd_in", "fd_out", "fdin", "fdout"].contains(&name)
        || (name.ends_with("fd") && !["newfd", "max_fd"].contains(&name));
    let is_buffer = (BUFFERS.contains(&name)
        || (call.name, name) == ("sethostname", "name")
        || (call.name, name) == ("setdomainname", "name"))
        && (points_to("char") || points_to("void"))
        && has_size;
    match name {
        "filename" if call.is_exec() => Role::Program,
        "argv" if call.is_exec() => Role::Argv,
        _ if is_descriptor && !is_pointer(field) => Role::Descriptor,
        _ if points_to("sockaddr") && has_size => Role::AddressIn,
        _ if points_to("sockaddr") && next.is_some() => Role::AddressOut,
        _ if is_buffer && ["write", "send", "set"].iter().any(|it| call.name.contains(it)) => {
            Role::Input
        }
        _ if is_buffer => Role::Output,
        _ => Role::Plain,
    }
}
