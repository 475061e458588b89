//! One perf ring buffer for each CPU, read as a single stream in the order of time.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem::offset_of;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, slice};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::perf_event_mmap_page;

use super::cpus::{self, Hotplug};
use super::perf_event::{PerfEvent, dummy};
use super::perf_record::{self, HEADER_SIZE, Record};

const HEAD: usize = offset_of!(perf_event_mmap_page, data_head);
const TAIL: usize = offset_of!(perf_event_mmap_page, data_tail);

/// A record's size has 16 bits.
const LARGEST_RECORD: u64 = 1 << 16;

/// What the rings report by themselves, by default about every task of the machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct Watch {
    /// Forks, exits, execs and new names.
    pub tasks: bool,
    /// New executable mappings. It brings forks and exits with it.
    pub mappings: bool,
    /// New mappings that are not executable.
    pub data_mappings: bool,
    /// Each record wakes whoever polls its ring.
    pub wakes: bool,
    /// Only this task, and those that it starts from now on.
    pub family: Option<u32>,
}

impl Watch {
    /// The event starts disabled.
    pub(super) fn open(self, cpu: u32) -> io::Result<PerfEvent> {
        let mut attr = perf_record::for_ring(dummy());
        attr.set_task(self.tasks.into());
        attr.set_comm(self.tasks.into());
        attr.set_comm_exec(self.tasks.into());
        attr.set_mmap(self.mappings.into());
        attr.set_mmap_data(self.data_mappings.into());
        attr.set_mmap2((self.mappings || self.data_mappings).into());
        attr.set_watermark(self.wakes.into());
        attr.__bindgen_anon_2.wakeup_watermark = self.wakes.into();
        let reports = self.tasks || self.mappings || self.data_mappings;
        attr.set_inherit((self.family.is_some() && reports).into());
        PerfEvent::open(attr, self.family, Some(cpu))
    }
}

#[derive(Debug)]
pub struct Rings {
    rings: Vec<Ring>,
    /// What the rings of each lane report, and their size.
    lanes: Vec<(Watch, usize)>,
    hotplug: Hotplug,
    /// Some CPU ran before it got its rings.
    has_late_rings: bool,
    /// Holds a record that wraps around a ring's end.
    joined: Vec<u8>,
}

/// A CPU that has come online.
pub struct Arrival<'a> {
    pub cpu: u32,
    /// An upper bound on how long it ran before we noticed it.
    pub unseen_ns: u64,
    /// For each lane, the event that others on this CPU can be redirected to.
    pub outputs: Vec<&'a PerfEvent>,
}

impl Rings {
    /// Each ring gets `size` bytes, rounded up to a power of two pages. They record from now on.
    pub fn open(watch: Watch, size: usize) -> io::Result<Self> {
        let mut rings = Self {
            rings: Vec::new(),
            lanes: Vec::new(),
            hotplug: Hotplug::watch()?,
            has_late_rings: false,
            joined: Vec::new(),
        };
        rings.add_lane(watch, size)?;
        Ok(rings)
    }

    /// Adds a lane: one more ring on each CPU, which fills independently of the others. Lanes are
    /// numbered from 0.
    pub fn add_lane(&mut self, watch: Watch, size: usize) -> io::Result<()> {
        let lane = self.lanes.len();
        self.lanes.push((watch, size));
        // An event that is bound to a task outlasts hotplug, and can wait on an offline CPU. One
        // that is opened later would miss the descendants that exist by then.
        let cpus =
            if watch.family.is_some() { cpus::present()? } else { self.hotplug.cpus().collect() };
        for cpu in cpus {
            match Ring::open(watch, size, cpu, lane) {
                Err(cause) if cause.raw_os_error() == Some(libc::ENODEV) => {}
                ring => self.rings.push(ring?),
            }
        }
        Ok(())
    }

    /// Whether it is time for [`Self::follow_cpus`].
    pub fn is_cpu_check_due(&self) -> bool {
        self.hotplug.is_due()
    }

    /// Gives each CPU that has come online its rings, and then calls `adopt` to open events on it.
    pub fn follow_cpus(
        &mut self,
        mut adopt: impl FnMut(Arrival<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let Self { rings, lanes, hotplug, has_late_rings, .. } = self;
        hotplug.adopt_arrivals(|cpu, unseen_ns| {
            for (lane, (watch, size)) in lanes.iter().enumerate() {
                match rings.iter_mut().find(|ring| (ring.cpu, ring.lane) == (cpu, lane)) {
                    Some(_) if watch.family.is_some() => {}
                    Some(ring) => ring.resume(*watch)?,
                    None => {
                        rings.push(Ring::open(*watch, *size, cpu, lane)?);
                        *has_late_rings = true;
                    }
                }
            }
            let mut own: Vec<&Ring> = rings.iter().filter(|ring| ring.cpu == cpu).collect();
            own.sort_by_key(|ring| ring.lane);
            adopt(Arrival { cpu, unseen_ns, outputs: own.iter().map(|ring| &ring.event).collect() })
        })
    }

    /// Each CPU, with the event that others on it can be redirected to.
    pub fn outputs(&self, lane: usize) -> impl Iterator<Item = (u32, &PerfEvent)> {
        self.rings.iter().filter(move |ring| ring.lane == lane).map(|ring| (ring.cpu, &ring.event))
    }

    /// Visits the records that are there now, oldest first, until `visit` breaks. Never waits.
    ///
    /// No record comes before one that was complete when it began, so a thread's records keep
    /// their order when it moves between CPUs, and come after its fork.
    pub fn drain(&mut self, mut visit: impl FnMut(Record<'_>) -> ControlFlow<()>) {
        // The heads are read twice. Whatever precedes a record that the first round saw is sure to
        // be seen by the second, and the merge ends with the last record of the first.
        let goals: Vec<u64> = self.rings.iter().map(Ring::published).collect();
        let mut unfinished = 0;
        let mut oldest = BinaryHeap::new();
        for (index, (ring, goal)) in self.rings.iter_mut().zip(&goals).enumerate() {
            ring.head = ring.published();
            ring.first_tail = ring.tail;
            unfinished += usize::from(ring.tail < *goal);
            oldest.extend(ring.next().map(|(time, size)| Reverse((time, index, size))));
        }
        while unfinished > 0
            && let Some(Reverse((time, index, size))) = oldest.pop()
        {
            let ring = &mut self.rings[index];
            let flow = visit(Record::parse(
                ring.record(size, &mut self.joined),
                ring.cpu,
                ring.lane,
                time,
            ));
            ring.tail += size as u64;
            ring.word(TAIL).store(ring.tail, Ordering::Release);
            if flow.is_break() {
                break;
            }
            unfinished -= usize::from(ring.tail == goals[index]);
            oldest.extend(ring.next().map(|(time, size)| Reverse((time, index, size))));
        }
        self.rings.iter_mut().for_each(Ring::note_if_full);
    }

    /// Whether a ring may have dropped records since its last one. The kernel reports a loss only
    /// with the next record that fits, and none at all for a task's event on a CPU that had no ring yet.
    pub fn may_have_unreported_losses(&self) -> bool {
        self.has_late_rings || self.rings.iter().any(|ring| ring.full_at == Some(ring.published()))
    }
}

#[derive(Debug)]
struct Ring {
    cpu: u32,
    lane: usize,
    /// A page of control words, then `size` bytes of records.
    map: MmapRaw,
    size: usize,
    event: PerfEvent,
    /// Reports in place of `event`, which ended when its CPU went offline.
    successor: Option<PerfEvent>,
    /// The kernel leaves the bytes from `tail` to `head` alone. Both only ever grow.
    tail: u64,
    head: u64,
    /// The tail as the last drain began.
    first_tail: u64,
    /// The head when the ring was last seen without room for the largest record.
    full_at: Option<u64>,
}

impl Ring {
    fn open(watch: Watch, size: usize, cpu: u32, lane: usize) -> io::Result<Self> {
        let page = super::page_size() as usize;
        let size = size.max(page).checked_next_power_of_two().ok_or(io::ErrorKind::OutOfMemory)?;
        let event = watch.open(cpu)?;
        let map = MmapOptions::new().len(page + size).map_raw(event.as_fd().as_raw_fd())?;
        event.enable()?;
        Ok(Self {
            cpu,
            lane,
            map,
            size,
            event,
            successor: None,
            tail: 0,
            head: 0,
            first_tail: 0,
            full_at: None,
        })
    }

    /// Goes on after the CPU was offline. The buffer stays, with its unread records.
    fn resume(&mut self, watch: Watch) -> io::Result<()> {
        let successor = watch.open(self.cpu)?;
        successor.redirect_to(&self.event)?;
        self.event.disable()?;
        self.successor.insert(successor).enable()
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: `HEAD` and `TAIL` are aligned words in the first page, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    fn published(&self) -> u64 {
        self.word(HEAD).load(Ordering::Acquire)
    }

    fn note_if_full(&mut self) {
        let head = self.published();
        if head.saturating_sub(self.first_tail) + LARGEST_RECORD > self.size as u64 {
            self.full_at = Some(head);
        }
    }

    /// Up to `len` unread bytes from `skip` past the tail, as far as they lie in one piece.
    fn piece(&self, skip: usize, len: usize) -> &[u8] {
        let unread = (self.head.saturating_sub(self.tail) as usize).saturating_sub(skip);
        let start = (self.tail as usize).wrapping_add(skip) & (self.size - 1);
        let len = len.min(unread).min(self.size - start);
        // SAFETY: the range is inside the mapping and between tail and head, where nothing writes.
        unsafe {
            slice::from_raw_parts(self.map.as_ptr().add(self.map.len() - self.size + start), len)
        }
    }

    /// The time and size of the oldest record. Records are aligned, so no word of them wraps.
    fn next(&self) -> Option<(u64, usize)> {
        let (size, time_at) = perf_record::measure(*self.piece(0, HEADER_SIZE).first_chunk()?);
        let time = u64::from_ne_bytes(*self.piece(time_at, 8).first_chunk()?);
        (size >= HEADER_SIZE).then_some((time, size))
    }

    fn record<'a>(&'a self, size: usize, joined: &'a mut Vec<u8>) -> &'a [u8] {
        let first = self.piece(0, size);
        if first.len() == size {
            return first;
        }
        joined.clear();
        joined.extend_from_slice(first);
        joined.extend_from_slice(self.piece(first.len(), size - first.len()));
        joined
    }
}
