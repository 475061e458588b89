//! The kernel in its own words: what its values mean, its constants, and its static points.

mod constants;
mod files;
mod meanings;
mod per_cpu;
mod print_format;
mod syscall_flags;
mod syscall_parameters;
mod syscalls;
mod tracepoints;

pub(super) use meanings::is_big_endian;
pub(super) use per_cpu::{PerCpuNames, per_cpu_call};
use probe_binary::types::{Kind, Tag};
use probe_common::plan::{Context, Expr, Space};
use probe_host::error::{Error, Result};
pub(super) use syscalls::Argv;

use super::{Lowerer, Operand};

/// Something more than a value's own number that text can show with it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detail {
    Symbol,
    /// These three are of the value's own bytes.
    IpAddress,
    MacAddress,
    SocketAddress,
    /// The file that a system call's argument, in this register, stood for when the call began.
    Descriptor(u8),
}

impl Lowerer<'_> {
    /// An address as a pointer to one of the kernel's structs.
    pub(super) fn kernel_pointer(&self, record: &str, address: Expr) -> Result<Operand> {
        let ty = self.kernel_type(Some(Tag::Struct), record).ok_or_else(|| {
            Error::request(format!("this needs `struct {record}` from the kernel's BTF or DWARF"))
        })?;
        Ok(Operand::computed(ty.pointer(), address, Space::Kernel))
    }

    fn kernel_task(&self) -> Result<Operand> {
        self.kernel_pointer("task_struct", Expr::Context(Context::Task))
    }

    /// Whether the kernel's own names count here. In `attach`, a program may have macros of the
    /// same names.
    pub(super) fn speaks_of_kernel(&self) -> bool {
        self.pointer_space() != Space::User || !self.follows_c()
    }
}

impl Operand {
    /// Follows members with dots between them, through pointers too.
    pub(super) fn reach(&self, path: &str) -> Result<Self> {
        path.split('.').try_fold(self.clone(), |from, name| {
            let is_pointer = matches!(from.ty.kind(), Kind::Pointer(_));
            let object = if is_pointer { from.dereference()? } else { from };
            let missing =
                || Error::request(format!("this kernel's `{}` has no `{name}`", object.ty));
            object.member(name)?.ok_or_else(missing)
        })
    }

    /// The number or the address at the end of such a path.
    pub(in crate::values) fn number_at(&self, path: &str) -> Result<Expr> {
        Ok(self.reach(path)?.number()?.value)
    }

    /// The name of the struct that it points to.
    pub(super) fn pointee_name(&self) -> Option<&str> {
        let Kind::Pointer(target) = self.ty.kind() else { return None };
        target.record()?.name.as_deref()
    }
}
