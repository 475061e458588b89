//! Types as a cast spells them.

use probe_host::error::{Error, Result};

use super::cursor::Parser;
use crate::lang::ast::{Derived, ExprKind, TypeName};
use crate::lang::lexer::Token;
use crate::lang::type_words::{self, NoType};

impl Parser<'_> {
    pub(super) fn type_name(&mut self) -> Result<TypeName> {
        let start = self.here().start;
        let (base, length) = type_words::base_type(self.words());
        self.skip(length);
        let base = base.map_err(|fault| match fault {
            NoType::LacksName => self.expected("a type's name"),
            NoType::Mismatched => Error::request("C has no such type").at(self.since(start)),
        })?;
        let derived = self.declarator()?;
        TypeName::new(base, derived, self.since(start))
    }

    /// Pointers apply first, then the arrays from the right, then what is in parentheses.
    fn declarator(&mut self) -> Result<Vec<Derived>> {
        let mut derived = Vec::new();
        while self.eat("*") {
            derived.push(Derived::Pointer);
            self.skip(type_words::qualifiers(self.words()));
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
