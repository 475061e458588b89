//! The instructions that a uprobe must not be put on.
//!
//! The kernel emulates relative branches, `nop` and `push`. It runs any other probed instruction
//! out of line: it single-steps a copy, with signals held back, and then corrects the instruction
//! pointer. The rules here follow `arch/x86/kernel/uprobes.c` of Linux 5.10 to 7.2. They hold what
//! any of those kernels refuses, and what any of them takes and then gets wrong.

use iced_x86::Register::{RBP, RSP, SS};
use iced_x86::{EncodingKind, FlowControl, Instruction, Mnemonic};

use super::decode::summarize;
use crate::arch::Hazard;

const FIVE_BYTE_NOP: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];
/// `mov $SYS_rt_sigreturn, %rax; syscall`.
const SIGNAL_TRAMPOLINE: [u8; 9] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];
const SEGMENT_PREFIXES: [u8; 4] = [0x26, 0x2e, 0x36, 0x3e];
const OTHER_PREFIXES: [u8; 7] = [0x64, 0x65, 0x66, 0x67, 0xf0, 0xf2, 0xf3];
const OPERAND_SIZE_PREFIX: u8 = 0x66;

impl super::Code<'_> {
    pub fn hazard(self) -> Option<Hazard> {
        use Mnemonic::{
            Cpuid, Int, Lss, Mov, Popf, Popfq, Pushf, Pushfq, Syscall, Sysenter, Xabort, Xbegin,
            Xchg, Xend,
        };
        let Some(one) = self.instructions().next().filter(|one| !one.is_invalid()) else {
            return Some(Hazard::Opcode);
        };
        let bytes = self.bytes;
        let is_prefix = |byte: &&u8| {
            SEGMENT_PREFIXES.contains(byte)
                || OTHER_PREFIXES.contains(byte)
                || **byte & 0xf0 == 0x40
        };
        let (prefixes, opcode) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
        let has_bad_prefix = one.has_lock_prefix()
            || prefixes.iter().any(|prefix| SEGMENT_PREFIXES.contains(prefix))
            || (prefixes.contains(&OPERAND_SIZE_PREFIX) && one.flow_control() != FlowControl::Next);
        Some(match (one.mnemonic(), opcode) {
            _ if bytes.starts_with(&SIGNAL_TRAMPOLINE) => Hazard::SignalTrampoline,
            _ if bytes.starts_with(&FIVE_BYTE_NOP) => Hazard::LongNop,
            _ if one.encoding() != EncodingKind::Legacy => Hazard::Vector,
            (Syscall | Sysenter | Int, _) => Hazard::SystemCall,
            _ if has_bad_prefix => Hazard::Prefix,
            _ if is_repeated(&one) => Hazard::Repeat,
            (Pushf | Pushfq | Popf | Popfq, _) => Hazard::TrapFlag,
            (Xbegin | Xend | Xabort, _) => Hazard::CriticalSection,
            (Xchg, [0x90, ..]) => Hazard::Exchange,
            (Mov | Lss, _) if one.mnemonic() == Lss || one.op0_register() == SS => Hazard::Opcode,
            (_, [0x6c..=0x6f | 0xca..=0xcf | 0xe4..=0xe7 | 0xec..=0xef | 0xf1, ..]) => {
                Hazard::Opcode
            }
            _ if one.is_privileged() => Hazard::Opcode,
            (Cpuid, _) | (_, [0x0f, 0x00 | 0x01 | 0x07 | 0x35 | 0x37, ..]) => {
                Hazard::SystemInstruction
            }
            _ if one.is_call_far_indirect() || one.is_jmp_far_indirect() => {
                Hazard::SystemInstruction
            }
            _ => return None,
        })
    }
}

pub(super) fn is_repeated(one: &Instruction) -> bool {
    one.is_string_instruction() && (one.has_rep_prefix() || one.has_repne_prefix())
}

impl super::Code<'_> {
    pub fn is_in_exclusive_section(self, _address: u64) -> bool {
        false
    }

    pub fn may_use_red_zone(self) -> bool {
        let is_below = |base| {
            self.instructions()
                .any(|it| it.memory_base() == base && it.memory_displacement64().cast_signed() < 0)
        };
        let is_leaf = || !self.instructions().any(|it| summarize(&it).is_call());
        is_below(RSP) || (is_below(RBP) && is_leaf())
    }
}

#[cfg(test)]
mod tests {
    use crate::arch::MachineCode;
    use expect_test::expect;
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_kind_of_hazard() {
        let samples = "55 f30f1efa f3c3 f390 0f0b 0faef0 64488b042528000000 f0ff07 3effe0 \
                       66e800000000 0f05 cd80 cc f4 8ed0 0fa2 0f01d0 c5f877 c4e278f2c1 4990 f3aa \
                       9c c7f800000000 0f1f440000 48c7c00f0000000f05";
        let line = |sample| {
            let bytes = hex::decode(sample).unwrap();
            format!(
                "{}: {:?}\n",
                MachineCode::at(&bytes, 0).disassemble()[0].1,
                MachineCode::at(&bytes, 0).hazard()
            )
        };
        expect![[r#"
            push   %rbp: None
            endbr64: None
            rep ret: None
            pause: None
            ud2: None
            mfence: None
            mov    %fs:0x28,%rax: None
            lock incl (%rdi): Some(Prefix)
            notrack jmp *%rax: Some(Prefix)
            call   6: Some(Prefix)
            syscall: Some(SystemCall)
            int    $0x80: Some(SystemCall)
            int3: Some(Opcode)
            hlt: Some(Opcode)
            mov    %eax,%ss: Some(Opcode)
            cpuid: Some(SystemInstruction)
            xgetbv: Some(SystemInstruction)
            vzeroupper: Some(Vector)
            andn   %ecx,%eax,%eax: Some(Vector)
            xchg   %rax,%r8: Some(Exchange)
            rep stos %al,(%rdi): Some(Repeat)
            pushf: Some(TrapFlag)
            xbegin 6: Some(CriticalSection)
            nopl   (%rax,%rax): Some(LongNop)
            mov    $0xf,%rax: Some(SignalTrampoline)
        "#]]
        .assert_eq(&samples.split_whitespace().map(line).collect::<String>());
    }

    #[test]
    fn the_red_zone_is_below_the_stack_pointer_or_a_leafs_frame() {
        let uses = |code: &str| {
            MachineCode::at(&hex::decode(code.replace(' ', "")).unwrap(), 0).may_use_red_zone()
        };
        let (below_sp, above_sp, below_bp, call) = ("897c24fc", "897c2404", "897dfc", "ffd0");
        assert!(uses(below_sp) && uses(below_bp));
        assert!(!uses(above_sp) && !uses(&format!("{below_bp} {call}")));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn what_is_safe_stays_in_user_mode_and_runs_once(bytes: [u8; 15]) {
            let one = super::super::Code(MachineCode::at(&bytes, 0)).instructions().next().unwrap();
            let enters_kernel = one.flow_control() == FlowControl::Interrupt
                || (one.flow_control() == FlowControl::Call && !one.is_call_near());
            prop_assert!(MachineCode::at(&bytes, 0).hazard().is_some() || !(enters_kernel || is_repeated(&one)));
        }
    }
}
