//! Passes over one function's control flow.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use probe_common::plan::Width;

use super::{Insn, Label, Near, Operand, Reg, STACK_SIZE};

/// Jumps are kept far below their 16 bits, since the kernel lengthens programs as it loads them.
const BRIDGE_SPACING: usize = 8000;

pub(super) fn label_places(function: &[Insn]) -> HashMap<Label, usize> {
    let bound = |(place, insn): (usize, &Insn)| match insn {
        Insn::Label(label) => Some((*label, place)),
        _ => None,
    };
    function.iter().enumerate().filter_map(bound).collect()
}

/// The slot of the program at which each label stands.
pub(super) fn label_slots<'a>(insns: impl Iterator<Item = &'a Insn>) -> HashMap<Label, usize> {
    let mut slot = 0;
    let mut slots = HashMap::new();
    for insn in insns {
        if let Insn::Label(label) = insn {
            slots.insert(*label, slot);
        }
        slot += insn.slots();
    }
    slots
}

fn successors(
    function: &[Insn],
    places: &HashMap<Label, usize>,
    place: usize,
) -> impl Iterator<Item = usize> + use<> {
    let insn = &function[place];
    let next = (insn.falls_through() && place + 1 < function.len()).then_some(place + 1);
    next.into_iter().chain(insn.target().and_then(|label| places.get(&label).copied()))
}

/// Drops what no path reaches, which the verifier would reject, and jumps that skip nothing.
pub(super) fn without_dead_code(function: Vec<Insn>) -> Vec<Insn> {
    let places = label_places(&function);
    let mut reached = vec![false; function.len()];
    let mut pending = vec![0];
    while let Some(place) = pending.pop() {
        if reached.get(place) == Some(&false) {
            reached[place] = true;
            pending.extend(successors(&function, &places, place));
        }
    }
    let mut kept: Vec<Option<Insn>> = Vec::new();
    // The places in `kept` of the instructions that take room.
    let mut real: Vec<usize> = Vec::new();
    for (insn, _) in function.into_iter().zip(reached).filter(|(_, reached)| *reached) {
        if let Insn::Label(label) = insn
            && let Some(jump) =
                real.pop_if(|last| kept[*last].as_ref().and_then(Insn::target) == Some(label))
        {
            kept[jump] = None;
        }
        real.extend((insn.slots() > 0).then_some(kept.len()));
        kept.push(Some(insn));
    }
    kept.into_iter().flatten().collect()
}

/// A set of the stack's bytes: a mask for each 8-byte slot, from the frame pointer down.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Bytes([u8; STACK_SIZE as usize / 8]);

impl Bytes {
    const NONE: Self = Self([0; _]);

    fn each(offset: i16, len: u16) -> impl Iterator<Item = (usize, u8)> {
        let depths = (0..i32::from(len)).map(move |byte| -1 - i32::from(offset) - byte);
        depths
            .filter(|depth| (0..STACK_SIZE.cast_signed()).contains(depth))
            .map(|depth| (depth as usize / 8, 1 << (depth % 8)))
    }

    fn after(mut self, insn: &Insn) -> Self {
        let (offset, len) = match insn {
            Insn::Store(width, Near(Reg::R10, offset), _) => (*offset, *width as u16),
            Insn::WritesStack(offset, len) => (*offset, *len),
            _ => return self,
        };
        Self::each(offset, len).for_each(|(slot, bit)| self.0[slot] |= bit);
        self
    }

    fn common(self, other: Self) -> Self {
        Self(std::array::from_fn(|slot| self.0[slot] & other.0[slot]))
    }
}

/// For each instruction, the bytes that every path to it has written.
fn written_before(function: &[Insn]) -> Vec<Option<Bytes>> {
    let places = label_places(function);
    let mut written = vec![None; function.len()];
    let mut pending = BTreeSet::new();
    if let Some(first) = written.first_mut() {
        *first = Some(Bytes::NONE);
        pending.insert(0);
    }
    while let Some(place) = pending.pop_first() {
        let after = written[place].unwrap_or(Bytes::NONE).after(&function[place]);
        for next in successors(function, &places, place) {
            let merged = Some(written[next].map_or(after, |known: Bytes| known.common(after)));
            if std::mem::replace(&mut written[next], merged) != merged {
                pending.insert(next);
            }
        }
    }
    written
}

/// Zeroes the slots that some path reads before writing them, at the last
/// [`Insn::PrepareStack`] before that read.
pub(super) fn prepare_stack(function: Vec<Insn>) -> Vec<Insn> {
    let mut unwritten: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    let mut marker = 0;
    for (place, (insn, written)) in function.iter().zip(written_before(&function)).enumerate() {
        let (offset, len) = match insn {
            Insn::Load(width, _, Near(Reg::R10, offset)) => (*offset, *width as u16),
            Insn::ReadsStack(offset, len) => (*offset, *len),
            Insn::PrepareStack => {
                marker = place;
                continue;
            }
            _ => continue,
        };
        let written = written.unwrap_or(Bytes::NONE);
        let missing = Bytes::each(offset, len).filter(|(slot, bit)| written.0[*slot] & bit == 0);
        unwritten.entry(marker).or_default().extend(missing.map(|(slot, _)| slot));
    }
    let zero = |slot: usize| {
        Insn::Store(Width::W64, Near(Reg::R10, -8 - 8 * slot as i16), Operand::Imm(0))
    };
    let mut prepared = Vec::with_capacity(function.len());
    for (place, insn) in function.into_iter().enumerate() {
        prepared.push(insn);
        prepared.extend(unwritten.remove(&place).into_iter().flatten().map(zero));
    }
    prepared
}

/// Splits forward jumps that are too long for 16 bits into hops. Each hop lands on a bridge: a
/// short run of jumps that the surrounding code skips.
pub(super) fn bridge_long_jumps(
    function: Vec<Insn>,
    mut new_label: impl FnMut() -> Label,
) -> Vec<Insn> {
    let slots = label_slots(function.iter());
    let is_far = |target: Label, from: usize| {
        slots.get(&target).is_some_and(|slot| *slot > from + BRIDGE_SPACING)
    };
    // For each far target, its stop on the next bridge.
    let mut stops: BTreeMap<Label, Label> = BTreeMap::new();
    let mut bridged: Vec<Insn> = Vec::with_capacity(function.len());
    let (mut slot, mut last_bridge) = (0, 0);
    for mut insn in function {
        let reachable = bridged.last().is_some_and(Insn::falls_through);
        if slot >= last_bridge + BRIDGE_SPACING && reachable {
            last_bridge = slot;
            let beyond = new_label();
            bridged.push(Insn::Jump(beyond));
            for (target, stop) in std::mem::take(&mut stops) {
                let far = is_far(target, slot);
                let next = if far { *stops.entry(target).or_insert(new_label()) } else { target };
                bridged.extend([Insn::Label(stop), Insn::Jump(next)]);
            }
            bridged.push(Insn::Label(beyond));
        }
        if let Insn::Label(label) = insn {
            bridged.extend(stops.remove(&label).map(Insn::Label));
        }
        if let Some(target) = insn.target().filter(|target| is_far(*target, slot)) {
            insn.retarget(*stops.entry(target).or_insert_with(&mut new_label));
        }
        slot += insn.slots();
        bridged.push(insn);
    }
    bridged
}
