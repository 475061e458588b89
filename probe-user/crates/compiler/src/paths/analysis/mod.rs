//! What a function's code says of the paths through it.

mod catalog;
mod decoding;
mod function;
mod position;
mod result_flow;
mod signature;
mod slots;
mod tested;

pub(super) use catalog::Catalog;
pub(super) use function::{Callee, Function, Node, Target, Transfer, Way};
pub(super) use position::{Nesting, is_library_file};
pub(super) use result_flow::{Passage, ResultFlow};
pub(super) use signature::{Signature, Verdict};
pub(super) use slots::{Slots, Store};
pub(super) use tested::{Tested, before_inputs_change, tested_at};
