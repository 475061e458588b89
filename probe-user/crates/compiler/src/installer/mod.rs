//! Adds the plan's sites for one site that the user sees, each where it is safe to probe.

mod call_identity;
mod marks;
mod shared_code;
mod shifting;
mod watch;

pub(crate) use call_identity::{CURRENT_CALL, call_after, call_at_entry};
use marks::{Mark, Way};
use probe_binary::arch::Instruction;
use probe_binary::debuginfo::binary::Binary;
use probe_common::arch::Arch;
use probe_common::plan::{
    Code, Counter, Expr, HandlerBuilder, NodeMut, PlanBuilder, Scoping, Stmt, Table, TableId,
    Trigger, UserCode,
};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};
pub(crate) use shifting::{shifted, shifted_exactly};

use crate::places::{Placement, Route, Source, Spot, user_code};

pub(crate) struct Installer<'a> {
    plan: &'a mut PlanBuilder,
    pub(crate) owner: u32,
    scoping: Scoping,
    /// Without it, the handlers leave [`Counter::Unfinished`] as it is.
    pub(crate) counts_calls: bool,
    /// Where this owner's sites start in the plan.
    first_site: usize,
    /// Why one of them can't be probed. They stand or fall together.
    refusal: Option<String>,
}

/// An instruction of a program that a handler is written for.
#[derive(Clone, Copy)]
pub(crate) struct At<'a> {
    binary: &'a Binary,
    address: u64,
    /// A call begins here. If the instruction also heads a loop, the later turns don't count.
    is_entry: bool,
}

impl<'a> At<'a> {
    pub(crate) fn instruction(binary: &'a Binary, address: u64) -> Self {
        Self { binary, address, is_entry: false }
    }

    pub(crate) fn entry(binary: &'a Binary, address: u64) -> Self {
        Self { binary, address, is_entry: true }
    }
}

impl<'a> Installer<'a> {
    pub(crate) fn new(plan: &'a mut PlanBuilder, owner: u32, scoping: Scoping) -> Self {
        let first_site = plan.plan_mut().sites.len();
        Self { plan, owner, scoping, counts_calls: true, first_site, refusal: None }
    }

    /// If any site was refused, it takes all of them out of the plan, and gives the reason.
    pub(crate) fn finish(self) -> Option<String> {
        self.refusal.inspect(|_| self.plan.plan_mut().sites.truncate(self.first_site))
    }

    /// A refusal is no error, since the point's other sites may work.
    pub(crate) fn refuse(&mut self, reason: impl Into<String>) -> Result<()> {
        self.refusal.get_or_insert(reason.into());
        Ok(())
    }

    pub(crate) fn arch(&self) -> Arch {
        self.plan.arch()
    }

    pub(crate) fn lru_table(&mut self, name: &str, rows: u32) -> TableId {
        self.plan.table(Table { evicts: true, ..Table::plain(name, 0, 1, rows) })
    }

    pub(crate) fn limit_rows(&mut self, table: TableId, most: u32) {
        let rows = &mut self.plan.plan_mut().tables[table.index()].max_keys;
        *rows = most.min(*rows);
    }

    /// Adds a handler at any kind of spot. At a return, that is the kernel's return probe.
    pub(crate) fn add_at(
        &mut self,
        spot: &Spot,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        let trigger = match (&spot.source, &spot.code) {
            (Source::Trigger(trigger), _) => trigger.clone(),
            (Source::Tracepoint { group, name, .. }, _) => {
                Trigger::Tracepoint { group: group.clone(), name: name.clone() }
            }
            (Source::Syscall(call), _) => {
                let (is_end, usual) = (spot.kind == SiteKind::Return, self.scoping);
                // An exec may take the task out of the scope. Its row shows that it began within.
                if is_end && call.is_exec() {
                    self.scoping = Scoping::Everyone;
                }
                for trigger in call.triggers(self.arch(), is_end) {
                    self.add_site(trigger, builder.clone(), body.clone());
                }
                self.scoping = usual;
                return Ok(());
            }
            (Source::Watch(watched), _) => return self.add_watch(watched, builder, body),
            (_, None) => return Err(Error::request("this point is no place in code")),
            (Source::Return(_), Some(code)) => {
                Trigger::Return(code.code_at(code.function_address())?)
            }
            (Source::Marker(marker), Some(code)) => {
                let (at, semaphore) =
                    (At::instruction(code.binary, marker.address), code.semaphore_of(marker)?);
                return self.place(at, &|code| Trigger::Marker { code, semaphore }, builder, body);
            }
            (Source::Instruction, Some(code)) if code.binary.is_user() => {
                // In a caller, a jump to the site is one more way to make the call, and no loop.
                let is_entry = spot.kind == SiteKind::Entry
                    && !code.is_inlined()
                    && !matches!(code.route, Route::InCaller(_));
                let at = At { binary: code.binary, address: code.address(), is_entry };
                return self.add_uprobe(at, builder, body);
            }
            (Source::Instruction, Some(code)) => code.trigger()?,
        };
        self.add_site(trigger, builder, body);
        Ok(())
    }

    fn add_site(&mut self, trigger: Trigger, builder: HandlerBuilder, mut body: Vec<Stmt>) {
        if !self.counts_calls {
            body.iter_mut().for_each(leave_calls_uncounted);
        }
        self.plan.add_site(trigger, self.owner, self.scoping, builder, body);
    }

    pub(crate) fn add_uprobe(
        &mut self,
        at: At<'_>,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        self.place(at, &|code| Trigger::Instruction(Code::User(code)), builder, body)
    }

    /// Puts a handler on its instruction or, if that is a hazard, on an equivalent place.
    fn place(
        &mut self,
        at: At<'_>,
        trigger: &dyn Fn(UserCode) -> Trigger,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        let Placement { probes, mut bypasses } = match Placement::of(at.binary, at.address) {
            Ok(placement) => placement,
            Err(reason) => return self.refuse(reason),
        };
        if at.is_entry {
            let is_loop = |jump: &Instruction| {
                jump.jump_target() == Some(at.address) && Placement::can_watch(at.binary, jump)
            };
            bypasses.extend(at.binary.instructions(at.address).into_iter().filter(is_loop));
        }
        let mark = Mark::new(self, at.binary, at.address);
        bypasses.iter().try_for_each(|jump| mark.set_at(self, Way::by(self.arch(), jump)))?;
        for probe in probes {
            let mut builder = builder.clone();
            let shift = |body, shift| shifted(body, shift, &mut builder);
            let mut body = probe.shifts.iter().fold(body.clone(), shift);
            if !bypasses.is_empty() {
                body.splice(..0, mark.skip(self, &mut builder, self.arch().call_without_frame()));
            }
            let trigger = trigger(user_code(at.binary, probe.address)?);
            self.add_site(trigger, builder, body);
        }
        Ok(())
    }
}

fn leave_calls_uncounted(stmt: &mut Stmt) {
    if matches!(stmt, Stmt::Count(Counter::Unfinished) | Stmt::Uncount(Counter::Unfinished)) {
        *stmt = Stmt::Check(Expr::Const(0));
    }
    stmt.change_parts(&mut |part| {
        if let NodeMut::Stmt(inner) = part {
            leave_calls_uncounted(inner);
        }
    });
}
