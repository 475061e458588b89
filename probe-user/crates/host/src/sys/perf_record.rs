//! The records in a perf ring buffer, for events made with [`for_ring`].

use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use probe_common::record::until_nul;

/// Adds what every event on our rings shares, so that any record's time can be read without knowing
/// its event.
pub fn for_ring(mut attr: perf_event_attr) -> perf_event_attr {
    let parts = perf::PERF_SAMPLE_IDENTIFIER | perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME;
    attr.sample_type = parts.into();
    attr.clockid = libc::CLOCK_MONOTONIC;
    attr.set_use_clockid(1);
    attr.set_sample_id_all(1);
    attr
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// CLOCK_MONOTONIC, in nanoseconds.
    pub time: u64,
    pub cpu: u32,
    /// Which of that CPU's rings it came through.
    pub lane: usize,
    /// The task that the record is about: for a fork, the new one.
    pub task: TaskId,
    pub kind: RecordKind<'a>,
}

/// In our pid namespace. A task outside it has zeros, and one that is being reaped `u32::MAX`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaskId {
    pub pid: u32,
    pub tid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind<'a> {
    /// `event` is the id of its perf event; `body` holds what that asked for beyond [`for_ring`].
    Sample {
        event: u64,
        body: &'a [u8],
    },
    /// So many records of any kind found the ring full.
    Lost(u64),
    /// The task has a new name; with `exec`, because it runs a new program.
    Comm {
        name: &'a [u8],
        exec: bool,
    },
    /// A new thread, or where the pids differ a new process.
    Fork {
        parent: TaskId,
    },
    Exit,
    /// A new executable mapping.
    Mapping(Mapping<'a>),
    /// The kernel paused a timer that fires too often.
    Throttled,
    /// Of another type, or damaged.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping<'a> {
    pub start: u64,
    pub len: u64,
    pub file_offset: u64,
    /// Major and minor.
    pub device: (u32, u32),
    pub inode: u64,
    /// As the task sees it, or a name such as `[vdso]` or `//anon`.
    pub path: &'a [u8],
}

/// Reads numbers and stretches of bytes, one after the other.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.bytes(4)?.try_into().ok().map(u32::from_ne_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.bytes(8)?.try_into().ok().map(u64::from_ne_bytes)
    }

    fn task(&mut self) -> Option<TaskId> {
        Some(TaskId { pid: self.u32()?, tid: self.u32()? })
    }
}

pub(super) const HEADER_SIZE: usize = 8;
/// All records but samples end with the running task, the time and the event's id.
const TRAILER_SIZE: usize = 24;

/// A record's size, and the offset of its time.
pub(super) fn measure(header: [u8; HEADER_SIZE]) -> (usize, usize) {
    let [a, b, c, d, _, _, low, high] = header;
    let size = usize::from(u16::from_ne_bytes([low, high]));
    let is_sample = u32::from_ne_bytes([a, b, c, d]) == perf::PERF_RECORD_SAMPLE;
    (size, if is_sample { HEADER_SIZE + 16 } else { size.saturating_sub(16) })
}

impl<'a> Record<'a> {
    pub(super) fn parse(bytes: &'a [u8], cpu: u32, lane: usize, time: u64) -> Self {
        let (task, kind) = contents(bytes).unwrap_or((TaskId::default(), RecordKind::Other));
        Self { time, cpu, lane, task, kind }
    }
}

fn contents(bytes: &[u8]) -> Option<(TaskId, RecordKind<'_>)> {
    let mut at = Cursor(bytes);
    let kind = at.u32()?;
    let flags = u32::from(u16::from_ne_bytes(*at.bytes(4)?.first_chunk()?));
    if kind == perf::PERF_RECORD_SAMPLE {
        let (event, task, _time) = (at.u64()?, at.task()?, at.u64()?);
        return Some((task, RecordKind::Sample { event, body: at.0 }));
    }
    let mut at = Cursor(at.bytes(at.0.len().checked_sub(TRAILER_SIZE)?)?);
    Some(match kind {
        perf::PERF_RECORD_LOST => {
            let (_event, count) = (at.u64()?, at.u64()?);
            (TaskId::default(), RecordKind::Lost(count))
        }
        perf::PERF_RECORD_COMM => {
            let exec = flags & perf::PERF_RECORD_MISC_COMM_EXEC != 0;
            (at.task()?, RecordKind::Comm { name: until_nul(at.0), exec })
        }
        perf::PERF_RECORD_FORK | perf::PERF_RECORD_EXIT => {
            let (pid, parent_pid, tid, parent_tid) = (at.u32()?, at.u32()?, at.u32()?, at.u32()?);
            let fork = RecordKind::Fork { parent: TaskId { pid: parent_pid, tid: parent_tid } };
            let is_fork = kind == perf::PERF_RECORD_FORK;
            (TaskId { pid, tid }, if is_fork { fork } else { RecordKind::Exit })
        }
        perf::PERF_RECORD_MMAP2 => {
            let (task, start, len, file_offset) = (at.task()?, at.u64()?, at.u64()?, at.u64()?);
            let (device, inode) = ((at.u32()?, at.u32()?), at.u64()?);
            let _generation_and_protection = at.bytes(16)?;
            let path = until_nul(at.0);
            (task, RecordKind::Mapping(Mapping { start, len, file_offset, device, inode, path }))
        }
        perf::PERF_RECORD_THROTTLE => (TaskId::default(), RecordKind::Throttled),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    fn record(kind: u32, flags: u32, words: &[u32]) -> Vec<u8> {
        let size = 4 * (words.len() + 2) + TRAILER_SIZE;
        let header = [kind, flags | (size as u32) << 16];
        let words = header.iter().chain(words).chain(&[0; TRAILER_SIZE / 4]);
        words.flat_map(|word| word.to_ne_bytes()).collect()
    }

    #[test]
    fn forks_and_execs_name_their_task() {
        let (task, parent) = (TaskId { pid: 10, tid: 11 }, TaskId { pid: 20, tid: 21 });
        let fork = record(perf::PERF_RECORD_FORK, 0, &[10, 20, 11, 21, 0, 0]);
        assert_eq!(contents(&fork), Some((task, RecordKind::Fork { parent })));
        let words = [10, 11, u32::from_ne_bytes(*b"cat\0"), 0];
        let exec = record(perf::PERF_RECORD_COMM, perf::PERF_RECORD_MISC_COMM_EXEC, &words);
        assert_eq!(contents(&exec), Some((task, RecordKind::Comm { name: b"cat", exec: true })));
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_record_cut_short_is_never_misread(
            kind in 0..12u32, words in prop::collection::vec(any::<u32>(), 0..24), keep in 0..160usize,
        ) {
            let bytes = record(kind, 0, &words);
            let parsed = Record::parse(&bytes[..keep.min(bytes.len())], 0, 0, 0);
            prop_assert!(keep >= HEADER_SIZE + TRAILER_SIZE || parsed.kind == RecordKind::Other);
        }
    }
}
