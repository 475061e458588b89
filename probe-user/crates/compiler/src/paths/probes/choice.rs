//! Which steps of a function get a probe, for what was asked.

use std::collections::{BTreeMap, BTreeSet};

use probe_common::arch::Register;

use super::steps::Kind;
use crate::paths::analysis::{Function, Nesting, ResultFlow, Transfer};
use crate::places::CodeSpot;

/// What `--why` watches in one function.
#[derive(Default)]
pub(crate) struct Watched {
    /// The nodes that choose or compute a failure, each with the calls whose results it tests.
    pub(crate) deciders: BTreeMap<usize, BTreeSet<usize>>,
    /// The calls whose results are passed on.
    pub(crate) returned: BTreeSet<usize>,
    /// The branches and conditional moves that pick one of those results.
    selectors: BTreeSet<usize>,
    /// The helpers whose verdict a decider tests, such as `is_fatal(error)`, each with the calls
    /// whose results it gets.
    pub(crate) helpers: BTreeMap<usize, BTreeSet<usize>>,
    /// For a decider, the calls whose results are still tested after it has chosen to fail. Where only
    /// a tag tells a failure, as in Rust, the error that goes with the tag may be one of theirs.
    pub(crate) rivals: BTreeMap<usize, BTreeSet<usize>>,
}

/// What is known of the function that a node calls.
pub(super) struct CalleeFacts {
    pub(super) can_fail: bool,
    pub(super) arguments: &'static [Register],
}

impl Watched {
    pub(super) fn of(
        function: &Function,
        flow: &ResultFlow,
        callee: &mut dyn FnMut(usize) -> CalleeFacts,
    ) -> Self {
        let nodes = &function.nodes;
        let live = || (0..nodes.len()).filter(|node| nodes[*node].reaches_exit);
        let decides = |node: &usize| {
            matches!(nodes[*node].transfer, Transfer::Switch(_))
                || flow.decision(*node).iter().any(Option::is_some)
        };
        let line = |node: usize| {
            Nesting::of(CodeSpot::at(function.target.binary, nodes[node].address())).line()
        };
        let calls = Vec::from_iter(
            live()
                .filter(|node| matches!(nodes[*node].transfer, Transfer::Call(_)))
                .map(|node| (node, line(node))),
        );
        let (mut deciders, mut helpers) = (BTreeMap::new(), BTreeMap::new());
        for node in live().filter(decides).chain(flow.computations()) {
            let (mut tested, own_line) = (flow.tested_calls(node), line(node));
            for helper in tested.clone() {
                let mut given = flow.calls_passed_to(helper, callee(helper).arguments);
                given.retain(|call| callee(*call).can_fail);
                helpers.extend((!given.is_empty()).then_some((helper, given)));
            }
            // Unoptimised code hands a result through other calls, as Rust's `?` does. A call that
            // has a branch of its own is another part of the line's condition.
            tested.extend(
                calls
                    .iter()
                    .filter(|(_, line)| line.is_some() && *line == own_line)
                    .map(|(call, _)| *call)
                    .filter(|call| flow.test_of(*call).is_none()),
            );
            tested.retain(|call| helpers.contains_key(call) || callee(*call).can_fail);
            deciders.insert(node, tested);
        }
        let (mut rivals, mut tested_by) = (BTreeMap::new(), BTreeMap::new());
        for node in deciders.keys().filter(|_| !function.is_go && !flow.verdict.has_numbers()) {
            let mut calls = BTreeSet::new();
            for branch in flow.branches_after_doom(*node) {
                calls
                    .extend(&*tested_by.entry(branch).or_insert_with(|| flow.tested_calls(branch)));
            }
            calls.retain(|call| callee(*call).can_fail);
            rivals.insert(*node, calls);
        }
        let selectors = live().filter(|node| flow.selects(*node)).collect();
        Self { deciders, returned: flow.returned_calls().collect(), selectors, helpers, rivals }
    }

    pub(super) fn tested(&self) -> impl Iterator<Item = usize> {
        [&self.deciders, &self.helpers, &self.rivals]
            .into_iter()
            .flat_map(BTreeMap::values)
            .flatten()
            .copied()
    }

    pub(crate) fn steps(&self, function: &Function) -> Vec<(usize, Kind)> {
        let decider = |node: &usize| {
            let node_there = &function.nodes[*node];
            let forks = matches!(node_there.transfer, Transfer::Branch(_) | Transfer::Switch(_))
                || node_there.operation.only_if.is_some();
            (*node, if forks { Kind::Fork } else { Kind::Computation })
        };
        let calls = self.returned.iter().copied().chain(self.tested());
        self.deciders
            .keys()
            .chain(&self.selectors)
            .map(decider)
            .chain(calls.flat_map(|call| of_call(function, call)))
            .collect()
    }
}

fn of_call(function: &Function, node: usize) -> impl Iterator<Item = (usize, Kind)> {
    let back = (!function.nodes[node].is_tail_call()).then_some((node, Kind::Back));
    [(node, Kind::Call)].into_iter().chain(back)
}

pub(super) fn for_calls(function: &Function) -> impl Iterator<Item = (usize, Kind)> {
    let calls = function
        .nodes
        .iter()
        .enumerate()
        .filter(|(_, it)| it.reaches_exit && it.callee().is_some());
    calls.flat_map(|(node, _)| of_call(function, node))
}

/// No branch leads to a landing pad, so only a probe of its own tells that the walk goes on there.
pub(super) fn for_landings(function: &Function) -> impl Iterator<Item = (usize, Kind)> {
    let (nodes, target) = (&function.nodes, function.target);
    let catches = function.is_go || target.binary.frames().has_landing_pads(target.address);
    let is_landing = move |node: &usize| {
        let own = &nodes[*node];
        let has_no_way_in = own
            .predecessors
            .iter()
            .all(|from| matches!(nodes[*from].transfer, Transfer::Switch(_)));
        catches && own.reaches_exit && has_no_way_in && *node != function.entry
    };
    (0..nodes.len()).filter(is_landing).map(|node| (node, Kind::Landing))
}

/// A branch out of the function is a call that may not be made.
pub(super) fn for_lines(function: &Function) -> impl Iterator<Item = (usize, Kind)> {
    function.nodes.iter().enumerate().filter_map(|(node, it)| match it.transfer {
        Transfer::Branch(_) if it.is_tail_call() => Some((node, Kind::Fork)),
        _ => function.forks(node).then_some((node, Kind::Fork)),
    })
}

pub(super) fn for_exits(function: &Function) -> impl Iterator<Item = (usize, Kind)> {
    let returns =
        function.nodes.iter().enumerate().filter(|(_, it)| matches!(it.transfer, Transfer::Return));
    returns.map(|(node, _)| (node, Kind::Exit))
}
