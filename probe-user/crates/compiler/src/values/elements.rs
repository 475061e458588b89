//! The elements and slices of arrays, and the parts of tuples.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Kind;
use probe_common::Status;
use probe_common::plan::{BinaryOp, Expr, Width, Word};
use probe_host::error::{Error, Result};

use super::{Form, Lowerer, Operand, Ty, Value};

impl Value {
    pub(super) fn is_tuple(&self) -> bool {
        matches!(self, Self::Tuple(..) | Self::Stored(Ty::Tuple(..), ..))
    }
}

impl Lowerer<'_> {
    /// `name` is a field's, or the digits of a position.
    pub(super) fn tuple_part(&mut self, tuple: Value, name: &str) -> Result<Value> {
        let ty = self.type_of(&tuple)?;
        let parts = ty.parts();
        let position = ty.position_named(name).or(name.parse().ok());
        let position =
            position.filter(|position| *position < parts.len()).ok_or_else(|| match &ty {
                Ty::Tuple(_, Some(names)) => {
                    Error::request(format!("this record has no field `{name}`"))
                        .hint(format!("it has: {}", names.join(", ")))
                }
                _ => {
                    Error::request(format!("this tuple has {} parts, numbered from 0", parts.len()))
                }
            })?;
        let is_needless =
            |(at, part): (usize, &Value)| at == position || part.clone().effects().is_empty();
        let (range, fill) = match tuple {
            Value::Tuple(mut parts, _) if parts.iter().enumerate().all(is_needless) => {
                return Ok(parts.swap_remove(position));
            }
            Value::Stored(_, range, fill) => (range, fill),
            // The other parts have effects, so all are evaluated in their order.
            tuple => self.fresh_copy(tuple, &ty)?,
        };
        let (offset, part) = parts[position];
        Ok(Value::in_buffer(part.clone(), range.part(offset, part.size()), fill))
    }

    /// A script's index must lie within its array, as in bpftrace. An array of no or one element
    /// is C's way to end a struct with any number of them.
    pub(super) fn bounded_index(&mut self, of: &Operand, index: Expr) -> Result<Expr> {
        let (&Kind::Array { len: Some(len @ 2..), .. }, false) = (of.ty.kind(), self.follows_c())
        else {
            return Ok(index);
        };
        match index.as_const() {
            Some(known) if known < len => Ok(index),
            Some(known) => Err(Error::request(format!(
                "the index {} is outside an array of {len}",
                known.cast_signed()
            ))
            .hint("to read past its end, cast the array to a pointer")),
            None => Ok(self.builder.with(index, |_, index| {
                index.clone().below(len).select(index, Expr::Absent(Status::Undefined))
            })),
        }
    }

    pub(super) fn element(&mut self, mut of: Operand, index: Expr) -> Result<Operand> {
        let (Kind::Array { element, .. }, None) = (of.ty.kind(), index.as_const()) else {
            return of.element(index);
        };
        match (&of.location, element.size().and_then(Width::from_bytes)) {
            // The handler's own copy can be indexed at run time, however long it is.
            (Location::Buffer(range, fill), Some(width)) => {
                let value = self.builder.with(index, |_, index| {
                    let count = range.len / width.bytes();
                    let is_inside =
                        index.clone().with_const(BinaryOp::Lt { signed: false }, count.into());
                    let place =
                        range.indexed(0, index.with_const(BinaryOp::Mul, width.bytes().into()));
                    is_inside.select(Expr::Peek(place, width), Expr::Absent(Status::Undefined))
                });
                Ok(Operand::computed(element.clone(), value.after(fill.clone()), of.space))
            }
            // Each element becomes a choice of its own, so the array and the index are evaluated first.
            (Location::Word(_) | Location::Constant(_) | Location::Pieces(_), _) => {
                let mut steps = Vec::new();
                if let Location::Word(word) = of.location {
                    of.location = Location::word(self.builder.keep(word, &mut steps));
                }
                let mut chosen = of.element(self.builder.keep(index, &mut steps))?;
                if let Location::Word(word) = chosen.location {
                    chosen.location = Location::word(word.after(steps));
                }
                Ok(chosen)
            }
            _ => of.element(index),
        }
    }

    pub(super) fn slice(&mut self, of: &Operand, from: Expr, to: Expr) -> Result<Operand> {
        let first = of.element(from.clone())?;
        let whole = if matches!(of.ty.kind(), Kind::Array { .. }) {
            of.location.clone()
        } else {
            of.dereference()?.location
        };
        let location = match (&first.location, from.as_const()) {
            (Location::Memory(..) | Location::Absent(_), _) => first.location.clone(),
            (_, Some(skipped)) => whole.part(skipped.saturating_mul(first.stride()?), None),
            _ => Location::Absent(Status::Unsupported),
        };
        let count = self.builder.with(to.binary(BinaryOp::Sub, from), |_, count| {
            count
                .clone()
                .with_const(BinaryOp::Lt { signed: true }, 0)
                .select(Expr::Absent(Status::Undefined), count)
        });
        let location =
            if let Expr::Absent(status) = count { Location::Absent(status) } else { location };
        Ok(Operand::new(first.ty.array(count.as_const()), location, of.space)
            .in_form(Form::Slice(count)))
    }
}
