//! All the ways by which control comes to one instruction of a program.

use std::ops::Range;

use probe_binary::arch::{self, Flow, Instruction, SwitchTable};
use probe_binary::debuginfo::binary::Binary;
use rustc_hash::{FxHashMap, FxHashSet};

/// The most entries that are read from a possible jump table.
const LONGEST_TABLE: u64 = 1 << 16;

#[derive(Default)]
pub(crate) struct Entrances {
    /// The previous instruction, if that can fall through to it.
    pub(crate) before: Option<Instruction>,
    /// The direct jumps and branches, those of other functions too.
    pub(crate) jumps: Vec<Instruction>,
    /// There may be others: it is called, or a pointer or a `switch`'s table leads there.
    pub(crate) has_others: bool,
}

/// The entrances of all the instructions in one contiguous piece of a function.
pub(crate) struct EntranceMap<'a> {
    binary: &'a Binary,
    pub(crate) piece: Range<u64>,
    code: Vec<Instruction>,
    /// The function's own jumps, by their targets.
    jumps: FxHashMap<u64, Vec<Instruction>>,
    cases: FxHashSet<u64>,
    /// Only those jumps lead into it, so the rest of the binary need not be decoded.
    pub(crate) is_closed: bool,
}

impl Entrances {
    pub(super) fn of(binary: &Binary, address: u64) -> Self {
        let unknown = Self { has_others: true, ..Self::default() };
        EntranceMap::around(binary, address).map_or(unknown, |map| map.to(address))
    }

    pub(crate) fn is_only_from_before(&self) -> bool {
        self.jumps.is_empty() && !self.has_others
    }
}

impl<'a> EntranceMap<'a> {
    pub(crate) fn around(binary: &'a Binary, address: u64) -> Option<Self> {
        let piece = binary.piece_at(address)?;
        let code = trusted_code(binary, &piece);
        // A compiler never jumps into another function, and DWARF lists all the pieces of this one.
        let whole = binary.is_compiled(address).then(|| binary.instructions(address));
        let is_inside = |address: &u64| *address != piece.start && piece.contains(address);
        let is_indirect = |one: &Instruction| {
            let outside = one.jump_target().filter(|target| !piece.contains(target));
            let thunk = outside.and_then(|target| binary.thunk_at(target));
            thunk.map_or(one.flow, |thunk| thunk.flow) == Flow::IndirectJump
        };
        let is_closed = whole.as_ref().is_some_and(|whole| !whole.iter().any(is_indirect))
            && binary.restartable_sequences().is_empty()
            && !binary.addresses_named(&piece).iter().any(is_inside);
        let mut jumps: FxHashMap<u64, Vec<Instruction>> = FxHashMap::default();
        for one in whole.as_ref().filter(|_| is_closed).unwrap_or(&code) {
            one.jump_target().into_iter().for_each(|to| jumps.entry(to).or_default().push(*one));
        }
        let has_switch = code.iter().any(|one| one.flow == Flow::IndirectJump);
        let cases = if has_switch { cases_by_distance(binary, &piece) } else { Default::default() };
        Some(Self { binary, piece, code, jumps, cases, is_closed })
    }

    pub(crate) fn instruction(&self, address: u64) -> Option<Instruction> {
        self.code.binary_search_by_key(&address, |one| one.address).ok().map(|at| self.code[at])
    }

    pub(crate) fn to(&self, address: u64) -> Entrances {
        let binary = self.binary;
        let mut jumps = self.jumps.get(&address).cloned().unwrap_or_default();
        let mut has_others = address == self.piece.start
            || self.instruction(address).is_none()
            || self.cases.contains(&address);
        if !self.is_closed {
            // Two bytes of data can look like a jump, and a probe on them would change that data.
            let is_jump =
                |one: &Instruction| one.jump_target().is_some() && is_confirmed(binary, one);
            let (foreign, others): (Vec<_>, Vec<_>) = binary.users_of(address).partition(is_jump);
            jumps.extend(foreign);
            jumps.sort_by_key(|jump| jump.address);
            jumps.dedup();
            has_others |= !others.is_empty() || binary.references().is_in_data(address);
        }
        let earlier = &self.code[..self.code.partition_point(|one| one.address < address)];
        let before = earlier.last().filter(|one| one.end() == address && one.falls_through());
        Entrances { before: before.copied(), jumps, has_others }
    }
}

/// Whether something that a linear sweep of the binary decoded is certainly an instruction, and not
/// data.
pub(super) fn is_confirmed(binary: &Binary, one: &Instruction) -> bool {
    binary.piece_at(one.address).is_some_and(|piece| trusted_code(binary, &piece).contains(one))
}

/// The instructions of a piece of code. If the piece refers to its own bytes, or doesn't decode to
/// its end, it may contain data. Then only the instructions that direct control flow reaches are
/// trusted.
fn trusted_code(binary: &Binary, piece: &Range<u64>) -> Vec<Instruction> {
    let whole = binary.machine_code(piece);
    let is_inside = |address: &u64| *address != piece.start && piece.contains(address);
    let code = whole.decode();
    let is_whole = code.last().is_some_and(|last| last.end() == piece.end);
    if is_whole && !binary.addresses_named(piece).iter().any(is_inside) {
        return code;
    }
    let rest = |from| Some(whole.starting_at(from));
    arch::reached_from(piece.start, rest).unwrap_or_default().into_values().collect()
}

/// Each possible table of a `switch` is read for as long as it leads into code. With an unknown
/// table, any instruction may be a case.
fn cases_by_distance(binary: &Binary, piece: &Range<u64>) -> FxHashSet<u64> {
    let (code, is_fixed) =
        (binary.machine_code(piece), binary.image.is_some_and(|it| it.is_at_fixed_address()));
    let Some(tables) = code.switch_tables(is_fixed) else {
        return code.decode().iter().map(|one| one.address).collect();
    };
    let cases = |table: SwitchTable| {
        let case = move |index| {
            table
                .case(index, |entry| binary.code(entry))
                .filter(|it| table.may_lead_to(*it, piece) && binary.is_code(*it))
        };
        (0..LONGEST_TABLE).map_while(case)
    };
    FxHashSet::from_iter(tables)
        .into_iter()
        .flat_map(cases)
        .filter(|target| piece.contains(target))
        .collect()
}
