//! The instructions that a uprobe must not be put on, and those that the kernel emulates.
//!
//! The kernel emulates plain branches, `adr` and `adrp`, and single-steps a copy of most others. It
//! refuses the rest, and for a program that starts later it refuses in silence. The rules here follow
//! `arch/arm64/kernel/probes/decode-insn.c` of Linux 5.10 to 6.12.

use std::ops::Range;

use yaxpeax_arm::armv8::a64::Opcode;

use super::Code;
use super::decode::{Decoded, NOP};
use super::effects::is_exclusive;
use crate::arch::{Flow, Hazard};

/// `mov x8, #SYS_rt_sigreturn; svc #0`.
const SIGNAL_TRAMPOLINE: [u8; 8] = [0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];
/// The numbers of the hints that can be stepped: `nop`, those that sign or strip a pointer, and `bti`.
const STEPPED_HINTS: [u32; 12] = [0, 7, 8, 10, 24, 25, 26, 27, 32, 34, 36, 38];
/// `mrs xN, daif`, without its register.
const READ_OF_INTERRUPT_MASK: u32 = 0xd53b_4220;

impl Code<'_> {
    pub fn hazard(self) -> Option<Hazard> {
        use Opcode::{BCcc, HVC, MSR, SMC, SVC};
        let Some(one) = self.instructions().next() else { return Some(Hazard::Opcode) };
        let (word, flow) = (one.word, one.summary().flow);
        let hint = (word & 0xffff_f01f == NOP).then_some(word >> 5 & 0x7f);
        Some(match one.opcode {
            _ if self.bytes.starts_with(&SIGNAL_TRAMPOLINE) => Hazard::SignalTrampoline,
            _ if word & 0x3f00_0000 == 0x0800_0000 => Hazard::Exclusive,
            _ if self.leads_to_exclusive_store() => Hazard::CriticalSection,
            _ if is_emulated(&one) => return None,
            SVC => Hazard::SystemCall,
            // The kernel doesn't know it for a branch, and would step a copy.
            BCcc(_) => Hazard::Opcode,
            _ if flow == Flow::Stop => Hazard::Opcode,
            _ if flow != Flow::Next || matches!(hint, Some(12 | 14 | 28..=31)) => {
                Hazard::Authentication
            }
            _ if one.is_load_or_store() && one.relative().is_some() => Hazard::LiteralLoad,
            _ if hint.is_some_and(|number| !STEPPED_HINTS.contains(&number)) => {
                Hazard::SystemInstruction
            }
            HVC | SMC | MSR => Hazard::SystemInstruction,
            _ if word & !31 == READ_OF_INTERRUPT_MASK => Hazard::SystemInstruction,
            // The three steps of a copy or a fill must run in a row.
            _ if word & 0x3b20_0c00 == 0x1900_0400 => Hazard::CriticalSection,
            _ => return None,
        })
    }

    /// A trap between an exclusive load and its store makes the store fail, and the loop never end.
    fn leads_to_exclusive_store(self) -> bool {
        let goes_on =
            |one: &Decoded| matches!(one.summary().flow, Flow::Next | Flow::Branch { .. });
        let next = self.instructions().take_while(goes_on).find(|one| is_exclusive(one.word));
        next.is_some_and(|one| one.word >> 22 & 1 == 0)
    }

    pub fn is_emulated(self) -> bool {
        self.instructions().next().is_some_and(|one| is_emulated(&one)) && self.hazard().is_none()
    }

    pub fn may_use_red_zone(self) -> bool {
        false
    }

    pub fn long_nop_of_marker(self) -> Option<Range<u64>> {
        None
    }
}

fn is_emulated(one: &Decoded) -> bool {
    use Opcode::{ADR, ADRP, B, BL, BLR, BR, Bcc, CBNZ, CBZ, RET, TBNZ, TBZ};
    matches!(one.opcode, ADR | ADRP | B | BL | BLR | BR | Bcc(_) | CBNZ | CBZ | RET | TBNZ | TBZ)
}
