//! The bytes of BTF: its header, and the record of each type.

use probe_host::error::{Error, Result};

pub(super) const INT: u8 = 1;
pub(super) const POINTER: u8 = 2;
pub(super) const ARRAY: u8 = 3;
pub(super) const STRUCT: u8 = 4;
pub(super) const UNION: u8 = 5;
pub(super) const ENUM: u8 = 6;
pub(super) const FORWARD: u8 = 7;
pub(super) const TYPEDEF: u8 = 8;
pub(super) const VOLATILE: u8 = 9;
pub(super) const CONST: u8 = 10;
pub(super) const RESTRICT: u8 = 11;
pub(super) const FUNCTION: u8 = 12;
pub(super) const PROTOTYPE: u8 = 13;
pub(super) const VARIABLE: u8 = 14;
pub(super) const SECTION: u8 = 15;
pub(super) const FLOAT: u8 = 16;
pub(super) const DECLARATION_TAG: u8 = 17;
pub(super) const TYPE_TAG: u8 = 18;
pub(super) const ENUM64: u8 = 19;
/// These three describe inlined copies. They are only skipped.
pub(super) const PARAMETER_LOCATION: u8 = 20;
pub(super) const LOCATION_LIST: u8 = 21;
pub(super) const LOCATION_SECTION: u8 = 22;

/// The magic number in little-endian order, then the version.
pub(super) const SIGNATURE: [u8; 3] = [0x9f, 0xeb, 1];

/// BTF is made of these, but needn't be aligned in memory.
pub(super) type Word = [u8; 4];

pub(super) fn damaged(what: &str) -> Error {
    Error::system(format!("the BTF can't be read: {what}"))
}

/// The types and the strings.
pub(super) fn sections(bytes: &[u8]) -> Result<(&[Word], &[u8])> {
    if !bytes.starts_with(&SIGNATURE) {
        return Err(damaged("it doesn't start as little-endian BTF of version 1 does"));
    }
    let field = |index| header_field(bytes, index);
    let section =
        |index: usize| bytes.get(field(1)?..)?.get(field(index)?..)?.get(..field(index + 1)?);
    let (types, strings) = section(2).zip(section(4)).ok_or_else(|| damaged("it is cut short"))?;
    Ok((types.as_chunks().0, strings))
}

/// How many words the entry at the start of `words` has, by the table of each kind's layout that newer
/// BTF carries.
pub(super) fn length_by_layout(bytes: &[u8], words: &[Word]) -> Option<usize> {
    const HEADER_WITH_LAYOUTS: usize = 32;
    let field = |index| header_field(bytes, index);
    let after_header = bytes.get(field(1).filter(|size| *size >= HEADER_WITH_LAYOUTS)?..)?;
    let layouts: &[Word] = after_header.get(field(6)?..)?.get(..field(7)?)?.as_chunks().0;
    let (kind, count) = kind_and_count(words.get(1)?);
    let [once, each, ..] = layouts.get(usize::from(kind))?.map(usize::from);
    Some(Entry::HEAD_WORDS + (once + count * each).div_ceil(size_of::<Word>()))
}

fn header_field(bytes: &[u8], index: usize) -> Option<usize> {
    bytes.as_chunks().0.get(index).map(|word: &Word| u32::from_le_bytes(*word) as usize)
}

fn kind_and_count(info: &Word) -> (u8, usize) {
    (info[3] & 0x7f, u32::from_le_bytes([info[0], info[1], info[2], 0]) as usize)
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) name: u32,
    pub(super) kind: u8,
    pub(super) flag: bool,
    /// A size in bytes or the id of another type, by kind.
    pub(super) size_or_type: u32,
    pub(super) tail: &'static [Word],
    /// The BTF is of a kind that doesn't say which enums are signed.
    pub(super) may_lack_sign: bool,
}

impl Entry {
    pub(super) const HEAD_WORDS: usize = 3;

    /// Whether `words` starts with a kind that was added after this was written.
    pub(super) fn is_of_later_kind(words: &[Word]) -> bool {
        words.get(1).is_some_and(|info| kind_and_count(info).0 > LOCATION_SECTION)
    }

    /// The entry that `words` starts with, unless it is cut short or of an unknown kind.
    pub(super) fn read(words: &'static [Word]) -> Option<Self> {
        let ([name, info, size_or_type], rest) = words.split_first_chunk()?;
        let (kind, count) = kind_and_count(info);
        let len = match kind {
            POINTER | FORWARD..=FUNCTION | FLOAT | TYPE_TAG => 0,
            INT | VARIABLE | DECLARATION_TAG => 1,
            ARRAY => 3,
            ENUM | PROTOTYPE => 2 * count,
            STRUCT | UNION | SECTION | ENUM64 | LOCATION_SECTION => 3 * count,
            PARAMETER_LOCATION => 1 + count,
            LOCATION_LIST => count,
            _ => return None,
        };
        Some(Self {
            name: u32::from_le_bytes(*name),
            kind,
            flag: info[3] & 0x80 != 0,
            size_or_type: u32::from_le_bytes(*size_or_type),
            tail: rest.get(..len)?,
            may_lack_sign: false,
        })
    }

    /// The tail, as items of `N` words.
    pub(super) fn items<const N: usize>(self) -> impl Iterator<Item = [u32; N]> {
        self.tail.as_chunks::<N>().0.iter().map(|item| item.map(u32::from_le_bytes))
    }

    /// Before Linux 6.0 no enum has the flag for its sign. There, one whose large values are all
    /// small negative numbers is taken to be signed.
    pub(super) fn is_signed_enum(self) -> bool {
        const SMALLEST: i32 = -4095;
        let values = || self.items().map(|[_, value]| value.cast_signed());
        let looks_signed =
            || values().all(|value| value >= SMALLEST) && values().any(|value| value < 0);
        self.flag || (self.kind == ENUM && self.may_lack_sign && looks_signed())
    }

    /// The name and the value of each, extended to 64 bits. Nothing unless this is an enum.
    pub(super) fn enumerators(self) -> impl Iterator<Item = (u32, u64)> {
        let is_signed = self.is_signed_enum();
        let narrow =
            self.items().take_while(move |_| self.kind == ENUM).map(move |[name, value]| {
                let signed = i64::from(value.cast_signed()).cast_unsigned();
                (name, if is_signed { signed } else { value.into() })
            });
        let wide = self.items().take_while(move |_| self.kind == ENUM64);
        narrow.chain(wide.map(|[name, low, high]| (name, u64::from(high) << 32 | u64::from(low))))
    }
}
