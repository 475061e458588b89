//! The parts of a script's text that are not an expression's tokens: comments, directives and points.

use probe_host::error::{Error, Result};

use crate::lang::Dialect;
use crate::lang::lexer::{Lexer, Placed, Token, leading_word, quoted_len};

impl<'a> Lexer<'a> {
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
        let has_path = matches!(provider, "uprobe" | "u" | "uretprobe" | "ur" | "usdt" | "U")
            || (matches!(provider, "watchpoint" | "w")
                && rest[provider.len() + 1..].starts_with(['.', '/']));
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
}

/// A quote that is not closed takes the rest of its line, so that no later one searches it again.
fn quoted_or_line(text: &str) -> usize {
    quoted_len(text, Dialect::Script).or_else(|| text.find('\n')).unwrap_or(text.len())
}
