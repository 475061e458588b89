//! Types as casts and declarations spell them.

use probe_binary::types::{MAX_TYPE_DEPTH, Tag};
use probe_host::error::{Error, Result, TextRange};

use super::Parser;
use crate::lang::ast::{BaseType, Derived, ExprKind, TypeName};
use crate::lang::lexer::Token;

const QUALIFIERS: [&str; 6] = ["const", "volatile", "restrict", "__restrict", "__user", "__rcu"];
const SPECIFIERS: [&str; 12] = [
    "void", "bool", "_Bool", "char", "short", "int", "long", "__int128", "signed", "unsigned",
    "float", "double",
];

impl Parser<'_> {
    /// Whether what comes next can only be a type.
    pub(super) fn sees_type(&self) -> bool {
        let &Token::Word(word) = self.peek(0) else { return false };
        // `u8` and `s32` are also the names of members and variables.
        let is_integer = word.contains("int") && sized_integer(word).is_some();
        is_keyword(word)
            || self.tag().is_some()
            || self.sees_typeof()
            || (self.is_script() && is_integer)
    }

    fn sees_typeof(&self) -> bool {
        self.sees("typeof") && *self.peek(1) == Token::Sign("(")
    }

    /// The `struct`, `union` or `enum` that comes next.
    pub(crate) fn tag(&self) -> Option<Tag> {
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

    pub(super) fn type_name(&mut self) -> Result<TypeName> {
        let start = self.here().start;
        let (base, derived) = (self.base_type()?, self.declarator()?);
        TypeName::new(base, derived, self.since(start).range)
    }

    /// Takes the type before any `*` or `[`.
    pub(crate) fn base_type(&mut self) -> Result<BaseType> {
        let start = self.here().start;
        let mut keywords: Vec<&str> = self.words().take_while(|word| is_keyword(word)).collect();
        self.skip(keywords.len());
        keywords.retain(|word| SPECIFIERS.contains(word));
        if !keywords.is_empty() {
            let mismatch = || Error::request("C has no such type").at(self.since(start).range);
            return built_in(keywords).ok_or_else(mismatch);
        }
        if self.sees_typeof() {
            self.skip(1);
            return self.type_or_value().map(|inner| BaseType::Of(Box::new(inner)));
        }
        let tag = self.tag();
        self.skip(tag.is_some().into());
        let name = &*self.named_type()?;
        self.skip_qualifiers();
        // A script's sized integers need no debug info. In `attach`, a program's own typedef wins.
        match (tag.is_none() && self.is_script(), sized_integer(name)) {
            (true, Some((bits, signed))) => Ok(BaseType::Integer { bits, signed }),
            _ => Ok(BaseType::Named(tag, name.into())),
        }
    }

    /// Takes a type's name, which in Go has its package's before it: `main.Order`.
    fn named_type(&mut self) -> Result<String> {
        let first = self.word("a type's name")?;
        let (Token::Sign("."), &Token::Word(own)) = (self.peek(0), self.peek(1)) else {
            return Ok(first.to_owned());
        };
        self.skip(2);
        Ok(format!("{first}.{own}"))
    }

    /// Takes the `(*main.Order)` of a conversion in Go, if that and a `(` come next. It can't be a
    /// value, since no value can be called.
    pub(super) fn go_pointer_type(&mut self) -> Result<Option<TypeName>> {
        let (position, start) = (self.position, self.here().start);
        let derived = if self.eat("(") { self.pointers() } else { Vec::new() };
        if !derived.is_empty()
            && matches!(self.peek(0), Token::Word(_))
            && let Ok(name) = self.named_type()
            && self.eat(")")
            && self.sees("(")
        {
            let base = BaseType::Named(None, name);
            return TypeName::new(base, derived, self.since(start).range).map(Some);
        }
        self.position = position;
        Ok(None)
    }

    fn skip_qualifiers(&mut self) {
        self.skip(self.words().take_while(|word| QUALIFIERS.contains(word)).count());
    }

    /// Pointers apply first, then the arrays from the right, then what is in parentheses. So a
    /// pointer to an array is C's `int8 (*)[4]`, and also bpftrace's `int8[4] *`.
    fn declarator(&mut self) -> Result<Vec<Derived>> {
        let (mut derived, mut inner) = (self.pointers(), Vec::new());
        if self.sees("(") && *self.peek(1) == Token::Sign("*") {
            let open = self.expect("(")?;
            inner = self.nested(Self::declarator)?;
            self.close(")", open)?;
            if self.sees("(") {
                let how =
                    if self.is_script() { "`ksym(EXPR)` or `usym(EXPR)`" } else { "`EXPR:symbol`" };
                return Err(Error::request("a function's type can't be spelled here")
                    .at(self.here())
                    .hint(format!("to see which function a pointer names, write {how}")));
            }
        }
        derived.extend(self.arrays(|parser| match *parser.peek(0) {
            Token::Literal(ExprKind::Integer { value, .. }) => {
                parser.skip(1);
                Ok(value)
            }
            _ => Err(parser.expected("the array's length, as a number")),
        })?);
        Ok([derived, inner, self.pointers()].concat())
    }

    pub(crate) fn pointers(&mut self) -> Vec<Derived> {
        let mut derived = Vec::new();
        while self.eat("*") {
            derived.push(Derived::Pointer);
            self.skip_qualifiers();
        }
        derived
    }

    /// Innermost first. `[]` has a length of 0.
    pub(crate) fn arrays(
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

/// The width and sign of an integer type whose name gives them, such as `uint8`, `s32` or `int64_t`.
pub(crate) fn sized_integer(name: &str) -> Option<(u8, bool)> {
    let prefixes =
        [("uint", false), ("int", true), ("u", false), ("s", true), ("__u", false), ("__s", true)];
    let name = name.strip_suffix("_t").unwrap_or(name);
    prefixes.into_iter().find_map(|(prefix, signed)| {
        let bits = name.strip_prefix(prefix)?.parse().ok()?;
        matches!(bits, 8 | 16 | 32 | 64).then_some((bits, signed))
    })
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
