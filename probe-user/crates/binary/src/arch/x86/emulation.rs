//! The instructions that the kernel emulates for a uprobe.
//!
//! It single-steps a copy of any other, which takes a second trap and about four times as long.

const NOP: u8 = 0x90;
/// Markers have it after their `nop`, for the kernels that turn a probe on it into a system call.
const TEN_BYTE_NOP: [u8; 10] = [0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0];

impl super::Code<'_> {
    /// Whether every kernel with BPF's ring buffer emulates the first instruction.
    pub fn is_emulated(self) -> bool {
        let is_branch = |one: iced_x86::Instruction| {
            one.is_jmp_short_or_near() || one.is_jcc_short_or_near() || one.is_call_near()
        };
        let is_push = matches!(self.bytes, [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..]);
        (is_push || self.bytes.first() == Some(&NOP) || self.instructions().take(1).any(is_branch))
            && self.hazard().is_none()
    }

    pub fn long_nop_of_marker(self) -> Option<std::ops::Range<u64>> {
        let start = self.address.wrapping_add(1);
        let rest = self.bytes.strip_prefix(&[NOP])?;
        rest.starts_with(&TEN_BYTE_NOP).then(|| start..start + TEN_BYTE_NOP.len() as u64)
    }

    pub fn mnemonic(self) -> String {
        let name = |one: iced_x86::Instruction| format!("{:?}", one.mnemonic()).to_lowercase();
        self.instructions().next().map(name).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use crate::arch::MachineCode;

    #[test]
    fn only_pushes_nops_and_direct_branches_are_emulated() {
        let is_emulated = |code| MachineCode::at(&hex::decode(code).unwrap(), 0).is_emulated();
        let emulated = ["55", "4157", "90", "7402", "0f8400000000", "ebfe", "e800000000"];
        assert_eq!(emulated.map(is_emulated), [true; 7]);
        // endbr64, ret, push $1, call *%rax, jrcxz, a hinted branch, and `xchg %r8,%rax`.
        let stepped = ["f30f1efa", "c3", "6a01", "ffd0", "e300", "3e7402", "4990"];
        assert_eq!(stepped.map(is_emulated), [false; 7]);
    }
}
