//! A marker's operand, in the assembler's AT&T syntax.

use probe_common::arch::{Arch, Register};

use crate::arch::marker::{Operand, sum};

pub(in crate::arch) fn marker_operand(text: &str) -> Option<Operand<'_>> {
    if let Some(value) = text.strip_prefix('$') {
        return sum(value).map(Operand::Immediate);
    }
    let (address, is_thread_local) =
        text.strip_prefix("%fs:").map_or((text, false), |address| (address, true));
    if address.starts_with('%') {
        return register(address).map(|(register, shift)| Operand::Register(register, shift));
    }
    let (distance, within) =
        address.strip_suffix(')').and_then(|open| open.rsplit_once('(')).unwrap_or((address, ""));
    let mut parts = within.split(',').map(str::trim);
    let (base, index, scale) = (
        parts.next()?,
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or("1").parse().ok()?,
    );
    let mut sum = sum(distance)?;
    if let Some(name) = sum.symbol.as_mut().filter(|_| is_thread_local) {
        *name = name.strip_suffix("@tpoff").or(name.strip_suffix("@TPOFF"))?;
    }
    let mut registers = Vec::new();
    // With a symbol, %rip only says how the linker reaches it.
    for (name, scale) in [(base, 1), (index, scale)]
        .into_iter()
        .filter(|(name, _)| !name.is_empty() && (*name != "%rip" || sum.symbol.is_none()))
    {
        registers.push((
            Arch::X86_64
                .register_named(name.strip_prefix('%')?)
                .filter(|register| *register != Register::Ip)?,
            scale,
        ));
    }
    // A bare number would be an address, but a build with `-masm=intel` means the number itself.
    let is_bare = registers.is_empty() && sum.symbol.is_none() && !is_thread_local;
    (!is_bare).then_some(Operand::Memory { sum, registers, is_thread_local })
}

/// The whole register of `%rax`, `%eax`, `%ax`, `%al`, `%ah`, `%sil` or `%r8d`.
fn register(text: &str) -> Option<(Register, u8)> {
    let name = text.strip_prefix('%')?;
    let whole = match name.as_bytes() {
        [letter @ b'a'..=b'd', half @ (b'l' | b'h')] => {
            return Some((
                Arch::X86_64.register_named(&format!("{}x", char::from(*letter)))?,
                if *half == b'h' { 8 } else { 0 },
            ));
        }
        [b'r', b'0'..=b'9', ..] => name.trim_end_matches(['d', 'w', 'b', 'l']),
        _ => name.strip_prefix('e').or(name.strip_suffix('l')).unwrap_or(name),
    };
    Some((Arch::X86_64.register_named(whole)?, 0))
}
