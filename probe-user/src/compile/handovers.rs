//! The hidden sites that follow a call through its tail calls, so that another function's return
//! is taken for ours only if ours led to it, and none is lost uncounted.

use probe_common::arch::Register;
use probe_common::plan::{
    BinaryOp, Context, Counter, Expr, HandlerBuilder, Space, Stmt, Trigger, Width,
};

use super::calls::{Installer, Purpose};
use crate::error::Result;
use crate::places::{CodeSpot, Exits, Handover, Slot};
use crate::values::{CallState, call_key};

const CALL: Expr = Expr::Context(Context::Call);

pub(super) struct Relay<'a> {
    pub(super) code: &'a CodeSpot,
    pub(super) exits: &'a Exits,
    pub(super) state: &'a CallState,
    /// It has the buffers of `state`.
    pub(super) builder: &'a HandlerBuilder,
    /// The return address that the entry saved.
    pub(super) origin: Expr,
}

impl Relay<'_> {
    pub(super) fn install(&self, installer: &mut Installer<'_>) -> Result<()> {
        let binary = self.code.binary;
        let can_probe = |address: &u64| CodeSpot::at(binary, *address).hazard().is_none();
        let mut guarded = self.exits.arrivals.clone();
        // A mark that can't be left would make each arrival look like a new call.
        guarded.retain(|start| {
            let mut jumps = self.exits.handovers.iter().filter(|jump| jump.target == Some(*start));
            !binary.is_go() && can_probe(start) && jumps.all(|jump| can_probe(&jump.address))
        });
        let purposes: Vec<_> = guarded.into_iter().zip((0..).map(Purpose::Arrival)).collect();
        for (start, purpose) in &purposes {
            self.add_arrival(installer, *start, *purpose)?;
        }
        for jump in self.exits.handovers.iter().filter(|jump| can_probe(&jump.address)) {
            let mark = purposes.iter().find(|(start, _)| jump.target == Some(*start));
            self.add_jump(installer, jump, mark.map(|(_, purpose)| *purpose))?;
        }
        Ok(())
    }

    /// A function that no jump has led to was called. A row in its place is then left over from a
    /// call that never returned, as after a `longjmp`.
    fn add_arrival(&self, installer: &mut Installer<'_>, start: u64, mark: Purpose) -> Result<()> {
        let mut builder = self.builder.clone();
        let (key, mut body) = call_key(&mut builder, self.code, CALL, installer.purpose(mark));
        let is_marked = builder.local();
        let (row, lookup) = installer.lookup(&mut builder, self.code, CALL, self.state);
        // Where the kernel has rewritten the address, a jump through a pointer led here.
        let goes_to = Expr::load(Space::User, Width::W64, Expr::Register(Register::Sp));
        body.extend([
            Stmt::Delete { table: installer.table("loops"), key, found: Some(is_marked) },
            Stmt::when(Expr::Local(is_marked), vec![Stmt::Return]),
            lookup,
            Stmt::when(Expr::Local(self.state.found).is_zero(), vec![Stmt::Return]),
            Stmt::when(
                goes_to.binary(BinaryOp::Eq, self.origin.clone()),
                vec![Stmt::Delete { table: installer.table("calls"), key: row, found: None }],
            ),
        ]);
        let trigger = Trigger::Entry(self.code.code_at(start)?);
        installer.plan.add_site(trigger, installer.owner, installer.scoping, builder, body);
        Ok(())
    }

    fn add_jump(
        &self,
        installer: &mut Installer<'_>,
        jump: &Handover,
        mark: Option<Purpose>,
    ) -> Result<()> {
        let mut builder = self.builder.clone();
        let (row, lookup) = installer.lookup(&mut builder, self.code, CALL, self.state);
        let (found, missed) = (Expr::Local(self.state.found), Stmt::Count(Counter::Missed));
        let mut steps = vec![lookup];
        // Without its row, which the oldest calls lose, the return will not be known as ours.
        if jump.is_own {
            steps.push(Stmt::when(found.clone().is_zero(), vec![missed.clone()]));
        }
        if let (Some(slot), Some(target)) = (jump.slot, jump.target) {
            let forget = Stmt::Delete { table: installer.table("calls"), key: row, found: None };
            let is_lost = found.and_then(leads_elsewhere(&mut builder, jump.address, slot, target));
            steps.push(Stmt::when(is_lost, vec![missed, forget]));
        }
        if let Some(mark) = mark {
            let (key, fill) = call_key(&mut builder, self.code, CALL, installer.purpose(mark));
            let (table, value) = (installer.table("loops"), builder.buffer(8).buffer);
            steps.extend(fill);
            steps.push(Stmt::Store { table, key: Some(key), value, stored: None });
        }
        let is_taken = jump.condition.map_or(Expr::Const(1), |condition| condition.holds());
        let place = self.code.code_at(jump.address)?;
        // One attachment keeps the order of the sites at a function's start.
        let is_start =
            jump.address == self.code.address() || self.exits.arrivals.contains(&jump.address);
        let trigger = if is_start { Trigger::Entry(place) } else { Trigger::Instruction(place) };
        let body = vec![Stmt::when(is_taken, steps)];
        installer.plan.add_site(trigger, installer.owner, installer.scoping, builder, body);
        Ok(())
    }
}

/// Whether the loader has bound the slot to another file's function. `here` is the site's address.
fn leads_elsewhere(builder: &mut HandlerBuilder, here: u64, slot: Slot, target: u64) -> Expr {
    let [slot, unbound, target] = [slot.address, slot.unbound, target].map(|address| {
        let distance = builder.site_constant(address.wrapping_sub(here));
        Expr::Register(Register::Ip).binary(BinaryOp::Add, distance)
    });
    builder.with(Expr::load(Space::User, Width::W64, slot), |_, bound| {
        bound.clone().binary(BinaryOp::Ne, target).and_then(bound.binary(BinaryOp::Ne, unbound))
    })
}
