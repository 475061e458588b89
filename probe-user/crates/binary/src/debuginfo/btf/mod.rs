//! A lazy reader of BTF, the compact type information that most kernels carry.
//!
//! Parsing only finds where each type starts. Names are indexed, and types built, on demand.

mod convert;
mod raw;
#[cfg(test)]
mod tests;

use std::cell::{OnceCell, RefCell};
use std::ffi::CStr;
use std::hash::BuildHasher;

use probe_host::error::Result;
use rustc_hash::{FxBuildHasher, FxHashMap};

use self::raw::{Entry, Word};
use super::names::MAX_NAME;
use crate::types::{Kind, Prototype, Tag, Type};

pub struct Btf {
    /// A module's BTF goes on counting ids and string offsets from the end of the kernel's.
    base: Option<&'static Btf>,
    first_id: usize,
    first_string: usize,
    words: &'static [Word],
    strings: &'static [u8],
    /// Where each of its own types starts in `words`.
    starts: Vec<u32>,
    /// Some enum is marked as signed or has 64 bits. Linux 6.0 added both, so this BTF records the
    /// signs of enums.
    has_enum_signs: bool,
    /// All its types were found. A module's ids go on from their number.
    is_whole: bool,
    /// For each `Namespace`, the hashes of names with their types' ids, sorted.
    indexes: [OnceCell<Vec<(u32, u32)>>; 4],
    types: RefCell<FxHashMap<u32, Type>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Namespace {
    Functions,
    Types,
    Enumerators,
    Variables,
}

impl Namespace {
    /// Where the entry's own name belongs. A mere declaration has no place.
    fn of(entry: Entry) -> Option<Self> {
        match entry.kind {
            _ if entry.name == 0 => None,
            raw::FUNCTION => Some(Self::Functions),
            raw::VARIABLE => Some(Self::Variables),
            raw::ENUM if entry.tail.is_empty() => None,
            raw::INT | raw::FLOAT | raw::TYPEDEF => Some(Self::Types),
            _ => tag(entry).map(|_| Self::Types),
        }
    }
}

fn tag(entry: Entry) -> Option<Tag> {
    match entry.kind {
        raw::STRUCT => Some(Tag::Struct),
        raw::UNION => Some(Tag::Union),
        raw::ENUM | raw::ENUM64 => Some(Tag::Enum),
        _ => None,
    }
}

fn hash(name: &[u8]) -> u32 {
    FxBuildHasher.hash_one(name) as u32
}

impl Btf {
    /// `base` is the kernel's BTF, if this is a module's. The result is never freed, since the
    /// types read from it refer back to it.
    pub fn parse(bytes: &'static [u8], base: Option<&'static Self>) -> Result<&'static Self> {
        let (words, strings) = raw::sections(bytes)?;
        if base.is_some_and(|base| !base.is_whole) {
            return Err(raw::damaged("the kernel's has a kind of type that bprobe doesn't know"));
        }
        let mut starts = Vec::new();
        let (mut at, mut has_enum_signs) = (0, base.is_some_and(|base| base.has_enum_signs));
        while let Some(rest) = words.get(at..).filter(|rest| !rest.is_empty()) {
            if Entry::is_of_later_kind(rest) {
                // The size of this entry is unknown, so the types after it can't be found. They
                // read as damaged.
                let Some(len) = raw::length_by_layout(bytes, rest) else { break };
                starts.push(at as u32);
                at += len;
                continue;
            }
            let entry = Entry::read(rest)
                .ok_or_else(|| raw::damaged("a type is cut short, or of an unknown kind"))?;
            starts.push(at as u32);
            has_enum_signs |= entry.kind == raw::ENUM64 || (entry.kind == raw::ENUM && entry.flag);
            at += Entry::HEAD_WORDS + entry.tail.len();
        }
        Ok(Box::leak(Box::new(Self {
            base,
            first_id: base.map_or(1, |base| base.first_id + base.starts.len()),
            first_string: base.map_or(0, |base| base.first_string + base.strings.len()),
            words,
            strings,
            starts,
            has_enum_signs,
            is_whole: at == words.len(),
            indexes: Default::default(),
            types: RefCell::default(),
        })))
    }

    /// One for each of its own functions of that name.
    pub fn prototypes(&'static self, name: &str) -> Vec<Prototype> {
        let prototype = |(_, function): (u32, Entry)| match self.ty(function.size_or_type).kind() {
            Kind::Function(prototype) => Some(prototype.clone()),
            _ => None,
        };
        self.named(Namespace::Functions, name).filter_map(prototype).collect()
    }

    /// How many 64-bit words the arguments of a function take.
    pub fn argument_words(&'static self, function: &str) -> Option<u8> {
        let prototype = self.prototypes(function).into_iter().next()?;
        let words = prototype.parameters.iter().map(|(_, ty)| Some(ty.size()?.div_ceil(8)));
        words.sum::<Option<u64>>()?.try_into().ok()
    }

    /// Without a tag, finds a typedef or a base type.
    pub fn find_type(&'static self, tag: Option<Tag>, name: &str) -> Option<Type> {
        self.definitions(tag, name).next().map(|(id, _)| self.ty(id))
    }

    /// All that `find_type` can find.
    pub fn type_names(&'static self) -> impl Iterator<Item = &'static str> {
        self.layers().flat_map(|layer| layer.names(Namespace::Types))
    }

    pub fn enumerator(&'static self, name: &str) -> Option<(Type, u64)> {
        let mut enums = self.layers().flat_map(|layer| layer.hashed(Namespace::Enumerators, name));
        enums.find_map(|(id, entry)| {
            let (_, value) =
                entry.enumerators().find(|(own, _)| self.string(*own) == Some(name))?;
            Some((self.ty(id), value))
        })
    }

    pub fn variable_id(&self, name: &str) -> Option<u32> {
        self.named(Namespace::Variables, name).next().map(|(id, _)| id)
    }

    /// A variable's type, and whether it is per-CPU.
    pub fn variable(&'static self, name: &str) -> Option<(Type, bool)> {
        self.layers().find_map(|layer| {
            let (id, variable) = layer.named(Namespace::Variables, name).next()?;
            // Sections come last.
            let per_cpu = layer.entries().rev().find(|(_, entry)| {
                entry.kind == raw::SECTION && layer.string(entry.name) == Some(".data..percpu")
            });
            let is_per_cpu =
                per_cpu.is_some_and(|(_, section)| section.items().any(|[held, _, _]| held == id));
            Some((self.ty(variable.size_or_type), is_per_cpu))
        })
    }

    fn layers(&'static self) -> impl Iterator<Item = &'static Self> {
        std::iter::successors(Some(self), |layer| layer.base)
    }

    fn entry(&self, id: u32) -> Option<Entry> {
        match (id as usize).checked_sub(self.first_id) {
            Some(index) => {
                let entry = Entry::read(self.words.get(*self.starts.get(index)? as usize..)?)?;
                Some(Entry { may_lack_sign: !self.has_enum_signs, ..entry })
            }
            None => self.base?.entry(id),
        }
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = (u32, Entry)> {
        let ids = self.first_id as u32..(self.first_id + self.starts.len()) as u32;
        ids.filter_map(|id| Some((id, self.entry(id)?)))
    }

    fn bytes(&self, offset: u32) -> Option<&'static [u8]> {
        match (offset as usize).checked_sub(self.first_string) {
            Some(at) => {
                let near = self.strings.get(at..self.strings.len().min(at + MAX_NAME))?;
                Some(CStr::from_bytes_until_nul(near).ok()?.to_bytes())
            }
            None => self.base?.bytes(offset),
        }
    }

    /// None for what has no name.
    fn string(&self, offset: u32) -> Option<&'static str> {
        str::from_utf8(self.bytes(offset)?).ok().filter(|name| !name.is_empty())
    }

    fn names(&self, namespace: Namespace) -> impl Iterator<Item = &'static str> {
        let entries =
            self.entries().filter(move |(_, entry)| Namespace::of(*entry) == Some(namespace));
        entries.filter_map(|(_, entry)| self.string(entry.name))
    }

    fn build_index(&self, namespace: Namespace) -> Vec<(u32, u32)> {
        let mut index = Vec::new();
        for (id, entry) in self.entries() {
            let key = |name| Some((hash(self.bytes(name)?), id));
            if namespace == Namespace::Enumerators {
                index.extend(entry.enumerators().filter_map(|(name, _)| key(name)));
            } else if Namespace::of(entry) == Some(namespace) {
                index.extend(key(entry.name));
            }
        }
        index.sort_unstable_by_key(|(hash, id)| u64::from(*hash) << 32 | u64::from(*id));
        index
    }

    /// Its own entries that are filed under the hash of `name`.
    fn hashed(&self, namespace: Namespace, name: &str) -> impl Iterator<Item = (u32, Entry)> {
        let index = self.indexes[namespace as usize].get_or_init(|| self.build_index(namespace));
        let wanted = hash(name.as_bytes());
        let from = index.iter().skip(index.partition_point(|(hash, _)| *hash < wanted));
        from.take_while(move |(hash, _)| *hash == wanted)
            .filter_map(|(_, id)| Some((*id, self.entry(*id)?)))
    }

    fn named(&self, namespace: Namespace, name: &str) -> impl Iterator<Item = (u32, Entry)> {
        self.hashed(namespace, name).filter(move |(_, entry)| self.string(entry.name) == Some(name))
    }

    /// Its own first, then the base's.
    fn definitions(
        &'static self,
        wanted: Option<Tag>,
        name: &str,
    ) -> impl Iterator<Item = (u32, Entry)> {
        let named = self.layers().flat_map(|layer| layer.named(Namespace::Types, name));
        named.filter(move |(_, entry)| tag(*entry) == wanted)
    }
}
