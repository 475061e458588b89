//! Tables that are worked out from a file once, and from then on read from the cache.

use std::path::PathBuf;

use bytemuck::Pod;
use probe_host::sys::mapping::map_for_good;
use probe_host::sys::own_files;
use xxhash_rust::xxh3::xxh3_64;

use super::cache;
use super::elf::Elf;

/// Part of each table's name. Change the number with any format, or with what goes into a table.
const FORMAT: &str = concat!(env!("CARGO_PKG_VERSION"), "-8");

/// One table's place in the cache.
pub(super) struct Stored {
    path: Option<PathBuf>,
    source: PathBuf,
}

impl Stored {
    /// The table goes with the first file's build-id, and with the state of all the files.
    pub(super) fn new(name: &str, files: &[&Elf]) -> Self {
        let stamps: Vec<_> = files.iter().map(|file| file.stamp).collect();
        let name = format!("{name}-{FORMAT}-{:016x}.index", xxh3_64(bytemuck::cast_slice(&stamps)));
        let folder = files.first().and_then(|file| cache::folder(file.build_id()?));
        Self {
            path: folder.map(|folder| folder.join(name)),
            source: files.first().map(|file| file.path.clone()).unwrap_or_default(),
        }
    }

    pub(super) fn read(&self) -> Option<&'static [u8]> {
        unseal(map_for_good(&own_files::open(self.path.as_ref()?)?).ok()?)
    }

    fn write(&self, table: &[u8]) {
        if let Some(path) = &self.path {
            // Without a cache that can be written, each run only takes longer.
            let _ = cache::write_index(path, &[table, &seal(table)], &self.source);
        }
    }

    /// `build` also tells whether its table is whole. Only then is it kept, so a later run warns too.
    pub(super) fn read_or(&self, build: impl FnOnce() -> (Vec<u8>, bool)) -> &'static [u8] {
        self.read().unwrap_or_else(|| {
            let (table, is_whole) = build();
            if is_whole {
                self.write(&table);
            }
            table.leak()
        })
    }
}

fn seal(table: &[u8]) -> [u8; 8] {
    xxh3_64(table).to_le_bytes()
}

fn unseal(bytes: &[u8]) -> Option<&[u8]> {
    let (table, checksum) = bytes.split_last_chunk()?;
    (*checksum == seal(table)).then_some(table)
}

/// Splits so many items off the front of a table. They must need no alignment.
pub(super) fn take<T: Pod>(bytes: &mut &'static [u8], count: u32) -> Option<&'static [T]> {
    bytemuck::try_cast_slice(bytes.split_off(..count as usize * size_of::<T>())?).ok()
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn damage_is_noticed(table: Vec<u8>, place: prop::sample::Index) {
            let mut sealed = [&table[..], &seal(&table)].concat();
            prop_assert_eq!(unseal(&sealed), Some(&table[..]));
            prop_assert_eq!(unseal(&sealed[..place.index(sealed.len())]), None);
            *place.get_mut(&mut sealed) ^= 1;
            prop_assert_eq!(unseal(&sealed), None);
        }
    }
}
