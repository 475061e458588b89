//! What the CPU's hardware watchpoints can cover.

use std::ops::Range;

use super::Arch;

impl Arch {
    /// Whether a watchpoint traps once the write is done, so that the new value can be read.
    pub const fn traps_after_write(self) -> bool {
        matches!(self, Self::X86_64)
    }

    /// How many watchpoints a thread can have at once.
    pub const fn debug_registers(self) -> usize {
        4
    }

    /// The fewest ranges that cover exactly these bytes, for one debug register each. A register
    /// takes 1, 2, 4 or 8 bytes that are aligned to their size.
    pub fn watched_pieces(self, address: u64, size: u32) -> Vec<Range<u64>> {
        let end = address.saturating_add(size.into());
        let piece_at = |start: u64| {
            let fits = |len: &u64| start.is_multiple_of(*len) && *len <= end - start;
            Some(start..start + [8, 4, 2, 1].into_iter().find(fits)?)
        };
        std::iter::successors(piece_at(address), |last| piece_at(last.end)).collect()
    }

    /// The offset of `addr` in `struct bpf_perf_event_data`, after `pt_regs` and the period.
    pub const fn sample_address_offset(self) -> i16 {
        match self {
            Self::X86_64 => 22 * 8,
            Self::Arm64 => 35 * 8,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_aligned_and_cover_nothing_more() {
        let pieces = |address, size| Arch::HOST.watched_pieces(address, size);
        assert_eq!(pieces(8, 16), [8..16, 16..24]);
        assert_eq!(pieces(1, 8), [1..2, 2..4, 4..8, 8..9]);
        assert_eq!(pieces(4, 7), [4..8, 8..10, 10..11]);
        assert!(pieces(u64::MAX, 8).is_empty());
    }
}
