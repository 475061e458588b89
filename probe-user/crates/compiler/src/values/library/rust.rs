//! The types of Rust's standard library, its enums, and its pointers to slices and trait objects.

use std::rc::Rc;

use probe_binary::types::{Kind, MAX_TYPE_DEPTH, Member, Type, Variants};
use probe_common::plan::{Expr, Word};
use probe_common::record::CollectionKind;

use super::paths::{argument, find, offset};
use super::walks::{BTree, Chain, Hashbrown, Node};
use super::{Arm, Choice, Content, Items, Recogniser, Storage, Tenure, Text, View};
use crate::values::Operand;

pub(super) static TYPES: &[(&str, Recogniser)] = &[
    ("String", |it| text(vector(&it.get("vec")?)?, 0)),
    ("OsString", |it| text(vector(&it.get("inner.inner")?)?, 0)),
    ("PathBuf", |it| text(vector(&it.get("inner.inner.inner")?)?, 0)),
    ("CString", c_string),
    ("Cow", cow),
    ("Vec", vector),
    ("VecDeque", ring),
    ("LinkedList", linked_list),
    ("BinaryHeap", |it| vector(&it.get("data")?)),
    ("HashMap", |it| hash_table(&it.get("base.table|table")?, true)),
    ("HashSet", |it| hash_table(&it.get("base.map.table|map.table")?, false)),
    ("BTreeMap", |it| b_tree(it, true)),
    ("BTreeSet", |it| b_tree(&it.get("map")?, false)),
    ("Rc", counted_pointer),
    ("Arc", counted_pointer),
];

/// What is in an `Rc` or an `Arc`, after the counts.
pub(super) const SHARED_VALUE: &str = "value|data";

/// The types that have no fixed name.
pub(super) fn by_shape(it: &Operand, name: &str) -> Option<View> {
    if let Some(variants) = &it.ty.body()?.variants {
        return choice(it, variants).map(View::Choice);
    }
    let (target, tenure) = match name.strip_prefix("alloc::boxed::Box<") {
        Some(rest) => (rest, Tenure::Owned),
        None => (name.strip_prefix("&mut ").or(name.strip_prefix('&'))?, Tenure::Borrowed),
    };
    unsized_target(target, it.target_type("data_ptr")?, it.word("data_ptr")?, it, tenure)
}

/// The text or the slice at `data`. `target` starts with its type's name, and `fat` has its length.
fn unsized_target(
    target: &str,
    element: Type,
    data: Expr,
    fat: &Operand,
    tenure: Tenure,
) -> Option<View> {
    let length = fat.word("length")?;
    match target.split([',', '>']).next()? {
        "str" | "std::path::Path" | "std::ffi::os_str::OsStr" => {
            Some(View::Text(Text::new(data, length, tenure)))
        }
        "core::ffi::c_str::CStr" => Some(View::Text(Text::new(data, length - 1, tenure))),
        _ if target.starts_with('[') => {
            Items::contiguous(element, data, length, fat.space, tenure).map(View::Items)
        }
        _ => None,
    }
}

/// A sequence of bytes as a text, without the `terminator` bytes at its end.
fn text(bytes: View, terminator: u64) -> Option<View> {
    let View::Items(Items {
        storage: Storage::Contiguous { start, element, .. },
        count,
        invariants,
        tenure,
        ..
    }) = bytes
    else {
        return None;
    };
    let text = Text { invariants, ..Text::new(start, count - terminator, tenure) };
    (element.size() == Some(1)).then_some(View::Text(text))
}

fn c_string(it: &Operand) -> Option<View> {
    let bytes = it.get("inner")?;
    text(by_shape(&bytes, bytes.ty.record()?.name.as_deref()?)?, 1)
}

/// A `Cow` of a text or a slice is that, whoever owns it.
fn cow(it: &Operand) -> Option<View> {
    let choice = choice(it, it.ty.body()?.variants.as_ref()?)?;
    let [borrowed, owned] = [0, 1].map(|at| {
        let content = it.field(choice.arms.get(at)?.members().first()?);
        // A program's own `Cow` may hold another.
        content.subject()?.ty.body()?.variants.is_none().then(|| View::of(&content))?
    });
    let either = |borrowed, owned| choice.is(0).select(borrowed, owned);
    match (borrowed?, owned?) {
        (View::Text(a), View::Text(b)) => Some(View::Text(Text::new(
            either(a.data, b.data),
            either(a.length, b.length),
            Tenure::Owned,
        ))),
        (View::Items(a), View::Items(b)) => match (a.storage, b.storage) {
            (
                Storage::Contiguous { element, start, .. },
                Storage::Contiguous { start: other, .. },
            ) => Items::contiguous(
                element,
                either(start, other),
                either(a.count, b.count),
                it.space,
                Tenure::Owned,
            )
            .map(View::Items),
            _ => None,
        },
        _ => None,
    }
}

/// The element type, address and capacity of a `RawVec`.
fn buffer(it: &Operand) -> Option<(Type, Expr, Expr)> {
    Some((
        argument(&it.ty, 0)?,
        it.word("buf.inner.ptr|buf.ptr")?,
        it.word("buf.inner.cap|buf.cap")?,
    ))
}

fn vector(it: &Operand) -> Option<View> {
    let ((element, start, capacity), count) = (buffer(it)?, it.word("len")?);
    let fits = if element.size()? == 0 { 1.into() } else { (&count).at_most(capacity) };
    Some(View::Items(
        Items::contiguous(element, start, count, it.space, Tenure::Owned)?.given(fits),
    ))
}

fn ring(it: &Operand) -> Option<View> {
    let ((element, start, capacity), head, count) =
        (buffer(it)?, it.word("head")?, it.word("len")?);
    let (size, space) = (element.size().filter(|size| *size > 0)?, it.space);
    let fits = (&count).at_most(&capacity);
    let at = move |index| {
        Operand::at(element.clone(), &start + (&head + index) % &capacity * size, space)
    };
    Some(View::Items(Items::sequence(Storage::Indexed(Rc::new(at)), count).given(fits)))
}

/// What an `Option<NonNull<T>>` points to.
fn optional_target(option: &Type) -> Option<Type> {
    argument(&some(option)?.ty, 0)
}

/// The content of an `Option`'s `Some`.
fn some(option: &Type) -> Option<Member> {
    let (_, some) = option.body()?.variants.as_ref()?.all.last()?;
    Some(find(&some.ty, "0")?.within(some))
}

fn linked_list(it: &Operand) -> Option<View> {
    let links = optional_target(&it.get("head")?.ty)?;
    let element = find(&links, "element")?;
    let node = Node::new(element.bit_offset / 8, &element.ty, false, it.space)?;
    let chain = Chain { first: it.word("head")?, next: offset(&links, "next")?, node };
    Some(View::Items(Items::sequence(Storage::Linked(Rc::new(chain)), it.word("len")?)))
}

/// Takes hashbrown's `RawTable`, whose slots are tuples. In a set their second part is `()`.
fn hash_table(table: &Operand, is_map: bool) -> Option<View> {
    let slot = argument(&table.ty, 0)?;
    let parts = ["0", "1"].into_iter().take(1 + usize::from(is_map)).map(|name| find(&slot, name));
    let node = Node { parts: parts.collect::<Option<_>>()?, space: table.space };
    let (count, buckets) = (table.word("table.items")?, table.word("table.bucket_mask")? + 1);
    let is_sound = (&count).at_most(&buckets) & (&buckets & (&buckets - 1)).is_zero();
    let walk =
        Hashbrown { control: table.word("table.ctrl")?, buckets, slot_size: slot.size()?, node };
    Some(View::Items(
        Items::keyed(walk, count, CollectionKind { is_map, is_hashed: true }).given(is_sound),
    ))
}

fn b_tree(it: &Operand, is_map: bool) -> Option<View> {
    let root = it.get("root")?;
    let root = root.field(&some(&root.ty)?);
    let leaf = argument(&root.get("node")?.ty, 0)?;
    let edges = offset(&optional_target(&find(&leaf, "parent")?.ty)?, "edges")?;
    let column = |(position, name)| Some((argument(&it.ty, position)?, offset(&leaf, name)?));
    let columns =
        ["keys", "vals"].into_iter().take(1 + usize::from(is_map)).enumerate().map(column);
    let walk = BTree::new(
        root.word("node")?,
        root.word("height")?,
        &leaf,
        edges,
        columns.collect::<Option<_>>()?,
        it.space,
    )?;
    Some(View::Items(Items::keyed(
        walk,
        it.word("length")?,
        CollectionKind { is_map, is_hashed: false },
    )))
}

/// `Rc` and `Arc`. One of a text or a slice shows that.
fn counted_pointer(it: &Operand) -> Option<View> {
    let pointer = it.get("ptr.pointer")?;
    if let Some(shared) = pointer.element_type() {
        let value = find(shared, SHARED_VALUE)?;
        let address = pointer.number().ok()?.value + value.bit_offset / 8;
        return Some(View::Pointer(Operand::computed(value.ty.pointer(), address, it.space)));
    }
    let value = find(&pointer.target_type("data_ptr")?, SHARED_VALUE)?;
    let (_, target) = it.ty.record()?.name.as_deref()?.split_once('<')?;
    unsized_target(
        target,
        value.ty,
        pointer.word("data_ptr")? + value.bit_offset / 8,
        &pointer,
        Tenure::Owned,
    )
}

fn choice(it: &Operand, variants: &Variants) -> Option<Choice> {
    let bits =
        variants.tag.as_ref().map_or(Some(8), |tag| Some(tag.ty.size()?.clamp(1, 8) as u8 * 8))?;
    let read = |tag: &Member| it.location.bits(tag.bit_offset, bits).extend(bits, false);
    let arm = |(tag, variant): &(Option<u64>, Member)| {
        let fields: Vec<Member> =
            variant.ty.named_members().into_iter().map(|it| it.within(variant)).collect();
        let content = match &fields[..] {
            [] => Content::Nothing,
            [only] if only.name.as_deref() == Some("0") => Content::One(only.clone()),
            [first, ..] if first.name.as_deref() == Some("0") => {
                Content::Tuple(variant.clone(), fields)
            }
            _ => Content::One(variant.clone()),
        };
        Some(Arm {
            name: variant.name.clone()?,
            tag: tag.map(|tag| tag & u64::MAX >> (64 - bits)),
            content,
        })
    };
    // A variant that can't exist, such as the `Err` of an `Infallible`, has no value of the tag either.
    let is_ambiguous = variants.all.iter().filter(|(tag, _)| tag.is_none()).count() > 1;
    let possible = variants
        .all
        .iter()
        .filter(|(tag, it)| !is_ambiguous || tag.is_some() || is_inhabited(&it.ty, &mut 0));
    let arms: Vec<Arm> = possible.map(arm).collect::<Option<_>>()?;
    let defaults = arms.iter().filter(|arm| arm.tag.is_none()).count();
    (defaults <= 1 && !arms.is_empty())
        .then(|| Choice { tag: variants.tag.as_ref().map_or(0.into(), read), arms })
}

/// Whether any value of the type can exist. `visits` ends the search through a damaged type.
fn is_inhabited(ty: &Type, visits: &mut usize) -> bool {
    *visits += 1;
    match (ty.kind(), ty.body()) {
        _ if *visits > MAX_TYPE_DEPTH => true,
        (Kind::Opaque { name, .. }, _) => name != "!",
        (_, Some(body)) => match &body.variants {
            Some(variants) => variants.all.iter().any(|(_, it)| is_inhabited(&it.ty, visits)),
            None => body.members.iter().all(|it| is_inhabited(&it.ty, visits)),
        },
        _ => true,
    }
}
