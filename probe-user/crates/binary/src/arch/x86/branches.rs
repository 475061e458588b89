//! The code of a `switch`, and of a direct call.

use iced_x86::{FlowControl, Mnemonic, OpKind, Register};

use crate::arch::SwitchTable;

impl super::Code<'_> {
    pub fn switch_jumps(self) -> Vec<u64> {
        let mut sums = Vec::new();
        let mut jumps = Vec::new();
        for instruction in self.instructions() {
            let target = (instruction.op0_kind() == OpKind::Register)
                .then(|| instruction.op0_register().full_register());
            if instruction.flow_control() == FlowControl::IndirectBranch {
                // `notrack`, which compilers put only on such jumps, is spelled as a segment prefix.
                if instruction.segment_prefix() == Register::DS
                    || target.is_some_and(|target| sums.contains(&target))
                {
                    jumps.push(instruction.ip());
                }
                sums.clear();
            } else if let Some(target) = target {
                sums.retain(|sum| *sum != target);
                sums.extend(
                    (instruction.mnemonic() == Mnemonic::Add
                        && instruction.op1_kind() == OpKind::Register)
                        .then_some(target),
                );
            }
        }
        jumps
    }

    /// Each `jmp *table(,%reg,8)`, with its table's address. That is a `switch` or a tail call.
    pub fn table_jumps(self) -> Vec<(u64, u64)> {
        self.instructions()
            .filter(|one| one.flow_control() == FlowControl::IndirectBranch)
            .filter(|jump| jump.memory_base() == Register::None && jump.memory_index_scale() == 8)
            .map(|jump| (jump.ip(), jump.memory_displacement64()))
            .collect()
    }

    pub fn calls_of(self, function: u64) -> Vec<u64> {
        const CALL: u8 = 0xe8;
        let ends = (5..).map(|end| self.address.wrapping_add(end));
        let is_call = |([opcode, distance @ ..], end): &(&[u8; 5], u64)| {
            *opcode == CALL
                && end.wrapping_add_signed(i32::from_le_bytes(*distance).into()) == function
        };
        self.bytes.array_windows().zip(ends).filter(is_call).map(|(_, end)| end).collect()
    }

    /// Position-independent code keeps each case as its distance from the table's start. Any address
    /// that the code names is tried as such a table.
    pub fn switch_tables(self, is_fixed: bool) -> Option<Vec<SwitchTable>> {
        let table = |address| SwitchTable {
            address,
            entry_size: 4,
            is_signed: true,
            shift: 0,
            base: address,
        };
        Some(self.addresses_named(is_fixed).into_iter().map(table).collect())
    }
}

#[cfg(test)]
mod tests {
    use crate::arch::MachineCode;

    #[test]
    fn tells_a_switch_from_a_tail_call() {
        // add %rdx,%rax; jmp *%rax; mov (%rdi),%rax; jmp *%rax; notrack jmp *%rcx
        let code = hex::decode("4801d0ffe0488b07ffe03effe1").unwrap();
        assert_eq!(MachineCode::at(&code, 0).switch_jumps(), [3, 10]);
    }
}
