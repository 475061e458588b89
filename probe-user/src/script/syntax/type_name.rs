//! Types as casts and declarations spell them.

use super::cursor::Parser;
use super::lexer::Token;
use super::unsupported;
use crate::debuginfo::types::{MAX_TYPE_DEPTH, Tag};
use crate::error::{Error, Result};
use crate::lang::ast::{BaseType, Derived, TypeName};
use crate::lang::parser::type_name::{QUALIFIERS, SPECIFIERS, built_in};

/// The integers whose names give their size, which so need no debug info.
fn sized_integer(name: &str) -> Option<BaseType> {
    let prefixes =
        [("uint", false), ("int", true), ("u", false), ("s", true), ("__u", false), ("__s", true)];
    let name = name.strip_suffix("_t").unwrap_or(name);
    prefixes.into_iter().find_map(|(prefix, signed)| {
        let bits = name.strip_prefix(prefix)?.parse().ok()?;
        matches!(bits, 8 | 16 | 32 | 64).then_some(BaseType::Integer { bits, signed })
    })
}

impl Parser<'_> {
    /// Whether what comes next can only be a type.
    pub(super) fn sees_type(&self) -> bool {
        let &Token::Word(word) = self.peek(0) else { return false };
        // `u8` and `s32` are also the names of members and variables.
        let is_integer = word.contains("int") && sized_integer(word).is_some();
        is_integer
            || word == "typeof"
            || self.tag().is_some()
            || self.sees_one_of(&SPECIFIERS)
            || self.sees_one_of(&QUALIFIERS)
    }

    pub(super) fn tag(&self) -> Option<Tag> {
        match self.peek(0) {
            Token::Word("struct") => Some(Tag::Struct),
            Token::Word("union") => Some(Tag::Union),
            Token::Word("enum") => Some(Tag::Enum),
            _ => None,
        }
    }

    pub(super) fn type_name(&mut self) -> Result<TypeName> {
        let start = self.here().start;
        let base = self.base_type()?;
        let mut derived = self.pointers();
        derived.extend(self.arrays(|parser| match *parser.peek(0) {
            Token::Integer(len) => {
                parser.skip(1);
                Ok(len)
            }
            _ => Err(parser.expected("the array's length, as a number")),
        })?);
        self.finish_type(start, base, derived)
    }

    pub(super) fn finish_type(
        &self,
        start: usize,
        base: BaseType,
        derived: Vec<Derived>,
    ) -> Result<TypeName> {
        let range = self.since(start).range;
        if derived.len() > MAX_TYPE_DEPTH {
            let message = format!("this type has more than {MAX_TYPE_DEPTH} levels");
            return Err(Error::request(message).at(range));
        }
        Ok(TypeName { base, derived, range })
    }

    pub(super) fn base_type(&mut self) -> Result<BaseType> {
        self.skip_qualifiers();
        if self.sees("typeof") {
            return Err(unsupported("`typeof`").at(self.here()).hint("name the type"));
        }
        let start = self.here().start;
        let mut words = Vec::new();
        while self.sees_one_of(&SPECIFIERS) {
            words.push(self.word("a type")?);
            self.skip_qualifiers();
        }
        if !words.is_empty() {
            let unknown = || Error::request("C has no such type").at(self.since(start).range);
            return built_in(words).ok_or_else(unknown);
        }
        let tag = self.tag();
        self.skip(tag.is_some().into());
        let name = self.word("a type's name")?;
        self.skip_qualifiers();
        let integer = sized_integer(name).filter(|_| tag.is_none());
        Ok(integer.unwrap_or_else(|| BaseType::Named(tag, name.to_owned())))
    }

    pub(super) fn pointers(&mut self) -> Vec<Derived> {
        let mut derived = Vec::new();
        while self.eat("*") {
            derived.push(Derived::Pointer);
            self.skip_qualifiers();
        }
        derived
    }

    /// Innermost first. `[]` has a length of 0.
    pub(super) fn arrays(
        &mut self,
        length: impl Fn(&mut Self) -> Result<u64>,
    ) -> Result<Vec<Derived>> {
        let mut arrays = Vec::new();
        while self.eat("[") {
            let open = self.behind();
            arrays.push(Derived::Array(if self.sees("]") { 0 } else { length(self)? }));
            self.close("]", open)?;
        }
        arrays.reverse();
        Ok(arrays)
    }

    fn sees_one_of(&self, words: &[&str]) -> bool {
        matches!(self.peek(0), Token::Word(word) if words.contains(word))
    }

    fn skip_qualifiers(&mut self) {
        while self.sees_one_of(&QUALIFIERS) {
            self.skip(1);
        }
    }
}
