//! Asking how a signal is handled.
#![allow(unsafe_code)]

/// Whether this process ignores hang-ups, as it does under `nohup`.
pub(crate) fn ignores_hangup() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
