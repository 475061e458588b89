//! Naming the addresses in records: function pointers, callers and stacks.

mod frames;
mod kernel;
mod modules;
mod names;
mod processes;
mod unwind;
mod vdso;

pub(crate) use names::Names;
