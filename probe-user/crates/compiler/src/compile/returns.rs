//! Putting a return's handler in the plan, and counting the calls that begin and don't end.
//!
//! The entry stores a row for the call and adds 1 to `unfinished`. The return takes both back.

use probe_binary::arch::{Flow, Instruction, Shift};
use probe_binary::debuginfo::frames::CallFrame;
use probe_common::arch::Register;
use probe_common::plan::{
    BinaryOp, Context, Counter, Expr, Fold, HandlerBuilder, Stmt, Trigger, Update, Width,
};
use probe_host::error::Result;

use super::installer::{At, Installer};
use super::shared_stack::SharedStack;
use super::shifting::shifted;
use super::tail_calls;
use crate::places::{CodeSpot, Exits, Placement, Route, hazard_at};
use crate::values::{CallState, call_frame_at};

pub(super) const CALL: Expr = Expr::Context(Context::Call);
const MAX_THREADS: u32 = 16_384;

/// Without `exits`, the kernel's return probe catches the return.
pub(super) fn install(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    exits: Option<&Exits>,
    mut state: CallState,
    mut builder: HandlerBuilder,
    mut body: Vec<Stmt>,
) -> Result<()> {
    // The clock is read first, so that the probe's own work adds little to the latency.
    let clock = Vec::from_iter(state.now.map(|now| Stmt::Set(now, Expr::Context(Context::Time))));
    let Some(exits) = exits else {
        let start = code.function_start().map_or(code.address(), |start| start.address());
        if let Some(hazard) = hazard_at(code.binary, start) {
            let fix = "the kernel's return probe can't move, so leave out --return-probes";
            installer.refusal = Some(format!("{hazard}; {fix}"));
            return Ok(());
        }
        let ending = if code.binary.is_user() || !state.is_empty() {
            let fibers = SharedStack::new(code, &mut state, &mut builder);
            begin_call(installer, code, &mut state, fibers.as_ref())?;
            // The return has popped its address.
            let frame = Expr::Register(Register::Sp).with_const(BinaryOp::Sub, 8);
            end_call(installer, code, &state, &mut builder, fibers.as_ref().zip(Some(frame)))
        } else {
            count_by_thread(installer, code, &mut builder)?
        };
        if code.binary.is_user() {
            body = shifted(body, &Shift::after_return(), &mut builder);
        }
        installer.add(
            Trigger::Return(code.code_at(start)?),
            builder,
            [clock, ending, body].concat(),
        );
        return Ok(());
    };
    if let Some(reason) =
        Placement::of(code.binary, code.address()).err().filter(|_| exits.is_shared)
    {
        installer.refusal = Some(format!(
            "other functions share its returns, and its entry takes no probe: {reason}"
        ));
        return Ok(());
    }
    if exits.has_tail_calls() {
        return tail_calls::install(installer, code, exits, state, builder, (&clock, &body));
    }
    if exits.returns.is_empty() {
        installer.refusal = Some("the function never returns".into());
        return Ok(());
    }
    let fibers = SharedStack::new(code, &mut state, &mut builder);
    // Without a probe at the entry, each return still fires, as one of a call older than the run.
    if Placement::of(code.binary, code.address()).is_ok() {
        begin_call(installer, code, &mut state, fibers.as_ref())?;
    }
    let mut ending = end_call(
        installer,
        code,
        &state,
        &mut builder,
        fibers.as_ref().zip(Some(Expr::Register(Register::Sp))),
    );
    let is_another_functions = Expr::Local(state.found).is_zero();
    ending.extend(exits.is_shared.then(|| Stmt::when(is_another_functions, vec![Stmt::Return])));
    exits.returns.iter().try_for_each(|exit| {
        let steps = [unless_taken(&exit.is_taken), clock.clone(), ending.clone(), body.clone()];
        installer.add_uprobe(
            At::instruction(exit.binary, exit.address),
            builder.clone(),
            steps.concat(),
        )
    })
}

/// Ends the handler of a conditional jump that is not about to be taken.
pub(super) fn unless_taken(is_taken: &Expr) -> Vec<Stmt> {
    let skip = Stmt::when(is_taken.clone().is_zero(), vec![Stmt::Return]);
    Vec::from_iter(is_taken.as_const().is_none().then_some(skip))
}

/// The stack pointer that the call began with. An entry that is probed past its prologue has a lower one.
pub(super) fn frame_at_entry(code: &CodeSpot) -> Expr {
    // tracefs can fetch what lies at a register, but not at the call's identity.
    let here = if code.binary.is_user() { Expr::Register(Register::Sp) } else { CALL };
    if let Route::InCaller(branch) = &code.route {
        return frame_after(branch, here);
    }
    let has_frame = code.binary.is_user()
        && (code.binary.frames().call_frame(code.address()))
            .is_some_and(|frame| frame != CallFrame::Offset(Register::Sp, 8));
    if has_frame { call_frame_at(code).with_const(BinaryOp::Sub, 8) } else { here }
}

/// The stack pointer that the target of a call or a jump begins with.
pub(super) fn frame_after(branch: &Instruction, before: Expr) -> Expr {
    if matches!(branch.flow, Flow::Call(_)) { before.with_const(BinaryOp::Sub, 8) } else { before }
}

fn begin_call(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    state: &mut CallState,
    fibers: Option<&SharedStack<'_>>,
) -> Result<()> {
    let mut steps = Vec::new();
    if let Some(fibers) = fibers {
        steps.push(fibers.keep_hashes());
        steps.extend(fibers.set_aside(installer, state, |_| Expr::Const(1)));
    }
    steps.push(Stmt::Count(Counter::Unfinished));
    installer.save_at_entry(state, frame_at_entry(code), steps)
}

/// Takes the call's row out of the table. `fibers` comes with the frame, in terms of the registers.
fn end_call(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    state: &CallState,
    builder: &mut HandlerBuilder,
    fibers: Option<(&SharedStack<'_>, Expr)>,
) -> Vec<Stmt> {
    let (key, lookup) =
        installer.look_up(builder, code.caller(), CALL, (state.restored, state.found));
    let delete = Stmt::Delete { table: installer.calls(), key, found: None };
    let finish = vec![delete, Stmt::Uncount(Counter::Unfinished)];
    let take = Stmt::when(Expr::Local(state.found), finish);
    match fibers {
        Some((fibers, frame)) => {
            [vec![lookup], fibers.take_back(installer, state, builder, frame, take)].concat()
        }
        None => vec![lookup, take],
    }
}

/// Where nothing is kept from the entry, it is enough to know how many calls a thread has under way.
/// That spares a kernel function its frame's address, which a kprobe multi-link can't give.
fn count_by_thread(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    builder: &mut HandlerBuilder,
) -> Result<Vec<Stmt>> {
    let table = installer.evicting("depths", MAX_THREADS);
    let add = |key, amount: i64| {
        let value = Expr::Const(amount.cast_unsigned());
        let updates = vec![Update { cell: Expr::Const(0), fold: Fold::Add, value }];
        Stmt::Accumulate { table, key: Some(key), updates }
    };
    let mut entry_builder = HandlerBuilder::default();
    let (key, mut entry) = installer.key(&mut entry_builder, code.caller(), Expr::Const(0));
    entry.extend([add(key, 1), Stmt::Count(Counter::Unfinished)]);
    installer.add_at(code, true, entry_builder, entry)?;

    let (key, mut ending) = installer.key(builder, code.caller(), Expr::Const(0));
    let (depth, found) = (builder.buffer(8), builder.local());
    ending.extend([
        Stmt::Lookup { table, key: Some(key), value: Some(depth.buffer), found },
        Stmt::when(
            Expr::Local(found).and_then(depth.peek(0, Width::W64)),
            vec![add(key, -1), Stmt::Uncount(Counter::Unfinished)],
        ),
    ]);
    Ok(ending)
}
