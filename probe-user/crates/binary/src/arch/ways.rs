//! The ways that lead to an instruction: a function's control-flow graph, read backwards.

use std::collections::BTreeSet;

use probe_common::plan::Expr;

use super::reach::Graph;
use super::{Flow, Instruction};

/// A step of control from one instruction to another.
#[derive(Clone, Copy, PartialEq)]
pub struct Edge {
    pub from: Instruction,
    pub to: u64,
}

impl Edge {
    /// At `from`: 1 if control is about to take this step, else 0.
    pub fn is_taken(&self) -> Expr {
        match self.from.flow {
            Flow::Branch { target, .. } if target != self.to => self.from.is_taken().is_zero(),
            _ => self.from.is_taken(),
        }
    }
}

/// The nearest place before an instruction where several ways meet.
#[derive(Default)]
pub struct Join {
    /// The instructions from there to the one that was asked for. There is no other way to it.
    pub path: Vec<u64>,
    pub edges: Vec<Edge>,
}

pub struct Ways {
    code: Vec<Instruction>,
    predecessors: Vec<Vec<usize>>,
}

impl Ways {
    /// `code` is sorted by address.
    pub fn of(code: Vec<Instruction>) -> Self {
        let mut predecessors = vec![Vec::new(); code.len()];
        // Padding falls into the next block, but never runs.
        for nops in [false, true] {
            for index in (0..code.len()).filter(|index| code[*index].is_nop == nops) {
                if !nops || !predecessors[index].is_empty() {
                    Graph(&code).successors(index).for_each(|next| predecessors[next].push(index));
                }
            }
        }
        Self { code, predecessors }
    }

    pub fn join_before(&self, address: u64) -> Join {
        let Some(mut index) = Graph(&self.code).index(address) else { return Join::default() };
        let mut path = vec![address];
        while let [only] = self.predecessors[index][..]
            && path.len() <= self.code.len()
        {
            index = only;
            path.push(self.code[index].address);
        }
        path.reverse();
        let edge = |from: &usize| Edge { from: self.code[*from], to: self.code[index].address };
        Join { path, edges: self.predecessors[index].iter().map(edge).collect() }
    }

    /// The marks that control can pass last before it takes an edge.
    pub fn last_before(&self, edge: &Edge, is_mark: impl Fn(u64) -> bool) -> Vec<u64> {
        let mut pending = Vec::from_iter(Graph(&self.code).index(edge.from.address));
        let (mut seen, mut marks) = (BTreeSet::new(), Vec::new());
        while let Some(index) = pending.pop() {
            match self.code[index].address {
                _ if !seen.insert(index) => {}
                address if is_mark(address) => marks.push(address),
                _ => pending.extend(&self.predecessors[index]),
            }
        }
        marks
    }

    /// The instructions that direct paths lead to from an address, itself included.
    pub fn reached_from(&self, address: u64) -> impl Iterator<Item = u64> {
        let (graph, mut seen) = (Graph(&self.code), vec![false; self.code.len()]);
        if let Some(start) = graph.index(address) {
            graph.walk(start, &mut seen, |_| false);
        }
        self.code.iter().zip(seen).filter(|(_, seen)| *seen).map(|(one, _)| one.address)
    }
}
