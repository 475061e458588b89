//! Finding a process's perf map, and following it as it grows. Any user can put a file in `/tmp`,
//! so nothing about it is trusted.

use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use probe_compiler::places::FoundFile;
use probe_host::sys::{clock, inputs, regular_file, status, tasks};
use rustc_hash::FxHashMap;

use super::ranges::CodeRanges;

const FOLDER: &str = "/tmp";
/// Of more new lines than this, only the last are read, since they replace the earlier.
const MOST_BYTES: u64 = 64 << 20;
const MOST_MEMORY: usize = 128 << 20;
const LONGEST_LINE: usize = 64 << 10;
/// So much of what was read last must still be in its place, or the file has been written anew.
const TAIL: usize = 256;
/// A file's times are coarser than a process's.
const TIME_SLACK: Duration = Duration::from_secs(1);

pub(super) struct MapFile {
    pub(super) pid: u32,
    folder: Rc<File>,
    folder_identity: (u64, u64),
    name: String,
    uid: u32,
    /// An older file is left from another process with the same pid.
    not_before: SystemTime,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    /// The file's inode, size and time of change at the last read.
    stamp: Option<(u64, u64, (i64, i64))>,
    /// Where the next read starts, and the bytes before that.
    offset: u64,
    tail: Vec<u8>,
    is_within_line: bool,
}

impl MapFile {
    /// A process that has already ended is taken to have had our `/tmp` and our view of its pid,
    /// and the user of the `parent` that it was forked from, or ours.
    pub(super) fn of(
        pid: u32,
        since: u64,
        parent: Option<&Self>,
        folders: &mut FxHashMap<(u64, u64), Rc<File>>,
    ) -> Option<Self> {
        let own_pid = status::numbers_of(pid, "NSpid:").pop();
        let seen = FoundFile::seen_by(pid, Path::new(FOLDER));
        // A zombie still tells its pid in a container, but no longer its root.
        let has_root = seen.is_some() || FoundFile::seen_by(pid, Path::new("/")).is_some();
        let found = seen.or_else(|| (!has_root).then(|| FoundFile::local(Path::new(FOLDER))))?;
        let own_pid = own_pid.filter(|_| has_root).unwrap_or(pid);
        let folder = regular_file::open_folder(&found.reachable).ok()?;
        let folder_identity = inputs::identity(&folder.metadata().ok()?);
        let uid = effective_uid(pid).or(parent.map(|parent| parent.uid));
        let age = match since {
            0 => tasks::age(pid),
            _ => Some(Duration::from_nanos(clock::now().saturating_sub(since))),
        };
        let start = age.and_then(|age| SystemTime::now().checked_sub(age + TIME_SLACK));
        Some(Self {
            pid,
            folder: folders.entry(folder_identity).or_insert_with(|| folder.into()).clone(),
            folder_identity,
            name: format!("perf-{own_pid}.map"),
            uid: uid.unwrap_or_else(|| rustix::process::geteuid().as_raw()),
            not_before: start.unwrap_or(SystemTime::UNIX_EPOCH),
            progress: Progress::default(),
        })
    }

    pub(super) fn key(&self) -> ((u64, u64), String) {
        (self.folder_identity, self.name.clone())
    }

    pub(super) fn path(&self) -> String {
        format!("{FOLDER}/{}", self.name)
    }

    pub(super) fn rewind(&mut self) {
        self.progress = Progress::default();
    }

    /// Whether the file is there, and has changed since it was read.
    pub(super) fn is_unread(&self) -> bool {
        self.open().is_ok_and(|it| it.is_some_and(|(_, now)| stamp(&now) != self.progress.stamp))
    }

    /// `None` if there is no file, as for most processes. An error reads on from the file's path.
    fn open(&self) -> Result<Option<(File, Metadata)>, String> {
        let (file, metadata) = match regular_file::open_in(&self.folder, &self.name) {
            Ok(opened) => opened,
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            Err(cause) => return Err(format!("can't be read ({cause})")),
        };
        // A server may have changed its user since it mapped its first code.
        let owner = metadata.uid();
        if owner != 0 && owner != self.uid && Some(owner) != effective_uid(self.pid) {
            return Err(format!("belongs to uid {owner}, not to the process's user or root"));
        }
        if metadata.modified().is_ok_and(|time| time < self.not_before) {
            return Err("is older than the process".to_owned());
        }
        Ok(Some((file, metadata)))
    }

    /// Adds the whole lines that are new. An error reads on from the file's path.
    pub(super) fn read_into(&mut self, ranges: &mut CodeRanges) -> Result<(), String> {
        let Some((file, metadata)) = self.open()? else { return Ok(()) };
        if self.progress.stamp == stamp(&metadata) {
            return Ok(());
        }
        if !self.progress.is_continued_by(&file, &metadata) {
            self.rewind();
        }
        let (progress, mut is_cut) = (&mut self.progress, false);
        if metadata.len() - progress.offset > MOST_BYTES {
            (progress.offset, progress.is_within_line) = (metadata.len() - MOST_BYTES, true);
            (*ranges, is_cut) = (CodeRanges::default(), true);
        }
        let mut new = vec![0; (metadata.len() - progress.offset) as usize];
        // It fails if the file has shrunk meanwhile. The next look then starts over.
        if file.read_exact_at(&mut new, progress.offset).is_err() {
            self.rewind();
            return Ok(());
        }
        let mut used = 0;
        for line in new.split_inclusive(|byte| *byte == b'\n') {
            let is_whole = line.ends_with(b"\n");
            if !is_whole && line.len() < LONGEST_LINE {
                break;
            }
            if !std::mem::replace(&mut progress.is_within_line, !is_whole) && is_whole {
                ranges.add_line(line);
            }
            if ranges.memory() > MOST_MEMORY {
                (*ranges, is_cut) = (CodeRanges::default(), true);
            }
            used += line.len();
        }
        if used > 0 || is_cut {
            progress.tail = new[used.saturating_sub(TAIL)..used].to_vec();
        }
        progress.offset += used as u64;
        progress.stamp = stamp(&metadata);
        if is_cut { Err("is too large, so only its last lines count".to_owned()) } else { Ok(()) }
    }
}

impl Progress {
    /// Whether lines were only appended. The JVM writes its whole map anew each time.
    fn is_continued_by(&self, file: &File, now: &Metadata) -> bool {
        let mut tail = vec![0; self.tail.len()];
        self.stamp.is_some_and(|(inode, size, _)| inode == now.ino() && size < now.len())
            && file.read_exact_at(&mut tail, self.offset - self.tail.len() as u64).is_ok()
            && tail == self.tail
    }
}

fn stamp(file: &Metadata) -> Option<(u64, u64, (i64, i64))> {
    Some((file.ino(), file.len(), (file.ctime(), file.ctime_nsec())))
}

fn effective_uid(pid: u32) -> Option<u32> {
    status::numbers_of(pid, "Uid:").get(1).copied()
}
