//! Walking a function, and those that its tail calls lead to, for all the ways out of them.

use std::ops::Range;

use probe_binary::arch::{Flow, Instruction};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::symbols::SymbolKind;
use probe_common::plan::Expr;
use rustc_hash::FxHashSet;

use super::body::{Body, has_no_frame};
use super::exits::{Exits, Lead, Return, TailCall};
use super::placement::Placement;
use super::{Copy, ifunc};

/// How many other functions get probes. An IFUNC alone can bring a dozen.
const MOST_FOLLOWED: usize = 64;
/// How much padding there can be between a function and the next, which it runs on into.
const LONGEST_PADDING: u64 = 64;

const FORKS: [&str; 6] = ["fork", "__fork", "_Fork", "vfork", "daemon", "forkpty"];

/// How far tail calls are followed.
#[derive(Clone, Copy)]
pub(super) enum Follow<'a> {
    Nowhere,
    OwnFile,
    /// Through the GOT too, to the functions that these files export.
    Files(&'a [&'static Binary]),
}

struct Function {
    binary: &'static Binary,
    ranges: Vec<Range<u64>>,
    /// It is the probed function, or a cold part of it.
    is_own: bool,
}

/// Where a jump leads.
enum Destination {
    Address(u64),
    /// The function whose address is in this entry of the GOT.
    Got(u64),
    Unknown,
}

struct Walk<'a> {
    reach: Follow<'a>,
    entry: u64,
    functions: Vec<Function>,
    /// Addresses to go on from, each with the position of its function.
    pending: Vec<(u64, usize)>,
    exits: Exits,
}

/// `None` if the function's code can't be told from data, or a way out of it can't be probed.
pub(super) fn walk(binary: &'static Binary, entry: u64, reach: Follow<'_>) -> Option<Exits> {
    let own = Function { binary, ranges: binary.extent(entry), is_own: true };
    let pending = own.holds(binary, entry).then(|| vec![(entry, 0)])?;
    let mut walk = Walk { reach, entry, functions: vec![own], pending, exits: Exits::default() };
    let (mut seen, mut others_call) = (FxHashSet::default(), false);
    while let Some((start, position)) = walk.pending.pop() {
        let Function { binary, ref ranges, is_own } = walk.functions[position];
        if seen.contains(&(binary.name.as_str(), start)) {
            continue;
        }
        let Body { code, switches } = Body::from(binary, ranges, start)?;
        // A `nop` after a call or a jump is padding, which control never runs through.
        let mut runs_on = true;
        for one in code.iter().filter(|one| seen.insert((binary.name.as_str(), one.address))) {
            others_call |= !is_own && one.is_call();
            walk.exits.forks |= (!is_own || !one.is_call()) && leads_to_fork(binary, one);
            if !one.is_nop {
                runs_on = matches!(one.flow, Flow::Next | Flow::Branch { .. });
            }
            if !switches.contains(&one.address) && (runs_on || !one.is_nop) {
                walk.visit(one, position)?;
            }
        }
    }
    // Only a function that calls another can be left by an exception or by `longjmp`.
    walk.exits
        .arrivals
        .retain(|(binary, start)| others_call && Placement::of(binary, *start).is_ok());
    walk.exits.is_shared = walk.is_entered_midway();
    Some(walk.exits)
}

impl Function {
    fn holds(&self, binary: &Binary, address: u64) -> bool {
        std::ptr::eq(self.binary, binary) && self.ranges.iter().any(|it| it.contains(&address))
    }
}

impl Walk<'_> {
    /// Hand-written functions share code, as glibc's `mempcpy` and `memcpy` do. Compilers don't.
    fn is_entered_midway(&self) -> bool {
        let Function { binary, ref ranges, .. } = self.functions[0];
        let is_foreign = |jump: &Instruction| {
            jump.jump_target().is_some_and(|target| target != self.entry)
                && !self.functions.iter().any(|it| it.is_own && it.holds(binary, jump.address))
        };
        let mut jumps = ranges.iter().flat_map(|it| binary.users_in(it.clone()));
        !binary.is_compiled(self.entry)
            && !binary.is_go_at(self.entry)
            && jumps.any(|jump| is_foreign(&jump))
    }

    fn visit(&mut self, one: &Instruction, position: usize) -> Option<()> {
        let binary = self.functions[position].binary;
        let is_bare = || has_no_frame(binary, one.address);
        let target = one.jump_target();
        let through_thunk = target.and_then(|target| binary.thunk_at(target)).map(|it| it.flow);
        match (through_thunk.unwrap_or(one.flow), target) {
            (Flow::Return, _) if is_bare() => {
                let is_own = self.functions[position].is_own;
                Placement::can_watch(binary, one).then_some(())?;
                let (address, is_taken) = (one.address, one.is_taken());
                self.exits.returns.push(Return { binary, address, is_taken, is_own });
            }
            (Flow::IndirectJump, _) if is_bare() => {
                self.leave(one, one.is_taken(), Destination::Unknown, position)?
            }
            (Flow::JumpThroughSlot(slot), _) if is_bare() => {
                self.leave(one, one.is_taken(), Destination::Got(slot), position)?
            }
            (Flow::Jump(_) | Flow::Branch { .. }, Some(target)) => {
                let destination = match binary.is_stub(target) || !binary.is_code(target) {
                    true => {
                        binary.slot_of_stub(target).map_or(Destination::Unknown, Destination::Got)
                    }
                    false => Destination::Address(target),
                };
                self.leave(one, one.is_taken(), destination, position)?
            }
            _ => {}
        }
        // Hand-written code may run on into the next function.
        let runs_on = match one.flow {
            Flow::Next => Expr::Const(1),
            Flow::Branch { .. } => one.is_taken().is_zero(),
            _ => return Some(()),
        };
        if self.functions[position].holds(binary, one.end()) {
            return Some(());
        }
        let next =
            past_padding(binary, one.end()).map_or(Destination::Unknown, Destination::Address);
        self.leave(one, runs_on, next, position)
    }

    /// Takes in a jump, which may leave the function at `position`.
    fn leave(
        &mut self,
        jump: &Instruction,
        is_taken: Expr,
        destination: Destination,
        position: usize,
    ) -> Option<()> {
        let Function { binary, is_own, .. } = self.functions[position];
        let (targets, lead) = match destination {
            Destination::Address(target) if self.functions[position].holds(binary, target) => {
                self.pending.push((target, position));
                return Some(());
            }
            Destination::Address(target) => (vec![(binary, target)], Lead::Followed),
            Destination::Got(slot) => (self.functions_in(binary, slot), Lead::ThroughGot),
            Destination::Unknown => (Vec::new(), Lead::Unknown),
        };
        // With its frame still up, or to a `.cold` symbol, a function jumps to a part of itself.
        let is_cold = |(binary, target): &(&Binary, u64)| {
            binary.function_symbol(*target).is_some_and(|symbol| symbol.is_cold())
        };
        let stays = !has_no_frame(binary, jump.address) || targets.first().is_some_and(is_cold);
        let leads_back = targets
            .iter()
            .any(|(binary, to)| *to == self.entry && self.functions[0].holds(binary, *to));
        let mut is_followed = !targets.is_empty();
        for (binary, target) in targets {
            match self.enter(binary, target, stays.then_some(is_own)) {
                // A cold part jumps back into the middle of its function.
                Some(reached) if is_own && reached && target != self.entry => return Some(()),
                Some(_) => {}
                None => is_followed = false,
            }
        }
        if !stays {
            Placement::can_watch(binary, jump).then_some(())?;
            let (address, lead) = (jump.address, if is_followed { lead } else { Lead::Unknown });
            self.exits.tail_calls.push(TailCall {
                binary,
                address,
                is_taken,
                is_own,
                lead,
                leads_back,
            });
        }
        Some(())
    }

    /// Goes on at an address, if that is within reach, and tells whether it is our own code. For a
    /// part of the function that jumps there, `part_of` says whether that function is our own.
    fn enter(
        &mut self,
        binary: &'static Binary,
        target: u64,
        part_of: Option<bool>,
    ) -> Option<bool> {
        let known = self.functions.iter().position(|function| function.holds(binary, target));
        let position = known.unwrap_or(self.functions.len());
        if known.is_none() {
            let may_leave = !matches!(self.reach, Follow::Nowhere) || part_of.is_some();
            let is_own = part_of.unwrap_or(false);
            let further = Function { binary, ranges: binary.extent(target), is_own };
            let can_follow = may_leave
                && position <= MOST_FOLLOWED
                && further.holds(binary, target)
                && Body::from(binary, &further.ranges, target).is_some();
            can_follow.then_some(())?;
            if part_of.is_none() && further.ranges.iter().any(|range| range.start == target) {
                self.exits.arrivals.push((binary, target));
            }
            self.functions.push(further);
        }
        self.pending.push((target, position));
        Some(self.functions[position].is_own)
    }

    /// The functions that the loader may put in an entry of the GOT.
    fn functions_in(&self, binary: &'static Binary, slot: u64) -> Vec<(&'static Binary, u64)> {
        let binding =
            binary.image.filter(|image| image.is_in_got(slot)).map(|it| it.binding_of(slot));
        let Some(binding) = binding else { return Vec::new() };
        let mut found: Vec<_> =
            binding.address.map(|address| (binary, address)).into_iter().collect();
        if let (Follow::Files(files), Some(name)) = (self.reach, binding.name) {
            for file in files.iter().filter(|file| !std::ptr::eq(**file, binary)) {
                found.extend(
                    file.dynamic_symbols().addresses_of(name).iter().map(|at| (*file, *at)),
                );
            }
        }
        let implementations = |(binary, address): (&'static Binary, u64)| {
            let mut symbols = binary.symbols().starting_at(address);
            match symbols.find(|symbol| symbol.kind == SymbolKind::Resolver) {
                // An IFUNC brings many probes, so it is followed only as the last resort.
                Some(_) if !matches!(self.reach, Follow::Files(_)) => Vec::new(),
                Some(symbol) => {
                    let resolver = Copy::of_symbol(binary, symbol.stem().into(), symbol);
                    ifunc::implementations(resolver).iter().map(|it| (binary, it.address)).collect()
                }
                None => Vec::from_iter((!binding.is_resolver()).then_some((binary, address))),
            }
        };
        found.into_iter().flat_map(implementations).collect()
    }
}

fn leads_to_fork(binary: &Binary, branch: &Instruction) -> bool {
    let Some(target) = binary.target_of(branch) else { return false };
    let imported = || binary.image?.binding_of(binary.got_entry_of(target)?).name;
    let names = binary.symbols().starting_at(target).map(|symbol| symbol.name);
    names.chain(imported()).any(|name| FORKS.contains(&name))
}

fn past_padding(binary: &Binary, address: u64) -> Option<u64> {
    let code =
        std::iter::successors(binary.instruction_at(address), |it| binary.instruction_at(it.end()));
    let mut padding = code.take_while(|one| one.address - address <= LONGEST_PADDING);
    padding.find(|one| !one.is_nop || binary.piece_at(one.address).is_some()).map(|one| one.address)
}
