//! A marker's arguments: operands in the assembler's syntax, each after its size.

use probe_common::arch::{Arch, Register};

use super::{arm64, x86};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MarkerArgument<'a> {
    pub size: u8,
    pub signed: bool,
    pub is_float: bool,
    /// `None` for one that probes can't read, such as a vector register.
    pub operand: Option<Operand<'a>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operand<'a> {
    /// A register, from this bit up.
    Register(Register, u8),
    Immediate(Sum<'a>),
    Memory {
        sum: Sum<'a>,
        registers: Vec<(Register, u64)>,
        is_thread_local: bool,
    },
}

/// A number, plus a symbol's address if there is one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum<'a> {
    pub symbol: Option<&'a str>,
    pub number: u64,
}

/// `sys/sdt.h` gives a marker at most 12.
const MAX_ARGUMENTS: usize = 255;

pub fn marker_arguments(arch: Arch, text: &str) -> Vec<MarkerArgument<'_>> {
    let parse = match arch {
        Arch::X86_64 => x86::marker_operand,
        Arch::Arm64 => arm64::marker_operand,
    };
    let argument = |word| {
        let (size, is_float, operand) = sized(word).unwrap_or((8, false, word));
        let sizes: &[u8] = if is_float { &[4, 8] } else { &[1, 2, 4, 8] };
        let is_known_size = sizes.contains(&size.unsigned_abs());
        MarkerArgument {
            size: if is_known_size { size.unsigned_abs() } else { 8 },
            signed: size < 0,
            is_float,
            operand: parse(operand).filter(|_| is_known_size),
        }
    };
    split(text).take(MAX_ARGUMENTS).map(argument).collect()
}

/// An argument's size, whether it is a float, and its operand.
fn sized(word: &str) -> Option<(i8, bool, &str)> {
    let (size, operand) = word.split_once('@')?;
    Some((size.trim_end_matches('f').parse().ok()?, size.ends_with('f'), operand))
}

/// An operand may hold spaces, so one with a size goes on until the next size or lone register.
fn split(text: &str) -> impl Iterator<Item = &str> {
    let mut words = text.split_inclusive(' ').peekable();
    let mut rest = text;
    let all = std::iter::from_fn(move || {
        let first = words.next()?;
        let (mut len, mut last) = (first.len(), first);
        while let Some(word) = words.next_if(|word| {
            let is_new = word.starts_with('%') && !last.trim_end().ends_with([',', '(']);
            sized(first).is_some() && sized(word).is_none() && !is_new
        }) {
            (len, last) = (len + word.len(), word);
        }
        let (own, later) = rest.split_at(len);
        rest = later;
        Some(own.trim())
    });
    all.filter(|argument| !argument.is_empty())
}

pub(super) fn sum(text: &str) -> Option<Sum<'_>> {
    let mut total = Sum::default();
    let mut is_negative = false;
    for piece in text.split_inclusive(['+', '-']) {
        let term = piece.trim_end_matches(['+', '-']);
        let number = term
            .strip_prefix("0x")
            .map_or_else(|| term.parse(), |digits| u64::from_str_radix(digits, 16));
        match number {
            Ok(number) => {
                total.number = if is_negative {
                    total.number.wrapping_sub(number)
                } else {
                    total.number.wrapping_add(number)
                }
            }
            Err(_) if term.is_empty() => {}
            Err(_) if is_negative || total.symbol.replace(term).is_some() => return None,
            Err(_) => {}
        }
        is_negative = piece.ends_with('-');
    }
    Some(total)
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use probe_testing::{any_damage, damaged_text, seeded};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_form() {
        let text = "-4@%edi 1@%ah 2@%r9w -1@%sil -8@$-3 8@$table+8 4@-20(%rbp) 4@8(%rax,%rdx,4) 8@total(%rip) \
                    4@4+row(,%rcx,8) 4@%fs:depth@tpoff 8f@%xmm0 16@(%rax) %rbx";
        let line = |argument: MarkerArgument<'_>| {
            format!(
                "{}{} {:x?}\n",
                if argument.signed { 's' } else { 'u' },
                argument.size,
                argument.operand
            )
        };
        expect![[r#"
            s4 Some(Register(Di, 0))
            u1 Some(Register(Ax, 8))
            u2 Some(Register(R9, 0))
            s1 Some(Register(Si, 0))
            s8 Some(Immediate(Sum { symbol: None, number: fffffffffffffffd }))
            u8 Some(Immediate(Sum { symbol: Some("table"), number: 8 }))
            u4 Some(Memory { sum: Sum { symbol: None, number: ffffffffffffffec }, registers: [(Bp, 1)], is_thread_local: false })
            u4 Some(Memory { sum: Sum { symbol: None, number: 8 }, registers: [(Ax, 1), (Dx, 4)], is_thread_local: false })
            u8 Some(Memory { sum: Sum { symbol: Some("total"), number: 0 }, registers: [], is_thread_local: false })
            u4 Some(Memory { sum: Sum { symbol: Some("row"), number: 4 }, registers: [(Cx, 8)], is_thread_local: false })
            u4 Some(Memory { sum: Sum { symbol: Some("depth"), number: 0 }, registers: [], is_thread_local: true })
            u8 None
            u8 None
            u8 Some(Register(Bx, 0))
        "#]]
            .assert_eq(&marker_arguments(Arch::X86_64, text).into_iter().map(line).collect::<String>());
    }

    #[test]
    fn the_forms_of_arm64() {
        let text = "-4@x0 4@w3 8@sp -4@-3 8@xzr 8@[sp, 24] 1@[x0] 4@[x1, x2, lsl 2] 4@[x1, w2, sxtw 2] \
                    8@[x0, #:lo12:total] 8f@v0";
        let line = |it: MarkerArgument<'_>| format!("{} {:x?}\n", it.size, it.operand);
        expect![[r#"
            4 Some(Register(X0, 0))
            4 Some(Register(X3, 0))
            8 Some(Register(Sp, 0))
            4 Some(Immediate(Sum { symbol: None, number: fffffffffffffffd }))
            8 Some(Immediate(Sum { symbol: None, number: 0 }))
            8 Some(Memory { sum: Sum { symbol: None, number: 18 }, registers: [(Sp, 1)], is_thread_local: false })
            1 Some(Memory { sum: Sum { symbol: None, number: 0 }, registers: [(X0, 1)], is_thread_local: false })
            4 Some(Memory { sum: Sum { symbol: None, number: 0 }, registers: [(X1, 1), (X2, 4)], is_thread_local: false })
            4 None
            8 Some(Memory { sum: Sum { symbol: Some("total"), number: 0 }, registers: [], is_thread_local: false })
            8 None
        "#]].assert_eq(&String::from_iter(
            marker_arguments(Arch::Arm64, text).into_iter().map(line),
        ));
    }

    #[test]
    fn spaces_within_an_operand_shift_no_later_argument() {
        let operands = |text| {
            Vec::from_iter(marker_arguments(Arch::X86_64, text).into_iter().map(|it| it.operand))
        };
        assert_eq!(operands("4@8(%rax, %rdx, 4)  8@%rsi "), operands("4@8(%rax,%rdx,4) 8@%rsi"));
        let intel = marker_arguments(Arch::X86_64, "-4@DWORD PTR [rbp-4] -8@5 2f@%ax");
        assert_eq!((intel.len(), &intel[1].operand, &intel[2].operand), (3, &None, &None));
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn any_word_is_one_argument(word in "[-+$%@(),0-9a-fxrip:é]{1,16}") {
            prop_assert_eq!(marker_arguments(Arch::X86_64, &word).len(), 1);
        }

        #[test]
        fn damage_gives_no_odd_size(damage in any_damage(4)) {
            let text = damaged_text("-4@%edi 8f@$t+8 4@-4+row(%rax, %rcx,8) 4@%fs:d@tpoff", &damage);
            prop_assert!(marker_arguments(Arch::X86_64, &text).iter().all(|it| [1, 2, 4, 8].contains(&it.size)));
        }
    }
}
