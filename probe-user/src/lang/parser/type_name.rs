//! Types as a cast spells them.

use super::cursor::Parser;
use crate::debuginfo::types::{MAX_TYPE_DEPTH, Tag};
use crate::error::{Error, Result};
use crate::lang::ast::{BaseType, Derived, ExprKind, TypeName};
use crate::lang::lexer::Token;

pub(crate) const QUALIFIERS: [&str; 6] =
    ["const", "volatile", "restrict", "__restrict", "__user", "__rcu"];
pub(crate) const SPECIFIERS: [&str; 12] = [
    "void", "bool", "_Bool", "char", "short", "int", "long", "__int128", "signed", "unsigned",
    "float", "double",
];

/// The type that specifiers name, in whatever order they come.
pub(crate) fn built_in(mut words: Vec<&str>) -> Option<BaseType> {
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

impl Parser<'_> {
    /// Whether what comes next can only be a type.
    pub(super) fn sees_type_keyword(&self) -> bool {
        self.sees_one_of(&SPECIFIERS) || self.sees_one_of(&QUALIFIERS) || self.tag().is_some()
    }

    pub(super) fn type_name(&mut self) -> Result<TypeName> {
        let start = self.here().start;
        let base = self.base_type()?;
        let derived = self.declarator()?;
        if derived.len() > MAX_TYPE_DEPTH {
            let message = format!("this type has more than {MAX_TYPE_DEPTH} levels");
            return Err(Error::request(message).at(self.here()));
        }
        Ok(TypeName { base, derived, range: self.since(start) })
    }

    fn sees_one_of(&self, words: &[&str]) -> bool {
        matches!(self.peek(0), Token::Word(word) if words.contains(word))
    }

    fn tag(&self) -> Option<Tag> {
        match (self.peek(0), self.peek(1)) {
            // In C, `class` is an ordinary name.
            (Token::Word("struct"), _) | (Token::Word("class"), Token::Word(_)) => {
                Some(Tag::Struct)
            }
            (Token::Word("union"), _) => Some(Tag::Union),
            (Token::Word("enum"), _) => Some(Tag::Enum),
            _ => None,
        }
    }

    fn skip_qualifiers(&mut self) {
        while self.sees_one_of(&QUALIFIERS) {
            self.skip(1);
        }
    }

    fn base_type(&mut self) -> Result<BaseType> {
        self.skip_qualifiers();
        let start = self.here().start;
        let mut words = Vec::new();
        while self.sees_one_of(&SPECIFIERS) {
            words.push(self.word("a type")?.0);
            self.skip_qualifiers();
        }
        if !words.is_empty() {
            return built_in(words)
                .ok_or_else(|| Error::request("C has no such type").at(self.since(start)));
        }
        let tag = self.tag();
        self.skip(tag.is_some().into());
        let (name, _) = self.word("a type's name")?;
        self.skip_qualifiers();
        Ok(BaseType::Named(tag, name.to_owned()))
    }

    /// Pointers apply first, then the arrays from the right, then what is in parentheses.
    fn declarator(&mut self) -> Result<Vec<Derived>> {
        let mut derived = Vec::new();
        while self.eat("*") {
            derived.push(Derived::Pointer);
            self.skip_qualifiers();
        }
        let mut inner = Vec::new();
        if self.sees("(") && *self.peek(1) == Token::Sign("*") {
            let open = self.expect("(")?;
            inner = self.nested(Self::declarator)?;
            self.close(")", open)?;
            if self.sees("(") {
                return Err(Error::request("a function's type can't be spelled here")
                    .at(self.here())
                    .hint("to see which function a pointer names, write `EXPR:symbol`"));
            }
        }
        let mut arrays = Vec::new();
        while self.sees("[") {
            let open = self.expect("[")?;
            let &Token::Literal(ExprKind::Integer { value, .. }) = self.peek(0) else {
                return Err(self.expected("the array's length, as a number"));
            };
            self.skip(1);
            self.close("]", open)?;
            arrays.push(Derived::Array(value));
        }
        derived.extend(arrays.into_iter().rev().chain(inner));
        Ok(derived)
    }
}
