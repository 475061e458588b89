//! Where a language's runtime keeps a value, as its own code shows. This needs no debug info.

use iced_x86::{Code, Instruction, OpKind, Register};

use crate::arch::ThreadOffset;

/// The terms of a sum in the result register.
#[derive(Default)]
struct Sum {
    thread_pointers: u32,
    constant: u64,
    got_entries: Vec<u64>,
}

impl super::Code<'_> {
    pub fn thread_offset_returned(self) -> Option<ThreadOffset> {
        let mut sum = Sum::default();
        for one in self.instructions() {
            match one.code() {
                Code::Endbr64 | Code::Push_r64 => {}
                Code::Retnq => return sum.offset(),
                // Some distributions give every function a frame pointer.
                Code::Pop_r64 | Code::Mov_rm64_r64 if one.op0_register() == Register::RBP => {}
                _ if one.op0_register() != Register::RAX => return None,
                Code::Mov_r64_rm64 | Code::Mov_rm64_imm32 => sum = Sum::default().plus(&one)?,
                Code::Add_r64_rm64
                | Code::Add_rm64_imm8
                | Code::Add_rm64_imm32
                | Code::Add_RAX_imm32 => sum = sum.plus(&one)?,
                Code::Lea_r64_m
                    if (one.memory_base(), one.memory_index())
                        == (Register::RAX, Register::None) =>
                {
                    sum.constant = sum.constant.wrapping_add(one.memory_displacement64());
                }
                _ => return None,
            }
        }
        None
    }

    pub fn member_set_from_counter(self) -> Option<u64> {
        /// The code adds one to the counter's old value, and may reload the object's address.
        const MOST_STEPS: usize = 4;
        let is_count = |one: &Instruction| one.code() == Code::Xadd_rm64_r64;
        let is_store = |one: &Instruction| {
            one.code() == Code::Mov_rm64_r64
                && one.op0_kind() == OpKind::Memory
                && one.memory_index() == Register::None
                && ![Register::RSP, Register::RIP].contains(&one.memory_base())
        };
        let after = self.instructions().skip_while(|one| !is_count(one)).skip(1);
        after.take(MOST_STEPS).find(is_store).map(|store| store.memory_displacement64())
    }
}

impl Sum {
    /// Adds the instruction's source operand.
    fn plus(mut self, one: &Instruction) -> Option<Self> {
        let address = (one.memory_base(), one.memory_index(), one.memory_displacement64());
        match one.op1_kind() {
            OpKind::Memory if one.is_ip_rel_memory_operand() => {
                self.got_entries.push(one.ip_rel_memory_address());
            }
            OpKind::Memory
                if one.segment_prefix() == Register::FS
                    && address == (Register::None, Register::None, 0) =>
            {
                self.thread_pointers += 1;
            }
            _ => self.constant = self.constant.wrapping_add(one.try_immediate(1).ok()?),
        }
        Some(self)
    }

    fn offset(&self) -> Option<ThreadOffset> {
        match (self.thread_pointers, self.constant, &self.got_entries[..]) {
            (1, constant, []) => Some(ThreadOffset::Constant(constant)),
            (1, 0, [entry]) => Some(ThreadOffset::InGotEntry(*entry)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::MachineCode;

    #[test]
    fn the_ways_to_return_a_thread_local_address() {
        let offset =
            |code| MachineCode::at(&hex::decode(code).unwrap(), 0x1000).thread_offset_returned();
        // mov 0x10(%rip),%rax; add %fs:0,%rax; ret
        assert_eq!(
            offset("488b0510000000644803042500000000c3"),
            Some(ThreadOffset::InGotEntry(0x1017))
        );
        // mov %fs:0,%rax; add $0x34,%rax; ret
        assert_eq!(offset("64488b0425000000004883c034c3"), Some(ThreadOffset::Constant(0x34)));
        // mov $0x34,%rax; ret
        assert_eq!(offset("48c7c034000000c3"), None);
    }
}
