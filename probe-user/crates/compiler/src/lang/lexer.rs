//! Cuts an expression into tokens.

use probe_host::error::{Error, Result, TextRange};

use super::ast::ExprKind;
use super::point::has_source_suffix;
use super::{excerpt, literal};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// A name or keyword; after `.` or `->` it may be digits.
    Word(&'a str),
    /// `$name`, without the `$`.
    Context(&'a str),
    Literal(ExprKind),
    Sign(&'static str),
    End,
}

/// Longer signs come before their prefixes.
const SIGNS: [&str; 36] = [
    "->", "..", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "++", "--", "(", ")", "[", "]",
    ".", ",", "?", ":", "=", "+", "-", "*", "/", "%", "&", "|", "^", "~", "!", "<", ">", "@", "{",
    "}",
];

/// The tokens of `text`, without `End`.
pub(super) fn tokenize(text: &str) -> Result<Vec<(Token<'_>, TextRange)>> {
    let mut tokens: Vec<(Token<'_>, TextRange)> = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let start = text.len() - rest.len();
        let (token, len) = read_token(rest, tokens.last().map(|(token, _)| token));
        let range = start..start + len;
        tokens.push((token.map_err(|error| error.at(range.clone()))?, range));
        rest = rest[len..].trim_start();
    }
    Ok(tokens)
}

/// The token at the start of `rest`, and its length, which a faulty one has too.
fn read_token<'a>(rest: &'a str, previous: Option<&Token<'_>>) -> (Result<Token<'a>>, usize) {
    let is_member = matches!(previous, Some(Token::Sign("." | "->")));
    let follows_operand =
        matches!(previous, Some(Token::Word(_) | Token::Context(_) | Token::Sign(")" | "]")));
    let number = || {
        let len = number_len(rest);
        (literal::number(&rest[..len]).map(Token::Literal), len)
    };
    match rest.as_bytes() {
        [b'0'..=b'9', ..] if !is_member => number(),
        [b'.', b'0'..=b'9', ..] if !follows_operand => number(),
        [b'"' | b'\'', ..] => match quoted_len(rest) {
            Some(len) => (literal::quoted(&rest[..len]).map(Token::Literal), len),
            None => (Err(Error::request("this quote is never closed")), 1),
        },
        [b'$', ..] => match name_len(&rest[1..]) {
            0 => (Err(Error::request("`$` needs a name after it, as in `$pid`")), 1),
            len => (Ok(Token::Context(&rest[1..=len])), len + 1),
        },
        _ if rest.starts_with(is_word) => {
            let len = name_len(rest);
            let len = len + if is_member { 0 } else { file_qualifier_len(&rest[len..]) };
            (Ok(Token::Word(&rest[..len])), len)
        }
        _ => sign(rest),
    }
}

fn sign(rest: &str) -> (Result<Token<'static>>, usize) {
    match SIGNS.into_iter().find(|sign| rest.starts_with(sign)) {
        Some(sign @ ("++" | "--")) => {
            let error =
                Error::request(format!("`{sign}` would change a value, and bprobe only reads"));
            (Err(error.hint("for two signs in a row, put a space between them")), 2)
        }
        Some(sign) => (Ok(Token::Sign(sign)), sign.len()),
        None => {
            let stray = &rest[..rest.ceil_char_boundary(1)];
            let error = Error::request(format!("`{}` has no meaning here", excerpt(stray)));
            let error = match stray {
                "“" | "”" | "‘" | "’" => error.hint("use plain quotes: \" or '"),
                _ => error,
            };
            (Err(error), stray.len())
        }
    }
}

pub(crate) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The length of `a` or `a::b`.
fn name_len(text: &str) -> usize {
    let mut rest = text.trim_start_matches(is_word);
    while let Some(inner) = rest.strip_prefix("::").filter(|inner| inner.starts_with(is_word)) {
        rest = inner.trim_start_matches(is_word);
    }
    text.len() - rest.len()
}

/// The length of the `@FILE` that `text` starts with, or 0. A member may follow the file's suffix.
fn file_qualifier_len(text: &str) -> usize {
    let Some(rest) = text.strip_prefix('@') else { return 0 };
    let after_path = rest.trim_start_matches(|c| is_word(c) || "/.-+".contains(c));
    let path = &rest[..rest.len() - after_path.len()];
    let ends = path.match_indices(|c| !is_word(c)).map(|(at, _)| at).chain([path.len()]);
    ends.filter(|end| !path[*end..].starts_with('/'))
        .find(|end| has_source_suffix(&path[..*end]))
        .map_or(0, |end| end + 1)
}

fn number_len(text: &str) -> usize {
    let bytes = text.as_bytes();
    let is_hex = matches!(bytes, [b'0', b'x' | b'X', ..]);
    let goes_on = |at: usize| match &bytes[at - 1..] {
        [_, b'.', b'.', ..] => false,
        [b'e' | b'E', b'+' | b'-', ..] => !is_hex,
        [_, byte, ..] => byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_'),
        _ => false,
    };
    (1..bytes.len()).find(|at| !goes_on(*at)).unwrap_or(bytes.len())
}

/// The length of the string or character literal that `text` starts with, if it is closed.
pub(super) fn quoted_len(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate();
    let (_, quote) = bytes.next()?;
    loop {
        match bytes.next()? {
            (_, b'\\') => _ = bytes.next(),
            (at, byte) if byte == quote => return Some(at + 1),
            _ => {}
        }
    }
}
