//! What binaries say about themselves: ELF, DWARF and BTF, behind one model of types.

pub(crate) mod advice;
mod allowance;
pub(crate) mod binary;
pub(crate) mod btf;
pub(crate) mod cache;
pub(crate) mod debuginfod;
pub(crate) mod dwarf;
pub(crate) mod elf;
pub(crate) mod frames;
pub(crate) mod kernel;
pub(crate) mod location;
pub(crate) mod names;
mod references;
pub(crate) mod search;
mod stored;
mod symbol_table;
pub(crate) mod symbols;
pub(crate) mod types;
