//! SIGINT and SIGTERM before a trace is live.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use crate::error::{Doing, Error, Result};

static IS_DEFERRED: AtomicBool = AtomicBool::new(false);
/// The signal that has come while they were deferred, or 0.
static PENDING: AtomicI32 = AtomicI32::new(0);

/// Makes both signals end the process at once, even if it was started with them ignored, as a
/// script's background job is.
pub fn listen() -> Result<()> {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let on_signal = move || {
            PENDING.store(signal, SeqCst);
            end_unless_deferred();
        };
        // SAFETY: the handler uses only atomics and async-signal-safe calls.
        unsafe { signal_hook_registry::register(signal, on_signal) }.doing(|| "handle signals")?;
    }
    Ok(())
}

/// From here on there are probes to remove, so a signal only makes [`check`] fail.
pub fn defer() {
    IS_DEFERRED.store(true, SeqCst);
}

/// To be called between the steps of an attach. The status is a shell's for that signal.
pub fn check() -> Result<()> {
    match PENDING.load(SeqCst) {
        0 => Ok(()),
        signal => Err(Error::with_status(
            128 + signal as u8,
            "interrupted while attaching; nothing was traced",
        )),
    }
}

/// Runs long work that can't call [`check`]. A signal ends the process there, and the kernel and
/// the sweeper remove the probes.
pub fn allow_during<T>(work: impl FnOnce() -> T) -> T {
    let was_deferred = IS_DEFERRED.swap(false, SeqCst);
    end_unless_deferred();
    let outcome = work();
    IS_DEFERRED.store(was_deferred, SeqCst);
    outcome
}

fn end_unless_deferred() {
    let signal = PENDING.load(SeqCst);
    if signal != 0 && !IS_DEFERRED.load(SeqCst) {
        // SAFETY: all these calls are async-signal-safe. The first process of a pid namespace survives
        // its own signal, so it exits with the same status.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            let mut set = std::mem::zeroed();
            libc::sigaddset(&mut set, signal);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
            libc::raise(signal);
            libc::_exit(128 + signal);
        }
    }
}
