//! Types as casts and declarations spell them.

use probe_binary::types::Tag;
use probe_host::error::{Error, Result};

use super::cursor::Parser;
use super::lexer::Token;
use super::unsupported;
use crate::lang::ast::{BaseType, Derived, TypeName};
use crate::lang::type_words::{self, NoType};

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
        is_integer || word == "typeof" || type_words::start_type(self.words())
    }

    pub(super) fn tag(&self) -> Option<Tag> {
        type_words::tag(self.words())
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
        // A pointer to an array is `int8[4] *`.
        derived.extend(self.pointers());
        TypeName::new(base, derived, self.since(start).range)
    }

    pub(super) fn base_type(&mut self) -> Result<BaseType> {
        let start = self.here().start;
        let (base, length) = type_words::base_type(self.words());
        self.skip(length);
        let refused = |error: Error| Err(error.at(self.since(start).range));
        match base {
            Ok(BaseType::Named(None, name)) if name == "typeof" => {
                refused(unsupported("`typeof`").hint("name the type"))
            }
            Ok(BaseType::Named(None, name)) => {
                Ok(sized_integer(&name).unwrap_or(BaseType::Named(None, name)))
            }
            Ok(base) => Ok(base),
            Err(NoType::LacksName) => Err(self.expected("a type's name")),
            Err(NoType::Mismatched) => refused(Error::request("C has no such type")),
        }
    }

    pub(super) fn pointers(&mut self) -> Vec<Derived> {
        let mut derived = Vec::new();
        while self.eat("*") {
            derived.push(Derived::Pointer);
            self.skip(type_words::qualifiers(self.words()));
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
}
