//! All the ways by which control comes to one instruction of a program.

use std::ops::Range;

use probe_binary::arch::{self, Flow, Instruction};
use probe_binary::debuginfo::binary::Binary;

/// The most entries that are read from a possible jump table.
const LONGEST_TABLE: u64 = 1 << 16;

#[derive(Default)]
pub(super) struct Entrances {
    /// The previous instruction, if that can fall through to it.
    pub(super) before: Option<Instruction>,
    /// The direct jumps and branches, those of other functions too.
    pub(super) jumps: Vec<Instruction>,
    /// There may be others: it is called, or a pointer or a `switch`'s table leads there.
    pub(super) has_others: bool,
}

impl Entrances {
    pub(super) fn of(binary: &Binary, address: u64) -> Self {
        let Some(piece) = binary.piece_at(address) else {
            return Self { has_others: true, ..Self::default() };
        };
        let code = trusted_code(binary, &piece);
        let runs_on = |one: &&Instruction| one.end() == address && one.falls_through();
        // Two bytes of data can look like a jump, and a probe on them would change that data.
        let is_jump = |one: &Instruction| one.jump_target().is_some() && is_confirmed(binary, one);
        let (mut jumps, others): (Vec<_>, Vec<_>) = binary.users_of(address).partition(is_jump);
        jumps.extend(code.iter().filter(|one| one.jump_target() == Some(address)));
        jumps.sort_by_key(|jump| jump.address);
        jumps.dedup();
        let has_switch = code.iter().any(|one| one.flow == Flow::IndirectJump);
        let has_others = address == piece.start
            || code.iter().all(|one| one.address != address)
            || !others.is_empty()
            || binary.references().is_in_data(address)
            || (has_switch && is_in_table_of_distances(binary, &piece, address));
        Self { before: code.iter().find(runs_on).copied(), jumps, has_others }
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

/// Position-independent code keeps each case of a `switch` as its distance from the table's start.
/// Any address that the code names is tried as such a table, for as long as it leads into code.
fn is_in_table_of_distances(binary: &Binary, piece: &Range<u64>, address: u64) -> bool {
    let case = |table: u64, index: u64| {
        arch::switch_case(table, index, |entry| binary.code(entry))
            .filter(|target| binary.is_code(*target))
    };
    binary.addresses_named(piece).into_iter().any(|table| {
        (0..LONGEST_TABLE).map_while(|index| case(table, index)).any(|target| target == address)
    })
}
