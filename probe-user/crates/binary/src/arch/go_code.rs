//! What the code of a Go function tells of how it is called.

use probe_common::arch::Register;

use super::effects::RegisterSet;
use super::go_abi::{GoPassing, float_registers};
use super::{Flow, MachineCode};

/// What a function reads that it has not written before.
#[derive(Default)]
pub struct GoReads {
    pub takes_float: bool,
    /// It reads the last of so many integer registers before it writes that one.
    pub integers: usize,
    /// Offsets among the arguments, in the caller's frame.
    pub slots: Vec<u64>,
    /// It also stores among them, as it does for a result on the stack or a spill.
    pub writes_slots: bool,
}

/// These are for a whole function of Go's compiler.
impl MachineCode<'_> {
    /// Before a function grows its stack, it spills every register that holds a parameter. Gives
    /// each slot's offset among the arguments with its register, which is `None` for a float.
    /// A function that never grows its stack has no such list.
    pub fn go_spills(self) -> Option<Vec<(u64, Option<Register>)>> {
        let all = self.decode();
        let start = all.iter().find(|one| one.flow != Flow::Next)?.jump_target()?;
        let mut block = all.iter().filter(|one| one.address >= start && one.flow != Flow::Next);
        let (call, restart) = (block.next()?, block.next()?);
        (call.is_call() && restart.jump_target() == Some(self.address)).then_some(())?;
        let before = self
            .starting_at(start)
            .effects()
            .take_while(|it| it.instruction.address < call.address);
        let stores = before.flat_map(|one| one.accesses).filter(|access| access.is_written);
        Some(
            stores
                .filter_map(|it| Some((self.slot_of(it.base?, it.offset, 0)?, it.stored)))
                .collect(),
        )
    }

    /// `frame_size` tells how far the stack pointer has moved at an address. Branches are not
    /// followed: the compiler puts a value's definition before its uses.
    pub fn go_reads(self, frame_size: impl Fn(u64) -> i64) -> GoReads {
        let (mut reads, mut slots_written) =
            (GoReads::default(), std::collections::BTreeSet::new());
        let (integers, mut integers_written) =
            (GoPassing::integer_registers(self.arch), RegisterSet::default());
        let mut floats_given = (1u32 << float_registers(self.arch)) - 1;
        for one in self.effects() {
            reads.takes_float |= one.vectors_read & floats_given != 0;
            let given = one.may_read.without(integers_written);
            let count = integers.iter().rposition(|it| given.contains(*it)).map_or(0, |at| at + 1);
            reads.integers = reads.integers.max(count);
            integers_written = integers_written.union(one.writes);
            floats_given &= !one.vectors_written;
            let slot_of =
                |base, offset| self.slot_of(base, offset, frame_size(one.instruction.address));
            let mut read =
                Vec::from_iter(one.address_taken.and_then(|(base, offset)| slot_of(base, offset)));
            for access in &one.accesses {
                match access.base.and_then(|base| slot_of(base, access.offset)) {
                    Some(slot) if !access.is_read => {
                        slots_written.extend(slot..slot.saturating_add(access.size))
                    }
                    slot => read.extend(slot),
                }
            }
            reads.slots.extend(read.into_iter().filter(|slot| !slots_written.contains(slot)));
        }
        GoReads { writes_slots: !slots_written.is_empty(), ..reads }
    }

    /// The offset among the arguments of an address, if that is in the caller's frame.
    fn slot_of(self, base: Register, offset: i64, frame_size: i64) -> Option<u64> {
        let above = u64::try_from(offset.checked_sub(frame_size)?).ok()?;
        let slot =
            above.checked_sub(self.arch.pushed_by_call() + self.arch.go_arguments_offset())?;
        (base == self.arch.stack_pointer()).then_some(slot)
    }
}
