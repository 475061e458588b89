//! Where a function's calls return to: the instruction after each call that can lead to it.
//!
//! A function that ends in a tail call has no return instruction of its own on that path. Its
//! return address stays the same, though, so a plain probe there sees the call come back.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use probe_binary::arch::linking::STUB_PREFIX;
use probe_binary::arch::{Flow, Instruction};
use probe_binary::debuginfo::binary::Binary;
use rustc_hash::FxHashSet;

use super::entrances::{Entrances, is_confirmed};
use super::placement::Placement;

/// The search gives up after this many calls, or this many functions that lead to ours by tail
/// calls.
const MOST_CALLS: usize = 4096;

/// A call instruction that can lead to the function.
#[derive(Clone, Copy)]
pub(super) struct CallSite {
    pub(super) binary: &'static Binary,
    pub(super) call: Instruction,
    /// It always calls the function itself, and not another that may reach it by a tail call.
    pub(super) is_direct: bool,
}

/// The instruction after a call, ready to be probed.
#[derive(Clone)]
pub struct ReturnAddress {
    pub binary: &'static Binary,
    pub address: u64,
    /// Control comes here only as the function returns.
    pub is_certain: bool,
    /// The other ways here that are known: jumps, and the call itself if it may go elsewhere.
    pub(crate) detours: Vec<Instruction>,
    /// A `switch` or a pointer may lead here too.
    pub(crate) has_unknown_ways_in: bool,
}

pub(super) struct Callers {
    pub(super) calls: Vec<CallSite>,
    /// Nothing else can call the function: no pointer leads to it, and no other file can name it.
    pub(super) are_all: bool,
    /// Tail calls lead from the function back to its start.
    pub(super) is_reentered: bool,
}

/// Code whose callers are sought.
struct Callee {
    binary: &'static Binary,
    addresses: Range<u64>,
    is_direct: bool,
}

impl Callers {
    /// `files` are those of the process, which can call the function if its file exports it.
    pub(super) fn of(binary: &'static Binary, start: u64, files: &[&'static Binary]) -> Self {
        let own_code = binary.extent(start);
        let mut callers =
            Self { calls: Vec::new(), are_all: !binary.is_go_at(start), is_reentered: false };
        let mut pending =
            VecDeque::from([Callee { binary, addresses: start..start + 1, is_direct: true }]);
        let (mut seen, mut calls) = (FxHashSet::default(), BTreeMap::new());
        while let Some(callee) = pending.pop_front() {
            if !seen.insert((callee.binary.name.as_str(), callee.addresses.clone())) {
                continue;
            }
            if seen.len().max(calls.len()) > MOST_CALLS {
                callers.are_all = false;
                break;
            }
            for (file, user, is_direct) in callers.users_of(&callee, files) {
                let is_own = std::ptr::eq(file, binary)
                    && own_code.iter().any(|range| range.contains(&user.address));
                match user.flow {
                    Flow::Call(_) => {
                        let site = CallSite { binary: file, call: user, is_direct };
                        calls.entry((file.name.as_str(), user.address)).or_insert(site);
                    }
                    Flow::JumpThroughSlot(_) if file.is_stub(user.address) => {
                        let addresses = user.address.saturating_sub(STUB_PREFIX)..user.end();
                        pending.push_back(Callee { binary: file, addresses, is_direct });
                    }
                    // A jump straight back to the start is a loop.
                    _ if is_own && user.jump_target() == Some(start) => {}
                    Flow::Jump(_) | Flow::Branch { .. } | Flow::JumpThroughSlot(_) => {
                        callers.is_reentered |= is_own;
                        match file.piece_at(user.address) {
                            Some(addresses) => pending.push_back(Callee {
                                binary: file,
                                addresses,
                                is_direct: false,
                            }),
                            None => callers.are_all = false,
                        }
                    }
                    // It takes the address.
                    _ => callers.are_all = false,
                }
            }
        }
        Self { calls: calls.into_values().take(MOST_CALLS).collect(), ..callers }
    }

    /// The instructions that name the callee or a GOT entry for it, in any of the files. The flag
    /// with each says that it certainly leads to the function itself.
    fn users_of(
        &mut self,
        callee: &Callee,
        files: &[&'static Binary],
    ) -> Vec<(&'static Binary, Instruction, bool)> {
        let Callee { binary, addresses, is_direct } = callee;
        let references = binary.references();
        let direct = binary.users_in(addresses.clone()).map(|user| (*binary, user, *is_direct));
        let mut users: Vec<_> = direct.collect();
        let names = binary.dynamic_symbols().names_of(addresses.start);
        let is_pointed_to = match binary.is_stub(addresses.start) {
            true => addresses.clone().any(|address| references.is_in_data(address)),
            false => references.is_in_data(addresses.start),
        };
        self.are_all &= names.is_empty() && !is_pointed_to;

        let others =
            files.iter().filter(|file| !names.is_empty() && !std::ptr::eq(**file, *binary));
        // The loader may bind a name to another file's function.
        let is_direct = *is_direct && names.is_empty();
        let imports = |file: &&&Binary| file.dynamic_symbols().has_any(names);
        for file in others.filter(imports).chain([binary]) {
            let through_got = file.users_through_got(names, binary, addresses.start);
            users.extend(
                through_got.map(|user| (*file, user, is_direct && always_uses_got(file, &user))),
            );
        }
        users
    }
}

/// Whether a call that names a GOT entry can go nowhere else. Where an earlier instruction loads the
/// entry, a `switch` or a computed `goto` may land between the two, with another address in the register.
fn always_uses_got(binary: &Binary, user: &Instruction) -> bool {
    let jumps_anywhere = |one: &Instruction| one.flow == Flow::IndirectJump;
    user.flow != Flow::Call(None)
        || binary.target_of(user).is_some()
        || !binary.instructions(user.address).iter().any(jumps_anywhere)
}

/// Where the calls of a function return to, if all are known and nothing else leads there.
pub(crate) fn only_return_addresses(
    binary: &'static Binary,
    start: u64,
    most: usize,
) -> Option<Vec<u64>> {
    binary.dynamic_symbols().names_of(start).is_empty().then_some(())?;
    let Callers { calls, are_all, .. } = Callers::of(binary, start, &[]);
    let certain = |call: &CallSite| {
        call.return_address().filter(|it| it.is_certain && call.may_return()).map(|it| it.address)
    };
    (are_all && (1..=most).contains(&calls.len())).then(|| calls.iter().map(certain).collect())?
}

/// All the binary's calls through pointers, unless there are more than `most`.
pub(super) fn indirect_calls(binary: &'static Binary, most: usize) -> Vec<CallSite> {
    let references = binary.references();
    let thunks = binary.symbols().iter().filter(|symbol| {
        symbol.is_function()
            && binary.thunk_at(symbol.address).is_some_and(|it| it.flow == Flow::IndirectJump)
    });
    let through_thunks = thunks
        .flat_map(|thunk| binary.users_of(thunk.address))
        .filter(Instruction::is_call)
        .map(|user| user.address);
    let addresses: Vec<u64> =
        references.indirect_calls.iter().copied().chain(through_thunks).take(most + 1).collect();
    // Two bytes of data can look like such a call.
    let confirmed = |address: &u64| {
        let call = binary.instruction_at(*address).filter(|call| is_confirmed(binary, call))?;
        Some(CallSite { binary, call, is_direct: false })
    };
    addresses.iter().filter(|_| addresses.len() <= most).filter_map(confirmed).collect()
}

impl CallSite {
    /// A call that ends its function is one that never returns.
    pub(super) fn may_return(&self) -> bool {
        self.binary.piece_at(self.call.address).is_none_or(|piece| piece.contains(&self.call.end()))
    }

    /// `None` if the probes that it needs can't be placed.
    pub(super) fn return_address(&self) -> Option<ReturnAddress> {
        let Self { binary, call, is_direct } = *self;
        let address = call.end();
        binary.piece_at(address)?;
        Placement::of(binary, address).ok()?;
        let Entrances { mut jumps, has_others, .. } = Entrances::of(binary, address);
        jumps.extend((!is_direct).then_some(call));
        let is_certain = jumps.is_empty() && !has_others;
        (jumps.iter().all(|jump| Placement::can_watch(binary, jump))).then_some(ReturnAddress {
            binary,
            address,
            is_certain,
            detours: jumps,
            has_unknown_ways_in: has_others,
        })
    }
}
