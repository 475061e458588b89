//! Naming the addresses in records: function pointers, callers and stacks.

mod address_spaces;
mod frames;
mod jit;
mod kernel;
mod modules;
mod range_history;
mod symbolizer;
mod unwind;
mod vdso;

pub(crate) use symbolizer::LiveSymbolizer;
