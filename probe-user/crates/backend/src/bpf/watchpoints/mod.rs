//! Sets hardware watchpoints: on each CPU for the kernel's memory, and on the scope's threads for a
//! program's.

mod follower;
mod rows;

use std::io;
use std::os::fd::BorrowedFd;

use probe_common::arch::{Arch, SMALLEST_PAGE};
use probe_common::plan::{ProgramAddress, WatchedMemory, Watchpoint};
use probe_host::sys::perf_event::{PerfEvent, watchpoint};
use probe_host::sys::perf_ring::Watch;
use probe_host::sys::tasks;
use probe_host::sys::watcher::Watcher;

use self::follower::{Follower, Object};
use self::rows::Rows;
use super::attach::{Attacher, as_io};
use super::links::Missed;
use crate::anchors;
use crate::confinement::Root;

/// The watchpoints in programs.
#[derive(Default)]
pub(super) struct Watchpoints {
    /// Where the scope begins.
    pub(super) roots: Vec<Root>,
    followers: Vec<Watcher<Follower>>,
    /// Disabled events that hold the debug registers until the start. An object's address may be
    /// known only later, but a lack of registers must be told now.
    reserved: Vec<PerfEvent>,
}

impl Attacher<'_> {
    pub(super) fn attach_watchpoint(
        &mut self,
        program: BorrowedFd<'_>,
        wanted: &Watchpoint,
    ) -> io::Result<()> {
        let (code, address) = match &wanted.memory {
            WatchedMemory::Program { code, address } => (code, address),
            WatchedMemory::Kernel { anchor, offset } => {
                let bases = anchors::resolve(anchor.as_slice()).map_err(|error| as_io(&error))?;
                let address = bases.first().unwrap_or(&0).wrapping_add(*offset);
                let pieces = Arch::HOST.watched_pieces(address, wanted.size);
                return self
                    .links
                    .counters
                    .add(program, pieces.into_iter().map(watchpoint).collect());
            }
        };
        let all = &mut self.links.watchpoints;
        if all.roots.is_empty() {
            return Err(io::Error::other(
                "a watchpoint in a program is set on its threads, so it needs -p or a COMMAND, and no -a",
            ));
        }
        // A file is mapped by whole pages, so this stand-in is aligned like the object.
        let like_object = match address {
            ProgramAddress::InFile { distance, .. } => code.offset.wrapping_add(*distance),
            ProgramAddress::Absolute(address) => *address,
        };
        let stand_in = SMALLEST_PAGE + like_object % SMALLEST_PAGE;
        let (mut reserved, mut followers) = (Vec::new(), Vec::new());
        for root in &all.roots {
            let thread = tasks::threads(root.pid()).pop().unwrap_or(root.pid());
            for piece in Arch::HOST.watched_pieces(stand_in, wanted.size) {
                reserved.push(PerfEvent::open(watchpoint(piece), Some(thread), None)?);
            }
            let object = Object { code: code.clone(), address: address.clone(), size: wanted.size };
            let rows = Rows::open(self.loader, wanted)?;
            let follower = Follower::new(*root, object, program.try_clone_to_owned()?, rows);
            let family = Some(root.pid());
            let watch = Watch { tasks: true, mappings: true, family, ..Watch::default() };
            followers.push(Watcher::start(watch, follower)?);
        }
        all.reserved.extend(reserved);
        all.followers.extend(followers);
        Ok(())
    }
}

impl Watchpoints {
    pub(super) fn is_empty(&self) -> bool {
        self.followers.is_empty()
    }

    pub(super) fn start(&mut self) -> io::Result<()> {
        self.reserved.clear();
        self.followers.iter().try_for_each(|watcher| watcher.with(Follower::start))
    }

    pub(super) fn stop(&self) -> io::Result<()> {
        self.followers.iter().try_for_each(|watcher| watcher.with_cpus_checked(Follower::stop))
    }

    pub(super) fn missed(&self, counts_runs: bool) -> Missed {
        let each = self.followers.iter().map(|watcher| watcher.with(|it| it.missed(counts_runs)));
        each.fold(Missed::default(), |sum, it| sum + it)
    }
}
