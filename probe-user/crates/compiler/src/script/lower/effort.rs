//! Counts the work of one round of lowering, so that no script takes much time or memory.
//!
//! The limits of the syntax don't bound that: a few words can make thousands of the plan's nodes,
//! and a probe is lowered anew at each of its sites.

use probe_common::plan::Stmt;
use probe_common::record::Slot;
use probe_host::error::{Error, Result};

use crate::lang::limits::{MAX_STEPS, MAX_STEPS_AT_ALL_SITES};

#[derive(Default)]
pub(super) struct Effort {
    /// The steps of the earlier probes, at one site of each and at all of them.
    earlier: u64,
    earlier_at_all_sites: u64,
    /// Of the present probe: its sites, the steps at the costliest so far, and at this one.
    sites: u64,
    costliest: u64,
    here: u64,
}

impl Effort {
    pub(super) fn begin_probe(&mut self, sites: usize) {
        let (earlier, earlier_at_all_sites) = self.totals();
        *self = Self { earlier, earlier_at_all_sites, sites: sites as u64, costliest: 0, here: 0 };
    }

    pub(super) fn begin_site(&mut self) {
        self.here = 0;
    }

    pub(super) fn spend(&mut self, steps: usize) -> Result<()> {
        self.here += steps as u64;
        self.costliest = self.costliest.max(self.here);
        self.check()
    }

    /// The first site stands for all the others, so that a refusal comes at once.
    pub(super) fn check(&self) -> Result<()> {
        match self.totals() {
            (steps, _) if steps > MAX_STEPS => {
                let message = format!("the script takes more than {MAX_STEPS} steps to compile");
                Err(Error::request(message).hint("write a loop in place of repeated code"))
            }
            (_, steps) if steps > MAX_STEPS_AT_ALL_SITES => Err(Error::request(format!(
                "the script takes more than {MAX_STEPS_AT_ALL_SITES} steps to compile for all its sites"
            ))
            .hint("narrow the points, or shorten their action")),
            _ => Ok(()),
        }
    }

    fn totals(&self) -> (u64, u64) {
        (self.earlier + self.costliest, self.earlier_at_all_sites + self.costliest * self.sites)
    }
}

pub(super) fn of_statements(body: &[Stmt]) -> usize {
    body.iter().map(Stmt::node_count).sum()
}

pub(super) fn of_slot(slot: &Slot) -> usize {
    1 + slot.inner_slots().map(of_slot).sum::<usize>()
}
