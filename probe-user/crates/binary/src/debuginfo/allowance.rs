//! A budget that keeps the memory and work spent on a file in proportion to the file's size.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What is left of a limit that several threads draw on.
pub(super) struct Allowance(AtomicU64);

impl Allowance {
    pub(super) fn new(amount: u64) -> Self {
        Self(amount.into())
    }

    pub(super) fn left(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Takes the whole amount, or nothing if less is left.
    pub(super) fn take(&self, amount: u64) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(amount)).is_ok()
    }
}
