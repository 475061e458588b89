//! What compiled code does with registers, where debug info doesn't say.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{Code, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use probe_common::arch;

use super::MachineCode;
use super::shift::{general, written};

/// The callee-saved registers that a function returns with as they were after `prologue`. One that
/// it writes and never pushes holds a global variable, as in some interpreters.
pub fn preserved_registers(
    pieces: &[MachineCode<'_>],
    prologue: MachineCode<'_>,
) -> Vec<arch::Register> {
    let mut factory = InstructionInfoFactory::new();
    let mut writes = |one| Vec::from_iter(written(factory.info(&one)));
    let early = BTreeSet::from_iter(prologue.instructions().flat_map(&mut writes));
    let code = || pieces.iter().flat_map(|piece| piece.instructions());
    let changed = BTreeSet::from_iter(code().flat_map(writes));
    let pushes = code().filter(|one| one.code() == Code::Push_r64);
    let pushed = BTreeSet::from_iter(pushes.map(|push| push.op0_register()));
    let is_preserved =
        |it: &Register| !early.contains(it) && (pushed.contains(it) || !changed.contains(it));
    let callee_saved =
        [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];
    callee_saved.into_iter().filter(is_preserved).filter_map(general).collect()
}

impl MachineCode<'_> {
    /// The indirect jumps that go through a `switch`'s table of distances, and so stay in the function.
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
    pub fn table_jumps(self) -> impl Iterator<Item = (u64, u64)> {
        self.instructions()
            .filter(|one| one.flow_control() == FlowControl::IndirectBranch)
            .filter(|jump| jump.memory_base() == Register::None && jump.memory_index_scale() == 8)
            .map(|jump| (jump.ip(), jump.memory_displacement64()))
    }

    /// For each direct call of `function` in the code, whether the caller goes on to read its result.
    pub fn result_is_read(self, function: u64) -> impl Iterator<Item = bool> {
        const CALL: u8 = 0xe8;
        let Self { bytes, address, .. } = self;
        let calls = bytes.array_windows().zip(5usize..).filter(
            move |([opcode, distance @ ..], end): &(&[u8; 5], usize)| {
                *opcode == CALL
                    && address
                        .wrapping_add(*end as u64)
                        .wrapping_add_signed(i32::from_le_bytes(*distance).into())
                        == function
            },
        );
        calls.map(move |(_, end)| {
            let mut factory = InstructionInfoFactory::new();
            let verdict = |instruction: iced_x86::Instruction| {
                let uses = factory
                    .info(&instruction)
                    .used_registers()
                    .iter()
                    .filter(|used| used.register().full_register() == Register::RAX);
                let reads = uses
                    .map(|used| {
                        matches!(
                            used.access(),
                            OpAccess::Read | OpAccess::ReadWrite | OpAccess::CondRead
                        )
                    })
                    .max();
                let goes_on = matches!(
                    instruction.flow_control(),
                    FlowControl::Next | FlowControl::ConditionalBranch
                );
                // A compiler pushes any register just to align the stack.
                if instruction.code() == Code::Nop_rm32 || instruction.mnemonic() == Mnemonic::Push
                {
                    None
                } else {
                    reads.or((!goes_on).then_some(false))
                }
            };
            self.starting_at(address.wrapping_add(end as u64))
                .instructions()
                .find_map(verdict)
                .unwrap_or(false)
        })
    }
}

/// Where an entry of a position-independent `switch` table leads: each is a 32-bit distance from
/// the table's start. `read` gives the bytes at some addresses.
pub fn switch_case<'a>(
    table: u64,
    index: u64,
    read: impl Fn(&Range<u64>) -> Option<&'a [u8]>,
) -> Option<u64> {
    let entry = table.checked_add(4 * index)?;
    let distance = read(&(entry..entry.checked_add(4)?))?.try_into().ok()?;
    Some(table.wrapping_add_signed(i32::from_le_bytes(distance).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_switch_from_a_tail_call() {
        // add %rdx,%rax; jmp *%rax; mov (%rdi),%rax; jmp *%rax; notrack jmp *%rcx
        let code = hex::decode("4801d0ffe0488b07ffe03effe1").unwrap();
        assert_eq!(MachineCode::at(&code, 0).switch_jumps(), [3, 10]);
    }

    #[test]
    fn sees_which_callers_use_a_result() {
        // call 0x100; mov %eax,%ebx; call 0x100; xor %eax,%eax; call 0x100; ret
        let code = hex::decode("e8fb00000089c3e8f400000031c0e8ed000000c3").unwrap();
        assert_eq!(
            MachineCode::at(&code, 0).result_is_read(0x100).collect::<Vec<_>>(),
            [true, false, false]
        );
    }
}
