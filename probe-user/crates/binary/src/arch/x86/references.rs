//! The addresses that code names.

use iced_x86::{Mnemonic, OpKind, Register};

use super::decode::summarize;
use crate::arch::Instruction;

impl super::Code<'_> {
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

impl super::Code<'_> {
    pub fn references(self, is_fixed: bool) -> Vec<(Instruction, Option<u64>)> {
        self.decoder()
            .into_iter()
            .map(move |one| {
                let is_direct = one.op0_kind() == OpKind::NearBranch64;
                let target = is_direct.then(|| one.near_branch_target());
                (summarize(&one), target.or_else(|| address_named(&one, is_fixed)))
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::arch::MachineCode;

    #[test]
    fn absolute_addresses_count_only_in_fixed_code() {
        // lea 1(%rip),%rax; mov $0x401000,%eax
        let code = hex::decode("488d0501000000b800104000").unwrap();
        assert_eq!(MachineCode::at(&code, 0).addresses_named(false), [8]);
        assert_eq!(MachineCode::at(&code, 0).addresses_named(true), [8, 0x40_1000]);
    }
}
