//! The table with a row for each call that is under way, which carries values from its entry.

use probe_common::plan::{BinaryOp, BufferId, Expr, HandlerBuilder, LocalId, Stmt, TableId};
use probe_host::error::Result;

use super::installer::Installer;
use crate::values::{CallState, Caller, call_key};

/// How many calls may be under way. Beyond that the oldest are forgotten.
const MAX_CALLS: u32 = 65_536;

impl Installer<'_> {
    pub(super) fn calls(&mut self) -> TableId {
        self.evicting("calls", MAX_CALLS)
    }

    /// Fills the key of this site's row for the call at `frame`.
    pub(super) fn key(
        &self,
        builder: &mut HandlerBuilder,
        caller: Caller,
        frame: Expr,
    ) -> (BufferId, Vec<Stmt>) {
        self.inner_key(builder, caller, frame, Expr::Const(0))
    }

    /// The same for the call that is `level` tail calls into another call of the same function.
    pub(super) fn inner_key(
        &self,
        builder: &mut HandlerBuilder,
        caller: Caller,
        frame: Expr,
        level: Expr,
    ) -> (BufferId, Vec<Stmt>) {
        const LEVEL_BITS: u64 = 2;
        let purpose = builder.site_constant(u64::from(self.owner) << LEVEL_BITS);
        call_key(builder, caller, frame, purpose.binary(BinaryOp::Or, level))
    }

    /// Copies the call's row to a buffer, and sets a local to whether it has one. Gives the key too.
    pub(super) fn look_up(
        &mut self,
        builder: &mut HandlerBuilder,
        caller: Caller,
        frame: Expr,
        (value, found): (BufferId, LocalId),
    ) -> (BufferId, Stmt) {
        let (key, mut steps) = self.key(builder, caller, frame);
        steps.push(Stmt::Lookup { table: self.calls(), key: Some(key), value: Some(value), found });
        (key, Stmt::or_else(steps, vec![Stmt::Clear(key), Stmt::Set(found, Expr::Const(0))]))
    }

    /// The hidden site that saves a call's state at its entry. `more` runs just before it is stored.
    pub(super) fn save_at_entry(
        &mut self,
        state: &CallState,
        frame: Expr,
        more: Vec<Stmt>,
    ) -> Result<()> {
        let (Some(code), mut builder) = (&state.entry.code, state.entry_builder.clone()) else {
            return Ok(());
        };
        let (key, fill) = self.key(&mut builder, code.caller(), frame);
        let store =
            Stmt::Store { table: self.calls(), key: Some(key), value: state.saved, stored: None };
        let body =
            [vec![Stmt::Clear(state.saved)], fill, state.entry_body.clone(), more, vec![store]];
        // Where the key can't be had, the call is like one that began before the run.
        self.add_at(code, true, builder, vec![Stmt::or_else(body.concat(), Vec::new())])
    }
}
