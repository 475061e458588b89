//! Whose hits count, and the programs that follow COMMAND's descendants.

use probe_common::eval::padded_comm;
use probe_common::plan::Width::{W32, W64};
use probe_common::plan::{Counter, Scoping};

use super::{Lowering, Part, Routine, Row, Shared};
use crate::asm::Reg::{R0, R1, R2, R3, R4};
use crate::asm::{Alu, Code, Cond, Helper, Insn, Label, Near};
use crate::frame::{CONTEXT, Fixed, Memory};
use crate::maps::{Control, MapId};
use crate::{Error, Kind};

/// How far from the root a scope's cgroup can lie, for a sleepable program.
const CGROUP_DEPTH: u32 = 64;
/// The bit of the kernel's `preempt_count` that is set in a soft interrupt.
const SOFT_INTERRUPT: i32 = 8;

/// A program for each of the `sched_process_*` tracepoints that keep [`MapId::Family`].
pub(crate) fn family_programs(
    shared: Shared<'_>,
    command: u32,
) -> Result<[(&'static str, Code); 3], Error> {
    let program = |write: &dyn Fn(&mut Lowering<'_>, Label)| {
        let routine = Routine { kind: Kind::RawTracepoint, sleepable: false, row: Row::None };
        let mut lowering = Lowering::new(shared, routine);
        let exit = lowering.done;
        lowering.asm.mov(CONTEXT, R1);
        write(&mut lowering, exit);
        lowering.asm.bind(exit);
        lowering.asm.exit(0);
        lowering.asm.finish()
    };
    let exec = program(&|this, exit| {
        this.fetch_ids();
        this.branch_on_pid(Cond::Ne, command, exit);
        this.join_family(0, exit);
    })?;
    let fork = program(&|this, exit| {
        let stranger = this.asm.label();
        this.leave_unless_family(stranger);
        this.join_family(1, exit);
        this.asm.jump(exit);
        // The child may have the address of a member whose end went unseen.
        this.asm.bind(stranger);
        this.leave_family(1);
    })?;
    let free = program(&|this, _| this.leave_family(0))?;
    Ok([("free", free), ("fork", fork), ("exec", exec)])
}

impl Lowering<'_> {
    pub(super) fn scope_needs_ids(&self, scoping: Scoping) -> bool {
        self.shared.target.scope.pid.is_some() || self.excludes_own(scoping)
    }

    /// A pid or a COMMAND leaves the tracer out already, but not out of the log.
    fn excludes_own(&self, scoping: Scoping) -> bool {
        let scope = &self.shared.target.scope;
        let has_other_pid = scope.pid.is_some_and(|pid| pid != scope.own_pid);
        let is_left_out = has_other_pid || (scope.command.is_some() && scoping == Scoping::Scoped);
        scoping.leaves_out_own() && (self.shared.target.logs || !is_left_out)
    }

    /// Jumps to `skip` for a hit outside the scope. The cheapest checks come first.
    pub(super) fn check_scope(&mut self, part: &Part<'_>, skip: Label) {
        let scoping = part.scoping;
        if scoping == Scoping::Everyone {
            return;
        }
        let scope = &self.shared.target.scope;
        let outside = if self.logs_as.is_some() { self.asm.label() } else { skip };
        if self.excludes_own(scoping) {
            // Never logged: printing the log would cause more such hits.
            self.asm.note("leave out bprobe's own hits");
            self.leave_if_own(skip);
        }
        if let Some(pid) = scope.pid {
            self.branch_on_pid(Cond::Ne, pid, outside);
        }
        if let Some(uid) = scope.uid {
            self.asm.call(Helper::GetCurrentUidGid);
            self.asm.push(Insn::Low32(R0));
            self.branch_on(Cond::Ne, uid.into(), outside);
        }
        if let Some(comm) = &scope.comm {
            self.leave_unless_comm(comm, outside);
        }
        if scope.needs_family(self.routine.kind.in_user_space(), scoping) {
            let inside = self.asm.label();
            // A tracepoint calls perf first if another tracer had it open, so COMMAND may not have joined yet.
            if let Some(command) = scope.command.filter(|_| part.is_at_exec) {
                self.branch_on_pid(Cond::Eq, command, inside);
            }
            self.leave_unless_family(outside);
            self.asm.bind(inside);
        }
        if let Some(cgroup) = scope.cgroup {
            self.leave_unless_in_cgroup(cgroup, outside);
        }
        if outside != skip {
            let inside = self.asm.label();
            self.asm.jump(inside);
            self.asm.bind(outside);
            self.log("outside the scope");
            self.asm.jump(skip);
            self.asm.bind(inside);
        }
    }

    /// An interrupt, such as for a packet, is not the work of the task that it happens to find.
    fn leave_if_own(&mut self, skip: Label) {
        let target = self.shared.target;
        let can_be_interrupt =
            !self.routine.kind.in_user_space() && self.routine.kind != Kind::Timer;
        let Some(count) = target.preempt_count.filter(|_| can_be_interrupt) else {
            return self.branch_on_pid(Cond::Eq, target.scope.own_pid, skip);
        };
        let foreign = self.asm.label();
        self.branch_on_pid(Cond::Ne, target.scope.own_pid, foreign);
        count.load(&mut self.asm, Fixed::WORD);
        let mut field = |to, shift, mask| {
            self.asm.mov(to, R0);
            self.asm.alu(Alu::Shr, to, shift);
            self.asm.alu(Alu::And, to, mask);
        };
        field(R1, SOFT_INTERRUPT, 1);
        field(R2, count.interrupts_shift, 0xf);
        field(R3, count.interrupts_shift + 4, 0xf);
        self.asm.branch(Cond::Ne, R1, 0, foreign);
        // A kprobe's breakpoint counts as an NMI, and each NMI as a hard interrupt too.
        self.asm.branch(Cond::Le, R2, R3, skip);
        self.asm.bind(foreign);
    }

    /// Compares `r0` with a constant.
    fn branch_on(&mut self, cond: Cond, value: u64, to: Label) {
        let value = self.asm.operand(value, R1);
        self.asm.branch(cond, R0, value, to);
    }

    fn branch_on_pid(&mut self, cond: Cond, pid: u32, to: Label) {
        self.load(W32, R0, Memory::from(Fixed::IDS).plus(4));
        self.branch_on(cond, pid.into(), to);
    }

    fn leave_unless_comm(&mut self, comm: &str, outside: Label) {
        let name = padded_comm(comm.as_bytes());
        self.comm(Fixed::WORD.into());
        for (word, bytes) in (0..).zip(name.as_chunks().0) {
            self.load(W64, R0, Memory::from(Fixed::WORD).plus(8 * word));
            self.branch_on(Cond::Ne, u64::from_le_bytes(*bytes), outside);
        }
    }

    fn leave_unless_in_cgroup(&mut self, id: u64, outside: Label) {
        if !self.routine.sleepable {
            self.asm.push(Insn::Map(R1, MapId::Cgroup));
            self.asm.mov(R2, 0);
            self.asm.call(Helper::CurrentTaskUnderCgroup);
            return self.asm.branch(Cond::Ne, R0, 1, outside);
        }
        // A sleepable program may use no cgroup map, but its kernel can name the ancestors.
        let inside = self.asm.label();
        self.repeat(CGROUP_DEPTH, |this, level| {
            this.recall(R1, level);
            this.asm.call(Helper::GetCurrentAncestorCgroupId);
            this.branch_on(Cond::Eq, id, inside);
            this.asm.branch(Cond::Eq, R0, 0, outside);
        });
        self.asm.jump(outside);
        self.asm.bind(inside);
    }

    /// The first member to come is spared the lookup from then on. Most commands have only one.
    fn leave_unless_family(&mut self, outside: Label) {
        let inside = self.asm.label();
        self.asm.call(Helper::GetCurrentTask);
        self.known_member();
        self.asm.branch(Cond::Eq, R0, R2, inside);
        self.asm.store(W64, Fixed::WORD, R0);
        self.look_up_word(MapId::Family, 8);
        self.asm.branch(Cond::Eq, R0, 0, outside);
        self.known_member();
        self.asm.branch(Cond::Ne, R2, 0, inside);
        self.asm.load(W64, R2, Fixed::WORD);
        self.asm.store(W64, Near(R1, 0), R2);
        self.asm.bind(inside);
    }

    /// Leaves [`Control::KNOWN_MEMBER`] in `r2`, and its address in `r1`.
    fn known_member(&mut self) {
        self.asm.push(Insn::Control(R1, Control::KNOWN_MEMBER));
        self.asm.load(W64, R2, Near(R1, 0));
    }

    /// Passes a helper the family, and as the key the task that is an argument of the tracepoint.
    fn family_and_task(&mut self, argument: i16) {
        self.asm.load(W64, R0, Near(CONTEXT, 8 * argument));
        self.asm.store(W64, Fixed::WORD, R0);
        self.asm.push(Insn::Map(R1, MapId::Family));
        self.input(R2, Fixed::WORD, 8);
    }

    fn join_family(&mut self, argument: i16, exit: Label) {
        self.family_and_task(argument);
        self.asm.push(Insn::Control(R3, Control::ZEROS));
        self.asm.mov(R4, 0);
        self.asm.call(Helper::MapUpdateElem);
        self.asm.branch(Cond::Eq, R0, 0, exit);
        self.open_books(exit);
        self.count(Counter::Missed);
    }

    fn leave_family(&mut self, argument: i16) {
        let another = self.asm.label();
        self.asm.load(W64, R0, Near(CONTEXT, 8 * argument));
        self.known_member();
        self.asm.branch(Cond::Ne, R0, R2, another);
        self.asm.store(W64, Near(R1, 0), 0);
        self.asm.bind(another);
        self.family_and_task(argument);
        self.asm.call(Helper::MapDeleteElem);
    }
}
