//! Putting a site's handler in the plan, with the hidden site that saves its call's entry values.

use probe_common::arch::Register;
use probe_common::plan::{BinaryOp, Expr, Scoping, Stmt, Trigger};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::installer::{At, Installer};
use super::{parts, returns};
use crate::places::{Route, Source};
use crate::values::Lowerer;

/// Returns why the site can't be probed, if that is known beforehand.
pub fn install(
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
    if let Some(code) = spot.code.as_ref().filter(|code| matches!(code.route, Route::Shared { .. }))
    {
        let frame = if is_return { returns::CALL } else { returns::frame_at_entry(code) };
        body.splice(..0, parts::skip_counted_calls(&mut installer, code, frame, &mut builder)?);
    }
    if let Some(code) = &spot.code {
        body.splice(..0, parts::skip_merged_lines(&mut installer, code, &mut builder)?);
    }
    match (&spot.source, &spot.code, state) {
        (Source::Trigger(trigger), ..) => installer.add(trigger.clone(), builder, body),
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
                body.insert(0, installer.look_up(&mut builder, code.caller(), frame, row).1);
                installer.save_at_entry(&state, Expr::Register(Register::Sp), Vec::new())?;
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
