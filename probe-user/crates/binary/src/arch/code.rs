//! The questions about machine code that each architecture answers in its own way.

use std::ops::Range;

use probe_common::arch::Arch;
use probe_common::plan::Expr;

use super::effects::Effects;
use super::walk::Step;
use super::{Flow, Hazard, Instruction, MachineCode, Operation, Shift, arm64, x86};

/// A way in which code gets what may be an address.
pub enum Taken {
    Relative(u64),
    Immediate(u64),
    /// From the word at this address.
    FromSlot(u64),
}

/// An address that is the thread pointer plus something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadOffset {
    Constant(u64),
    /// The loader puts the offset in the GOT entry at this address.
    InGotEntry(u64),
}

/// A retpoline or a return thunk.
pub struct Thunk {
    /// [`Flow::Return`] or [`Flow::IndirectJump`].
    pub flow: Flow,
    /// The address after its last instruction.
    pub end: u64,
    /// Where a retpoline is about to lead.
    pub target: Option<Expr>,
}

/// A table from which a `switch` computes where it jumps: to `base`, plus an entry shifted left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SwitchTable {
    pub(super) address: u64,
    pub(super) entry_size: u8,
    pub(super) is_signed: bool,
    pub(super) shift: u8,
    pub(super) base: u64,
}

impl SwitchTable {
    /// Narrow entries lead into code whatever they hold, but their cases all lie beside the jump.
    pub fn may_lead_to(self, address: u64, piece: &Range<u64>) -> bool {
        self.entry_size >= 4 || piece.contains(&address)
    }

    /// Where an entry leads. `read` gives the bytes at some addresses.
    pub fn case<'a>(
        self,
        index: u64,
        read: impl Fn(&Range<u64>) -> Option<&'a [u8]>,
    ) -> Option<u64> {
        let size = u64::from(self.entry_size);
        let entry = self.address.checked_add(size * index)?;
        let bytes = read(&(entry..entry.checked_add(size)?))?;
        let unused = 64 - 8 * size;
        let high = bytes.iter().rev().fold(0u64, |all, byte| all << 8 | u64::from(*byte)) << unused;
        let distance = if self.is_signed {
            (high.cast_signed() >> unused).cast_unsigned()
        } else {
            high >> unused
        };
        Some(self.base.wrapping_add(distance << self.shift))
    }
}

/// Makes each a method of [`MachineCode`] that calls the one of its architecture.
macro_rules! by_architecture {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty;)*) => {
        impl<'a> MachineCode<'a> {$(
            $(#[$doc])*
            $visibility fn $name(self, $($argument: $ty),*) -> $result {
                match self.arch {
                    Arch::X86_64 => x86::Code(self).$name($($argument),*),
                    Arch::Arm64 => arm64::Code(self).$name($($argument),*),
                }
            }
        )*}
    };
}

by_architecture! {
    /// Where instructions differ in length, bytes that are none give one `Stop`, and end the list.
    pub fn decode() -> Vec<Instruction>;
    pub(super) fn steps() -> Box<dyn Iterator<Item = Step> + 'a>;
    pub(super) fn effects() -> Box<dyn Iterator<Item = Effects> + 'a>;
    pub fn operations() -> Vec<Operation>;
    /// Each instruction's address and text.
    pub fn disassemble() -> Vec<(u64, String)>;
    /// The first instruction's name, without its operands.
    pub fn mnemonic() -> String;

    /// Why the first instruction must not take a uprobe, if it must not.
    pub fn hazard() -> Option<Hazard>;
    /// Whether an address in this code lies between an exclusive load and its store.
    pub fn is_in_exclusive_section(address: u64) -> bool;
    /// Whether the kernel emulates the first instruction for a uprobe. It single-steps any other.
    pub fn is_emulated() -> bool;
    /// For a probe on the first instruction, and a handler for the next one.
    pub fn predicting() -> Option<Shift>;
    /// For a probe on the next instruction, and a handler for the first one.
    pub fn undoing() -> Option<Shift>;
    /// Whether a function may keep data below its stack pointer, as one without calls is allowed to.
    pub fn may_use_red_zone() -> bool;
    /// For a marker's code, the addresses of the long `nop` that follows its own.
    pub fn long_nop_of_marker() -> Option<Range<u64>>;
    /// Whether the kernel takes the first instruction for a function's, when it walks a stack.
    pub fn looks_like_entry() -> bool;

    /// Each instruction with the address that it calls, jumps to, reads or takes, if any. Unlike the
    /// other readers, this goes on after bytes that are no instruction.
    pub fn references(is_fixed: bool) -> Vec<(Instruction, Option<u64>)>;
    /// The addresses that the code reads or takes. Only code at a fixed address has absolute ones.
    pub fn addresses_named(is_fixed: bool) -> Vec<u64>;
    /// What the code loads as values, as an IFUNC's resolver does with its choices.
    pub fn addresses_taken() -> Vec<Taken>;
    /// The return addresses of the direct calls of a function. A few may mean nothing.
    pub(crate) fn calls_of(function: u64) -> Vec<u64>;
    /// The indirect jumps that go through a `switch`'s table of distances, and so stay in the function.
    pub fn switch_jumps() -> Vec<u64>;
    /// What may be such tables. `None` if some such jump has an unknown one.
    pub fn switch_tables(is_fixed: bool) -> Option<Vec<SwitchTable>>;
    /// Each jump through a table of addresses, with the table's. That is a `switch` or a tail call.
    pub fn table_jumps() -> Vec<(u64, u64)>;
    /// The thunk against Spectre that starts with the first instruction, if one does.
    pub fn thunk() -> Option<Thunk>;

    /// What a function returns that only adds to the thread pointer, as `__errno_location` does.
    pub fn thread_offset_returned() -> Option<ThreadOffset>;
    /// The offset of the member that gets the next number of a 64-bit atomic counter.
    pub fn member_set_from_counter() -> Option<u64>;
    /// Whether a Go function gets its goroutine as one of ABI0 must. `None` where both ABIs do it alike.
    pub fn looks_up_goroutine() -> Option<bool>;
    /// What a Go function is seen to call by ABI0.
    pub fn abi0_callees() -> Vec<u64>;
    /// Whether it only fills registers and stack slots, with constants or from each other, and jumps.
    pub fn only_moves_values() -> bool;
}
