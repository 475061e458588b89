//! Puts the handlers of many system calls on the kernel's two tracepoints for all of them.
//!
//! The tracepoints of single calls miss 32-bit programs, and hundreds of them are slow to close.
//! So a program holds the code of several handlers, and a table gives the row for each call's
//! number: a `u32` for each number of the native ABI, then for each of the 32-bit one. A call
//! with 0 there is another program's, or is not traced.

use probe_common::arch::{Arch, SyscallId};
use probe_common::plan::Trigger;

use crate::Attachment;

/// Whether it is a system call's end, or its start. `None` for any other trigger.
pub(crate) fn is_exit(trigger: &Trigger) -> Option<bool> {
    if let Trigger::Syscall { is_exit, .. } = trigger { Some(*is_exit) } else { None }
}

/// The table for attachments whose cookies are their rows, and the one attachment that serves them all.
pub(crate) fn merge(
    arch: Arch,
    attachments: Vec<Attachment>,
    is_exit: bool,
) -> (Vec<u8>, Attachment) {
    let mut table = vec![0u32; 2 * usize::from(SyscallId::NUMBERS)];
    let name = if is_exit { "sys_exit" } else { "sys_enter" };
    let trigger = Trigger::Tracepoint { group: "raw_syscalls".into(), name: name.into() };
    let mut merged =
        Attachment { trigger, cookie: 0, event: 0, owners: Vec::new(), switches: Vec::new() };
    for attachment in attachments {
        if let Trigger::Syscall { call: SyscallId { number, is_compat }, .. } = attachment.trigger {
            let unnamed = (0..SyscallId::NUMBERS)
                .filter(|it| arch.syscall_name((*it).into(), is_compat).is_none());
            let first = if is_compat { SyscallId::NUMBERS } else { 0 };
            for number in number.map_or_else(|| unnamed.collect(), |number| vec![number]) {
                table[usize::from(first + number)] = attachment.cookie as u32;
            }
        }
        merged.owners.extend(attachment.owners);
        merged.switches.extend(attachment.switches);
    }
    (table.into_iter().flat_map(u32::to_le_bytes).collect(), merged)
}
