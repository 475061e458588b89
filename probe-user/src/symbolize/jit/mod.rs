//! The names of code that a JIT compiler makes, from the `/tmp/perf-PID.map` that it writes.
//!
//! A process gets a [`MapId`] as soon as it maps anonymous code, while `/proc` still tells where its
//! file is and who may own it. The file is read only once an address needs a name.

mod file;
mod ranges;

use std::fs::File;
use std::rc::Rc;

use file::MapFile;
use probe_host::notice;
use probe_host::sys::maps::Mapping;
use ranges::CodeRanges;
use rustc_hash::{FxHashMap, FxHashSet};

/// Beyond this much memory for all names, those of the other processes are read again when needed.
const MOST_MEMORY: usize = 256 << 20;

pub(super) type MapId = u64;

/// The piece of code around an address.
pub(super) struct JitSymbol {
    pub(super) name: Rc<str>,
    pub(super) start: u64,
    pub(super) size: u64,
    /// The map's path, as its process sees it.
    pub(super) module: String,
}

#[derive(Default)]
pub(super) struct PerfMaps {
    all: FxHashMap<MapId, PerfMap>,
    next_id: MapId,
    /// By the identity of a folder and a name in it, the last process that had that file for its own.
    writers: FxHashMap<((u64, u64), String), MapId>,
    /// The `/tmp` of each container, by its identity. It is held open to outlast the processes.
    folders: FxHashMap<(u64, u64), Rc<File>>,
    /// The maps that were read after the records in hand were made.
    up_to_date: FxHashSet<MapId>,
}

struct PerfMap {
    file: MapFile,
    ranges: CodeRanges,
    /// A later process has the same file, so what it holds from now on is not this one's.
    is_superseded: bool,
    was_asked: bool,
}

/// Whether a JIT may have put this code there: it is anonymous, or in a file such as a memfd.
pub(super) fn may_hold_code(mapping: &Mapping) -> bool {
    let is_the_kernels = ["[vdso]", "[vsyscall]", "[uprobes]", "[uprobes-trampoline]"];
    (mapping.inode == 0 || mapping.is_deleted)
        && !is_the_kernels.iter().any(|name| mapping.path.as_os_str() == *name)
}

impl PerfMaps {
    /// `since` is when the process began to run its program, or 0 if that is unknown.
    pub(super) fn add(&mut self, pid: u32, since: u64, parent: Option<MapId>) -> Option<MapId> {
        let parent = parent.and_then(|id| self.all.get(&id)).map(|map| &map.file);
        let file = MapFile::of(pid, since, parent, &mut self.folders)?;
        let id = self.next_id;
        self.next_id += 1;
        if let Some(earlier) = self.writers.insert(file.key(), id) {
            self.all.entry(earlier).and_modify(|map| map.is_superseded = true);
        }
        let ranges = CodeRanges::default();
        self.all.insert(id, PerfMap { file, ranges, is_superseded: false, was_asked: false });
        Some(id)
    }

    /// The files may have grown since they were read.
    pub(super) fn sync(&mut self) {
        self.up_to_date.clear();
    }

    pub(super) fn find(&mut self, id: MapId, address: u64) -> Option<JitSymbol> {
        self.catch_up(id);
        let map = self.all.get(&id)?;
        let code = map.ranges.find(address)?;
        let (name, module) = (code.name.clone(), map.file.path());
        Some(JitSymbol { name, start: code.start, size: code.size, module })
    }

    fn catch_up(&mut self, id: MapId) {
        let Some(map) = self.all.get_mut(&id).filter(|map| !map.is_superseded) else { return };
        if !self.up_to_date.insert(id) {
            return;
        }
        map.was_asked = true;
        let before = map.ranges.memory();
        if let Err(problem) = map.file.read_into(&mut map.ranges) {
            notice::warn_once(format!(
                "some JIT code of process {} has no names: {} {problem}",
                map.file.pid,
                map.file.path()
            ));
        }
        if map.ranges.memory() > before
            && self.all.values().map(|map| map.ranges.memory()).sum::<usize>() > MOST_MEMORY
        {
            // A superseded map's file holds another process's names by now, so it can't be read again.
            for (other_id, other) in
                self.all.iter_mut().filter(|(it, map)| **it != id && !map.is_superseded)
            {
                self.up_to_date.remove(other_id);
                other.ranges = CodeRanges::default();
                other.file.rewind();
            }
        }
    }

    /// Forgets the maps of ended processes, unless a table's stacks may yet get names from them.
    pub(super) fn keep_only(&mut self, used: &FxHashSet<MapId>) {
        self.all.retain(|id, map| used.contains(id) || (map.was_asked && map.file.is_unread()));
        self.writers.retain(|_, id| self.all.contains_key(id));
        self.folders.retain(|_, folder| Rc::strong_count(folder) > 1);
    }
}
