//! Where the probes of one binary stand, as they are moved one by one.
//!
//! A thread must run the handlers in the same order as before. So a probe never moves past another,
//! unless that has moved to the same place. Handlers that meet there share one trap.

use std::collections::{BTreeMap, BTreeSet};

use probe_common::ordered::OrderedSet;
use probe_common::plan::{Handler, HandlerId, Node, Side, Site, Stmt};

use super::candidates::{Candidate, Neighbourhood};
use crate::installer::shifted_exactly;
use crate::places::user_code;

/// What a probe may move across.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Leeway {
    /// It stays where it is.
    Pinned,
    /// Only instructions that touch nothing but registers and the stack.
    Private,
    /// Stores to globals too, since the order of its hits among threads doesn't show.
    Unordered,
    /// Accesses through pointers too, since a hit that a fault prevents is shown as missing.
    Tolerant,
}

/// When a handler runs among those at one instruction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Turn {
    /// It is for the return of the call before this place.
    Returned,
    /// It is for the instruction at this address, which is the probed one or comes before it.
    At(u64),
    /// It is for a return that comes after this place.
    Returning,
}

#[derive(Clone)]
pub(super) struct Probe {
    pub(super) site: Site,
    pub(super) leeway: Leeway,
    /// The instruction that the site was made for.
    pub(super) origin: u64,
    pub(super) turn: Turn,
}

pub(super) struct Arrangement<'a> {
    pub(super) code: Neighbourhood,
    pub(super) handlers: &'a mut OrderedSet<Handler>,
    /// By the address where they stand now.
    pub(super) probes: BTreeMap<u64, Vec<Probe>>,
    /// The instructions that the probes of earlier plans stand on or have moved across.
    pub(super) reserved: &'a BTreeSet<u64>,
    /// Those that the moves so far have left or crossed.
    pub(super) crossed: BTreeSet<u64>,
}

impl Arrangement<'_> {
    pub(super) fn stepped(&self) -> Vec<u64> {
        self.probes.keys().copied().filter(|it| !self.code.at(*it).is_emulated()).collect()
    }

    /// The last go first, which clears the way for those before them.
    pub(super) fn move_forward(&mut self) {
        for address in self.stepped().into_iter().rev() {
            if self.can_move(address) {
                let later = self.code.later(address);
                self.try_move(&[address], later.as_slice(), None);
            }
        }
    }

    pub(super) fn move_returns_back(&mut self) {
        for address in self.stepped() {
            if self.can_move(address) {
                let earlier = self.code.earlier(address).unwrap_or_default();
                self.try_move(&[address], &earlier, Some(Turn::Returning));
            }
        }
    }

    /// A probe after a call sees all the function's returns, so they must have the same sites.
    pub(super) fn move_returns_to_callers(&mut self, entry: u64, exits: &[u64]) {
        let sites = |exit: &u64| {
            let probes = self.probes.get(exit).into_iter().flatten();
            Vec::from_iter(probes.map(|it| (it.site.owner, it.site.handler, &it.site.constants)))
        };
        let is_alike = |exit: &u64| {
            self.can_move(*exit)
                && !self.code.at(*exit).is_emulated()
                && sites(exit) == sites(&exits[0])
        };
        if !exits.is_empty() && exits.iter().all(is_alike) {
            let after_calls = self.code.after_calls(entry).unwrap_or_default();
            self.try_move(exits, &after_calls, Some(Turn::Returned));
        }
    }

    pub(super) fn can_move_back(&self, exit: u64) -> bool {
        let is_equivalent = |it: &Candidate| self.copies(exit, it, Some(Turn::Returning)).is_some();
        self.code.earlier(exit).is_some_and(|earlier| earlier.iter().all(is_equivalent))
    }

    pub(super) fn can_move(&self, address: u64) -> bool {
        let probes = self.probes.get(&address);
        probes.is_some_and(|probes| probes.iter().all(|it| it.leeway != Leeway::Pinned))
    }

    /// Puts copies of the probes at the first of `origins` on all the candidates, and takes away
    /// those at all the origins. It does nothing unless each copy is equivalent.
    pub(super) fn try_move(&mut self, origins: &[u64], to: &[Candidate], turn: Option<Turn>) {
        let copies = to.iter().map(|candidate| self.copies(origins[0], candidate, turn));
        let Some(copies) = copies.collect::<Option<Vec<_>>>().filter(|_| !to.is_empty()) else {
            return;
        };
        origins.iter().for_each(|origin| _ = self.probes.remove(origin));
        self.crossed.extend(origins.iter().chain(to.iter().flat_map(|it| &it.passed)));
        for (candidate, copies) in to.iter().zip(copies) {
            for (mut probe, handler) in copies {
                probe.site.handler = HandlerId::new(self.handlers.insert_full(handler).0);
                probe.turn = turn.unwrap_or(probe.turn);
                self.probes.entry(candidate.address).or_default().push(probe);
            }
        }
    }

    fn copies(
        &self,
        origin: u64,
        candidate: &Candidate,
        turn: Option<Turn>,
    ) -> Option<Vec<(Probe, Handler)>> {
        let Candidate { address, passed, .. } = candidate;
        let is_taken = |at: &u64| {
            let is_own = *at == *address || (*at == origin && turn.is_none());
            self.reserved.contains(at) || (!is_own && self.probes.contains_key(at))
        };
        (!passed.iter().chain([address]).any(is_taken)).then_some(())?;
        user_code(self.code.binary, *address).ok()?;
        let needed = match candidate {
            Candidate { may_fault: true, .. } => Leeway::Tolerant,
            Candidate { writes_shared: true, .. } => Leeway::Unordered,
            _ => Leeway::Private,
        };
        let handler = |probe: &Probe| &self.handlers[probe.site.handler.index()];
        let (own, others) = (self.probes.get(&origin)?, self.probes.get(address));
        let weights = own.iter().chain(others.into_iter().flatten()).map(|it| handler(it).weight());
        let fits = weights.fold(0, usize::saturating_add) <= Handler::MOST_WEIGHT;
        (others.is_none() || fits).then_some(())?;
        let copy = |probe: &Probe| {
            let keeps_stack = !walks_frames(handler(probe)) || self.keeps_frames(origin, candidate);
            (probe.leeway >= needed && keeps_stack).then_some(())?;
            Some((probe.clone(), shifted_exactly(handler(probe), &candidate.shifts)?))
        };
        own.iter().map(copy).collect()
    }

    /// Whether the kernel's walk by frame pointers finds the same callers at both places. Where the
    /// code looks like a function's start, it adds the word at the stack pointer.
    fn keeps_frames(&self, origin: u64, candidate: &Candidate) -> bool {
        let arch = self.code.binary.arch();
        let keeps = |register| candidate.shifts.iter().all(|shift| shift.keeps(register));
        let is_entry = |address| self.code.at(address).looks_like_entry();
        keeps(arch.frame_pointer())
            && is_entry(origin) == is_entry(candidate.address)
            && (!is_entry(origin) || keeps(arch.stack_pointer()))
    }
}

fn walks_frames(handler: &Handler) -> bool {
    handler.any(|node| matches!(node, Node::Stmt(Stmt::Stack { side: Side::User, .. })))
}
