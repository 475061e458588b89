//! A marker's operand, in the assembler's syntax.

use probe_common::arch::{Arch, Register};

use crate::arch::marker::{Operand, Sum, sum};

pub(in crate::arch) fn marker_operand(text: &str) -> Option<Operand<'_>> {
    let Some(address) = text.strip_prefix('[').and_then(|open| open.strip_suffix(']')) else {
        return match text {
            "xzr" | "wzr" => Some(Operand::Immediate(Sum::default())),
            _ => register(&text.replacen('w', "x", 1))
                .map(|whole| Operand::Register(whole, 0))
                .or_else(|| number(text).map(Operand::Immediate)),
        };
    };
    let memory = |sum, registers| Some(Operand::Memory { sum, registers, is_thread_local: false });
    let parts = Vec::from_iter(address.split(',').map(|part| part.trim().trim_start_matches('#')));
    let base = (register(parts.first()?)?, 1);
    match parts[1..] {
        [] => memory(Sum::default(), vec![base]),
        // The base has the symbol's page, and so adds nothing to its address.
        [low] if let Some(symbol) = low.strip_prefix(":lo12:") => memory(sum(symbol)?, Vec::new()),
        [offset] if let Some(distance) = number(offset) => memory(distance, vec![base]),
        [index] => memory(Sum::default(), vec![base, (register(index)?, 1)]),
        [index, shift] => {
            let amount = shift.strip_prefix("lsl")?.trim_start_matches([' ', '#']).parse().ok()?;
            memory(Sum::default(), vec![base, (register(index)?, 1u64.checked_shl(amount)?)])
        }
        _ => None,
    }
}

fn register(name: &str) -> Option<Register> {
    Arch::Arm64.register_named(name).filter(|it| !matches!(it, Register::Pc | Register::Pstate))
}

/// A bare name could be a vector register as well as a symbol.
fn number(text: &str) -> Option<Sum<'_>> {
    sum(text.trim_start_matches('#')).filter(|it| it.symbol.is_none() && !text.is_empty())
}
