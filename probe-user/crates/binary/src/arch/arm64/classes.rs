//! Classes of instructions, by the bits that Arm's manual fixes for them.

#[derive(Clone, Copy)]
pub(super) struct Class {
    mask: u32,
    bits: u32,
}

impl Class {
    pub const HINT: Self = Self { mask: 0xffff_f01f, bits: 0xd503_201f };
    pub const LOAD_OR_STORE: Self = Self { mask: 0x0a00_0000, bits: 0x0800_0000 };
    /// One that loads from an address relative to its own.
    pub const LITERAL: Self = Self { mask: 0x3b00_0000, bits: 0x1800_0000 };
    pub const PAIR: Self = Self { mask: 0x3a00_0000, bits: 0x2800_0000 };
    /// One of a single general register. Two bits tell a store from each kind of load.
    pub const ONE_INTEGER: Self = Self { mask: 0x1e00_0000, bits: 0x1800_0000 };
    pub const ATOMIC: Self = Self { mask: 0x3b20_0c00, bits: 0x3820_0000 };
    /// It has the compare-and-swaps too.
    pub const EXCLUSIVE_OR_ORDERED: Self = Self { mask: 0x3f00_0000, bits: 0x0800_0000 };
    const EXCLUSIVE_OR_PAIR_SWAP: Self = Self { mask: 0x3f80_0000, bits: 0x0800_0000 };
    const PAIR_SWAP: Self = Self { mask: 0xbfa0_0000, bits: 0x0820_0000 };
    pub const COPY_OR_FILL: Self = Self { mask: 0x3b20_0c00, bits: 0x1900_0400 };
    /// SVE's `addvl` and `addpl`, with the stack pointer as their target.
    pub const SCALABLE_FRAME: Self = Self { mask: 0xffa0_f01f, bits: 0x0420_501f };

    pub fn has(self, word: u32) -> bool {
        word & self.mask == self.bits
    }
}

/// Whether it is a load or a store that uses the exclusive monitor.
pub(super) fn is_exclusive(word: u32) -> bool {
    Class::EXCLUSIVE_OR_PAIR_SWAP.has(word) && !Class::PAIR_SWAP.has(word)
}
