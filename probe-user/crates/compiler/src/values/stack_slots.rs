//! Checks what DWARF says of a variable against what the function's code does with its stack frame.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use probe_binary::arch::{
    Flow, FrameAddresses, Instruction, StackAccess, StackEffect, StackSlot, abi,
};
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

/// What a contiguous part of a function does with its frame.
struct FrameUse {
    /// The binary's place in memory, and the code's address in it.
    identity: (usize, u64),
    code: Vec<Instruction>,
    accesses: Vec<StackAccess>,
    addresses: FrameAddresses,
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
            let (accesses, addresses) = code.stack_accesses(&|at| cfa_rule(binary, at));
            Rc::new(Self { identity, code: code.decode(), accesses, addresses })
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

fn cfa_rule(binary: &Binary, address: u64) -> Option<(Register, i64)> {
    match binary.frames().call_frame(address)? {
        CallFrame::Offset(register, distance) => Some((register, distance)),
        _ => None,
    }
}

/// A function's use of its frame, as seen from one site.
pub(super) struct StackSlots<'a> {
    code: &'a CodeSpot,
    scope: Scope,
    frame: Rc<FrameUse>,
    /// The code around the site that is searched for moved stores. It starts at the last jump target,
    /// and runs through calls and conditional branches to the next unconditional jump or return.
    window: Range<u64>,
}

impl<'a> StackSlots<'a> {
    pub(super) fn new(code: &'a CodeSpot, scope: Scope) -> Self {
        let here = code.address();
        let piece = scope.function().ranges().find(|it| it.contains(&here)).unwrap_or_default();
        let frame = FrameUse::of(code.binary, &piece);
        let mut window = here.saturating_sub(FARTHEST_MOVE)..here.saturating_add(FARTHEST_MOVE);
        for one in &frame.code {
            let runs_on = matches!(one.flow, Flow::Next | Flow::Call(_) | Flow::Branch { .. });
            if let Some(target) = one.jump_target().filter(|target| *target <= here) {
                window.start = window.start.max(target);
            }
            match one.address < here {
                true if !runs_on => window.start = window.start.max(one.end()),
                false if !runs_on => window.end = window.end.min(one.address),
                _ => {}
            }
        }
        Self { code, scope, frame, window }
    }

    /// The instructions that lead to the site, back to the last call or jump.
    pub(super) fn straight_code_before(&self) -> Range<u64> {
        let (all, here) = (&self.frame.code, self.code.address());
        let before = all[..all.partition_point(|one| one.address < here)].iter().rev();
        let straight =
            |one: &&Instruction| one.flow == Flow::Next && one.address >= self.window.start;
        before.take_while(straight).last().map_or(here, |one| one.address)..here
    }

    /// The instructions from the site on, up to the next call or jump.
    pub(super) fn straight_code_after(&self) -> impl Iterator<Item = &Instruction> {
        let (all, here) = (&self.frame.code, self.code.address());
        let ahead = all[all.partition_point(|one| one.address < here)..].iter();
        ahead.take_while(|one| one.flow == Flow::Next && one.address < self.window.end)
    }

    /// The instructions in a range that store to these bytes of a variable, or take its address.
    fn touching(
        &self,
        range: Range<u64>,
        variable: StackSlot,
        bytes: &Range<u64>,
    ) -> impl DoubleEndedIterator<Item = &StackAccess> {
        let touches = move |access: &&StackAccess| {
            let start = i128::from(access.slot.1) - i128::from(variable.1);
            let reaches = match access.effect {
                StackEffect::Store(size) => start + i128::from(size) > bytes.start.into(),
                StackEffect::TakeAddress => start >= 0,
                StackEffect::BlockStore => false,
            };
            access.slot.0 == variable.0 && reaches && start < bytes.end.into()
        };
        self.accesses_in(range).iter().filter(touches)
    }

    fn accesses_in(&self, range: Range<u64>) -> &[StackAccess] {
        let all = &self.frame.accesses;
        let position = |address| all.partition_point(|it| it.address < address);
        all.get(position(range.start)..position(range.end)).unwrap_or_default()
    }

    fn slot_at(&self, location: &Location) -> Option<StackSlot> {
        let Location::Memory(_, address) = location else { return None };
        self.slot_of(address)
    }

    fn slot_of(&self, address: &Expr) -> Option<StackSlot> {
        let (base, offset) = match address {
            Expr::Binary(BinaryOp::Add, base, offset) => (&**base, offset.as_const()?),
            base => (base, 0),
        };
        let (known, here, offset) =
            (&self.frame.addresses, self.code.address(), offset.cast_signed());
        match base {
            Expr::Register(base) => {
                known.slot((*base, offset), here, &|at| cfa_rule(self.code.binary, at))
            }
            Expr::Load { address, .. } => known.via_spilled(self.slot_of(address)?, offset, here),
            _ => None,
        }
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
        if let Location::Memory(_, Expr::Load { address, .. }) = &location
            && self.slot_of(address).is_some_and(|it| self.is_unsettled(it, &(0..8), is_entry))
        {
            return Location::OPTIMIZED_OUT;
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
        let mut later = stores(here..self.window.end).peekable();
        if self.code.is_function_start && !self.code.is_inlined() {
            return later.any(|it| self.was_sunk_past_site(it));
        }
        if stores(self.window.start..here)
            .next_back()
            .is_some_and(|it| self.is_of_this_or_later_statement(it))
        {
            return true;
        }
        if is_entry {
            // An earlier inlined copy may have had the same slot, so no earlier store proves anything.
            // An argument may also be copied by `memcpy`, so taking the address counts as a store.
            return later.any(|store| self.is_in_call(store) || self.was_sunk_past_site(store))
                || touching(here..self.window.end)
                    .any(|it| !self.is_of_this_or_later_statement(it));
        }
        // The caller has filled the slots at and above the CFA.
        let was_filled = || matches!(slot, (None, 0..)) || touching(0..here).next_back().is_some();
        (later.peek().is_some() && !was_filled())
            || later
                .any(|it| !self.is_of_this_or_later_statement(it) || self.was_sunk_past_site(it))
    }

    /// Whether the optimiser has put a store of an earlier line, or of the caller, after the site,
    /// with no branch between. At a function's start, that is any store of a parameter.
    fn was_sunk_past_site(&self, access: &StackAccess) -> bool {
        let is_own_or_later = || {
            let (file, line) = self.statement_of(access.address);
            file == self.code.file && line >= self.code.line
        };
        access.address
            <= self.straight_code_after().last().map_or(self.code.address(), Instruction::end)
            && (self.code.is_function_start || !is_own_or_later())
            && self.has_variable_outside_memory()
    }

    /// The file and line, in the site's own function, of the statement that an instruction is for.
    fn statement_of(&self, address: u64) -> (Option<&'static str>, Option<u32>) {
        let (unit, own) = (self.scope.unit(), self.scope.instance());
        let innermost = self.scope.function().innermost_at(address);
        if innermost.instance() == own {
            let row = unit.row_at(address);
            return (row.and_then(|row| unit.file_of(row)), row.map(|row| row.line));
        }
        let callee = innermost.calls().find(|call| call.inlined_in() == Some(own));
        callee.map(Scope::call_site).unwrap_or_default()
    }

    /// Whether an instruction belongs to the site's inlined call, or to the passing of its arguments.
    fn is_in_call(&self, access: &StackAccess) -> bool {
        self.scope.instance().contains(access.address)
            || !self.is_of_this_or_later_statement(access)
    }

    /// That shows optimised code, even where the function's own variables are all in memory.
    fn has_variable_outside_memory(&self) -> bool {
        self.variables().any(|variable| !variable.die.stays_in_memory())
    }

    /// Those of all of the function's blocks and inlined calls.
    fn variables(&self) -> impl Iterator<Item = Variable> {
        self.scope.function().instances().flat_map(Scope::blocks).flat_map(Scope::variables)
    }

    fn awaits_block_store(&self) -> bool {
        let mut later = self.accesses_in(self.code.address()..self.window.end).iter();
        later.any(|it| {
            it.effect == StackEffect::BlockStore && !self.is_of_this_or_later_statement(it)
        })
    }

    /// Whether an instruction belongs to the site's own statement, or to one that follows it.
    fn is_of_this_or_later_statement(&self, access: &StackAccess) -> bool {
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
        let starts = unit.rows_in(&self.window).filter(starts_it);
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
            all.any(|it| it.effect == StackEffect::TakeAddress && it.slot == *slot)
        };
        let copies = self.accesses_in(0..self.code.address()).iter().filter(|it| {
            it.effect == StackEffect::Store(size.min(8)) && it.stores_argument(register)
        });
        let mut homes = copies.map(|it| it.slot).filter(is_address_taken);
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
        self.variables().any(|variable| {
            let own = variable.die.describe(None).slot(self.scope).and_then(|(base, offset)| {
                let in_register =
                    |base| self.slot_of(&Expr::Register(base).plus(offset.cast_unsigned()));
                base.map_or(Some((None, offset)), in_register)
            });
            let size = variable.die.type_of().size().unwrap_or(0);
            own.is_some_and(|(base, start)| {
                base == slot.0 && slot.1.wrapping_sub(start).cast_unsigned() < size
            })
        })
    }
}
