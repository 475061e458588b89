//! Turns BTF's entries into the common model of types. What is damaged becomes opaque.

use super::Btf;
use super::raw::{self, Entry};
use crate::debuginfo::types::{
    Body, IntClass, Kind, MAX_TYPE_DEPTH, Member, Prototype, Record, Tag, Type,
};

/// Records are read lazily, so a real type is small. A circular prototype would branch for ages.
const MAX_NODES: usize = 2000;

const INT_SIGNED: u32 = 1 << 24;
const INT_BOOL: u32 = 4 << 24;

struct Conversion {
    btf: &'static Btf,
    nodes: usize,
}

impl Btf {
    pub(super) fn ty(&'static self, id: u32) -> Type {
        Conversion { btf: self, nodes: 0 }.ty(id, 0)
    }

    fn name(&self, offset: u32) -> Option<String> {
        self.string(offset).map(str::to_owned)
    }

    /// What a declaration stands for, unless different types have that name.
    fn definition(&'static self, tag: Tag, declaration: Entry) -> Option<Entry> {
        let mut found = self.definitions(Some(tag), self.string(declaration.name)?);
        let (_, first) = found.next()?;
        let outline = |entry: Entry| {
            let members = entry.items().map(|[name, _, offset]| (self.bytes(name), offset));
            (entry.size_or_type, members.collect::<Vec<_>>())
        };
        found
            .all(|(_, other)| tag != Tag::Enum && outline(other) == outline(first))
            .then_some(first)
    }

    fn record(&'static self, tag: Tag, entry: Entry) -> Kind {
        Kind::Record(Record::new(tag, self.name(entry.name), move || {
            let entry =
                if entry.kind == raw::FORWARD { self.definition(tag, entry)? } else { entry };
            let members = entry.items().map(|item| self.member(item, entry.flag)).collect();
            Some(Body::plain(entry.size_or_type.into(), members))
        }))
    }

    fn member(&'static self, [name, id, offset]: [u32; 3], offset_has_width: bool) -> Member {
        let (bit_offset, bits) = if offset_has_width {
            (u64::from(offset & 0xff_ffff), Some((offset >> 24) as u8))
        } else {
            let (skipped, bits) = self.narrowed_int(id).unzip();
            (u64::from(offset) + u64::from(skipped.unwrap_or(0)), bits)
        };
        let bits = bits.filter(|bits| *bits != 0);
        Member { name: self.name(name), ty: self.ty(id), bit_offset, bits }
    }

    /// The older encoding of a bit-field: its integer type has an offset and a width.
    fn narrowed_int(&self, mut id: u32) -> Option<(u8, u8)> {
        for _ in 0..MAX_TYPE_DEPTH {
            let entry = self.entry(id)?;
            match entry.kind {
                raw::TYPEDEF..=raw::RESTRICT | raw::TYPE_TAG => id = entry.size_or_type,
                raw::INT => {
                    let [bits, _, skipped, _] = *entry.tail.first()?;
                    let is_whole = u64::from(bits) == u64::from(entry.size_or_type) * 8;
                    return (skipped != 0 || !is_whole).then_some((skipped, bits));
                }
                _ => return None,
            }
        }
        None
    }

    fn int(&self, entry: Entry) -> Option<Kind> {
        let [encoding] = entry.items().next()?;
        let (name, size) = (self.name(entry.name)?, scalar_size(entry)?);
        let class = match name.as_str() {
            _ if encoding & INT_BOOL != 0 => IntClass::Bool,
            "char" if size == 1 => IntClass::Char,
            _ => IntClass::Number,
        };
        Some(Kind::Int { name, size, signed: encoding & INT_SIGNED != 0, class })
    }

    fn enumeration(&'static self, entry: Entry) -> Option<Kind> {
        let definition = entry.tail.is_empty().then(|| self.definition(Tag::Enum, entry));
        let entry = definition.flatten().unwrap_or(entry);
        let values =
            entry.enumerators().filter_map(|(name, value)| Some((value, self.name(name)?)));
        Some(Kind::Enum {
            name: self.name(entry.name),
            size: scalar_size(entry)?,
            signed: entry.flag,
            values: values.collect(),
        })
    }
}

fn scalar_size(entry: Entry) -> Option<u8> {
    u8::try_from(entry.size_or_type).ok().filter(|size| size.is_power_of_two() && *size <= 16)
}

impl Conversion {
    fn ty(&mut self, id: u32, depth: usize) -> Type {
        self.nodes += 1;
        match id {
            0 => Some(Type::void()),
            _ if depth >= MAX_TYPE_DEPTH || self.nodes > MAX_NODES => None,
            _ => self.btf.entry(id).and_then(|entry| self.entry(entry, depth + 1)),
        }
        .unwrap_or_else(|| Type::opaque("<damaged type>"))
    }

    fn entry(&mut self, entry: Entry, depth: usize) -> Option<Type> {
        let btf = self.btf;
        let mut target = || self.ty(entry.size_or_type, depth);
        let kind = match entry.kind {
            raw::INT => btf.int(entry)?,
            raw::FLOAT => Kind::Float { name: btf.name(entry.name)?, size: scalar_size(entry)? },
            raw::ENUM | raw::ENUM64 => btf.enumeration(entry)?,
            raw::UNION => btf.record(Tag::Union, entry),
            raw::FORWARD if entry.flag => btf.record(Tag::Union, entry),
            raw::STRUCT | raw::FORWARD => btf.record(Tag::Struct, entry),
            raw::POINTER => Kind::Pointer(target()),
            raw::TYPEDEF => Kind::Typedef { name: btf.name(entry.name)?, target: target() },
            raw::CONST => Kind::Qualified { word: "const", target: target() },
            raw::VOLATILE => Kind::Qualified { word: "volatile", target: target() },
            raw::RESTRICT | raw::TYPE_TAG => return Some(target()),
            raw::ARRAY => {
                let [element, _, len] = entry.items().next()?;
                // BTF gives a flexible array the length 0.
                Kind::Array {
                    element: self.ty(element, depth),
                    len: (len != 0).then_some(len.into()),
                }
            }
            raw::PROTOTYPE => Kind::Function(self.prototype(entry, depth)?),
            _ => return None,
        };
        Some(kind.into())
    }

    fn prototype(&mut self, entry: Entry, depth: usize) -> Option<Prototype> {
        let result = self.ty(entry.size_or_type, depth);
        let mut prototype = Prototype { result, parameters: Vec::new(), variadic: false };
        for [name, id] in entry.items() {
            match id {
                _ if self.nodes > MAX_NODES => return None,
                0 => prototype.variadic = true,
                _ => prototype.parameters.push((self.btf.name(name), self.ty(id, depth))),
            }
        }
        Some(prototype)
    }
}
