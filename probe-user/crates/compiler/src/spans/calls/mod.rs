//! The span of a call, which `%return` closes.
//!
//! A kernel function is closed by the kernel's return probe. A program's function is closed at each
//! of its return instructions, and `tail_calls` follows one that leaves by a jump. With
//! `--return-probes kernel`, a uretprobe closes it instead.

mod fibers;
mod progress;
mod tail_calls;

use probe_binary::arch::Shift;
use probe_common::plan::{Counter, Expr, Fold, HandlerBuilder, Stmt, Update, Width};
use probe_host::error::{Error, Result};

use self::fibers::Fibers;
use super::add_both_ends;
use super::rows::read_clock;
use crate::installer::{At, CURRENT_CALL, Installer, call_at_entry, shifted};
use crate::places::{CodeSpot, Exits, Placement, Source, hazard_at};
use crate::values::{Span, SpanKey};

const MAX_THREADS: u32 = 16_384;

pub(super) fn install(
    installer: &mut Installer<'_>,
    span: Span,
    builder: HandlerBuilder,
    body: Vec<Stmt>,
) -> Result<()> {
    let close = span.close.clone();
    let (Source::Return(exits), Some(code)) = (&close.source, &close.code) else {
        return Err(Error::request("only a function has a return"));
    };
    match exits {
        Some(exits) => by_exits(installer, code, exits, span, builder, body),
        None if code.binary.is_user() => by_uretprobe(installer, code, span, builder, body),
        None if span.carried.is_empty() => by_depth(installer, &span, builder, body),
        None => add_both_ends(installer, &span, [call_at_entry(code), CURRENT_CALL], builder, body),
    }
}

fn by_exits(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    exits: &Exits,
    mut span: Span,
    mut builder: HandlerBuilder,
    body: Vec<Stmt>,
) -> Result<()> {
    let entry = Placement::of(code.binary, code.address());
    match &entry {
        Err(reason) if exits.is_shared => {
            return installer.refuse(format!(
                "other functions share its returns, and its entry takes no probe: {reason}"
            ));
        }
        _ if exits.has_tail_calls() => {
            return tail_calls::install(installer, code, exits, span, builder, &body);
        }
        _ if exits.returns.is_empty() => return installer.refuse("the function never returns"),
        _ => {}
    }
    let fibers = Fibers::new(code, &mut span, &mut builder);
    // If the entry can't be probed, each return still fires, but its entry values are absent.
    if entry.is_ok() {
        open(installer, code, &mut span, fibers.as_ref())?;
    }
    let call = installer.arch().call_without_frame();
    let mut closing = close(installer, &span, &mut builder, fibers.as_ref(), call);
    let is_another_functions = Expr::Local(span.carried.found).is_zero();
    closing.extend(exits.is_shared.then(|| Stmt::when(is_another_functions, vec![Stmt::Return])));
    exits.returns.iter().try_for_each(|exit| {
        let steps = [unless_taken(&exit.is_taken), closing.clone(), body.clone()].concat();
        installer.add_uprobe(At::instruction(exit.binary, exit.address), builder.clone(), steps)
    })
}

fn by_uretprobe(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    mut span: Span,
    mut builder: HandlerBuilder,
    body: Vec<Stmt>,
) -> Result<()> {
    if let Some(hazard) = hazard_at(code.binary, code.function_address()) {
        return installer.refuse(format!(
            "{hazard}; the kernel's return probe can't move, so leave out --return-probes"
        ));
    }
    let fibers = Fibers::new(code, &mut span, &mut builder);
    open(installer, code, &mut span, fibers.as_ref())?;
    // A uretprobe fires once the function has returned, and the handler is written for just before.
    let call = installer.arch().call_from_here();
    let closing = close(installer, &span, &mut builder, fibers.as_ref(), call);
    let body = shifted(body, &Shift::after_return(installer.arch()), &mut builder);
    installer.add_at(&span.close, builder, [closing, body].concat())
}

/// For a kernel function with no entry values to carry, a count of open calls per thread is enough.
/// That needs no call identity, which a kprobe multi-link can't supply.
fn by_depth(
    installer: &mut Installer<'_>,
    span: &Span,
    mut builder: HandlerBuilder,
    body: Vec<Stmt>,
) -> Result<()> {
    let table = installer.lru_table("depths", MAX_THREADS);
    let add = |key, amount: i64| {
        let value = Expr::Const(amount.cast_unsigned());
        let updates = vec![Update { cell: Expr::Const(0), fold: Fold::Add, value }];
        Stmt::Accumulate { table, key: Some(key), updates }
    };
    let mut entry_builder = HandlerBuilder::default();
    let (key, mut entry) = installer.row_key(&mut entry_builder, SpanKey::Thread, CURRENT_CALL);
    entry.extend([add(key, 1), Stmt::Count(Counter::Unfinished)]);
    installer.add_at(&span.open, entry_builder, entry)?;

    let (key, mut closing) = installer.row_key(&mut builder, SpanKey::Thread, CURRENT_CALL);
    let (depth, found) = (builder.buffer(8), builder.local());
    closing.extend([
        Stmt::Lookup { table, key: Some(key), value: Some(depth.buffer), found },
        Stmt::when(
            Expr::Local(found).and_then(depth.peek(0, Width::W64)),
            vec![add(key, -1), Stmt::Uncount(Counter::Unfinished)],
        ),
    ]);
    installer.add_at(&span.close, builder, [closing, body].concat())
}

fn open(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    span: &mut Span,
    fibers: Option<&Fibers<'_>>,
) -> Result<()> {
    let mut steps = Vec::new();
    if let Some(fibers) = fibers {
        steps.push(fibers.keep_hashes());
        steps.extend(fibers.set_aside(installer, span, |_| Expr::Const(1)));
    }
    installer.open_span(span, call_at_entry(code), steps)
}

/// The steps that read the clock, then load and delete the call's row. `call` is the call identity
/// in terms of registers, because tracefs can only fetch the stack words for `fibers` through one.
fn close(
    installer: &mut Installer<'_>,
    span: &Span,
    builder: &mut HandlerBuilder,
    fibers: Option<&Fibers<'_>>,
    call: Expr,
) -> Vec<Stmt> {
    let (find, take) = installer.close_span(span, builder, CURRENT_CALL);
    let take = match fibers {
        Some(fibers) => fibers.take_back(installer, span, builder, call, take),
        None => vec![take],
    };
    [read_clock(span), vec![find], take].concat()
}

/// Ends the handler of a conditional jump that is not about to be taken.
fn unless_taken(is_taken: &Expr) -> Vec<Stmt> {
    let skip = Stmt::when(is_taken.clone().is_zero(), vec![Stmt::Return]);
    Vec::from_iter(is_taken.as_const().is_none().then_some(skip))
}
