//! The sites of a return whose function can end in a tail call.
//!
//! Such a call may end at an instruction that other calls pass too: another function's `ret`, or
//! the instruction after a call. So the call's row tells how far it has come, and a hit counts only
//! if that fits. For `int f(int n) { return n ? g(n) : 0; }`:
//!
//! ```text
//! entry of f ─▶ Own ─ jmp g ─▶ Jumping ─ entry of g ─▶ Arrived ─ ret of g ─▶ event
//!                │                                                             │
//!                ├─ ret of f ─▶ event ─▶ Ended ◀───────────────────────────────┘
//!                │                         └─ after the call of f ─▶ no row
//!                └─ jump to unknown code ─▶ Away ─ after the call of f ─▶ event, no row
//! ```
//!
//! Where tail calls lead back to `f`, the later calls share the return of the first. Each gets a row
//! of its own, and each exit has a copy of the handler for each such row.
//!
//! An exception or `longjmp` leaves a row behind. Each way in which another call could then reach
//! an exit with the same frame passes a hidden site first, which drops that row.

use probe_binary::arch::{Flow, Instruction, Shift};
use probe_binary::debuginfo::binary::Binary;
use probe_common::arch::Arch;
use probe_common::plan::{BinaryOp, Expr, HandlerBuilder, Space, Stmt, Width};
use probe_host::error::Result;

use super::fibers::Fibers;
use super::progress::{CallRow, Counted, Stage};
use super::unless_taken;
use crate::installer::{At, Installer};
use crate::installer::{call_at_entry, shifted};
use crate::places::{CodeSpot, Exits, Lead, Placement, Return, ReturnAddress, Route, TailCall};
use crate::spans::rows::read_clock;
use crate::values::{Span, return_address_at};

/// How many calls can share the return of an earlier one. Any more count as missed.
const MOST_INNER_CALLS: u64 = 3;

/// Ends the handler unless the condition has a value, and is true.
fn require(condition: Expr) -> Stmt {
    Stmt::or_else(vec![Stmt::when(condition.is_zero(), vec![Stmt::Return])], vec![Stmt::Return])
}

struct Sites<'a, 'b> {
    installer: &'a mut Installer<'b>,
    arch: Arch,
    exits: &'a Exits,
    span: &'a Span,
    /// Each site starts from a clone of this, which has the buffers of the user's handler and `row`.
    builder: HandlerBuilder,
    row: CallRow,
    fibers: Option<Fibers<'a>>,
    body: &'a [Stmt],
}

/// The start of a handler, which looks up the call's row, and statements to store or delete it.
struct Visit {
    builder: HandlerBuilder,
    steps: Vec<Stmt>,
    found: Expr,
    store: Stmt,
    delete: Stmt,
}

pub(super) fn install(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    exits: &Exits,
    mut span: Span,
    mut builder: HandlerBuilder,
    body: &[Stmt],
) -> Result<()> {
    let has_entry = Placement::of(code.binary, code.address()).is_ok();
    if !has_entry && exits.returns.is_empty() && exits.return_addresses.is_empty() {
        return installer.refuse("neither its entry nor any of its returns can take a probe");
    }
    let fibers = Fibers::new(code, &mut span, &mut builder);
    let saved = CallRow(span.carried.extend(&mut builder, CallRow::SIZE));
    if has_entry {
        add_entry(installer, code, exits, &mut span, saved, fibers.as_ref())?;
    }
    let (arch, row) = (installer.arch(), saved.in_buffer(span.carried.restored));
    let mut sites = Sites { installer, arch, exits, span: &span, builder, row, fibers, body };
    // Sites at one address run in this order, which is that of a call's life.
    exits.arrivals.iter().try_for_each(|(binary, start)| sites.add_arrival(binary, *start))?;
    exits.return_addresses.iter().try_for_each(|place| sites.add_return_address(place))?;
    exits.return_addresses.iter().try_for_each(|place| sites.add_detours(place))?;
    exits.tail_calls.iter().try_for_each(|jump| sites.add_tail_call(jump))?;
    exits.returns.iter().try_for_each(|exit| sites.add_return(exit))
}

fn add_entry(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    exits: &Exits,
    span: &mut Span,
    row: CallRow,
    fibers: Option<&Fibers<'_>>,
) -> Result<()> {
    let (frame, mut steps) = (call_at_entry(code), Vec::new());
    let (stage, counted) = match (exits.is_opaque, exits.has_all_callers) {
        (true, false) => (Stage::Away, Counted::Missed),
        (true, true) => (Stage::Away, Counted::Unfinished),
        (false, _) => (Stage::Own, Counted::Unfinished),
    };
    let keep_return_address = match code.route {
        // The probe is on the call instruction, so the return address is not on the stack yet.
        Route::InCaller(Instruction { flow: Flow::Call(_), len, .. }) => {
            let next = Expr::Register(installer.arch().program_counter()).plus(len.into());
            row.0.poke(CallRow::RETURN_ADDRESS, Width::W64, next)
        }
        // The entry's probe may be past the prologue.
        Route::Direct | Route::Shared { .. } if installer.arch().link_register().is_some() => {
            row.keep_return_address(return_address_at(code))
        }
        _ => row.keep_return_address(installer.arch().return_address(Space::User, frame.clone())),
    };
    steps.extend([
        keep_return_address,
        row.set(CallRow::STAGE, stage as u8),
        row.set(CallRow::HAS_ENTRY, 1),
    ]);
    steps.extend(row.count_as(counted));
    steps.extend(fibers.map(Fibers::keep_hashes));
    if exits.is_reentered() {
        steps.extend(join_outer_call(installer, code, span, row));
    }
    if let Some(fibers) = fibers {
        let is_live = |earlier| row.in_buffer(earlier).is_at(&[Stage::Ended]).is_zero();
        steps.extend(fibers.set_aside(installer, span, is_live));
    }
    installer.add_opening(span, frame, steps)
}

/// Handles an entry that an outer call reached by tail calls. Both have the same call identity, so
/// the new row is stored under its nesting level, and the handler ends before it overwrites the old.
fn join_outer_call(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    span: &mut Span,
    row: CallRow,
) -> Vec<Stmt> {
    let (table, frame) = (installer.open_spans(), call_at_entry(code));
    let (key, value, found, lookup) = installer.find_earlier_row(span, frame.clone());
    let outer = row.in_buffer(value);
    let level = outer.byte(CallRow::INNER_CALLS).plus(1);
    let (own_key, mut keep) =
        installer.other_row_key(&mut span.carried.builder, span.key, frame, level.clone());
    keep.extend([
        Stmt::Store { table, key: Some(own_key), value: span.carried.saved, stored: None },
        outer.0.poke(CallRow::INNER_CALLS, Width::W8, level.clone()),
    ]);
    let has_room = level.with_const(BinaryOp::Le { signed: false }, MOST_INNER_CALLS);
    let join = vec![
        Stmt::If { condition: has_room, then: keep, otherwise: row.count_as(Counted::Missed) },
        outer.set(CallRow::STAGE, Stage::Own as u8),
        Stmt::Store { table, key: Some(key), value, stored: None },
        Stmt::Return,
    ];
    vec![lookup, Stmt::when(found.and_then(outer.is_at(&[Stage::Reentering])), join)]
}

impl Sites<'_, '_> {
    fn visit(&mut self, frame: Expr, is_taken: &Expr) -> Visit {
        let mut builder = self.builder.clone();
        let (value, found) = (self.span.carried.restored, self.span.carried.found);
        let (key, lookup) = self.installer.find_row(self.span, &mut builder, frame);
        let table = self.installer.open_spans();
        Visit {
            builder,
            steps: [unless_taken(is_taken), read_clock(self.span), vec![lookup]].concat(),
            found: Expr::Local(found),
            store: Stmt::Store { table, key: Some(key), value, stored: None },
            delete: Stmt::Delete { table, key, found: None },
        }
    }

    fn is_live(&self, found: &Expr) -> Expr {
        found.clone().and_then(self.row.is_at(&[Stage::Ended]).is_zero())
    }

    /// In the function's own code, a hit without a live row is a call whose entry we didn't see. It
    /// gets an empty row, and `more` runs. If other functions share the code, the hit is skipped.
    fn adopt(&self, found: &Expr, more: Option<Stmt>) -> Stmt {
        if self.exits.is_shared {
            return require(self.is_live(found));
        }
        let is_unknown = self.is_live(found).is_zero();
        Stmt::when(
            is_unknown,
            [Stmt::Clear(self.span.carried.restored)].into_iter().chain(more).collect(),
        )
    }

    /// Passes only a call that has come to another function by tail calls that we saw.
    fn require_tail_called(&self, found: &Expr) -> Stmt {
        require(found.clone().and_then(self.row.is_at(&[
            Stage::Jumping,
            Stage::Arrived,
            Stage::Reentering,
        ])))
    }

    /// Subtracts the call from `unfinished` or `missed`. Its entry values stay available only if the
    /// entry's probe made the row, and the row is not another fiber's.
    fn end(&mut self, builder: &mut HandlerBuilder, frame: Expr) -> Vec<Stmt> {
        let has_entry = Stmt::Set(self.span.carried.found, self.row.byte(CallRow::HAS_ENTRY));
        let mut steps = self.row.count_as(Counted::Nowhere);
        steps.push(has_entry);
        if let Some(fibers) = &self.fibers {
            steps.push(fibers.check_registers(self.span));
            steps.push(fibers.check_stack(self.installer, self.span, builder, frame));
        }
        steps
    }

    fn add_tail_call(&mut self, jump: &TailCall) -> Result<()> {
        let frame = self.arch.call_without_frame();
        let Visit { builder, mut steps, found, store, .. } =
            self.visit(frame.clone(), &jump.is_taken);
        steps.push(match jump.is_own {
            true => self.adopt(
                &found,
                Some(self.row.keep_return_address(self.arch.return_address(Space::User, frame))),
            ),
            false => self.require_tail_called(&found),
        });
        if jump.lead != Lead::Followed && !self.exits.has_all_callers {
            steps.extend(self.row.count_as(Counted::Missed));
        }
        let stage = match jump.lead {
            _ if jump.leads_back => Stage::Reentering,
            Lead::Unknown => Stage::Away,
            Lead::Followed | Lead::ThroughGot => Stage::Jumping,
        };
        steps.extend([self.row.set(CallRow::STAGE, stage as u8), store]);
        self.installer.add_uprobe(At::instruction(jump.binary, jump.address), builder, steps)
    }

    /// The site at the entry of a tail call's target, where `Jumping` becomes `Arrived`. If no probed
    /// jump led here, this is a new call, so a row with its call identity is stale and is deleted.
    fn add_arrival(&mut self, binary: &Binary, start: u64) -> Result<()> {
        let Visit { builder, mut steps, found, store, delete } =
            self.visit(self.arch.call_without_frame(), &Expr::Const(1));
        let arrive = vec![
            Stmt::If {
                condition: self.row.byte(CallRow::HAS_ENTRY),
                then: self.row.count_as(Counted::Unfinished),
                otherwise: self.row.count_as(Counted::Nowhere),
            },
            self.row.set(CallRow::STAGE, Stage::Arrived as u8),
            store,
        ];
        steps.extend([
            // A jump through a pointer can lead here too.
            require(found.and_then(self.row.is_at(&[Stage::Away]).is_zero())),
            Stmt::If {
                condition: self.row.is_at(&[Stage::Jumping]),
                then: arrive,
                otherwise: vec![delete],
            },
        ]);
        self.installer.add_uprobe(At::entry(binary, start), builder, steps)
    }

    fn add_return(&mut self, exit: &Return) -> Result<()> {
        let (at, frame) =
            (At::instruction(exit.binary, exit.address), self.arch.call_without_frame());
        let Visit { mut builder, mut steps, found, store, delete } =
            self.visit(frame.clone(), &exit.is_taken);
        if exit.is_own {
            steps.push(self.adopt(&found, None));
        } else {
            steps.extend([
                self.require_tail_called(&found),
                require(self.row.returns_to(self.arch.return_address(Space::User, frame.clone()))),
            ]);
        }
        self.add_inner_calls(at, frame.clone(), &builder, &steps, self.body)?;
        steps.extend(self.end(&mut builder, frame));
        match self.exits.return_addresses.iter().any(|place| self.fires_without_row(place)) {
            true => steps.extend([self.row.set(CallRow::STAGE, Stage::Ended as u8), store]),
            false => steps.push(delete),
        }
        steps.extend_from_slice(self.body);
        self.installer.add_uprobe(at, builder, steps)
    }

    /// Whether a hit here with no row counts as a return, as in the child of a `fork` or for a call
    /// older than the run. If so, any hit that must not count needs an `Ended` row to suppress it.
    fn fires_without_row(&self, place: &ReturnAddress) -> bool {
        place.is_certain || self.exits.forks
    }

    fn add_return_address(&mut self, place: &ReturnAddress) -> Result<()> {
        let at = At::instruction(place.binary, place.address);
        let (frame, here) =
            (self.arch.call_from_here(), Expr::Register(self.arch.program_counter()));
        let Visit { mut builder, steps, found, delete, .. } =
            self.visit(frame.clone(), &Expr::Const(1));
        let has_ended = found.clone().and_then(self.row.is_at(&[Stage::Ended]));
        let mut checks = vec![Stmt::when(has_ended, vec![Stmt::Return])];
        if !place.is_certain {
            let is_ours =
                self.row.is_at(&[Stage::Own]).is_zero().and_then(self.row.returns_to(here.clone()));
            checks
                .push(require(found.clone().select(is_ours, Expr::Const(self.exits.forks.into()))));
        }
        // After a `ret`, the link register or the word below the stack pointer still holds this
        // address. If a jump table led here instead, it is expected to hold something else.
        let is_by_return =
            self.arch.return_address(Space::User, frame.clone()).binary(BinaryOp::Eq, here);
        checks.extend(place.has_unknown_ways_in.then(|| require(is_by_return)));
        checks.push(Stmt::when(found.is_zero(), vec![Stmt::Clear(self.span.carried.restored)]));
        let body = shifted(self.body.to_vec(), &Shift::after_return(self.arch), &mut builder);
        self.add_inner_calls(at, frame.clone(), &builder, &[&steps[..], &checks].concat(), &body)?;
        let end = self.end(&mut builder, frame);
        self.installer.add_uprobe(at, builder, [steps, vec![delete], checks, end, body].concat())
    }

    /// The sites for the calls that share a return, the latest first. `checks` look up the first
    /// call's row, pass only if that call ends here, and change no table.
    fn add_inner_calls(
        &mut self,
        at: At<'_>,
        frame: Expr,
        builder: &HandlerBuilder,
        checks: &[Stmt],
        body: &[Stmt],
    ) -> Result<()> {
        let levels = (1..=MOST_INNER_CALLS).rev().filter(|_| self.exits.is_reentered());
        for level in levels {
            let mut builder = builder.clone();
            let (table, value, found) =
                (self.installer.open_spans(), self.span.carried.restored, self.span.carried.found);
            let is_there = self
                .row
                .byte(CallRow::INNER_CALLS)
                .with_const(BinaryOp::Ge { signed: false }, level);
            let (key, mut take) = self.installer.other_row_key(
                &mut builder,
                self.span.key,
                frame.clone(),
                Expr::Const(level),
            );
            take.extend([
                Stmt::Lookup { table, key: Some(key), value: Some(value), found },
                Stmt::Delete { table, key, found: None },
            ]);
            take.extend(self.span.move_stack_pointers(&mut builder));
            let own_row = [
                require(is_there),
                Stmt::or_else(take, vec![Stmt::Return]),
                require(Expr::Local(found)),
            ];
            let end = self.end(&mut builder, frame.clone());
            self.installer.add_uprobe(at, builder, [checks, &own_row, &end, body].concat())?;
        }
        Ok(())
    }

    /// The sites on the other ways to a return address, such as a jump in the caller. The caller is
    /// running there, so a row for its callee is stale and must not be taken for a return.
    fn add_detours(&mut self, place: &ReturnAddress) -> Result<()> {
        place.detours.iter().try_for_each(|detour| {
            let mut builder = HandlerBuilder::default();
            let (key, mut steps) =
                self.installer.row_key(&mut builder, self.span.key, self.arch.call_from_here());
            let table = self.installer.open_spans();
            if self.fires_without_row(place) {
                let value = builder.buffer(self.builder.size(self.span.carried.restored)).buffer;
                let end = self.row.in_buffer(value).set(CallRow::STAGE, Stage::Ended as u8);
                steps.extend([
                    Stmt::Clear(value),
                    end,
                    Stmt::Store { table, key: Some(key), value, stored: None },
                ]);
            } else {
                steps.push(Stmt::Delete { table, key, found: None });
            }
            let body = vec![Stmt::or_else(steps, Vec::new())];
            self.installer.add_uprobe(At::instruction(place.binary, detour.address), builder, body)
        })
    }
}
