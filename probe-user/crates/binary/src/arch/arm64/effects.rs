//! An instruction as its [`Effects`]. The decoder gives its operands, and the rules here their roles.

use probe_common::arch::Register;
use yaxpeax_arm::armv8::a64::{Opcode, Operand, SIMDSizeCode, ShiftStyle};

use super::classes::{Class, is_exclusive};
use super::decode::Decoded;
use super::{Code, base, general, immediate, is_zero, numbered, width};
use crate::arch::Flow;
use crate::arch::effects::{Access, Effects, RegisterSet, Source};

/// What a load or a store does with memory.
#[derive(Clone, Copy, PartialEq)]
enum Transfer {
    Load,
    Store,
    /// A store whose first operand gets its success.
    ExclusiveStore,
    /// It stores something made from its first operand, and loads the old value into its second.
    Atomic,
    /// It compares with its first operand, and loads the old value into that.
    Swap,
    Prefetch,
}

/// The operand of a load or a store that gives its address.
pub(super) struct Addressing {
    pub base: Register,
    pub offset: i64,
    pub index: Option<Register>,
    /// What it adds to the base register, or `Some(None)` if another register has that.
    pub step: Option<Option<i64>>,
}

impl<'a> Code<'a> {
    pub fn effects(self) -> Box<dyn Iterator<Item = Effects> + 'a> {
        Box::new(self.instructions().map(|one| one.effects()))
    }
}

impl Decoded {
    pub fn addressing(&self) -> Option<Addressing> {
        let at = |number, offset: i32, index, step| Addressing {
            base: base(number),
            offset: offset.into(),
            index,
            step,
        };
        self.operands.iter().find_map(|operand| match *operand {
            Operand::RegPreIndex(number, by, moves) => {
                Some(at(number, by, None, moves.then_some(Some(by.into()))))
            }
            Operand::RegPostIndex(number, by) => Some(at(number, 0, None, Some(Some(by.into())))),
            Operand::RegPostIndexReg(number, _) => Some(at(number, 0, None, Some(None))),
            Operand::RegRegOffset(number, index, ..) => Some(at(number, 0, numbered(index), None)),
            _ => None,
        })
    }

    /// For a load or a store, which of the two it is.
    pub fn is_load(&self) -> bool {
        let direction = if Class::ONE_INTEGER.has(self.word) { 3 } else { 1 };
        Class::LITERAL.has(self.word) || self.word >> 22 & direction != 0
    }

    fn transfer(&self) -> Option<Transfer> {
        use Opcode::{
            CAS, CASB, CASH, CASP, LDAPR, LDAPRB, LDAPRH, LDRAA, LDRAB, PRFM, PRFUM, ST2G, STG,
            STZ2G, STZG,
        };
        let (word, is_load) = (self.word, self.is_load());
        self.is_load_or_store().then_some(match self.opcode {
            PRFM | PRFUM => Transfer::Prefetch,
            CAS(_) | CASB(_) | CASH(_) | CASP(_) => Transfer::Swap,
            LDAPR | LDAPRB | LDAPRH | LDRAA | LDRAB => Transfer::Load,
            STG | STZG | ST2G | STZ2G => Transfer::Store,
            _ if Class::ATOMIC.has(word) => Transfer::Atomic,
            _ if is_exclusive(word) && !is_load => Transfer::ExclusiveStore,
            _ if is_load => Transfer::Load,
            _ => Transfer::Store,
        })
    }

    /// The bytes of memory that one register of a load or a store takes.
    fn access_size(&self, register: Operand) -> u64 {
        let bytes = |size: SIMDSizeCode| 1 << size as u64;
        match register {
            Operand::SIMDRegister(size, _) => bytes(size),
            Operand::SIMDRegisterGroup(size, _, _, count)
            | Operand::SIMDRegisterGroupLane(_, size, count, _) => bytes(size) * u64::from(count),
            Operand::Register(..) if Class::PAIR.has(self.word) => 4 << (self.word >> 31),
            Operand::Register(..) if Class::LITERAL.has(self.word) => 4 << (self.word >> 30 & 1),
            Operand::Register(..) => 1 << (self.word >> 30),
            _ => 0,
        }
    }

    /// Each operand that is a register, with whether it is read and whether it is written.
    pub fn roles(&self) -> impl Iterator<Item = (Operand, bool, bool)> {
        use Opcode::{
            AUTDA, AUTDB, AUTIA, AUTIB, BFM, CCMN, CCMP, FCCMP, FCCMPE, FCMP, FCMPE, MOVK, PACDA,
            PACDB, PACIA, PACIB, RMIF, SETF8, SETF16, SYS, XPACD, XPACI,
        };
        let role = move |position: usize| match (self.transfer(), self.opcode) {
            (Some(Transfer::Load), _) => (false, true),
            (Some(Transfer::Atomic), _) => (position == 0, position == 1),
            (Some(Transfer::Swap), _) => (true, position == 0),
            (Some(Transfer::Store | Transfer::Prefetch), _) => (true, false),
            _ if position > 0 || self.summary().flow != Flow::Next => (true, false),
            (_, CCMN | CCMP | FCMP | FCMPE | FCCMP | FCCMPE | RMIF | SETF8 | SETF16 | SYS(_)) => {
                (true, false)
            }
            (
                _,
                MOVK | BFM | PACIA | PACIB | PACDA | PACDB | AUTIA | AUTIB | AUTDA | AUTDB | XPACI
                | XPACD,
            ) => (true, true),
            _ => (false, true),
        };
        let is_register = |(_, it): &(usize, Operand)| {
            general(*it).is_some()
                || is_zero(*it)
                || vectors(*it) != 0
                || matches!(it, Operand::RegisterPair(..))
        };
        let registers = self.operands.into_iter().enumerate().filter(is_register);
        registers.map(move |(position, operand)| (operand, role(position).0, role(position).1))
    }

    /// Each load or store that it makes, with the register that goes with it.
    pub fn accesses(&self) -> Vec<(Operand, Access)> {
        let Some(transfer) = self.transfer().filter(|it| *it != Transfer::Prefetch) else {
            return Vec::new();
        };
        let (addressing, mut distance) = (self.addressing(), 0);
        let is_plain = matches!(transfer, Transfer::Load | Transfer::Store);
        let moved = self.roles().map(|(operand, ..)| operand).skip((!is_plain).into());
        let access = |operand| {
            let access = Access {
                base: addressing.as_ref().map(|it| it.base),
                offset: addressing.as_ref().map_or(0, |it| it.offset) + distance,
                is_indexed: addressing.as_ref().is_some_and(|it| it.index.is_some()),
                size: self.access_size(operand),
                is_read: !matches!(transfer, Transfer::Store | Transfer::ExclusiveStore),
                is_written: transfer != Transfer::Load,
                stored: general(operand).filter(|_| transfer == Transfer::Store),
                is_repeated: false,
            };
            distance += access.size.cast_signed();
            (operand, access)
        };
        moved.map(access).collect()
    }

    /// What it leaves in its first operand, if it is a move or adds a constant.
    pub fn source(&self) -> Option<Source> {
        let [target, first, second, last] = self.operands;
        let copy = |size: u64| Some(Source::Copy(general(first)?, size.min(width(target))));
        let sum = |by: u64| {
            (width(target) == 8).then_some(Source::Sum(general(first)?, by.cast_signed()))
        };
        match (self.opcode, immediate(second), immediate(last)) {
            (Opcode::ORR, ..)
                if is_zero(first)
                    && matches!(second, Operand::RegShift(ShiftStyle::LSL, 0, ..)) =>
            {
                Some(Source::Copy(general(second)?, width(target)))
            }
            (Opcode::ADD, Some(0), _) => copy(8),
            (Opcode::ADD, Some(by), _) => sum(by),
            (Opcode::SUB, Some(by), _) => sum(by.wrapping_neg()),
            // These widen a narrow value, whose upper bits the caller may leave as they are.
            (Opcode::UBFM | Opcode::SBFM, Some(0), Some(top @ (7 | 15 | 31))) => {
                copy((top + 1) / 8)
            }
            (Opcode::AND, Some(1 | 0xff), _) => copy(1),
            (Opcode::AND, Some(0xffff), _) => copy(2),
            (Opcode::AND, Some(0xffff_ffff), _) => copy(4),
            _ => None,
        }
    }

    pub fn effects(&self) -> Effects {
        use Opcode::{
            ADC, ADCS, ADDS, ANDS, BCcc, BICS, Bcc, CCMN, CCMP, FCCMP, FCCMPE, FCMP, FCMPE, MSR,
            RMIF, SBC, SBCS, SETF8, SETF16, SUBS,
        };
        let (mut operands, mut writes) = <(RegisterSet, RegisterSet)>::default();
        let (mut vectors_read, mut vectors_written) = (0, 0);
        for (operand, is_read, is_written) in self.roles() {
            if is_read {
                (operands, vectors_read) =
                    (operands.union(generals(operand)), vectors_read | vectors(operand));
            }
            if is_written {
                (writes, vectors_written) =
                    (writes.union(generals(operand)), vectors_written | vectors(operand));
            }
        }
        let (instruction, addressing, moved) = (self.summary(), self.addressing(), self.accesses());
        let target = general(self.operands[0]).filter(|it| writes.contains(*it));
        let mut known = Vec::from_iter(target.zip(self.source()));
        let loads = moved.iter().filter(|(_, access)| !access.is_written);
        known.extend(loads.filter_map(|(to, access)| Some((general(*to)?, Source::Load(*access)))));
        let mut reads = operands;
        if let Some(Addressing { base, index, step, .. }) = addressing {
            [base].into_iter().chain(index).for_each(|it| reads.insert(it));
            step.iter().for_each(|_| writes.insert(base));
            known.extend(step.flatten().map(|by| (base, Source::Sum(base, by))));
        }
        let mut accesses = Vec::from_iter(moved.into_iter().map(|(_, access)| access));
        let (is_unknown, is_system_call) =
            (self.opcode == Opcode::Invalid, self.opcode == Opcode::SVC);
        if is_unknown || matches!(self.opcode, Opcode::SYS(_)) {
            accesses.push(ANY_STORE);
        }
        let implied = [(instruction.is_call(), Register::X30), (is_system_call, Register::X0)];
        let implied = implied.into_iter().filter(|(is_written, _)| *is_written).map(|(_, it)| it);
        let sets_flags = is_unknown
            || matches!(
                self.opcode,
                ADDS | SUBS
                    | ANDS
                    | BICS
                    | ADCS
                    | SBCS
                    | CCMP
                    | CCMN
                    | FCMP
                    | FCMPE
                    | FCCMP
                    | FCCMPE
                    | RMIF
                    | SETF8
                    | SETF16
                    | MSR
            );
        let is_conditional = self.operands.iter().any(|it| matches!(it, Operand::ConditionCode(_)));
        let on_stack = accesses.iter().filter(|access| access.base == Some(Register::Sp));
        Effects {
            instruction,
            reads,
            may_read: reads.union(self.unknown_operands(&[0, 5, 16])),
            operands,
            writes: writes.union(implied.collect()).union(self.unknown_targets()),
            vectors_read,
            vectors_written,
            saved: on_stack.filter_map(|access| access.stored).collect(),
            computed: target.filter(|_| accesses.iter().all(|access| !access.is_written)),
            accesses,
            known,
            address_taken: target.and_then(|target| self.address_taken(target)),
            adds_index: general(self.operands[2]).is_some(),
            is_push: false,
            is_system_call,
            sets_flags,
            replaces_flags: sets_flags,
            reads_flags: is_conditional
                || matches!(self.opcode, Bcc(_) | BCcc(_) | ADC | ADCS | SBC | SBCS),
        }
    }

    fn address_taken(&self, target: Register) -> Option<(Register, i64)> {
        let (from, by) = (general(self.operands[1])?, immediate(self.operands[2]).unwrap_or(0));
        let is_frame_setup =
            target == Register::Sp || (target, from) == (Register::X29, Register::Sp);
        (width(self.operands[0]) == 8 && target != from && !is_frame_setup).then_some(())?;
        match self.opcode {
            Opcode::ADD => Some((from, by.cast_signed())),
            Opcode::SUB => Some((from, by.cast_signed().wrapping_neg())),
            _ => None,
        }
    }

    /// For an instruction that the decoder doesn't know, the registers whose numbers start at these bits.
    fn unknown_operands(&self, fields: &[u32]) -> RegisterSet {
        let fields = fields.iter().filter(|_| self.opcode == Opcode::Invalid);
        fields.filter_map(|at| numbered((self.word >> at & 31) as u16)).collect()
    }

    fn unknown_targets(&self) -> RegisterSet {
        if Class::SCALABLE_FRAME.has(self.word) {
            return RegisterSet::from_iter([Register::Sp]);
        }
        self.unknown_operands(if self.is_load_or_store() { &[0, 5, 16] } else { &[0] })
    }
}

const ANY_STORE: Access = Access {
    base: None,
    offset: 0,
    is_indexed: true,
    size: 0,
    is_read: true,
    is_written: true,
    stored: None,
    is_repeated: false,
};

fn generals(operand: Operand) -> RegisterSet {
    match operand {
        Operand::RegisterPair(_, first) => {
            [first, first + 1].into_iter().filter_map(numbered).collect()
        }
        _ => general(operand).into_iter().collect(),
    }
}

/// One bit for each vector register that an operand names.
pub(super) fn vectors(operand: Operand) -> u32 {
    let (first, count) = match operand {
        Operand::SIMDRegister(_, number)
        | Operand::SIMDRegisterElements(_, number, _)
        | Operand::SIMDRegisterElementsLane(_, number, ..)
        | Operand::SIMDRegisterElementsMultipleLane(_, number, ..) => (number, 1),
        Operand::SIMDRegisterGroup(_, number, _, count)
        | Operand::SIMDRegisterGroupLane(number, _, count, _) => (number, count),
        _ => return 0,
    };
    ((1u32 << count.min(4)) - 1).rotate_left(first.into())
}
