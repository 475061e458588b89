//! The bytes that handlers send to user space or use as keys, and how to read them.
//!
//! Every record starts with the id of its [`Layout`], in 4 bytes. So does an aggregate's key, unless
//! the aggregate gives its slots. Numbers are little-endian, and offsets count from the record's start.

use std::sync::Arc;

use crate::Status;
use crate::arch::{Arch, Register};
use crate::meaning::Meaning;
use crate::plan::{Side, TableId};
use crate::script::{Action, Rendering};
use crate::stack::StackView;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub purpose: Purpose,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// An event: a [`Header`], then the values. The first stack of each side is the event's own.
    Event,
    /// The key of a row in an aggregate's table.
    Key,
    /// One hit for all the aggregates that live in user space: a [`Header`], and the fields of
    /// their key. For each aggregate in the plan's order, `values` has its 64-bit input, if it takes one.
    Sample { values: Vec<Option<Slot>> },
    /// The stacks of a span that has opened: a [`Header`], then the 8 bytes by which a
    /// [`Shape::SentStack`] refers to them.
    Stacks,
    /// Something for user space to do, with the fields as its arguments.
    Action(Action),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub name: String,
    pub slot: Slot,
}

/// Where one value stands in a record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub offset: u32,
    /// The offset of a byte that holds 0, or the code of the [`Status`] that replaces the value.
    pub status: Option<u32>,
    pub shape: Shape,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    /// A value that is known at compile time to be absent. It takes no room.
    Absent(Status),
    Integer(Bits, Style),
    Bool(Bits),
    /// The enumerators' values are extended to 64 bits as the value itself is.
    Enum(Bits, Names),
    /// An IEEE number of 4 or 8 bytes, or with 10 the x87's extended form.
    Float {
        size: u8,
    },
    /// 8 bytes.
    Pointer,
    /// 8 bytes. Text adds the error's name to an `ERR_PTR`.
    KernelPointer,
    /// The first slot is the value. Text adds the second, where that is there and not empty, or
    /// with `replaces` shows it in the value's place.
    Explained {
        slots: Box<[Slot; 2]>,
        replaces: bool,
    },
    /// An address to show by name: 8 bytes, then the pid in 4 (or [`UNKNOWN`]).
    Symbol,
    /// Laid out as `Symbol`: a return address, shown as the name of the function that called.
    Caller,
    /// Laid out as `Symbol`: a program counter, shown as a part of its place in the source. With
    /// `is_past`, the instruction that is meant ends there.
    Source {
        part: SourcePart,
        is_past: bool,
    },
    /// Up to `size` bytes, ended by a NUL if fewer. With more than `max` it is `truncated` there.
    String {
        size: u32,
        max: u32,
    },
    /// A `String` that is at most `length` bytes long. An absent or negative length sets no bound.
    BoundedString {
        size: u32,
        max: u32,
        length: Box<Slot>,
    },
    /// A string that may hold NULs: room for `size` bytes, then its whole length in 8. With more
    /// than `max` it is `truncated` there.
    Text {
        size: u32,
        max: u32,
    },
    /// A [`TailHeader`] for the bytes of a string.
    TailText,
    /// A [`TailHeader`] for items that lie `stride` bytes apart. Each is read by `item`, whose
    /// offsets count from the item's start. A map's item is a `List` of its key and its value.
    Collection {
        item: Box<Slot>,
        stride: u32,
        kind: CollectionKind,
    },
    /// The index of one of these, in 4 bytes.
    Choice(Vec<Alternative>),
    /// `size` bytes that are read by a slot whose offsets count from their start.
    Packed {
        slot: Box<Slot>,
        size: u32,
    },
    /// An index into the plan's labels, in 4 bytes. It is shown as a string.
    Label,
    /// At most `max` bytes, shown in hex.
    Bytes {
        max: u32,
        count: Count,
    },
    /// Has as many of the items as `count` says.
    List {
        items: Vec<Slot>,
        count: Count,
    },
    /// A tuple, be it a script's or Rust's, is a struct whose members are `0`, `1` and so on.
    Struct(Vec<Field>),
    Rendered(Rendering),
    /// A [`crate::path::PathHeader`]. It is no value: the reader of paths decodes it.
    Path,
    /// A [`StackHeader`], then `size` bytes at most.
    Stack {
        form: StackForm,
        size: u32,
    },
    /// 8 bytes: the key in `table` of a row that is laid out as a `Stack`.
    InternedStack {
        form: StackForm,
        size: u32,
        table: TableId,
        view: StackView,
    },
    /// 8 bytes: the id of an earlier record of [`Purpose::Stacks`].
    SentStack(Side, StackView),
}

impl Shape {
    /// Whose stack it is, if it is a stack.
    pub fn stack_side(&self) -> Option<Side> {
        match self {
            Self::Stack { form, .. } | Self::InternedStack { form, .. } => Some(form.side()),
            Self::SentStack(side, _) => Some(*side),
            _ => None,
        }
    }

    /// Its members, if it is a tuple.
    pub fn tuple(&self) -> Option<&[Field]> {
        match self {
            Self::Struct(members) if members.first()?.name == "0" => Some(members),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SourcePart {
    Function,
    File,
    Line,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CollectionKind {
    pub is_map: bool,
    /// The order of its items means nothing, so they are shown sorted.
    pub is_hashed: bool,
}

/// One of the things that a value can be.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Alternative {
    /// A name alone, such as `None`.
    Word(String),
    /// A name with its content, such as `Some(7)`.
    Variant(String, Slot),
    /// A name with several values that have none, such as `Pair(1, 2)`.
    TupleVariant(String, Vec<Slot>),
    /// An object, with the name of the type that it turned out to have.
    Object(String, Slot),
    Plain(Slot),
}

/// Says where a value's content is in the record's *tail*, which follows all that has a fixed size.
pub struct TailHeader;

impl TailHeader {
    /// How many bytes or items the source had, in 8 bytes.
    pub const TOTAL: u32 = 0;
    /// How many of them are there, in 4 bytes.
    pub const KEPT: u32 = 8;
    /// Where they start, in 4 bytes. It counts from where the slot's own offset does.
    pub const START: u32 = 12;
    pub const SIZE: u32 = 16;
}

/// An integer of `count` bits (1 to 64) that starts `shift` bits (0 to 7) into the slot's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bits {
    pub shift: u8,
    pub count: u8,
    pub signed: bool,
}

impl Bits {
    pub fn whole(count: u8, signed: bool) -> Self {
        Self { shift: 0, count, signed }
    }
}

pub type Names = Arc<[(u64, String)]>;

/// How an integer is shown. All but `Hex` and `Octal` are plain numbers in JSON.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Style {
    Decimal,
    Hex,
    Octal,
    /// Text adds the character.
    Char,
    /// Text adds the error's name to -4095 to -1.
    Errno,
    /// Nanoseconds.
    Duration,
    /// Text adds the constant's name.
    Named(Names),
    Meaning(Arc<Meaning>),
}

impl From<Meaning> for Style {
    fn from(meaning: Meaning) -> Self {
        Self::Meaning(meaning.into())
    }
}

/// How many elements the source had. With more than the record has room for, it is `truncated`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Count {
    Fixed(u64),
    /// The number is the slot's first 8 bytes.
    Leading,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StackForm {
    /// What [`crate::plan::Stmt::Stack`] writes.
    Addresses(Side),
    /// What [`crate::plan::Stmt::UserState`] writes. It is last in its record, which may end early.
    UserState,
}

impl StackForm {
    pub fn side(self) -> Side {
        match self {
            Self::Addresses(side) => side,
            Self::UserState => Side::User,
        }
    }
}

/// Stands for a pid, tid or uid that can't be known.
pub const UNKNOWN: u32 = u32::MAX;

/// The offsets of what every event starts with. Numbers have 4 bytes, but the time has 8.
pub struct Header;

impl Header {
    pub const LAYOUT: u32 = 0;
    /// The site's [`crate::plan::Site::owner`].
    pub const SITE: u32 = 4;
    pub const TIME: u32 = 8;
    pub const CPU: u32 = 16;
    pub const PID: u32 = 20;
    pub const TID: u32 = 24;
    pub const UID: u32 = 28;
    /// 16 bytes; empty where it can't be known.
    pub const COMM: u32 = 32;
    pub const SIZE: u32 = 48;
}

/// The offsets of what a stack starts with.
pub struct StackHeader;

impl StackHeader {
    /// The site's [`crate::plan::Site::owner`].
    pub const SITE: u32 = 0;
    /// For a user stack.
    pub const PID: u32 = 4;
    /// The size in bytes of what follows the header.
    pub const LENGTH: u32 = 8;
    /// At a program's return, the address of the instruction that the handler was written for, in
    /// 8 bytes; else 0. The stack itself starts where the probe stands.
    pub const EXIT: u32 = 16;
    pub const SIZE: u32 = 24;
}

/// The start of what [`crate::plan::Stmt::UserState`] writes: a word for each of [`Self::registers`].
pub struct UserState;

impl UserState {
    pub const WORDS: usize = 4;
    pub const SIZE: u32 = 8 * Self::WORDS as u32;
    /// The offset of the stack pointer.
    pub const STACK_POINTER: u32 = 8;

    /// Without a link register, the last word means nothing.
    pub fn registers(arch: Arch) -> [Register; Self::WORDS] {
        let last = arch.link_register().unwrap_or(arch.frame_pointer());
        [arch.program_counter(), arch.stack_pointer(), arch.frame_pointer(), last]
    }
}

/// The bytes before the first NUL, or all of them.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or(bytes)
}

impl Slot {
    /// The slots of its items, members or alternatives.
    pub fn inner_slots(&self) -> impl Iterator<Item = &Self> {
        let (items, members, alternatives): (&[Self], &[Field], &[Alternative]) = match &self.shape
        {
            Shape::List { items, .. } => (items, &[], &[]),
            Shape::Collection { item: only, .. } | Shape::Packed { slot: only, .. } => {
                (std::slice::from_ref(only), &[], &[])
            }
            Shape::Explained { slots, .. } => (&slots[..], &[], &[]),
            Shape::Struct(members) => (&[], members, &[]),
            Shape::Choice(alternatives) => (&[], &[], alternatives),
            _ => (&[], &[], &[]),
        };
        let contents = alternatives.iter().flat_map(|alternative| match alternative {
            Alternative::Word(_) => &[],
            Alternative::TupleVariant(_, slots) => &slots[..],
            Alternative::Variant(_, slot)
            | Alternative::Object(_, slot)
            | Alternative::Plain(slot) => std::slice::from_ref(slot),
        });
        items.iter().chain(members.iter().map(|member| &member.slot)).chain(contents)
    }
}
