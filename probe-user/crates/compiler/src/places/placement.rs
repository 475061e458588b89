//! Where the probes for one instruction of a program go.
//!
//! Most instructions take their own probe. One that is a [`Hazard`] gets an equivalent instead:
//! probes on all the instructions that lead to it, or one on the next instruction that is safe.

use probe_binary::arch::{Flow, Hazard, Instruction, LONGEST_INSTRUCTION, Shift};
use probe_binary::debuginfo::binary::Binary;
use probe_common::plan::Expr;

use super::entrances::Entrances;

/// How many instructions a probe may move by. Vector code has long runs of hazards.
const FARTHEST_MOVE: usize = 256;
/// How many probes may stand in for one.
const MOST_PROBES: usize = 8;

#[derive(Clone)]
pub struct Uprobe {
    pub address: u64,
    /// The steps from the instruction that was meant to this one. They apply to a handler in order.
    pub(crate) shifts: Vec<Shift>,
}

#[derive(Clone)]
pub struct Placement {
    /// Each time that control passes the instruction, exactly one of them fires.
    pub probes: Vec<Uprobe>,
    /// The jumps that come to a probe without passing the instruction. Those hits don't count.
    pub(crate) bypasses: Vec<Instruction>,
}

impl Placement {
    /// The error says why the instruction can't be probed.
    pub fn of(binary: &Binary, address: u64) -> Result<Self, String> {
        let Some(hazard) = hazard_at(binary, address) else {
            let probes = vec![Uprobe { address, shifts: Vec::new() }];
            return Ok(Self { probes, bypasses: Vec::new() });
        };
        // The rest of a sequence is the same step of the program, so no other place is as exact.
        if let Some(at_end) = (hazard == Hazard::Restart).then(|| later(binary, address)).flatten()
        {
            return Ok(at_end);
        }
        let can_move = !matches!(hazard, Hazard::CriticalSection | Hazard::SignalTrampoline);
        let candidates = [earlier, later].into_iter().filter(|_| can_move);
        let best = candidates.filter_map(|find| find(binary, address)).min_by_key(Self::losses);
        best.ok_or_else(|| {
            format!("{hazard}, and no place nearby is equivalent; probe another line")
        })
    }

    fn losses(&self) -> usize {
        self.probes.iter().flat_map(|probe| &probe.shifts).map(Shift::losses).sum()
    }

    /// Whether a handler that tests a branch's condition would lack the flags.
    fn loses_flags(&self) -> bool {
        self.probes.iter().flat_map(|probe| &probe.shifts).any(Shift::loses_flags)
    }

    /// Whether a handler can be put on this jump, and tell if it is about to be taken.
    pub(crate) fn can_watch(binary: &Binary, jump: &Instruction) -> bool {
        Self::of(binary, jump.address).is_ok_and(|own| {
            own.bypasses.is_empty() && !(jump.is_conditional() && own.loses_flags())
        })
    }
}

/// Why a uprobe on this very instruction could harm the program, or miscount.
pub fn hazard_at(binary: &Binary, address: u64) -> Option<Hazard> {
    if !binary.is_user() {
        return None;
    }
    if binary.restartable_sequences().iter().any(|section| section.contains(&address)) {
        return Some(Hazard::CriticalSection);
    }
    let has_red_zone = || {
        let pieces = binary.extent(address);
        // Before a function's first instruction, nothing is in its red zone.
        binary.piece_at(address).is_none_or(|piece| piece.start != address || pieces.len() > 1)
            && pieces.iter().any(|range| binary.machine_code(range).may_use_red_zone())
    };
    let section = binary.layout().and_then(|file| file.section_at(address));
    if section.is_some_and(|it| binary.machine_code(&it.range).is_in_exclusive_section(address)) {
        return Some(Hazard::CriticalSection);
    }
    if binary.go_may_run_again(address) {
        return Some(Hazard::Restart);
    }
    let hazard = binary.code_from(address, LONGEST_INSTRUCTION).hazard();
    hazard.filter(|hazard| *hazard != Hazard::LongNop || has_red_zone())
}

/// Probes on every predecessor of the instruction, going further back where that is a hazard too.
fn earlier(binary: &Binary, address: u64) -> Option<Placement> {
    let (mut probes, mut pending) = (Vec::new(), vec![Uprobe { address, shifts: Vec::new() }]);
    for _ in 0..FARTHEST_MOVE {
        let Some(meant) = pending.pop() else {
            return Some(Placement { probes, bypasses: Vec::new() });
        };
        let Entrances { before, jumps, has_others } = Entrances::of(binary, meant.address);
        if has_others || (before.is_none() && jumps.is_empty()) {
            return None;
        }
        let along = |jump: &Instruction, when: Expr| {
            // A branch that is a hazard would have to move past the comparison that it tests.
            let can_tell = when.as_const().is_some() || hazard_at(binary, jump.address).is_none();
            can_tell.then(|| {
                (jump.address, Shift::along_jump(binary.arch(), jump.address, meant.address, when))
            })
        };
        let running_on = before.map(|before| match before.flow {
            Flow::Branch { .. } => along(&before, before.is_taken().is_zero()),
            _ => {
                let code = binary.code_from(before.address, LONGEST_INSTRUCTION);
                Some((before.address, code.predicting()?))
            }
        });
        for step in jumps.iter().map(|jump| along(jump, jump.is_taken())).chain(running_on) {
            let (address, shift) = step?;
            let probe = Uprobe { address, shifts: [&meant.shifts[..], &[shift]].concat() };
            match hazard_at(binary, address) {
                None => probes.push(probe),
                Some(Hazard::CriticalSection) => return None,
                Some(_) => pending.push(probe),
            }
        }
        if probes.len() + pending.len() > MOST_PROBES {
            return None;
        }
    }
    None
}

/// A probe on the next instruction that is safe.
fn later(binary: &Binary, mut address: u64) -> Option<Placement> {
    let (mut shifts, mut bypasses) = (Vec::new(), Vec::new());
    while let Some(hazard) = hazard_at(binary, address) {
        shifts.push(binary.code_from(address, LONGEST_INSTRUCTION).undoing()?);
        address = binary.instruction_at(address)?.end();
        // Go's assembler made these from one instruction, so no jump leads among them.
        if hazard == Hazard::Restart {
            continue;
        }
        let Entrances { jumps, has_others, .. } = Entrances::of(binary, address);
        let is_plain = |jump: &Instruction| hazard_at(binary, jump.address).is_none();
        if has_others || shifts.len() > FARTHEST_MOVE || !jumps.iter().all(is_plain) {
            return None;
        }
        bypasses.extend(jumps);
    }
    Some(Placement { probes: vec![Uprobe { address, shifts }], bypasses })
}
