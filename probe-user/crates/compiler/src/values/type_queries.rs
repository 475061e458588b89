//! `typeof` and `sizeof`, whose operand is a type or an expression that is never evaluated.

use probe_binary::types::{Kind, Type};
use probe_host::error::Result;

use super::operand::stride;
use super::{FrontEnd, Value, derived_from};
use crate::lang::ast::{self, BaseType, ExprKind, TypeName};

pub(crate) enum TypeOrValue {
    Type(Type),
    Value(Value),
}

/// A script is parsed before its sites are known, so there a name may still turn out to be a type's.
pub(crate) fn type_or_value<'a>(
    front: &mut impl FrontEnd<'a>,
    expr: &ast::Expr,
) -> Result<TypeOrValue> {
    let name = match &expr.kind {
        ExprKind::Type(name) => match &name.base {
            BaseType::Of(inner) if name.is_plain() => return type_or_value(front, inner),
            _ => return type_named(front, name).map(TypeOrValue::Type),
        },
        ExprKind::Index { of, index }
            if let (ExprKind::Type(name), ExprKind::Integer { value, .. }) =
                (&of.kind, &index.kind) =>
        {
            return Ok(TypeOrValue::Type(type_named(front, name)?.array(Some(*value))));
        }
        ExprKind::Name(name) => Some(name.clone()),
        ExprKind::Member { of, name, .. } if let ExprKind::Name(package) = &of.kind => {
            Some(format!("{package}.{name}"))
        }
        _ => None,
    };
    match (front.object(expr), name) {
        (Err(error), Some(name)) => {
            front.lowerer().named_type(None, &name)?.map(TypeOrValue::Type).ok_or(error)
        }
        (value, _) => value.map(TypeOrValue::Value),
    }
}

pub(crate) fn type_named<'a>(front: &mut impl FrontEnd<'a>, name: &TypeName) -> Result<Type> {
    let BaseType::Of(inner) = &name.base else { return front.resolve_type(name) };
    let base = match type_or_value(front, inner)? {
        TypeOrValue::Type(ty) => ty,
        TypeOrValue::Value(it) => {
            front.lowerer().operand(it).map_err(|it| inner.mark.blame(it))?.ty
        }
    };
    Ok(derived_from(base, name))
}

pub(super) fn size_of<'a>(front: &mut impl FrontEnd<'a>, inner: &ast::Expr) -> Result<u64> {
    let (found, lowerer) = (type_or_value(front, inner)?, front.lowerer());
    match found {
        TypeOrValue::Type(ty) => stride(&ty),
        TypeOrValue::Value(it) if it.is_tuple() => Ok(lowerer.type_of(&it)?.c_layout().0),
        TypeOrValue::Value(Value::Word(super::Ty::Bool, _)) => Ok(1),
        TypeOrValue::Value(it) => lowerer.operand(it).map_err(|it| inner.mark.blame(it))?.stride(),
    }
}

/// `known` gives the alignment of a record by its name, where its members don't tell.
pub(crate) fn alignment_of(ty: &Type, depth: u8, known: &impl Fn(&str) -> Option<u64>) -> u64 {
    match ty.kind() {
        _ if depth > 16 => 8,
        Kind::Array { element, .. } => alignment_of(element, depth + 1, known),
        Kind::Record(record) => record.name.as_deref().and_then(known).unwrap_or_else(|| {
            let members = record.body().into_iter().flat_map(|body| &body.members);
            members.map(|member| alignment_of(&member.ty, depth + 1, known)).max().unwrap_or(1)
        }),
        _ => ty.size().unwrap_or(1).clamp(1, 16),
    }
}
