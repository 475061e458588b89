//! The stacks that rows in the kernel refer to by id: those of open spans, and a script's `ustack`.
//! A copy of a user stack is too large to wait there, so it is sent and unwound at once.

use std::mem;
use std::rc::Rc;

use probe_common::record::Header;
use rustc_hash::{FxHashMap, FxHashSet};

use super::numbers::u64_at;
use crate::model::{Event, Stacks};

/// At least so many stacks come between two sweeps.
const SWEEP_GAP: usize = 1 << 16;

#[derive(Default)]
pub struct SentStacks {
    by_id: FxHashMap<u64, Rc<Stacks>>,
    distinct: FxHashSet<Rc<Stacks>>,
    /// The ids that no row had at the last sweep. Their records may still have been on their way.
    closed: Vec<u64>,
    swept_at: u64,
    kept_by_sweep: usize,
    /// The time of the newest record.
    latest: u64,
}

impl SentStacks {
    /// Takes the stacks out of `event`, which is the decoded `record`.
    pub fn keep(&mut self, record: &[u8], event: &mut Event<'_>) {
        let stacks = mem::take(&mut event.stacks);
        let shared = self.distinct.get(&stacks).cloned().unwrap_or_else(|| {
            let new = Rc::new(stacks);
            self.distinct.insert(Rc::clone(&new));
            new
        });
        self.by_id.extend(u64_at(record, Header::SIZE).map(|id| (id, shared)));
        self.latest = self.latest.max(event.time);
    }

    pub(super) fn get(&self, id: u64) -> Option<&Stacks> {
        self.by_id.get(&id).map(Rc::as_ref)
    }

    pub fn is_sweep_due(&self) -> bool {
        let in_rows = self.kept_by_sweep - self.closed.len();
        self.by_id.len() >= self.kept_by_sweep + SWEEP_GAP.max(in_rows)
            && self.latest > self.swept_at
    }

    /// Forgets the stacks whose ids were in use neither at the last sweep nor at this `time`.
    pub fn sweep(&mut self, open: impl Iterator<Item = u64>, time: u64) {
        let open = FxHashSet::from_iter(open);
        for id in self.closed.drain(..).filter(|id| !open.contains(id)) {
            self.by_id.remove(&id);
        }
        self.closed.extend(self.by_id.keys().filter(|id| !open.contains(id)));
        self.distinct.retain(|stacks| Rc::strong_count(stacks) > 1);
        (self.swept_at, self.kept_by_sweep) = (time, self.by_id.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_spans_stack_outlives_one_sweep() {
        let mut sent = SentStacks::default();
        for id in [1u64, 2] {
            let record = [&[0; Header::SIZE as usize][..], &id.to_le_bytes()].concat();
            sent.keep(&record, &mut Event::default());
        }
        assert_eq!(sent.distinct.len(), 1);
        sent.sweep([2].into_iter(), 10);
        assert!(sent.get(1).is_some());
        sent.sweep([2].into_iter(), 20);
        assert_eq!([1, 2].map(|id| sent.get(id).is_some()), [false, true]);
    }
}
