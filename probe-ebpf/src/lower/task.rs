//! Reads the uid and the name directly from `current`. With return thunks against Spectre, the
//! helpers that do this take 60 ns each.

use probe_common::plan::Width::{W32, W64};

use crate::TaskMembers;
use crate::asm::Reg::{R0, R1, R2, R3, R4};
use crate::asm::{Alu, Assembler, Cond, Helper, Near};

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

impl TaskMembers {
    /// Leaves the uid in `r0`.
    pub(crate) fn load_uid(self, asm: &mut Assembler) {
        let end = asm.label();
        asm.call(Helper::GetCurrentTaskBtf);
        asm.load(W64, R1, Near(R0, self.cred));
        asm.mov(R0, 0);
        // Every task has credentials, but some verifiers want to see the test.
        asm.branch(Cond::Eq, R1, 0, end);
        asm.load(W32, R0, Near(R1, self.uid_in_cred));
        asm.bind(end);
    }

    /// Leaves the name in `r1` and `r2`. Before Linux 5.17, the rest of an older name can follow it.
    pub(crate) fn load_comm(self, asm: &mut Assembler) {
        asm.call(Helper::GetCurrentTaskBtf);
        asm.load(W64, R1, Near(R0, self.comm));
        asm.load(W64, R2, Near(R0, self.comm + 8));
        let clear_after_nul = |asm: &mut Assembler, word| {
            // The lowest bit that `r3` gets is in the first zero byte.
            asm.constant(R4, EACH_BYTE);
            asm.mov(R3, word);
            asm.alu(Alu::Sub, R3, R4);
            asm.alu(Alu::Shl, R4, 7);
            asm.alu(Alu::And, R3, R4);
            asm.mov(R4, word);
            asm.alu(Alu::Xor, R4, -1);
            asm.alu(Alu::And, R3, R4);
            asm.mov(R4, R3);
            asm.alu(Alu::Sub, R4, 1);
            asm.alu(Alu::Xor, R4, R3);
            asm.alu(Alu::And, word, R4);
        };
        clear_after_nul(asm, R1);
        // A branch would double the verifier's paths. `r4` gets all ones if the name goes on.
        asm.mov(R4, 0);
        asm.alu(Alu::Sub, R4, R3);
        asm.alu(Alu::Or, R4, R3);
        asm.alu(Alu::Shr, R4, 63);
        asm.alu(Alu::Sub, R4, 1);
        asm.alu(Alu::And, R2, R4);
        clear_after_nul(asm, R2);
    }
}
