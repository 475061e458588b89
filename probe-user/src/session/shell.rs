//! Running the command of a script's `system()`.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use probe_host::error::{Doing, Result};
use probe_host::escape::harmless;
use probe_host::notice;
use probe_output::bpftrace::ShellCommand;

const MAX_OUTPUT: u64 = 16 << 20;

/// Waits for the command. If it was given traced text, that may come back on stdout or stderr, so
/// both are made harmless.
pub(super) fn output_of(command: &ShellCommand) -> Result<String> {
    let bytes = run(command).doing(|| "run the command of system()")?;
    if bytes.len() as u64 == MAX_OUTPUT {
        notice::warn(format_args!("system() prints only the first {} MB", MAX_OUTPUT >> 20));
    }
    let text = String::from_utf8_lossy(&bytes);
    Ok(if command.has_text { harmless(&text).into_owned() } else { text.into_owned() })
}

fn run(command: &ShellCommand) -> io::Result<Vec<u8>> {
    let (reader, writer) = io::pipe()?;
    let mut child = Command::new("/bin/sh")
        .args(["-c", "--", &command.script, "sh"])
        .args(command.words.iter().map(|word| OsStr::from_bytes(word)))
        .stdin(Stdio::null())
        .stderr(if command.has_text { writer.try_clone()?.into() } else { Stdio::inherit() })
        .stdout(writer)
        .spawn()?;
    let mut bytes = Vec::new();
    let read = reader.take(MAX_OUTPUT).read_to_end(&mut bytes);
    child.wait().and(read).map(|_| bytes)
}
