//! Telling code from the data that assembly may keep among it.

use std::collections::BTreeMap;

use iced_x86::{Mnemonic, OpKind, Register};

use super::decode::{instructions, summarize};
use super::{Flow, Instruction};

/// The instructions that direct control flow comes to, by address. `rest` gives the function's
/// bytes from an address on. `None` if some of them can't be decoded.
pub(crate) fn reached_from<'a>(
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
pub(crate) fn addresses_named(bytes: &[u8], address: u64, is_fixed: bool) -> Vec<u64> {
    let named = |one: iced_x86::Instruction| {
        if one.is_ip_rel_memory_operand() {
            return Some(one.ip_rel_memory_address());
        }
        let is_absolute = one.op_kinds().any(|kind| kind == OpKind::Memory)
            && one.memory_segment() != Register::FS;
        let immediate = one.try_immediate(1).ok().filter(|_| one.mnemonic() == Mnemonic::Mov);
        immediate.or(is_absolute.then(|| one.memory_displacement64())).filter(|_| is_fixed)
    };
    instructions(bytes, address).filter_map(named).collect()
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
