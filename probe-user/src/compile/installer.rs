//! Adding the plan's sites for one site that the user sees, each where it is safe to probe.

use probe_common::arch::Register;
use probe_common::plan::{
    BufferId, Code, Expr, HandlerBuilder, Scoping, Stmt, Table, TableId, Trigger, UserCode,
};

use super::PlanBuilder;
use super::shifting::shifted;
use crate::debuginfo::binary::Binary;
use crate::error::Result;
use crate::machine::Instruction;
use crate::places::{Placement, user_code};
use crate::values::call_key;

/// How many calls may be under way. Beyond that the oldest are forgotten.
const MAX_CALLS: u32 = 65_536;
/// A mark lives for just a few instructions, so each thread has one at most.
const MAX_MARKS: u32 = 4096;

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
    /// The table with a row for each call that is under way.
    pub(super) fn calls(&mut self) -> TableId {
        self.evicting("calls", MAX_CALLS)
    }

    pub(super) fn evicting(&mut self, name: &str, rows: u32) -> TableId {
        self.plan.table(Table { evicts: true, ..Table::plain(name, 0, 1, rows) })
    }

    pub(super) fn add(&mut self, trigger: Trigger, builder: HandlerBuilder, body: Vec<Stmt>) {
        self.plan.add_site(trigger, self.owner, self.scoping, builder, body);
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
        // No other site has this number, so it tells the marks for this one from all others.
        let mark = self.plan.plan_mut().sites.len() as u64;
        bypasses.iter().try_for_each(|jump| self.add_mark(at.binary, jump, mark))?;
        for probe in probes {
            let mut builder = builder.clone();
            let shift = |body, shift| shifted(body, shift, &mut builder);
            let mut body = probe.shifts.iter().fold(body.clone(), shift);
            if !bypasses.is_empty() {
                body.splice(..0, self.skip_marked(at.binary, &mut builder, mark));
            }
            self.add(trigger(user_code(at.binary, probe.address)?), builder, body);
        }
        Ok(())
    }

    /// A hidden site on a jump leaves a mark for the probe that the jump leads to.
    fn add_mark(&mut self, binary: &Binary, jump: &Instruction, mark: u64) -> Result<()> {
        let mut builder = HandlerBuilder::default();
        let (key, mut steps) = mark_key(&mut builder, binary, mark);
        let (table, value) = (self.evicting("marks", MAX_MARKS), builder.buffer(8).buffer);
        steps.extend([
            Stmt::Clear(value),
            Stmt::Store { table, key: Some(key), value, stored: None },
        ]);
        let body = vec![Stmt::or_else(vec![Stmt::when(jump.is_taken(), steps)], Vec::new())];
        self.add_uprobe(At::instruction(binary, jump.address), builder, body)
    }

    /// Ends a hit that a jump has marked.
    fn skip_marked(
        &mut self,
        binary: &Binary,
        builder: &mut HandlerBuilder,
        mark: u64,
    ) -> Vec<Stmt> {
        let (key, mut steps) = mark_key(builder, binary, mark);
        let (table, is_marked) = (self.evicting("marks", MAX_MARKS), builder.local());
        steps.extend([
            Stmt::Delete { table, key, found: Some(is_marked) },
            Stmt::when(Expr::Local(is_marked), vec![Stmt::Return]),
        ]);
        vec![Stmt::or_else(steps, Vec::new())]
    }
}

fn mark_key(builder: &mut HandlerBuilder, binary: &Binary, mark: u64) -> (BufferId, Vec<Stmt>) {
    let purpose = builder.site_constant(mark);
    call_key(builder, binary, Expr::Register(Register::Sp), purpose)
}
