//! Putting a return's handler in the plan, at each of the function's exits.

use probe_common::arch::Register;
use probe_common::plan::{BinaryOp, Context, Counter, Expr, Scoping, Stmt, Trigger, Width};

use super::calls::Installer;
use super::handovers::Relay;
use crate::debuginfo::frames::CallFrame;
use crate::debuginfo::types::Type;
use crate::error::Result;
use crate::places::{CodeSpot, Exit, Exits};
use crate::values::{Lowerer, Operand};

/// Returns why the site can't be probed, if that is known beforehand.
pub(super) fn install(
    mut lowerer: Lowerer<'_>,
    code: &CodeSpot,
    exits: &Exits,
    owner: u32,
    scoping: Scoping,
    body: &[Stmt],
) -> Result<Option<String>> {
    let is_seen = |exit: &Exit| exits.may_rewrite || matches!(exit, Exit::Return { .. });
    if code.binary.is_user() && !exits.all.iter().any(is_seen) {
        let reason = if exits.all.is_empty() {
            "the function never returns"
        } else {
            "it ends only in jumps to unknown code, whose return can't be caught without risk \
             to this program"
        };
        return Ok(Some(reason.into()));
    }
    // Another function's return is ours only if it goes where our call came from.
    let is_shared = !exits.handovers.is_empty()
        || exits.all.iter().any(|exit| !matches!(exit, Exit::Return { is_own: true, .. }));
    let read_origin = |entry: &mut Lowerer<'_>| {
        Ok(Operand::computed(
            Type::integer(64, false),
            entry.return_address(),
            entry.pointer_space(),
        ))
    };
    let origin = is_shared.then(|| lowerer.at_entry("return address", read_origin)).transpose()?;
    let space = lowerer.pointer_space();
    // An entry that is probed past its prologue has a lower stack pointer than the returns.
    let has_frame = code.binary.is_user()
        && (code.binary.frames().call_frame(code.address()))
            .is_some_and(|frame| frame != CallFrame::Offset(Register::Sp, 8));
    let call_at_entry = if has_frame {
        lowerer.call_frame().with_const(BinaryOp::Sub, 8)
    } else {
        Expr::Context(Context::Call)
    };
    let Lowerer { plan, builder, call, .. } = lowerer;
    let mut installer = Installer { plan, owner, scoping };
    let state = call.filter(|state| !state.is_empty());
    if let Some(reason) = state.as_ref().and_then(|_| code.hazard()) {
        return Ok(Some(reason));
    }
    if let Some(state) = &state {
        let counts_misses = exits.may_rewrite || exits.is_reentered;
        installer.add_entry(state, call_at_entry, counts_misses)?;
    }
    if let (Some(state), Some(origin)) = (&state, &origin) {
        let origin = origin.location.bits(0, 64);
        Relay { code, exits, state, builder: &builder, origin }.install(&mut installer)?;
    }
    let start = code.function_start().map_or(code.address(), |start| start.address());
    let by_kernel = [Exit::TailCall { address: start, condition: None }];
    for exit in if code.binary.is_user() { &exits.all[..] } else { &by_kernel } {
        let (mut builder, mut steps) = (builder.clone(), Vec::new());
        let is_missed = code.binary.is_user() && !is_seen(exit);
        if let Some(state) = &state {
            steps.extend(state.now.map(|now| Stmt::Set(now, Expr::Context(Context::Time))));
            let (key, lookup) =
                installer.lookup(&mut builder, code, Expr::Context(Context::Call), state);
            steps.push(lookup);
            if code.binary.is_user() && !matches!(exit, Exit::Return { is_own: true, .. }) {
                steps.push(Stmt::when(Expr::Local(state.found).is_zero(), vec![Stmt::Return]));
            }
            if let (Exit::Return { is_own: false, .. }, Some(origin)) = (exit, &origin) {
                let goes_to = Expr::load(space, Width::W64, Expr::Register(Register::Sp));
                steps.push(Stmt::when(
                    goes_to.binary(BinaryOp::Ne, origin.location.bits(0, 64)),
                    vec![Stmt::Return],
                ));
            }
            steps.extend((!is_missed).then(|| Stmt::Delete {
                table: installer.table("calls"),
                key,
                found: None,
            }));
        }
        let (Exit::Return { address, .. } | Exit::TailCall { address, .. }) = *exit;
        let place = code.code_at(address)?;
        let trigger = match exit {
            // At a tail call the return address is on top of the stack, as it is at an entry.
            Exit::TailCall { .. } if !is_missed => Trigger::Return(place),
            // One attachment keeps the order where a function is a single instruction.
            _ if address == start || exits.arrivals.contains(&address) => Trigger::Entry(place),
            _ => Trigger::Instruction(place),
        };
        match exit {
            Exit::TailCall { condition, .. } if is_missed => {
                steps.push(Stmt::when(
                    condition.map_or(Expr::Const(1), |condition| condition.holds()),
                    vec![Stmt::Count(Counter::Missed)],
                ));
            }
            _ => steps.extend_from_slice(body),
        }
        installer.plan.add_site(trigger, owner, scoping, builder, steps);
    }
    Ok(None)
}
