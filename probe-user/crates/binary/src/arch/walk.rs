//! Telling code from the data that assembly may keep among it.

use std::collections::BTreeMap;

use iced_x86::{Mnemonic, OpKind, Register};

use super::decode::summarize;
use super::{Instruction, MachineCode};

/// The instructions that direct control flow comes to, by address. `rest` gives the function's
/// code from an address on. `None` if some of them can't be decoded.
pub fn reached_from<'a>(
    start: u64,
    rest: impl Fn(u64) -> Option<MachineCode<'a>>,
) -> Option<BTreeMap<u64, Instruction>> {
    let (mut reached, mut pending) = (BTreeMap::new(), vec![start]);
    while let Some(from) = pending.pop() {
        for instruction in rest(from).into_iter().flat_map(MachineCode::instructions) {
            if instruction.is_invalid() {
                return None;
            }
            let summary = summarize(&instruction);
            if reached.insert(summary.address, summary).is_some() {
                break;
            }
            if summary.jump_target().is_some() || instruction.mnemonic() == Mnemonic::Xbegin {
                pending.push(instruction.near_branch_target());
            }
            if !summary.falls_through() {
                break;
            }
        }
    }
    Some(reached)
}

impl MachineCode<'_> {
    /// The addresses that the code reads or takes. Only code at a fixed address has absolute ones.
    pub fn addresses_named(self, is_fixed: bool) -> Vec<u64> {
        self.instructions().filter_map(|one| address_named(&one, is_fixed)).collect()
    }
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

impl MachineCode<'_> {
    /// Each instruction with the address that it calls, jumps to, reads or takes, if any. Unlike the
    /// other readers, this goes on after bytes that are no instruction.
    pub fn references(self, is_fixed: bool) -> impl Iterator<Item = (Instruction, Option<u64>)> {
        self.decoder().into_iter().map(move |one| {
            let is_direct = one.op0_kind() == OpKind::NearBranch64;
            let target = is_direct.then(|| one.near_branch_target());
            (summarize(&one), target.or_else(|| address_named(&one, is_fixed)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_not_reached() {
        // je 6; ret; data that reads as `ret` and half a `mov`; ret
        let code = hex::decode("7404c3c3b800c3").unwrap();
        let reached =
            reached_from(0, |from| Some(MachineCode::at(&code, 0).starting_at(from))).unwrap();
        assert_eq!(reached.into_keys().collect::<Vec<_>>(), [0, 2, 6]);
    }

    #[test]
    fn absolute_addresses_count_only_in_fixed_code() {
        // lea 1(%rip),%rax; mov $0x401000,%eax
        let code = hex::decode("488d0501000000b800104000").unwrap();
        assert_eq!(MachineCode::at(&code, 0).addresses_named(false), [8]);
        assert_eq!(MachineCode::at(&code, 0).addresses_named(true), [8, 0x40_1000]);
    }
}
