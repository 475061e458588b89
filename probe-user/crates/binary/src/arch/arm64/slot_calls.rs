//! Calls through the GOT. Code built with `-fno-plt` loads an entry, maybe once for a whole loop, and
//! later calls through the register.

use probe_common::arch::{Arch, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use super::addresses::Reading;
use crate::arch::Taken;

/// Makes each such call or jump name its entry, as the one instruction for both steps does on x86-64.
pub(super) fn name_slots_of_branches(all: &mut [Reading]) {
    if !all.iter().any(|it| it.through.is_some()) {
        return;
    }
    let mut jumps: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
    for (at, it) in all.iter().enumerate() {
        it.instruction
            .jump_target()
            .into_iter()
            .for_each(|to| jumps.entry(to).or_default().push(at));
    }
    for at in 0..all.len() {
        let slot = all[at].through.and_then(|register| slot_loaded(all, &jumps, at, register));
        all[at].named = all[at].named.or(slot);
    }
}

/// The word that a register was loaded from on every way to an instruction.
fn slot_loaded(
    all: &[Reading],
    jumps: &FxHashMap<u64, Vec<usize>>,
    user: usize,
    register: Register,
) -> Option<u64> {
    const MOST_STEPS: usize = 512;
    let is_scratch = Arch::Arm64.caller_saved().any(|it| it == register);
    let (mut pending, mut seen, mut found) = (vec![user], FxHashSet::default(), None);
    while let Some(at) = pending.pop() {
        let before = at.checked_sub(1).filter(|it| all[*it].instruction.falls_through());
        let jumps = jumps.get(&all[at].instruction.address).map_or(&[][..], Vec::as_slice);
        (at > 0 && (before.is_some() || !jumps.is_empty()) && seen.len() < MOST_STEPS)
            .then_some(())?;
        for earlier in before.into_iter().chain(jumps.iter().copied()).filter(|it| seen.insert(*it))
        {
            let Reading { instruction, taken, writes, .. } = &all[earlier];
            match (writes.contains(register) || (is_scratch && instruction.is_call()), taken) {
                (false, _) => pending.push(earlier),
                (true, Some(Taken::FromSlot(slot))) if found.get_or_insert(*slot) == slot => {}
                (true, _) => return None,
            }
        }
    }
    found
}
