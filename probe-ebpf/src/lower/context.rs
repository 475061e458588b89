//! Code that reads the registers and the current task at a hit.

use probe_common::Status;
use probe_common::arch::Register;
use probe_common::plan::Width::{W32, W64};
use probe_common::plan::{Context, Expr};

use super::Lowering;
use crate::Kind;
use crate::asm::Reg::{R0, R1, R2, R3, R4};
use crate::asm::{Alu, Cond, Helper, Insn, Near, Reg};
use crate::frame::{CONTEXT, Fixed, Memory};

impl Lowering<'_> {
    /// Whether a register or a context value takes a helper's call, and so must go to `r0`.
    pub(super) fn calls_helper(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Context(Context::Pid | Context::Tid) => false,
            Expr::Register(_) | Expr::Context(Context::Call) => self.routine.kind.has_trampoline(),
            _ => true,
        }
    }

    pub(super) fn register(&mut self, to: Reg, register: Register) {
        let arch = self.shared.plan.arch;
        let argument = arch.argument_registers().iter().position(|known| *known == register);
        match (self.routine.kind, argument) {
            (Kind::Kprobe | Kind::Kretprobe | Kind::Uprobe | Kind::Uretprobe | Kind::Timer, _) => {
                self.asm.load(W64, to, Near(CONTEXT, arch.pt_regs_offset(register).cast_signed()));
                if self.routine.kind == Kind::Kprobe && register == arch.program_counter() {
                    self.asm.alu(Alu::Sub, to, arch.kprobe_skid());
                }
            }
            (Kind::Fentry(words), Some(word)) if word < words.into() => {
                self.context_word(word as u8)
            }
            (Kind::Fexit(words), _) if register == arch.result_register() => {
                self.context_word(words)
            }
            _ => self.fail(Status::Unsupported),
        }
    }

    /// A plain load would give a typed pointer, on which the verifier allows little arithmetic.
    fn context_word(&mut self, word: u8) {
        self.address(R3, Near(CONTEXT, 8 * i16::from(word)));
        self.kernel_word();
    }

    /// Reads the word at `r3` into `r0`.
    pub(super) fn kernel_word(&mut self) {
        self.output([R1, R2], Fixed::WORD, 8);
        self.asm.call(Helper::ProbeReadKernel);
        self.fail_if(Cond::Ne, R0, 0, Status::Fault);
        self.asm.load(W64, R0, Fixed::WORD);
    }

    /// Reads a member of `current` into `r0`.
    pub(super) fn task_word(&mut self, offset: Option<u32>) {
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
            Context::Uid if let Some(members) = self.shared.target.task_members => {
                members.load_uid(&mut self.asm);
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
            Context::RobustList => self.task_word(self.shared.target.task_robust_list),
            Context::WatchedAddress if self.routine.kind == Kind::Timer => {
                self.asm.load(
                    W64,
                    to,
                    Near(CONTEXT, self.shared.plan.arch.sample_address_offset()),
                );
            }
            Context::WatchedAddress => self.fail(Status::Unsupported),
            Context::InterruptLevel => self.interrupt_level(),
            Context::Random => {
                self.asm.call(Helper::GetPrandomU32);
                self.asm.push(Insn::Low32(R0));
            }
        }
    }

    /// The call's identity: the stack pointer at its entry. fentry and fexit have no stack pointer,
    /// but they share one trampoline, so the address of their context serves instead.
    fn call_id(&mut self, to: Reg) {
        let arch = self.shared.plan.arch;
        match self.routine.kind {
            Kind::Kprobe | Kind::Uprobe => self.register(to, arch.stack_pointer()),
            Kind::Kretprobe | Kind::Uretprobe => {
                self.register(to, arch.stack_pointer());
                self.asm.alu(Alu::Sub, to, arch.pushed_by_call() as i32);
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
        let takes_words = !to.on_stack() || to.offset % 8 == 0;
        if let Some(members) = self.shared.target.task_members.filter(|_| takes_words) {
            members.load_comm(&mut self.asm);
            self.store(W64, to, R1);
            return self.store(W64, to.plus(8), R2);
        }
        // Some kernels leave the bytes after the name as they were.
        self.zero(to, 16);
        self.output([R1, R2], to, 16);
        self.asm.call(Helper::GetCurrentComm);
    }
}
