//! Bounds the memory that the kernel allocates for a run's maps before the first hit.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use probe_common::plan::TableId;
use probe_ebpf::maps::{Map, MapId, MapKind};
use probe_host::error::{Error, Result};

/// Past this sum, hash tables get their rows on demand. That is slower, and may fail in a burst.
const BUDGET: u64 = 256 << 20;
/// The sizes of the kernel's `struct htab_elem` and `struct bucket`.
const ROW_HEADER: u64 = 48;
const BUCKET: u64 = 16;

pub(super) struct Machine {
    pub(super) cpus: u32,
    /// In bytes, if the kernel tells.
    pub(super) available_memory: Option<u64>,
    /// It is asked only past the budget, since finding out loads a program.
    pub(super) can_grow_tables: fn() -> bool,
}

pub(super) fn available_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let figure = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    figure.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}

/// Picks the maps that grow on demand. Fails if the rest would take over half of the available memory.
pub(super) fn growing_maps(
    maps: &[Map],
    machine: &Machine,
    table_name: impl Fn(TableId) -> String,
) -> Result<BTreeSet<MapId>> {
    let limit = machine.available_memory.map_or(u64::MAX, |bytes| bytes / 2);
    let size = |map: &Map, growing: &BTreeSet<MapId>| {
        let rows = if growing.contains(&map.id) { 0 } else { row_bytes(map, machine.cpus) };
        rows.saturating_add(bucket_bytes(map))
    };
    let total = |growing: &BTreeSet<MapId>| {
        maps.iter().map(|map| size(map, growing)).fold(0, u64::saturating_add)
    };
    let mut growing = BTreeSet::new();
    let is_plain_table =
        |map: &&Map| map.kind == MapKind::Hash && matches!(map.id, MapId::Table(..));
    let mut tables = Vec::from_iter(maps.iter().filter(is_plain_table));
    tables.sort_by_key(|map| Reverse(row_bytes(map, machine.cpus)));
    // A large ring buffer is no reason to slow down small tables, while there is room for both.
    let records =
        maps.iter().find(|map| map.id == MapId::Records).map_or(0, |map| map.entries.into());
    for map in tables {
        if total(&growing) <= limit.min(BUDGET + records) || !(machine.can_grow_tables)() {
            break;
        }
        growing.insert(map.id);
    }
    let total = total(&growing);
    let Some(largest) = maps.iter().max_by_key(|map| size(map, &growing)).filter(|_| total > limit)
    else {
        return Ok(growing);
    };
    let (what, advice) = match largest.id {
        MapId::Table(id, _) => {
            (format!("the table `{}`", table_name(id)), "give a smaller --max-keys")
        }
        MapId::Records => ("the ring buffer".to_owned(), "give a smaller --buffer-size"),
        id => (format!("the map `{id}`"), "free some memory, or ask for fewer values"),
    };
    let is_part_of_it = |map: &&Map| match (map.id, largest.id) {
        (MapId::Table(own, _), MapId::Table(other, _)) => own == other,
        (own, other) => own == other,
    };
    let share = maps.iter().filter(is_part_of_it).map(|map| size(map, &growing));
    let megabytes = |bytes: u64| bytes.div_ceil(1 << 20);
    let message = format!(
        "the BPF maps would take {} MB at once, more than half of the {} MB of available memory",
        megabytes(total),
        megabytes(limit.saturating_mul(2)),
    );
    let share = megabytes(share.fold(0, u64::saturating_add));
    Err(Error::system(message).hint(format!("the largest is {what}, with {share} MB; {advice}")))
}

fn row_bytes(map: &Map, cpus: u32) -> u64 {
    let [key, value] = [map.key_size, map.value_size].map(|it| u64::from(it).next_multiple_of(8));
    let on_each_cpu = value.saturating_mul(cpus.into());
    let row = match map.kind {
        MapKind::Hash | MapKind::LruHash => ROW_HEADER + key + value,
        MapKind::PerCpuHash => on_each_cpu.saturating_add(ROW_HEADER + key + 8),
        MapKind::Array | MapKind::CgroupArray => value,
        MapKind::PerCpuArray => on_each_cpu,
        MapKind::RingBuffer => 1,
    };
    row.saturating_mul(map.entries.into())
}

/// Even a table that grows on demand has all its buckets from the start.
fn bucket_bytes(map: &Map) -> u64 {
    let is_hashed = matches!(map.kind, MapKind::Hash | MapKind::LruHash | MapKind::PerCpuHash);
    if is_hashed { BUCKET * u64::from(map.entries).next_power_of_two() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its rows take 1 KB each.
    fn table(id: u32, kind: MapKind, megabytes: u32) -> Map {
        let id = MapId::Table(TableId(id), 0);
        Map { id, kind, key_size: 8, value_size: 968, entries: megabytes << 10 }
    }

    fn ring_buffer(megabytes: u32) -> Map {
        let (id, kind) = (MapId::Records, MapKind::RingBuffer);
        Map { id, kind, key_size: 0, value_size: 0, entries: megabytes << 20 }
    }

    fn outcome(maps: &[Map], megabytes: u64, can_grow_tables: fn() -> bool) -> String {
        let machine = Machine { cpus: 2, available_memory: Some(megabytes << 20), can_grow_tables };
        match growing_maps(maps, &machine, |id| format!("@t{}", id.0)) {
            Ok(growing) => Vec::from_iter(growing.iter().map(MapId::to_string)).join(" "),
            Err(error) => error.to_plain_text(),
        }
    }

    #[test]
    fn the_largest_tables_grow_until_the_rest_fit() {
        let maps = [(0, 100), (1, 300), (2, 200)].map(|(id, size)| table(id, MapKind::Hash, size));
        assert_eq!(outcome(&maps, 8000, || true), "table1_0 table2_0");
        assert_eq!(outcome(&maps, 100, || true), "table0_0 table1_0 table2_0");
        assert_eq!(outcome(&maps, 8000, || false), "");
        assert_eq!(outcome(&[maps[0], ring_buffer(512)], 8000, || true), "");
    }

    #[test]
    fn a_refusal_names_the_largest_map_and_its_option() {
        let maps = [table(0, MapKind::Hash, 100), table(1, MapKind::LruHash, 512)];
        let text = outcome(&maps, 1000, || true);
        assert!(text.contains("`@t1`, with 520 MB; give a smaller --max-keys"), "{text}");
        assert!(outcome(&maps[..1], 100, || false).contains("`@t0`"));
        assert!(outcome(&[ring_buffer(512)], 1000, || true).contains("--buffer-size"));
    }
}
