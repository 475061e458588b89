//! Asking whether the kernel turns a uprobe on a 10-byte `nop` into a system call.
#![allow(unsafe_code)]

use probe_common::arch::Arch;

/// Outside the kernel's trampoline the call fails with EPROTO. Kernels that do the same for the
/// 5-byte `nop`, and overwrite the red zone, answer ENXIO.
pub fn has_fast_nop() -> bool {
    // SAFETY: outside the trampoline, this call reads and writes nothing.
    let fails = |number: i64| unsafe { libc::syscall(number) } < 0;
    !super::is_withheld("fast_nop")
        && Arch::HOST.uprobe_syscall().is_some_and(fails)
        && std::io::Error::last_os_error().raw_os_error() == Some(libc::EPROTO)
}
