//! What a hit brings along: registers, the current task, and call stacks.

use probe_common::Status;
use probe_common::arch::{PAGE_SIZE, Register};
use probe_common::plan::Width::{W32, W64};
use probe_common::plan::{Context, Expr, LocalId, Side, Span};
use probe_common::record::UserState;

use super::Lowering;
use crate::Kind;
use crate::asm::Reg::{R0, R1, R2, R3, R4};
use crate::asm::{Alu, Cond, Helper, Insn, Near, Reg};
use crate::frame::{CONTEXT, Fixed, Memory, ScratchHeader};

const USER_STACK: i32 = 1 << 8;
/// Where a task's user registers are, from the base of its 16 KB kernel stack.
const USER_REGISTERS: i32 = (16 << 10) - 21 * 8;
/// The offset in `struct pt_regs` of the code segment, whose low bits are 3 in user mode.
const CODE_SEGMENT: u16 = 17 * 8;
/// The offset of the last register, the stack segment, and its value in user mode.
const STACK_SEGMENT: i16 = 20 * 8;
const USER_STACK_SEGMENT: i32 = 0x2b;
/// A kernel that is built for FRED leaves so much room above the registers.
const FRED_PADDING: i32 = 16;

impl Lowering<'_> {
    /// Whether a register or a context value takes a helper's call, and so must go to `r0`.
    pub(super) fn calls_helper(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Context(Context::Pid | Context::Tid) => false,
            Expr::Register(_) | Expr::Context(Context::Call) => {
                matches!(self.routine.kind, Kind::Fentry(_) | Kind::Fexit(_))
            }
            _ => true,
        }
    }

    pub(super) fn register(&mut self, to: Reg, register: Register) {
        let argument = Register::ARGUMENTS.iter().position(|known| *known == register);
        match (self.routine.kind, argument) {
            (Kind::Kprobe | Kind::Kretprobe | Kind::Uprobe | Kind::Uretprobe | Kind::Timer, _) => {
                self.asm.load(W64, to, Near(CONTEXT, register.pt_regs_offset().cast_signed()));
                if self.routine.kind == Kind::Kprobe && register == Register::Ip {
                    // The kernel shows the address after its one-byte breakpoint.
                    self.asm.alu(Alu::Sub, to, 1);
                }
            }
            (Kind::Fentry(words), Some(word)) if word < words.into() => {
                self.context_word(word as u8)
            }
            (Kind::Fexit(words), _) if register == Register::Ax => self.context_word(words),
            _ => self.fail(Status::Unsupported),
        }
    }

    /// A plain load would give a typed pointer, on which the verifier allows little arithmetic.
    fn context_word(&mut self, word: u8) {
        self.address(R3, Near(CONTEXT, 8 * i16::from(word)));
        self.kernel_word();
    }

    /// Reads the word at `r3` into `r0`.
    fn kernel_word(&mut self) {
        self.output([R1, R2], Fixed::WORD, 8);
        self.asm.call(Helper::ProbeReadKernel);
        self.fail_if(Cond::Ne, R0, 0, Status::Fault);
        self.asm.load(W64, R0, Fixed::WORD);
    }

    /// Reads a member of `current` into `r0`.
    fn task_word(&mut self, offset: Option<u32>) {
        let Some(offset) = offset else { return self.fail(Status::Unsupported) };
        self.asm.call(Helper::GetCurrentTask);
        self.address(R3, Memory { base: R0, offset: 0 }.plus(offset));
        self.kernel_word();
    }

    pub(super) fn context(&mut self, to: Reg, context: Context) {
        match context {
            Context::Time => self.asm.call(Helper::KtimeGetNs),
            Context::Cpu => self.asm.call(Helper::GetSmpProcessorId),
            Context::Pid | Context::Tid => {
                let offset = if context == Context::Pid { 4 } else { 0 };
                self.load(W32, to, Memory::from(Fixed::IDS).plus(offset));
                if self.shared.target.pid_namespace.is_some() {
                    self.fail_if(Cond::Eq, to, 0, Status::Unsupported);
                }
            }
            Context::Uid => {
                self.asm.call(Helper::GetCurrentUidGid);
                self.asm.push(Insn::Low32(R0));
            }
            Context::Gid => {
                self.asm.call(Helper::GetCurrentUidGid);
                self.asm.alu(Alu::Shr, R0, 32);
            }
            Context::Cgroup => self.asm.call(Helper::GetCurrentCgroupId),
            Context::Task | Context::Thread => self.asm.call(Helper::GetCurrentTask),
            Context::Call => self.call_id(to),
            Context::ThreadPointer => self.task_word(self.shared.target.task_thread_pointer),
            Context::Random => {
                self.asm.call(Helper::GetPrandomU32);
                self.asm.push(Insn::Low32(R0));
            }
        }
    }

    /// The stack pointer at the call's entry. An fentry and an fexit share one trampoline, and
    /// so the address of their context.
    fn call_id(&mut self, to: Reg) {
        match self.routine.kind {
            Kind::Kprobe | Kind::Uprobe => self.register(to, Register::Sp),
            Kind::Kretprobe | Kind::Uretprobe => {
                self.register(to, Register::Sp);
                self.asm.alu(Alu::Sub, to, 8);
            }
            Kind::Fentry(_) | Kind::Fexit(_) => {
                // Only a helper can turn a pointer into a number.
                let (_, saved) = Fixed::SAVED[0];
                self.asm.store(W64, saved, CONTEXT);
                self.address(R3, saved);
                self.kernel_word();
            }
            _ => self.fail(Status::Unsupported),
        }
    }

    /// Fills [`Fixed::IDS`]; with zeros for a task of another pid namespace than the tracer's.
    pub(super) fn fetch_ids(&mut self) {
        if let Some(namespace) = self.shared.target.pid_namespace {
            self.asm.constant(R1, namespace.device);
            self.asm.constant(R2, namespace.inode);
            self.output([R3, R4], Fixed::IDS, 8);
            self.asm.call(Helper::GetNsCurrentPidTgid);
        } else {
            self.asm.call(Helper::GetCurrentPidTgid);
            self.asm.store(W64, Fixed::IDS, R0);
        }
    }

    pub(super) fn comm(&mut self, to: Memory) {
        // Some kernels leave the bytes after the name as they were.
        self.zero(to, 16);
        self.output([R1, R2], to, 16);
        self.asm.call(Helper::GetCurrentComm);
    }

    pub(super) fn stack(&mut self, to: Span, side: Side, length: LocalId) {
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
            self.register(R1, Register::Ip);
            self.store(W64, frames, R1);
        }
        self.asm.bind(end);
        self.set(length, R0);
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
        self.asm.mov(R4, 3);
        self.asm.bind(counted);
    }

    pub(super) fn user_state(&mut self, to: Span, length: LocalId) {
        let Some(room) = to.len.checked_sub(UserState::SIZE) else {
            return self.fail(Status::Undefined);
        };
        let state = self.span(to);
        self.user_registers(state);
        let position = UserState::REGISTERS.iter().position(|known| *known == Register::Sp);
        let stack_pointer = state.plus(8 * position.unwrap_or_default() as u32);
        self.load(W64, R0, stack_pointer);
        self.fail_if(Cond::Eq, R0, 0, Status::Null);
        self.copy_user_stack(stack_pointer, state.plus(UserState::SIZE), room);
        self.asm.load(W64, R0, ScratchHeader::COPIED);
        self.asm.alu(Alu::Add, R0, UserState::SIZE.cast_signed());
        self.set(length, R0);
    }

    fn user_registers(&mut self, state: Memory) {
        let slots = (0..).map(|slot| state.plus(8 * slot)).zip(UserState::REGISTERS);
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
            read(this, CODE_SEGMENT);
            this.asm.alu(Alu::And, R0, 3);
            this.fail_if(Cond::Ne, R0, 3, Status::Null);
            for (slot, register) in slots {
                read(this, register.pt_regs_offset());
                this.store(W64, slot, R0);
            }
        });
    }

    /// Puts in `r0` the address of the user registers, at the top of the task's kernel stack.
    fn registers_on_task_stack(&mut self) {
        let found = self.asm.label();
        self.task_word(self.shared.target.task_stack);
        self.asm.alu(Alu::Add, R0, USER_REGISTERS);
        self.scoped(|this| {
            let registers = this.keep(R0);
            this.address(R3, Near(R0, STACK_SEGMENT));
            this.kernel_word();
            this.asm.mov(R1, R0);
            this.asm.alu(Alu::And, R1, 0xffff);
            this.recall(R0, registers);
        });
        self.asm.branch(Cond::Eq, R1, USER_STACK_SEGMENT, found);
        self.asm.alu(Alu::Sub, R0, FRED_PADDING);
        self.asm.bind(found);
    }

    /// Goes page by page, since a read that fails anywhere gives nothing at all.
    fn copy_user_stack(&mut self, stack_pointer: Memory, to: Memory, room: u32) {
        let page = PAGE_SIZE as i32;
        let end = self.asm.label();
        self.asm.store(W64, ScratchHeader::COPIED, 0);
        self.repeat(room.div_ceil(PAGE_SIZE as u32) + 1, |this, _| {
            this.asm.load(W64, R0, ScratchHeader::COPIED);
            this.asm.branch(Cond::Ge, R0, room.cast_signed(), end);
            this.load(W64, R3, stack_pointer);
            this.asm.alu(Alu::Add, R3, R0);
            // The rest of this page, or of the room.
            this.asm.mov(R2, R3);
            this.asm.alu(Alu::Xor, R2, -1);
            this.asm.alu(Alu::And, R2, page - 1);
            this.asm.alu(Alu::Add, R2, 1);
            this.asm.mov(R4, room.cast_signed());
            this.asm.alu(Alu::Sub, R4, R0);
            this.clamp(R2, R4);
            this.clamp(R2, page);
            this.asm.mov(R4, R0);
            this.asm.alu(Alu::Add, R4, R2);
            this.asm.store(W64, ScratchHeader::COPYING, R4);
            this.address(R1, to);
            this.asm.alu(Alu::Add, R1, R0);
            this.asm.call(this.user_reader());
            this.asm.branch(Cond::Ne, R0, 0, end);
            this.asm.load(W64, R0, ScratchHeader::COPYING);
            this.asm.store(W64, ScratchHeader::COPIED, R0);
        });
        self.asm.bind(end);
    }
}
