//! Naming the addresses in records: function pointers, callers and stacks.

mod address_spaces;
mod frames;
mod jit;
mod kernel;
mod modules;
mod range_history;
mod spots;
mod symbolizer;
mod unwind;
mod vdso;

pub(crate) use spots::Spots;
pub(crate) use symbolizer::LiveSymbolizer;
