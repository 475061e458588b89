//! Putting a site's handler in the plan, with the hidden sites that keep track of its calls.

use probe_common::arch::Register;
use probe_common::plan::{
    BinaryOp, BufferId, Context, Counter, Expr, HandlerBuilder, Scoping, Stmt, Table, TableId,
    Trigger,
};

use super::{PlanBuilder, returns};
use crate::error::{Error, Result};
use crate::machine::Flow;
use crate::places::{CodeSpot, Source};
use crate::site_info::SiteKind;
use crate::values::{CallState, Lowerer, call_key};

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
            return returns::install(lowerer, code, exits, owner, scoping, &body);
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
        self.plan.table(Table { evicts: true, ..Table::plain(name, 0, 1, MAX_CALLS) })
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
    pub(super) fn add_entry(
        &mut self,
        state: &CallState,
        frame: Expr,
        counts_misses: bool,
    ) -> Result<()> {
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
