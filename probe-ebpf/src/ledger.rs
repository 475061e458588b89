//! How each run of a program ended, as its CPU counts it. Together these must equal the kernel's count:
//!
//! ```text
//! runs + further sites = idle + out of scope + left
//! ```

use probe_common::plan::Plan;

use crate::maps::Books;

/// Indexes of 64-bit words in [`crate::maps::MapId::Books`], after those of [`Books`].
#[derive(Clone, Copy)]
pub struct Ledger {
    first: u32,
}

impl Ledger {
    pub fn of(plan: &Plan) -> Self {
        Self { first: Books::words(plan) }
    }

    /// Runs before the start or after the stop.
    pub fn idle(self) -> u32 {
        self.first
    }

    /// Sites that a run passed by, as out of scope or switched off.
    pub fn out_of_scope(self) -> u32 {
        self.first + 1
    }

    /// The sites of a run beyond its first, each of which ends in a way of its own.
    pub fn further_sites(self) -> u32 {
        self.first + 2
    }

    /// Handlers that have begun. A handler counts itself before it reads the control words. So
    /// after user space has changed those, it waits until `left` has caught up in both phases, and
    /// then knows that no handler still uses the old values.
    pub fn entered(self, phase: u8) -> u32 {
        self.first + 3 + u32::from(phase)
    }

    /// Handlers that have ended: with a hit, at their filter, or as a hidden site's.
    pub fn left(self, phase: u8) -> u32 {
        self.first + 5 + u32::from(phase)
    }

    /// The hits of handlers that use a rotating table, by the generation of the first such table.
    /// Other handlers' are in [`Books::counter`].
    pub fn hits(self, generation: u8) -> u32 {
        self.first + 7 + u32::from(generation)
    }

    pub(crate) fn end(self) -> u32 {
        self.first + 9
    }
}
