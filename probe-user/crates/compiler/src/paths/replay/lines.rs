//! Finds the lines that a call ran, by walking its function's code the way that its branches went.

use std::collections::BTreeMap;

use probe_common::path::Position;

use crate::paths::analysis::{Function, Transfer, Way, is_library_file};
use crate::places::{Route, Targets, statement_sites};

/// A place where a line starts.
struct Mark {
    position: Position,
    /// It counts only if another line has run since its own.
    is_repeat: bool,
    /// If lines were merged, the edges into the shared code, each with whether it means this line.
    edges: Vec<((u64, u64), bool)>,
}

/// The starts of a function's lines, by node. They are the sites of `FUNC:*`.
pub(crate) struct LineMarks(BTreeMap<usize, Vec<Mark>>);

impl LineMarks {
    pub(super) fn of(function: &Function, targets: &Targets) -> Self {
        let start = function.target.start();
        let own_file = start.scope.and_then(|scope| scope.declared_at()).map(|(file, _)| file);
        let is_shown = |file: &str| Some(file) == own_file || !is_library_file(file);
        let mut marks: BTreeMap<usize, Vec<Mark>> = BTreeMap::new();
        for (site, is_repeat) in statement_sites(&start, is_shown, targets) {
            let Some(node) = function.node_at(site.address()) else { continue };
            let edges = match &site.route {
                Route::Merged { skipped, seen } => {
                    let all = skipped
                        .iter()
                        .map(|edge| (edge, false))
                        .chain(seen.iter().map(|edge| (edge, true)));
                    all.map(|(edge, is_own)| ((edge.from.address, edge.to), is_own)).collect()
                }
                _ => Vec::new(),
            };
            marks.entry(node).or_default().push(Mark {
                position: site.position_in_source(targets),
                is_repeat,
                edges,
            });
        }
        Self(marks)
    }
}

/// A place in one call of a function.
pub(super) struct Walk<'a> {
    function: &'a Function,
    marks: &'a LineMarks,
    /// The node whose lines were given last. `None` after a gap.
    node: Option<usize>,
    /// Where control goes from there, if a probe has told.
    next: Option<usize>,
    /// Every edge that was taken, with how many came before it.
    taken: BTreeMap<(u64, u64), usize>,
    edges: usize,
    /// The next row may be of the present node too.
    stays: bool,
    last_line: Option<&'a Position>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(function: &'a Function, marks: &'a LineMarks) -> Self {
        Self {
            function,
            marks,
            node: None,
            next: Some(function.entry),
            taken: BTreeMap::new(),
            edges: 0,
            stays: false,
            last_line: None,
        }
    }

    pub(super) fn stay(&mut self) {
        self.stays = true;
    }

    pub(super) fn lose_place(&mut self) {
        (self.node, self.next) = (None, None);
    }

    /// The lines up to a node or, without one, to the function's end. `None` if control can't have
    /// come there without passing a probe, as after an exception or a gap.
    pub(super) fn lines_to(&mut self, goal: Option<usize>) -> Option<Vec<Position>> {
        let lines = self.walk(goal);
        (self.node, self.next) = (goal, None);
        lines
    }

    fn walk(&mut self, goal: Option<usize>) -> Option<Vec<Position>> {
        let (nodes, mut lines) = (&self.function.nodes, Vec::new());
        // A branch out of the function has two rows: one as a fork, and one as a call.
        let has_two_rows =
            std::mem::take(&mut self.stays) || goal.is_some_and(|it| nodes[it].is_tail_call());
        if has_two_rows && self.next.is_none() && goal.is_some() && self.node == goal {
            return Some(lines);
        }
        for _ in 0..=nodes.len() {
            let next = match (self.next.take(), self.node) {
                (Some(next), _) => next,
                (None, Some(node))
                    if goal.is_none()
                        && (nodes[node].is_tail_call()
                            || matches!(nodes[node].transfer, Transfer::Return)) =>
                {
                    return Some(lines);
                }
                (None, node) => self.only_way_from(node?)?,
            };
            if let Some(from) = self.node.replace(next) {
                self.edges += 1;
                self.taken.insert((nodes[from].address(), nodes[next].address()), self.edges);
            }
            for mark in self.marks.0.get(&next).into_iter().flatten() {
                if self.is_meant(mark)
                    && !(mark.is_repeat && self.last_line == Some(&mark.position))
                {
                    lines.push(mark.position.clone());
                    self.last_line = Some(&mark.position);
                }
            }
            if Some(next) == goal {
                return Some(lines);
            }
        }
        None
    }

    fn only_way_from(&self, node: usize) -> Option<usize> {
        let nodes = &self.function.nodes;
        let may_leave = matches!(nodes[node].transfer, Transfer::Branch(Way::Out(_)));
        let mut ways =
            nodes[node].successors.iter().copied().filter(|next| nodes[*next].reaches_exit);
        ways.next().filter(|_| !may_leave && !self.function.forks(node))
    }

    /// A merged line goes by the edge that was taken last.
    fn is_meant(&self, mark: &Mark) -> bool {
        let taken =
            mark.edges.iter().filter_map(|(edge, is_own)| Some((self.taken.get(edge)?, *is_own)));
        taken.max().is_none_or(|(_, is_own)| is_own)
    }

    /// Takes the way that the fork at the present node has recorded.
    pub(super) fn take(&mut self, node: usize, word: u64) {
        self.next = match &self.function.nodes[node].transfer {
            Transfer::Switch(_) => self.function.node_at(word),
            Transfer::Branch(Way::To(target)) if word != 0 => Some(*target),
            Transfer::Branch(Way::Out(_)) if word != 0 => None,
            _ => self.function.next(node),
        };
    }
}
