//! The types of libstdc++ and libc++. The former's members start with `_M_`, the latter's with `__`.

use std::rc::Rc;

use probe_binary::types::{Kind, Member, Type};
use probe_common::plan::{Expr, Word};
use probe_common::record::CollectionKind;

use super::paths::{argument, find, load_word, offset, offset_after};
use super::walks::{Chain, Node, RedBlackTree};
use super::{Arm, Choice, Content, Items, Recogniser, Storage, Tenure, Text, View};
use crate::values::{Form, Operand};

pub(super) static TYPES: &[(&str, Recogniser)] = &[
    ("basic_string", gnu_string),
    ("basic_string", llvm_string),
    ("basic_string_view", string_view),
    ("path", |it| gnu_string(&it.get("_M_pathname")?)),
    ("path", |it| llvm_string(&it.get("__pn_")?)),
    ("vector", bit_vector),
    ("vector", vector),
    ("array", array),
    ("span", span),
    ("initializer_list", |it| borrowed(it, "_M_array|__begin_", it.word("_M_len|__size_")?)),
    ("deque", gnu_deque),
    ("deque", llvm_deque),
    ("list", list),
    ("map", |it| tree(it, true)),
    ("multimap", |it| tree(it, true)),
    ("set", |it| tree(it, false)),
    ("multiset", |it| tree(it, false)),
    ("unordered_map", |it| hash_table(it, true)),
    ("unordered_multimap", |it| hash_table(it, true)),
    ("unordered_set", |it| hash_table(it, false)),
    ("unordered_multiset", |it| hash_table(it, false)),
    ("unique_ptr", unique_pointer),
    ("shared_ptr", |it| pointer(it.get("_M_ptr|__ptr_")?)),
    ("optional", optional),
    ("variant", variant),
];

/// The address of the characters, unless they are wide.
fn characters(object: &Operand, paths: &str) -> Option<Expr> {
    object.word(paths).filter(|_| object.target_type(paths).and_then(|it| it.size()) == Some(1))
}

fn gnu_string(it: &Operand) -> Option<View> {
    const SHORT: u64 = 15;
    let (data, length) = (characters(it, "_M_dataplus._M_p")?, it.word("_M_string_length")?);
    // A short string has its characters in the place of the capacity.
    let capacity = it.get("_M_allocated_capacity")?;
    let is_short = match capacity.address().ok()?.location.bits(0, 64) {
        Expr::Absent(_) => (&length).at_most(SHORT),
        own => own.equals(&data),
    };
    let fits = (&length).at_most(is_short.select(SHORT.into(), capacity.number().ok()?.value));
    Some(View::Text(Text {
        is_terminated: true,
        ..Text::new(data, length, Tenure::Owned).given(fits)
    }))
}

fn llvm_string(it: &Operand) -> Option<View> {
    let (long, short) =
        (it.get("__r_.__value_.__l|__rep_.__l")?, it.get("__r_.__value_.__s|__rep_.__s")?);
    let (is_long, short_length, capacity) = match short.word("__is_long_") {
        // The capacity is stored in pairs of bytes.
        Some(is_long) => (is_long, short.word("__size_")?, long.word("__cap_")? * 2),
        None if offset(&long.ty, "__cap_")? == 0 => {
            (short.word("__size_")? & 1, short.word("__size_")? >> 1, long.word("__cap_")?)
        }
        None => return None,
    };
    let inline = short.get("__data_")?;
    let length = is_long.clone().select(long.word("__size_")?, short_length);
    let fits = (&length).below(is_long.clone().select(capacity, inline.ty.size()?.into()));
    let text = Text::new(characters(&long, "__data_")?, length, Tenure::Owned).given(fits);
    Some(View::Text(Text {
        inline: Some((is_long.is_zero(), inline)),
        is_terminated: true,
        ..text
    }))
}

fn string_view(it: &Operand) -> Option<View> {
    let data = characters(it, "_M_str|__data_|__data")?;
    Some(View::Text(Text::new(data, it.word("_M_len|__size_|__size")?, Tenure::Borrowed)))
}

fn vector(it: &Operand) -> Option<View> {
    const START: &str = "_M_impl._M_start|__begin_";
    let (element, start) = (it.target_type(START)?, it.word(START)?);
    let end = it.word("_M_impl._M_finish|__end_")?;
    let limit = it.word("_M_impl._M_end_of_storage|__end_cap_.__value_|__cap_")?;
    let (size, bytes) = (element.size().filter(|size| *size > 0)?, &end - &start);
    let items = Items::contiguous(element, start.clone(), &bytes / size, it.space, Tenure::Owned)?;
    let items = items.given(start.at_most(&end)).given(end.at_most(limit));
    Some(View::Items(items.given((bytes % size).is_zero())))
}

/// `vector<bool>` packs its elements into words.
fn bit_vector(it: &Operand) -> Option<View> {
    it.ty.record()?.name.as_deref()?.strip_prefix("vector<bool,")?;
    let (start, space) = (it.word("_M_impl._M_start._M_p|__begin_")?, it.space);
    let count = it.word("__size_").or_else(|| {
        Some(
            (it.word("_M_impl._M_finish._M_p")? - &start) * 8
                + it.word("_M_impl._M_finish._M_offset")?,
        )
    })?;
    let bit = move |index: Expr| {
        Operand::computed(Type::bool(), load_word(space, &start + &index / 64 * 8) >> index, space)
    };
    Some(View::Items(Items::sequence(Storage::Indexed(Rc::new(bit)), count)))
}

fn array(it: &Operand) -> Option<View> {
    let array = it.get("_M_elems|__elems_")?;
    let Kind::Array { len: Some(len), .. } = *array.ty.kind() else { return None };
    Some(View::Array(array.in_form(Form::Slice(len.into()))))
}

fn borrowed(it: &Operand, start: &str, count: Expr) -> Option<View> {
    let (element, start) = (it.target_type(start)?, it.word(start)?);
    Items::contiguous(element, start, count, it.space, Tenure::Borrowed).map(View::Items)
}

fn span(it: &Operand) -> Option<View> {
    let fixed = || {
        let (_, extent) = it.ty.record()?.name.as_deref()?.rsplit_once(", ")?;
        extent.trim_end_matches(['>', 'U', 'L']).parse::<u64>().ok().map(Expr::Const)
    };
    let count = it.word("_M_extent._M_extent_value|__size_|__size").or_else(fixed)?;
    borrowed(it, "_M_ptr|__data_|__data", count)
}

/// A deque's elements lie in blocks of `per_block`, to which the array at `blocks` points.
fn deque(
    it: &Operand,
    element: Type,
    [blocks, skipped, per_block, count]: [Expr; 4],
) -> Option<Items> {
    let (size, space) = (element.size()?, it.space);
    let at = move |index: Expr| {
        let position = index + &skipped;
        let block = load_word(space, &blocks + &position / &per_block * 8);
        Operand::at(element.clone(), block + position % &per_block * size, space)
    };
    Some(Items::sequence(Storage::Indexed(Rc::new(at)), count))
}

fn gnu_deque(it: &Operand) -> Option<View> {
    let (first, end) = (it.get("_M_impl._M_start")?, it.get("_M_impl._M_finish")?);
    let element = first.target_type("_M_cur")?;
    let size = element.size().filter(|size| *size > 0)?;
    let within = |place: &Operand, name| Some((place.word(name)? - place.word("_M_first")?) / size);
    let (blocks, per_block) = (first.word("_M_node")?, within(&first, "_M_last")?);
    let (skipped, span) = (within(&first, "_M_cur")?, (end.word("_M_node")? - &blocks) / 8);
    let count = &span * &per_block + within(&end, "_M_cur")? - &skipped;
    let is_sound = (&skipped).below(&per_block) & span.below(it.word("_M_impl._M_map_size")?);
    Some(View::Items(deque(it, element, [blocks, skipped, per_block, count])?.given(is_sound)))
}

fn llvm_deque(it: &Operand) -> Option<View> {
    let element = argument(&it.ty, 0)?;
    let size = element.size().filter(|size| *size > 0)?;
    let per_block = if size < 256 { 4096 / size } else { 16 };
    let (blocks, skipped) = (it.word("__map_.__begin_")?, it.word("__start_")?);
    let count = it.word("__size_.__value_|__size_")?;
    let fits = (&skipped + &count).at_most((it.word("__map_.__end_")? - &blocks) / 8 * per_block);
    Some(View::Items(deque(it, element, [blocks, skipped, per_block.into(), count])?.given(fits)))
}

fn list(it: &Operand) -> Option<View> {
    const LINKS: u64 = 16;
    let (head, element) = (it.get("_M_impl._M_node|__end_")?, argument(&it.ty, 0)?);
    let node = Node::new(offset_after(LINKS, &element)?, &element, false, it.space)?;
    let (first, next) = (head.word("_M_next|__next_")?, offset(&head.ty, "_M_next|__next_")?);
    let count = it.word("_M_impl._M_node._M_size|__size_alloc_.__value_|__size_")?;
    Some(View::Items(Items::sequence(Storage::Linked(Rc::new(Chain { first, next, node })), count)))
}

/// What a node of a set or a map holds: the key, or the pair of the key and the value.
fn value_type(it: &Operand, is_map: bool) -> Option<Type> {
    let of_allocator = || argument(it.ty.body()?.arguments.last()?, 0);
    match is_map {
        true => it.get("_M_t|_M_h").and_then(|table| argument(&table.ty, 1)).or_else(of_allocator),
        false => argument(&it.ty, 0),
    }
}

fn tree(it: &Operand, is_map: bool) -> Option<View> {
    let (tree, value) = (it.get("_M_t._M_impl|__tree_")?, value_type(it, is_map)?);
    let (links, value_offset) = match tree.get("_M_header") {
        Some(header) => (header.ty.clone(), offset_after(header.ty.size()?, &value)?),
        None => {
            // libc++ starts the value in the padding after the links.
            let end = tree.target_type("__begin_node_")?;
            let links = Operand::at(end, 1.into(), it.space).target_type("__left_")?;
            let allocator = tree.get("__node_alloc_").map(|it| it.ty);
            let allocator = allocator.or_else(|| argument(&tree.get("__pair1_")?.ty, 1));
            let described = allocator.and_then(|it| offset(&argument(&it, 0)?, "__value_"));
            let start =
                described.or_else(|| offset_after(offset(&links, "__is_black_")? + 1, &value));
            (links, start?)
        }
    };
    let walk = RedBlackTree {
        leftmost: tree.word("_M_header._M_left|__begin_node_")?,
        left: offset(&links, "_M_left|__left_")?,
        right: offset(&links, "_M_right|__right_")?,
        parent: offset(&links, "_M_parent|__parent_")?,
        node: Node::new(value_offset, &value, is_map, it.space)?,
    };
    let count = tree.word("_M_node_count|__pair3_.__value_|__size_")?;
    Some(View::Items(Items::keyed(walk, count, CollectionKind { is_map, is_hashed: false })))
}

/// Both libraries chain all of a hash table's nodes. libc++ has the hash before the value.
fn hash_table(it: &Operand, is_map: bool) -> Option<View> {
    let (table, value) = (it.get("_M_h|__table_")?, value_type(it, is_map)?);
    let header = if find(&it.ty, "_M_h").is_some() { 8 } else { 16 };
    let node = Node::new(offset_after(header, &value)?, &value, is_map, it.space)?;
    let first =
        table.word("_M_before_begin._M_nxt|__p1_.__value_.__next_|__first_node_.__next_")?;
    let count = table.word("_M_element_count|__p2_.__value_|__size_")?;
    let kind = CollectionKind { is_map, is_hashed: true };
    Some(View::Items(Items::keyed(Chain { first, next: 0, node }, count, kind)))
}

fn pointer(member: Operand) -> Option<View> {
    matches!(member.ty.kind(), Kind::Pointer(_)).then_some(View::Pointer(member))
}

fn unique_pointer(it: &Operand) -> Option<View> {
    let Some(tuple) = it.get("_M_t._M_t") else {
        return pointer(it.get("__ptr_.__value_|__ptr_")?);
    };
    // A tuple lays its first element last, after a deleter that takes room.
    let elements = tuple.ty.members_called("_M_head_impl").into_iter();
    let pointers = elements.filter(|it| matches!(it.ty.kind(), Kind::Pointer(_)));
    pointer(tuple.field(&pointers.max_by_key(|it| it.bit_offset)?))
}

fn optional(it: &Operand) -> Option<View> {
    let value = find(&it.ty, "_M_payload._M_payload._M_value|_M_payload._M_payload|__val_")?;
    let tag = it.get("_M_payload._M_engaged|__engaged_")?.location.bits(0, 8).extend(8, false);
    let arm = |name: &str, tag, content| Arm { name: name.into(), tag: Some(tag), content };
    let arms = vec![arm("nullopt", 0, Content::Nothing), arm("value", 1, Content::One(value))];
    Some(View::Choice(Choice { tag, arms }))
}

/// The alternatives lie in a chain of unions, each with the first of them and with the rest.
fn variant(it: &Operand) -> Option<View> {
    let (storage, index) = (
        find(&it.ty, "_M_u|__impl_.__data|__impl.__data")?,
        it.get("_M_index|__impl_.__index|__impl.__index")?,
    );
    let unions =
        std::iter::successors(Some(storage.ty.clone()), |ty| Some(find(ty, "_M_rest|__tail")?.ty));
    let types = unions.take(256).map_while(|ty| match find(&ty, "_M_first") {
        Some(first) => argument(&first.ty, 0),
        None => Some(find(&ty, "__head.__value")?.ty),
    });
    let arm = |(at, ty): (u64, Type)| {
        let content = Content::Numbered(Member { ty, ..storage.clone() });
        Arm { name: at.to_string(), tag: Some(at), content }
    };
    let mut arms: Vec<Arm> = (0..).zip(types).map(arm).collect();
    let bits = u8::try_from(index.ty.size()?.checked_mul(8)?)
        .ok()
        .filter(|bits| (8..=64).contains(bits) && !arms.is_empty())?;
    arms.push(Arm {
        name: "valueless".into(),
        tag: Some(u64::MAX >> (64 - bits)),
        content: Content::Nothing,
    });
    Some(View::Choice(Choice { tag: index.location.bits(0, bits).extend(bits, false), arms }))
}

/// The elements of a `std::tuple`, as members called `0`, `1` and so on. Each is in a base class
/// of its own, whose first template argument is its index.
pub(in crate::values) fn tuple_elements(ty: &Type) -> Option<Vec<Member>> {
    ty.record()?.name.as_deref()?.strip_prefix("tuple<")?;
    let holder = find(ty, "__base_").unwrap_or_else(|| Member::whole(ty));
    let numbered = holder.ty.owned_members().into_iter().map(|it| {
        let (class, arguments) = it.owner.split_once('<')?;
        ["_Head_base", "__tuple_leaf"].contains(&class).then_some(())?;
        let index: usize = arguments.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        Some((index, Member { name: Some(index.to_string()), ..it.member.within(&holder) }))
    });
    let mut elements: Vec<_> = numbered.collect::<Option<_>>()?;
    elements.sort_by_key(|(index, _)| *index);
    let is_complete = elements.iter().map(|(index, _)| *index).eq(0..elements.len());
    is_complete.then(|| elements.into_iter().map(|(_, member)| member).collect())
}
