//! `--within FUNC`: whether a hit's thread is inside a call of a function.
//!
//! A thread that is inside has a row with the identity of its outermost call. The entry stores it,
//! and the return of that call deletes it, so recursion needs no count that could go wrong. The key
//! has the level of interrupts too, since an interrupt is not the work of the thread that it finds.
//!
//! An inlined copy has no call of its own. A site in its code is always inside, and each call that it
//! makes gets a row as a call of FUNC would.
//!
//! A `longjmp`, an exception or a panic leaves the call without a return. Three things notice that:
//!
//! - a hidden site wherever such a jump can land deletes the rows of the calls that it has left;
//! - a hit higher up the stack than the call is outside it;
//! - with BPF, so is any hit once the call's return address is gone from the stack.

use probe_common::Status;
use probe_common::plan::{
    BufferId, BufferRange, Context, Counter, Expr, LocalId, PlanBuilder, Scoping, Space, Stmt,
    Table, TableId, Width, Word,
};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::install_uncounted;
use super::keys::Runner;
use crate::installer::{CURRENT_CALL, call_after, call_at_entry};
use crate::places::{InlinedCall, Route, Source, Spot, landings};
use crate::values::{Lowerer, Surroundings, goroutine_stack_top};

/// The table is an LRU map, since a thread can end while it is inside.
const MAX_THREADS: u32 = 65_536;
/// Where a row has the call's place in the stack, and its return address or 0.
const PLACE: u32 = 0;
const RETURN_ADDRESS: u32 = 8;
const ROW_SIZE: u32 = 16;

pub(crate) struct Within {
    pub(crate) copies: Vec<FunctionCopy>,
    runner: Runner,
    is_user: bool,
}

pub(crate) enum FunctionCopy {
    /// With its return.
    OutOfLine(Spot),
    /// With its entry.
    Inlined(Spot, Vec<InlinedCall>),
}

impl FunctionCopy {
    pub(crate) fn spot(&self) -> &Spot {
        let (Self::OutOfLine(spot) | Self::Inlined(spot, _)) = self;
        spot
    }
}

/// The thread's row, once `steps` have run.
struct Visit {
    steps: Vec<Stmt>,
    table: TableId,
    key: BufferId,
    row: BufferRange,
    found: LocalId,
}

impl Within {
    pub(crate) fn new(copies: Vec<FunctionCopy>) -> Self {
        let spots = || copies.iter().map(FunctionCopy::spot);
        let (runner, is_user) = (Runner::at(spots()), spots().any(Spot::is_in_user_space));
        Self { copies, runner, is_user }
    }

    fn has_inlined(&self, spot: &Spot) -> bool {
        let scope_of = |spot: &Spot| spot.code.as_ref()?.scope;
        let inlined = self.copies.iter().filter(|copy| matches!(copy, FunctionCopy::Inlined(..)));
        let mut own = inlined.filter_map(|copy| Some(scope_of(copy.spot())?.instance()));
        scope_of(spot).is_some_and(|scope| own.any(|own| scope.calls().any(|it| it == own)))
    }

    fn visit(&self, lowerer: &mut Lowerer<'_>) -> Visit {
        let table = Table { evicts: true, ..Table::plain("within", 0, 1, MAX_THREADS) };
        let (table, builder) = (lowerer.plan.table(table), &mut lowerer.builder);
        let (key, row, found) =
            (builder.buffer(Runner::SIZE + 8), builder.buffer(ROW_SIZE), builder.local());
        let level = match lowerer.spot.is_in_user_space() {
            true => Expr::Const(0),
            false => Expr::Context(Context::InterruptLevel),
        };
        let mut find = self.runner.fill(lowerer, key);
        find.push(Stmt::Lookup { table, key: Some(key.buffer), value: Some(row.buffer), found });
        let steps = vec![
            Stmt::Clear(key.buffer),
            key.poke(Runner::SIZE, Width::W64, level),
            // A kernel probe also meets threads that run no Go.
            Stmt::or_else(find, vec![found.set(0)]),
        ];
        Visit { steps, table, key: key.buffer, row, found }
    }

    /// A kernel probe sees another stack than a program's, and so does the C code of a Go program.
    fn shares_stack_with(&self, spot: &Spot) -> bool {
        let is_go = |runner| matches!(runner, Runner::Goroutine(_));
        spot.is_in_user_space() && is_go(self.runner) == is_go(Runner::at([spot].into_iter()))
    }

    /// A stack address as a number that is lower for deeper calls. A goroutine's stack moves as it
    /// grows, so there it counts from the top.
    fn place(&self, lowerer: &mut Lowerer<'_>, address: Expr) -> Expr {
        let Runner::Goroutine(program) = self.runner else { return address };
        address - goroutine_stack_top(&lowerer.running_goroutine(program).0)
    }

    /// The steps that clear `found` if the call's return address is gone from the stack, and run
    /// `if_unreadable` if that can't be read.
    fn check_stack(
        &self,
        lowerer: &mut Lowerer<'_>,
        visit: &Visit,
        if_unreadable: Stmt,
    ) -> Vec<Stmt> {
        let is_on_stack = self.is_user && lowerer.arch().link_register().is_none();
        if !is_on_stack || matches!(self.runner, Runner::Goroutine(_)) {
            return Vec::new();
        }
        let (saved, status) = (visit.row.peek(RETURN_ADDRESS, Width::W64), lowerer.builder.local());
        let present = lowerer.arch().return_address(Space::User, visit.row.peek(PLACE, Width::W64));
        let check = Stmt::Try {
            what: Stmt::OPTIONAL.to_owned(),
            body: vec![visit.found.set(present.equals(&saved))],
            status: Some(status),
            absent: vec![Stmt::when(
                status.equals(u64::from(Status::Fault.code())),
                vec![if_unreadable],
            )],
        };
        vec![Stmt::when(Expr::from(visit.found).and_then(saved), vec![check])]
    }

    /// The step that ends a handler unless its hit is inside, if it can be outside.
    pub(crate) fn check(&self, lowerer: &mut Lowerer<'_>) -> Result<Option<Stmt>> {
        let spot = lowerer.spot;
        if self.has_inlined(spot) {
            return Ok(None);
        }
        if spot.is_in_user_space() && !self.is_user {
            return Err(Error::request(
                "a program's code never runs within a function of the kernel",
            )
            .hint("give the kernel's point as POINT, and the program's function to --within"));
        }
        let visit = self.visit(lowerer);
        let (mut body, found) = (visit.steps.clone(), visit.found);
        if self.shares_stack_with(spot) {
            let stack_pointer = Expr::Register(lowerer.arch().stack_pointer());
            let is_deeper =
                self.place(lowerer, stack_pointer).at_most(visit.row.peek(PLACE, Width::W64));
            body.push(found.set(Expr::from(found).and_then(is_deeper)));
        }
        body.extend(self.check_stack(lowerer, &visit, Stmt::fail(Status::Fault)));
        body.push(Stmt::when(found.equals(0), vec![Stmt::Return]));
        let absent = vec![Stmt::Count(Counter::Undecided), Stmt::Return];
        Ok(Some(Stmt::Try { what: "--within".to_owned(), body, status: None, absent }))
    }

    /// Adds the sites of a copy that must run before any other at their instruction. Gives the
    /// reason if one is refused.
    pub(crate) fn add_first(
        &self,
        around: Surroundings<'_>,
        plan: &mut PlanBuilder,
        copy: &FunctionCopy,
        owner: u32,
    ) -> Result<Option<String>> {
        let (arch, always) = (plan.arch(), Expr::Const(1));
        match copy {
            FunctionCopy::OutOfLine(exit) => {
                let Some(code) = &exit.code else { return Ok(None) };
                // The kernel's return probe replaces the return address, and a caller has yet to push it.
                // With a link register, it has no fixed place on the stack.
                let has_address = matches!(exit.source, Source::Return(Some(_)))
                    && arch.link_register().is_none()
                    && !matches!(code.route, Route::InCaller(_));
                let entry = exit.entry();
                self.add_way_in(
                    Lowerer::new(around, &entry, plan),
                    always,
                    (call_at_entry(code), has_address),
                    owner,
                )
            }
            FunctionCopy::Inlined(_, calls) => {
                let mut refusal = None;
                // One call's end can be the next one's start.
                let ends = calls.iter().filter_map(|call| call.end.as_ref());
                for end in ends.filter(|end| end.kind != SiteKind::Return) {
                    refusal = refusal.or(self.add_way_out(
                        Lowerer::new(around, end, plan),
                        arch.call_from_here(),
                        owner,
                    )?);
                }
                for call in calls {
                    let (lowerer, identity) =
                        (Lowerer::new(around, &call.start, plan), call_after(arch, &call.branch));
                    refusal = refusal.or(self.add_way_in(
                        lowerer,
                        call.is_taken(),
                        (identity, false),
                        owner,
                    )?);
                }
                Ok(refusal)
            }
        }
    }

    /// The same for its returns, which must run after any other site.
    pub(crate) fn add_last(
        &self,
        around: Surroundings<'_>,
        plan: &mut PlanBuilder,
        copy: &FunctionCopy,
        owner: u32,
    ) -> Result<Option<String>> {
        let exit = match copy {
            FunctionCopy::OutOfLine(exit) => Some(exit),
            FunctionCopy::Inlined(_, calls) => calls
                .iter()
                .filter_map(|call| call.end.as_ref())
                .find(|end| end.kind == SiteKind::Return),
        };
        exit.map_or(Ok(None), |exit| {
            self.add_way_out(Lowerer::new(around, exit, plan), CURRENT_CALL, owner)
        })
    }

    /// Adds a site at which a call with this identity begins, if `is_taken`. With `has_address`, its
    /// return address is on the stack, and stays there.
    fn add_way_in(
        &self,
        mut lowerer: Lowerer<'_>,
        is_taken: Expr,
        (call, has_address): (Expr, bool),
        owner: u32,
    ) -> Result<Option<String>> {
        let visit = self.visit(&mut lowerer);
        let Visit { table, key, row, found, .. } = visit;
        let mut body = visit.steps.clone();
        let place = self.place(&mut lowerer, call.clone());
        let place = lowerer.builder.keep(place, &mut body);
        let is_nested = (&place).below(row.peek(PLACE, Width::W64));
        body.push(found.set(Expr::from(found).and_then(is_nested)));
        body.extend(self.check_stack(&mut lowerer, &visit, found.set(0)));
        let mut store = vec![Stmt::Clear(row.buffer), row.poke(PLACE, Width::W64, place)];
        if has_address {
            let address = lowerer.arch().return_address(Space::User, call);
            let (what, body) =
                (Stmt::OPTIONAL.to_owned(), vec![row.poke(RETURN_ADDRESS, Width::W64, address)]);
            store.push(Stmt::Try { what, body, status: None, absent: Vec::new() });
        }
        store.push(Stmt::Store { table, key: Some(key), value: row.buffer, stored: None });
        body.push(Stmt::when(found.equals(0), store));
        let body = vec![Stmt::or_else(vec![Stmt::when(is_taken, body)], Vec::new())];
        install_uncounted(lowerer, owner, Scoping::Scoped, body)
    }

    /// Adds the hidden sites where a thread lands after it has left calls without a return.
    pub(crate) fn add_landings(
        &self,
        around: Surroundings<'_>,
        plan: &mut PlanBuilder,
        owner: u32,
    ) -> Result<()> {
        let code =
            self.copies.first().and_then(|copy| copy.spot().code.as_ref()).filter(|_| self.is_user);
        for (spot, call) in code.into_iter().flat_map(|code| landings(code.binary, around.targets))
        {
            if self.shares_stack_with(&spot) {
                self.add_way_out(Lowerer::new(around, &spot, plan), call, owner)?;
            }
        }
        Ok(())
    }

    /// Adds a site at which the call with this identity is over, and with it any deeper one.
    fn add_way_out(
        &self,
        mut lowerer: Lowerer<'_>,
        call: Expr,
        owner: u32,
    ) -> Result<Option<String>> {
        let Visit { mut steps, table, key, row, found } = self.visit(&mut lowerer);
        let is_over = row.peek(PLACE, Width::W64).at_most(self.place(&mut lowerer, call));
        let delete = vec![Stmt::Delete { table, key, found: None }];
        steps.push(Stmt::when(Expr::from(found).and_then(is_over), delete));
        install_uncounted(lowerer, owner, Scoping::Scoped, vec![Stmt::or_else(steps, Vec::new())])
    }
}
