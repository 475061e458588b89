//! Drops the second record of a hit.
//!
//! A thread that starts while the events of `-p` are being opened may inherit one, and get one of
//! its own too. Both then record each hit, one right after the other on the same CPU.

use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Duplicates {
    /// For each CPU and stream: the thread of the last hit, and the event that recorded it first.
    last: FxHashMap<(u32, usize), (u32, u64)>,
}

impl Duplicates {
    pub(super) fn is_one(&mut self, cpu: u32, stream: usize, tid: u32, event: u64) -> bool {
        let last = self.last.entry((cpu, stream)).or_insert((tid, event));
        if last.0 != tid {
            *last = (tid, event);
        }
        last.1 != event
    }

    /// After a fork or an exec, the id may be that of a thread with other events.
    pub(super) fn forget(&mut self, tid: u32) {
        self.last.retain(|_, last| last.0 != tid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_record_of_each_hit_is_kept() {
        let mut duplicates = Duplicates::default();
        let records = [(7, 1), (7, 2), (7, 2), (7, 1), (8, 2), (7, 2), (7, 1)];
        let dropped = records.map(|(tid, event)| duplicates.is_one(0, 0, tid, event));
        assert_eq!(dropped, [false, true, true, false, false, false, true]);
        duplicates.forget(7);
        assert!(!duplicates.is_one(0, 0, 7, 1));
    }
}
