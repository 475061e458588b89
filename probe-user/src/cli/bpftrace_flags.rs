//! bpftrace's command line: a script without `run` before it, and its options.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use probe_host::error::{Error, Result};
use probe_host::notice;
use probe_output::Format;

use super::launch::Launch;
use super::options::{FORMATS, one_of};

/// Whether the first word of a command line starts a script, in place of naming a command.
pub(super) fn implies_run(first: &OsString, is_command: fn(&str) -> bool) -> bool {
    let word = first.to_string_lossy();
    let is_own = ["-h", "--help", "-V", "--version", "help"].contains(&&*word) || is_command(&word);
    !is_own && (word.starts_with('-') || word.ends_with(".bt") || Path::new(first).is_file())
}

#[derive(Args)]
pub(super) struct BpftraceFlags {
    /// COMMAND as one word, in place of `-- COMMAND`
    #[arg(short = 'c', long, value_name = "COMMAND")]
    cmd: Option<String>,
    /// Leave out the notes, and the line that says that all is attached
    #[arg(short, long)]
    quiet: bool,
    /// Leave out the warnings, those about losses too
    #[arg(long)]
    no_warnings: bool,
    #[arg(short = 'f', hide = true, value_name = "FORMAT", value_parser = one_of(FORMATS), conflicts_with = "format")]
    short_format: Option<Format>,
    #[arg(long, hide = true, value_delimiter = ':')]
    debuginfo: Vec<PathBuf>,
    // bprobe reads no headers, writes each line at once, and raises semaphores by file.
    #[arg(long, short = 'I', hide = true)]
    include: Vec<PathBuf>,
    #[arg(short = 'B', hide = true)]
    buffering: Option<String>,
    #[arg(long, hide = true)]
    usdt_file_activation: bool,
}

impl BpftraceFlags {
    /// Sets the options of bprobe that these stand for.
    pub(super) fn apply(&self, launch: &mut Launch) {
        notice::show(!self.quiet, !self.no_warnings);
        launch.session.output.format = launch.session.output.format.or(self.short_format);
        launch.target.debug_dir.extend(self.debuginfo.iter().cloned());
    }

    /// The words of `-c`, or else those after `--`.
    pub(super) fn command_or(&self, words: &[OsString]) -> Result<Vec<OsString>> {
        let Some(line) = &self.cmd else { return Ok(words.to_vec()) };
        match shlex::split(line) {
            _ if !words.is_empty() => {
                Err(Error::request("there are two commands").hint("give -c or `-- COMMAND`"))
            }
            Some(words) if !words.is_empty() => Ok(words.into_iter().map(Into::into).collect()),
            Some(_) => Err(Error::request("the command of -c is empty")),
            None => Err(Error::request("a quote in the command of -c is never closed")),
        }
    }
}
