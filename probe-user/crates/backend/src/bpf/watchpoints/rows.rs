//! User space's access to what a watchpoint's handler remembers of each process.

use std::io;

use aya::Pod;
use aya::maps::{HashMap, Map, MapData};
use probe_common::plan::{Seed, TableId, Watchpoint};
use probe_ebpf::maps::MapId;

use crate::bpf::loader::Loader;

type ByPid<Row> = HashMap<MapData, u64, Row>;

pub(super) struct Rows {
    seeds: ByPid<[u8; Seed::SIZE]>,
    latest: ByPid<[u64; Watchpoint::LATEST_CELLS]>,
    activity: ByPid<[u64; Watchpoint::ACTIVITY_CELLS]>,
}

impl Rows {
    pub(super) fn open(loader: &Loader, watchpoint: &Watchpoint) -> io::Result<Self> {
        Ok(Self {
            seeds: open(loader, watchpoint.seeds)?,
            latest: open(loader, watchpoint.latest)?,
            activity: open(loader, watchpoint.activity)?,
        })
    }

    /// Where the table is full, the first write of the process has no old value.
    pub(super) fn seed(&mut self, pid: u32, seed: &Seed) {
        let _ = self.seeds.insert(u64::from(pid), seed.to_row(), 0);
    }

    /// Most processes have no rows, so a failure means nothing.
    pub(super) fn forget(&mut self, pid: u32) {
        let key = &u64::from(pid);
        let _ = (self.seeds.remove(key), self.latest.remove(key), self.activity.remove(key));
    }
}

fn open<Row: Pod>(loader: &Loader, table: TableId) -> io::Result<ByPid<Row>> {
    let data = MapData::from_fd(loader.share(MapId::Table(table, 0))?);
    data.and_then(|data| Map::HashMap(data).try_into()).map_err(io::Error::other)
}
