//! What the code of a Go function tells of how it is called.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};
use probe_common::arch::Register;

use super::{GoPassing, SSE_REGISTERS};
use crate::arch::shift::{general, writes, written};
use crate::arch::{Flow, MachineCode};

/// What a function reads that it has not written before.
#[derive(Default)]
pub struct GoReads {
    pub takes_float: bool,
    /// It reads the last of so many integer registers before it writes that one.
    pub integers: usize,
    /// Offsets from the CFA, in the caller's frame.
    pub slots: Vec<u64>,
}

/// These are for the code of Go's compiler, and all but [`Self::only_moves_values`] for a whole function.
impl MachineCode<'_> {
    /// Whether it gets its goroutine from thread-local storage, as a function of ABI0 must. One of
    /// the register ABI is handed its goroutine, and looks it up only after a call to ABI0.
    pub fn looks_up_goroutine(self) -> bool {
        let goes_on = |one: &Instruction| {
            matches!(one.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
        };
        let mut start = self.instructions().take_while(goes_on);
        start.any(|one| one.segment_prefix() == iced_x86::Register::FS)
    }

    /// What it calls by ABI0. Such a callee may change X15, so the caller then zeroes that again.
    /// The bytes are searched without decoding them, so a few of the addresses may mean nothing.
    pub fn abi0_callees(self) -> impl Iterator<Item = u64> {
        self.bytes.windows(9).enumerate().filter_map(move |(at, bytes)| match *bytes {
            // call TARGET; xorps %xmm15,%xmm15
            [0xe8, a, b, c, d, 0x45, 0x0f, 0x57, 0xff] => {
                let next = self.address.checked_add(at as u64 + 5)?;
                next.checked_add_signed(i32::from_le_bytes([a, b, c, d]).into())
            }
            _ => None,
        })
    }

    /// Before a function grows its stack, it spills every register that holds a parameter. Gives
    /// each slot's offset from the CFA with its register, which is `None` for a float.
    /// A function that never grows its stack has no such list.
    pub fn go_spills(self) -> Option<Vec<(u64, Option<Register>)>> {
        let all = self.decode();
        let start = all.iter().find(|one| one.flow != Flow::Next)?.jump_target()?;
        let mut block = all.iter().filter(|one| one.address >= start && one.flow != Flow::Next);
        let (call, restart) = (block.next()?, block.next()?);
        (call.is_call() && restart.jump_target() == Some(self.address)).then_some(())?;
        let before = self.starting_at(start).instructions().take_while(|it| it.ip() < call.address);
        let stores = before.filter(|one| one.op0_kind() == OpKind::Memory);
        let spill = |one: Instruction| Some((self.slot_of(&one, 0)?, general(one.op1_register())));
        Some(stores.filter_map(spill).collect())
    }

    /// `frame_size` tells how far the stack pointer has moved at an address. Branches are not
    /// followed: the compiler puts a value's definition before its uses.
    pub fn go_reads(self, frame_size: impl Fn(u64) -> i64) -> GoReads {
        let (mut factory, mut reads) = (InstructionInfoFactory::new(), GoReads::default());
        let (mut floats_written, mut slots_written) = (0u32, std::collections::BTreeSet::new());
        let (integers, mut integers_written) =
            (GoPassing::integer_registers(self.arch), rustc_hash::FxHashSet::default());
        for one in self.instructions() {
            let info = factory.info(&one);
            let float = |register: iced_x86::Register| {
                let is_float = register.is_vector_register() && register.number() < SSE_REGISTERS;
                u32::from(is_float) << register.number().min(SSE_REGISTERS)
            };
            let read = || info.used_registers().iter().filter(|it| it.access() != OpAccess::Write);
            reads.takes_float |= read().any(|it| float(it.register()) & !floats_written != 0);
            let given = read()
                .filter_map(|it| general(it.register()))
                .filter(|it| !integers_written.contains(it));
            let positions = given.filter_map(|it| integers.iter().position(|own| *own == it));
            reads.integers = positions.map(|at| at + 1).fold(reads.integers, usize::max);
            integers_written.extend(written(info).filter_map(general));
            floats_written = written(info).fold(floats_written, |all, it| all | float(it));
            let Some(slot) = self.slot_of(&one, frame_size(one.ip())) else { continue };
            let store = info.used_memory().iter().find(|memory| writes(memory.access()));
            match store {
                Some(store) if store.access() == OpAccess::Write => {
                    let size = store.memory_size().size() as u64;
                    slots_written.extend(slot..slot.saturating_add(size));
                }
                _ if one.mnemonic() == Mnemonic::Nop || slots_written.contains(&slot) => {}
                _ => reads.slots.push(slot),
            }
        }
        reads
    }

    /// Whether it only fills registers and stack slots, with constants or from each other, and jumps.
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

    /// The offset from the CFA of the instruction's operand, if that is in the caller's frame.
    fn slot_of(self, one: &Instruction, frame_size: i64) -> Option<u64> {
        let offset = one.memory_displacement64().cast_signed().checked_sub(frame_size)?;
        let slot = u64::try_from(offset).ok()?.checked_sub(self.arch.pushed_by_call())?;
        (general(one.memory_base()) == Some(self.arch.stack_pointer())).then_some(slot)
    }
}
