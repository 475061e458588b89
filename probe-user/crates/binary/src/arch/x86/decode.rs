//! Decodes and prints instructions.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Formatter, GasFormatter, Mnemonic};

use super::Condition;
use crate::arch::walk::Step;
use crate::arch::{Flow, Instruction, Taken};

impl<'a> super::Code<'a> {
    pub(super) fn decoder(self) -> Decoder<'a> {
        Decoder::with_ip(64, self.bytes, self.address, DecoderOptions::NONE)
    }

    /// Ends with the first instruction that can't be decoded. Any start after it would be a guess,
    /// and a probe in the middle of an instruction corrupts the program.
    pub(super) fn instructions(self) -> impl Iterator<Item = iced_x86::Instruction> {
        let mut is_lost = false;
        self.decoder()
            .into_iter()
            .take_while(move |one| !std::mem::replace(&mut is_lost, one.is_invalid()))
    }

    pub fn decode(self) -> Vec<Instruction> {
        self.instructions().map(|instruction| summarize(&instruction)).collect()
    }

    pub fn steps(self) -> Box<dyn Iterator<Item = Step> + 'a> {
        Box::new(self.instructions().map(|one| {
            let abort = (one.mnemonic() == Mnemonic::Xbegin).then(|| one.near_branch_target());
            (!one.is_invalid()).then(|| (summarize(&one), abort))
        }))
    }
}

pub(super) fn summarize(instruction: &iced_x86::Instruction) -> Instruction {
    Instruction {
        address: instruction.ip(),
        len: instruction.len() as u8,
        flow: flow(instruction),
        is_nop: instruction.mnemonic() == Mnemonic::Nop,
    }
}

fn flow(instruction: &iced_x86::Instruction) -> Flow {
    let target = instruction.near_branch_target();
    match instruction.flow_control() {
        _ if matches!(instruction.code(), Code::Int3 | Code::Hlt) => Flow::Stop,
        FlowControl::Call if instruction.is_call_near() => Flow::Call(Some(target)),
        FlowControl::IndirectCall => Flow::Call(None),
        FlowControl::Return if instruction.mnemonic() == Mnemonic::Ret => Flow::Return,
        // Such as `iretq` and `sysretq`, which don't go back to a caller.
        FlowControl::Return | FlowControl::Exception => Flow::Stop,
        FlowControl::UnconditionalBranch => Flow::Jump(target),
        FlowControl::ConditionalBranch => {
            Flow::Branch { target, condition: Condition::of(instruction) }
        }
        FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
            Flow::JumpThroughSlot(instruction.ip_rel_memory_address())
        }
        FlowControl::IndirectBranch => Flow::IndirectJump,
        _ => Flow::Next,
    }
}

impl super::Code<'_> {
    pub fn addresses_taken(self) -> Vec<Taken> {
        let taken = |instruction: iced_x86::Instruction| {
            let relative =
                instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address());
            match instruction.code() {
                Code::Lea_r64_m => relative.map(Taken::Relative),
                Code::Mov_r32_imm32 | Code::Mov_r64_imm64 | Code::Mov_rm64_imm32 => {
                    instruction.try_immediate(1).ok().map(Taken::Immediate)
                }
                // A move, conditional or not.
                _ if instruction.op0_register().is_gpr64()
                    && instruction.memory_size().size() == 8 =>
                {
                    relative.map(Taken::FromSlot)
                }
                _ => None,
            }
        };
        self.instructions().filter_map(taken).collect()
    }

    /// Each instruction's address and text, in AT&T syntax.
    pub fn disassemble(self) -> Vec<(u64, String)> {
        let mut formatter = GasFormatter::new();
        let options = formatter.options_mut();
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_rip_relative_addresses(true);
        options.set_first_operand_char_index(7);
        let print = |instruction: iced_x86::Instruction| {
            let mut text = String::new();
            formatter.format(&instruction, &mut text);
            (instruction.ip(), text)
        };
        self.instructions().map(print).collect()
    }

    /// Whether the code starts with `push %rbp` or `endbr64`, by which the kernel knows a function's start.
    pub fn looks_like_entry(self) -> bool {
        matches!(self.bytes, [0x55, ..] | [0xf3, 0x0f, 0x1e, 0xfa, ..])
    }
}

#[cfg(test)]
mod tests {
    use crate::arch::MachineCode;
    use expect_test::expect;
    use probe_testing::seeded;
    use proptest::prelude::*;

    #[test]
    fn each_kind_of_flow() {
        let code = "f30f1efa 488b4708 e8f3ffffff ffd0 0f05 7402 ebfe ff2510000000 3effe0 f3c3 48cf \
                    0f0b cc f4 06 90 90";
        let bytes = hex::decode(code.replace(' ', "")).unwrap();
        let lines = MachineCode::at(&bytes, 0x1000)
            .disassemble()
            .into_iter()
            .zip(MachineCode::at(&bytes, 0x1000).decode());
        let lines = lines.map(|((at, text), one)| format!("{at:x} {text}: {:x?}\n", one.flow));
        expect![[r#"
            1000 endbr64: Next
            1004 mov    8(%rdi),%rax: Next
            1008 call   0x1000: Call(Some(1000))
            100d call   *%rax: Call(None)
            100f syscall: Next
            1011 je     0x1015: Branch { target: 1015, condition: X86(Condition { flags: e, counter: None }) }
            1013 jmp    0x1013: Jump(1013)
            1015 jmpq   *0x10(%rip): JumpThroughSlot(102b)
            101b notrack jmp *%rax: IndirectJump
            101e rep ret: Return
            1020 iretq: Stop
            1022 ud2: Stop
            1024 int3: Stop
            1025 hlt: Stop
            1026 (bad): Stop
        "#]].assert_eq(&lines.collect::<String>());
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn any_bytes_give_adjoining_instructions(bytes: Vec<u8>, from_the_top in 0..200u64) {
            let mut address = !from_the_top;
            let code = MachineCode::at(&bytes, address).decode();
            prop_assert_eq!(code.len(), MachineCode::at(&bytes, address).disassemble().len());
            for instruction in code {
                prop_assert_eq!(instruction.address, address);
                address = address.wrapping_add(instruction.len.into());
            }
        }
    }
}
