//! What each process had mapped when, so that its addresses can be named after it has gone.

use std::cell::OnceCell;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use probe_backend::Scope;
use probe_binary::debuginfo::binary::Binary;
use probe_common::plan::Snapshot;
use probe_common::stack::Moment;
use probe_compiler::places::{FoundFile, Targets};
use probe_host::notice;
use probe_host::processes::{Life, ProcessTable, TaskState};
use probe_host::sys::maps::{self, Mapping};
use probe_host::sys::perf_record::RecordKind;
use probe_host::sys::perf_ring::{Rings, Watch};
use probe_host::sys::tasks;
use rustc_hash::FxHashSet;

use super::jit::{self, JitSymbol, MapId, PerfMaps};
use super::range_history::RangeHistory;
use super::vdso;

const RING_SIZE: usize = 512 << 10;
const TOO_FAST: &str =
    "processes map files faster than bprobe can follow, so some addresses will have no names";
const TOO_MANY: &str =
    "more processes have ended than bprobe can remember, so some addresses have no names";

struct Mapped {
    mapping: Mapping,
    binary: OnceCell<Option<&'static Binary>>,
    /// For what may be JIT code, the perf map of the process that mapped it.
    perf_map: Option<MapId>,
}

/// A mapping, after the time at which it was made.
type Made = (u64, Rc<Mapped>);

/// What a search of an address space is for.
#[derive(Clone, Copy)]
enum Wanted<'a> {
    CodeAt(u64),
    File(&'a dyn Fn(&AddressSpaces, &Mapped) -> bool),
}

/// The executable mappings of one program in one process.
#[derive(Clone, Default)]
struct AddressSpace {
    mapped: RangeHistory<Made>,
    /// Those of files, the oldest first.
    files: Vec<Made>,
    perf_map: Option<MapId>,
}

/// Tells whether it gave any address a new meaning. A JIT's `mprotect` calls mostly don't.
fn add_mapping(
    life: &mut Life<AddressSpace>,
    pid: u32,
    time: u64,
    mapping: Mapping,
    perf_maps: &mut PerfMaps,
) -> bool {
    let (space, is_jit) = (&mut life.state, jit::may_hold_code(&mapping));
    if is_jit && space.perf_map.is_none() {
        space.perf_map = perf_maps.add(pid, life.since, None);
    }
    let perf_map = space.perf_map.filter(|_| is_jit);
    let made = (time, Rc::new(Mapped { mapping, binary: OnceCell::new(), perf_map }));
    let (_, new) = &made;
    let is_new = space.mapped.add(new.mapping.range.clone(), &made, |(_, old)| old.means_as(new));
    if is_new && new.perf_map.is_none() {
        space.files.push(made);
    }
    is_new
}

impl TaskState for AddressSpace {
    const IS_PER_THREAD: bool = false;

    fn after_exec(&self) -> Self {
        Self::default()
    }
}

#[derive(Default)]
pub(super) struct AddressSpaces {
    rings: Option<Rings>,
    processes: ProcessTable<AddressSpace>,
    /// Until its exec, COMMAND is a copy of bprobe, which no probe sees.
    command: Option<u32>,
    /// Those whose maps were read after the records in hand were made.
    reread: FxHashSet<u32>,
    vdso: OnceCell<Option<&'static Binary>>,
    pub(super) perf_maps: PerfMaps,
    /// From this time on, each address of each known process has had one meaning.
    pub(super) steady_since: u64,
}

pub(super) struct UserPlace {
    /// With the address as it was linked.
    pub(super) linked: Option<(&'static Binary, u64)>,
    pub(super) module: String,
    /// For what may be JIT code, the process's perf map and that of the process that mapped the
    /// code. They differ after a fork.
    pub(super) perf_maps: Option<[MapId; 2]>,
}

impl UserPlace {
    pub(super) fn jit_symbol(&self, all: &mut PerfMaps, address: u64) -> Option<JitSymbol> {
        self.perf_maps?.into_iter().find_map(|map| all.find(map, address))
    }
}

impl AddressSpaces {
    pub(super) fn watch(scope: &Scope) -> Self {
        let only_pid = scope
            .pids
            .as_ref()
            .filter(|pids| pids.len() == 1 && !scope.children)
            .and_then(|it| it.first());
        let family = scope.command.or(only_pid.copied());
        let watch = Watch { tasks: true, mappings: true, family, ..Watch::default() };
        let rings = Rings::open(watch, RING_SIZE).inspect_err(|cause| {
            notice::warn(format_args!("can't follow what processes map ({cause}), so those that end early will have no names"));
        });
        let mut spaces = Self { rings: rings.ok(), command: scope.command, ..Self::default() };
        for pid in family.map_or_else(tasks::processes, |pid| vec![pid]) {
            spaces.read_maps(pid);
        }
        spaces
    }

    /// Adds what a process has mapped now and we don't know of.
    fn read_maps(&mut self, pid: u32) {
        let life = self.processes.entry(pid);
        for mapping in maps::executable(pid) {
            let is_known = |address| !life.state.mapped.at(address).is_empty();
            let is_listed = |(_, known): &Made| known.mapping.range == mapping.range;
            let is_covered = is_known(mapping.range.start) && is_known(mapping.range.end - 1);
            let known = life.state.mapped.at(mapping.range.start);
            if !(known.iter().any(is_listed) || (is_covered && mapping.inode == 0)) {
                add_mapping(life, pid, life.since, mapping, &mut self.perf_maps);
            }
        }
    }

    pub(super) fn sync(&mut self) {
        self.reread.clear();
        self.perf_maps.sync();
        let Self { rings: Some(rings), processes, perf_maps, steady_since, .. } = self else {
            return;
        };
        if rings.is_cpu_check_due()
            && let Err(cause) = rings.follow_cpus(|_| Ok(()))
        {
            notice::warn_once(format!(
                "can't follow what processes map on a new CPU ({cause}), so some addresses will have no names"
            ));
        }
        rings.drain(|record| {
            match record.kind {
                RecordKind::Mapping(new) => {
                    let range = new.start..new.start.saturating_add(new.len);
                    let mapping = Mapping::new(range, new.file_offset, new.inode, new.path);
                    let pid = record.task.pid;
                    if !add_mapping(processes.entry(pid), pid, record.time, mapping, perf_maps) {
                        return ControlFlow::Continue(());
                    }
                }
                RecordKind::Fork { parent } if parent.pid != record.task.pid => {
                    processes.follow(&record);
                    // A child writes a perf map of its own.
                    let map = &mut processes.entry(record.task.pid).state.perf_map;
                    *map = map.and_then(|it| perf_maps.add(record.task.pid, record.time, Some(it)));
                }
                RecordKind::Lost(_) => notice::warn_once(TOO_FAST.into()),
                RecordKind::Comm { exec: true, .. } => processes.follow(&record),
                _ => return ControlFlow::Continue(()),
            }
            *steady_since = record.time.max(*steady_since + 1);
            ControlFlow::Continue(())
        });
    }

    pub(super) fn is_sweep_due(&self) -> bool {
        self.processes.is_sweep_due()
    }

    /// A user address is always stored together with its pid. So, like a conservative garbage
    /// collector, this keeps each process whose pid is anywhere in a row, whatever the row's layout.
    pub(super) fn forget_ended(&mut self, decoded_until: u64, tables: &[Snapshot]) {
        let (mut pids, mut row) = (FxHashSet::default(), Vec::new());
        for (key, cells) in tables.iter().flat_map(|table| &table.rows) {
            row.clone_from(key);
            row.extend(cells.iter().flat_map(|cell| cell.to_le_bytes()));
            let numbers = row.windows(4).flat_map(<[u8; 4]>::try_from).map(u32::from_le_bytes);
            pids.extend(numbers.filter(|number| (1..tasks::PID_LIMIT).contains(number)));
        }
        self.processes.sweep(decoded_until, |pid| pids.contains(&pid));
        let used = self.processes.states_mut().flat_map(|space| {
            space.mapped.entries().filter_map(|(_, mapped)| mapped.perf_map).chain(space.perf_map)
        });
        self.perf_maps.keep_only(&used.collect());
    }

    /// A stack in a table has no time, and its pid may have run several programs. This picks the one
    /// that has the probed file at the first address, and then the most of the other addresses mapped.
    pub(super) fn life_of(
        &self,
        moment: Moment,
        stack: &[u64],
        probed: Option<u64>,
    ) -> Option<usize> {
        let lives = self.processes.lives(moment.pid.filter(|_| moment.time.is_none())?);
        let fit = |life: &Life<AddressSpace>| {
            let at = |address: &u64| life.state.mapped.at(*address);
            let is_probed = |(_, mapped): &Made| Some(mapped.mapping.inode) == probed;
            let has_site = stack.first().is_some_and(|first| at(first).iter().any(is_probed));
            (has_site, stack.iter().filter(|address| !at(address).is_empty()).count())
        };
        let mut fits = Vec::from_iter(lives.iter().map(fit).zip(0..));
        fits.sort_unstable();
        let [(second, _), (best, life)] = fits.last_chunk()?;
        (best > second).then_some(*life)
    }

    /// `life` is what [`Self::life_of`] has found, if anything.
    pub(super) fn locate(
        &mut self,
        targets: &Targets,
        moment: Moment,
        life: Option<usize>,
        address: u64,
    ) -> Option<UserPlace> {
        let (mapped, own_map) = self.find_or_reread(moment, life, Wanted::CodeAt(address))?;
        let binary = moment.pid.and_then(|pid| self.binary_of(targets, pid, &mapped));
        let linked = binary.and_then(|binary| Some((binary, mapped.linked(binary, address)?)));
        let perf_maps = mapped.perf_map.map(|first| [own_map.unwrap_or(first), first]);
        Some(UserPlace { linked, module: mapped.mapping.path.display().to_string(), perf_maps })
    }

    /// The file that has data at this address, and the address as it was linked. Only mappings of
    /// code are followed, but all the segments of a file have one load bias.
    pub(super) fn locate_data(
        &mut self,
        targets: &Targets,
        moment: Moment,
        address: u64,
    ) -> Option<(&'static Binary, u64)> {
        /// Code reaches its data by 32-bit offsets, so files further away need not be opened.
        const REACH: u64 = 1 << 32;
        let in_file = |spaces: &Self, mapped: &Mapped| {
            let start =
                Some(mapped.mapping.range.start).filter(|it| it.abs_diff(address) < REACH)?;
            let binary = spaces.binary_of(targets, moment.pid?, mapped)?;
            let linked = mapped.linked_start(binary)?.wrapping_add(address.wrapping_sub(start));
            binary.image?.section_at(linked).map(|_| (binary, linked))
        };
        let has_it = |spaces: &Self, mapped: &Mapped| in_file(spaces, mapped).is_some();
        let (mapped, _) = self.find_or_reread(moment, None, Wanted::File(&has_it))?;
        in_file(self, &mapped)
    }

    fn find_or_reread(
        &mut self,
        moment: Moment,
        life: Option<usize>,
        wanted: Wanted<'_>,
    ) -> Option<(Rc<Mapped>, Option<MapId>)> {
        let pid = moment.pid?;
        let mapped = self.find(pid, moment.time, life, wanted).or_else(|| {
            // perf reports no mappings of the threads that are older than the run.
            self.reread.insert(pid).then(|| self.read_maps(pid))?;
            self.find(pid, moment.time, life, wanted)
        });
        if mapped.is_none() && self.processes.has_overflowed() {
            notice::warn_once(TOO_MANY.into());
        }
        mapped
    }

    fn binary_of(&self, targets: &Targets, pid: u32, mapped: &Mapped) -> Option<&'static Binary> {
        let mapping = &mapped.mapping;
        *mapped.binary.get_or_init(|| {
            if vdso::is_mapped_by(mapping) {
                return *self.vdso.get_or_init(vdso::open);
            }
            let file = FoundFile::mapped(pid, mapping);
            let is_same_file = file
                .reachable
                .metadata()
                .is_ok_and(|now| now.ino() == mapping.inode || file.reachable.starts_with("/proc"));
            is_same_file
                .then(|| targets.open_any_copy(&file).ok())
                .flatten()
                .or_else(|| targets.opened_before(&mapping.path, mapping.inode))
        })
    }

    /// The wanted mapping at that time, and the process's perf map. Without a time, it must be
    /// the only such file ever there.
    fn find(
        &self,
        pid: u32,
        time: Option<u64>,
        life: Option<usize>,
        wanted: Wanted<'_>,
    ) -> Option<(Rc<Mapped>, Option<MapId>)> {
        let time_or_end = time.unwrap_or(u64::MAX);
        if time.is_none() && self.processes.is_incomplete(pid) {
            return None;
        }
        let lives = self.processes.lives(pid);
        let lives = life.and_then(|life| lives.get(life..=life)).unwrap_or(lives);
        let has_held_child =
            self.command == Some(pid) && matches!(lives, [first, _, ..] if first.since == 0);
        let unseen = usize::from(time.is_none() && has_held_child);
        let lives = lives.iter().skip(unseen).rev().filter(|life| life.since <= time_or_end);
        let mut older = (lives.take(if time.is_some() { 1 } else { usize::MAX }))
            .flat_map(|Life { state, .. }| {
                let made = match wanted {
                    Wanted::CodeAt(address) => state.mapped.at(address),
                    Wanted::File(_) => &state.files,
                };
                made.iter().rev().map(|it| (it, state.perf_map))
            })
            .filter(|((since, mapped), _)| {
                *since <= time_or_end
                    && !matches!(wanted, Wanted::File(fits) if !fits(self, mapped))
            });
        let ((_, newest), own_map) = older.next()?;
        let is_ambiguous = time.is_none() && older.any(|((_, other), _)| other.is_rival_of(newest));
        (!is_ambiguous).then(|| (newest.clone(), own_map))
    }
}

impl Mapped {
    /// The link-time address of an address in this mapping.
    fn linked(&self, binary: &Binary, address: u64) -> Option<u64> {
        binary
            .image?
            .address_of(self.mapping.offset.wrapping_add(address - self.mapping.range.start))
    }

    /// The link-time address of its start. With lld, the first page begins with another segment's
    /// bytes, so this goes by the code.
    fn linked_start(&self, binary: &Binary) -> Option<u64> {
        let (image, mapping) = (binary.image?, &self.mapping);
        let text = image.section_named(".text")?.range.start;
        let within = image.file_offset(text)?.checked_sub(mapping.offset)?;
        (within < mapping.range.end - mapping.range.start).then(|| text.wrapping_sub(within))
    }

    /// Its file, and where that would start. Anonymous memory has none.
    fn origin(&self) -> Option<(u64, u64)> {
        let Mapping { inode, range, offset, .. } = &self.mapping;
        (*inode != 0).then(|| (*inode, range.start.wrapping_sub(*offset)))
    }

    /// An address that both have gets the same name from either.
    fn means_as(&self, other: &Self) -> bool {
        (self.origin(), self.perf_map, &self.mapping.path)
            == (other.origin(), other.perf_map, &other.mapping.path)
    }

    /// Both are files or both are JIT code, and they give an address different meanings.
    fn is_rival_of(&self, other: &Self) -> bool {
        self.perf_map.zip(other.perf_map).is_some_and(|(own, other)| own != other)
            || self.origin().zip(other.origin()).is_some_and(|(own, other)| own != other)
    }
}
