//! When a conditional branch is taken.

use iced_x86::{Code, ConditionCode};
use probe_common::arch::Register;
use probe_common::plan::{BinaryOp, Expr};

use crate::arch;

const CARRY: u64 = 1;
const PARITY: u64 = 1 << 2;
const ZERO: u64 = 1 << 6;
const SIGN: u64 = 1 << 7;
const OVERFLOW: u64 = 1 << 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    flags: ConditionCode,
    counter: Option<Counter>,
}

/// A test of so many low bits of `%cx`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Counter {
    IsZero(u8),
    /// `loop` counts down first.
    IsNotOne(u8),
}

impl Condition {
    pub(super) fn of(branch: &iced_x86::Instruction) -> arch::Condition {
        let counter = match branch.code() {
            Code::Jecxz_rel8_64 => Some(Counter::IsZero(32)),
            Code::Loop_rel8_64_ECX | Code::Loope_rel8_64_ECX | Code::Loopne_rel8_64_ECX => {
                Some(Counter::IsNotOne(32))
            }
            _ if branch.is_jcx_short() => Some(Counter::IsZero(64)),
            _ if branch.is_loop() || branch.is_loopcc() => Some(Counter::IsNotOne(64)),
            _ => None,
        };
        arch::Condition::X86(Self { flags: branch.condition_code(), counter })
    }

    /// 1 if the branch is about to be taken, else 0.
    pub fn holds(self) -> Expr {
        self.holds_with(&Expr::Register(Register::Flags), Expr::Register(Register::Cx))
    }

    fn holds_with(self, flags: &Expr, cx: Expr) -> Expr {
        let any = |mask| flags.clone().with_const(BinaryOp::And, mask).truth();
        let less = || any(SIGN).binary(BinaryOp::Xor, any(OVERFLOW));
        let less_or_equal = || less().binary(BinaryOp::Or, any(ZERO));
        let by_flags = match self.flags {
            ConditionCode::None => Expr::Const(1),
            ConditionCode::o => any(OVERFLOW),
            ConditionCode::no => any(OVERFLOW).is_zero(),
            ConditionCode::b => any(CARRY),
            ConditionCode::ae => any(CARRY).is_zero(),
            ConditionCode::e => any(ZERO),
            ConditionCode::ne => any(ZERO).is_zero(),
            ConditionCode::be => any(CARRY | ZERO),
            ConditionCode::a => any(CARRY | ZERO).is_zero(),
            ConditionCode::s => any(SIGN),
            ConditionCode::ns => any(SIGN).is_zero(),
            ConditionCode::p => any(PARITY),
            ConditionCode::np => any(PARITY).is_zero(),
            ConditionCode::l => less(),
            ConditionCode::ge => less().is_zero(),
            ConditionCode::le => less_or_equal(),
            ConditionCode::g => less_or_equal().is_zero(),
        };
        let by_counter = match self.counter {
            Some(Counter::IsZero(bits)) => cx.extend(bits, false).is_zero(),
            Some(Counter::IsNotOne(bits)) => cx.extend(bits, false).with_const(BinaryOp::Ne, 1),
            None => return by_flags,
        };
        by_flags.binary(BinaryOp::And, by_counter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::{Flow, MachineCode};

    fn is_taken(branch: &[u8], flags: u64, cx: u64) -> bool {
        let Flow::Branch { condition: arch::Condition::X86(condition), .. } =
            MachineCode::at(branch, 0).decode()[0].flow
        else {
            panic!("no branch")
        };
        match condition.holds_with(&Expr::Const(flags), Expr::Const(cx)) {
            Expr::Const(taken @ (0 | 1)) => taken == 1,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn branches_after_a_comparison_agree_with_arithmetic() {
        let values = [i8::MIN, -2, -1, 0, 1, 2, i8::MAX];
        for (a, b) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
            let (difference, overflow) = a.overflowing_sub(b);
            let below = a.cast_unsigned() < b.cast_unsigned();
            let (negative, even) = (difference < 0, difference.count_ones().is_multiple_of(2));
            let set = [(below, 0), (even, 2), (a == b, 6), (negative, 7), (overflow, 11)];
            let flags = set.into_iter().map(|(is_set, bit)| u64::from(is_set) << bit).sum();
            let expected =
                [overflow, below, a == b, below || a == b, negative, even, a < b, a <= b];
            for (opcode, expected) in (0x70..).step_by(2).zip(expected) {
                assert_eq!(is_taken(&[opcode, 0], flags, 0), expected, "{opcode:x} {a} {b}");
                assert_eq!(is_taken(&[opcode + 1, 0], flags, 0), !expected, "{opcode:x} {a} {b}");
            }
        }
    }

    #[test]
    fn branches_on_the_counter() {
        let taken = |branch: &[u8], flags| [0, 1, 1 << 32].map(|cx| is_taken(branch, flags, cx));
        assert_eq!(taken(&[0xe3, 0], 0), [true, false, false]);
        assert_eq!(taken(&[0x67, 0xe3, 0], 0), [true, false, true]);
        assert_eq!(taken(&[0xe2, 0], 0), [true, false, true]);
        assert_eq!(taken(&[0xe1, 0], 0), [false; 3]);
        assert_eq!(taken(&[0xe1, 0], ZERO), [true, false, true]);
    }
}
