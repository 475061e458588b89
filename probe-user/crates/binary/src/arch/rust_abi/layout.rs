//! Whether rustc treats a type as a scalar, a pair of scalars, or bytes in memory.
//!
//! That decides how the type is passed. DWARF doesn't say, and it omits `#[repr(C)]`, which has a
//! part in it. So a type may have several answers, of which one is right.

use crate::arch::classify::{Budget, alignment};
use crate::types::{Body, IntClass, Kind, Member, Passed, Tag, Type, Variants};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scalar {
    pub(super) offset: u64,
    pub(super) size: u64,
    pub(super) class: ScalarClass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ScalarClass {
    Integer,
    /// A byte that can only be 0 or 1. It travels as LLVM's `i1`, with any bits above the lowest.
    Flag,
    Pointer,
    Float,
}

/// rustc's `BackendRepr`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Repr {
    /// None for a type without a size, else one or two.
    Scalars(Vec<Scalar>),
    Memory,
}

/// All that the type may be, or `None` if that can't be told.
pub(super) fn reprs(ty: &Type) -> Option<Vec<Repr>> {
    reprs_within(ty, &mut Budget::default(), 0)
}

fn reprs_within(ty: &Type, budget: &mut Budget, depth: usize) -> Option<Vec<Repr>> {
    budget.spend(depth)?;
    let size = if matches!(ty.kind(), Kind::Void) { 0 } else { ty.size()? };
    let class = match ty.kind() {
        _ if size == 0 => return Some(vec![Repr::Scalars(Vec::new())]),
        Kind::Int { class: IntClass::Bool, .. } => ScalarClass::Flag,
        Kind::Enum { values, .. } => tag_class(size, values.iter().map(|(value, _)| *value)),
        Kind::Int { .. } => ScalarClass::Integer,
        Kind::Float { .. } => ScalarClass::Float,
        Kind::Pointer(_) => ScalarClass::Pointer,
        Kind::Array { .. } => return Some(vec![Repr::Memory]),
        Kind::Record(record) => {
            let body = record.body().filter(|body| body.passed != Passed::Specially)?;
            let mut parts = Parts { size, alignment: alignment(ty)?, budget, depth: depth + 1 };
            let is_unnamed = record.name.as_deref().is_some_and(|name| name.starts_with('{'));
            let mut all = match &body.variants {
                // Two scalars take 32 bytes at most, and the state of a coroutine is never scalars.
                _ if size > 32 => vec![Repr::Memory],
                Some(_) if is_unnamed => vec![Repr::Memory],
                Some(variants) => parts.of_enum(variants)?,
                None if record.tag == Tag::Union => parts.of_union(body)?,
                None => parts.of_struct(body)?,
            };
            all.sort_by_key(|repr| *repr == Repr::Memory);
            all.dedup();
            return Some(all);
        }
        _ => return None,
    };
    Some(vec![Repr::Scalars(vec![Scalar { offset: 0, size, class }])])
}

/// DWARF gives a function item, which has no size, the type of a pointer to it.
pub(super) fn may_be_function_item(ty: &Type) -> bool {
    matches!(ty.kind(), Kind::Pointer(target) if matches!(target.kind(), Kind::Function(_)))
}

fn tag_class(size: u64, mut values: impl Iterator<Item = u64>) -> ScalarClass {
    if size == 1 && values.all(|value| value <= 1) {
        ScalarClass::Flag
    } else {
        ScalarClass::Integer
    }
}

/// Works out a record's representations from those of its fields.
struct Parts<'a> {
    size: u64,
    alignment: u64,
    budget: &'a mut Budget,
    depth: usize,
}

impl Parts<'_> {
    /// The fields that take room, in the order of their offsets.
    fn fields(&self, body: &Body) -> Vec<Member> {
        let bits = |it: &Member| {
            it.bit_offset..it.bit_offset.saturating_add(it.ty.size().unwrap_or(1).saturating_mul(8))
        };
        let mut fields = Vec::from_iter(body.members.iter().filter(|it| !bits(it).is_empty()));
        while let Some(at) = (0..fields.len()).find(|at| {
            let own = bits(fields[*at]);
            let overlaps = |(other_at, other): (usize, &&Member)| {
                other_at != *at && own.start < bits(other).end && bits(other).start < own.end
            };
            may_be_function_item(&fields[*at].ty)
                && (own.end / 8 > self.size || fields.iter().enumerate().any(overlaps))
        }) {
            fields.remove(at);
        }
        fields.sort_by_key(|field| field.bit_offset);
        fields.into_iter().cloned().collect()
    }

    /// A field's representations, with offsets from the start of the record.
    fn of_field(&mut self, field: &Member) -> Option<Vec<Repr>> {
        let mut all = reprs_within(&field.ty, self.budget, self.depth)?;
        for repr in &mut all {
            if let Repr::Scalars(scalars) = repr {
                scalars.iter_mut().for_each(|it| it.offset += field.bit_offset / 8);
            }
        }
        Some(all)
    }

    /// The scalars, if the record has just the layout that they would have on their own.
    fn laid_out_as(&self, scalars: Vec<Scalar>) -> Repr {
        let (is_in_place, end, alignment) = match scalars[..] {
            [only] => (only.offset == 0, only.size, only.size),
            [a, b] => {
                let second = a.size.next_multiple_of(b.size);
                (a.offset == 0 && b.offset == second, second + b.size, a.size.max(b.size))
            }
            _ => return Repr::Memory,
        };
        let fits = alignment == self.alignment && end.next_multiple_of(alignment) == self.size;
        if is_in_place && fits { Repr::Scalars(scalars) } else { Repr::Memory }
    }

    fn of_struct(&mut self, body: &Body) -> Option<Vec<Repr>> {
        let mut all = self.of_fields(&self.fields(body))?;
        // With `#[repr(C)]`, a struct of one scalar is not that scalar.
        let is_one = |repr: &Repr| matches!(repr, Repr::Scalars(scalars) if scalars.len() == 1);
        all.extend(all.iter().any(is_one).then_some(Repr::Memory));
        Some(all)
    }

    fn of_fields(&mut self, fields: &[Member]) -> Option<Vec<Repr>> {
        if fields.len() > 2 {
            return Some(vec![Repr::Memory]);
        }
        let mut so_far = vec![Repr::Scalars(Vec::new())];
        for field in fields {
            let own = self.of_field(field)?;
            let joined = |a: &Repr, b: &Repr| match (a, b) {
                (Repr::Scalars(a), Repr::Scalars(b)) => Repr::Scalars([&a[..], b].concat()),
                _ => Repr::Memory,
            };
            so_far = so_far.iter().flat_map(|a| own.iter().map(|b| joined(a, b))).collect();
        }
        let checked = |repr| match repr {
            Repr::Scalars(scalars) => self.laid_out_as(scalars),
            Repr::Memory => Repr::Memory,
        };
        Some(so_far.into_iter().map(checked).collect())
    }

    /// It is like its fields if they are all alike, and it has no `#[repr(C)]`.
    fn of_union(&mut self, body: &Body) -> Option<Vec<Repr>> {
        let first = body.members.iter().find(|it| it.ty.size() != Some(0))?;
        let mut all = self.of_fields(std::slice::from_ref(first))?;
        all.iter_mut().for_each(|repr| widen_flags(repr, |_| true));
        all.push(Repr::Memory);
        Some(all)
    }

    fn of_enum(&mut self, variants: &Variants) -> Option<Vec<Repr>> {
        let fields = variants.all.iter().map(|(_, it)| Some(self.fields(it.ty.body()?)));
        let mut filled: Vec<Vec<Member>> = fields.collect::<Option<_>>()?;
        filled.retain(|fields| !fields.is_empty());
        let Some(tag) = &variants.tag else {
            return if let [only] = &filled[..] { self.of_fields(only) } else { None };
        };
        let (offset, size) =
            (tag.bit_offset / 8, tag.ty.size().filter(|it| (1..=16).contains(it))?);
        let class = tag_class(size, variants.all.iter().filter_map(|(value, _)| *value));
        let holds_tag = |it: &Member| {
            offset.checked_sub(it.bit_offset / 8).is_some_and(|within| Some(within) < it.ty.size())
        };
        if !filled.iter().flatten().any(holds_tag) {
            return self.of_tagged(Scalar { offset, size, class }, &filled);
        }
        // The tag takes values that a field can't have: a niche.
        let [only] = &filled[..] else { return Some(vec![Repr::Memory]) };
        let mut all = self.of_fields(only)?;
        let is_widened = |scalar: &Scalar| scalar.offset == offset && class != ScalarClass::Flag;
        all.iter_mut().for_each(|repr| widen_flags(repr, is_widened));
        Some(all)
    }

    /// An enum with a tag of its own is a pair if all its variants with data have one like scalar.
    fn of_tagged(&mut self, tag: Scalar, filled: &[Vec<Member>]) -> Option<Vec<Repr>> {
        let (mut payload, mut all) = (None::<Scalar>, Vec::new());
        for fields in filled {
            let [field] = &fields[..] else { return Some(vec![Repr::Memory]) };
            let reprs = self.of_field(field)?;
            let Some(Repr::Scalars(scalars)) = reprs.first() else {
                return Some(vec![Repr::Memory]);
            };
            let shape = |it: Scalar| (it.offset, it.size, it.class == ScalarClass::Float);
            match scalars[..] {
                [own] if payload.is_none_or(|other| shape(other) == shape(own)) => {
                    payload = payload.filter(|it| it.class == ScalarClass::Pointer).or(Some(own));
                }
                _ => return Some(vec![Repr::Memory]),
            }
            all.extend(reprs.into_iter().filter(|repr| *repr == Repr::Memory));
        }
        let mut own = self.laid_out_as([tag].into_iter().chain(payload).collect());
        widen_flags(&mut own, |scalar| scalar.offset > 0);
        all.push(own);
        Some(all)
    }
}

/// Makes whole bytes of the flags that may hold other values too.
fn widen_flags(repr: &mut Repr, is_widened: impl Fn(&Scalar) -> bool) {
    let Repr::Scalars(scalars) = repr else { return };
    for scalar in scalars.iter_mut().filter(|it| it.class == ScalarClass::Flag && is_widened(it)) {
        scalar.class = ScalarClass::Integer;
    }
}
