//! The instructions at which a call of a program's function is seen to end.
//!
//! The kernel's return probe rewrites the return address. That kills whatever walks, moves or
//! switches the stack, so returns are probed where they happen:
//!
//! - at the function's own return instructions;
//! - after a tail call, at the return addresses of its callers, if all of those are known;
//! - otherwise also at the return instructions of the functions that it jumps to.

use probe_binary::arch::Instruction;
use probe_binary::arch::linking::STUB_PREFIX;
use probe_binary::debuginfo::binary::Binary;
use probe_common::plan::Expr;

use super::Targets;
use super::callers::{CallSite, Callers, ReturnAddress, indirect_calls};
use super::tail_calls::{Follow, walk};

/// With at most this many callers, their return addresses are probed even if there is another way.
const FEW_CALLS: usize = 64;
/// A function that is called through a pointer and leaves through one can return after any indirect
/// call. Probing those slows them all, so it is done only in a binary with no more than these.
const MOST_INDIRECT_CALLS: usize = 128;

/// A return instruction, or the jump to a return thunk.
#[derive(Clone)]
pub struct Return {
    pub binary: &'static Binary,
    pub address: u64,
    pub(crate) is_taken: Expr,
    /// It is in the probed function itself, and not in the target of a tail call.
    pub is_own: bool,
}

/// A tail call: the jump by which a call goes on in another function.
#[derive(Clone)]
pub struct TailCall {
    pub binary: &'static Binary,
    pub address: u64,
    pub(crate) is_taken: Expr,
    pub is_own: bool,
    pub lead: Lead,
    /// Its target is the start of the probed function.
    pub(crate) leads_back: bool,
}

/// Whether the returns of a tail call's target are probed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lead {
    Followed,
    /// They are probed, unless the loader binds the name to a file that we don't know of.
    ThroughGot,
    Unknown,
}

#[derive(Clone, Default)]
pub struct Exits {
    pub returns: Vec<Return>,
    pub(crate) tail_calls: Vec<TailCall>,
    /// The starts of the other functions whose returns are probed.
    pub(crate) arrivals: Vec<(&'static Binary, u64)>,
    pub return_addresses: Vec<ReturnAddress>,
    /// Every call comes back to one of `return_addresses`.
    pub has_all_callers: bool,
    /// The function's exits are unknown, so its entry is treated as a tail call to unknown code.
    pub(crate) is_opaque: bool,
    /// Other functions jump into the middle of this one, so their calls pass its exits too.
    pub is_shared: bool,
    /// A tail call leads to `fork`, so the call also returns in a child, which has no row for it.
    pub(crate) forks: bool,
}

impl Exits {
    /// `entry` is the function's first instruction.
    pub(super) fn of(binary: &'static Binary, entry: u64, targets: &Targets) -> Self {
        let own = walk(binary, entry, Follow::Nowhere).unwrap_or_else(Self::opaque);
        if !own.has_tail_calls() {
            return own;
        }
        let files = targets.linked_with(binary);
        let Callers { mut calls, are_all, is_reentered } = Callers::of(binary, entry, &files);
        let follow = |reach| walk(binary, entry, reach).filter(|_| !own.is_opaque);
        let has_few = calls.len() <= FEW_CALLS;
        // A tail call back to the start begins another call, which return addresses can't show.
        let are_all = are_all && !is_reentered;
        let in_file = follow(Follow::OwnFile);
        let forks = in_file.as_ref().is_some_and(|exits| exits.forks);
        let in_file =
            in_file.filter(|exits| !(exits.leaves_for_unknown_code() || are_all && has_few));
        // Return addresses are enough if all callers are known. They are preferred if they are few,
        // or if the tail calls can't be followed within this file.
        if are_all && in_file.is_none() {
            let by_callers = Self { forks, ..own.clone() }.with_callers(&calls, true);
            if by_callers.has_all_callers {
                return by_callers;
            }
        }
        let exits = in_file.or_else(|| follow(Follow::Files(&files))).unwrap_or(own);
        if exits.leaves_for_unknown_code() || exits.forks {
            calls.extend(indirect_calls(binary, MOST_INDIRECT_CALLS));
        } else if !has_few {
            // Every exit is probed, so the many return addresses would add only the returns of calls
            // that began before the run.
            calls.clear();
        }
        exits.with_callers(&calls, false)
    }

    /// The exits of a function that can't be probed itself, so that its entry is probed at `branch`,
    /// a call or jump to it. Only return addresses can show its returns.
    pub(super) fn after(binary: &'static Binary, branch: Instruction, targets: &Targets) -> Self {
        if branch.is_call() {
            return Self::opaque()
                .with_callers(&[CallSite { binary, call: branch, is_direct: true }], true);
        }
        let is_stub = binary.is_stub(branch.address);
        let starts = match binary.piece_at(branch.address) {
            _ if is_stub => vec![branch.address, branch.address.saturating_sub(STUB_PREFIX)],
            Some(function) => vec![function.start],
            None => return Self::opaque(),
        };
        let (files, mut calls, mut are_all) = (targets.linked_with(binary), Vec::new(), true);
        for callers in starts.into_iter().map(|start| Callers::of(binary, start, &files)) {
            // A function that is not a PLT stub can also return without taking the jump.
            let through_jump =
                |call: CallSite| CallSite { is_direct: call.is_direct && is_stub, ..call };
            calls.extend(callers.calls.into_iter().map(through_jump));
            are_all &= callers.are_all;
        }
        Self::opaque().with_callers(&calls, are_all)
    }

    fn opaque() -> Self {
        Self { is_opaque: true, ..Self::default() }
    }

    fn with_callers(self, calls: &[CallSite], are_all: bool) -> Self {
        let found = calls.iter().filter(|call| call.may_return()).map(CallSite::return_address);
        let found: Vec<_> = found.collect();
        Self {
            has_all_callers: are_all && found.iter().all(Option::is_some),
            return_addresses: found.into_iter().flatten().collect(),
            ..self
        }
    }

    pub fn has_tail_calls(&self) -> bool {
        self.is_opaque || !self.tail_calls.is_empty()
    }

    /// Tail calls can lead back to the function's start, so several calls may share one return.
    pub(crate) fn is_reentered(&self) -> bool {
        self.tail_calls.iter().any(|jump| jump.leads_back)
    }

    fn leaves_for_unknown_code(&self) -> bool {
        self.is_opaque || self.tail_calls.iter().any(|jump| jump.lead == Lead::Unknown)
    }

    /// Some calls may return where no probe is. They count as missed.
    pub fn has_gaps(&self) -> bool {
        self.leaves_for_unknown_code() && !self.has_all_callers
    }

    pub fn returns_at(&self, binary: &Binary, address: u64) -> bool {
        self.returns.iter().any(|it| std::ptr::eq(it.binary, binary) && it.address == address)
    }
}
