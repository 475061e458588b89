//! A function's source, for the few facts that debug info doesn't have.
//!
//! They are worth neither a download nor a warning, so only the path of the build is tried.

use std::cell::RefCell;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::sys::regular_file;

const MAX_SOURCE_SIZE: u64 = 16 << 20;

thread_local! {
    /// The lines of each file, since the sites of a glob share a few files.
    static SOURCES: RefCell<FxHashMap<&'static str, Rc<[String]>>> = RefCell::default();
}

/// A file that can't be read has no lines.
pub(super) fn lines_of(path: &'static str) -> Rc<[String]> {
    let read = || {
        let (file, metadata) = regular_file::open(Path::new(path)).ok()?;
        let mut bytes = Vec::new();
        file.take(metadata.len().min(MAX_SOURCE_SIZE)).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).lines().map(String::from).collect())
    };
    SOURCES.with_borrow_mut(|sources| {
        sources.entry(path).or_insert_with(|| read().unwrap_or_default()).clone()
    })
}
