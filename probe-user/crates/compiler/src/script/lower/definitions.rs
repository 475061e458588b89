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
use crate::script::ast::{Definition, MemberDefinition, Packing, Script};
use crate::values::{Lowerer, Surroundings, alignment_of, derived_from};

#[derive(Default)]
pub(super) struct Definitions {
    /// With their alignments.
    types: FxHashMap<String, (Type, u64)>,
    /// With their enums.
    enumerators: FxHashMap<String, (i64, Type)>,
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
                    let ty = enumeration(name.clone(), values);
                    let typed = values.iter().map(|(name, it)| (name.clone(), (*it, ty.clone())));
                    known.enumerators.extend(typed);
                    let alignment = ty.size().unwrap_or(4);
                    known.types.extend(name.clone().map(|name| (name, (ty, alignment))));
                }
                Definition::Record { tag, name, members, packing, mark } => {
                    known.note_depth(name, members).map_err(|error| mark.blame(error))?;
                    let Some((ty, body)) = declared.next() else { break };
                    known.types.insert(name.clone(), (ty.clone(), 1));
                    let (laid_out, alignment) = known
                        .lay_out(&lowerer, *tag, members, *packing)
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

    pub(super) fn enumerator(&self, name: &str) -> Option<&(i64, Type)> {
        self.enumerators.get(name)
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
        Packing { is_packed, least_alignment }: Packing,
    ) -> Result<(Body, u64)> {
        let (mut members, mut end, mut widest) = (Vec::new(), 0u64, least_alignment.max(1));
        let of_own = |name: &str| self.types.get(name).map(|(_, alignment)| *alignment);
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
            let alignment = if is_packed { 1 } else { alignment_of(&ty, 0, &of_own) };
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
}

/// As C compilers do, it takes the first of `unsigned`, `int` and `long` that holds all the values.
fn enumeration(name: Option<String>, values: &[(String, i64)]) -> Type {
    let signed = values.iter().any(|(_, value)| *value < 0);
    let fits = |it: i64| if signed { i32::try_from(it).is_ok() } else { u32::try_from(it).is_ok() };
    let size = if values.iter().all(|(_, value)| fits(*value)) { 4 } else { 8 };
    let values = values.iter().map(|(name, value)| (value.cast_unsigned(), name.clone())).collect();
    Kind::Enum { name, size, signed, values }.into()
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
