//! Unit tests that take several crates.

mod dirty_buffers;
mod layers;
mod scripts;
