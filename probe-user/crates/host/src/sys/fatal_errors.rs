//! Turns two fatal errors into a message and exit status 1 instead of a crash: running out of
//! memory, and the SIGBUS that comes when a mapped file shrinks.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

const OUT_OF_MEMORY: &str = "error: out of memory\n  = help: raise the limit that `ulimit -v` or \
    `ulimit -d` sets, or ask for less: fewer sites, or a smaller --buffer-size or --max-keys\n";
const FILE_SHRANK: &str = "error: a binary or debug file was overwritten while bprobe read it\n  \
    = help: run the command again; `install` and `mv` replace a file safely, and `cp` doesn't\n";

#[global_allocator]
static ALLOCATOR: ExitOnFailure = ExitOnFailure;

struct ExitOnFailure;

// SAFETY: each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for ExitOnFailure {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        or_exit(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() { exit_with(OUT_OF_MEMORY) } else { memory }
}

/// Installs handlers for SIGBUS and SIGXFSZ. Ignoring SIGXFSZ would not do, since COMMAND would
/// inherit that.
pub fn catch_fatal_signals() {
    extern "C" fn on_missing_page(_: libc::c_int) {
        exit_with(FILE_SHRANK)
    }
    /// Does nothing, so that the write fails with EFBIG.
    extern "C" fn on_file_too_large(_: libc::c_int) {}

    let handlers: [(_, extern "C" fn(_)); 2] =
        [(libc::SIGBUS, on_missing_page), (libc::SIGXFSZ, on_file_too_large)];
    for (signal, handler) in handlers {
        // SAFETY: both handlers make only async-signal-safe calls.
        unsafe { libc::signal(signal, handler as libc::sighandler_t) };
    }
}

/// The kernel and the sweeper remove the probes, as after `kill -9`.
#[cold]
fn exit_with(message: &str) -> ! {
    let _ = rustix::io::write(rustix::stdio::stderr(), message.as_bytes());
    // SAFETY: `_exit` is async-signal-safe, and allocates nothing.
    unsafe { libc::_exit(1) }
}
