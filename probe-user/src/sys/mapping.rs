//! Mapping a file for the rest of the run.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

pub(crate) fn map_for_good(file: &File) -> io::Result<&'static [u8]> {
    // SAFETY: the mapping is read-only and never unmapped. Compilers and package managers replace
    // a binary by renaming; only a writer that rewrites it in place could change these bytes.
    let mapping = unsafe { memmap2::Mmap::map(file)? };
    Ok(Box::leak(Box::new(mapping)))
}
