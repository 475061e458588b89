//! Mapping files.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::{Mmap, MmapOptions};

pub fn map_for_good(file: &File) -> io::Result<&'static [u8]> {
    // SAFETY: the mapping is read-only and never unmapped. Compilers and package managers replace
    // a binary by renaming; only a writer that rewrites it in place could change these bytes.
    // What is read is checked like any input, and `fatal_errors` answers a file that has shrunk.
    let mapping = unsafe { Mmap::map(file)? };
    Ok(Box::leak(Box::new(mapping)))
}

/// A private mapping, as a program has of its own file.
pub struct UnreadMapping {
    _mapping: Mmap,
}

impl UnreadMapping {
    pub fn new(path: &Path) -> io::Result<Self> {
        // SAFETY: nothing reads the mapping, so a change of the file can't matter.
        let mapping = unsafe { MmapOptions::new().map_copy_read_only(&File::open(path)?) }?;
        Ok(Self { _mapping: mapping })
    }
}
