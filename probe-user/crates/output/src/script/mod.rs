//! What a script prints: its formatted text, its values and its maps, all as bpftrace spells them.

mod bars;
mod datum;
mod map;
mod printf;
mod read;
mod render;
#[cfg(test)]
mod tests;

pub use datum::Datum;
pub use map::{MapContent, View, zero_if_unset};
pub use printf::{joined, path, printf};
pub use read::{Reader, StackCache};
pub use render::Renderer;

pub use super::json::push_print;
