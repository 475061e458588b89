//! The instructions that a uprobe must not be put on, and those that the kernel emulates.
//!
//! The kernel emulates plain branches, `adr` and `adrp`, and single-steps a copy of most others. It
//! refuses the rest, and for a program that starts later it refuses in silence. The rules here follow
//! `arch/arm64/kernel/probes/decode-insn.c` of Linux 5.10 to 6.12.

use std::collections::BTreeSet;
use std::ops::Range;

use yaxpeax_arm::armv8::a64::Opcode;

use super::Code;
use super::classes::{Class, is_exclusive};
use super::decode::Decoded;
use crate::arch::{Flow, Hazard};

/// `mov x8, #SYS_rt_sigreturn; svc #0`.
pub(in crate::arch) const SIGNAL_TRAMPOLINE: [u8; 8] =
    [0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];
/// The numbers of the hints that can be stepped: `nop`, those that sign or strip a pointer, and `bti`.
const STEPPED_HINTS: [u32; 12] = [0, 7, 8, 10, 24, 25, 26, 27, 32, 34, 36, 38];
/// Those from `autia1716` to `autibsp`.
const AUTHENTICATING_HINTS: [u32; 6] = [12, 14, 28, 29, 30, 31];
/// An exclusive section is a few instructions long, or it would rarely succeed.
const LONGEST_SECTION: usize = 64;
/// `mrs xN, daif`, without its register.
const READ_OF_INTERRUPT_MASK: u32 = 0xd53b_4220;

impl Code<'_> {
    pub fn hazard(self) -> Option<Hazard> {
        use Opcode::{BCcc, HVC, MSR, SMC, SVC};
        let Some(one) = self.instructions().next() else { return Some(Hazard::Opcode) };
        let (word, flow) = (one.word, one.summary().flow);
        let hint = Class::HINT.has(word).then_some(word >> 5 & 0x7f);
        Some(match one.opcode {
            _ if self.bytes.starts_with(&SIGNAL_TRAMPOLINE) => Hazard::SignalTrampoline,
            _ if Class::EXCLUSIVE_OR_ORDERED.has(word) => Hazard::Exclusive,
            _ if is_emulated(&one) => return None,
            SVC => Hazard::SystemCall,
            // The kernel doesn't know it for a branch, and would step a copy.
            BCcc(_) => Hazard::Opcode,
            _ if flow == Flow::Stop => Hazard::Opcode,
            _ if flow != Flow::Next
                || hint.is_some_and(|number| AUTHENTICATING_HINTS.contains(&number)) =>
            {
                Hazard::Authentication
            }
            _ if one.is_load_or_store() && one.relative().is_some() => Hazard::LiteralLoad,
            _ if hint.is_some_and(|number| !STEPPED_HINTS.contains(&number)) => {
                Hazard::SystemInstruction
            }
            HVC | SMC | MSR => Hazard::SystemInstruction,
            _ if word & !31 == READ_OF_INTERRUPT_MASK => Hazard::SystemInstruction,
            // The three steps of a copy or a fill must run in a row.
            _ if Class::COPY_OR_FILL.has(word) => Hazard::CriticalSection,
            _ => return None,
        })
    }

    /// A trap between an exclusive load and its store makes the store fail, and the loop never end.
    pub fn is_in_exclusive_section(self, address: u64) -> bool {
        let (mut pending, mut seen) = (vec![address], BTreeSet::new());
        while let Some(at) = pending.pop().filter(|_| seen.len() < LONGEST_SECTION) {
            let Some(one) =
                Self(self.starting_at(at)).instructions().next().filter(|_| seen.insert(at))
            else {
                continue;
            };
            let summary = one.summary();
            if is_exclusive(one.word) && !one.is_load() && at != address {
                return true;
            } else if !is_exclusive(one.word) && one.opcode != Opcode::CLREX && !summary.is_call() {
                pending.extend(
                    summary
                        .jump_target()
                        .into_iter()
                        .chain(summary.falls_through().then(|| summary.end())),
                );
            }
        }
        false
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
