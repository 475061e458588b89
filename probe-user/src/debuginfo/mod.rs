//! What binaries say about themselves: ELF, DWARF and BTF, behind one model of types.

pub(crate) mod btf;
pub(crate) mod types;
