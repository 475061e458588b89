//! What a script prints: its formatted text, its values and its maps.

mod format;

pub(crate) use format::conversions;
