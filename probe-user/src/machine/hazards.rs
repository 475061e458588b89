//! Instructions at which some kernels' uprobes would harm the program.

use iced_x86::Register::{RBP, RSP};

use super::Flow;
use super::decode::{instructions, summarize};

/// From Linux 6.18 on, a uprobe on it can become a call, which writes below the stack pointer.
pub(crate) const FIVE_BYTE_NOP: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];

/// Whether the first instruction has a VEX or EVEX prefix. A kernel that can't decode those may
/// take it for a jump, and emulate that.
pub(crate) fn is_vector_encoded(bytes: &[u8]) -> bool {
    // Only segment and address-size prefixes may come before it.
    let is_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0x67);
    matches!(bytes.iter().find(|byte| !is_prefix(byte)), Some(0x62 | 0xc4 | 0xc5))
}

/// Whether a function may keep data below its stack pointer, as one without calls is allowed to.
pub(crate) fn may_use_red_zone(code: &[u8]) -> bool {
    let is_below = |base| {
        instructions(code, 0)
            .any(|it| it.memory_base() == base && it.memory_displacement64().cast_signed() < 0)
    };
    let is_leaf = || !instructions(code, 0).any(|it| matches!(summarize(&it).flow, Flow::Call(_)));
    is_below(RSP) || (is_below(RBP) && is_leaf())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vector_prefixes() {
        assert!(is_vector_encoded(&[0xc5, 0xf8, 0x77]));
        assert!(is_vector_encoded(&[0x64, 0x62, 0xe1, 0xfe, 0x28, 0x6f, 0x06]));
        assert!(!is_vector_encoded(&[0x66, 0x0f, 0xef, 0xc0]));
        assert!(!is_vector_encoded(&[]));
    }

    #[test]
    fn the_red_zone_is_below_the_stack_pointer_or_a_leafs_frame() {
        let uses = |code: &str| may_use_red_zone(&hex::decode(code.replace(' ', "")).unwrap());
        let (below_sp, above_sp, below_bp, call) = ("897c24fc", "897c2404", "897dfc", "ffd0");
        assert!(uses(below_sp) && uses(below_bp));
        assert!(!uses(above_sp) && !uses(&format!("{below_bp} {call}")));
    }
}
