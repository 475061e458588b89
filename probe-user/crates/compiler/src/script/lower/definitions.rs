//! The structs, unions and enums that a script defines, laid out as C would.

use std::cell::Cell;
use std::rc::Rc;

use probe_binary::types::{Body, Kind, Member, Record, Tag, Type};
use probe_common::plan::{PlanBuilder, Trigger};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};
use rustc_hash::FxHashMap;

use crate::lang::ast::{BaseType, Derived, TypeName};
use crate::lang::limits::{MAX_DEFINITION_DEPTH, too_many};
use crate::places::Spot;
use crate::script::ast::{Definition, MemberDefinition, Script};
use crate::values::{Lowerer, Surroundings, derived_from};

#[derive(Default)]
pub(super) struct Definitions {
    /// With their alignments.
    types: FxHashMap<String, (Type, u64)>,
    enumerators: FxHashMap<String, i64>,
    /// How many levels of other types lie below each record.
    depths: FxHashMap<String, usize>,
}

impl Definitions {
    pub(super) fn new(script: &Script, around: Surroundings<'_>) -> Result<Self> {
        // Definitions see the types that a `begin` probe sees.
        let begin = Spot::of_trigger(String::new(), SiteKind::Begin, Trigger::Begin);
        let mut plan = PlanBuilder::default();
        let lowerer = Lowerer::new(around, &begin, &mut plan);
        let mut known = Self::default();
        // Every record is known by name before any has a body, so that they can point to each other.
        let mut declared = Vec::new();
        for definition in &script.definitions {
            if let Definition::Record { tag, name, .. } = definition {
                let (ty, body) = declare(*tag, name);
                known.types.entry(name.clone()).or_insert((ty.clone(), 1));
                declared.push((ty, body));
            }
        }
        let mut declared = declared.into_iter();
        for definition in &script.definitions {
            match definition {
                Definition::Enum { name, values } => {
                    known.enumerators.extend(values.iter().cloned());
                    let values = values
                        .iter()
                        .map(|(name, value)| (value.cast_unsigned(), name.clone()))
                        .collect();
                    let ty = Kind::Enum { name: name.clone(), size: 4, signed: true, values };
                    known.types.extend(name.clone().map(|name| (name, (ty.into(), 4))));
                }
                Definition::Record { tag, name, members, is_packed, mark } => {
                    known.note_depth(name, members).map_err(|error| mark.blame(error))?;
                    let Some((ty, body)) = declared.next() else { break };
                    known.types.insert(name.clone(), (ty.clone(), 1));
                    let (laid_out, alignment) = known
                        .lay_out(&lowerer, *tag, members, *is_packed)
                        .map_err(|error| mark.blame(error.unmarked()))?;
                    body.set(Some(laid_out));
                    known.types.insert(name.clone(), (ty, alignment));
                }
            }
        }
        Ok(known)
    }

    fn note_depth(&mut self, name: &str, members: &[MemberDefinition]) -> Result<()> {
        let depth_of = |member: &MemberDefinition| {
            let below = match &member.ty.base {
                BaseType::Named(_, other) if other != name => self.depths.get(other).copied(),
                _ => None,
            };
            1 + member.ty.derived.len() + below.unwrap_or(0)
        };
        let depth = members.iter().map(depth_of).max().unwrap_or(0);
        if depth > MAX_DEFINITION_DEPTH {
            return Err(too_many("levels of types within one another", MAX_DEFINITION_DEPTH));
        }
        self.depths.insert(name.to_owned(), depth);
        Ok(())
    }

    pub(super) fn enumerator(&self, name: &str) -> Option<i64> {
        self.enumerators.get(name).copied()
    }

    /// The script's own types come first. A probe in a program can name the kernel's too.
    pub(super) fn spelled(&self, lowerer: &Lowerer<'_>, name: &TypeName) -> Result<Type> {
        let BaseType::Named(tag, own) = &name.base else { return lowerer.spelled_type(name) };
        let derive = |base| derived_from(base, name);
        let of_kernel = || lowerer.kernel_type(*tag, own).map(derive);
        let has_dwarf = lowerer
            .spot
            .code
            .as_ref()
            .is_some_and(|code| code.scope.is_some() || code.binary.is_user());
        match self
            .types
            .get(own)
            .map(|(ty, _)| derive(ty.clone()))
            .or_else(|| (!has_dwarf && tag.is_some()).then(of_kernel)?)
        {
            Some(found) => Ok(found),
            None => lowerer.spelled_type(name).or_else(|error| of_kernel().ok_or(error)),
        }
    }

    fn lay_out(
        &self,
        lowerer: &Lowerer<'_>,
        tag: Tag,
        defined: &[MemberDefinition],
        is_packed: bool,
    ) -> Result<(Body, u64)> {
        let (mut members, mut end, mut widest) = (Vec::new(), 0u64, 1);
        for member in defined {
            // What a pointer leads to need not be known.
            let unknown = |error| {
                if member.ty.derived.last() == Some(&Derived::Pointer) {
                    Ok(Type::void().pointer())
                } else {
                    Err(error)
                }
            };
            let ty = self.spelled(lowerer, &member.ty).or_else(unknown)?;
            let bits =
                ty.size().and_then(|size| size.checked_mul(8)).filter(|bits| *bits < 1 << 35);
            let bits = bits.ok_or_else(|| {
                Error::request(format!(
                    "the size of `{}` is not known, or is too large",
                    member.name
                ))
            })?;
            let alignment = if is_packed { 1 } else { self.alignment(&ty, 0) };
            let start = if tag == Tag::Union { 0 } else { end };
            let bit_offset = match member.bits.map(u64::from) {
                Some(width) if width > bits.min(64) => {
                    return Err(Error::request(format!(
                        "`{}` has more bits than its type",
                        member.name
                    )));
                }
                Some(width @ 1..) if is_packed || start % (alignment * 8) + width <= bits => start,
                _ => start.next_multiple_of(alignment * 8),
            };
            end = end.max(bit_offset + member.bits.map_or(bits, u64::from));
            widest = widest.max(alignment);
            members.extend((member.bits != Some(0)).then(|| Member {
                name: Some(member.name.clone()).filter(|name| !name.is_empty()),
                ty,
                bit_offset,
                bits: member.bits,
            }));
        }
        Ok((Body::plain(end.div_ceil(8).next_multiple_of(widest), members), widest))
    }

    fn alignment(&self, ty: &Type, depth: u8) -> u64 {
        match ty.kind() {
            _ if depth > 16 => 8,
            Kind::Array { element, .. } => self.alignment(element, depth + 1),
            Kind::Record(record) => {
                match record.name.as_ref().and_then(|name| self.types.get(name)) {
                    Some((_, own)) => *own,
                    None => record
                        .body()
                        .into_iter()
                        .flat_map(|body| &body.members)
                        .map(|member| self.alignment(&member.ty, depth + 1))
                        .max()
                        .unwrap_or(1),
                }
            }
            _ => ty.size().unwrap_or(1).clamp(1, 16),
        }
    }
}

/// A record, and the cell for its body.
fn declare(tag: Tag, name: &str) -> (Type, Rc<Cell<Option<Body>>>) {
    let body = Rc::new(Cell::new(None));
    let later = Rc::clone(&body);
    let record = Record::new(tag, Some(name.to_owned()), move || later.take());
    let ty = Type::from(Kind::Record(record));
    // Freeing a long chain of records that point to later ones would overflow the stack.
    std::mem::forget(ty.clone());
    (ty, body)
}
