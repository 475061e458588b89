//! What user space shares with the programs: the control words, the books and the tables.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{Ordering, fence};
use std::thread;
use std::time::{Duration, Instant};

use probe_common::plan::{Counter, Plan, Reset, Snapshot, TableId, Tally};
use probe_ebpf::maps::{Books, Control, MapId, ScopeData, Storage};
use probe_ebpf::{AnchorWords, Ledger};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::bpf_map::RawMap;
use rustix::thread::{MembarrierCommand, membarrier};

use super::members::Members;
use crate::batches::ByBatch;
use crate::modules::Placement;
use crate::{Scope, Work};

/// A handler can wait for a page, and a page can fail to come.
const LONGEST_HANDLER: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(100);

pub(super) struct Store<'a> {
    plan: &'a Plan,
    /// The maps that all the run's objects share.
    pub(super) maps: HashMap<MapId, RawMap>,
    /// How each table is kept.
    pub(super) storage: Vec<Storage>,
    ledger: Ledger,
    pub(super) members: Members,
    /// One for each call of `add_sites` whose sites are still attached.
    pub(super) controls: ByBatch<ControlMap>,
    /// The control words that are the same in all of them.
    words: [u8; Control::ZEROS as usize],
    /// What each tally stood at when its table was last taken. Only programs write the books.
    taken: HashMap<u32, u64>,
    /// The hits of each generation, as they stood when handlers last left it.
    settled_hits: [u64; 2],
}

/// The control data of one object.
pub(super) struct ControlMap {
    pub(super) map: RawMap,
    /// Our copy. It is sent whole, which undoes what programs have written there.
    pub(super) bytes: Vec<u8>,
    pub(super) anchor_words: AnchorWords,
}

impl<'a> Store<'a> {
    pub(super) fn new(plan: &'a Plan, storage: Vec<Storage>, scope: &Scope) -> Self {
        Self {
            plan,
            maps: HashMap::new(),
            storage,
            ledger: Ledger::of(plan),
            members: Members::of(scope),
            controls: ByBatch::default(),
            words: Default::default(),
            taken: HashMap::new(),
            settled_hits: [0; 2],
        }
    }

    /// The object's programs stay idle until [`Control::RUNNING`] is next set.
    pub(super) fn add_control(&mut self, mut control: ControlMap) {
        control.bytes[..self.words.len()].copy_from_slice(&self.words);
        control.bytes[Control::RUNNING as usize] = 0;
        self.controls.push(control);
    }

    fn map(&self, id: MapId) -> Result<&RawMap> {
        self.maps.get(&id).ok_or_else(|| Error::system(format!("the BPF map {id} is missing")))
    }

    /// Each of the scope's maps exists only once some program uses it.
    pub(super) fn set_scope(&mut self, scope: &Scope) -> Result<()> {
        if let Some((map, ids)) = self.maps.get(&MapId::Containers).zip(scope.containers.as_ref()) {
            self.members.set_containers(map, ids).doing(|| "set the scope's containers")?;
        }
        let mut cgroup = 0;
        if let Some(path) = &scope.cgroup {
            let set = |directory: File| {
                if let Some(map) = self.maps.get(&MapId::Cgroup) {
                    map.set_first(&directory.as_raw_fd().to_ne_bytes())?;
                }
                Ok(directory.metadata()?.ino())
            };
            cgroup = File::open(path)
                .and_then(set)
                .doing(|| format!("narrow the scope to {}", path.display()))
                .map_err(|error| error.hint("give a directory of the cgroup v2 file system"))?;
        }
        let Some(map) = self.maps.get(&MapId::Scope) else { return Ok(()) };
        let (uid, comm) = (scope.uid.unwrap_or(0), scope.comm.as_deref().unwrap_or(""));
        let pids = scope.pids.as_ref().map(|_| &self.members.pids);
        let data = ScopeData { pids, uid, comm, cgroup };
        map.set_first(&data.to_bytes()).doing(|| "set the scope")
    }

    fn word(&self, offset: u32) -> u8 {
        self.words[offset as usize]
    }

    /// Sets the low byte of a control word, for all programs.
    pub(super) fn set(&mut self, offset: u32, value: u8) -> Result<()> {
        self.stage(offset, value);
        self.send_control()
    }

    fn stage(&mut self, offset: u32, value: u8) {
        self.words[offset as usize] = value;
        self.controls.iter_mut().for_each(|control| control.bytes[offset as usize] = value);
    }

    /// Tells the programs where the modules' sections are now.
    pub(super) fn place_anchors(&mut self, placements: &BTreeMap<usize, Placement>) -> Result<()> {
        for ControlMap { bytes, anchor_words: words, .. } in self.controls.iter_mut() {
            for (index, Placement { address, descriptor, .. }) in placements {
                for (offset, word) in
                    [(words.address(*index), address), (words.descriptor(*index), descriptor)]
                {
                    bytes[offset as usize..][..8].copy_from_slice(&word.to_ne_bytes());
                }
            }
        }
        self.send_control()
    }

    fn send_control(&self) -> Result<()> {
        let send = |control: &ControlMap| control.map.set_first(&control.bytes);
        self.controls.iter().try_for_each(send).doing(|| "steer the BPF programs")
    }

    /// The sum over all CPUs of one word of the books.
    fn total(&self, index: u32) -> Result<u64> {
        let books = self.map(MapId::Books)?;
        // A system call is no barrier, and the counts must be read in their order.
        fence(Ordering::SeqCst);
        let value = books.first().doing(|| "read the BPF programs' counts")?;
        let shares = books.shares(&value).filter_map(|share| words(share).nth(index as usize));
        Ok(shares.fold(0, u64::wrapping_add))
    }

    pub(super) fn counter(&self, counter: Counter) -> Result<u64> {
        let by_generation =
            [0, 1].map(|it| self.ledger.hits(it)).into_iter().filter(|_| counter == Counter::Hits);
        self.sum(by_generation.chain([Books::counter(counter)]))
    }

    fn sum(&self, indexes: impl IntoIterator<Item = u32>) -> Result<u64> {
        indexes.into_iter().try_fold(0, |sum: u64, index| Ok(sum.wrapping_add(self.total(index)?)))
    }

    /// See [`crate::Backend::settled_hits`].
    pub(super) fn settled_hits(&mut self) -> Result<u64> {
        if let Some(first) = self.plan.tables.iter().position(|table| table.rotates) {
            let old = 1 - self.generation(TableId::new(first));
            self.settled_hits[usize::from(old)] = self.total(self.ledger.hits(old))?;
        }
        let others = self.total(Books::counter(Counter::Hits))?;
        Ok(self.settled_hits.into_iter().fold(others, u64::wrapping_add))
    }

    /// The part of it that the programs count themselves.
    pub(super) fn work(&self) -> Result<Work> {
        Ok(Work {
            firings: self.sum([self.ledger.left(0), self.ledger.left(1)])?,
            passed_by: self.total(self.ledger.out_of_scope())?,
            handler_time: None,
        })
    }

    /// The runs of programs that have ended in one of the ways that the books know.
    pub(super) fn accounted_runs(&self) -> Result<u64> {
        let endings = [
            self.ledger.idle(),
            self.ledger.out_of_scope(),
            self.ledger.left(0),
            self.ledger.left(1),
        ];
        Ok(self.sum(endings)?.wrapping_sub(self.total(self.ledger.further_sites())?))
    }

    #[cfg(test)]
    pub(super) fn erase_books(&self) {
        self.map(MapId::Books).unwrap().set_first(&[]).unwrap();
    }

    /// Returns once no handler goes by older control words. New handlers join the other count,
    /// so even under a flood all those of one phase get to leave.
    pub(super) fn wait_for_handlers(&mut self) -> Result<()> {
        let phase = self.word(Control::PHASE);
        self.order_handlers()?;
        self.wait_until_empty(1 - phase)?;
        self.set(Control::PHASE, 1 - phase)?;
        self.wait_until_empty(phase)?;
        fence(Ordering::SeqCst);
        self.order_handlers()
    }

    /// Where handlers have no barrier of their own, makes each CPU pass one.
    fn order_handlers(&self) -> Result<()> {
        if !super::features().code.lacks_barrier(self.plan.arch) {
            return Ok(());
        }
        membarrier(MembarrierCommand::Global)
            .doing(|| "order the accesses of the probes")
            .map_err(|error| error.hint("give --backend tracefs"))
    }

    fn wait_until_empty(&self, phase: u8) -> Result<()> {
        let began = Instant::now();
        // Those that left are read first, so that none of them can stand in for one that still runs.
        while self.total(self.ledger.left(phase))? != self.total(self.ledger.entered(phase))? {
            if began.elapsed() > LONGEST_HANDLER {
                notice::warn(
                    "a probe is still waiting for the traced program's memory; its hit may be left out",
                );
                break;
            }
            thread::sleep(PAUSE);
        }
        Ok(())
    }

    /// The byte of the control data that tells a rotating table's generation, and the bit in it.
    fn generation_flag(&self, table: TableId) -> (u32, u8) {
        let bit = Control::generation_bit(self.plan, table);
        (Control::GENERATION + bit / 8, 1 << (bit % 8))
    }

    /// The one that handlers fill.
    fn generation(&self, table: TableId) -> u8 {
        let (offset, bit) = self.generation_flag(table);
        (self.plan.table(table).rotates && self.word(offset) & bit != 0).into()
    }

    pub(super) fn rotate(&mut self, tables: &[TableId]) -> Result<()> {
        let rotating = tables.iter().filter(|table| self.plan.table(**table).rotates);
        let flags: BTreeSet<_> = rotating.map(|table| self.generation_flag(*table)).collect();
        if flags.is_empty() {
            return Ok(());
        }
        flags.into_iter().for_each(|(offset, bit)| self.stage(offset, self.word(offset) ^ bit));
        self.send_control()?;
        self.wait_for_handlers()
    }

    /// With `reset`, a table that rotates gives its old generation; else the current one.
    pub(super) fn snapshot(&mut self, id: TableId, reset: Option<Reset>) -> Result<Snapshot> {
        let is_old = self.plan.table(id).rotates && reset.is_some();
        let generation = self.generation(id) ^ u8::from(is_old);
        let rows = self.rows(id, generation, reset)?;
        let mut since_taken = |tally| -> Result<u64> {
            let index = Books::tally(id, tally, generation);
            let total = self.total(index)?;
            let taken = self.taken.entry(index).or_default();
            let new = total.wrapping_sub(*taken);
            *taken = if reset.is_some() { total } else { *taken };
            Ok(new)
        };
        Ok(Snapshot {
            rows,
            dropped: since_taken(Tally::Dropped)?,
            unreadable: since_taken(Tally::Unreadable)?,
        })
    }

    fn rows(
        &self,
        id: TableId,
        generation: u8,
        reset: Option<Reset>,
    ) -> Result<Vec<(Vec<u8>, Vec<u64>)>> {
        let (table, map) = (self.plan.table(id), self.map(MapId::Table(id, generation))?);
        let digests = self.storage[id.index()].digests;
        let (mut rows, mut kept) = (Vec::new(), Vec::new());
        let mut share_cells = Vec::new();
        let mut add_row = |key: &[u8], value: &[u8]| {
            let mut cells = vec![0; table.cells as usize];
            let mut key = key;
            for (cpu, share) in map.shares(value).enumerate() {
                share_cells.clear();
                share_cells.extend(words(share));
                table.merge(&mut cells, &share_cells);
                // Only the CPU that added the row has written the whole key.
                let whole = &share[share.len().saturating_sub(table.key_size as usize)..];
                if digests && (cpu == 0 || whole.iter().any(|byte| *byte != 0)) {
                    key = whole;
                }
            }
            rows.push((key.to_vec(), cells));
        };
        let read = match table.key_size {
            0 => map.first().and_then(|value| {
                add_row(&[], &value);
                if reset.is_some() { map.set_first(&[]) } else { Ok(()) }
            }),
            _ => map.rows(reset.is_some(), |key, value| {
                add_row(key, value);
                if reset == Some(Reset::Zeros) {
                    kept.push((key.to_vec(), value.to_vec()));
                }
            }),
        };
        read.doing(|| format!("read the table {}", table.name))?;
        let current = self.map(MapId::Table(id, self.generation(id)))?;
        for (key, mut value) in kept {
            // What follows the cells is the whole of a key that has a digest.
            for share in value.chunks_mut(current.share_size()) {
                share.iter_mut().take(table.value_size() as usize).for_each(|byte| *byte = 0);
            }
            current.add_if_room(&key, &mut value).doing(|| format!("zero {}", table.name))?;
        }
        Ok(rows)
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word))
}
