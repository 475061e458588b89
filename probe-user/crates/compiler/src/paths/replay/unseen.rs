//! Whether a call may have passed a step whose probe was refused.

use rustc_hash::FxHashSet;

use super::frames::{Frame, Happening};
use crate::paths::analysis::{Node, Transfer, Way};
use crate::paths::probes::{Explorer, Kind, ProbedNodes};

/// It may if such a step lies on a way from one of its events to the next that no probe would have seen.
pub(super) fn may_have_passed_refusal(explorer: &Explorer, frame: &Frame<'_>) -> bool {
    let opened = explorer.opened.get(&frame.function);
    let Some(opened) = opened.filter(|_| explorer.has_refusals(frame.function)) else {
        return false;
    };
    let (function, nodes, probed_nodes) =
        (&opened.function, &opened.function.nodes, &opened.probed_nodes);
    let mut starts = vec![function.entry];
    for happening in &frame.events {
        let (node, choice) = match happening {
            Happening::Step(node, row) => {
                (*node, (explorer.steps[row.site].kind == Kind::Fork).then_some(row.word))
            }
            Happening::Call(call) => (call.node, None),
            Happening::Gap => return true,
        };
        if probed_nodes.refused.contains(&node)
            || passes(nodes, starts, |at| at == node, probed_nodes)
        {
            return true;
        }
        starts = match (&nodes[node].transfer, choice) {
            (Transfer::Switch(_), Some(target)) => Vec::from_iter(function.node_at(target)),
            (Transfer::Branch(_), Some(0)) => Vec::from_iter(function.next(node)),
            (Transfer::Branch(Way::To(target)), Some(_)) => vec![*target],
            _ => nodes[node].successors.clone(),
        };
    }
    let is_exit =
        |at: usize| nodes[at].is_tail_call() || matches!(nodes[at].transfer, Transfer::Return);
    passes(nodes, starts, is_exit, probed_nodes)
}

/// Whether a way from one of `starts` to a goal passes a refused node, and no probed one.
fn passes(
    nodes: &[Node],
    starts: Vec<usize>,
    is_goal: impl Fn(usize) -> bool,
    ProbedNodes { probed, refused }: &ProbedNodes,
) -> bool {
    let mut pending = Vec::from_iter(starts.into_iter().map(|at| (at, false)));
    let mut seen = FxHashSet::default();
    while let Some((at, has_passed)) = pending.pop() {
        let has_passed = has_passed || refused.contains(&at);
        // Not all the cases of a `switch` are known.
        let is_lost = matches!(nodes[at].transfer, Transfer::Switch(_)) && !probed.contains(&at);
        if is_lost || (has_passed && is_goal(at)) {
            return true;
        }
        if !probed.contains(&at) && seen.insert((at, has_passed)) {
            pending.extend(nodes[at].successors.iter().map(|next| (*next, has_passed)));
        }
    }
    false
}
