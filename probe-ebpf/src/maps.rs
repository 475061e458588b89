//! The maps of a run, and the layout of those that programs share with user space.

use std::collections::BTreeSet;
use std::fmt;

use probe_common::eval::padded_comm;
use probe_common::plan::{Counter, Plan, Table, TableId, Tally};

use crate::Target;

/// The most that the kernel's per-CPU allocator gives at once.
const PER_CPU_VALUE_LIMIT: u32 = 32 << 10;
/// A keyed table gets a share for each CPU only while all of it stays below this.
const PER_CPU_TABLE_LIMIT: u64 = 8 << 20;
/// The longest key that every kernel takes.
const NARROW_KEY: u32 = 512;
/// Each CPU takes so many free rows of an LRU map at once. The kernel evicts live rows to give them,
/// although other CPUs have rows to spare.
const LRU_RESERVE: u32 = 128;
pub(crate) const DIGEST_SIZE: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MapId {
    /// The words by which user space steers an object's programs: see [`Control`].
    Control,
    /// Whose hits count: see [`ScopeData`]. As with `Control`, programs address its one value directly.
    Scope,
    /// What each CPU counts: see [`Books`].
    Books,
    Records,
    /// aya-log's ring buffer.
    Logs,
    /// A pool of memory for what doesn't suit the stack.
    Scratch,
    /// The tasks that descend from COMMAND, or that the scope's pids have started, by address.
    Family,
    /// The one cgroup of the scope.
    Cgroup,
    /// The ids of the cgroups of the scope's containers.
    Containers,
    /// A table, and which of its generations.
    Table(TableId, u8),
}

impl MapId {
    /// Whether all the objects of a run use one such map. The size of the others depends on the object.
    pub fn is_shared(self) -> bool {
        !matches!(self, Self::Control | Self::Scratch)
    }
}

impl fmt::Display for MapId {
    /// The name that the kernel lists. aya-log finds its ring buffer by name.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Control => f.write_str("control"),
            Self::Scope => f.write_str("scope"),
            Self::Books => f.write_str("books"),
            Self::Records => f.write_str("records"),
            Self::Logs => f.write_str("AYA_LOGS"),
            Self::Scratch => f.write_str("scratch"),
            Self::Family => f.write_str("family"),
            Self::Cgroup => f.write_str("cgroup"),
            Self::Containers => f.write_str("containers"),
            Self::Table(table, generation) => write!(f, "table{}_{generation}", table.0),
        }
    }
}

/// The values are the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapKind {
    Hash = 1,
    Array = 2,
    PerCpuHash = 5,
    PerCpuArray = 6,
    CgroupArray = 8,
    LruHash = 9,
    RingBuffer = 27,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Map {
    pub id: MapId,
    pub kind: MapKind,
    pub key_size: u32,
    pub value_size: u32,
    pub entries: u32,
}

/// The byte offsets in [`MapId::Control`]. After the words come zeros for
/// programs to copy, then the attachments' constants and switches.
pub struct Control;

impl Control {
    pub const RUNNING: u32 = 0;
    /// Which of the two [`crate::Ledger::entered`] counts a handler that starts now joins.
    pub const PHASE: u32 = 8;
    /// Which generation of each rotating table handlers fill: see [`Self::generation_bit`].
    pub const GENERATION: u32 = 16;
    /// The words before this offset are the same for all the objects of a run.
    pub const ZEROS: u32 = 24;

    pub fn generation_bit(plan: &Plan, table: TableId) -> u32 {
        let earlier = plan.tables.iter().take(table.index()).filter(|table| table.rotates);
        (earlier.count() % Table::SWITCHES) as u32
    }
}

/// What [`MapId::Scope`] holds. User space can replace it while probes fire.
pub struct ScopeData<'a> {
    pub pids: Option<&'a BTreeSet<u32>>,
    pub uid: u32,
    pub comm: &'a str,
    /// The id of the cgroup that [`MapId::Cgroup`] holds.
    pub cgroup: u64,
}

impl ScopeData<'_> {
    /// The kernel's `PID_MAX_LIMIT`.
    pub const PID_LIMIT: u32 = 4 << 20;

    /// The most cgroups in [`MapId::Containers`].
    pub const MAX_CONTAINERS: u32 = 4096;

    /// A cache of one task of [`MapId::Family`], or 0. Programs fill it, and user space only clears it.
    pub(crate) const KNOWN_MEMBER: i16 = 0;
    pub(crate) const UID: i16 = 8;
    pub(crate) const CGROUP: i16 = 16;
    pub(crate) const COMM: i16 = 24;
    /// A bitmap with a bit for each pid. It needs no call of a helper, however many pids are set.
    pub(crate) const PIDS: i16 = 40;

    pub(crate) fn size(has_pids: bool) -> u32 {
        Self::PIDS as u32 + if has_pids { Self::PID_LIMIT / 8 } else { 0 }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; Self::size(self.pids.is_some()) as usize];
        let mut put =
            |at: i16, value: &[u8]| bytes[at as usize..][..value.len()].copy_from_slice(value);
        put(Self::UID, &u64::from(self.uid).to_le_bytes());
        put(Self::CGROUP, &self.cgroup.to_le_bytes());
        put(Self::COMM, &padded_comm(self.comm.as_bytes()));
        for pid in self.pids.iter().flat_map(|pids| pids.range(..Self::PID_LIMIT)) {
            bytes[Self::PIDS as usize + *pid as usize / 8] |= 1 << (pid % 8);
        }
        bytes
    }
}

/// The indexes of the 64-bit words in [`MapId::Books`]. Those of [`crate::Ledger`] follow them.
pub struct Books;

impl Books {
    const TALLIES: u32 = Counter::ALL.len() as u32;

    pub fn counter(counter: Counter) -> u32 {
        counter as u32
    }

    pub fn tally(table: TableId, tally: Tally, generation: u8) -> u32 {
        Self::TALLIES + 4 * table.0 + 2 * tally as u32 + u32::from(generation)
    }

    pub(crate) fn words(plan: &Plan) -> u32 {
        Self::TALLIES + 4 * plan.tables.len() as u32
    }
}

/// How a table is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    pub kind: MapKind,
    /// The key is too long for this kernel. The map goes by a 128-bit digest of it, and each
    /// value has the key after its cells.
    pub digests: bool,
    /// Rows beyond the table's own number, which CPUs hold in reserve.
    pub spare_rows: u32,
}

impl Storage {
    /// One for each of the plan's tables.
    pub fn choose(plan: &Plan, target: &Target) -> Vec<Self> {
        let storages = plan.tables.iter().zip(plan.needs_whole_rows()).map(|(table, whole)| {
            let digests = table.key_size > NARROW_KEY && !target.features.wide_keys;
            let can_split = !whole && table.value_size() <= PER_CPU_VALUE_LIMIT;
            let one_share = u64::from(table.value_size()) * u64::from(table.max_keys);
            let modest = one_share.saturating_mul(target.cpus.into()) <= PER_CPU_TABLE_LIMIT;
            let max_would_race = !table.max_cells.is_empty() && !target.features.atomics;
            let kind = match table.key_size {
                0 if can_split => MapKind::PerCpuArray,
                0 => MapKind::Array,
                _ if table.evicts => MapKind::LruHash,
                _ if can_split && (modest && !digests || max_would_race) => MapKind::PerCpuHash,
                _ => MapKind::Hash,
            };
            let spare_rows = if kind == MapKind::LruHash { LRU_RESERVE * target.cpus } else { 0 };
            Self { kind, digests, spare_rows }
        });
        storages.collect()
    }

    /// Whether each CPU has a share of its own, so that no program sees a whole row.
    pub fn is_per_cpu(self) -> bool {
        matches!(self.kind, MapKind::PerCpuArray | MapKind::PerCpuHash)
    }

    /// The maps of a table: one for each generation.
    pub(crate) fn maps(self, plan: &Plan, id: TableId) -> impl Iterator<Item = Map> + use<> {
        let table = plan.table(id);
        let cells = table.value_size().max(8);
        let (key_size, value_size, entries) = match table.key_size {
            0 => (4, cells, 1),
            key_size if self.digests => (DIGEST_SIZE, cells + key_size, table.max_keys.max(1)),
            key_size => (key_size, cells, table.max_keys.max(1)),
        };
        (0..=u8::from(table.rotates)).map(move |generation| Map {
            id: MapId::Table(id, generation),
            kind: self.kind,
            key_size,
            value_size,
            entries: entries.saturating_add(self.spare_rows),
        })
    }
}
