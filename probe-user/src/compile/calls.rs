//! Putting a site's handler in the plan, with the hidden sites that keep track of its calls.

use probe_common::arch::Register;
use probe_common::plan::{
    BinaryOp, BufferId, Context, Counter, Expr, HandlerBuilder, Scoping, Stmt, Table, TableId,
    Trigger, Width,
};

use super::PlanBuilder;
use super::handovers::Relay;
use crate::debuginfo::frames::CallFrame;
use crate::debuginfo::types::Type;
use crate::error::{Error, Result};
use crate::machine::Flow;
use crate::places::{CodeSpot, Exit, Exits, Source};
use crate::site_info::SiteKind;
use crate::values::{CallState, Lowerer, Operand, call_key};

/// How many calls may be under way. Beyond that the oldest lose their entry values.
const MAX_CALLS: u32 = 16_384;

/// What a row of the calls' tables is for. With the site's id, it makes the row's key unique.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    State,
    OwnLoop,
    EntryLoop,
    /// A jump is on its way to the function with this number.
    Arrival(u8),
}

/// Adds the sites of one visible site to the plan.
pub(super) struct Installer<'a> {
    pub(super) plan: &'a mut PlanBuilder,
    pub(super) owner: u32,
    pub(super) scoping: Scoping,
}

/// Returns why the site can't be probed, if that is known beforehand.
pub(crate) fn install(
    mut lowerer: Lowerer<'_>,
    owner: u32,
    scoping: Scoping,
    mut body: Vec<Stmt>,
) -> Result<Option<String>> {
    let spot = lowerer.spot;
    let trigger = match (&spot.source, &spot.code) {
        (Source::Return(exits), Some(code)) => {
            return install_return(lowerer, code, exits, owner, scoping, &body);
        }
        (Source::Timer { period_ns }, _) => Trigger::Timer { period_ns: *period_ns },
        (Source::Tracepoint { group, name, .. }, _) => {
            Trigger::Tracepoint { group: group.clone(), name: name.clone() }
        }
        (Source::Marker(marker), Some(code)) => code.marker_trigger(marker)?,
        (_, code) => code
            .as_ref()
            .ok_or_else(|| Error::request("this point is no place in code"))?
            .trigger()?,
    };
    let Some(code) = &spot.code else {
        lowerer.plan.add_site(trigger, owner, scoping, lowerer.builder, body);
        return Ok(None);
    };
    if let Some(reason) = code.hazard() {
        return Ok(Some(reason));
    }
    let state = lowerer
        .call
        .take()
        .filter(|state| !state.is_empty())
        .map(|state| (state, lowerer.call_frame()));
    let Lowerer { plan, mut builder, .. } = lowerer;
    let mut installer = Installer { plan, owner, scoping };
    if let Some((state, frame)) = state {
        let (_, lookup) =
            installer.lookup(&mut builder, code, frame.with_const(BinaryOp::Sub, 8), &state);
        body.insert(0, lookup);
        installer.add_entry(&state, Expr::Register(Register::Sp), false)?;
    }
    if spot.kind == SiteKind::Entry && !code.is_inlined() {
        body.splice(0..0, installer.skip_loop_turns(code, &mut builder, Purpose::OwnLoop)?);
    }
    installer.plan.add_site(trigger, owner, scoping, builder, body);
    Ok(None)
}

fn install_return(
    mut lowerer: Lowerer<'_>,
    code: &CodeSpot,
    exits: &Exits,
    owner: u32,
    scoping: Scoping,
    body: &[Stmt],
) -> Result<Option<String>> {
    let is_seen = |exit: &Exit| exits.may_rewrite || matches!(exit, Exit::Return { .. });
    if code.binary.is_user() && !exits.all.iter().any(is_seen) {
        return Ok(Some(if exits.all.is_empty() { "the function never returns" } else { "it ends only in jumps to unknown code, whose return can't be caught without risk to this program" }.into()));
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

impl Installer<'_> {
    pub(super) fn purpose(&self, purpose: Purpose) -> u64 {
        let number = match purpose {
            Purpose::State => 0,
            Purpose::OwnLoop => 1,
            Purpose::EntryLoop => 2,
            Purpose::Arrival(function) => 3 + u64::from(function),
        };
        u64::from(self.owner) << 8 | number
    }

    pub(super) fn table(&mut self, name: &str) -> TableId {
        self.plan.table(Table {
            name: name.into(),
            key_size: 0,
            cells: 1,
            max_cells: Vec::new(),
            max_keys: MAX_CALLS,
            evicts: true,
            rotates: false,
        })
    }

    /// Fetches what the entry saved for this call. Gives the key too.
    pub(super) fn lookup(
        &mut self,
        builder: &mut HandlerBuilder,
        code: &CodeSpot,
        frame: Expr,
        state: &CallState,
    ) -> (BufferId, Stmt) {
        let (key, mut steps) = call_key(builder, code, frame, self.purpose(Purpose::State));
        steps.push(Stmt::Lookup {
            table: self.table("calls"),
            key: Some(key),
            value: Some(state.restored),
            found: state.found,
        });
        (key, Stmt::or_else(steps, vec![Stmt::Clear(key), Stmt::Set(state.found, Expr::Const(0))]))
    }

    /// The hidden site that saves a call's state at its entry.
    fn add_entry(&mut self, state: &CallState, frame: Expr, counts_misses: bool) -> Result<()> {
        let (Some(code), mut builder) = (&state.entry.code, state.entry_builder.clone()) else {
            return Ok(());
        };
        let guard = self.skip_loop_turns(code, &mut builder, Purpose::EntryLoop)?;
        let (key, mut body) = call_key(&mut builder, code, frame, self.purpose(Purpose::State));
        let table = self.table("calls");
        if counts_misses {
            // A row that is still there is a call whose return the kernel skipped without a word,
            // or one that led here by tail calls and will share this call's return.
            let found = builder.local();
            body.extend([
                Stmt::Lookup { table, key: Some(key), value: None, found },
                Stmt::when(Expr::Local(found), vec![Stmt::Count(Counter::Missed)]),
            ]);
        }
        let store = Stmt::Store { table, key: Some(key), value: state.saved, stored: None };
        let body = [guard, body, state.entry_body.clone(), vec![store]].concat();
        self.plan.add_site(code.trigger()?, self.owner, self.scoping, builder, body);
        Ok(())
    }

    /// A function whose first instruction heads a loop would fire on every turn. Hidden sites on
    /// the jumps back leave a mark, and the statements that this returns end a marked hit.
    fn skip_loop_turns(
        &mut self,
        code: &CodeSpot,
        builder: &mut HandlerBuilder,
        purpose: Purpose,
    ) -> Result<Vec<Stmt>> {
        let instructions = if code.binary.is_user() {
            code.binary.instructions(code.address())
        } else {
            Vec::new()
        };
        let (purpose, mut table) = (self.purpose(purpose), None);
        for instruction in instructions {
            let is_taken = match instruction.flow {
                Flow::Jump(target) if target == code.address() => Expr::Const(1),
                Flow::Branch { target, condition } if target == code.address() => condition.holds(),
                _ => continue,
            };
            let table = *table.insert(self.table("loops"));
            let mut builder = HandlerBuilder::default();
            let (key, mut mark) =
                call_key(&mut builder, code, Expr::Context(Context::Call), purpose);
            mark.push(Stmt::Store {
                table,
                key: Some(key),
                value: builder.buffer(8).buffer,
                stored: None,
            });
            let trigger = Trigger::Instruction(code.code_at(instruction.address)?);
            self.plan.add_site(
                trigger,
                self.owner,
                self.scoping,
                builder,
                vec![Stmt::when(is_taken, mark)],
            );
        }
        let Some(table) = table else { return Ok(Vec::new()) };
        let ((key, mut guard), is_marked) =
            (call_key(builder, code, Expr::Context(Context::Call), purpose), builder.local());
        guard.extend([
            Stmt::Delete { table, key, found: Some(is_marked) },
            Stmt::when(Expr::Local(is_marked), vec![Stmt::Return]),
        ]);
        Ok(guard)
    }
}
