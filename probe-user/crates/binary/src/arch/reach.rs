//! Which of several addresses control flow comes to first.

use std::cell::OnceCell;

use super::{Flow, Instruction};

/// A function's control-flow graph, kept for the many questions that its lines ask.
pub struct Reach {
    code: Vec<Instruction>,
    entry: Option<usize>,
    successors: Vec<Vec<usize>>,
    indirect_jumps: Vec<usize>,
    /// Those for marks of which none is a nop.
    orphans: OnceCell<Vec<usize>>,
}

impl Reach {
    /// `code` is sorted by address.
    pub fn of(code: Vec<Instruction>, entry: u64) -> Self {
        let (graph, all) = (Graph(&code), 0..code.len());
        Self {
            entry: graph.index(entry),
            successors: all.clone().map(|index| graph.successors(index).collect()).collect(),
            indirect_jumps: all.filter(|index| code[*index].flow == Flow::IndirectJump).collect(),
            orphans: OnceCell::new(),
            code,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.code.is_empty()
    }

    /// The marks that control can reach from the entry without passing another mark, in their
    /// order. Where the code tells nothing about them, that is all of them.
    ///
    /// A block that nothing leads to is taken as the target of any indirect jump or, if there is
    /// none, as reachable from the entry, as a landing pad is.
    pub fn first_reached(&self, marks: &[u64]) -> Vec<u64> {
        let graph = Graph(&self.code);
        let Some(entry) = self.entry else { return marks.to_vec() };
        let (is_mark, mut seen) = (self.flags(marks), self.flags(&[]));
        self.walk(vec![entry], &mut seen, &is_mark);
        let jumps = &self.indirect_jumps;
        if jumps.is_empty() || jumps.iter().any(|jump| seen[*jump] && !is_mark[*jump]) {
            let mut marked = marks.iter().filter_map(|mark| graph.index(*mark));
            let find = || graph.orphans(entry, &is_mark);
            let orphans = match marked.any(|index| self.code[index].is_nop) {
                true => find(),
                false => self.orphans.get_or_init(find).clone(),
            };
            self.walk(orphans, &mut seen, &is_mark);
        }
        let is_reached = |mark: &u64| graph.index(*mark).is_some_and(|index| seen[index]);
        let reached: Vec<u64> = marks.iter().copied().filter(is_reached).collect();
        if reached.is_empty() { marks.to_vec() } else { reached }
    }

    /// Whether control can come back to `address` without passing any of the marks.
    pub fn repeats_without(&self, address: u64, marks: &[u64]) -> bool {
        self.reaches_without(address, address, marks)
    }

    /// Whether control can go on from one address to another without coming to any of the marks.
    pub fn reaches_without(&self, from: u64, to: u64, marks: &[u64]) -> bool {
        let graph = Graph(&self.code);
        let Some((start, end)) =
            graph.index(from).zip(graph.index(to)).filter(|_| !marks.contains(&to))
        else {
            return false;
        };
        let mut seen = self.flags(&[]);
        self.walk(self.successors[start].clone(), &mut seen, &self.flags(marks));
        seen[end]
    }

    /// For each instruction, whether it is at one of these addresses.
    fn flags(&self, addresses: &[u64]) -> Vec<bool> {
        let mut flags = vec![false; self.code.len()];
        for index in addresses.iter().filter_map(|address| Graph(&self.code).index(*address)) {
            flags[index] = true;
        }
        flags
    }

    fn walk(&self, mut pending: Vec<usize>, seen: &mut [bool], stops: &[bool]) {
        while let Some(index) = pending.pop() {
            if !std::mem::replace(&mut seen[index], true) && !stops[index] {
                pending.extend_from_slice(&self.successors[index]);
            }
        }
    }
}

pub(super) struct Graph<'a>(pub(super) &'a [Instruction]);

impl Graph<'_> {
    pub(super) fn index(&self, address: u64) -> Option<usize> {
        self.0.binary_search_by_key(&address, |instruction| instruction.address).ok()
    }

    pub(super) fn successors(&self, index: usize) -> impl Iterator<Item = usize> {
        let own = self.0[index];
        let adjoins = |next: &Instruction| next.address == own.end();
        let next = (own.falls_through() && self.0.get(index + 1).is_some_and(adjoins))
            .then_some(index + 1);
        next.into_iter().chain(own.jump_target().and_then(|target| self.index(target)))
    }

    pub(super) fn walk(&self, from: usize, seen: &mut [bool], stops_at: impl Fn(usize) -> bool) {
        let mut pending = vec![from];
        while let Some(index) = pending.pop() {
            if !std::mem::replace(&mut seen[index], true) && !stops_at(index) {
                pending.extend(self.successors(index));
            }
        }
    }

    /// The starts of the blocks that no direct path from the entry, or from one another, leads to.
    pub(super) fn orphans(&self, entry: usize, is_mark: &[bool]) -> Vec<usize> {
        let len = self.0.len();
        let may_start = |index: &usize| !self.0[*index].is_nop || is_mark[*index];
        // Padding falls into the next block, but never runs, so it leads nowhere.
        let mut is_led_to = vec![false; len];
        for index in 0..len {
            if may_start(&index) || is_led_to[index] {
                self.successors(index).for_each(|next| is_led_to[next] = true);
            }
        }
        let mut seen = vec![false; len];
        self.walk(entry, &mut seen, |_| false);
        // The second round finds the loops that only their own ends lead to.
        let candidates = (0..len).filter(|index| !is_led_to[*index]).chain(0..len);
        let mut orphans = Vec::new();
        for index in candidates.filter(may_start) {
            if !seen[index] {
                orphans.push(index);
                self.walk(index, &mut seen, |_| false);
            }
        }
        orphans
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::MachineCode;

    fn decode(bytes: &[u8], address: u64) -> Vec<Instruction> {
        MachineCode::at(bytes, address).decode()
    }

    fn first_reached(code: &[Instruction], entry: u64, marks: &[u64]) -> Vec<u64> {
        Reach::of(code.to_vec(), entry).first_reached(marks)
    }

    /// In the code, `50` is an ordinary instruction and `90` a nop.
    fn first(code: &str, marks: &[u64]) -> Vec<u64> {
        first_reached(&decode(&hex::decode(code.replace(' ', "")).unwrap(), 0), 0, marks)
    }

    #[test]
    fn each_arm_has_its_own_first_mark() {
        assert_eq!(first("7403 50 50 c3 50 c3", &[2, 3, 5]), [2, 5]);
    }

    #[test]
    fn a_loop_repeats_unless_a_mark_is_in_it() {
        let code = Reach::of(decode(&[0x50, 0x50, 0x50, 0x75, 0xfc, 0xc3], 0), 0);
        assert!(code.repeats_without(1, &[0]));
        assert!(!code.repeats_without(1, &[2]));
        assert!(!code.repeats_without(0, &[]));
    }

    #[test]
    fn padding_is_no_way_in() {
        assert_eq!(first("50 eb02 90 90 50 c3", &[0, 5]), [0]);
    }

    #[test]
    fn an_indirect_jump_leads_to_the_blocks_that_nothing_else_does() {
        assert_eq!(first("50 ffe0 50 c3 90 50 c3", &[3, 6]), [3, 6]);
        assert_eq!(first("50 ffe0 50 c3 90 50 c3", &[0, 3, 6]), [0]);
        assert_eq!(first("ffe0 50 50 ebfc", &[2, 3]), [2]);
    }

    #[test]
    fn a_landing_pad_counts_as_reachable() {
        assert_eq!(first("50 c3 50 50 c3", &[0, 2, 3]), [0, 2]);
    }

    #[test]
    fn control_jumps_between_pieces_but_does_not_fall() {
        let code = [decode(&[0x74, 0x0e, 0x50], 0), decode(&[0x50, 0x50, 0xc3], 0x10)].concat();
        assert_eq!(first_reached(&code, 0, &[0x10, 0x11]), [0x10]);
        assert_eq!(first_reached(&code, 2, &[0, 0x11]), [0]);
    }

    #[test]
    fn marks_outside_the_code_are_better_than_none() {
        assert_eq!(first("c3", &[7]), [7]);
        assert_eq!(first("", &[7]), [7]);
    }
}
