//! The prologue and epilogue of a handler: the test of whether the run is live, the count of
//! running handlers, and the claim of a scratch slot.

use probe_common::arch::{SMALLEST_PAGE, SyscallId};
use probe_common::plan::Width::{W32, W64};
use probe_common::plan::{
    Context, Counter, Expr, Handler, Node, Plan, Scoping, Stmt, SyscallRecord,
};

use super::paging::PAGING_STACK;
use super::{Catch, Lowering, Part, Routine, RowLookup, Shared};
use crate::asm::Reg::{R0, R1, R2, R3};
use crate::asm::{Alu, Code, Cond, Helper, Insn, Label, Near, STACK_SIZE};
use crate::frame::{BOOKS, CONTEXT, Fixed, Frame, Memory, SCRATCH};
use crate::maps::{Books, Control, MapId};
use crate::usage::is_long_loop;
use crate::{Error, Kind, Ledger};

/// How many slots a handler tries before it gives up, and how many of them are its CPU's own.
const CLAIM_TRIES: u32 = 64;
const OWN_TRIES: u32 = 2;
/// With uprobes, the pool grows until it has this many slots or about this many bytes.
const MOST_SLOTS: u64 = 4096;
const POOL_BYTES: u64 = 16 << 20;

/// The scratch slots. A CPU starts at slots of its own, and then picks among all at random.
#[derive(Clone, Copy)]
pub(crate) struct Pool {
    /// A power of two.
    pub(crate) slots: u32,
    slots_per_cpu: u32,
}

impl Pool {
    /// A kernel probe holds its slot for a moment. A uprobe can be preempted, or sleep, while it
    /// holds one, so there the number of threads counts and not that of CPUs.
    pub(crate) fn new(plan: &Plan, cpus: u32) -> Self {
        let size = |handler: &Handler| {
            let buffers: u64 = handler.buffers.iter().copied().map(u64::from).sum();
            buffers + 8 * u64::from(handler.locals)
        };
        let largest = plan.handlers.iter().map(size).fold(1, u64::max);
        let has_uprobes = plan.sites.iter().any(|site| site.trigger.in_user_space());
        let for_threads = if has_uprobes { (POOL_BYTES / largest).min(MOST_SLOTS) } else { 0 };
        let cpus = cpus.max(1).next_power_of_two();
        let slots = (4 * cpus).max(CLAIM_TRIES).max(for_threads as u32).next_power_of_two();
        Self { slots, slots_per_cpu: slots / cpus }
    }
}

/// A program that runs the parts of one variant in order, and the size of the scratch slot that
/// it needs. With several variants, the first word of the row says which.
pub(crate) fn program(
    shared: Shared<'_>,
    routine: Routine,
    variants: &[Vec<Part<'_>>],
) -> Result<(Code, u32), Error> {
    let attempt = |spare_stack| Lowering::new(shared, routine).program(variants, spare_stack);
    match attempt(false) {
        Err(Error::StackFull) => attempt(true),
        result => result,
    }
}

impl<'a> Lowering<'a> {
    fn program(
        mut self,
        variants: &'a [Vec<Part<'a>>],
        spare_stack: bool,
    ) -> Result<(Code, u32), Error> {
        let parts = || variants.iter().flatten();
        let (idle, exit) = (self.asm.label(), self.asm.label());
        self.stack_above = if self.routine.sleepable { PAGING_STACK } else { 0 };
        self.asm.mov(CONTEXT, R1);
        if self.routine.kind.in_user_space() {
            self.keep_own_stack();
        }
        self.open_books(exit);
        self.leave_unless_running(idle);
        self.has_ids = parts().any(|part| self.needs_ids(part));
        if self.has_ids {
            self.fetch_ids();
        }
        self.find_row(exit);
        let mut scratch_size = 0;
        // A callback's stack comes on top of the deepest that any part takes.
        let is_callback =
            |node: Node<'_>| matches!(node, Node::Stmt(stmt) if self.is_callback(stmt));
        let calls_back = parts().any(|part| part.handler.any(is_callback));
        for (parts, start) in variants.iter().zip(self.choose_variant(variants.len())) {
            self.asm.bind(start);
            if parts.len() > 1 {
                self.add_to_books(self.ledger().further_sites(), parts.len() as i32 - 1);
            }
            for part in parts {
                self.frame = Frame::new(part.handler, spare_stack || calls_back)?;
                if self.stack_above + self.frame.stack_size > STACK_SIZE {
                    return Err(Error::StackFull);
                }
                scratch_size = scratch_size.max(self.frame.scratch_size);
                self.site(part);
                if self.asm.is_overfull() {
                    return Err(Error::TooLong);
                }
            }
            self.asm.jump(exit);
        }
        self.asm.bind(idle);
        self.add_to_books(self.ledger().idle(), 1);
        self.asm.bind(exit);
        // With 0, the kernel would hide the hit from everyone who reads this tracepoint through perf.
        self.asm.exit((self.routine.kind == crate::Kind::Tracepoint).into());
        self.error.map_or(Ok(()), Err)?;
        Ok((self.asm.finish()?, scratch_size))
    }

    pub(super) fn is_callback(&self, stmt: &Stmt) -> bool {
        matches!(stmt, Stmt::ForEach { .. })
            || (self.shared.target.features.long_loops && is_long_loop(stmt))
    }

    fn needs_ids(&self, part: &Part<'_>) -> bool {
        let is_id =
            |node: Node<'_>| matches!(node, Node::Expr(Expr::Context(Context::Pid | Context::Tid)));
        (part.scoping != Scoping::Everyone && self.scope_needs_ids(part.scoping))
            || part.is_at_exec
            || part.handler.any(is_id)
    }

    /// Emits a tail call that never runs. From Linux 6.13 on, a program without one gets a private
    /// stack for each CPU. A uprobe's program can be preempted, and would share that stack with the
    /// next thread.
    fn keep_own_stack(&mut self) {
        let after = self.asm.label();
        self.asm.note("keep a stack of its own");
        self.asm.mov(R0, 0);
        self.asm.branch(Cond::Eq, R0, 0, after);
        self.asm.call(Helper::TailCall);
        self.asm.bind(after);
    }

    /// Leaves the control data's address in `r1`.
    fn leave_unless_running(&mut self, to: Label) {
        self.asm.push(Insn::Control(R1, 0));
        if self.routine.kind != Kind::Direct {
            self.asm.load(W64, R0, Near(R1, Control::RUNNING as i16));
            self.asm.branch(Cond::Eq, R0, 0, to);
        }
    }

    fn find_row(&mut self, exit: Label) {
        match self.routine.row {
            RowLookup::None => return,
            RowLookup::At(offset) => self.asm.push(Insn::Control(R1, offset)),
            RowLookup::ByCookie { last } => {
                self.asm.mov(R1, CONTEXT);
                self.asm.call(Helper::GetAttachCookie);
                self.row_at_offset(last, exit);
            }
            RowLookup::ByPageOffset { last, table, by_cookie } => {
                self.table_entry(table, by_cookie, exit);
                self.asm.load(W32, R0, Near(R1, 0));
                self.row_at_offset(last, exit);
            }
            RowLookup::BySyscall { last, table } => {
                let is_traced = self.asm.label();
                self.syscall_entry(table);
                self.asm.branch(Cond::Ne, R0, 0, is_traced);
                self.add_to_books(self.ledger().out_of_scope(), 1);
                self.asm.jump(exit);
                self.asm.bind(is_traced);
                self.row_at_offset(last, exit);
            }
        }
        self.asm.store(W64, Fixed::ROW, R1);
    }

    /// Leaves in `r0` what the table has for the current system call.
    fn syscall_entry(&mut self, table: u32) {
        let ([is_listed, is_native], numbers) =
            ([(); 2].map(|()| self.asm.label()), i32::from(SyscallId::NUMBERS));
        let flag = self.shared.target.task_compat_flag.unwrap_or(0);
        self.asm.call(Helper::GetCurrentTask);
        self.address(R3, Memory { base: R0, offset: 0 }.plus(flag));
        self.output([R1, R2], Fixed::WORD, 8);
        self.asm.call(Helper::ProbeReadKernel);
        self.asm.load(W64, R0, Near(CONTEXT, SyscallRecord::NUMBER as i16));
        self.asm.branch(Cond::Lt, R0, numbers, is_listed);
        self.asm.mov(R0, numbers - 1);
        self.asm.bind(is_listed);
        self.asm.load(W64, R1, Fixed::WORD);
        self.asm.alu(Alu::And, R1, self.shared.plan.arch.compat_call_flag().1.cast_signed());
        self.asm.branch(Cond::Eq, R1, 0, is_native);
        self.asm.alu(Alu::Add, R0, numbers);
        self.asm.bind(is_native);
        self.asm.alu(Alu::Shl, R0, 2);
        self.asm.push(Insn::Control(R1, table));
        self.asm.alu(Alu::Add, R1, R0);
        self.asm.load(W32, R0, Near(R1, 0));
    }

    /// Leaves in `r1` the address of the row whose offset is in `r0`.
    fn row_at_offset(&mut self, last: u32, exit: Label) {
        self.asm.branch(Cond::Gt, R0, last.cast_signed(), exit);
        self.asm.push(Insn::Control(R1, 0));
        self.asm.alu(Alu::Add, R1, R0);
    }

    /// Leaves in `r1` the address of this probe's entry in its event's table.
    fn table_entry(&mut self, table: u32, by_cookie: bool, exit: Label) {
        if by_cookie {
            self.asm.mov(R1, CONTEXT);
            self.asm.call(Helper::GetAttachCookie);
            self.asm.store(W64, Fixed::ROW, R0);
        }
        if self.routine.kind == Kind::Uretprobe {
            self.asm.mov(R1, CONTEXT);
            self.asm.call(Helper::GetFuncIp);
        } else {
            self.register(R0, self.shared.plan.arch.program_counter());
        }
        self.asm.alu(Alu::And, R0, SMALLEST_PAGE as i32 - 1);
        self.asm.alu(Alu::Shl, R0, 2);
        if by_cookie {
            self.asm.load(W64, R2, Fixed::ROW);
            self.asm.branch(Cond::Gt, R2, table.cast_signed(), exit);
            self.asm.alu(Alu::Add, R0, R2);
        }
        self.asm.push(Insn::Control(R1, if by_cookie { 0 } else { table }));
        self.asm.alu(Alu::Add, R1, R0);
    }

    /// Jumps to the label of the variant that the row names. The first is to follow at once.
    fn choose_variant(&mut self, count: usize) -> Vec<Label> {
        let starts: Vec<Label> = (0..count).map(|_| self.asm.label()).collect();
        if count > 1 {
            self.site_constant(R0, super::Constant::InRow(0));
        }
        for (number, start) in (0..).zip(&starts).skip(1) {
            self.asm.branch(Cond::Eq, R0, number, *start);
        }
        starts
    }

    fn site(&mut self, part: &'a Part<'a>) {
        let [skip, leave, end] = [(); 3].map(|()| self.asm.label());
        self.done = self.asm.label();
        self.constants = &part.constants;
        self.logs_as = part.logs_as;
        self.has_scratch = false;
        self.has_generation = self.uses_rotating_table(part.handler);

        if let Some(switch) = part.switch {
            self.site_constant(R0, super::Constant::InRow(switch));
            self.asm.branch(Cond::Ne, R0, 0, skip);
        }
        self.check_scope(part, skip);
        self.enter(leave);
        self.log("hit");
        self.asm.note("the handler");
        self.asm.push(Insn::PrepareStack);
        if self.frame.scratch_size > 0 {
            self.asm.mov(SCRATCH, 0);
        }
        self.body(part.handler);

        self.asm.bind(self.done);
        self.asm.note("leave");
        if self.frame.scratch_size > 0 {
            self.asm.branch(Cond::Eq, SCRATCH, 0, leave);
            self.add_in_order(Near(SCRATCH, 0).into(), -1);
        }
        self.asm.bind(leave);
        self.asm.load(W64, R0, Fixed::IN_FLIGHT);
        self.add_in_order(Memory { base: R0, offset: 0 }.plus(8 * self.ledger().left(0)), 1);
        self.asm.jump(end);
        self.asm.bind(skip);
        self.add_to_books(self.ledger().out_of_scope(), 1);
        self.asm.bind(end);
    }

    /// An absence that nothing catches would make a hit vanish, so it counts as unexplained.
    fn body(&mut self, handler: &Handler) {
        if !handler.counts_hits() {
            return self.block(&handler.body);
        }
        let uncaught = self.asm.label();
        self.catches.push(Catch {
            label: uncaught,
            tells_status: false,
            paths: Default::default(),
        });
        self.block(&handler.body);
        self.catches.pop();
        self.asm.jump(self.done);
        self.asm.bind(uncaught);
        self.count(Counter::Unexplained);
    }

    fn uses_rotating_table(&self, handler: &Handler) -> bool {
        let rotates = |table| self.shared.plan.table(table).rotates;
        handler.any(|node| match node {
            Node::Stmt(Stmt::Tally(table, _)) => rotates(*table),
            Node::Stmt(stmt) => stmt.row_access().is_some_and(|(table, _)| rotates(table)),
            Node::Expr(_) => false,
        })
    }

    /// Joins the running handlers, and only then reads the words that user space may be changing.
    fn enter(&mut self, leave: Label) {
        self.asm.note("count as running");
        self.asm.mov(R0, BOOKS);
        self.asm.push(Insn::Control(R1, 0));
        self.asm.load(W64, R2, Near(R1, Control::PHASE as i16));
        self.asm.alu(Alu::And, R2, 1);
        self.asm.alu(Alu::Shl, R2, 3);
        self.asm.alu(Alu::Add, R0, R2);
        self.asm.store(W64, Fixed::IN_FLIGHT, R0);
        self.add_in_order(Memory { base: R0, offset: 0 }.plus(8 * self.ledger().entered(0)), 1);
        self.leave_unless_running(leave);
        if self.has_generation {
            self.asm.load(W64, R0, Near(R1, Control::GENERATION as i16));
            self.asm.store(W64, Fixed::GENERATION, R0);
        }
    }

    pub(super) fn open_books(&mut self, otherwise: Label) {
        self.asm.store(W32, Fixed::WORD, 0);
        self.look_up_word(MapId::Books, 4);
        self.asm.branch(Cond::Eq, R0, 0, otherwise);
        self.asm.mov(BOOKS, R0);
    }

    /// Adds atomically, since even a CPU's own words are shared with whatever preempts the
    /// handler. Changes `r1` and `r2`.
    pub(super) fn add(&mut self, word: Memory, amount: i32) {
        let word = self.reach(word, R2);
        self.asm.mov(R1, amount);
        self.asm.push(Insn::AtomicAdd(word, R1));
    }

    /// The same, and other CPUs see no access of the handler pass it, unless [`crate::Features::lacks_barrier`].
    fn add_in_order(&mut self, word: Memory, amount: i32) {
        if self.shared.plan.arch.orders_atomic_adds() || !self.shared.target.features.atomics {
            return self.add(word, amount);
        }
        let word = self.reach(word, R2);
        self.asm.mov(R1, amount);
        self.asm.push(Insn::FetchAdd(word, R1));
    }

    pub(super) fn count(&mut self, counter: Counter) {
        if counter == Counter::Hits && self.has_generation {
            self.asm.load(W64, R0, Fixed::GENERATION);
            self.asm.alu(Alu::And, R0, 1);
            return self.count_in_generation(self.ledger().hits(0));
        }
        self.add_to_books(Books::counter(counter), 1);
    }

    /// Adds 1 to a word of the books, or to the next one if the generation in `r0` is 1.
    pub(super) fn count_in_generation(&mut self, word: u32) {
        self.asm.alu(Alu::Shl, R0, 3);
        self.asm.alu(Alu::Add, R0, BOOKS);
        self.add(Memory { base: R0, offset: 0 }.plus(8 * word), 1);
    }

    fn ledger(&self) -> Ledger {
        Ledger::of(self.shared.plan)
    }

    pub(super) fn add_to_books(&mut self, word: u32, amount: i32) {
        self.add(Memory { base: BOOKS, offset: 0 }.plus(8 * word), amount);
    }

    /// A slot belongs to whoever adds 1 to its first word and then reads 1 there. That takes
    /// no more than the plain atomic add that every kernel has.
    pub(super) fn claim_scratch(&mut self) {
        let Pool { slots, slots_per_cpu } = self.shared.pool;
        let (owned, busy, none) = (self.asm.label(), self.asm.label(), self.asm.label());
        self.asm.note("claim scratch memory");
        self.asm.branch(Cond::Ne, SCRATCH, 0, owned);
        // Without a barrier, a slot must not pass from one CPU to another.
        let is_local = self.shared.target.features.lacks_barrier(self.shared.plan.arch);
        let own_tries = if is_local { slots_per_cpu.min(CLAIM_TRIES) } else { OWN_TRIES };
        self.repeat(if is_local { own_tries } else { CLAIM_TRIES }, |this, turn| {
            let (own, chosen) = (this.asm.label(), this.asm.label());
            this.recall(R1, turn);
            this.asm.branch(Cond::Lt, R1, own_tries.cast_signed(), own);
            this.asm.call(Helper::GetPrandomU32);
            this.asm.jump(chosen);
            this.asm.bind(own);
            this.asm.call(Helper::GetSmpProcessorId);
            this.asm.alu(Alu::Mul, R0, slots_per_cpu.cast_signed());
            this.recall(R1, turn);
            this.asm.alu(Alu::Add, R0, R1);
            this.asm.bind(chosen);
            this.asm.alu(Alu::And, R0, slots.cast_signed() - 1);
            this.asm.store(W32, Fixed::WORD, R0);
            this.look_up_word(MapId::Scratch, 4);
            this.asm.branch(Cond::Eq, R0, 0, none);
            this.add_in_order(Near(R0, 0).into(), 1);
            this.asm.load(W64, R1, Near(R0, 0));
            this.asm.branch(Cond::Ne, R1, 1, busy);
            this.asm.mov(SCRATCH, R0);
            this.asm.jump(owned);
            this.asm.bind(busy);
            this.add(Near(R0, 0).into(), -1);
        });
        self.asm.bind(none);
        self.count(Counter::NoScratch);
        self.log("missed: no scratch memory is free");
        self.asm.jump(self.done);
        self.asm.bind(owned);
        self.has_scratch = true;
    }
}
