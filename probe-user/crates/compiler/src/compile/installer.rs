//! Adding the plan's sites for one site that the user sees, each where it is safe to probe.

use probe_binary::arch::Instruction;
use probe_binary::debuginfo::binary::Binary;
use probe_common::arch::Register;
use probe_common::plan::PlanBuilder;
use probe_common::plan::{
    Code, Expr, HandlerBuilder, Scoping, Stmt, Table, TableId, Trigger, UserCode,
};
use probe_host::error::Result;

use super::marks::Mark;
use super::shifting::shifted;
use crate::places::{CodeSpot, Placement, Route, user_code};

pub(super) struct Installer<'a> {
    pub(super) plan: &'a mut PlanBuilder,
    pub(super) owner: u32,
    pub(super) scoping: Scoping,
    /// Why one of the sites can't be probed. They stand or fall together.
    pub(super) refusal: Option<String>,
}

/// An instruction of a program that a handler is written for.
#[derive(Clone, Copy)]
pub(super) struct At<'a> {
    pub(super) binary: &'a Binary,
    pub(super) address: u64,
    /// A call begins here. If the instruction also heads a loop, the later turns don't count.
    pub(super) is_entry: bool,
}

impl<'a> At<'a> {
    pub(super) fn instruction(binary: &'a Binary, address: u64) -> Self {
        Self { binary, address, is_entry: false }
    }

    pub(super) fn entry(binary: &'a Binary, address: u64) -> Self {
        Self { binary, address, is_entry: true }
    }
}

impl Installer<'_> {
    pub(super) fn evicting(&mut self, name: &str, rows: u32) -> TableId {
        self.plan.table(Table { evicts: true, ..Table::plain(name, 0, 1, rows) })
    }

    pub(super) fn add(&mut self, trigger: Trigger, builder: HandlerBuilder, body: Vec<Stmt>) {
        self.plan.add_site(trigger, self.owner, self.scoping, builder, body);
    }

    /// For a place in the kernel or in a program.
    pub(super) fn add_at(
        &mut self,
        code: &CodeSpot,
        is_entry: bool,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        if code.binary.is_user() {
            // In a caller, a jump to the site is one more way to make the call, and no loop.
            let is_entry = is_entry && !matches!(code.route, Route::InCaller(_));
            let at = At { binary: code.binary, address: code.address(), is_entry };
            return self.add_uprobe(at, builder, body);
        }
        self.add(code.trigger()?, builder, body);
        Ok(())
    }

    pub(super) fn add_uprobe(
        &mut self,
        at: At<'_>,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        self.place(at, &|code| Trigger::Instruction(Code::User(code)), builder, body)
    }

    /// Puts a handler on its instruction or, if that is a hazard, on an equivalent place.
    pub(super) fn place(
        &mut self,
        at: At<'_>,
        trigger: &dyn Fn(UserCode) -> Trigger,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        let Placement { probes, mut bypasses } = match Placement::of(at.binary, at.address) {
            Ok(placement) => placement,
            Err(reason) => {
                self.refusal.get_or_insert(reason);
                return Ok(());
            }
        };
        if at.is_entry {
            let is_loop = |jump: &Instruction| {
                jump.jump_target() == Some(at.address) && Placement::can_watch(at.binary, jump)
            };
            bypasses.extend(at.binary.instructions(at.address).into_iter().filter(is_loop));
        }
        let mark = Mark::new(self, at.binary, at.address);
        bypasses.iter().try_for_each(|jump| mark.set_at(self, jump))?;
        for probe in probes {
            let mut builder = builder.clone();
            let shift = |body, shift| shifted(body, shift, &mut builder);
            let mut body = probe.shifts.iter().fold(body.clone(), shift);
            if !bypasses.is_empty() {
                body.splice(..0, mark.skip(self, &mut builder, Expr::Register(Register::Sp)));
            }
            self.add(trigger(user_code(at.binary, probe.address)?), builder, body);
        }
        Ok(())
    }
}
