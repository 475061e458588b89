//! Where the output goes. A thread does the writing, so that a reader who stalls can't stall the trace.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{mem, thread};

use probe_host::error::{Doing, Result};
use probe_host::sys::inputs;
use probe_output::Screen;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Halt;
use crate::output_file;

/// How much may wait to be written: enough to ride out a slow disk, and little for a reader to
/// get through after Ctrl-C.
const FILE_BACKLOG: usize = 16 << 20;
const READER_BACKLOG: usize = 512 << 10;
/// A reader is fed in small pieces, so that a slow one shows its progress.
const READER_PIECE: usize = 16 << 10;

pub(super) struct Sink {
    /// Printers append here.
    pub(super) buffer: Vec<u8>,
    name: String,
    file: Arc<File>,
    is_regular: bool,
    /// Whether `begin` must empty the file, or a failure before `begin` must remove it.
    claim: Claim,
    to_write: mpsc::Sender<Vec<u8>>,
    written: mpsc::Receiver<io::Result<Vec<u8>>>,
    spare: Vec<Vec<u8>>,
    buffers_out: usize,
    backlog: Arc<AtomicUsize>,
}

enum Claim {
    Settled,
    Created(PathBuf),
    Existing,
}

impl Sink {
    /// Opens a file, or stdout. What the file holds stays until `begin`.
    pub(super) fn open(path: Option<&Path>) -> Result<Self> {
        path.map(inputs::refuse_as_output).transpose()?;
        let name = path.map_or("stdout".to_owned(), |path| path.display().to_string());
        Self::start_writer(path, name.clone()).doing(|| format!("write to {name}"))
    }

    fn start_writer(path: Option<&Path>, name: String) -> io::Result<Self> {
        let (file, claim) = match path {
            None => (output_file::duplicate(io::stdout())?, Claim::Settled),
            Some(path) => match output_file::open(path)? {
                (file, true) => (file, Claim::Created(path.to_owned())),
                (file, false) => (file, Claim::Existing),
            },
        };
        let is_regular = file.metadata()?.is_file();
        let (file, backlog) = (Arc::new(file), Arc::new(AtomicUsize::new(0)));
        let (to_write, queue) = mpsc::channel::<Vec<u8>>();
        let (done, written) = mpsc::channel();
        let (target, unwritten) = (Arc::clone(&file), Arc::clone(&backlog));
        let is_own_file = is_regular && path.is_some();
        let piece = if is_regular { usize::MAX } else { READER_PIECE };
        thread::Builder::new().name("output".into()).spawn(move || {
            for buffer in queue {
                let before = is_own_file.then(|| (&*target).stream_position().ok()).flatten();
                let outcome = write_all(&target, &buffer, piece, &unwritten);
                if let (Err(_), Some(start)) = (&outcome, before) {
                    // The write's own error matters more than a failure to tidy up.
                    let _ = drop_partial_line(&target, start, &buffer);
                }
                let outcome = outcome.map(|()| buffer);
                let has_failed = outcome.is_err();
                if done.send(outcome).is_err() || has_failed {
                    break;
                }
            }
        })?;
        let (buffer, spare, buffers_out) = Default::default();
        Ok(Self {
            buffer,
            name,
            file,
            is_regular,
            claim,
            to_write,
            written,
            spare,
            buffers_out,
            backlog,
        })
    }

    /// Empties a file that existed before, and keeps a new one from being removed.
    pub(super) fn begin(&mut self) -> Result<()> {
        match mem::replace(&mut self.claim, Claim::Settled) {
            Claim::Existing => {
                output_file::clear(&self.file).doing(|| format!("write to {}", self.name))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn screen(&self) -> Screen {
        Screen::of(&self.file)
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Whether someone reads at the other end, who may be slow or never come back.
    pub(super) fn has_reader(&self) -> bool {
        !self.is_regular
    }

    /// Hands the buffer to the writer, and reports how earlier writes went. Never waits.
    pub(super) fn submit(&mut self) -> Result<(), Halt> {
        while self.collect(Duration::ZERO)? {}
        if !self.buffer.is_empty() {
            let full = mem::replace(&mut self.buffer, self.spare.pop().unwrap_or_default());
            self.backlog.fetch_add(full.len(), Ordering::Relaxed);
            self.buffers_out += 1;
            // A writer that is gone has left its error to collect.
            let _ = self.to_write.send(full);
        }
        Ok(())
    }

    /// Waits at most `time` for the writer to finish a buffer, and tells whether it did.
    pub(super) fn collect(&mut self, time: Duration) -> Result<bool, Halt> {
        match self.written.recv_timeout(time) {
            Ok(Ok(mut buffer)) => {
                buffer.clear();
                self.spare.push(buffer);
                self.buffers_out -= 1;
                Ok(true)
            }
            Ok(Err(cause)) if cause.kind() == io::ErrorKind::BrokenPipe => Err(Halt::OutputClosed),
            Ok(Err(cause)) => Ok(Err(cause).doing(|| format!("write to {}", self.name))?),
            Err(_) => Ok(false),
        }
    }

    /// Notices a closed pipe without writing to it.
    pub(super) fn check_reader(&self) -> Result<(), Halt> {
        let is_gone = || readiness(&*self.file).intersects(PollFlags::ERR | PollFlags::HUP);
        if self.has_reader() && is_gone() { Err(Halt::OutputClosed) } else { Ok(()) }
    }

    /// The bytes that were submitted and are not yet written.
    pub(super) fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }

    pub(super) fn has_room(&self) -> bool {
        self.backlog() < if self.is_regular { FILE_BACKLOG } else { READER_BACKLOG }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.buffers_out == 0
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        if let Claim::Created(path) = &self.claim {
            // The error that ended the run matters more than an empty file that stays.
            let _ = fs::remove_file(path);
        }
    }
}

/// Whether a message on stderr would get through at once.
pub(super) fn stderr_has_room() -> bool {
    readiness(io::stderr()).contains(PollFlags::OUT)
}

fn readiness(file: impl AsFd) -> PollFlags {
    let mut polled = [PollFd::new(&file, PollFlags::OUT)];
    let outcome = poll(&mut polled, Some(&Timespec::default()));
    outcome.map_or(PollFlags::empty(), |_| polled[0].revents())
}

/// Truncates the file to its last whole line, after a write of `lines` at `start` has failed.
fn drop_partial_line(mut file: &File, start: u64, lines: &[u8]) -> io::Result<()> {
    let written = lines.iter().take(file.stream_position()?.saturating_sub(start) as usize);
    let whole = written.copied().rposition(|byte| byte == b'\n').map_or(0, |end| end + 1);
    file.set_len(start + whole as u64)
}

fn write_all(
    mut file: &File,
    mut bytes: &[u8],
    piece: usize,
    backlog: &AtomicUsize,
) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(&bytes[..bytes.len().min(piece)]) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => {
                bytes = &bytes[count..];
                backlog.fetch_sub(count, Ordering::Relaxed);
            }
            // COMMAND shares our stdout, and may have made it non-blocking.
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(file, PollFlags::OUT)], None))?;
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}
