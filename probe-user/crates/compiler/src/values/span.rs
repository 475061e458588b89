//! A span: the time from a hit that opens it to one that closes it, and the values carried between.
//!
//! A call is the span from a function's entry to its return. This file lowers what a span carries;
//! The folder `spans` makes the sites that open and close it.

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::location::Location;
use probe_common::Status;
use probe_common::arch::Arch;
use probe_common::plan::{
    BinaryOp, BufferId, BufferRange, Context, Expr, HandlerBuilder, LocalId, Space, Stmt, Width,
};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result, with_article};

use super::copying::{copy_into, guarded, possible_absences};
use super::go_stack::StackPointers;
use super::{Form, Lowerer, Operand};
use crate::places::{CodeSpot, Placement, Source, Spot};

/// The most bytes that one span may carry.
pub(super) const MAX_CARRIED: u32 = 8192;

pub(crate) struct Span {
    /// A hidden site here stores a row for each span.
    pub(crate) open: Spot,
    /// The site that the user sees, which looks the row up.
    pub(crate) close: Spot,
    pub(crate) key: SpanKey,
    pub(crate) carried: Carried,
    /// The closing handler reads the clock into this local, if it needs the span's duration.
    pub(crate) now: Option<LocalId>,
    /// The same for the thread's CPU clock, with the step that reads it.
    pub(crate) cpu_clock: Option<(LocalId, Stmt)>,
}

/// A span's row, as the two handlers see it.
pub(crate) struct Carried {
    /// It has the locals and buffers of the opening handler.
    pub(crate) builder: HandlerBuilder,
    /// The steps of the opening handler that fill `saved`.
    pub(crate) saving: Vec<Stmt>,
    pub(crate) saved: BufferId,
    /// The closing handler's copy of `saved`. It is valid where `found` is set.
    pub(crate) restored: BufferId,
    pub(crate) found: LocalId,
    /// Each value in `restored`, under what tells it from the others.
    values: Vec<(String, Operand)>,
    /// The parts of `restored` that `entry()` asked for, with all that their library types hold.
    pub(super) wanted_whole: Vec<BufferRange>,
    /// For a Go call, the pointers in `restored`, if it has any.
    pub(super) stack_pointers: Option<StackPointers>,
}

/// What pairs a closing hit with its opening one.
#[derive(Clone, Copy)]
pub(crate) enum SpanKey {
    Thread,
    /// The thread and the call's identity.
    KernelCall,
    /// The process and the call's identity, since a fiber can move between threads.
    UserCall,
    /// The goroutine and the call's depth in its stack, since that stack moves as it grows.
    GoCall {
        is_abi0: bool,
    },
}

impl Span {
    /// `closing` is the builder of the handler at `close`.
    pub(crate) fn new(open: Spot, close: Spot, key: SpanKey, closing: &mut HandlerBuilder) -> Self {
        let mut builder = HandlerBuilder::default();
        let saved = builder.buffer(0).buffer;
        let (restored, found) = (closing.buffer(0).buffer, closing.local());
        let carried = Carried {
            builder,
            saving: Vec::new(),
            saved,
            restored,
            found,
            values: Vec::new(),
            wanted_whole: Vec::new(),
            stack_pointers: None,
        };
        Self { open, close, key, carried, now: None, cpu_clock: None }
    }

    /// The call that a site is in, or returns from.
    fn of_call(site: &Spot, closing: &mut HandlerBuilder) -> Result<Self> {
        if matches!(site.source, Source::Syscall(_)) {
            let open = Spot { kind: SiteKind::Entry, ..site.clone() };
            return Ok(Self::new(open, site.clone(), SpanKey::Thread, closing));
        }
        let entry = match site.kind {
            SiteKind::Return => site.code.clone(),
            _ => site.code.as_ref().and_then(CodeSpot::function_start).filter(|start| {
                !start.binary.is_go_at(start.address())
                    && Placement::of(start.binary, start.address()).is_ok()
            }),
        };
        let entry = entry.ok_or_else(|| {
            Error::request("this site has no function entry to take the value from")
        })?;
        let key = SpanKey::of_calls(entry.binary, entry.address());
        let (probe, code) = (site.probe.clone(), Some(entry));
        let open =
            Spot { probe, label: None, kind: SiteKind::Entry, source: Source::Instruction, code };
        Ok(Self::new(open, site.clone(), key, closing))
    }
}

impl Lowerer<'_> {
    /// Unless the site was given another span, it is the site's call.
    pub(crate) fn span(&mut self) -> Result<&mut Span> {
        let span = match self.span.take() {
            Some(span) => span,
            None => Span::of_call(self.spot, &mut self.builder)?,
        };
        Ok(self.span.insert(span))
    }

    /// A value as it was where the span opened. `name` tells it from the others that are carried.
    pub(crate) fn at_entry(
        &mut self,
        name: &str,
        lower: impl FnOnce(&mut Lowerer<'_>) -> Result<Operand>,
    ) -> Result<Operand> {
        let span = self.span()?;
        if let Some((_, known)) = span.carried.values.iter().find(|(other, _)| other == name) {
            return Ok(known.clone());
        }
        let value = self.carry_from_entry(name, lower)?;
        self.span()?.carried.values.push((name.to_owned(), value.clone()));
        Ok(value)
    }

    /// Carries one more value from where the span opened. `what` labels it in listings and refusals.
    pub(crate) fn carry_from_entry(
        &mut self,
        what: &str,
        lower: impl FnOnce(&mut Lowerer<'_>) -> Result<Operand>,
    ) -> Result<Operand> {
        let span = self.span()?;
        let (open, builder) = (span.open.clone(), std::mem::take(&mut span.carried.builder));
        let mut opening = Lowerer { builder, ..Lowerer::new(self.around, &open, self.plan) };
        let operand = lower(&mut opening);
        let (builder, expansions) = (opening.builder, opening.expansions);
        self.expansions.extend(expansions);
        let carried = &mut self.span()?.carried;
        carried.builder = builder;
        let value = carried.add(what, operand?)?;
        let (restored, size) = (carried.restored, carried.size());
        self.builder.extend(restored, size - self.builder.size(restored), 1);
        self.follow_go_stack(&value, false);
        Ok(value)
    }
}

impl Carried {
    pub(crate) fn is_empty(&self) -> bool {
        self.saving.is_empty()
    }

    pub(crate) fn size(&self) -> u32 {
        self.builder.size(self.saved)
    }

    /// Where the opening handler has these bytes of the closing one's, and whether they are among
    /// [`Self::wanted_whole`].
    pub(super) fn source_of(&self, copy: BufferRange) -> Option<(BufferRange, bool)> {
        let holds_it = |it: &BufferRange| copy.offset.wrapping_sub(it.offset) < it.len;
        let source = BufferRange { buffer: self.saved, ..copy };
        (copy.buffer == self.restored).then(|| (source, self.wanted_whole.iter().any(holds_it)))
    }

    /// Adds room to the saved row, and to its copy in the `closing` handler.
    pub(crate) fn extend(&mut self, closing: &mut HandlerBuilder, size: u32) -> BufferRange {
        let room = self.builder.extend(self.saved, size, 8);
        closing.extend(self.restored, self.size() - closing.size(self.restored), 1);
        room
    }

    /// Saves a value with its status, and gives it as the closing handler reads it.
    fn add(&mut self, name: &str, operand: Operand) -> Result<Operand> {
        if matches!(operand.location, Location::Constant(_) | Location::Word(Expr::Const(_)))
            || operand.location.absence().is_some()
        {
            return Ok(operand);
        }
        let room = MAX_CARRIED.saturating_sub(self.size());
        let fits = |size: &u64| *size <= room.into() && !matches!(operand.form, Form::Slice(_));
        let size = operand.ty.size().filter(fits).ok_or_else(|| {
            Error::request(format!(
                "{} can't be kept from the entry: a call carries {MAX_CARRIED} bytes of known size at most",
                with_article(&operand.ty)
            ))
            .hint("keep only the members that you need")
        })?;
        let bytes = self.builder.extend(self.saved, size as u32, 8);
        let status = self.builder.extend(self.saved, 1, 1);
        let copy = copy_into(&operand.location, bytes);
        let restored = |range| BufferRange { buffer: self.restored, ..range };
        let mut checks =
            vec![Stmt::when(Expr::Local(self.found).is_zero(), vec![Stmt::fail(Status::NoEntry)])];
        checks.extend(possible_absences(&copy).into_iter().map(|absence| {
            Stmt::when(
                restored(status).peek(0, Width::W8).with_const(BinaryOp::Eq, absence.code().into()),
                vec![Stmt::fail(absence)],
            )
        }));
        let location = Location::Buffer(restored(bytes), checks);
        self.saving.push(guarded(&mut self.builder, name, copy, status));
        Ok(Operand { location, ..operand })
    }
}

impl SpanKey {
    /// The key of the calls of the function at an address.
    pub(crate) fn of_calls(binary: &Binary, address: u64) -> Self {
        match () {
            () if !binary.is_user() => Self::KernelCall,
            () if !binary.is_go_at(address) => Self::UserCall,
            () => Self::GoCall { is_abi0: binary.is_go_abi0_at(address) },
        }
    }

    /// A new buffer, and the steps that fill it with three words: whose span it is, which of
    /// theirs, and a `purpose` of 32 bits that keeps the sites that share a table apart.
    /// `call` is the call's identity, which a key by thread ignores.
    pub(crate) fn fill(
        self,
        builder: &mut HandlerBuilder,
        arch: Arch,
        call: Expr,
        purpose: Expr,
    ) -> (BufferId, Vec<Stmt>) {
        let key = builder.buffer(24);
        let owner = |context| key.poke(0, Width::W64, Expr::Context(context));
        let process = Stmt::or_else(vec![owner(Context::Pid)], vec![owner(Context::Thread)]);
        let (owner, which, purpose) = match self {
            Self::Thread => (owner(Context::Thread), Expr::Const(0), purpose),
            Self::KernelCall => (owner(Context::Thread), call, purpose),
            Self::UserCall => (process, call, purpose),
            Self::GoCall { is_abi0 } => {
                let goroutine = arch.goroutine(is_abi0);
                let top = goroutine_stack_top(&goroutine);
                let depth = top.binary(BinaryOp::Sub, call).with_const(BinaryOp::Shl, 32);
                (process, goroutine, purpose.binary(BinaryOp::Or, depth))
            }
        };
        (key.buffer, vec![owner, key.poke(8, Width::W64, which), key.poke(16, Width::W64, purpose)])
    }
}

/// `runtime.g` starts with the bottom and the top of the goroutine's stack.
pub(super) fn goroutine_stack_bottom(goroutine: &Expr) -> Expr {
    Expr::load(Space::User, Width::W64, goroutine.clone())
}

pub(crate) fn goroutine_stack_top(goroutine: &Expr) -> Expr {
    Expr::load(Space::User, Width::W64, goroutine + 8)
}
