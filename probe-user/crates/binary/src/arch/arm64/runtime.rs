//! What the code of a C library or of Go's runtime shows of where it keeps a value.

use probe_common::arch::Register;
use yaxpeax_arm::armv8::a64::{Opcode, Operand, ShiftStyle};

use super::decode::Decoded;
use super::{Code, general, immediate};
use crate::arch::{Flow, ThreadOffset};

/// `mrs xN, tpidr_el0`, without its register.
const READ_OF_THREAD_POINTER: u32 = 0xd53b_d040;

/// The terms of a sum in a register.
#[derive(Clone, Copy, Default)]
struct Sum {
    thread_pointers: u32,
    constant: u64,
    got_entry: Option<u64>,
}

impl Code<'_> {
    pub fn thread_offset_returned(self) -> Option<ThreadOffset> {
        let mut sums = [None::<Sum>; Register::COUNT];
        for one in self.instructions() {
            match (one.summary().flow, general(one.operands[0])) {
                (Flow::Return, _) => break,
                (Flow::Next, Some(target)) => sums[target as usize] = sum_of(&one, &sums),
                (Flow::Next, None) => {}
                _ => return None,
            }
        }
        match sums[Register::X0 as usize]? {
            Sum { thread_pointers: 1, constant, got_entry: None } => {
                Some(ThreadOffset::Constant(constant))
            }
            Sum { thread_pointers: 1, constant: 0, got_entry } => {
                got_entry.map(ThreadOffset::InGotEntry)
            }
            _ => None,
        }
    }

    pub fn member_set_from_counter(self) -> Option<u64> {
        /// The code skips its loop for older CPUs, adds one, and may reload the object's address.
        const MOST_STEPS: usize = 6;
        let next = |one: &Decoded| {
            let summary = one.summary();
            let address =
                if let Flow::Jump(target) = summary.flow { target } else { summary.end() };
            Self(self.starting_at(address)).instructions().next()
        };
        let count = self
            .instructions()
            .find(|one| matches!(one.opcode, Opcode::LDADD(_)) && one.word >> 30 == 3);
        let mut after = std::iter::successors(count, next)
            .skip(1)
            .take(MOST_STEPS)
            .flat_map(|one| one.accesses());
        let (_, store) = after
            .find(|(_, it)| it.stored.is_some() && it.size == 8 && it.base != Some(Register::Sp))?;
        u64::try_from(store.offset).ok()
    }

    pub fn looks_up_goroutine(self) -> Option<bool> {
        None
    }

    pub fn abi0_callees(self) -> Vec<u64> {
        Vec::new()
    }

    pub fn only_moves_values(self) -> bool {
        self.instructions().all(|one| match one.addressing() {
            Some(addressing) => addressing.base == Register::Sp,
            None => {
                let is_move =
                    one.source().is_some() && immediate(one.operands[2]).is_none_or(|it| it == 0);
                let is_address =
                    one.opcode == Opcode::ADD && general(one.operands[1]) == Some(Register::Sp);
                let is_listed =
                    matches!(one.opcode, Opcode::B | Opcode::HINT | Opcode::FMOV | Opcode::MOVK);
                is_move || is_address || is_listed || one.constant().is_some()
            }
        })
    }
}

fn sum_of(one: &Decoded, sums: &[Option<Sum>; Register::COUNT]) -> Option<Sum> {
    let number = |constant| Some(Sum { constant, ..Sum::default() });
    let of = |operand| match operand {
        Operand::RegShift(style, amount, ..) if (style, amount) != (ShiftStyle::LSL, 0) => None,
        _ => general(operand).map_or_else(|| number(immediate(operand)?), |it| sums[it as usize]),
    };
    let [target, first, second, _] = one.operands;
    let add = |left: Sum, right: Sum| {
        left.got_entry.zip(right.got_entry).is_none().then_some(Sum {
            thread_pointers: left.thread_pointers.saturating_add(right.thread_pointers),
            constant: left.constant.wrapping_add(right.constant),
            got_entry: left.got_entry.or(right.got_entry),
        })
    };
    match one.opcode {
        _ if one.word & !31 == READ_OF_THREAD_POINTER => {
            Some(Sum { thread_pointers: 1, ..Sum::default() })
        }
        Opcode::ADRP => number(one.relative()?),
        // It follows a `movz`, which has cleared its bits.
        Opcode::MOVK => add(of(target)?, of(first)?),
        Opcode::ADD => add(of(first)?, of(second)?),
        Opcode::SUB => add(of(first)?, number(immediate(second)?.wrapping_neg())?),
        Opcode::LDR => {
            let addressing = one.addressing()?;
            let page = sums[addressing.base as usize]
                .filter(|it| it.thread_pointers == 0 && it.got_entry.is_none())?;
            Some(Sum {
                got_entry: Some(page.constant.wrapping_add_signed(addressing.offset)),
                ..Sum::default()
            })
        }
        _ => number(one.constant()?),
    }
}
