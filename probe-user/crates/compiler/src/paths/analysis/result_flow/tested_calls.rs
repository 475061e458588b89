//! The calls whose results go into a condition, or into the arguments of another call.

use std::collections::BTreeSet;

use probe_binary::arch::{Address, Holder};
use probe_common::arch::Register;

use super::{Kind, NEARBY, ResultFlow};
use crate::paths::analysis::function::Transfer;
use crate::paths::analysis::slots::Slot;

/// Through how many computations a value is traced back.
const COMPUTATIONS: usize = 3;

impl ResultFlow {
    /// The calls whose results a node tests or computes with, or the memory behind those results.
    pub(crate) fn tested_calls(&self, node: usize) -> BTreeSet<usize> {
        self.calls_behind(self.inputs_of(node, true), true)
    }

    /// Those of them whose results it only reads through.
    pub(crate) fn dereferenced_calls(&self, node: usize) -> BTreeSet<usize> {
        &self.tested_calls(node) - &self.calls_behind(self.inputs_of(node, false), false)
    }

    /// The calls whose results another call gets in these registers.
    pub(crate) fn calls_passed_to(&self, call: usize, registers: &[Register]) -> BTreeSet<usize> {
        let inputs = registers.iter().map(|it| (call, Slot::of_register(*it)));
        self.calls_behind(inputs.collect(), true)
    }

    /// The branches that can follow once a node has chosen a failure.
    pub(crate) fn branches_after_doom(&self, node: usize) -> Vec<usize> {
        let nodes = &self.function.nodes;
        let ways = self.ways(node).into_iter().flatten().zip(self.decision(node));
        let mut pending = Vec::from_iter(ways.filter_map(|((_, next), doom)| {
            next.filter(|_| doom.is_some_and(|doom| doom.is_decisive))
        }));
        let mut seen = BTreeSet::new();
        while let Some(next) = pending.pop() {
            if seen.insert(next) {
                pending.extend(&nodes[next].successors);
            }
        }
        seen.into_iter().filter(|it| self.function.forks(*it)).collect()
    }

    /// The slots that a node depends on, each with the node that reads it. `with_pointers`, a pointer
    /// stands for the memory that it leads to.
    fn inputs_of(&self, node: usize, with_pointers: bool) -> Vec<(usize, Slot)> {
        self.comparisons(node)
            .into_iter()
            .flat_map(|reader| self.read_by(reader, with_pointers))
            .collect()
    }

    /// Where ways meet at a branch, each may have set the flags by a comparison of its own.
    fn comparisons(&self, node: usize) -> Vec<usize> {
        let (nodes, only) = (&self.function.nodes, self.comparison(node));
        if only != node || !nodes[node].operation.reads_flags {
            return vec![only];
        }
        let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
        let mut pending = nodes[node].predecessors.clone();
        while let Some(at) = pending.pop().filter(|_| seen.len() < NEARBY) {
            match (seen.insert(at), nodes[at].operation.sets_flags) {
                (true, true) => found.push(at),
                (true, false) => pending.extend(&nodes[at].predecessors),
                (false, _) => {}
            }
        }
        if found.is_empty() { vec![node] } else { found }
    }

    /// The branch that tests a call's result right after it.
    pub(crate) fn test_of(&self, call: usize) -> Option<usize> {
        let after = std::iter::successors(Some(call), |node| self.function.next(*node));
        let branch = after.take(NEARBY).find(|node| self.function.forks(*node))?;
        self.tested_calls(branch).contains(&call).then_some(branch)
    }

    fn read_by(&self, reader: usize, with_pointers: bool) -> Vec<(usize, Slot)> {
        let slot = |input: &Holder| match (self.slots.slot(reader, *input), input) {
            (None, Holder::Memory(Address::Based(base, _))) if with_pointers => {
                Some(Slot::of_register(*base))
            }
            (slot, _) => slot,
        };
        let inputs = &self.function.nodes[reader].operation.inputs;
        inputs.iter().filter_map(slot).map(|slot| (reader, slot)).collect()
    }

    fn calls_behind(&self, mut inputs: Vec<(usize, Slot)>, with_pointers: bool) -> BTreeSet<usize> {
        let mut calls = BTreeSet::new();
        for _ in 0..COMPUTATIONS {
            let mut computations = BTreeSet::new();
            for (at, kind) in inputs.iter().flat_map(|(at, slot)| self.origins_before(*at, *slot)) {
                // The entry is the origin of the function's own arguments, even if it is a call.
                let is_call = matches!(self.function.nodes[at].transfer, Transfer::Call(_));
                match kind {
                    Kind::Call => _ = calls.insert(at),
                    Kind::Given if is_call && at != self.function.entry => _ = calls.insert(at),
                    Kind::Computed => _ = computations.insert(at),
                    _ => {}
                }
            }
            inputs = computations
                .iter()
                .take(NEARBY)
                .flat_map(|at| self.inputs_of(*at, with_pointers))
                .collect();
        }
        calls
    }
}
