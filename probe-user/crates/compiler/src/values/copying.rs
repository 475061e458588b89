//! Statements that copy a value's bytes, and that record why they could not.

use std::collections::BTreeSet;

use probe_binary::debuginfo::location::{Location, words};
use probe_common::Status;
use probe_common::plan::{BinaryOp, BufferRange, Expr, HandlerBuilder, Node, Stmt, UnaryOp, Width};

/// Runs `body`, and writes 0 or the reason for its absence to the status byte.
pub(crate) fn guarded(
    builder: &mut HandlerBuilder,
    what: &str,
    mut body: Vec<Stmt>,
    status: BufferRange,
) -> Stmt {
    let reason = builder.local();
    body.push(status.poke(0, Width::W8, Expr::Const(0)));
    Stmt::Try {
        what: what.to_owned(),
        body,
        status: Some(reason),
        absent: vec![status.poke(0, Width::W8, Expr::Local(reason))],
    }
}

/// The status with which the statements are sure to be abandoned, if there is one.
pub(super) fn certain_absence(body: &[Stmt]) -> Option<Status> {
    body.iter().find_map(|stmt| match stmt {
        Stmt::Poke(_, _, Expr::Absent(status))
        | Stmt::Check(Expr::Absent(status))
        | Stmt::Set(_, Expr::Absent(status))
        | Stmt::If { condition: Expr::Absent(status), .. } => Some(*status),
        _ => None,
    })
}

/// The statuses with which the statements might be abandoned.
pub(crate) fn possible_absences(body: &[Stmt]) -> BTreeSet<Status> {
    let mut found = BTreeSet::new();
    for stmt in body {
        Node::Stmt(stmt).walk(&mut |node| match node {
            Node::Expr(Expr::Absent(status)) => _ = found.insert(*status),
            Node::Expr(Expr::Unary(UnaryOp::NonNull, _)) => _ = found.insert(Status::Null),
            Node::Expr(Expr::Binary(BinaryOp::Div { .. } | BinaryOp::Rem { .. }, ..)) => {
                _ = found.insert(Status::Undefined)
            }
            Node::Expr(Expr::Register(_) | Expr::Context(_)) | Node::Stmt(Stmt::Comm(_)) => {
                _ = found.insert(Status::Unsupported)
            }
            Node::Expr(Expr::Load { .. })
            | Node::Stmt(Stmt::Read { .. } | Stmt::ReadString { .. }) => {
                found.extend([Status::Fault, Status::Unsupported])
            }
            _ => {}
        });
    }
    found
}

/// Copies a value's bytes, wherever they are.
pub(crate) fn copy_into(location: &Location, to: BufferRange) -> Vec<Stmt> {
    match (location, Width::from_bytes(to.len.into())) {
        _ if to.len == 0 => Vec::new(),
        (Location::Absent(status), _) => vec![Stmt::fail(*status)],
        (_, Some(width)) => vec![to.poke(0, width, location.bits(0, width.bits()))],
        (Location::Memory(space, address), _) => {
            vec![Stmt::Read { to, space: *space, address: address.clone(), length: None }]
        }
        (Location::Constant(bytes), _) if bytes.len() >= to.len as usize => {
            vec![Stmt::Fill(to, bytes[..to.len as usize].to_vec())]
        }
        (Location::Buffer(from, fill), _)
            if matches!(fill[..], [Stmt::Comm(own)] if own == *from) && to.len == from.len =>
        {
            vec![Stmt::Comm(to)]
        }
        (Location::Buffer(from, fill), _) => {
            let len = to.len.min(from.len);
            [fill.clone(), vec![Stmt::Copy { to: to.part(0, len), from: from.part(0, len) }]]
                .concat()
        }
        _ => words(to.len)
            .map(|(at, width)| to.poke(at, width, location.bits(u64::from(at) * 8, width.bits())))
            .collect(),
    }
}

/// Copies the first `length` bytes, or as many as fit.
pub(super) fn copy_some(location: &Location, to: BufferRange, length: Expr) -> Vec<Stmt> {
    match (location, length) {
        (_, Expr::Const(length)) => {
            copy_into(location, to.part(0, length.min(to.len.into()) as u32))
        }
        (Location::Memory(space, address), length) => {
            vec![Stmt::Read { to, space: *space, address: address.clone(), length: Some(length) }]
        }
        (Location::Buffer(..), _) => copy_into(location, to),
        (other, _) => vec![Stmt::fail(other.absence().unwrap_or(Status::Unsupported))],
    }
}
