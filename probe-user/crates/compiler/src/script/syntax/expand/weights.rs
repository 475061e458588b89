//! What the texts in a node count for against the limit on expansion.

use crate::lang::ast::{BaseType, ExprKind, StmtKind, TypeName};
use crate::lang::limits::weight;

pub(super) fn of_expression(kind: &ExprKind) -> usize {
    weight(match kind {
        ExprKind::String(bytes) => bytes.len(),
        ExprKind::Name(name)
        | ExprKind::Variable(name)
        | ExprKind::Map { name, .. }
        | ExprKind::Member { name, .. }
        | ExprKind::Call { name, .. } => name.len(),
        ExprKind::Record(fields) => fields.iter().map(|(name, _)| name.len()).sum(),
        ExprKind::Cast(ty, _) | ExprKind::SizeOfType(ty) | ExprKind::Type(ty) => bytes_of(ty),
        ExprKind::OffsetOf(ty, path) | ExprKind::ContainerOf { container: ty, path, .. } => {
            bytes_of(ty) + size_of_val(&path[..]) + path.iter().map(String::len).sum::<usize>()
        }
        _ => 0,
    })
}

pub(super) fn of_statement(kind: &StmtKind) -> usize {
    weight(match kind {
        StmtKind::Let { name, ty, .. } => name.len() + ty.as_ref().map_or(0, bytes_of),
        StmtKind::ForRange { variable, .. } => variable.len(),
        StmtKind::ForMap { variable, map, .. } => variable.len() + map.len(),
        _ => 0,
    })
}

fn bytes_of(ty: &TypeName) -> usize {
    let name = if let BaseType::Named(_, name) = &ty.base { name.len() } else { 0 };
    name + size_of_val(&ty.derived[..])
}
