//! Carrying values from a function's entry to a later site of the same call.

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::location::Location;
use probe_common::Status;
use probe_common::arch::Register;
use probe_common::plan::{
    BinaryOp, BufferId, Context, Expr, HandlerBuilder, LocalId, Space, Span, Stmt, Width,
};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result, with_article};

use super::copying::{copy_into, guarded, possible_absences};
use super::{Lowerer, Operand};
use crate::places::{CodeSpot, Placement, Source, Spot};

/// The most that one call may carry.
const MAX_SIZE: u32 = 2048;

/// The hidden handler at the entry, and this site's view of what it saved.
pub struct CallState {
    pub entry: Spot,
    pub(crate) entry_builder: HandlerBuilder,
    /// Fills `saved`.
    pub(crate) entry_body: Vec<Stmt>,
    pub saved: BufferId,
    /// This site's copy of `saved`, valid if `found` is set.
    pub(crate) restored: BufferId,
    pub found: LocalId,
    /// Holds the time of the hit, if that is needed.
    pub now: Option<LocalId>,
    carried: Vec<(String, Operand)>,
}

impl Lowerer<'_> {
    pub(crate) fn call_state(&mut self) -> Result<&mut CallState> {
        let state = match self.call.take() {
            Some(state) => state,
            None => {
                let code = match self.spot.kind {
                    SiteKind::Return => self.code().cloned(),
                    _ => self.code().and_then(CodeSpot::function_start).filter(|start| {
                        !start.binary.is_go_at(start.address())
                            && Placement::of(start.binary, start.address()).is_ok()
                    }),
                };
                let code = Some(code.ok_or_else(|| {
                    Error::request("this site has no function entry to take the value from")
                })?);
                let mut entry_builder = HandlerBuilder::default();
                let (saved, restored, found) = (
                    entry_builder.buffer(0).buffer,
                    self.builder.buffer(0).buffer,
                    self.builder.local(),
                );
                let entry = Spot {
                    probe: self.spot.probe.clone(),
                    kind: SiteKind::Entry,
                    source: Source::Instruction,
                    code,
                };
                CallState {
                    entry,
                    entry_builder,
                    entry_body: Vec::new(),
                    saved,
                    restored,
                    found,
                    now: None,
                    carried: Vec::new(),
                }
            }
        };
        Ok(self.call.insert(state))
    }

    /// A value as it was when the function was entered. `name` tells it from the others that are saved.
    pub(crate) fn at_entry(
        &mut self,
        name: &str,
        lower: impl FnOnce(&mut Lowerer<'_>) -> Result<Operand>,
    ) -> Result<Operand> {
        let state = self.call_state()?;
        if let Some((_, known)) = state.carried.iter().find(|(other, _)| other == name) {
            return Ok(known.clone());
        }
        let (spot, builder) = (state.entry.clone(), std::mem::take(&mut state.entry_builder));
        let mut entry = Lowerer { builder, ..Lowerer::new(self.around, &spot, self.plan) };
        let operand = lower(&mut entry);
        let (builder, expansions) = (entry.builder, entry.expansions);
        self.expansions.extend(expansions);
        let state = self.call_state()?;
        state.entry_builder = builder;
        let carried = state.carry(name, operand?)?;
        state.carried.push((name.to_owned(), carried.clone()));
        let (restored, size) = (state.restored, state.entry_builder.size(state.saved));
        self.builder.extend(restored, size - self.builder.size(restored), 1);
        Ok(carried)
    }
}

impl CallState {
    /// Adds room to the row that the entry saves, and to its copy in the handler of `builder`.
    pub(crate) fn extend_row(&mut self, builder: &mut HandlerBuilder, size: u32) -> Span {
        let room = self.entry_builder.extend(self.saved, size, 8);
        let growth = self.entry_builder.size(self.saved) - builder.size(self.restored);
        builder.extend(self.restored, growth, 1);
        room
    }

    fn carry(&mut self, name: &str, operand: Operand) -> Result<Operand> {
        if matches!(operand.location, Location::Constant(_) | Location::Word(Expr::Const(_)))
            || operand.location.absence().is_some()
        {
            return Ok(operand);
        }
        let room = MAX_SIZE.saturating_sub(self.entry_builder.size(self.saved));
        let size = operand
            .ty
            .size()
            .filter(|size| *size <= room.into() && !matches!(operand.form, super::Form::Slice(_)));
        let size = size.ok_or_else(|| {
            Error::request(format!("{} can't be kept from the entry: a call carries {MAX_SIZE} bytes of known size at most", with_article(&operand.ty))).hint("keep only the members that you need")
        })?;
        let span = self.entry_builder.extend(self.saved, size as u32, 8);
        let status = self.entry_builder.extend(self.saved, 1, 1);
        let copy = copy_into(&operand.location, span);
        let restored = |span| Span { buffer: self.restored, ..span };
        let mut checks =
            vec![Stmt::when(Expr::Local(self.found).is_zero(), vec![Stmt::fail(Status::NoEntry)])];
        checks.extend(possible_absences(&copy).into_iter().map(|absence| {
            Stmt::when(
                restored(status).peek(0, Width::W8).with_const(BinaryOp::Eq, absence.code().into()),
                vec![Stmt::fail(absence)],
            )
        }));
        let location = Location::Buffer(restored(span), checks);
        self.entry_body.push(guarded(&mut self.entry_builder, name, copy, status));
        Ok(Operand { location, ..operand })
    }

    /// Nothing depends on the entry.
    pub fn is_empty(&self) -> bool {
        self.entry_body.is_empty()
    }
}

/// What tells a function's calls apart. All the sites that share a key must use the same.
#[derive(Clone, Copy)]
pub enum Caller {
    Kernel,
    Native,
    /// Go's register convention keeps the goroutine in r14.
    Goroutine,
    /// With ABI0, r14 is free, and the goroutine is in the word below the thread pointer.
    GoroutineInTls,
}

impl CodeSpot {
    pub fn caller(&self) -> Caller {
        Caller::at(self.binary, self.address())
    }
}

impl Caller {
    pub fn at(binary: &Binary, address: u64) -> Self {
        match () {
            () if !binary.is_user() => Self::Kernel,
            () if !binary.is_go_at(address) => Self::Native,
            () if binary.is_go_abi0_at(address) => Self::GoroutineInTls,
            () => Self::Goroutine,
        }
    }
}

/// Fills a key that names one call for a `purpose` of 32 bits. `frame` is the stack pointer that it began with.
pub(crate) fn call_key(
    builder: &mut HandlerBuilder,
    caller: Caller,
    frame: Expr,
    purpose: Expr,
) -> (BufferId, Vec<Stmt>) {
    let key = builder.buffer(24);
    let owner = |value| key.poke(0, Width::W64, value);
    let (thread, pid) = (Expr::Context(Context::Thread), Expr::Context(Context::Pid));
    // A fiber or a goroutine can move between the threads of its process.
    let process = Stmt::or_else(vec![owner(pid)], vec![owner(thread.clone())]);
    let goroutine = match caller {
        Caller::Kernel | Caller::Native => None,
        Caller::Goroutine => Some(Expr::Register(Register::R14)),
        Caller::GoroutineInTls => {
            let slot = Expr::Context(Context::ThreadPointer).with_const(BinaryOp::Sub, 8);
            Some(Expr::load(Space::User, Width::W64, slot))
        }
    };
    let (owner, frame, purpose) = if let Some(goroutine) = goroutine {
        // A goroutine's stack moves too, so its calls go by their depth. Its record has the stack's top.
        let top = Expr::load(Space::User, Width::W64, goroutine.clone().plus(8));
        let depth = top.binary(BinaryOp::Sub, frame).with_const(BinaryOp::Shl, 32);
        (process, goroutine, purpose.binary(BinaryOp::Or, depth))
    } else {
        (if matches!(caller, Caller::Kernel) { owner(thread) } else { process }, frame, purpose)
    };
    (key.buffer, vec![owner, key.poke(8, Width::W64, frame), key.poke(16, Width::W64, purpose)])
}
