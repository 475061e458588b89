//! Reading `ld.so.cache`, in which `ldconfig` lists the system's libraries.

use std::ffi::CStr;
use std::path::PathBuf;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;
/// Before glibc 2.32, a table in an older format came first.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER_SIZE: usize = 16;
const OLD_ENTRY_SIZE: usize = 12;

/// The names and paths of the libraries that this CPU can use. Of several with one name, the one
/// in the earliest of `subfolders` comes first.
pub(super) fn entries(file: &[u8], subfolders: &[PathBuf]) -> Vec<(String, PathBuf)> {
    let table = table(file).unwrap_or_default();
    let text = |at| CStr::from_bytes_until_nul(table.get(at..)?).ok()?.to_str().ok();
    let entry = |entry: &[u8]| {
        number(entry, 0).filter(|flags| *flags == super::LOADERS.cache_flags)?;
        let (name, path) = (text(number(entry, 4)?)?, PathBuf::from(text(number(entry, 8)?)?));
        let is_for_any_cpu = entry[16..] == [0; 8];
        // Of the subfolders that the path ends in, the longest is the one that it is for.
        let rank = subfolders.iter().position(|subfolder| {
            subfolder.as_os_str().is_empty() == is_for_any_cpu
                && path.parent().is_some_and(|folder| folder.ends_with(subfolder))
        })?;
        Some((rank, (name.to_owned(), path)))
    };
    let listed = table.get(HEADER_SIZE..).unwrap_or_default().chunks_exact(ENTRY_SIZE);
    let count = number(table, MAGIC.len()).unwrap_or(0);
    let mut entries: Vec<_> = listed.take(count).filter_map(entry).collect();
    entries.sort_by_key(|(rank, _)| *rank);
    entries.into_iter().map(|(_, entry)| entry).collect()
}

fn table(file: &[u8]) -> Option<&[u8]> {
    let start = match file.starts_with(OLD_MAGIC) {
        true => (OLD_HEADER_SIZE + number(file, 12)? * OLD_ENTRY_SIZE).next_multiple_of(8),
        false => 0,
    };
    file.get(start..).filter(|table| table.starts_with(MAGIC))
}

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn a_cut_cache_gives_only_entries_of_the_whole(cut: prop::sample::Index) {
            let (file, any_cpu) = (std::fs::read("/etc/ld.so.cache").unwrap(), [PathBuf::new()]);
            let whole = entries(&file, &any_cpu);
            prop_assert!(whole.iter().any(|(name, path)| name == "libc.so.6" && path.exists()));
            let part = entries(&file[..cut.index(file.len())], &any_cpu);
            prop_assert!(part.iter().all(|entry| whole.contains(entry)));
        }
    }
}
