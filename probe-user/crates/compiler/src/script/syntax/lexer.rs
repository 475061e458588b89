//! Cuts a script's text into tokens.

use probe_host::error::{Error, Result, TextRange};

use crate::lang::ast::ExprKind as Literal;
use crate::lang::lexer::is_word;
use crate::lang::{excerpt, literal};
use crate::script::limits::{MAX_NAME_LEN, weight};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// A name or keyword; after `.` or `->` it may be digits.
    Word(&'a str),
    /// With its `$`. Also `$1` and `$#`.
    Variable(&'a str),
    /// With its `@`.
    Map(&'a str),
    Integer(u64),
    String(Vec<u8>),
    /// A whole attach point, which follows rules of its own.
    Point(&'a str),
    Sign(&'static str),
    End,
}

pub(super) type Placed<'a> = (Token<'a>, TextRange);

/// Longer signs come before their prefixes.
const SIGNS: [&str; 46] = [
    "<<=", ">>=", "->", "..", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "++", "--", "+=",
    "-=", "*=", "/=", "%=", "&=", "|=", "^=", "(", ")", "[", "]", "{", "}", ".", ",", ";", "?",
    ":", "=", "+", "-", "*", "/", "%", "&", "|", "^", "~", "!", "<", ">",
];

pub(super) struct Lexer<'a> {
    text: &'a str,
    pub(super) at: usize,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    pub(super) fn rest(&self) -> &'a str {
        self.text.get(self.at..).unwrap_or_default()
    }

    /// Skips space and comments, and tells whether a token follows. A directive ends with its line.
    pub(super) fn skip_space(&mut self, in_directive: bool) -> Result<bool> {
        loop {
            let rest = self.rest();
            self.at += match rest.as_bytes() {
                [b'\n', ..] if in_directive => return Ok(false),
                [b'\\', b'\n', ..] => 2,
                [b'\\', b'\r', b'\n', ..] => 3,
                [b'/', b'/', ..] => rest.find('\n').unwrap_or(rest.len()),
                [b'/', b'*', ..] => match rest[2..].find("*/") {
                    Some(inside) => inside + 4,
                    None => {
                        let error = Error::request("this comment is never closed");
                        return Err(error.at(self.at..self.at + 2).hint("add a `*/`"));
                    }
                },
                _ => match rest.chars().next() {
                    Some(c) if c.is_whitespace() || c == '\u{feff}' => c.len_utf8(),
                    next => return Ok(next.is_some()),
                },
            };
        }
    }

    /// Passes over text that need not be made of tokens.
    pub(super) fn skip_line(&mut self) -> Result<()> {
        while self.skip_space(true)? {
            let rest = self.rest();
            self.at += if rest.starts_with('"') {
                quoted_or_line(rest)
            } else {
                rest.ceil_char_boundary(1)
            };
        }
        Ok(())
    }

    /// Takes a name, which is empty if none comes next.
    pub(super) fn name(&mut self) -> &'a str {
        let name = leading_word(self.rest());
        self.at += name.len();
        name
    }

    /// Takes an attach point, if one comes next.
    pub(super) fn point(&mut self) -> Option<Placed<'a>> {
        let rest = self.rest();
        let provider = leading_word(rest);
        let is_parameter = matches!(rest.as_bytes(), [b'$', b'0'..=b'9', ..]);
        if !is_parameter && (provider.is_empty() || !rest[provider.len()..].starts_with(':')) {
            return None;
        }
        let has_path = matches!(provider, "uprobe" | "u" | "uretprobe" | "ur" | "usdt" | "U");
        let (mut len, mut colons) = (0, 0);
        while let Some(c) = rest[len..].chars().next() {
            let ends_path = !has_path || colons > 1;
            len += match c {
                '"' => quoted_or_line(&rest[len..]),
                ',' | '{' => break,
                '/' if ends_path => break,
                _ if c.is_whitespace() => break,
                _ => c.len_utf8(),
            };
            colons += usize::from(c == ':');
        }
        self.at += len;
        Some((Token::Point(&rest[..len]), self.at - len..self.at))
    }

    pub(super) fn token(&mut self, previous: Option<&Placed<'_>>) -> Result<Placed<'a>> {
        let is_member = matches!(previous, Some((Token::Sign("." | "->"), _)));
        let (token, len) = read_token(self.rest(), is_member);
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
}

/// The token at the start of `rest`, and its length, which a faulty one has too.
fn read_token(rest: &str, is_member: bool) -> (Result<Token<'_>>, usize) {
    let with_sigil = || &rest[..=leading_word(&rest[1..]).len()];
    match rest.as_bytes() {
        [b'0'..=b'9', ..] if !is_member => {
            let digits = leading_word(rest);
            match &rest.as_bytes()[digits.len()..] {
                [b'.', b'0'..=b'9', ..] => {
                    let error = Error::request("scripts have no floating-point numbers");
                    let len = digits.len() + 1 + leading_word(&rest[digits.len() + 1..]).len();
                    (Err(error.hint("work in a smaller unit, as in `1500ms`")), len)
                }
                _ => (integer(digits).map(Token::Integer), digits.len()),
            }
        }
        [b'"' | b'\'', ..] => match quoted_on_line(rest) {
            Some(len) => (quoted(&rest[..len]), len),
            None => (Err(Error::request("this quote is not closed on its line")), 1),
        },
        [b'$', b'#', ..] => (Ok(Token::Variable("$#")), 2),
        [b'$', ..] => match with_sigil() {
            "$" => (Err(Error::request("`$` needs a name after it, as in `$count`")), 1),
            name => (Ok(Token::Variable(name)), name.len()),
        },
        [b'@', ..] => (Ok(Token::Map(with_sigil())), with_sigil().len()),
        _ => match leading_word(rest) {
            "" => sign(rest),
            word => (Ok(Token::Word(word)), word.len()),
        },
    }
}

fn sign(rest: &str) -> (Result<Token<'static>>, usize) {
    if let Some(sign) = SIGNS.into_iter().find(|sign| rest.starts_with(sign)) {
        return (Ok(Token::Sign(sign)), sign.len());
    }
    let stray = &rest[..rest.ceil_char_boundary(1)];
    let error = Error::request(format!("`{stray}` has no meaning here"));
    let error = match stray {
        "“" | "”" | "‘" | "’" => error.hint("use plain quotes: \""),
        "#" => error.hint("a comment starts with `//`; a `#define` can't use `#` or `##`"),
        _ => error,
    };
    (Err(error), stray.len())
}

fn leading_word(text: &str) -> &str {
    &text[..text.len() - text.trim_start_matches(is_word).len()]
}

fn quoted_on_line(text: &str) -> Option<usize> {
    let quote = text.bytes().next()?;
    let mut is_escaped = false;
    let end = text.bytes().skip(1).position(|byte| {
        let ends = byte == b'\n' || (byte == quote && !is_escaped);
        is_escaped = byte == b'\\' && !is_escaped;
        ends
    })?;
    (text.as_bytes().get(end + 1) == Some(&quote)).then_some(end + 2)
}

/// A quote that is not closed takes the rest of its line, so that no later one searches it again.
fn quoted_or_line(text: &str) -> usize {
    quoted_on_line(text).or_else(|| text.find('\n')).unwrap_or(text.len())
}

fn quoted(text: &str) -> Result<Token<'static>> {
    Ok(match literal::quoted(text)? {
        Literal::String(bytes) => Token::String(bytes),
        Literal::Integer { value, .. } => Token::Integer(value & 0xff),
        _ => return Err(Error::request("this is neither a string nor a character")),
    })
}

/// Reads `42`, `0x2a`, `052`, `1_000`, `1e6` or `10ms`.
pub(super) fn integer(text: &str) -> Result<u64> {
    let plain = text.replace('_', "");
    let scientific = plain.split_once(['e', 'E']).and_then(|(digits, exponent)| {
        Some((digits.parse::<u64>().ok()?, exponent.parse::<u32>().ok()?))
    });
    let value = match scientific {
        Some((digits, exponent)) => {
            10u64.checked_pow(exponent).and_then(|scale| scale.checked_mul(digits))
        }
        None => match literal::number(&plain) {
            Ok(Literal::Integer { value, .. }) => Some(value),
            _ => None,
        },
    };
    value.ok_or_else(|| {
        Error::request(format!("`{}` is not an integer of 64 bits", excerpt(text)))
            .hint("write 42, 0x2a, 052, 1_000, 1e6, or a duration in ns, us, ms, s, m, h or d")
    })
}

impl Token<'_> {
    /// What a copy counts for against the limit on expansion, beyond the one that any token does.
    pub(super) fn weight(&self) -> usize {
        match self {
            Self::Word(text) | Self::Variable(text) | Self::Map(text) => weight(text.len()),
            Self::String(bytes) => weight(bytes.len()),
            _ => 0,
        }
    }
}
