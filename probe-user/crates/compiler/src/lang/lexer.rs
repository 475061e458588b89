//! Cuts an expression or a script into tokens.

use probe_host::error::{Error, Result, TextRange};

use super::ast::ExprKind;
use super::limits::{MAX_NAME_LEN, weight};
use super::point::has_source_suffix;
use super::{Dialect, literal};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Token<'a> {
    /// A name or keyword; after `.` or `->` it may be digits.
    Word(&'a str),
    /// With its `$`. Also `$1` and `$#`.
    Variable(&'a str),
    /// With its `@`. Also the `@entry` of `attach`.
    Map(&'a str),
    Literal(ExprKind),
    /// A whole attach point of a script, which follows rules of its own.
    Point(&'a str),
    Sign(&'static str),
    End,
}

impl Token<'_> {
    /// What a copy counts for against the limit on expansion, beyond the one that any token does.
    pub(crate) fn weight(&self) -> usize {
        match self {
            Self::Word(text) | Self::Variable(text) | Self::Map(text) => weight(text.len()),
            Self::Literal(ExprKind::String(bytes)) => weight(bytes.len()),
            _ => 0,
        }
    }
}

pub(crate) type Placed<'a> = (Token<'a>, TextRange);

/// Longer signs come before their prefixes.
const SIGNS: [&str; 46] = [
    "<<=", ">>=", "->", "..", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "++", "--", "+=",
    "-=", "*=", "/=", "%=", "&=", "|=", "^=", "(", ")", "[", "]", "{", "}", ".", ",", ";", "?",
    ":", "=", "+", "-", "*", "/", "%", "&", "|", "^", "~", "!", "<", ">",
];

pub(crate) struct Lexer<'a> {
    text: &'a str,
    dialect: Dialect,
    pub(crate) at: usize,
}

/// The tokens of an expression of `attach`, which has no comments and no preprocessor.
pub(super) fn tokenize(text: &str) -> Result<Vec<Placed<'_>>> {
    let (mut lexer, mut tokens) = (Lexer::new(text, Dialect::Attach), Vec::new());
    loop {
        lexer.at = text.len() - lexer.rest().trim_start().len();
        if lexer.rest().is_empty() {
            return Ok(tokens);
        }
        tokens.push(lexer.token(tokens.last())?);
    }
}

impl<'a> Lexer<'a> {
    pub(crate) fn new(text: &'a str, dialect: Dialect) -> Self {
        Self { text, dialect, at: 0 }
    }

    pub(crate) fn rest(&self) -> &'a str {
        self.text.get(self.at..).unwrap_or_default()
    }

    /// Takes the token that starts right here.
    pub(crate) fn token(&mut self, previous: Option<&Placed<'_>>) -> Result<Placed<'a>> {
        let (token, len) = self.read_token(previous.map(|(token, _)| token));
        let range = self.at..self.at + len;
        self.at += len;
        match token.map_err(|error| error.at(range.clone()))? {
            Token::Word(_) | Token::Variable(_) | Token::Map(_) if len > MAX_NAME_LEN => {
                let message = format!("this name is longer than {MAX_NAME_LEN} bytes");
                Err(Error::request(message).at(range))
            }
            token => Ok((token, range)),
        }
    }

    /// The next token and its length, which a faulty one has too.
    fn read_token(&self, previous: Option<&Token<'_>>) -> (Result<Token<'a>>, usize) {
        let (rest, dialect) = (self.rest(), self.dialect);
        let is_member = matches!(previous, Some(Token::Sign("." | "->")));
        let follows_operand = matches!(
            previous,
            Some(
                Token::Word(_) | Token::Variable(_) | Token::Map(_) | Token::Sign(")" | "]" | "}")
            )
        );
        let number = || {
            let len = number_len(rest);
            (literal::number(&rest[..len], dialect).map(Token::Literal), len)
        };
        let with_sigil = || &rest[..=leading_word(&rest[1..]).len()];
        match rest.as_bytes() {
            [b'0'..=b'9', ..] if !is_member => number(),
            [b'.', b'0'..=b'9', ..] if !follows_operand => number(),
            [b'"' | b'\'', ..] => match (quoted_len(rest, dialect), dialect) {
                (Some(len), _) => (literal::quoted(&rest[..len], dialect).map(Token::Literal), len),
                (None, Dialect::Attach) => (Err(Error::request("this quote is never closed")), 1),
                (None, _) => (Err(Error::request("this quote is not closed on its line")), 1),
            },
            [b'$', b'#', ..] => (Ok(Token::Variable("$#")), 2),
            [b'$', ..] => match with_sigil() {
                "$" => (Err(Error::request("`$` needs a name after it")), 1),
                name => (Ok(Token::Variable(name)), name.len()),
            },
            [b'@', ..] => (Ok(Token::Map(with_sigil())), with_sigil().len()),
            _ if rest.starts_with(is_word) => {
                let len = name_len(rest);
                let len = len + if is_member { 0 } else { file_qualifier_len(&rest[len..]) };
                (Ok(Token::Word(&rest[..len])), len)
            }
            _ => sign(rest, dialect),
        }
    }
}

fn sign(rest: &str, dialect: Dialect) -> (Result<Token<'static>>, usize) {
    match SIGNS.into_iter().find(|sign| rest.starts_with(sign)) {
        Some(sign @ ("++" | "--")) if dialect == Dialect::Attach => {
            let error =
                Error::request(format!("`{sign}` would change a value, and bprobe only reads"));
            (Err(error.hint("for two signs in a row, put a space between them")), 2)
        }
        Some(sign) => (Ok(Token::Sign(sign)), sign.len()),
        None => {
            let stray = &rest[..rest.ceil_char_boundary(1)];
            let error = Error::request(format!("`{stray}` has no meaning here"));
            let error = match stray {
                "“" | "”" | "‘" | "’" => error.hint("use plain quotes: \" or '"),
                "#" if dialect == Dialect::Script => {
                    error.hint("a comment starts with `//`; a `#define` can't use `#` or `##`")
                }
                _ => error,
            };
            (Err(error), stray.len())
        }
    }
}

pub(crate) fn leading_word(text: &str) -> &str {
    &text[..text.len() - text.trim_start_matches(is_word).len()]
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

/// The length of the string or character literal that `text` starts with, if it is closed. In a
/// script it must be closed on its own line.
pub(crate) fn quoted_len(text: &str, dialect: Dialect) -> Option<usize> {
    let is_within_line = |(_, byte): &(usize, u8)| *byte != b'\n' || dialect == Dialect::Attach;
    let mut bytes = text.bytes().enumerate().take_while(is_within_line);
    let (_, quote) = bytes.next()?;
    loop {
        match bytes.next()? {
            (_, b'\\') => _ = bytes.next(),
            (at, byte) if byte == quote => return Some(at + 1),
            _ => {}
        }
    }
}

/// Splits at the first of the `separators` that is outside brackets and quotes. With `has_templates`,
/// `<` and `>` are brackets too, and no comparisons.
pub(super) fn split_outside_brackets<'t>(
    text: &'t str,
    separators: &[u8],
    has_templates: bool,
) -> Option<(&'t str, &'t str)> {
    let (mut at, mut depth) = (0, 0usize);
    loop {
        match text.as_bytes().get(at)? {
            b'"' | b'\'' => at += quoted_len(&text[at..], Dialect::Attach).unwrap_or(1) - 1,
            b'<' | b'>' if !has_templates => {}
            b'>' if text[..at].ends_with('-') => {}
            b'(' | b'[' | b'{' | b'<' => depth += 1,
            b')' | b']' | b'}' | b'>' => depth = depth.saturating_sub(1),
            byte if depth == 0 && separators.contains(byte) => {
                return Some((&text[..at], &text[at + 1..]));
            }
            _ => {}
        }
        at += 1;
    }
}
