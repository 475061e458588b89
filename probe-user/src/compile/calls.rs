//! Putting a site's handler in the plan, with the hidden sites that keep track of its calls.

use probe_common::arch::Register;
use probe_common::plan::{Context, Expr, HandlerBuilder, Scoping, Stmt, Table, TableId, Trigger};

use super::PlanBuilder;
use crate::error::{Error, Result};
use crate::machine::{self, Flow};
use crate::places::CodeSpot;
use crate::site_info::SiteKind;
use crate::values::{CallState, Lowerer, call_key};

/// How many calls may be under way. Beyond that the oldest lose their entry values.
const MAX_CALLS: u32 = 16_384;

/// What a row of the calls' tables is for. With the site's id, it makes the row's key unique.
#[derive(Clone, Copy)]
enum Purpose {
    State,
    OwnLoop,
    EntryLoop,
}

/// Adds the sites of one visible site to the plan.
struct Installer<'a> {
    plan: &'a mut PlanBuilder,
    owner: u32,
}

/// Returns why the site can't be probed, if that is known beforehand.
pub(super) fn install(
    lowerer: Lowerer<'_>,
    owner: u32,
    mut body: Vec<Stmt>,
) -> Result<Option<String>> {
    let frame = lowerer.call_frame();
    let Lowerer { spot, plan, mut builder, call, .. } = lowerer;
    let mut installer = Installer { plan, owner };
    let code =
        spot.code.as_ref().ok_or_else(|| Error::request("this point is no place in code"))?;
    if let Some(reason) = hazard(code) {
        return Ok(Some(reason));
    }
    if let Some(state) = call.filter(|state| !state.is_empty()) {
        let (key, mut lookup) = call_key(
            &mut builder,
            code,
            frame.with_const(probe_common::plan::BinaryOp::Sub, 8),
            installer.purpose(Purpose::State),
        );
        lookup.push(Stmt::Lookup {
            table: installer.table("calls"),
            key: Some(key),
            value: Some(state.restored),
            found: state.found,
        });
        body.insert(0, Stmt::or_else(lookup, vec![Stmt::Set(state.found, Expr::Const(0))]));
        installer.add_entry(state, Expr::Register(Register::Sp))?;
    }
    if spot.kind == SiteKind::Entry && !code.is_inlined() {
        body.splice(0..0, installer.skip_loop_turns(code, &mut builder, Purpose::OwnLoop)?);
    }
    installer.add(code, builder, body)?;
    Ok(None)
}

/// Kernels that can't decode vector instructions may take one for a jump, and emulate that.
fn hazard(code: &CodeSpot) -> Option<String> {
    let start = code
        .binary
        .code(&(code.address()..code.address().saturating_add(4)))
        .filter(|_| code.binary.is_user())?;
    machine::is_vector_encoded(start).then(|| {
        "uprobes can't step over an AVX instruction; probe the one before or after it".to_owned()
    })
}

impl Installer<'_> {
    fn purpose(&self, purpose: Purpose) -> u64 {
        u64::from(self.owner) << 8 | purpose as u64
    }

    fn table(&mut self, name: &str) -> TableId {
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

    fn add(&mut self, code: &CodeSpot, builder: HandlerBuilder, body: Vec<Stmt>) -> Result<()> {
        let place = code.code_at(code.address())?;
        let trigger = if code.is_first_instruction() {
            Trigger::Entry(place)
        } else {
            Trigger::Instruction(place)
        };
        self.plan.add_site(trigger, self.owner, Scoping::Scoped, builder, body);
        Ok(())
    }

    /// The hidden site that saves a call's state at its entry.
    fn add_entry(&mut self, state: CallState, frame: Expr) -> Result<()> {
        let CallState { entry, entry_builder: mut builder, entry_body, saved, .. } = state;
        let Some(code) = &entry.code else { return Ok(()) };
        let guard = self.skip_loop_turns(code, &mut builder, Purpose::EntryLoop)?;
        let (key, fill_key) = call_key(&mut builder, code, frame, self.purpose(Purpose::State));
        let store =
            Stmt::Store { table: self.table("calls"), key: Some(key), value: saved, stored: None };
        self.add(code, builder, [guard, fill_key, entry_body, vec![store]].concat())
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
                Scoping::Scoped,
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
