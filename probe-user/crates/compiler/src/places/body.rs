//! Which bytes of a function are instructions. A probe on any other would change the program's data.

use std::collections::BTreeSet;
use std::ops::Range;

use probe_binary::arch::{self, Flow, Instruction};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::frames::CallFrame;

pub(crate) struct Body {
    pub(crate) code: Vec<Instruction>,
    /// The indirect jumps that stay in the function.
    pub(crate) switches: BTreeSet<u64>,
}

/// Whether the function has no frame at this address. That is assumed where there is no CFI.
pub(crate) fn has_no_frame(binary: &Binary, address: u64) -> bool {
    let frame = binary.frames().call_frame(address);
    frame.is_none_or(|frame| frame == CallFrame::without_frame(binary.arch()))
}

impl Body {
    /// What can run once control is at `start`. `None` if that can't be told.
    pub(crate) fn from(binary: &'static Binary, ranges: &[Range<u64>], start: u64) -> Option<Self> {
        let around = |address: u64| ranges.iter().find(|range| range.contains(&address));
        let reached = arch::reached_from(start, |from| {
            Some(binary.machine_code(&(from..around(from)?.end)))
        })?;
        ranges.iter().all(|range| binary.code(range).is_some()).then_some(())?;
        let leads_inside = |table| {
            let first = binary.image.and_then(|image| image.word(table));
            first.is_some_and(|first| first != start && around(first).is_some())
        };
        let mut switches = BTreeSet::new();
        for piece in ranges.iter().map(|range| binary.machine_code(range)) {
            switches.extend(piece.switch_jumps());
            let tables = piece.table_jumps().into_iter();
            switches.extend(tables.filter(|(_, table)| leads_inside(*table)).map(|(at, _)| at));
        }
        let has_switch = reached.values().any(|one| {
            one.flow == Flow::IndirectJump
                && (switches.contains(&one.address) || !has_no_frame(binary, one.address))
        });
        let has_other_ways_in =
            has_switch || binary.is_go_at(start) || binary.frames().has_landing_pads(start);
        let may_hold_data = || {
            !binary.is_compiled(start)
                && (ranges.iter())
                    .flat_map(|range| binary.addresses_named(range))
                    .any(|address| around(address).is_some() && !reached.contains_key(&address))
        };
        if !has_other_ways_in || may_hold_data() {
            let code = without_thunks(binary, reached.into_values().collect());
            return (!has_switch).then_some(Self { code, switches });
        }
        let mut code = Vec::new();
        for range in ranges {
            code.extend(binary.machine_code(range).decode());
            code.last().filter(|last| last.end() == range.end)?;
        }
        Some(Self { code: without_thunks(binary, code), switches })
    }
}

/// Replaces each thunk that was inlined by the one instruction that it stands for.
fn without_thunks(binary: &Binary, mut code: Vec<Instruction>) -> Vec<Instruction> {
    let mut inside = 0..0;
    code.retain_mut(|one| {
        let is_local_call = matches!(one.flow, Flow::Call(Some(target))
            if target.wrapping_sub(one.address) < arch::LONGEST_THUNK);
        if let Some(thunk) = is_local_call.then(|| binary.thunk_at(one.address)).flatten() {
            (one.flow, inside) = (thunk.flow, one.end()..thunk.end);
        }
        !inside.contains(&one.address)
    });
    code
}
