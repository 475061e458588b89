//! What a script prints: its formatted text, its values and its maps, all as bpftrace spells them.

mod bars;
mod datum;
mod format;
mod map;
mod printf;
mod read;
mod render;
#[cfg(test)]
mod tests;

pub(crate) use datum::Datum;
pub(crate) use format::conversions;
pub(crate) use map::{MapContent, View, zero_if_unset};
pub(crate) use printf::{joined, path, printf};
pub(crate) use read::{Reader, StackCache};
pub(crate) use render::Renderer;

pub(crate) use super::json::push_print;
