//! Where the value of each register comes from, and how one instruction changes that.

use iced_x86::{InstructionInfo, Mnemonic, OpAccess, OpKind};
use probe_common::arch::Register;

use super::{Decoded, Place};
use crate::arch::decode::summarize;
use crate::arch::operation::CALLER_SAVED;
use crate::arch::shift::{general, writes, written};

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

#[derive(Clone, Copy, PartialEq)]
pub(super) struct State([Origin; 16]);

impl State {
    pub(super) const UNKNOWN: Self = Self([Origin::Unknown; 16]);

    pub(super) fn at_entry() -> Self {
        let mut state = Self::UNKNOWN;
        for register in CALLER_SAVED {
            state.set(register, Origin::Argument(Place::Register(register), 8));
        }
        state.set(Register::Sp, Origin::Frame(-8));
        state
    }

    pub(super) fn get(&self, register: Register) -> Origin {
        self.0.get(register as usize).copied().unwrap_or(Origin::Unknown)
    }

    fn set(&mut self, register: Register, origin: Origin) {
        self.0[register as usize] = origin;
    }

    pub(super) fn meet(&self, other: &Self) -> Self {
        let both = |at: usize| if self.0[at] == other.0[at] { self.0[at] } else { Origin::Unknown };
        Self(std::array::from_fn(both))
    }

    /// The offset from the CFA of a sum, if the register points into the stack.
    pub(super) fn in_frame(&self, base: iced_x86::Register, plus: u64) -> Option<i64> {
        match self.get(general(base)?) {
            Origin::Frame(offset) => Some(offset.wrapping_add(plus.cast_signed())),
            _ => None,
        }
    }

    /// The same, of an instruction's memory operand.
    pub(super) fn address_in(&self, one: &Decoded) -> Option<i64> {
        (one.memory_index() == iced_x86::Register::None).then_some(())?;
        self.in_frame(one.memory_base(), one.memory_displacement64())
    }

    /// What a move takes from its source.
    pub(super) fn copied_by(&self, one: &Decoded) -> Origin {
        use Mnemonic::{Mov, Movsx, Movsxd, Movzx};
        use iced_x86::Register::{AH, BH, CH, DH};
        if !matches!(one.mnemonic(), Mov | Movsx | Movsxd | Movzx) {
            return Origin::Unknown;
        }
        let source = one.op1_register();
        let (origin, size) = match (one.op1_kind(), general(source), self.address_in(one)) {
            _ if [source, one.op0_register()].iter().any(|it| [AH, BH, CH, DH].contains(it)) => {
                return Origin::Unknown;
            }
            (OpKind::Register, Some(register), _) => (self.get(register), source.size()),
            (OpKind::Memory, _, Some(slot @ 0..)) => {
                (Origin::Argument(Place::Stack(slot), 8), one.memory_size().size())
            }
            (OpKind::Memory, _, Some(slot)) => (Origin::Reloaded(slot), one.memory_size().size()),
            _ => return Origin::Unknown,
        };
        match origin {
            Origin::Argument(place, had) => Origin::Argument(place, had.min(size as u64)),
            _ if size == 8 => origin,
            _ => Origin::Unknown,
        }
    }

    /// What an instruction leaves in its first operand.
    fn result_of(&self, one: &Decoded) -> Origin {
        let moved =
            |by: fn(u64) -> u64| self.in_frame(one.op0_register(), by(one.try_immediate(1).ok()?));
        let address = match one.mnemonic() {
            Mnemonic::Lea => self.address_in(one),
            Mnemonic::Add => moved(|distance| distance),
            Mnemonic::Sub => moved(u64::wrapping_neg),
            _ => return self.copied_by(one),
        };
        address.filter(|_| one.op0_register().is_gpr64()).map_or(Origin::Unknown, Origin::Frame)
    }

    pub(super) fn after(&self, one: &Decoded, info: &InstructionInfo) -> Self {
        let mut next = *self;
        if summarize(one).is_call() {
            for register in CALLER_SAVED {
                next.set(register, Origin::Result(one.ip(), register));
            }
            return next;
        }
        for register in written(info).filter_map(general) {
            next.set(register, Origin::Unknown);
        }
        if matches!(one.mnemonic(), Mnemonic::Push | Mnemonic::Pop) {
            let step = i64::from(one.stack_pointer_increment()).cast_unsigned();
            let top = self.in_frame(iced_x86::Register::RSP, step);
            next.set(Register::Sp, top.map_or(Origin::Unknown, Origin::Frame));
        } else if let Some(target) = general(one.op0_register())
            && writes(info.op0_access())
        {
            next.set(target, self.result_of(one));
        }
        next
    }

    /// Whether the instruction has the register as its target, and no other purpose than to set it.
    pub(super) fn is_computed(&self, one: &Decoded, register: Register) -> bool {
        use Mnemonic::{Lea, Pop, Xadd, Xchg};
        let is_stack = |own| matches!(general(own), Some(Register::Sp | Register::Bp));
        // An empty `asm`, as in `black_box`, takes an address on the stack and leaves no code.
        let is_address = matches!(self.result_of(one), Origin::Frame(_))
            || is_stack(one.op1_register())
            || (one.mnemonic() == Lea && is_stack(one.memory_base()));
        // A volatile or atomic load stays though nothing uses it, and takes the first free register.
        let may_be_volatile = register == Register::Ax
            && one.op1_kind() == OpKind::Memory
            && one.mnemonic() != Lea
            && self.address_in(one).is_none();
        general(one.op0_register()) == Some(register)
            && !(is_address || may_be_volatile || matches!(one.mnemonic(), Pop | Xadd | Xchg))
    }
}

pub(super) fn tracked_registers() -> impl Iterator<Item = Register> {
    Register::all().filter(|register| (*register as usize) < 16)
}

/// The registers whose values an instruction's work depends on.
pub(super) fn inputs(one: &Decoded, info: &InstructionInfo) -> impl Iterator<Item = Register> {
    // Compilers push any register just to align the stack, and the others here set one to all ones.
    let ignores_them = match one.mnemonic() {
        Mnemonic::Push | Mnemonic::Nop => true,
        Mnemonic::Sbb => one.op0_register() == one.op1_register(),
        Mnemonic::Or => one.try_immediate(1).is_ok_and(|value| value as i32 == -1),
        _ => false,
    };
    let is_read = move |used: &&iced_x86::UsedRegister| {
        use OpAccess::{Read, ReadCondWrite, ReadWrite};
        !ignores_them && matches!(used.access(), Read | ReadWrite | ReadCondWrite)
    };
    info.used_registers().iter().filter(is_read).filter_map(|used| general(used.register()))
}
