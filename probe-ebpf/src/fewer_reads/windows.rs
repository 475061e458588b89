//! Loads that lie side by side share a window: a copy of that memory, made when the first needs it.
//!
//! Any pointer may lead to a device's registers, where a read has effects. So a window holds only
//! bytes that the handler asks for on every hit: no gaps, and nothing that is read under a condition.
//! Only on the stack, which is always RAM, may it have both.
//!
//! A window is tagged with the address that it was read from, so it is right whatever the loads'
//! base turns out to be. Where it would reach into a second page, a load reads for itself, so no
//! page is touched that the user didn't ask for.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;

use probe_common::Status;
use probe_common::arch::{Arch, SMALLEST_PAGE};
use probe_common::ordered::OrderedMap;
use probe_common::plan::{
    BinaryOp, BufferId, BufferRange, Expr, Handler, Node, Space, Stmt, Width,
};

use super::new_local;

/// Copying this many bytes costs about as much as one more call.
const LONGEST: i128 = 128;
const TAG_SIZE: u32 = 8;

/// A space, and what the loads add their constant offsets to.
type Base = (Space, Expr);

/// The offsets that are loaded through each base.
type Loads = OrderedMap<Base, Vec<Range<i128>>>;

struct Window {
    offsets: Range<i128>,
    /// The tag, which is 0 while there is no copy, then the copy.
    buffer: BufferRange,
}

/// Before the end of the filter, fewer loads than these don't repay a window's scratch memory.
const MANY_LOADS: usize = 8;

/// Changes the statements from `first` on.
pub(super) fn read_through(handler: &mut Handler, first: usize, arch: Arch) {
    let mut loads = Loads::default();
    collect_block(&mut handler.body[first..], &mut loads);
    let mut loads = Vec::from_iter(loads.into_iter().filter(|(base, _)| !is_stack(base, arch)));
    loads.extend(stack_loads(&handler.body[first..], arch));
    install(handler, first..handler.body.len(), loads, arch);
}

/// Changes the statements before `end`, if they read much of the stack.
pub(super) fn read_stack_through(handler: &mut Handler, end: usize, arch: Arch) {
    let mut loads = Vec::from_iter(stack_loads(&handler.body[..end], arch));
    loads.retain(|(_, offsets)| offsets.len() >= MANY_LOADS);
    install(handler, 0..end, loads, arch);
}

fn is_stack(base: &Base, arch: Arch) -> bool {
    base.1 == Expr::Register(arch.stack_pointer())
}

fn install(
    handler: &mut Handler,
    part: Range<usize>,
    loads: Vec<(Base, Vec<Range<i128>>)>,
    arch: Arch,
) {
    let (mut windows, mut start) = (HashMap::<Base, Vec<Window>>::new(), Vec::new());
    for (base, offsets) in loads {
        for offsets in shared_ranges(offsets, is_stack(&base, arch)) {
            let len = TAG_SIZE + (offsets.end - offsets.start) as u32;
            let buffer =
                BufferRange { buffer: BufferId::new(handler.buffers.len()), offset: 0, len };
            handler.buffers.push(len.next_multiple_of(8));
            start.push(buffer.poke(0, Width::W64, Expr::Const(0)));
            windows.entry(base.clone()).or_default().push(Window { offsets, buffer });
        }
    }
    for stmt in &mut handler.body[part.clone()] {
        stmt.change_exprs(&mut |expr| redirect(expr, &windows, &mut handler.locals));
    }
    handler.body.splice(part.start..part.start, start);
}

/// A load's base, and the offsets that it covers.
fn split(expr: &Expr) -> Option<(Base, Range<i128>)> {
    let Expr::Load { space, width, address } = expr else { return None };
    if *space == Space::Record {
        return None;
    }
    let (base, offset) = address.base_and_offset();
    let base = base.cloned().unwrap_or(Expr::Const(0));
    let offset = i128::from(offset.cast_signed());
    Some(((*space, base), offset..offset + i128::from(width.bytes())))
}

fn stack_loads(body: &[Stmt], arch: Arch) -> Loads {
    let mut loads = Loads::default();
    for stmt in body {
        Node::Stmt(stmt).walk(&mut |node| {
            if let Node::Expr(expr) = node
                && let Some((base, offsets)) = split(expr)
                && is_stack(&base, arch)
            {
                loads.entry(base).or_default().push(offsets);
            }
        });
    }
    loads
}

/// Collects the loads that no condition guards. Tells whether what follows is still unconditional.
fn collect_block(body: &mut [Stmt], loads: &mut Loads) -> bool {
    body.iter_mut().all(|stmt| {
        match stmt {
            Stmt::If { condition: head, .. } | Stmt::Loop { count: head, .. } => {
                collect(head, loads);
            }
            Stmt::ForEach { .. } => {}
            Stmt::Try { body, .. } => _ = collect_block(body, loads),
            _ => stmt.change_exprs(&mut |expr| collect(expr, loads)),
        }
        !Node::Stmt(stmt).any(|node| matches!(node, Node::Stmt(Stmt::Return)))
    })
}

fn collect(expr: &mut Expr, loads: &mut Loads) {
    if let Some((base, offsets)) = split(expr) {
        loads.entry(base).or_default().push(offsets);
    }
    match expr {
        Expr::Select { condition, .. } => collect(condition, loads),
        Expr::Block(body, value) => {
            if collect_block(body, loads) {
                collect(value, loads);
            }
        }
        _ => expr.change_operands(&mut |operand| collect(operand, loads)),
    }
}

/// The ranges that serve more than one of these loads.
fn shared_ranges(
    mut loads: Vec<Range<i128>>,
    may_have_gaps: bool,
) -> impl Iterator<Item = Range<i128>> {
    loads.sort_by_key(|load| load.start);
    let mut ranges: Vec<(Range<i128>, bool)> = Vec::new();
    for load in loads {
        let takes_load = |range: &Range<i128>| {
            // The kernel copies word by word, and a member that lay across two could be torn.
            let may_grow = range.start % 8 == 0 && load.end - range.start <= LONGEST;
            load.end <= range.end || (may_grow && (may_have_gaps || load.start <= range.end))
        };
        match ranges.last_mut().filter(|(range, _)| takes_load(range)) {
            Some((range, is_shared)) => (range.end, *is_shared) = (range.end.max(load.end), true),
            None if may_have_gaps => ranges.push((load.start & !7..load.end, false)),
            None => ranges.push((load, false)),
        }
    }
    ranges.into_iter().filter_map(|(range, is_shared)| is_shared.then_some(range))
}

fn redirect(expr: &mut Expr, windows: &HashMap<Base, Vec<Window>>, locals: &mut u32) {
    let place = split(expr).and_then(|(base, own)| {
        let holds = |it: &&Window| it.offsets.start <= own.start && own.end <= it.offsets.end;
        let window = windows.get(&base)?.iter().find(holds)?;
        Some((window.buffer, (own.start - window.offsets.start) as u32))
    });
    expr.change_operands(&mut |operand| redirect(operand, windows, locals));
    let (Some((window, within)), &mut Expr::Load { space, width, ref mut address }) =
        (place, &mut *expr)
    else {
        return;
    };
    let local = new_local(locals);
    let start = || Expr::Local(local);
    let read = |to, address| Stmt::Read { to, space, address, length: None };
    let copy = window.part(TAG_SIZE, window.len - TAG_SIZE);
    let spills_over = start()
        .with_const(BinaryOp::And, SMALLEST_PAGE - 1)
        .with_const(BinaryOp::Gt { signed: false }, SMALLEST_PAGE - u64::from(copy.len));
    let whole = vec![
        Stmt::when(spills_over, vec![Stmt::fail(Status::Fault)]),
        read(copy, start()),
        window.poke(0, Width::W64, start()),
    ];
    let alone = vec![
        window.poke(0, Width::W64, Expr::Const(0)),
        read(window.part(TAG_SIZE + within, width.bytes()), start().plus(within.into())),
    ];
    let is_stale =
        window.peek(0, Width::W64).binary(BinaryOp::Ne, start()).or_else(start().is_zero());
    let address = mem::replace(&mut **address, Expr::Const(0));
    let steps = vec![
        Stmt::Set(local, address.with_const(BinaryOp::Sub, within.into())),
        Stmt::when(is_stale, vec![Stmt::or_else(whole, alone)]),
    ];
    *expr = Expr::Block(steps, Box::new(window.peek(TAG_SIZE + within, width)));
}
