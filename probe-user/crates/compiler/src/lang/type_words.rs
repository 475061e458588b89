//! The words of a C type, which expressions and scripts spell alike.
//!
//! Each function is given the words that come next in the text, up to the first other token.

use probe_binary::types::{MAX_TYPE_DEPTH, Tag};
use probe_host::error::{Error, Result, TextRange};

use super::ast::{BaseType, Derived, TypeName};

const QUALIFIERS: [&str; 6] = ["const", "volatile", "restrict", "__restrict", "__user", "__rcu"];
const SPECIFIERS: [&str; 12] = [
    "void", "bool", "_Bool", "char", "short", "int", "long", "__int128", "signed", "unsigned",
    "float", "double",
];

/// Why words make no type.
pub enum NoType {
    LacksName,
    /// Specifiers that don't go together, as in `short long`.
    Mismatched,
}

/// Whether the words can only be a type.
pub(crate) fn start_type<'a>(words: impl Iterator<Item = &'a str> + Clone) -> bool {
    words.clone().next().is_some_and(is_keyword) || tag(words).is_some()
}

pub fn tag<'a>(mut words: impl Iterator<Item = &'a str>) -> Option<Tag> {
    match (words.next()?, words.next()) {
        // In C, `class` is an ordinary name.
        ("struct", _) | ("class", Some(_)) => Some(Tag::Struct),
        ("union", _) => Some(Tag::Union),
        ("enum", _) => Some(Tag::Enum),
        _ => None,
    }
}

/// How many of the words are `const` and the like.
pub(crate) fn qualifiers<'a>(words: impl Iterator<Item = &'a str>) -> usize {
    words.take_while(|word| QUALIFIERS.contains(word)).count()
}

/// The type before any `*` or `[`, and how many words were read for it.
pub(crate) fn base_type<'a>(
    words: impl Iterator<Item = &'a str> + Clone,
) -> (Result<BaseType, NoType>, usize) {
    let keywords: Vec<&str> = words.clone().take_while(|word| is_keyword(word)).collect();
    let specifiers: Vec<&str> =
        keywords.iter().copied().filter(|word| SPECIFIERS.contains(word)).collect();
    if !specifiers.is_empty() {
        return (built_in(specifiers).ok_or(NoType::Mismatched), keywords.len());
    }
    let tag = tag(words.clone().skip(keywords.len()));
    let before_name = keywords.len() + usize::from(tag.is_some());
    let mut rest = words.skip(before_name);
    match rest.next() {
        Some(name) => (Ok(BaseType::Named(tag, name.into())), before_name + 1 + qualifiers(rest)),
        None => (Err(NoType::LacksName), before_name),
    }
}

fn is_keyword(word: &str) -> bool {
    SPECIFIERS.contains(&word) || QUALIFIERS.contains(&word)
}

/// The type that specifiers name, in whatever order they come.
fn built_in(mut words: Vec<&str>) -> Option<BaseType> {
    let sign = words.iter().position(|word| matches!(*word, "signed" | "unsigned"));
    let signed = sign.map(|at| words.remove(at) == "signed");
    words.sort_unstable();
    let integer = |bits| BaseType::Integer { bits, signed: signed.unwrap_or(true) };
    Some(match (signed, words.as_slice()) {
        (None, ["void"]) => BaseType::Void,
        (None, ["bool" | "_Bool"]) => BaseType::Bool,
        (None, ["char"]) => BaseType::Char,
        (None, ["float"]) => BaseType::Float { size: 4 },
        (None, ["double"]) => BaseType::Float { size: 8 },
        (None, ["double", "long"]) => BaseType::Float { size: 16 },
        (_, ["char"]) => integer(8),
        (_, ["short"] | ["int", "short"]) => integer(16),
        (_, [] | ["int"]) => integer(32),
        (_, ["long"] | ["int", "long"] | ["long", "long"] | ["int", "long", "long"]) => integer(64),
        (_, ["__int128"]) => integer(128),
        _ => return None,
    })
}

impl TypeName {
    pub fn new(base: BaseType, derived: Vec<Derived>, range: TextRange) -> Result<Self> {
        if derived.len() > MAX_TYPE_DEPTH {
            let message = format!("this type has more than {MAX_TYPE_DEPTH} levels");
            return Err(Error::request(message).at(range));
        }
        Ok(Self { base, derived, range })
    }
}
