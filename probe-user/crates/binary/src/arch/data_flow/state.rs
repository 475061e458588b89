//! Where the value of each register comes from, and how one instruction changes that.

use probe_common::arch::{Arch, Register};

use super::Place;
use crate::arch::effects::{Access, Effects, Source};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    Unknown,
    /// The low bytes of what the caller left there.
    Argument(Place, u64),
    /// The address at this offset from the CFA.
    Frame(i64),
    /// The word that was at this offset from the CFA, in the function's own frame.
    Reloaded(i64),
    /// What the call at this address left in that register.
    Result(u64, Register),
}

/// No architecture has more general registers.
const MOST_REGISTERS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct State {
    arch: Arch,
    /// By DWARF's numbers.
    origins: [Origin; MOST_REGISTERS],
}

impl State {
    pub(super) fn unknown(arch: Arch) -> Self {
        Self { arch, origins: [Origin::Unknown; MOST_REGISTERS] }
    }

    pub(super) fn at_entry(arch: Arch) -> Self {
        let mut state = Self::unknown(arch);
        for register in arch.caller_saved() {
            state.set(register, Origin::Argument(Place::Register(register), 8));
        }
        state.set(Register::Sp, Origin::Frame(-arch.pushed_by_call().cast_signed()));
        state
    }

    /// What it knows of the stack pointer and the frame pointer. `None` unless a frame is set up.
    pub(super) fn only_frame(&self) -> Option<Self> {
        let mut kept = Self::unknown(self.arch);
        for register in [Register::Sp, self.arch.frame_pointer()] {
            kept.set(register, self.in_frame(register, 0).map_or(Origin::Unknown, Origin::Frame));
        }
        (self.get(Register::Sp) != Self::at_entry(self.arch).get(Register::Sp)).then_some(kept)
    }

    pub(super) fn get(&self, register: Register) -> Origin {
        self.origins
            .get(usize::from(self.arch.dwarf_number(register)))
            .copied()
            .unwrap_or(Origin::Unknown)
    }

    fn set(&mut self, register: Register, origin: Origin) {
        if let Some(own) = self.origins.get_mut(usize::from(self.arch.dwarf_number(register))) {
            *own = origin;
        }
    }

    pub(super) fn meet(&self, other: &Self) -> Self {
        let both = |at: usize| Some(self.origins[at]).filter(|own| *own == other.origins[at]);
        Self { origins: std::array::from_fn(|at| both(at).unwrap_or(Origin::Unknown)), ..*self }
    }

    /// The offset from the CFA of a sum, if the register points into the stack.
    pub(super) fn in_frame(&self, base: Register, plus: i64) -> Option<i64> {
        match self.get(base) {
            Origin::Frame(offset) => Some(offset.wrapping_add(plus)),
            _ => None,
        }
    }

    /// The same, of a load or a store.
    fn slot_of(&self, access: &Access) -> Option<i64> {
        self.in_frame(access.base.filter(|_| !access.is_indexed)?, access.offset)
    }

    pub(super) fn origin_of(&self, source: Source) -> Origin {
        let (origin, size) = match source {
            Source::Copy(register, size) => (self.get(register), size),
            Source::Load(access) => match self.slot_of(&access) {
                Some(slot @ 0..) => (Origin::Argument(Place::Stack(slot), 8), access.size),
                Some(slot) => (Origin::Reloaded(slot), access.size),
                None => return Origin::Unknown,
            },
            Source::Sum(base, plus) => {
                return self.in_frame(base, plus).map_or(Origin::Unknown, Origin::Frame);
            }
        };
        match origin {
            Origin::Argument(place, had) => Origin::Argument(place, had.min(size)),
            _ if size == 8 => origin,
            _ => Origin::Unknown,
        }
    }

    pub(super) fn after(&self, one: &Effects) -> Self {
        let mut next = *self;
        if one.instruction.is_call() {
            for register in self.arch.caller_saved() {
                next.set(register, Origin::Result(one.instruction.address, register));
            }
            return next;
        }
        for register in one.writes.among(self.arch.register_list()) {
            next.set(register, Origin::Unknown);
        }
        for (target, source) in &one.known {
            next.set(*target, self.origin_of(*source));
        }
        next
    }

    /// Whether the instruction has the register as its target, and no other purpose than to set it.
    pub(super) fn is_computed(&self, one: &Effects, register: Register) -> bool {
        let is_in_frame = |(target, source): &(Register, Source)| {
            *target == register && matches!(self.origin_of(*source), Origin::Frame(_))
        };
        // An empty `asm`, as in `black_box`, takes an address on the stack and leaves no code.
        let is_address = one.known.iter().any(is_in_frame)
            || one.operands.among(&[Register::Sp, self.arch.frame_pointer()]).next().is_some();
        // A volatile or atomic load stays though nothing uses it. On x86-64 it takes the first free register.
        let may_be_volatile =
            register == Register::Ax && one.accesses.iter().any(|it| self.slot_of(it).is_none());
        one.computed == Some(register) && !is_address && !may_be_volatile
    }
}
