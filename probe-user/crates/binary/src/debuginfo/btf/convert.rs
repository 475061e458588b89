//! Turns BTF's entries into the common model of types. What is damaged becomes opaque.

use probe_common::arch::Arch;

use super::Btf;
use super::raw::{self, Entry};
use crate::types::{Body, IntClass, Kind, MAX_TYPE_DEPTH, Member, Prototype, Record, Tag, Type};

const INT_SIGNED: u32 = 1 << 24;
const INT_BOOL: u32 = 4 << 24;

impl Btf {
    pub(super) fn ty(&'static self, id: u32) -> Type {
        self.nested(id, 0)
    }

    fn nested(&'static self, id: u32, depth: usize) -> Type {
        if let Some(known) = self.types.borrow().get(&id) {
            return known.clone();
        }
        let ty = match id {
            0 => Type::void(),
            _ if depth > MAX_TYPE_DEPTH => return Type::too_complex(),
            _ => {
                // A type that contains itself finds this placeholder, which ends the recursion.
                let damaged = Type::opaque("<damaged type>");
                self.types.borrow_mut().insert(id, damaged.clone());
                self.entry(id).and_then(|entry| self.convert(entry, depth + 1)).unwrap_or(damaged)
            }
        };
        self.types.borrow_mut().insert(id, ty.clone());
        ty
    }

    fn convert(&'static self, entry: Entry, depth: usize) -> Option<Type> {
        let target = || self.nested(entry.size_or_type, depth);
        let kind = match entry.kind {
            raw::INT => self.int(entry)?,
            raw::FLOAT => {
                Kind::float(Arch::HOST, self.name(entry.name)?, entry.size_or_type.into())
            }
            raw::ENUM | raw::ENUM64 => self.enumeration(entry)?,
            raw::UNION => self.record(Tag::Union, entry),
            raw::FORWARD if entry.flag => self.record(Tag::Union, entry),
            raw::STRUCT | raw::FORWARD => self.record(Tag::Struct, entry),
            raw::POINTER => Kind::Pointer(target()),
            raw::TYPEDEF => Kind::Typedef { name: self.name(entry.name)?, target: target() },
            raw::CONST => Kind::Qualified { word: "const", target: target() },
            raw::VOLATILE => Kind::Qualified { word: "volatile", target: target() },
            raw::RESTRICT => return Some(target()),
            raw::TYPE_TAG => match self.string(entry.name) {
                Some("user") => Kind::Qualified { word: "__user", target: target() },
                Some("percpu") => Kind::Qualified { word: "__percpu", target: target() },
                _ => return Some(target()),
            },
            raw::ARRAY => {
                let [element, _, len] = entry.items().next()?;
                // BTF gives a flexible array the length 0.
                return Some(self.nested(element, depth).array((len != 0).then_some(len.into())));
            }
            raw::PROTOTYPE => {
                let typed = entry.items().filter(|[_, id]| *id != 0);
                Kind::Function(Prototype {
                    result: target(),
                    parameters: typed
                        .map(|[name, id]| (self.name(name), self.nested(id, depth)))
                        .collect(),
                    variadic: entry.items().any(|[_, id]| id == 0),
                })
            }
            _ => return None,
        };
        Some(kind.into())
    }

    fn name(&self, offset: u32) -> Option<String> {
        self.string(offset).map(str::to_owned)
    }

    /// What a declaration stands for, unless different types have that name.
    fn definition(&'static self, tag: Tag, declaration: Entry) -> Option<Entry> {
        let name = self.string(declaration.name)?;
        let (_, first) = self.definitions(Some(tag), name).next()?;
        (!self.is_ambiguous(tag, name)).then_some(first)
    }

    /// Whether different files of the kernel have different types of this name.
    pub fn is_ambiguous(&'static self, tag: Tag, name: &str) -> bool {
        let mut found = self.definitions(Some(tag), name);
        let Some((_, first)) = found.next() else { return false };
        let outline = |entry: Entry| {
            let members = entry.items().map(|[name, _, offset]| (self.bytes(name), offset));
            (entry.size_or_type, members.collect::<Vec<_>>())
        };
        found.any(|(_, other)| tag == Tag::Enum || outline(other) != outline(first))
    }

    fn record(&'static self, tag: Tag, entry: Entry) -> Kind {
        Kind::Record(Record::new(tag, self.name(entry.name), move || {
            let entry =
                if entry.kind == raw::FORWARD { self.definition(tag, entry)? } else { entry };
            let members = entry.items().filter_map(|item| self.member(item, entry.flag)).collect();
            Some(Body::plain(entry.size_or_type.into(), members))
        }))
    }

    fn member(
        &'static self,
        [name, id, offset]: [u32; 3],
        offset_has_width: bool,
    ) -> Option<Member> {
        let (bit_offset, bits) = if offset_has_width {
            (u64::from(offset & 0xff_ffff), Some((offset >> 24) as u8))
        } else {
            let (skipped, bits) = self.narrowed_int(id).unzip();
            (u64::from(offset) + u64::from(skipped.unwrap_or(0)), bits)
        };
        let bits = bits.filter(|bits| *bits != 0);
        (bits <= Some(64)).then(|| Member {
            name: self.name(name),
            ty: self.ty(id),
            bit_offset,
            bits,
        })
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
            size: scalar_size(entry).filter(|size| *size <= 8)?,
            signed: entry.is_signed_enum(),
            values: values.collect(),
        })
    }
}

fn scalar_size(entry: Entry) -> Option<u8> {
    u8::try_from(entry.size_or_type).ok().filter(|size| size.is_power_of_two() && *size <= 16)
}
