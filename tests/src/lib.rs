//! The harness of the end-to-end tests, which drive the `bprobe` binary from outside as a user does.
//! The cases are in `cases/`. Like any test, a helper here fails by panicking.

mod arch;
mod case;
mod container;
mod fixture;
pub mod kernel_state;
mod machine;
mod process;
pub mod prometheus;
mod run;
mod runner;
mod trace;

use std::env;
use std::path::PathBuf;

#[doc(hidden)]
pub use inventory;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};

pub use crate::arch::{ARCH, ARGUMENT_REGISTERS, Arch, SYSCALL_ENTRY, x86_or_arm64};
pub use crate::case::{
    ANYWHERE, Backend, Case, GUEST, KERNEL, Needs, Stage, Test, USER, USER_AND_GUEST,
};
pub use crate::container::Container;
pub use crate::fixture::{Fixture, GeneratedFixtures};
pub use crate::machine::Feature;
pub use crate::process::{Output, Process, wait_until};
pub use crate::run::{Run, binary};
pub use crate::runner::main;
pub use crate::trace::{Trace, buckets, functions};

/// A path under cargo's target folder, found from this program's own place in it.
pub fn in_target(path: &str) -> PathBuf {
    let program = env::current_exe().expect("this program's path");
    // A cross build is one folder deeper.
    program.ancestors().nth(x86_or_arm64(2, 3)).expect("a target folder").join(path)
}

/// A path as a word of a command line that is split as a shell would.
pub fn quoted(path: &std::path::Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).expect("a path without NUL").into_owned()
}

fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap_or_else(|| panic!("unbalanced quotes in: {line}"))
}
