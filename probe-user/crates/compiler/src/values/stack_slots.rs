//! Checks what DWARF says of a variable against what the function's code does with its stack frame.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use probe_binary::arch::{Flow, Instruction, StackAccess, StackEffect, abi};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Language, LineRow, Position, Scope, Variable, View};
use probe_binary::debuginfo::frames::CallFrame;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::arch::Register;
use probe_common::plan::{BinaryOp, Expr, Space};

use super::frame::call_frame_at;
use crate::places::CodeSpot;

/// The optimiser can move a store across a site. This many bytes of code are searched on each side.
const FARTHEST_MOVE: u64 = 1024;

/// Compilers copy less than this with plain moves, even at `-Os`.
const SMALLEST_BLOCK: u64 = 12;

/// A place in the frame: an offset from the CFA or, where that can't be told, from a register.
type StackSlot = (Option<Register>, i64);

/// What a contiguous part of a function does with its frame.
struct FrameUse {
    /// The binary's place in memory, and the code's address in it.
    identity: (usize, u64),
    code: Vec<Instruction>,
    accesses: Vec<(StackAccess, StackSlot)>,
}

impl FrameUse {
    fn of(binary: &Binary, piece: &Range<u64>) -> Rc<Self> {
        thread_local! {
            /// Sites come in the order of their functions, so the latest two parts are enough to
            /// keep: a function's lines go back and forth between its hot and its cold one.
            static LATEST: RefCell<[Option<Rc<FrameUse>>; 2]> = RefCell::default();
        }
        let identity = (std::ptr::from_ref(binary).addr(), piece.start);
        let read = || {
            let code = binary.machine_code(piece);
            let with_slot =
                |it: StackAccess| (it, normalized(binary, it.base, it.offset, it.address));
            let accesses = code.stack_accesses().into_iter().map(with_slot);

            Rc::new(Self { identity, code: code.decode(), accesses: accesses.collect() })
        };
        LATEST.with_borrow_mut(|[latest, earlier]| {
            if latest.as_ref().is_some_and(|known| known.identity != identity) {
                std::mem::swap(latest, earlier);
            }
            latest.take_if(|known| known.identity != identity);
            latest.get_or_insert_with(read).clone()
        })
    }
}

fn normalized(binary: &Binary, base: Register, offset: i64, address: u64) -> StackSlot {
    match binary.frames().call_frame(address) {
        Some(CallFrame::Offset(register, distance)) if base == register => {
            (None, offset.wrapping_sub(distance))
        }
        _ => (Some(base), offset),
    }
}

/// A function's use of its frame, as seen from one site.
pub(super) struct StackSlots<'a> {
    code: &'a CodeSpot,
    scope: Scope,
    frame: Rc<FrameUse>,
    /// The straight-line code around the site. It starts at the last jump target, and runs through
    /// calls and conditional branches to the next unconditional jump or return.
    straight: Range<u64>,
}

impl<'a> StackSlots<'a> {
    pub(super) fn new(code: &'a CodeSpot, scope: Scope) -> Self {
        let here = code.address();
        let piece = scope.function().ranges().find(|it| it.contains(&here)).unwrap_or_default();
        let frame = FrameUse::of(code.binary, &piece);
        let mut straight = here.saturating_sub(FARTHEST_MOVE)..here.saturating_add(FARTHEST_MOVE);
        for one in &frame.code {
            let runs_on = matches!(one.flow, Flow::Next | Flow::Call(_) | Flow::Branch { .. });
            if let Some(target) = one.jump_target().filter(|target| *target <= here) {
                straight.start = straight.start.max(target);
            }
            match one.address < here {
                true if !runs_on => straight.start = straight.start.max(one.end()),
                false if !runs_on => straight.end = straight.end.min(one.address),
                _ => {}
            }
        }
        Self { code, scope, frame, straight }
    }

    /// The instructions in a range that store to these bytes of a variable, or take its address.
    fn touching(
        &self,
        range: Range<u64>,
        variable: StackSlot,
        bytes: &Range<u64>,
    ) -> impl DoubleEndedIterator<Item = &StackAccess> {
        let touches = move |(access, (base, offset)): &&(StackAccess, StackSlot)| {
            let start = i128::from(*offset) - i128::from(variable.1);
            let reaches = match access.effect {
                StackEffect::Store(size) => start + i128::from(size) > bytes.start.into(),
                StackEffect::TakeAddress => start >= 0,
                StackEffect::BlockStore => false,
            };
            *base == variable.0 && reaches && start < bytes.end.into()
        };
        self.accesses_in(range).iter().filter(touches).map(|(access, _)| access)
    }

    fn accesses_in(&self, range: Range<u64>) -> &[(StackAccess, StackSlot)] {
        let all = &self.frame.accesses;
        let position = |address| all.partition_point(|(it, _)| it.address < address);
        all.get(position(range.start)..position(range.end)).unwrap_or_default()
    }

    fn slot_at(&self, location: &Location) -> Option<StackSlot> {
        let Location::Memory(_, address) = location else { return None };
        let (base, offset) = match address {
            Expr::Binary(BinaryOp::Add, base, offset) => (&**base, offset.as_const()?),
            base => (base, 0),
        };
        let Expr::Register(base) = base else { return None };
        Some(normalized(self.code.binary, *base, offset.cast_signed(), self.code.address()))
    }

    /// Whether the function stores at this offset from the CFA, or takes the address.
    pub(super) fn fills(&self, offset: i64) -> bool {
        self.touching(0..u64::MAX, (None, offset), &(0..1)).next().is_some()
    }

    /// Marks as optimised out the members of a stack variable that don't hold their value at the
    /// site. DWARF gives one slot for the whole scope, but the optimiser moves and drops stores.
    pub(super) fn without_unsettled(
        &self,
        location: Location,
        ty: &Type,
        is_entry: bool,
    ) -> Location {
        if let Location::Pieces(pieces) = location {
            let check = |(bits, piece): (u64, Location)| {
                let whole = 0..bits.div_ceil(8);
                let slot = self.slot_at(&piece);
                let is_unsettled = slot.is_some_and(|it| self.is_unsettled(it, &whole, is_entry));
                (bits, if is_unsettled { Location::OPTIMIZED_OUT } else { piece })
            };
            return Location::Pieces(pieces.into_iter().map(check).collect());
        }
        if let Location::Memory(space, Expr::Load { address, .. }) = &location {
            let pointer = self.slot_at(&Location::Memory(*space, (**address).clone()));
            let is_unsettled = pointer.is_some_and(|it| self.is_unsettled(it, &(0..8), is_entry));
            return if is_unsettled { Location::OPTIMIZED_OUT } else { location };
        }
        let Some(slot) = self.slot_at(&location) else { return location };
        if ty.size() >= Some(SMALLEST_BLOCK) && self.awaits_block_store() {
            return Location::OPTIMIZED_OUT;
        }
        let mut holes = abi::scalars(ty).unwrap_or_default();
        holes.retain(|bytes| self.is_unsettled(slot, bytes, is_entry));
        let (mut pieces, mut end) = (Vec::new(), 0);
        // The members of a union overlap.
        holes.sort_by_key(|hole| hole.start);
        for hole in holes {
            let (start, next) = (hole.start.max(end), hole.end.max(end));
            pieces.push(((start - end).saturating_mul(8), location.part(end, Some(start - end))));
            pieces.push(((next - start).saturating_mul(8), Location::OPTIMIZED_OUT));
            end = next;
        }
        if pieces.is_empty() {
            return location;
        }
        let rest = ty.size().unwrap_or(end).saturating_sub(end);
        pieces.push((rest.saturating_mul(8), location.part(end, Some(rest))));
        pieces.retain(|(bits, _)| *bits > 0);
        Location::Pieces(pieces)
    }

    /// Whether these bytes may differ from their value in the source: a later statement's store has
    /// already run, or an earlier statement's store or the first store has yet to run.
    fn is_unsettled(&self, slot: StackSlot, bytes: &Range<u64>, is_entry: bool) -> bool {
        // For a variable that has no slot, Go's DWARF gives the slot of a saved frame pointer.
        if slot == (None, self.code.binary.arch().go_frame_pointer_offset())
            && self.scope.unit().language == Language::Go
        {
            return true;
        }
        let here = self.code.address();
        let touching = |range| self.touching(range, slot, bytes);
        let stores = |range| touching(range).filter(|it| it.effect != StackEffect::TakeAddress);
        if stores(self.straight.start..here)
            .next_back()
            .is_some_and(|it| self.begins_after_site(it))
        {
            return true;
        }
        let mut later = stores(here..self.straight.end).peekable();
        if is_entry {
            // An earlier inlined copy may have had the same slot, so no earlier store proves anything.
            // An argument may also be copied by `memcpy`, so taking the address counts as a store.
            return later.any(|store| self.is_in_call(store))
                || touching(here..self.straight.end).any(|it| !self.begins_after_site(it));
        }
        // The caller has filled the slots at and above the CFA.
        let was_filled = || matches!(slot, (None, 0..)) || touching(0..here).next_back().is_some();
        (later.peek().is_some() && !was_filled())
            || later.any(|it| !self.begins_after_site(it) || self.is_put_off(it))
    }

    /// Whether the optimiser has put a store of an earlier line after the site, with no branch between.
    fn is_put_off(&self, access: &StackAccess) -> bool {
        let unit = self.scope.unit();
        let is_earlier = unit.row_at(access.address).is_some_and(|row| {
            unit.file_of(row) == self.code.file
                && self.code.line.is_some_and(|own| (1..own).contains(&row.line))
        });
        let mut between = self
            .frame
            .code
            .iter()
            .filter(|one| (self.code.address()..access.address).contains(&one.address));
        is_earlier && between.all(|one| one.flow == Flow::Next) && !self.scope.is_unoptimized()
    }

    /// Whether an instruction belongs to the site's inlined call, or to the passing of its arguments.
    fn is_in_call(&self, access: &StackAccess) -> bool {
        self.scope.instance().contains(access.address) || !self.begins_after_site(access)
    }

    fn awaits_block_store(&self) -> bool {
        let mut later = self.accesses_in(self.code.address()..self.straight.end).iter();
        later.any(|(it, _)| it.effect == StackEffect::BlockStore && !self.begins_after_site(it))
    }

    /// Whether an instruction belongs to the site's own statement, or to one that follows it.
    fn begins_after_site(&self, access: &StackAccess) -> bool {
        let unit = self.scope.unit();
        let Some(own) = unit.row_at(access.address) else { return false };
        let starts_it = |row: &&LineRow| {
            row.is_statement && row.line == own.line && unit.file_of(row) == unit.file_of(own)
        };
        let is_after_site = |row: &LineRow| {
            let position = unit.position_of(row);
            position >= self.code.position
                || (self.code.position.view == View::Last && row.address == self.code.address())
        };
        // In an unrolled loop the line starts several times, so the nearest start is used.
        let starts = unit.rows_in(&self.straight).filter(starts_it);
        starts.min_by_key(|row| row.address.abs_diff(access.address)).is_some_and(is_after_site)
    }

    /// gcc's DWARF keeps giving a parameter's initial value after the code has spilled it and passed
    /// its address on. The value is then absent unless it equals the spilled copy at the hit.
    pub(super) fn unless_changed_in_frame(
        &self,
        location: Location,
        parameter: &Variable,
        space: Space,
    ) -> Location {
        let entry = self.scope.function().entry().unwrap_or_default();
        let first = parameter.die.describe(Some(Position { address: entry, view: View::Step(0) }));
        let register = first.registers().first().copied();
        let Some((register, size)) = register.zip(parameter.die.type_of().size()) else {
            return location;
        };
        let is_address_taken = |slot: &StackSlot| {
            let mut all = self.frame.accesses.iter();
            all.any(|(it, own)| it.effect == StackEffect::TakeAddress && own == slot)
        };
        let copies = self.accesses_in(0..self.code.address()).iter().filter(|(it, _)| {
            it.effect == StackEffect::Store(size.min(8)) && it.stores_argument(register)
        });
        let mut homes = copies.map(|(_, slot)| *slot).filter(is_address_taken);
        let Some((base, offset)) = homes.find(|slot| !self.is_of_a_variable(*slot)) else {
            return location;
        };
        if size > 8 {
            return Location::OPTIMIZED_OUT;
        }
        let bits = size as u8 * 8;
        let base = base.map_or_else(|| call_frame_at(self.code), Expr::Register);
        let in_frame = Location::memory(space, base.plus(offset.cast_unsigned())).bits(0, bits);
        let described = location.bits(0, bits).extend(bits, false);
        let agrees = described.clone().binary(BinaryOp::Eq, in_frame);
        Location::word(agrees.select(described, Expr::Absent(Status::OptimizedOut)))
    }

    fn is_of_a_variable(&self, slot: StackSlot) -> bool {
        let blocks = self.scope.function().instances().flat_map(Scope::blocks);
        blocks.flat_map(Scope::variables).any(|variable| {
            let own = variable.die.describe(None).slot(self.scope);
            let size = variable.die.type_of().size().unwrap_or(0);
            own.is_some_and(|(base, start)| {
                base == slot.0 && slot.1.wrapping_sub(start).cast_unsigned() < size
            })
        })
    }
}
