//! A script's own structs, unions and enums.

use probe_binary::types::Tag;
use probe_host::error::{Error, Result};

use super::constants::fold;
use super::item::Items;
use super::unsupported;
use crate::lang::ast::{BaseType, Derived, TypeName};
use crate::lang::lexer::Token;
use crate::lang::limits::{MAX_MEMBERS, too_many};
use crate::lang::parser::Parser;
use crate::script::ast::{Definition, MemberDefinition, Packing};

impl Parser<'_> {
    /// Takes `struct NAME { … }` or the like, and gives the type that it defines.
    pub(super) fn definition(&mut self, items: &mut Items) -> Result<BaseType> {
        let start = self.here().start;
        let tag = self.tag().ok_or_else(|| self.expected("`struct`, `union` or `enum`"))?;
        self.skip(1);
        let mut packing = Packing::default();
        self.attributes(items, &mut packing)?;
        let name = (!self.sees("{")).then(|| self.word("a name")).transpose()?.map(str::to_owned);
        let mark = self.since(start);
        if let Some(name) = name.as_ref().filter(|_| self.sees(";")) {
            return Ok(BaseType::Named(Some(tag), name.clone()));
        }
        let open = self.expect("{")?;
        if tag == Tag::Enum {
            let values = self.enumerators(items)?;
            items.script.definitions.push(Definition::Enum { name: name.clone(), values });
            let unnamed = BaseType::Integer { bits: 32, signed: true };
            return Ok(name.map_or(unnamed, |name| BaseType::Named(Some(tag), name)));
        }
        let mut members = Vec::new();
        while self.is_before("}") {
            self.nested(|parser| parser.members(items, &mut members))?;
            if members.len() > MAX_MEMBERS {
                return Err(mark.blame(too_many("members", MAX_MEMBERS)));
            }
        }
        self.close("}", open)?;
        self.attributes(items, &mut packing)?;
        let definitions = &mut items.script.definitions;
        let name = name.unwrap_or_else(|| format!("(unnamed {})", definitions.len()));
        definitions.push(Definition::Record { tag, name: name.clone(), members, packing, mark });
        Ok(BaseType::Named(Some(tag), name))
    }

    /// Takes each `__attribute__((…))` that comes next.
    fn attributes(&mut self, items: &Items, packing: &mut Packing) -> Result<()> {
        while self.eat("__attribute__") {
            self.expect("(")?;
            self.expect("(")?;
            self.list(")", |parser| parser.attribute(items, packing))?;
            self.expect(")")?;
        }
        Ok(())
    }

    fn attribute(&mut self, items: &Items, packing: &mut Packing) -> Result<()> {
        match self.word("an attribute")?.trim_matches('_') {
            "packed" => packing.is_packed = true,
            "aligned" => {
                let (open, alignment) = (self.expect("(")?, self.size::<u16>(items)?);
                if !alignment.is_power_of_two() {
                    return Err(Error::request("an alignment is a power of two").at(self.behind()));
                }
                packing.least_alignment = alignment.into();
                self.close(")", open)?;
            }
            _ => {
                let error = unsupported("an attribute other than `packed` and `aligned`");
                return Err(error.at(self.behind()).hint("add members as padding"));
            }
        }
        Ok(())
    }

    fn enumerators(&mut self, items: &mut Items) -> Result<Vec<(String, i64)>> {
        let mut next = 0;
        self.list("}", |parser| {
            let name = parser.word("an enumerator's name")?.to_owned();
            let value = if parser.eat("=") { parser.constant(items)? } else { next };
            next = value.wrapping_add(1);
            items.enumerators.insert(name.clone(), value);
            Ok((name, value))
        })
    }

    /// Takes one declaration, as in `int a, *b;`.
    fn members(&mut self, items: &mut Items, members: &mut Vec<MemberDefinition>) -> Result<()> {
        let start = self.here().start;
        let opens = [1, 2].iter().any(|ahead| *self.peek(*ahead) == Token::Sign("{"));
        let defines = self.tag().is_some() && opens;
        let base = if defines { self.definition(items)? } else { self.base_type()? };
        loop {
            let mut derived = self.pointers();
            let is_unnamed = self.sees(":") || (defines && (self.sees(";") || self.sees("}")));
            let name = if is_unnamed {
                ""
            } else if self.sees("(") {
                let error = unsupported("parentheses in a member's type").at(self.here());
                return Err(error.hint("declare a pointer to a function as `void *`"));
            } else {
                self.word("a member's name")?
            };
            let arrays: Vec<Derived> = self.arrays(|parser| parser.size(items))?;
            derived.extend(arrays);
            let ty = TypeName::new(base.clone(), derived, self.since(start).range)?;
            let bits = self.eat(":").then(|| self.size(items)).transpose()?;
            members.push(MemberDefinition { name: name.to_owned(), ty, bits });
            if !self.eat(",") {
                // As in bpftrace, the last member needs no `;`.
                return if self.sees("}") { Ok(()) } else { self.expect(";").map(drop) };
            }
        }
    }

    fn size<T: TryFrom<i64>>(&mut self, items: &Items) -> Result<T> {
        let start = self.here().start;
        let value = self.constant(items)?;
        let wrong = |_| Error::request(format!("a size can't be {value}"));
        T::try_from(value).map_err(wrong).map_err(|error| self.since(start).blame(error))
    }

    fn constant(&mut self, items: &Items) -> Result<i64> {
        let expr = self.expression()?;
        fold(&expr, &|name| items.enumerators.get(name).copied()).ok_or_else(|| {
            let hint = "use numbers, arithmetic, and names from `#define` or an earlier `enum`";
            expr.mark.blame(Error::request("this is not a constant").hint(hint))
        })
    }
}
