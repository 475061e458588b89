//! Putting a site's handler in the plan, with the hidden site that saves its call's entry values.

use probe_common::arch::Register;
use probe_common::plan::{
    BinaryOp, BufferId, Expr, HandlerBuilder, LocalId, Scoping, Stmt, Trigger,
};

use super::installer::{At, Installer};
use super::{parts, returns};
use crate::debuginfo::binary::Binary;
use crate::error::{Error, Result};
use crate::places::{CodeSpot, Route, Source};
use crate::site_info::SiteKind;
use crate::values::{CallState, Lowerer, call_key};

/// Returns why the site can't be probed, if that is known beforehand.
pub(crate) fn install(
    mut lowerer: Lowerer<'_>,
    owner: u32,
    scoping: Scoping,
    mut body: Vec<Stmt>,
) -> Result<Option<String>> {
    let spot = lowerer.spot;
    let is_return = matches!(spot.source, Source::Return(_));
    // A return always has an entry, since calls that don't end are counted too.
    is_return.then(|| lowerer.call_state().map(drop)).transpose()?;
    let state = lowerer.call.take().filter(|state| is_return || !state.is_empty());
    let frame = lowerer.call_frame().with_const(BinaryOp::Sub, 8);
    let Lowerer { plan, mut builder, .. } = lowerer;
    let first_site = plan.plan_mut().sites.len();
    let mut installer = Installer { plan, owner, scoping, refusal: None };
    if let Some(code) = spot.code.as_ref().filter(|code| matches!(code.route, Route::Part { .. })) {
        let frame = if is_return { returns::CALL } else { returns::frame_at_entry(code) };
        body.splice(..0, parts::skip_counted_calls(&mut installer, code, frame, &mut builder)?);
    }
    match (&spot.source, &spot.code, state) {
        (Source::Timer { period_ns }, ..) => {
            installer.add(Trigger::Timer { period_ns: *period_ns }, builder, body)
        }
        (Source::Tracepoint { group, name, .. }, ..) => {
            let trigger = Trigger::Tracepoint { group: group.clone(), name: name.clone() };
            installer.add(trigger, builder, body)
        }
        (_, None, _) => return Err(Error::request("this point is no place in code")),
        (Source::Return(exits), Some(code), Some(state)) => {
            returns::install(&mut installer, code, exits.as_ref(), state, builder, body)?
        }
        (source, Some(code), state) => {
            if let Some(state) = state {
                let row = (state.restored, state.found);
                body.insert(0, installer.look_up(&mut builder, code.binary, frame, row).1);
                installer.add_entry(&state, Expr::Register(Register::Sp), Vec::new())?;
            }
            if let Source::Marker(marker) = source {
                let semaphore = code.semaphore_of(marker)?;
                let at = At::instruction(code.binary, marker.address);
                installer.place(at, &|code| Trigger::Marker { code, semaphore }, builder, body)?;
            } else {
                let is_entry = spot.kind == SiteKind::Entry && !code.is_inlined();
                installer.add_at(code, is_entry, builder, body)?;
            }
        }
    }
    if installer.refusal.is_some() {
        installer.plan.plan_mut().sites.truncate(first_site);
    }
    Ok(installer.refusal)
}

impl Installer<'_> {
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

    /// Fills the key of this site's row for the call at `frame`.
    pub(super) fn key(
        &self,
        builder: &mut HandlerBuilder,
        binary: &Binary,
        frame: Expr,
    ) -> (BufferId, Vec<Stmt>) {
        self.inner_key(builder, binary, frame, Expr::Const(0))
    }

    /// The same for the call that is `level` tail calls into another call of the same function.
    pub(super) fn inner_key(
        &self,
        builder: &mut HandlerBuilder,
        binary: &Binary,
        frame: Expr,
        level: Expr,
    ) -> (BufferId, Vec<Stmt>) {
        const LEVEL_BITS: u64 = 2;
        let purpose = builder.site_constant(u64::from(self.owner) << LEVEL_BITS);
        call_key(builder, binary, frame, purpose.binary(BinaryOp::Or, level))
    }

    /// Copies the call's row to a buffer, and sets a local to whether it has one. Gives the key too.
    pub(super) fn look_up(
        &mut self,
        builder: &mut HandlerBuilder,
        binary: &Binary,
        frame: Expr,
        (value, found): (BufferId, LocalId),
    ) -> (BufferId, Stmt) {
        let (key, mut steps) = self.key(builder, binary, frame);
        steps.push(Stmt::Lookup { table: self.calls(), key: Some(key), value: Some(value), found });
        (key, Stmt::or_else(steps, vec![Stmt::Clear(key), Stmt::Set(found, Expr::Const(0))]))
    }

    /// The hidden site that saves a call's state at its entry. `more` runs just before it is stored.
    pub(super) fn add_entry(
        &mut self,
        state: &CallState,
        frame: Expr,
        more: Vec<Stmt>,
    ) -> Result<()> {
        let (Some(code), mut builder) = (&state.entry.code, state.entry_builder.clone()) else {
            return Ok(());
        };
        let (key, fill) = self.key(&mut builder, code.binary, frame);
        let store =
            Stmt::Store { table: self.calls(), key: Some(key), value: state.saved, stored: None };
        let body =
            [vec![Stmt::Clear(state.saved)], fill, state.entry_body.clone(), more, vec![store]];
        // Where the key can't be had, the call is like one that began before the run.
        self.add_at(code, true, builder, vec![Stmt::or_else(body.concat(), Vec::new())])
    }
}
