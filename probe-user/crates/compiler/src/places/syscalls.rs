//! The sites of `syscall:NAME`: one for the architecture's own call, and one for the 32-bit call.

use std::rc::Rc;

use probe_common::arch::{Arch, SyscallId};
use probe_common::plan::Trigger;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::tracefs_format::{EventField, FieldForm};
use rustc_hash::FxHashMap;

use super::{Source, Spot};
use crate::lang::glob::Glob;

/// The name for all the numbers that have none, such as those of a kernel newer than bprobe.
const UNKNOWN: &str = "unknown";
const UNKNOWN_PARAMETERS: &str =
    "size_t arg1, size_t arg2, size_t arg3, size_t arg4, size_t arg5, size_t arg6";

pub struct Syscall {
    pub(crate) name: &'static str,
    pub(crate) id: SyscallId,
    pub(crate) parameters: Rc<[EventField]>,
    /// Its `parameters` are just the six registers.
    pub(crate) has_unknown_parameters: bool,
}

impl Syscall {
    pub(crate) fn is_exec(&self) -> bool {
        matches!(self.name, "execve" | "execveat")
    }

    /// A call that never comes back to its caller has its event when it begins.
    pub(crate) fn returns(&self) -> bool {
        !matches!(self.name, "exit" | "exit_group" | "rt_sigreturn" | "sigreturn")
    }

    /// Where its start, or its end, is seen.
    pub(crate) fn triggers(&self, arch: Arch, is_end: bool) -> Vec<Trigger> {
        let mut calls = vec![self.id];
        if is_end && self.is_exec() {
            calls.extend(arch.syscalls_after_exec().filter(|other| *other != self.id));
        }
        let is_exit = is_end && self.returns();
        calls.into_iter().map(|call| Trigger::Syscall { call, is_exit }).collect()
    }
}

pub(super) fn resolve(pattern: &str) -> Result<Vec<Spot>> {
    let (arch, glob) = (Arch::HOST, Glob::new(pattern));
    let unnamed = [false, true].map(|is_compat| (UNKNOWN, SyscallId { number: None, is_compat }));
    let calls =
        Vec::from_iter(arch.syscalls().chain(unnamed).filter(|(name, _)| glob.matches(name)));
    if calls.is_empty() {
        return Err(Error::request(format!("there is no system call `{pattern}`"))
            .suggest(pattern, arch.syscalls().filter(|(_, id)| !id.is_compat).map(|(name, _)| name))
            .hint("`bprobe list 'syscall:*'` shows what there is"));
    }
    let (tracefs, mut known) = (Tracefs::open()?, FxHashMap::default());
    // Where even this can't be read, the fault is not that of a single call's tracepoint.
    tracefs.format("raw_syscalls", "sys_enter")?;
    let spot = |(name, id): (&'static str, SyscallId)| {
        let own = arch.compat_syscall_parameters(name).filter(|_| id.is_compat).map(declared);
        let of_kernel =
            || known.entry(name).or_insert_with(|| parameters(&tracefs, arch, name)).clone();
        let parameters = own.or_else(of_kernel);
        let has_unknown_parameters = parameters.is_none();
        let parameters = parameters.unwrap_or_else(|| declared(UNKNOWN_PARAMETERS));
        let source =
            Source::Syscall(Rc::new(Syscall { name, id, parameters, has_unknown_parameters }));
        Spot {
            probe: format!("syscall:{name}"),
            label: None,
            kind: SiteKind::Return,
            source,
            code: None,
        }
    };
    Ok(calls.into_iter().map(spot).collect())
}

/// As the call's own tracepoint has them, after the call's number.
fn parameters(tracefs: &Tracefs, arch: Arch, name: &str) -> Option<Rc<[EventField]>> {
    let format = |event: String| tracefs.format("syscalls", &format!("sys_enter_{event}")).ok();
    let fields = arch.syscall_event_names(name).into_iter().find_map(format)?.fields;
    Some(fields.into_iter().skip(1).filter(|field| field.form == FieldForm::Scalar).collect())
}

fn declared(parameters: &str) -> Rc<[EventField]> {
    let field = |text| EventField::parse(&format!("{text}; offset:0; size:8;"));
    parameters.split(',').filter_map(field).collect()
}
