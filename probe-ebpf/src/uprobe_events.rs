//! Packs uprobes into few events of tracefs, since each event is slow to close and is copied at
//! every fork.
//!
//! An event runs one program with one cookie for all its probes. So the program holds the code of
//! several handlers, and tells the probes apart by their offset in the page, which ASLR leaves alone.

use std::collections::HashMap;

use probe_common::arch::SMALLEST_PAGE;
use probe_common::plan::{Handler, Trigger};

/// Splits the items, in their order, into batches that each fit in a program.
pub(crate) fn batches<T>(items: Vec<T>, weight: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
    let mut batches: Vec<Vec<T>> = Vec::new();
    let mut total: usize = 0;
    for item in items {
        let weight = weight(&item);
        total = total.saturating_add(weight);
        match batches.last_mut().filter(|_| total <= Handler::MOST_WEIGHT) {
            Some(batch) => batch.push(item),
            None => {
                batches.push(vec![item]);
                total = weight;
            }
        }
    }
    batches
}

pub(crate) fn page_offset(trigger: &Trigger) -> u32 {
    trigger.user_code().map_or(0, |(code, _)| (code.offset % SMALLEST_PAGE) as u32)
}

/// Numbers the events of one program.
#[derive(Default)]
pub(crate) struct Numbering(HashMap<(u64, Option<(u64, u64)>), u32>);

impl Numbering {
    /// The first event that has no probe at this offset in a page yet.
    pub(crate) fn by_page_offset(&mut self, trigger: &Trigger) -> u32 {
        self.next((page_offset(trigger).into(), None))
    }

    /// The first event that has no probe on this instruction yet. That is enough for a program
    /// that need not tell its probes apart.
    pub(crate) fn by_instruction(&mut self, trigger: &Trigger) -> u32 {
        let code = trigger.user_code().map(|(code, _)| code);
        self.next((code.map_or(0, |code| code.offset), code.map(|code| code.identity)))
    }

    fn next(&mut self, key: (u64, Option<(u64, u64)>)) -> u32 {
        *self.0.entry(key).and_modify(|event| *event += 1).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_item_stands_alone() {
        let half = Handler::MOST_WEIGHT / 2;
        let weights = vec![half, half, 1, usize::MAX, 1, 2];
        let expected = [vec![half, half], vec![1], vec![usize::MAX], vec![1, 2]];
        assert_eq!(batches(weights, |weight| *weight), expected);
    }
}
