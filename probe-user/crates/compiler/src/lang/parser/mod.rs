//! The parser of both dialects. `script/syntax` adds what stands around a script's actions; this file
//! adds what stands around a value of `attach`: a name before it, and a conversion after it.

mod cursor;
mod expression;
mod statement;
#[cfg(test)]
mod tests;
mod type_name;

use std::rc::Rc;

use probe_host::error::{Error, Result};

pub(crate) use self::cursor::Parser;
pub(crate) use self::expression::binary_operator;
pub(crate) use self::statement::{discarding, is_parameter};
pub(crate) use self::type_name::sized_integer;
use super::ast::{Argument, Conversion, Expr, ExprKind, SourceFile, TypeName};
use super::lexer::{Token, split_outside_brackets, tokenize};
use super::{Dialect, check_length, excerpt};

const CONVERSIONS: [(&str, Conversion); 19] = [
    ("u8", Conversion::Integer { bits: 8, signed: false }),
    ("u16", Conversion::Integer { bits: 16, signed: false }),
    ("u32", Conversion::Integer { bits: 32, signed: false }),
    ("u64", Conversion::Integer { bits: 64, signed: false }),
    ("s8", Conversion::Integer { bits: 8, signed: true }),
    ("s16", Conversion::Integer { bits: 16, signed: true }),
    ("s32", Conversion::Integer { bits: 32, signed: true }),
    ("s64", Conversion::Integer { bits: 64, signed: true }),
    ("x8", Conversion::Hex { bits: 8 }),
    ("x16", Conversion::Hex { bits: 16 }),
    ("x32", Conversion::Hex { bits: 32 }),
    ("x64", Conversion::Hex { bits: 64 }),
    ("x", Conversion::Radix(16)),
    ("o", Conversion::Radix(8)),
    ("string", Conversion::String),
    ("ustring", Conversion::UserString),
    ("symbol", Conversion::Symbol),
    ("bytes", Conversion::Bytes),
    ("raw", Conversion::Raw),
];

/// Parses `[NAME=]EXPR[:TYPE]`. `is_type` is asked only where the syntax can't tell a cast, as in
/// `(a)-b`, and either answer gives a tree.
pub fn parse_argument(text: &str, is_type: &dyn Fn(&str) -> bool) -> Result<Argument> {
    parse_whole(text, "expression", is_type, |parser| {
        let name = match (parser.peek(0), parser.peek(1)) {
            (Token::Word(name), Token::Sign("=")) => Some((*name).to_owned()),
            _ => None,
        };
        if name.is_some() {
            parser.skip(2);
        }
        let mut expr = parser.expression()?;
        let conversion = conversion_of(&mut expr, parser, &Token::End)?;
        Ok(Argument { name, expr, conversion })
    })
}

pub fn parse_type_name(text: &str) -> Result<TypeName> {
    parse_whole(text, "type", &|_| true, |parser| parser.type_name())
}

/// Splits at the commas that are outside brackets and quotes. Empty items are kept.
pub fn split_list(mut text: &str) -> Vec<&str> {
    let mut items = Vec::new();
    while let Some((item, rest)) = split_outside_brackets(text, b",", false) {
        items.push(item.trim());
        text = rest;
    }
    items.push(text.trim());
    items
}

fn parse_whole<T>(
    text: &str,
    what: &str,
    is_type: &dyn Fn(&str) -> bool,
    parse: impl FnOnce(&mut Parser<'_>) -> Result<T>,
) -> Result<T> {
    check_length(text, what)?;
    let file = Rc::new(SourceFile { name: None, text: text.to_owned() });
    let parsed = tokenize(&file.text).and_then(|tokens| {
        let mut parser = Parser::new(&file, tokens, Dialect::Attach, is_type);
        let parsed = parse(&mut parser)?;
        match parser.peek(0) {
            Token::End => Ok(parsed),
            Token::Sign(close @ (")" | "]")) => {
                Err(Error::request(format!("this `{close}` closes nothing")).at(parser.here()))
            }
            Token::Sign(",") => Err(parser
                .expected(&format!("the end of the {what}"))
                .hint("give each value as an argument of its own")),
            _ => Err(parser.expected(&format!("the end of the {what}"))),
        }
    });
    parsed.map_err(|error| error.within(text))
}

/// Takes the `:TYPE` between an expression and `end`, if there is one.
fn conversion_of(
    expr: &mut Expr,
    parser: &mut Parser<'_>,
    end: &Token<'_>,
) -> Result<Option<Conversion>> {
    let conversion = parser.eat(":").then(|| conversion(parser, end)).transpose()?;
    // A fetch has no type of its own, so this also says what lies at its address.
    if let ExprKind::Fetch { bits: read, .. } = &mut expr.kind {
        match conversion {
            Some(Conversion::Integer { bits, .. } | Conversion::Hex { bits }) => *read = Some(bits),
            Some(Conversion::String | Conversion::UserString) => *read = None,
            _ => {}
        }
    }
    Ok(conversion)
}

fn conversion(parser: &mut Parser<'_>, end: &Token<'_>) -> Result<Conversion> {
    const KNOWN: &str =
        "the types are u8 to u64, s8 to s64, x8 to x64, x, o, string, ustring, symbol and bytes";
    let word = parser.word("a type after `:`").map_err(|error| error.hint(KNOWN))?;
    let range = parser.behind();
    let Some((_, conversion)) = CONVERSIONS.into_iter().find(|(name, _)| *name == word) else {
        return Err(Error::request(format!("there is no type `:{}`", excerpt(word)))
            .at(range)
            .suggest(word, CONVERSIONS.map(|(name, _)| name))
            .hint(KNOWN));
    };
    if ![end, &Token::End].contains(&parser.peek(0)) {
        return Err(Error::request(format!("`:{word}` must be at the very end"))
            .at(range)
            .hint("within an expression, use a cast"));
    }
    Ok(conversion)
}
