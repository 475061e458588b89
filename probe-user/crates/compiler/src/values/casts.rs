//! Casts.

use probe_binary::types::{IntClass, Kind, Type};
use probe_host::error::{Error, Result, with_article};

use super::integer_rules::sized;
use super::{Lowerer, Operand, Ty, Value};

impl Lowerer<'_> {
    pub(super) fn cast(&mut self, inner: Value, ty: Type) -> Result<Operand> {
        let source = self.operand(inner.clone())?;
        let space = source.space.after_cast();
        let same_bytes = |ty| Operand::new(ty, source.location.clone(), space);
        Ok(match (ty.kind(), source.ty.kind()) {
            // Without a type of its own, a value is simply read as the new one.
            (_, Kind::Opaque { .. }) | (Kind::Pointer(_), Kind::Pointer(_)) => same_bytes(ty),
            (Kind::Pointer(_), Kind::Array { .. }) if self.follows_c() => {
                Operand { ty, ..source.address()? }
            }
            (Kind::Pointer(_), _) => {
                let (from, address) = self.number(inner)?;
                let space = if let Ty::Pointer(_, own) = from { own.after_cast() } else { space };
                Operand::computed(ty, address, space)
            }
            (Kind::Int { class: IntClass::Bool, .. }, _) => {
                Operand::computed(ty, self.truth(inner)?, space)
            }
            (&Kind::Int { size: size @ ..=8, signed, .. }, Kind::Float { .. }) => {
                Operand::computed(ty, self.truncated(inner)?.extend(size * 8, signed), space)
            }
            // In a script, an object and an integer of one size are the same bytes.
            (Kind::Int { .. }, _)
                if !self.follows_c()
                    && matches!(self.type_of(&inner)?, Ty::Object(own, _) if own.size() == ty.size()) =>
            {
                same_bytes(ty)
            }
            (
                &Kind::Int { size: size @ ..=8, signed, .. } | &Kind::Enum { size, signed, .. },
                _,
            ) => {
                let number = sized(self.number(inner)?).convert(size * 8, signed);
                Operand::computed(ty, number.value, space)
            }
            (Kind::Array { element, len }, _) if self.type_of(&inner)?.is_number() => {
                let fitting = || source.ty.size()?.checked_div(element.size()?);
                let array = element.array(len.filter(|len| *len > 0).or_else(fitting));
                if array.size() > Some(8) {
                    return Err(Error::request("an integer has 8 bytes at most"));
                }
                // The integer's own bytes may be fewer than the array's.
                Operand::computed(array, self.number(inner)?.1, source.space)
            }
            // In a script, an array can be read as one of other elements.
            (Kind::Array { element, len }, Kind::Array { .. })
                if !self.follows_c()
                    && let Some(fitting) = source
                        .ty
                        .size()
                        .zip(element.size())
                        .and_then(|(all, one)| all.checked_div(one))
                    && *len <= Some(fitting) =>
            {
                same_bytes(element.array(len.filter(|len| *len > 0).or(Some(fitting))))
            }
            (Kind::Float { size, .. }, Kind::Float { size: own, .. }) if size == own => source,
            (&Kind::Float { size: size @ (4 | 8), .. }, _) => {
                Operand::computed(ty, self.as_float(inner, size == 4)?, space)
            }
            _ => {
                let from = with_article(&source.ty);
                return Err(Error::request(format!("{from} can't be cast to `{ty}`"))
                    .hint(format!("to read memory as one, write `*({})p`", ty.pointer())));
            }
        })
    }
}
