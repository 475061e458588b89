//! The tracks of a timeline, and which one a slice goes on.
//!
//! The slices of one track must nest, or a viewer drops them. Spans with a key, goroutines and fibers
//! can overlap on one thread, so a slice that would cut another goes on a further track of that thread.

use std::collections::HashMap;
use std::ops::Range;

use indexmap::IndexSet;

/// Linux's ids take 22 bits. The bits above tell the machines apart.
const ID_BITS: u32 = 22;
/// The most threads, tracks and slices that are remembered. Beyond that, all are forgotten.
const MOST_REMEMBERED: usize = 1 << 19;
/// A thread's last track takes whatever fits on no other.
const MOST_TRACKS: usize = 1024;
/// Made-up ids are at least this, and fit in the 31 bits that viewers take.
const FIRST_MADE_UP: u32 = 1 << 30;
const MOST_HOSTS: usize = (FIRST_MADE_UP >> ID_BITS) as usize;

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) pid: u32,
    pub(super) tid: u32,
}

struct Track {
    tid: u32,
    /// The name that the viewer was last told.
    name: Option<String>,
    /// The outermost slices, in order.
    slices: Vec<Range<u64>>,
}

#[derive(Default)]
pub(super) struct Tracks {
    hosts: IndexSet<String>,
    threads: HashMap<(u32, u32), Vec<Track>>,
    remembered: usize,
    made_up: u32,
}

impl Tracks {
    /// A thread's own track.
    pub(super) fn thread(&mut self, host: Option<&str>, pid: u32, tid: u32) -> Place {
        let index = |host: &str| match self.hosts.get_index_of(host) {
            None if self.hosts.len() < MOST_HOSTS => self.hosts.insert_full(host.to_owned()).0,
            known => known.unwrap_or(0),
        };
        let machine = (host.map_or(0, index) as u32) << ID_BITS;
        Place { pid: pid | machine, tid: tid | machine }
    }

    /// Finds the track for a slice, or for an instant. Also gives the track's number within its
    /// thread if the viewer has yet to learn that it is called `name`.
    pub(super) fn place(
        &mut self,
        thread: Place,
        name: &str,
        slice: Option<&Range<u64>>,
    ) -> (Place, Option<usize>) {
        if self.remembered > MOST_REMEMBERED {
            (self.threads, self.remembered) = Default::default();
        }
        let tracks = self.threads.entry((thread.pid, thread.tid)).or_default();
        let fits = |track: &Track| slice.is_none_or(|slice| track.covered_by(slice).is_some());
        let index = tracks.iter().position(fits).unwrap_or(tracks.len().min(MOST_TRACKS - 1));
        if index == tracks.len() {
            self.made_up = (self.made_up + u32::from(index > 0)) % FIRST_MADE_UP;
            let tid = if index == 0 { thread.tid } else { FIRST_MADE_UP + self.made_up };
            tracks.reserve_exact(1);
            tracks.push(Track { tid, name: None, slices: Vec::new() });
            // A track takes about the room of so many slices.
            self.remembered += 8;
        }
        let track = &mut tracks[index];
        if let Some((slice, inner)) = slice.and_then(|it| Some((it, track.covered_by(it)?))) {
            self.remembered += usize::from(inner.is_empty());
            track.slices.splice(inner, [slice.clone()]);
        }
        let is_new = track.name.as_deref() != Some(name);
        if is_new {
            track.name = Some(name.to_owned());
        }
        (Place { tid: track.tid, ..thread }, is_new.then_some(index))
    }
}

impl Track {
    /// The places of the slices that lie within this one. `None` if one reaches out of it.
    fn covered_by(&self, slice: &Range<u64>) -> Option<Range<usize>> {
        let first = self.slices.partition_point(|it| it.end <= slice.start);
        let inner = first..self.slices.partition_point(|it| it.start < slice.end).max(first);
        let covered = &self.slices[inner.clone()];
        let ends = covered.first().zip(covered.last());
        ends.is_none_or(|(first, last)| slice.start <= first.start && last.end <= slice.end)
            .then_some(inner)
    }
}
