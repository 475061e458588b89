//! Running the command of a script's `system()`.

use std::ffi::OsStr;
use std::io::{self, PipeReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Command, Stdio};

use probe_host::error::{Doing, Result};
use probe_host::escape::harmless;
use probe_host::notice;
use probe_output::bpftrace::ShellCommand;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

const MAX_OUTPUT: usize = 16 << 20;
const BETWEEN_CHECKS: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// Waits for the command's shell, or kills it once `must_end` says so. What it prints on stdout or
/// stderr may come from a traced program, so that is made harmless.
pub(super) fn output_of(command: &ShellCommand, must_end: impl Fn() -> bool) -> Result<String> {
    let bytes = run(command, must_end).doing(|| "run the command of system()")?;
    if bytes.len() == MAX_OUTPUT {
        notice::warn(format_args!("system() prints only the first {} MB", MAX_OUTPUT >> 20));
    }
    Ok(harmless(&String::from_utf8_lossy(&bytes)).into_owned())
}

fn run(command: &ShellCommand, must_end: impl Fn() -> bool) -> io::Result<Vec<u8>> {
    let (reader, writer) = io::pipe()?;
    let mut shell = Command::new("/bin/sh")
        .args(["-c", "--", &command.script, "sh"])
        .args(command.words.iter().map(|word| OsStr::from_bytes(word)))
        .stdin(Stdio::null())
        .stderr(writer.try_clone()?)
        .stdout(writer)
        .spawn()?;
    let output = read_while_running(reader, &mut shell, must_end);
    shell.wait().and(output)
}

/// A background job keeps the pipe open, so the shell's end counts, and not the pipe's.
fn read_while_running(
    mut reader: PipeReader,
    shell: &mut Child,
    must_end: impl Fn() -> bool,
) -> io::Result<Vec<u8>> {
    let (mut bytes, mut chunk) = (Vec::new(), vec![0; 1 << 20]);
    while bytes.len() < MAX_OUTPUT {
        if must_end() {
            shell.kill()?;
        }
        let has_ended = shell.try_wait()?.is_some();
        let wait = if has_ended { Timespec::default() } else { BETWEEN_CHECKS };
        if retry_on_intr(|| poll(&mut [PollFd::new(&reader, PollFlags::IN)], Some(&wait)))? > 0 {
            match reader.read(&mut chunk)? {
                0 => break,
                length => bytes.extend(&chunk[..length]),
            }
        }
        if has_ended {
            break;
        }
    }
    bytes.truncate(MAX_OUTPUT);
    Ok(bytes)
}
