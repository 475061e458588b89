//! The two layouts of Go's maps. Both keep their entries in groups of eight.

use probe_binary::types::{Kind, Type};
use probe_common::plan::{Expr, HandlerBuilder, LocalId, Space, Stmt, Word};

use super::swiss_tables::{EMPTY_GROUPS, TOP_BITS, full_slots, take_first};
use super::{Cursor, Walk, detour, expect};
use crate::values::Operand;
use crate::values::library::paths::{find, load_word, offset};

/// The keys or the values of a group.
struct Column {
    ty: Type,
    offset: u64,
    stride: u64,
    is_boxed: bool,
}

/// Eight control bytes, then the entries.
struct Group {
    size: u64,
    columns: Vec<Column>,
    space: Space,
}

impl Group {
    /// `is_boxed` says whether the key (0) or the value (1) is kept behind a pointer of that type.
    fn new(ty: &Type, space: Space, is_boxed: impl Fn(usize, &Type) -> bool) -> Option<Self> {
        let column = |(position, (arrays, member)): (usize, (&str, &str))| {
            let array = find(ty, arrays)?;
            let Kind::Array { element, .. } = array.ty.kind() else { return None };
            let own = match array.name.as_deref() {
                Some("slots") => find(element, member)?,
                _ => probe_binary::types::Member::whole(element),
            };
            let (offset, stride) = ((array.bit_offset + own.bit_offset) / 8, element.size()?);
            Some(Column { is_boxed: is_boxed(position, &own.ty), ty: own.ty, offset, stride })
        };
        let places = [("slots|keys", "key"), ("slots|values|elems", "elem")];
        let columns = places.into_iter().enumerate().map(column).collect::<Option<_>>()?;
        Some(Self { size: ty.size()?, columns, space })
    }

    /// The rest of a step, which takes the next of the `pending` slots of the group at `address`.
    fn cursor(
        &self,
        builder: &mut HandlerBuilder,
        address: LocalId,
        pending: LocalId,
        start: Vec<Stmt>,
        advance: Vec<Stmt>,
    ) -> Cursor {
        let slot = builder.local();
        let mut step = vec![detour(pending.equals(0), advance)];
        step.extend(take_first(pending, slot));
        let cell = |column: &Column| {
            let cell = Operand::at(
                column.ty.clone(),
                address + slot * column.stride + column.offset,
                self.space,
            );
            cell.dereference().ok().filter(|_| column.is_boxed).unwrap_or(cell)
        };
        Cursor {
            start: [start, vec![pending.set(0), address.set(0)]].concat(),
            step,
            entry: self.columns.iter().map(cell).collect(),
        }
    }
}

/// Before Go 1.24: an array of buckets, each with a chain of overflow buckets. While the map grows,
/// an entry is either in the old array or in the new.
pub(in crate::values::library) struct GoBuckets {
    /// The address and the length of the old array, and of the new.
    arrays: [(Expr, Expr); 2],
    overflow: u64,
    group: Group,
}

impl GoBuckets {
    pub(in crate::values::library) fn new(
        map: &Operand,
        is_boxed: impl Fn(usize, &Type) -> bool,
    ) -> Option<Self> {
        const SAME_SIZE_GROWTH: u64 = 8;
        let (bucket, old) = (map.target_type("buckets")?, map.word("oldbuckets")?);
        let length = Expr::Const(1) << map.word("B")?;
        let old_length = &length >> (map.word("flags")? & SAME_SIZE_GROWTH).is_zero();
        let arrays =
            [(old.clone(), old.select(old_length, 0.into())), (map.word("buckets")?, length)];
        Some(Self {
            arrays,
            overflow: offset(&bucket, "overflow")?,
            group: Group::new(&bucket, map.space, is_boxed)?,
        })
    }
}

impl Walk for GoBuckets {
    fn cursor(&self, builder: &mut HandlerBuilder) -> Cursor {
        let [bucket, next, pending] = builder.locals();
        let ([(old, old_length), (new, length)], Group { size, space, .. }) =
            (&self.arrays, &self.group);
        let in_array =
            next.below(old_length).select(old + next * *size, new + (next - old_length) * *size);
        // A byte below 5 marks a slot that is empty or has moved. Adding 123 carries the others
        // into their top bits.
        let is_at_least_five =
            (((pending & !TOP_BITS) + 0x7b7b_7b7b_7b7b_7b7b) | pending) & TOP_BITS;
        let advance = vec![
            Stmt::when(bucket.into(), vec![bucket.set(load_word(*space, bucket + self.overflow))]),
            Stmt::when(
                bucket.equals(0),
                vec![
                    expect(next.below(old_length + length)),
                    bucket.set(in_array),
                    next.set(next + 1),
                ],
            ),
            pending.set(load_word(*space, bucket.into())),
            pending.set(is_at_least_five),
        ];
        self.group.cursor(builder, bucket, pending, vec![next.set(0)], advance)
    }

    fn turns(&self, entries: u32) -> u32 {
        2 * entries + EMPTY_GROUPS
    }
}

/// Since Go 1.24: a directory of tables, each with an array of groups. A small map has one group in
/// the place of the directory.
pub(in crate::values::library) struct GoSwissMap {
    directory: Expr,
    tables: Expr,
    /// The offsets in a table of its first index in the directory, its groups, and their last index.
    table: [u64; 3],
    group: Group,
}

impl GoSwissMap {
    pub(in crate::values::library) fn new(
        map: &Operand,
        is_boxed: impl Fn(usize, &Type) -> bool,
    ) -> Option<Self> {
        let table = map.get("dirPtr")?.dereference().ok()?.dereference().ok()?;
        let [index, groups, mask] =
            ["index", "groups.data", "groups.lengthMask"].map(|it| offset(&table.ty, it));
        let group = Group::new(&table.target_type("groups.data")?, map.space, is_boxed)?;
        Some(Self {
            directory: map.word("dirPtr")?,
            tables: map.word("dirLen")?,
            table: [index?, groups?, mask?],
            group,
        })
    }
}

impl Walk for GoSwissMap {
    fn cursor(&self, builder: &mut HandlerBuilder) -> Cursor {
        let [group, next_group, groups_left, table, next_table, pending] = builder.locals();
        let Group { size, space, .. } = self.group;
        let [index, groups, mask] = self.table.map(|offset| load_word(space, table + offset));
        // Several entries of the directory may lead to one table.
        let open_table = vec![
            expect(next_table.below(&self.tables)),
            table.set(load_word(space, &self.directory + next_table * 8)),
            Stmt::when(
                index.equals(next_table),
                vec![next_group.set(groups), groups_left.set(mask + 1)],
            ),
            next_table.set(next_table + 1),
        ];
        let advance = vec![
            detour(groups_left.equals(0), open_table),
            group.set(next_group),
            next_group.set(next_group + size),
            groups_left.set(groups_left - 1),
            pending.set(full_slots(load_word(space, group.into()))),
        ];
        let start = vec![
            next_group.set(&self.directory),
            groups_left.set((&self.tables).equals(0)),
            next_table.set(0),
        ];
        self.group.cursor(builder, group, pending, start, advance)
    }

    fn turns(&self, entries: u32) -> u32 {
        2 * entries + EMPTY_GROUPS
    }
}
