//! Recognizes a file as a copy of a binary that is open already, without mapping it.

use std::cell::RefCell;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::elf::Elf;
use probe_common::arch::SMALLEST_PAGE;
use probe_host::sys::{inputs, regular_file};
use rustc_hash::FxHashMap;

use super::FoundFile;

const MOST_COPIES: usize = 1024;
const PIECE: usize = 64 << 10;

/// A file's device and time of change.
type Stamp = (u64, i64, i64);

type PathAndInode = (PathBuf, u64);

/// The copies that were found lately.
#[derive(Default)]
pub(super) struct Copies(RefCell<FxHashMap<PathAndInode, (Stamp, &'static Binary)>>);

impl Copies {
    /// `opened` has each binary with its device and inode. `None` if the file is one of them itself.
    pub(super) fn original_of(
        &self,
        file: &FoundFile,
        opened: &[((u64, u64), &'static Binary)],
    ) -> Option<&'static Binary> {
        let (mut known, metadata) = (self.0.borrow_mut(), file.reachable.metadata().ok()?);
        if opened.iter().any(|(identity, _)| *identity == inputs::identity(&metadata)) {
            return None;
        }
        let key = (file.path.clone(), metadata.ino());
        let stamp = (metadata.dev(), metadata.ctime(), metadata.ctime_nsec());
        if let Some((_, binary)) = known.get(&key).filter(|(own, _)| *own == stamp) {
            return Some(binary);
        }
        let original = opened.iter().map(|(_, binary)| *binary).find(|binary| {
            Path::new(&binary.name) == file.path
                && binary.image.is_some_and(|image| is_copy(&file.reachable, image))
        })?;
        if known.len() >= MOST_COPIES {
            known.clear();
        }
        known.insert(key, (stamp, original));
        Some(original)
    }

    /// For a file that is gone by now.
    pub(super) fn found_before(&self, path: &Path, inode: u64) -> Option<&'static Binary> {
        self.0.borrow().get(&(path.to_owned(), inode)).map(|(_, binary)| *binary)
    }
}

fn is_copy(path: &Path, image: &Elf) -> bool {
    let (bytes, Ok((mut file, metadata))) = (image.file.data(), regular_file::open(path)) else {
        return false;
    };
    // A first page with a build-id in it stands for the rest.
    let first_page = &bytes[..bytes.len().min(SMALLEST_PAGE as usize)];
    let has_id = |id: &[u8]| !id.is_empty() && first_page.as_ptr_range().contains(&id.as_ptr());
    let compared = if image.build_id().is_some_and(has_id) { first_page } else { bytes };
    let mut buffer = vec![0; PIECE];
    metadata.len() == bytes.len() as u64
        && compared.chunks(PIECE).all(|piece| {
            file.read_exact(&mut buffer[..piece.len()]).is_ok() && buffer.starts_with(piece)
        })
}
