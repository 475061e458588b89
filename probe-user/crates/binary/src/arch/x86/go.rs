//! The idioms of Go's compiler.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

use super::general;

impl super::Code<'_> {
    /// Whether it gets its goroutine from thread-local storage, as a function of ABI0 must. One of
    /// the register ABI is handed its goroutine, and looks it up only after a call to ABI0.
    pub fn looks_up_goroutine(self) -> Option<bool> {
        let goes_on = |one: &Instruction| {
            matches!(one.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
        };
        let mut start = self.instructions().take_while(goes_on);
        Some(start.any(|one| one.segment_prefix() == iced_x86::Register::FS))
    }

    /// What it calls by ABI0. Such a callee may change X15, so the caller then zeroes that again.
    /// The bytes are searched without decoding them, so a few of the addresses may mean nothing.
    pub fn abi0_callees(self) -> Vec<u64> {
        self.bytes
            .windows(9)
            .enumerate()
            .filter_map(move |(at, bytes)| match *bytes {
                // call TARGET; xorps %xmm15,%xmm15
                [0xe8, a, b, c, d, 0x45, 0x0f, 0x57, 0xff] => {
                    let next = self.address.checked_add(at as u64 + 5)?;
                    next.checked_add_signed(i32::from_le_bytes([a, b, c, d]).into())
                }
                _ => None,
            })
            .collect()
    }

    pub fn only_moves_values(self) -> bool {
        use Mnemonic::{Jmp, Lea, Mov, Movsd, Movss, Movsx, Movsxd, Movups, Movzx, Nop, Xchg, Xor};
        self.instructions().all(|one| {
            let is_in_frame = general(one.memory_base()) == Some(self.arch.stack_pointer());
            let has_memory = one.op_kinds().any(|kind| kind == OpKind::Memory);
            match one.mnemonic() {
                Nop | Jmp => true,
                Mov | Movsd | Movss | Movups | Movzx | Movsx | Movsxd | Xchg => {
                    !has_memory || is_in_frame
                }
                Lea => is_in_frame || one.is_ip_rel_memory_operand(),
                Xor => one.op0_register() == one.op1_register() && !has_memory,
                _ => false,
            }
        })
    }
}
