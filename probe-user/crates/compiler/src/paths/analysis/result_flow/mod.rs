//! Where a function's result comes from, and which branches choose a failure.
//!
//! An *origin* is an instruction that makes a value which may be returned: a constant, a call or a
//! computation. A backward pass finds each node's *fate*: the origins that lie ahead of it, and the
//! slots whose present content may be returned. An edge is *doomed* if all of that is a failure.
//!
//! ```text
//!   mov  $-22,%ebx     an origin
//!   cmp  $100,%esi
//!   jg   out           taken, the fate is %ebx, which can only hold -22: doomed
//!   call work          not taken, the fate is this call
//!   mov  %eax,%ebx
//! out:
//!   mov  %ebx,%eax
//!   ret
//! ```

mod sources;
mod tested_calls;

use std::collections::BTreeSet;
use std::rc::Rc;

use probe_binary::arch::{Address, Holder, Input};
use probe_common::arch::Register;
use rustc_hash::{FxHashMap, FxHashSet};
pub(crate) use sources::Passage;

use super::function::{Callee, Function, Transfer, Way};
use super::signature::Verdict;
use super::slots::{Slot, Slots, Store, is_changed_by_calls};

/// How far the search for a comparison, or for a block's first constant, goes.
const NEARBY: usize = 24;

#[derive(Clone, Copy, Default)]
pub(super) struct CallFacts {
    /// Where the callee leaves the word that tells a failure.
    pub(super) result: Option<Slot>,
    /// Where it takes the address for a result in memory.
    pub(super) result_address: Option<Register>,
    pub(super) always_fails: bool,
    /// Its type is known, and has no failure.
    pub(super) cannot_fail: bool,
    /// Its failure is a null pointer, or its type is unknown.
    pub(super) fails_with_null: bool,
    /// Its result takes no register but the usual one.
    pub(super) has_narrow_result: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Item {
    Held(Slot),
    Origin(usize, Kind),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Success,
    /// With its word, if that is known.
    Failure(Option<u64>),
    Call,
    Computed,
    /// The caller has passed it, or a callee that knows no failure has made it.
    Given,
}

type Fate = Rc<BTreeSet<Item>>;

/// The failures that an edge leads to.
#[derive(Clone, PartialEq)]
pub(crate) struct Doom {
    codes: BTreeSet<Option<u64>>,
    /// Nothing else can be returned after this edge, and something else can after the other.
    pub(crate) is_decisive: bool,
}

pub(crate) struct ResultFlow {
    function: Rc<Function>,
    pub(crate) verdict: Rc<Verdict>,
    pub(crate) slots: Slots,
    calls: FxHashMap<usize, CallFacts>,
    /// Before each node.
    fates: Vec<Fate>,
}

impl ResultFlow {
    /// `None` unless one word tells a failure.
    pub(super) fn of(
        function: &Rc<Function>,
        verdict: &Rc<Verdict>,
        facts: &mut dyn FnMut(&Callee) -> CallFacts,
    ) -> Option<Self> {
        let (result, nodes) = (verdict.slot?, &function.nodes);
        let mut flow = Self {
            function: function.clone(),
            verdict: verdict.clone(),
            slots: Slots::of(function, verdict.result_address),
            calls: FxHashMap::default(),
            fates: vec![Fate::default(); nodes.len()],
        };
        let mut pending: BTreeSet<usize> =
            (0..nodes.len()).filter(|node| nodes[*node].reaches_exit).collect();
        while let Some(node) = pending.pop_last() {
            let mut after = flow.after(node);
            if matches!(nodes[node].transfer, Transfer::Return) {
                after = Rc::new([Item::Held(result)].into());
            }
            // Most calls have nothing to do with the result, and finding their facts takes time.
            let may_matter = nodes[node].is_tail_call()
                || result.store == Store::Result
                || after.iter().any(
                    |item| matches!(item, Item::Held(slot) if is_changed_by_calls(function, *slot)),
                );
            if let Some(callee) = nodes[node].callee().filter(|_| may_matter) {
                flow.calls.entry(node).or_insert_with(|| facts(callee));
            }
            let before = flow.before(node, after);
            if before != flow.fates[node] {
                flow.fates[node] = before;
                pending.extend(&nodes[node].predecessors);
            }
        }
        Some(flow)
    }

    fn after(&self, node: usize) -> Fate {
        match self.function.nodes[node].successors[..] {
            [only] => self.fates[only].clone(),
            ref all => {
                Rc::new(all.iter().flat_map(|next| self.fates[*next].iter().copied()).collect())
            }
        }
    }

    fn before(&self, node: usize, mut fate: Fate) -> Fate {
        let held = fate.iter().map_while(Item::held);
        let written =
            Vec::from_iter(held.filter_map(|slot| Some((slot, self.written_by(node, slot)?))));
        written.iter().for_each(|(slot, _)| _ = Rc::make_mut(&mut fate).remove(&Item::Held(*slot)));
        for (slot, item) in written {
            let may_stay = self.function.nodes[node].operation.only_if.is_some();
            Rc::make_mut(&mut fate)
                .extend(may_stay.then_some(Item::Held(slot)).into_iter().chain([item]));
        }
        if self.function.nodes[node].is_tail_call() {
            Rc::make_mut(&mut fate).insert(self.call_origin(node));
        }
        fate
    }

    fn call_origin(&self, node: usize) -> Item {
        let kind = match self.calls.get(&node).copied().unwrap_or_default() {
            CallFacts { always_fails: true, .. } => Kind::Failure(None),
            // In C, an unsigned result may well be an error number.
            CallFacts { cannot_fail: true, .. } if !self.verdict.has_numbers() => Kind::Given,
            // Where any pointer is an error, an allocator only makes room for one.
            CallFacts { fails_with_null: true, .. }
                if !self.verdict.has_numbers() && !self.verdict.is_failure(0) =>
            {
                Kind::Given
            }
            _ => Kind::Call,
        };
        Item::Origin(node, kind)
    }

    /// What a node puts in a slot, if it writes there.
    fn written_by(&self, node: usize, slot: Slot) -> Option<Item> {
        let (function, operation) = (&self.function, &self.function.nodes[node].operation);
        if matches!(function.nodes[node].transfer, Transfer::Call(_)) {
            let tag = self.calls.get(&node).and_then(|facts| facts.result).or(self.verdict.slot);
            let arch = function.target.binary.arch();
            let address = self.calls.get(&node).and_then(|facts| facts.result_address);
            let memory =
                self.slots.pointed_at(node, address.unwrap_or(self.verdict.result_address));
            let filled = memory.zip(tag.filter(|tag| tag.store == Store::Result));
            let is_filled = filled.is_some_and(|(memory, tag)| memory.plus(tag.offset) == slot);
            // gcc keeps values in the scratch registers that it knows a callee to leave alone (IPA-RA).
            let is_kept = self.calls.get(&node).is_some_and(|facts| facts.has_narrow_result)
                && matches!(slot.store, Store::Register(it) if it != arch.result_register());
            return (is_filled || (is_changed_by_calls(function, slot) && !is_kept))
                .then(|| self.call_origin(node));
        }
        let (position, distance) =
            operation.outputs.iter().enumerate().find_map(|(position, (output, size))| {
                Some((position, slot.within(self.slots.slot(node, *output)?, *size)?))
            })?;
        let of_word = |word| {
            if self.verdict.is_failure(word) { Kind::Failure(Some(word)) } else { Kind::Success }
        };
        // Where any address is a failure, as with Go's errors, so is what a global variable holds.
        let has_failing_addresses = || function.is_go && !self.verdict.is_failure(0);
        let kind = match operation.copies.filter(|_| position == 0) {
            Some(Input::Held(from)) if let Some(from) = self.own_slot(node, from) => {
                return Some(Item::Held(from.plus(distance)));
            }
            Some(Input::Constant(word)) => {
                of_word(word.checked_shr(8 * distance as u32).unwrap_or(0))
            }
            Some(
                Input::Address(Address::Fixed(_)) | Input::Held(Holder::Memory(Address::Fixed(_))),
            ) if has_failing_addresses() => Kind::Failure(None),
            Some(Input::Address(Address::Fixed(address))) => of_word(address),
            Some(Input::Address(Address::Based(base, more)))
                if let Some(Slot { store: Store::Numbers, offset }) =
                    self.slots.pointed_at(node, base) =>
            {
                of_word(offset.wrapping_add(more).cast_unsigned())
            }
            _ => Kind::Computed,
        };
        Some(Item::Origin(node, kind))
    }

    /// `None` for memory that others can write to. The first argument leads to such memory, unless
    /// the result is returned there.
    fn own_slot(&self, node: usize, holder: Holder) -> Option<Slot> {
        let returns_in_memory = self.verdict.slot.is_some_and(|it| it.store == Store::Result);
        self.slots.slot(node, holder).filter(|it| it.store != Store::Result || returns_in_memory)
    }

    /// The origins of what a slot can hold just before a node.
    fn origins_before(&self, node: usize, slot: Slot) -> BTreeSet<(usize, Kind)> {
        let (mut origins, mut seen, mut pending) =
            (BTreeSet::new(), FxHashSet::default(), vec![(node, slot)]);
        while let Some((node, slot)) = pending.pop() {
            if !seen.insert((node, slot)) {
                continue;
            }
            origins.extend((node == self.function.entry).then_some((node, Kind::Given)));
            for &from in &self.function.nodes[node].predecessors {
                match self.written_by(from, slot) {
                    Some(Item::Origin(at, kind)) => _ = origins.insert((at, kind)),
                    Some(Item::Held(source)) => pending.push((from, source)),
                    None => pending.push((from, slot)),
                }
                pending.extend(self.function.nodes[from].operation.only_if.map(|_| (from, slot)));
            }
        }
        origins
    }

    /// The failures in a fate that holds just before `node`. `is_decisive` says that it has only those.
    fn doom(&self, node: usize, fate: &BTreeSet<Item>, next: Option<usize>) -> Option<Doom> {
        let code = |kind: &Kind| if let Kind::Failure(code) = kind { Some(*code) } else { None };
        let ahead = || {
            fate.iter().filter_map(|item| {
                if let Item::Origin(at, kind) = item { Some((*at, *kind)) } else { None }
            })
        };
        if ahead().any(|(_, kind)| code(&kind).is_none() && kind != Kind::Given) {
            // Cleaning up may replace the result, but this edge is still where it is set.
            let only_next = |node: &usize| {
                if let [only] = self.function.nodes[*node].successors[..] {
                    Some(only)
                } else {
                    None
                }
            };
            let block = Vec::from_iter(std::iter::successors(next, only_next).take(NEARBY));
            let codes: BTreeSet<_> = ahead()
                .filter(|(at, _)| block.contains(at))
                .filter_map(|(_, kind)| code(&kind))
                .collect();
            return (!codes.is_empty()).then_some(Doom { codes, is_decisive: false });
        }
        let held = fate.iter().filter_map(Item::held);
        let kinds = Vec::from_iter(
            ahead()
                .chain(held.flat_map(|slot| self.origins_before(node, slot)))
                .map(|(_, kind)| kind),
        );
        // An argument may be the failure, or Rust may keep the tag of an `Err` in a part of its content.
        if !kinds.is_empty() && kinds.iter().all(|kind| *kind == Kind::Given) {
            return Some(Doom { codes: [None].into(), is_decisive: false });
        }
        let codes: BTreeSet<_> = kinds.iter().filter_map(code).collect();
        (!codes.is_empty())
            .then(|| Doom { codes, is_decisive: kinds.iter().all(|kind| code(kind).is_some()) })
    }

    pub(super) fn always_fails(&self) -> bool {
        let entry = self.function.entry;
        self.doom(entry, &self.fates[entry], None).is_some_and(|doom| doom.is_decisive)
    }

    /// The fate after a branch or a conditional move, with the next node: when its condition is false,
    /// and when it is true.
    fn ways(&self, node: usize) -> Option<[(Fate, Option<usize>); 2]> {
        let (own, next) = (&self.function.nodes[node], self.function.next(node));
        let fate_at =
            |next: Option<usize>| next.map(|next| self.fates[next].clone()).unwrap_or_default();
        let taken = match &own.transfer {
            Transfer::Branch(Way::To(target)) => (fate_at(Some(*target)), Some(*target)),
            Transfer::Branch(Way::Out(_)) => (Rc::new([self.call_origin(node)].into()), None),
            _ if own.operation.only_if.is_some() => {
                let moved = |item: &Item| match item {
                    Item::Held(slot) => self.written_by(node, *slot).unwrap_or(*item),
                    Item::Origin(..) => *item,
                };
                (Rc::new(fate_at(next).iter().map(moved).collect()), next)
            }
            _ => return None,
        };
        Some([(fate_at(next), next), taken])
    }

    /// What a branch or a conditional move decides: when its condition is false, and when it is true.
    pub(crate) fn decision(&self, node: usize) -> [Option<Doom>; 2] {
        let Some([(not_taken, next), (taken, target)]) = self.ways(node) else {
            return [None, None];
        };
        if not_taken == taken || not_taken.is_empty() || taken.is_empty() {
            return [None, None];
        }
        let dooms = [self.doom(node, &not_taken, next), self.doom(node, &taken, target)];
        let [first, second] = &dooms;
        let against = |own: &Option<Doom>, other: &Option<Doom>| {
            let own = own.clone().filter(|own| Some(own) != other.as_ref())?;
            let is_decisive = own.is_decisive && !other.as_ref().is_some_and(|it| it.is_decisive);
            Some(Doom { is_decisive, ..own })
        };
        [against(first, second), against(second, first)]
    }

    /// What a `switch` decides when it goes to this case.
    pub(crate) fn case(&self, switch: usize, case: usize) -> Option<Doom> {
        self.doom(switch, &self.fates[case], Some(case))
    }

    /// The calls whose result may be returned as it is.
    pub(crate) fn returned_calls(&self) -> impl Iterator<Item = usize> {
        self.origins_of_kind(Kind::Call)
    }

    /// The instructions that compute or load what may be returned.
    pub(crate) fn computations(&self) -> impl Iterator<Item = usize> {
        self.origins_of_kind(Kind::Computed)
    }

    fn origins_of_kind(&self, wanted: Kind) -> impl Iterator<Item = usize> {
        self.fates[self.function.entry].iter().filter_map(move |item| match item {
            Item::Origin(node, kind) if *kind == wanted => Some(*node),
            _ => None,
        })
    }

    /// The instruction whose inputs a node depends on: the comparison, if it goes by the flags.
    pub(crate) fn comparison(&self, node: usize) -> usize {
        let nodes = &self.function.nodes;
        let earlier =
            std::iter::successors(Some(node), |node| self.function.only_predecessor(*node));
        let setter = earlier.skip(1).take(NEARBY).find(|node| nodes[*node].operation.sets_flags);
        setter.filter(|_| nodes[node].operation.reads_flags).unwrap_or(node)
    }
}

impl Item {
    fn held(&self) -> Option<Slot> {
        if let Self::Held(slot) = self { Some(*slot) } else { None }
    }
}

impl Doom {
    /// Whether the function can have returned this word after that edge.
    pub(crate) fn explains(&self, word: u64, verdict: &Verdict) -> bool {
        self.codes.iter().any(|code| code.is_none_or(|code| verdict.are_alike(code, word)))
    }
}
