//! Telling code from the data that assembly may keep among it.

use std::collections::BTreeMap;

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind, Register};

use super::decode::{instructions, summarize};
use super::{Flow, Instruction};

/// The instructions that direct control flow comes to, by address. `rest` gives the function's
/// bytes from an address on. `None` if some of them can't be decoded.
pub fn reached_from<'a>(
    start: u64,
    rest: impl Fn(u64) -> Option<&'a [u8]>,
) -> Option<BTreeMap<u64, Instruction>> {
    let (mut reached, mut pending) = (BTreeMap::new(), vec![start]);
    while let Some(from) = pending.pop() {
        for instruction in instructions(rest(from).unwrap_or_default(), from) {
            if instruction.is_invalid() {
                return None;
            }
            let summary = summarize(&instruction);
            if reached.insert(summary.address, summary).is_some() {
                break;
            }
            if matches!(summary.flow, Flow::Jump(_) | Flow::Branch { .. })
                || instruction.mnemonic() == Mnemonic::Xbegin
            {
                pending.push(instruction.near_branch_target());
            }
            if !matches!(summary.flow, Flow::Next | Flow::Call(_) | Flow::Branch { .. }) {
                break;
            }
        }
    }
    Some(reached)
}

/// The addresses that the code reads or takes. Only code at a fixed address has absolute ones.
pub fn addresses_named(bytes: &[u8], address: u64, is_fixed: bool) -> Vec<u64> {
    instructions(bytes, address).filter_map(|one| address_named(&one, is_fixed)).collect()
}

fn address_named(one: &iced_x86::Instruction, is_fixed: bool) -> Option<u64> {
    if one.is_ip_rel_memory_operand() {
        return Some(one.ip_rel_memory_address());
    }
    let is_absolute =
        one.op_kinds().any(|kind| kind == OpKind::Memory) && one.memory_segment() != Register::FS;
    let immediate = match one.mnemonic() {
        Mnemonic::Mov => one.try_immediate(1).ok(),
        Mnemonic::Push => one.try_immediate(0).ok(),
        _ => None,
    };
    immediate.or(is_absolute.then(|| one.memory_displacement64())).filter(|_| is_fixed)
}

/// Each instruction with the address that it calls, jumps to, reads or takes, if any. Unlike the
/// other readers, this goes on after bytes that are no instruction.
pub fn references(
    bytes: &[u8],
    address: u64,
    is_fixed: bool,
) -> impl Iterator<Item = (Instruction, Option<u64>)> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter().map(move |one| {
        let is_direct = one.op0_kind() == OpKind::NearBranch64;
        let target = is_direct.then(|| one.near_branch_target());
        (summarize(&one), target.or_else(|| address_named(&one, is_fixed)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_not_reached() {
        // je 6; ret; data that reads as `ret` and half a `mov`; ret
        let code = hex::decode("7404c3c3b800c3").unwrap();
        let reached = reached_from(0, |from| code.get(from as usize..)).unwrap();
        assert_eq!(reached.into_keys().collect::<Vec<_>>(), [0, 2, 6]);
    }

    #[test]
    fn absolute_addresses_count_only_in_fixed_code() {
        // lea 1(%rip),%rax; mov $0x401000,%eax
        let code = hex::decode("488d0501000000b800104000").unwrap();
        assert_eq!(addresses_named(&code, 0, false), [8]);
        assert_eq!(addresses_named(&code, 0, true), [8, 0x40_1000]);
    }
}
