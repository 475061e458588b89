//! The code that decides whose hits count, and the programs that track the scope's descendants.
//!
//! Which checks a program makes is fixed. The values that it compares with are in [`MapId::Scope`].

use probe_common::plan::Width::{W8, W32, W64};
use probe_common::plan::{Counter, Scoping};

use super::{Lowering, Part, Routine, RowLookup, Shared};
use crate::asm::Reg::{R0, R1, R2, R3, R4};
use crate::asm::{Alu, Code, Cond, Helper, Insn, Label, Near};
use crate::frame::{CONTEXT, Fixed, Memory};
use crate::maps::{Control, MapId, ScopeData};
use crate::{Error, Kind};

/// How far from the root a scope's cgroup can lie.
const CGROUP_DEPTH: u32 = 64;

/// A program for each of the `sched_process_*` tracepoints that keep [`MapId::Family`].
pub(crate) fn family_programs(shared: Shared<'_>) -> Result<Vec<(&'static str, Code)>, Error> {
    let scope = shared.target.scope;
    let program = |write: &dyn Fn(&mut Lowering<'_>, Label)| {
        let routine = Routine { kind: Kind::RawTracepoint, sleepable: false, row: RowLookup::None };
        let mut lowering = Lowering::new(shared, routine);
        let exit = lowering.done;
        lowering.asm.mov(CONTEXT, R1);
        write(&mut lowering, exit);
        lowering.asm.bind(exit);
        lowering.asm.exit(0);
        lowering.asm.finish()
    };
    let exec = scope.command.map(|command| {
        program(&|this, exit| {
            this.fetch_ids();
            this.branch_on_pid(Cond::Ne, command, exit);
            this.join_family(0, exit);
        })
    });
    let fork = program(&|this, exit| {
        let stranger = this.asm.label();
        if scope.checks.children {
            this.fetch_ids();
            this.leave_unless_listed_or_family(stranger);
        } else {
            this.leave_unless_family(stranger);
        }
        this.join_family(1, exit);
        this.asm.jump(exit);
        // The child may have the address of a member whose end went unseen.
        this.asm.bind(stranger);
        this.leave_family(1);
    })?;
    let free = program(&|this, _| this.leave_family(0))?;
    let exec = exec.transpose()?.map(|code| ("exec", code));
    Ok([("free", free), ("fork", fork)].into_iter().chain(exec).collect())
}

impl Lowering<'_> {
    pub(super) fn scope_needs_ids(&self, scoping: Scoping) -> bool {
        self.shared.target.scope.checks.pids || self.excludes_own(scoping)
    }

    /// Whether to check for the tracer's own hits. Other pids or a COMMAND leave those out already,
    /// but would log each as outside the scope.
    fn excludes_own(&self, scoping: Scoping) -> bool {
        let scope = &self.shared.target.scope;
        let has_other_pid = scope.checks.pids && !scope.checks.has_own_pid;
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
        let needs_family = scope.needs_family(self.routine.kind == Kind::Uprobe, scoping);
        match (scope.checks.pids, scope.checks.children) {
            (true, false) => self.leave_unless_pid_is_listed(outside),
            (true, true) if needs_family => self.leave_unless_listed_or_family(outside),
            _ => {}
        }
        if scope.checks.uid {
            self.asm.call(Helper::GetCurrentUidGid);
            self.asm.push(Insn::Low32(R0));
            self.branch_on_scope(Cond::Ne, ScopeData::UID, outside);
        }
        if scope.checks.comm {
            self.comm(Fixed::WORD.into());
            for offset in [0, 8] {
                self.load(W64, R0, Memory::from(Fixed::WORD).plus(offset as u32));
                self.branch_on_scope(Cond::Ne, ScopeData::COMM + offset, outside);
            }
        }
        if needs_family && !scope.checks.children {
            let inside = self.asm.label();
            // A tracepoint calls perf first if another tracer had it open, so COMMAND may not have joined yet.
            if let Some(command) = scope.command.filter(|_| part.is_at_exec) {
                self.branch_on_pid(Cond::Eq, command, inside);
            }
            self.leave_unless_family(outside);
            self.asm.bind(inside);
        }
        if scope.checks.cgroup {
            self.leave_unless_in_cgroup(outside);
        }
        if scope.checks.containers {
            self.leave_unless_an_ancestor(outside, |this, inside| {
                this.asm.store(W64, Fixed::WORD, R0);
                this.look_up_word(MapId::Containers, 8);
                this.asm.branch(Cond::Ne, R0, 0, inside);
            });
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
        count.load_fields(&mut self.asm, Fixed::WORD);
        self.asm.branch(Cond::Ne, R1, 0, foreign);
        // A kprobe's breakpoint counts as an NMI, and each NMI as a hard interrupt too.
        self.asm.branch(Cond::Le, R2, R3, skip);
        self.asm.bind(foreign);
    }

    /// Leaves the scope's address in `r1`, and its word at `offset` in `r2`.
    fn load_from_scope(&mut self, offset: i16) {
        self.asm.push(Insn::Map(R1, MapId::Scope));
        self.asm.load(W64, R2, Near(R1, offset));
    }

    /// Compares `r0` with a word of the scope.
    fn branch_on_scope(&mut self, cond: Cond, offset: i16, to: Label) {
        self.load_from_scope(offset);
        self.asm.branch(cond, R0, R2, to);
    }

    fn load_pid(&mut self) {
        self.load(W32, R0, Memory::from(Fixed::IDS).plus(4));
    }

    fn branch_on_pid(&mut self, cond: Cond, pid: u32, to: Label) {
        self.load_pid();
        self.asm.branch(cond, R0, pid.cast_signed(), to);
    }

    fn leave_unless_pid_is_listed(&mut self, outside: Label) {
        self.load_pid();
        self.asm.mov(R2, R0);
        self.asm.alu(Alu::Shr, R2, 3);
        // The mask changes no pid. It shows the verifier that the byte is within the bitmap.
        self.asm.alu(Alu::And, R2, (ScopeData::PID_LIMIT / 8 - 1).cast_signed());
        self.asm.push(Insn::Map(R1, MapId::Scope));
        self.asm.alu(Alu::Add, R1, R2);
        self.asm.load(W8, R1, Near(R1, ScopeData::PIDS));
        self.asm.alu(Alu::And, R0, 7);
        self.asm.alu(Alu::Shr, R1, R0);
        self.asm.alu(Alu::And, R1, 1);
        self.asm.branch(Cond::Eq, R1, 0, outside);
    }

    fn leave_unless_in_cgroup(&mut self, outside: Label) {
        if !self.routine.sleepable {
            self.asm.push(Insn::Map(R1, MapId::Cgroup));
            self.asm.mov(R2, 0);
            self.asm.call(Helper::CurrentTaskUnderCgroup);
            return self.asm.branch(Cond::Ne, R0, 1, outside);
        }
        // A sleepable program may not use a cgroup map, so it compares the id of each ancestor.
        self.leave_unless_an_ancestor(outside, |this, inside| {
            this.branch_on_scope(Cond::Eq, ScopeData::CGROUP, inside);
        });
    }

    /// `test` gets the id of each cgroup above the task in `r0`, and jumps to its label on a match.
    fn leave_unless_an_ancestor(&mut self, outside: Label, test: impl FnOnce(&mut Self, Label)) {
        let inside = self.asm.label();
        match self.shared.target.cgroup_members {
            None => self.repeat(CGROUP_DEPTH, |this, level| {
                this.recall(R1, level);
                this.asm.call(Helper::GetCurrentAncestorCgroupId);
                this.asm.branch(Cond::Eq, R0, 0, outside);
                test(this, inside);
            }),
            Some(members) => self.scoped(|this| {
                this.asm.call(Helper::GetCurrentTask);
                this.follow_pointers(&members.of_task);
                let cgroup = this.keep(R0);
                this.repeat(CGROUP_DEPTH, |this, _| {
                    this.recall(R0, cgroup);
                    this.asm.branch(Cond::Eq, R0, 0, outside);
                    this.follow_pointers(&members.id);
                    test(this, inside);
                    this.recall(R0, cgroup);
                    this.follow_pointers(&members.parent);
                    this.update(cgroup, R0);
                });
            }),
        }
        self.asm.jump(outside);
        self.asm.bind(inside);
    }

    /// Replaces `r0` by the kernel's word at each offset from it in turn. A failed read gives 0.
    fn follow_pointers(&mut self, offsets: &[u32]) {
        for offset in offsets {
            self.address(R3, Memory { base: R0, offset: 0 }.plus(*offset));
            self.output([R1, R2], Fixed::WORD, 8);
            self.asm.call(Helper::ProbeReadKernel);
            self.asm.load(W64, R0, Fixed::WORD);
        }
    }

    /// The pids are those that were there at the start, and the family has all that came later.
    fn leave_unless_listed_or_family(&mut self, outside: Label) {
        let (unlisted, inside) = (self.asm.label(), self.asm.label());
        self.leave_unless_pid_is_listed(unlisted);
        self.asm.jump(inside);
        self.asm.bind(unlisted);
        self.leave_unless_family(outside);
        self.asm.bind(inside);
    }

    /// The first member that hits a probe is cached, which spares it the lookup. Most commands have
    /// only one task.
    fn leave_unless_family(&mut self, outside: Label) {
        let inside = self.asm.label();
        self.asm.call(Helper::GetCurrentTask);
        self.load_from_scope(ScopeData::KNOWN_MEMBER);
        self.asm.branch(Cond::Eq, R0, R2, inside);
        self.asm.store(W64, Fixed::WORD, R0);
        self.look_up_word(MapId::Family, 8);
        self.asm.branch(Cond::Eq, R0, 0, outside);
        self.load_from_scope(ScopeData::KNOWN_MEMBER);
        self.asm.branch(Cond::Ne, R2, 0, inside);
        self.asm.load(W64, R2, Fixed::WORD);
        self.asm.store(W64, Near(R1, ScopeData::KNOWN_MEMBER), R2);
        self.asm.bind(inside);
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
        self.load_from_scope(ScopeData::KNOWN_MEMBER);
        self.asm.branch(Cond::Ne, R0, R2, another);
        self.asm.store(W64, Near(R1, ScopeData::KNOWN_MEMBER), 0);
        self.asm.bind(another);
        self.family_and_task(argument);
        self.asm.call(Helper::MapDeleteElem);
    }
}
