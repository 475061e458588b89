//! Which of the steps that one call was seen to take can have made its result.
//!
//! Two callees may fail with the same error number, so the number alone doesn't tell. The result is
//! traced back from the returns, through its copies, on every way that agrees with the steps.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::{Item, Kind, ResultFlow};
use crate::paths::analysis::function::{Transfer, Way};

/// A step that a probe has recorded.
#[derive(Clone, Copy)]
pub(crate) struct Passage {
    pub(crate) node: usize,
    /// Whether the condition held, if the node is a branch or a conditional move.
    pub(crate) is_taken: bool,
}

impl ResultFlow {
    /// Whether a branch or a conditional move picks one of several results that calls have given.
    pub(crate) fn selects(&self, node: usize) -> bool {
        let Some([(one, _), (other, _)]) = self.ways(node) else { return false };
        let calls_only_in = |own: &BTreeSet<Item>, rest: &BTreeSet<Item>| -> BTreeSet<_> {
            let slots = own.difference(rest).filter_map(Item::held);
            let origins = slots.flat_map(|slot| self.origins_before(node, slot));
            origins.filter(|(_, kind)| *kind == Kind::Call).collect()
        };
        let (first, second) = (calls_only_in(&one, &other), calls_only_in(&other, &one));
        !first.is_empty() && !second.is_empty() && first.union(&second).count() > 1
    }

    /// The positions of the steps that can have made the result. `steps` are the last ones before a
    /// return, and have each pass of a node that `is_probed`. `None` if no way agrees with them.
    pub(crate) fn sources(
        &self,
        steps: &[Passage],
        is_probed: impl Fn(usize) -> bool,
    ) -> Option<BTreeSet<usize>> {
        let (nodes, result) = (&self.function.nodes, self.verdict.slot?);
        let returns = (0..nodes.len()).filter(|it| matches!(nodes[*it].transfer, Transfer::Return));
        // Just before the node, the result is in the slot, and so many steps have been taken.
        let mut pending = Vec::from_iter(returns.map(|node| (node, result, steps.len())));
        let (mut sources, mut seen, mut has_way) = (BTreeSet::new(), FxHashSet::default(), false);
        while let Some((node, slot, count)) = pending.pop() {
            if !seen.insert((node, slot, count)) {
                continue;
            }
            has_way |= count == 0;
            for &from in &nodes[node].predecessors {
                let step = match count.checked_sub(1).map(|last| steps[last]) {
                    _ if !is_probed(from) => None,
                    Some(step) if step.node == from && self.leads_to(step, node) => Some(step),
                    _ => continue,
                };
                let count = count - usize::from(step.is_some());
                let is_conditional = nodes[from].operation.only_if.is_some();
                let has_written =
                    if is_conditional { step.map(|it| it.is_taken) } else { Some(true) };
                let written = self.written_by(from, slot).filter(|_| has_written != Some(false));
                match written {
                    Some(Item::Held(source)) => pending.push((from, source, count)),
                    Some(Item::Origin(..)) => {
                        has_way = true;
                        sources.extend(step.map(|_| count));
                    }
                    None => {}
                }
                if written.is_none() || has_written.is_none() {
                    pending.push((from, slot, count));
                }
            }
        }
        has_way.then_some(sources)
    }

    fn leads_to(&self, step: Passage, next: usize) -> bool {
        match self.function.nodes[step.node].transfer {
            Transfer::Branch(Way::To(target)) if step.is_taken => target == next,
            Transfer::Branch(_) => self.function.next(step.node) == Some(next),
            _ => true,
        }
    }
}
