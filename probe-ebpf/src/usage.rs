//! How a handler uses its locals and buffers, and how much work its loops are for the verifier.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use probe_common::plan::{BufferId, Expr, Handler, LocalId, Node, Place, Stmt, Width};

/// A loop with more nodes than this, over all its iterations, would use up too much of the
/// verifier's instruction limit.
const LONG_LOOP: u64 = 20_000;

/// Whether this is a loop that should be a callback, which the verifier walks only once.
pub(crate) fn is_long_loop(stmt: &Stmt) -> bool {
    // A handler may have many elastic loops, so each must cost the verifier little.
    matches!(stmt, Stmt::Loop { is_elastic, .. } if *is_elastic || unrolled_size(stmt) > LONG_LOOP)
}

fn unrolled_size(stmt: &Stmt) -> u64 {
    // The turns of the loops around the node, each with the position where it ends.
    let mut around: Vec<(u32, u64)> = Vec::new();
    let (mut position, mut size) = (0, 0u64);
    Node::Stmt(stmt).walk(&mut |node| {
        position += 1;
        around.retain(|(end, _)| *end >= position);
        let turns = around.last().map_or(1, |(_, turns)| *turns);
        size = size.saturating_add(turns);
        if let Node::Stmt(inner @ Stmt::Loop { limit, .. }) = node {
            around.push((position + extent(inner), turns.saturating_mul((*limit).into())));
        }
    });
    size
}

/// How many nodes lie within a statement.
fn extent(stmt: &Stmt) -> u32 {
    stmt.node_count() as u32 - 1
}

#[derive(Clone, Default)]
pub(crate) struct LocalUsage {
    /// The positions, in the order of the walk, at which it must keep its value.
    pub(crate) life: Option<RangeInclusive<u32>>,
    pub(crate) changes_in_loop: bool,
}

#[derive(Clone, Default)]
pub(crate) struct BufferUsage {
    pub(crate) used: bool,
    /// It is reached in a way that the verifier allows only off the stack.
    pub(crate) irregular: bool,
    pub(crate) forks: u32,
}

pub(crate) struct Usage {
    pub(crate) locals: Vec<LocalUsage>,
    pub(crate) buffers: Vec<BufferUsage>,
}

impl Usage {
    pub(crate) fn of(handler: &Handler) -> Self {
        let mut locals = vec![LocalUsage::default(); handler.locals as usize];
        let mut buffers = vec![BufferUsage::default(); handler.buffers.len()];
        let mut position = 0;
        let mut outer_loop = 0..=0;
        // Where each branching statement around the node ends, and the buffers counted for it.
        let mut forks: Vec<(u32, BTreeSet<BufferId>)> = Vec::new();
        handler.walk(&mut |node| {
            position += 1;
            let end = position + if let Node::Stmt(stmt) = node { extent(stmt) } else { 0 };
            let is_loop = matches!(node, Node::Stmt(Stmt::Loop { .. } | Stmt::ForEach { .. }));
            if is_loop && !outer_loop.contains(&position) {
                outer_loop = position..=end;
            }
            let in_loop = outer_loop.contains(&position);
            if let Some(local) = local_of(node) {
                let usage = &mut locals[local.index()];
                let here = if in_loop { outer_loop.clone() } else { position..=end };
                let known = usage.life.clone().unwrap_or(here.clone());
                usage.life = Some(*known.start().min(here.start())..=*known.end().max(here.end()));
                usage.changes_in_loop |= in_loop && !is_loop && matches!(node, Node::Stmt(_));
            }
            forks.retain(|(end, _)| *end >= position);
            if let Node::Stmt(Stmt::If { .. } | Stmt::Try { .. }) = node {
                forks.push((end, BTreeSet::new()));
            }
            for buffer in buffers_of(node) {
                let usage = &mut buffers[buffer.index()];
                usage.used = true;
                usage.irregular |= is_irregular(node) || (in_loop && matches!(node, Node::Stmt(_)));
                let is_new = forks.last_mut().is_some_and(|(_, seen)| seen.insert(buffer));
                usage.forks += u32::from(is_new);
            }
        });
        Self { locals, buffers }
    }
}

fn is_irregular(node: Node<'_>) -> bool {
    let irregular = |place: &Place, width: Width| {
        place.index.is_some() || !place.offset.is_multiple_of(width.bytes())
    };
    match node {
        Node::Expr(Expr::Peek(place, width)) | Node::Stmt(Stmt::Poke(place, width, _)) => {
            irregular(place, *width)
        }
        Node::Stmt(Stmt::Stack { to, .. }) => !to.offset.is_multiple_of(8),
        _ => matches!(node, Node::Stmt(Stmt::UserState { .. } | Stmt::Paste { .. })),
    }
}

/// The local that this node itself reads or sets.
pub(crate) fn local_of(node: Node<'_>) -> Option<LocalId> {
    match node {
        Node::Expr(Expr::Local(local))
        | Node::Stmt(
            Stmt::Set(local, _)
            | Stmt::Stack { length: local, .. }
            | Stmt::UserState { length: local, .. }
            | Stmt::Loop { counter: local, .. }
            | Stmt::Lookup { found: local, .. },
        ) => Some(*local),
        Node::Stmt(
            Stmt::ReadString { length: local, .. }
            | Stmt::Try { status: local, .. }
            | Stmt::Store { stored: local, .. }
            | Stmt::Delete { found: local, .. },
        ) => *local,
        _ => None,
    }
}

/// The buffers that this node itself reads or writes.
pub(crate) fn buffers_of(node: Node<'_>) -> impl Iterator<Item = BufferId> {
    let buffers = match node {
        Node::Expr(Expr::Peek(place, _)) | Node::Stmt(Stmt::Poke(place, ..)) => {
            [Some(place.buffer), None]
        }
        Node::Stmt(
            Stmt::Fill(to, _)
            | Stmt::Read { to, .. }
            | Stmt::ReadString { to, .. }
            | Stmt::Comm(to)
            | Stmt::Stack { to, .. }
            | Stmt::UserState { to, .. },
        ) => [Some(to.buffer), None],
        Node::Stmt(Stmt::Paste { to, from }) => [Some(to.buffer), Some(from.buffer)],
        Node::Stmt(Stmt::Copy { to, from }) => [Some(to.buffer), Some(from.buffer)],
        Node::Stmt(
            Stmt::Clear(buffer)
            | Stmt::Emit { record: buffer, .. }
            | Stmt::EmitStacks { record: buffer, .. },
        ) => [Some(*buffer), None],
        Node::Stmt(stmt) if let Some((_, buffers)) = stmt.row_access() => buffers,
        _ => [None, None],
    };
    buffers.into_iter().flatten()
}
