//! The options that say which binaries the points are in.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use probe_compiler::places::{TargetOptions, Targets};
use probe_host::error::Result;
use probe_host::notice;

#[derive(Args, Clone)]
#[command(next_help_heading = "Target (by default the running kernel and its modules)")]
pub(in crate::cli) struct TargetArgs {
    /// A program or library: a path, or a name such as `libc` or `python3`
    #[arg(short = 'x', long = "exec", value_name = "PATH|NAME", value_hint = ValueHint::FilePath, conflicts_with = "module")]
    pub(in crate::cli) binary: Option<String>,
    /// One kernel module
    #[arg(short, long, value_name = "NAME|PATH")]
    module: Option<String>,
    /// The kernel's debug file
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// One more folder to look for debug files in
    #[arg(long, value_name = "DIR")]
    pub(in crate::cli) debug_dir: Vec<PathBuf>,
    /// One more folder to look for source files in
    #[arg(short, long, value_name = "DIR")]
    source_dir: Vec<PathBuf>,
    /// Only these processes, with all their threads; -x then names a file as they see it
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pub(in crate::cli) pid: Vec<u32>,
}

impl TargetArgs {
    pub(in crate::cli) fn open(&self, command: &[OsString]) -> Result<Targets> {
        self.open_in(None, command)
    }

    /// Files are found in the container with this pid, or else as the first process of `-p` finds them.
    pub(in crate::cli) fn open_in(
        &self,
        container: Option<u32>,
        command: &[OsString],
    ) -> Result<Targets> {
        let pid = container.or(self.pid.first().copied());
        let Self { binary, module, vmlinux, debug_dir, source_dir, .. } = self.clone();
        let options = TargetOptions { binary, module, vmlinux, debug_dir, source_dir, pid };
        Targets::new(options, command, notice::TO_STDERR)
    }
}
