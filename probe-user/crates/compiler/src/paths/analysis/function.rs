//! A function's control-flow graph, with a node for each instruction.

use std::hash::{Hash, Hasher};

use probe_binary::arch::Operation;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::symbols::source_name;
use probe_common::plan::Expr;

use crate::places::CodeSpot;

/// The first instruction of a function.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) binary: &'static Binary,
    pub(crate) address: u64,
}

#[derive(Clone)]
pub(crate) enum Callee {
    /// It has the name that it is imported by, if it is in another file.
    Known(Target, Option<&'static str>),
    /// Its code can't be told beforehand, as that of an IFUNC, or of a library that isn't found.
    Named(&'static str),
    /// The expression gives its address, just before the call.
    Pointer(Expr),
    Unknown,
}

/// Where a jump leads: to a node, or out of the function as a tail call.
#[derive(Clone)]
pub(crate) enum Way {
    To(usize),
    Out(Callee),
}

#[derive(Clone)]
pub(crate) enum Transfer {
    Next,
    Call(Callee),
    Jump(Way),
    Branch(Way),
    /// A jump through a table. The expression gives its target.
    Switch(Expr),
    Return,
    /// A trap, or a call that never returns.
    Stop,
}

pub(crate) struct Node {
    pub(crate) operation: Operation,
    pub(crate) transfer: Transfer,
    pub(crate) successors: Vec<usize>,
    pub(crate) predecessors: Vec<usize>,
    /// The function can still return once control is here. What only leads to a panic needs no probe.
    pub(crate) reaches_exit: bool,
}

pub(crate) struct Function {
    pub(crate) target: Target,
    /// By address.
    pub(crate) nodes: Vec<Node>,
    pub(crate) entry: usize,
    pub(crate) is_go: bool,
}

impl Target {
    /// A module can be opened more than once, so a binary goes by its name.
    fn identity(&self) -> (&str, u64) {
        (&self.binary.name, self.address)
    }

    /// The out-of-line function that a place is in.
    pub(crate) fn around(code: &CodeSpot) -> Self {
        Self { binary: code.binary, address: code.function_address() }
    }

    pub(crate) fn is_go(self) -> bool {
        self.binary.is_go_at(self.address)
    }

    /// The place at which the function's parameters are read.
    pub(crate) fn start(self) -> CodeSpot {
        let spot = CodeSpot::at(self.binary, self.address);
        spot.function_start().filter(|start| start.address() == self.address).unwrap_or(spot)
    }
}

impl PartialEq for Target {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Target {}

impl Hash for Target {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl Node {
    pub(crate) fn address(&self) -> u64 {
        self.operation.instruction.address
    }

    /// What it calls, by a call or a tail call.
    pub(crate) fn callee(&self) -> Option<&Callee> {
        match &self.transfer {
            Transfer::Call(callee)
            | Transfer::Jump(Way::Out(callee))
            | Transfer::Branch(Way::Out(callee)) => Some(callee),
            _ => None,
        }
    }

    pub(crate) fn is_tail_call(&self) -> bool {
        self.callee().is_some() && !matches!(self.transfer, Transfer::Call(_))
    }
}

impl Function {
    /// `code` is sorted by address. `None` if no instruction starts at the target.
    pub(crate) fn new(target: Target, code: Vec<(Operation, Transfer)>) -> Option<Self> {
        let node = |(operation, transfer)| Node {
            operation,
            transfer,
            successors: Vec::new(),
            predecessors: Vec::new(),
            reaches_exit: false,
        };
        let nodes = code.into_iter().map(node).collect();
        let mut function = Self { target, nodes, entry: 0, is_go: target.is_go() };
        function.entry = function.node_at(target.address)?;
        function.link();
        function.find_exits();
        Some(function)
    }

    pub(crate) fn node_at(&self, address: u64) -> Option<usize> {
        self.nodes.binary_search_by_key(&address, Node::address).ok()
    }

    /// The node that control falls into, if one adjoins.
    pub(crate) fn next(&self, node: usize) -> Option<usize> {
        let end = self.nodes[node].operation.instruction.end();
        self.nodes.get(node + 1).is_some_and(|next| next.address() == end).then_some(node + 1)
    }

    /// A node as a symbol and an offset.
    pub(crate) fn instruction_name(&self, node: usize) -> String {
        let address = self.nodes[node].address();
        match self.target.binary.function_symbol(address) {
            Some(symbol) => format!("{}+{:#x}", source_name(symbol.name), address - symbol.address),
            None => format!("{address:#x}"),
        }
    }

    pub(crate) fn only_predecessor(&self, node: usize) -> Option<usize> {
        if let [only] = self.nodes[node].predecessors[..] { Some(only) } else { None }
    }

    /// Whether a probe is needed to tell which way a branch went.
    pub(crate) fn forks(&self, node: usize) -> bool {
        let Node { transfer, successors, .. } = &self.nodes[node];
        let ways = successors.iter().filter(|next| self.nodes[**next].reaches_exit).count();
        match transfer {
            Transfer::Branch(Way::To(_)) => ways == 2,
            Transfer::Switch(_) => true,
            _ => false,
        }
    }

    fn link(&mut self) {
        let all = 0..self.nodes.len();
        let direct = |function: &Self, node: usize| match &function.nodes[node].transfer {
            Transfer::Next | Transfer::Call(_) | Transfer::Branch(Way::Out(_)) => {
                [function.next(node), None]
            }
            Transfer::Branch(Way::To(target)) => [function.next(node), Some(*target)],
            Transfer::Jump(Way::To(target)) => [None, Some(*target)],
            _ => [None, None],
        };
        // Padding falls into the next block, but never runs.
        let is_padding = |function: &Self, node: usize| {
            let Node { operation, predecessors, .. } = &function.nodes[node];
            operation.instruction.is_nop && predecessors.is_empty() && node != function.entry
        };
        for nops in [false, true] {
            for node in all.clone() {
                if self.nodes[node].operation.instruction.is_nop == nops && !is_padding(self, node)
                {
                    direct(self, node)
                        .into_iter()
                        .flatten()
                        .for_each(|next| self.connect(node, next));
                }
            }
        }
        // The cases of a `switch` are the blocks that nothing else leads to.
        let is_case = |node: &usize| {
            self.nodes[*node].predecessors.is_empty()
                && *node != self.entry
                && !is_padding(self, *node)
        };
        let cases = Vec::from_iter(all.clone().filter(is_case));
        for node in all {
            if matches!(self.nodes[node].transfer, Transfer::Switch(_)) {
                cases.iter().for_each(|case| self.connect(node, *case));
            }
        }
    }

    fn connect(&mut self, from: usize, to: usize) {
        self.nodes[from].successors.push(to);
        self.nodes[to].predecessors.push(from);
    }

    fn find_exits(&mut self) {
        let is_exit = |node: &usize| {
            let node = &self.nodes[*node];
            node.is_tail_call() || matches!(node.transfer, Transfer::Return | Transfer::Switch(_))
        };
        let mut pending = Vec::from_iter((0..self.nodes.len()).filter(is_exit));
        while let Some(node) = pending.pop() {
            let node = &mut self.nodes[node];
            if !std::mem::replace(&mut node.reaches_exit, true) {
                pending.extend(&node.predecessors);
            }
        }
    }
}
