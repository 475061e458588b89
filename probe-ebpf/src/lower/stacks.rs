//! Call stacks: a chain of addresses, or the registers and stack memory to unwind later.

use probe_common::Status;
use probe_common::arch::SMALLEST_PAGE;
use probe_common::plan::Width::W64;
use probe_common::plan::{BufferRange, Expr, LocalId, Side};
use probe_common::record::UserState;

use super::Lowering;
use super::paging::Mapping;
use crate::Kind;
use crate::asm::Reg::{R0, R1, R2, R3, R4};
use crate::asm::{Alu, Cond, Helper, Label, Near};
use crate::frame::{CONTEXT, Fixed, Memory, ScratchHeader};

const USER_STACK: i32 = 1 << 8;
/// See [`Lowering::count_own_frames`].
const MOST_OWN_FRAMES: u32 = 3;

impl Lowering<'_> {
    pub(super) fn stack(&mut self, to: BufferRange, side: Side, length: LocalId) {
        let (frames, size) = (self.span(to), to.len & !7);
        let (found, end) = (self.asm.label(), self.asm.label());
        self.zero(frames.plus(size), to.len - size);
        match (side, self.routine.kind) {
            (Side::User, _) => self.asm.mov(R4, USER_STACK),
            (Side::Kernel, Kind::Fentry(_) | Kind::Fexit(_)) => self.count_own_frames(),
            (Side::Kernel, _) => self.asm.mov(R4, 0),
        }
        self.asm.mov(R1, CONTEXT);
        self.output([R2, R3], frames, size);
        self.asm.call(Helper::GetStack);
        self.asm.branch(Cond::SignedGt, R0, 0, found);
        // The task has no stack on this side.
        self.asm.mov(R0, 0);
        self.asm.jump(end);
        self.asm.bind(found);
        if self.routine.kind == Kind::Kprobe && side == Side::Kernel && size > 0 {
            self.register(R1, self.shared.plan.arch.program_counter());
            self.store(W64, frames, R1);
        }
        self.fill_if_cut(side, size, end);
        self.asm.bind(end);
        self.set(length, R0);
    }

    /// Makes a stack of `r0` bytes count as full if it has reached `perf_event_max_stack`. The
    /// helper has zeroed the rest of the room.
    fn fill_if_cut(&mut self, side: Side, size: u32, end: Label) {
        let skips = self.routine.kind.has_trampoline() && side == Side::Kernel;
        let skipped = if skips { MOST_OWN_FRAMES } else { 0 };
        let most = self.shared.target.max_stack.map(|frames| frames.saturating_sub(skipped));
        if let Some(most) = most.filter(|most| *most < size / 8) {
            self.asm.branch(Cond::Lt, R0, 8 * most.cast_signed(), end);
            self.asm.mov(R0, size.cast_signed());
        }
    }

    /// Puts in `r4` how many frames lie above an fentry's function: the trampoline, and the
    /// program, which some kernels list twice.
    fn count_own_frames(&mut self) {
        let counted = self.asm.label();
        self.asm.mov(R1, CONTEXT);
        self.output([R2, R3], Fixed::WORD, 16);
        self.asm.mov(R4, 0);
        self.asm.call(Helper::GetStack);
        self.load(W64, R0, Fixed::WORD.into());
        self.load(W64, R1, Memory::from(Fixed::WORD).plus(8));
        self.asm.mov(R4, 2);
        self.asm.branch(Cond::Ne, R0, R1, counted);
        self.asm.mov(R4, MOST_OWN_FRAMES.cast_signed());
        self.asm.bind(counted);
    }

    pub(super) fn user_state(&mut self, to: BufferRange, top: &Expr, length: LocalId) {
        let Some(room) = to.len.checked_sub(UserState::SIZE) else {
            return self.fail(Status::Undefined);
        };
        let state = self.span(to);
        self.user_registers(state);
        let stack_pointer = state.plus(UserState::STACK_POINTER);
        self.load(W64, R0, stack_pointer);
        self.fail_if(Cond::Eq, R0, 0, Status::Null);
        self.measure_user_stack(stack_pointer, top, room);
        self.copy_user_stack(stack_pointer, state.plus(UserState::SIZE), room);
        self.asm.load(W64, R0, ScratchHeader::COPIED);
        self.asm.alu(Alu::Add, R0, UserState::SIZE.cast_signed());
        self.set(length, R0);
    }

    /// Finds how much of the stack holds frames. The first thread's end at the process's arguments.
    /// The C library puts any other thread's control block right above its stack.
    fn measure_user_stack(&mut self, stack_pointer: Memory, top: &Expr, room: u32) {
        // A top below the stack pointer wraps around, and so is too far to count.
        let end_at_r0 = |this: &mut Self| {
            this.load(W64, R1, stack_pointer);
            this.asm.alu(Alu::Sub, R0, R1);
            this.asm.load(W64, R1, ScratchHeader::IN_USE);
            this.clamp(R0, R1);
            this.asm.store(W64, ScratchHeader::IN_USE, R0);
        };
        self.asm.store(W64, ScratchHeader::IN_USE, room.cast_signed());
        self.value(R0, top);
        end_at_r0(self);
        let target = self.shared.target;
        if let Some([mm, start_stack]) = target.start_stack_offsets {
            self.task_word(Some(mm));
            self.address(R3, Memory { base: R0, offset: 0 }.plus(start_stack));
            self.kernel_word();
            end_at_r0(self);
            if target.task_thread_pointer.is_some() {
                self.task_word(target.task_thread_pointer);
                end_at_r0(self);
            }
        }
    }

    fn user_registers(&mut self, state: Memory) {
        let arch = self.shared.plan.arch;
        let slots = (0..).map(|slot| state.plus(8 * slot)).zip(UserState::registers(arch));
        if self.routine.kind.in_user_space() {
            for (slot, register) in slots {
                self.register(R0, register);
                self.store(W64, slot, R0);
            }
            return;
        }
        let target = self.shared.target;
        self.scoped(|this| {
            if target.features.task_registers {
                this.asm.call(Helper::GetCurrentTaskBtf);
                this.asm.mov(R1, R0);
                this.asm.call(Helper::TaskPtRegs);
            } else {
                this.registers_on_task_stack();
            }
            let registers = this.keep(R0);
            let read = |this: &mut Self, offset: u16| {
                this.recall(R3, registers);
                this.asm.alu(Alu::Add, R3, i32::from(offset));
                this.kernel_word();
            };
            let test = arch.user_registers().from_user_mode;
            read(this, test.offset);
            this.asm.alu(Alu::And, R0, test.mask);
            this.fail_if(Cond::Ne, R0, test.value, Status::Null);
            for (slot, register) in slots {
                read(this, arch.pt_regs_offset(register));
                this.store(W64, slot, R0);
            }
        });
    }

    /// Puts in `r0` the address of the user registers, at the top of the task's kernel stack.
    fn registers_on_task_stack(&mut self) {
        let (found, layout) = (self.asm.label(), self.shared.plan.arch.user_registers());
        self.task_word(self.shared.target.task_stack);
        self.asm.alu(Alu::Add, R0, layout.stack_offset);
        self.scoped(|this| {
            let registers = this.keep(R0);
            this.address(R3, Near(R0, layout.is_unpadded.offset.cast_signed()));
            this.kernel_word();
            this.asm.mov(R1, R0);
            this.asm.alu(Alu::And, R1, layout.is_unpadded.mask);
            this.recall(R0, registers);
        });
        self.asm.branch(Cond::Eq, R1, layout.is_unpadded.value, found);
        self.asm.alu(Alu::Sub, R0, layout.padding);
        self.asm.bind(found);
    }

    /// Goes page by page, since a read that fails anywhere gives nothing at all.
    fn copy_user_stack(&mut self, stack_pointer: Memory, to: Memory, room: u32) {
        let end = self.asm.label();
        let page_in = |this: &mut Self, length| {
            this.asm.load(W64, R0, ScratchHeader::COPIED);
            this.load(W64, R1, stack_pointer);
            this.asm.alu(Alu::Add, R1, R0);
            this.asm.mov(R2, length);
            this.page_in();
        };
        self.asm.store(W64, ScratchHeader::COPIED, 0);
        self.repeat(room.div_ceil(SMALLEST_PAGE as u32) + 1, |this, _| {
            let copied = this.asm.label();
            this.asm.load(W64, R0, ScratchHeader::COPIED);
            this.asm.load(W64, R1, ScratchHeader::IN_USE);
            this.asm.branch(Cond::Ge, R0, R1, end);
            if this.routine.sleepable {
                // Past the top of a thread's stack lies some other mapping.
                page_in(this, 0);
                this.asm.branch(Cond::Eq, R0, Mapping::DEVICE, end);
                this.copy_stack_page(stack_pointer, to, room, end);
                this.asm.branch(Cond::Eq, R0, 0, copied);
                page_in(this, 1);
                this.asm.branch(Cond::Ne, R0, Mapping::ORDINARY, end);
            }
            this.copy_stack_page(stack_pointer, to, room, end);
            this.asm.branch(Cond::Ne, R0, 0, end);
            this.asm.bind(copied);
            this.asm.load(W64, R0, ScratchHeader::COPYING);
            this.asm.store(W64, ScratchHeader::COPIED, R0);
        });
        self.asm.bind(end);
    }

    /// Copies the rest of the next page, or of the room. Leaves the helper's answer in `r0`.
    fn copy_stack_page(&mut self, stack_pointer: Memory, to: Memory, room: u32, full: Label) {
        let page = SMALLEST_PAGE as i32;
        self.asm.load(W64, R0, ScratchHeader::COPIED);
        self.asm.branch(Cond::Ge, R0, room.cast_signed(), full);
        self.load(W64, R3, stack_pointer);
        self.asm.alu(Alu::Add, R3, R0);
        self.asm.mov(R2, R3);
        self.asm.alu(Alu::Xor, R2, -1);
        self.asm.alu(Alu::And, R2, page - 1);
        self.asm.alu(Alu::Add, R2, 1);
        self.asm.load(W64, R4, ScratchHeader::IN_USE);
        self.asm.alu(Alu::Sub, R4, R0);
        self.clamp(R2, R4);
        self.clamp(R2, page);
        self.asm.mov(R4, R0);
        self.asm.alu(Alu::Add, R4, R2);
        self.asm.store(W64, ScratchHeader::COPYING, R4);
        self.address(R1, to);
        self.asm.alu(Alu::Add, R1, R0);
        self.asm.call(Helper::ProbeReadUser);
    }
}
