//! What binaries say about themselves: ELF, DWARF and BTF, behind one model of types.

pub mod advice;
mod allowance;
pub mod binary;
pub mod btf;
pub mod cache;
pub mod debuginfod;
pub mod dwarf;
pub mod elf;
pub mod frames;
pub mod go_table;
pub mod kernel;
pub mod live_kernel;
pub mod location;
pub mod names;
mod references;
pub mod search;
mod stored;
mod symbol_table;
pub mod symbols;
