//! Asking how a signal is handled, and what it means.
#![allow(unsafe_code)]

/// Whether this process ignores hang-ups, as it does under `nohup`.
pub fn ignores_hangup() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// What a standard signal means, such as `Killed`.
pub fn description(signal: i32) -> Option<String> {
    // SAFETY: for a standard signal, `strsignal` returns a constant string and never null.
    let text = || unsafe { std::ffi::CStr::from_ptr(libc::strsignal(signal)) };
    (1..=libc::SIGSYS).contains(&signal).then(|| text().to_string_lossy().into_owned())
}
