//! The parser's position among the tokens, its depth, and its complaints about what it finds.

use probe_host::error::{Error, Result, TextRange};

use crate::lang::excerpt;
use crate::lang::lexer::{Token, tokenize};

/// Everything that walks a tree recurses, so this bounds the stack of them all.
pub(super) const MAX_DEPTH: usize = 200;

pub(super) struct Parser<'a> {
    text: &'a str,
    tokens: Vec<(Token<'a>, TextRange)>,
    pub(super) position: usize,
    depth: usize,
    pub(super) is_type: &'a dyn Fn(&str) -> bool,
}

impl<'a> Parser<'a> {
    pub(super) fn new(text: &'a str, is_type: &'a dyn Fn(&str) -> bool) -> Result<Self> {
        Ok(Self { text, tokens: tokenize(text)?, position: 0, depth: 0, is_type })
    }

    pub(super) fn peek(&self, ahead: usize) -> &Token<'a> {
        self.tokens.get(self.position + ahead).map_or(&Token::End, |(token, _)| token)
    }

    /// The words that come next, up to the first other token.
    pub(super) fn words(&self) -> impl Iterator<Item = &'a str> + Clone {
        (0..).map_while(
            |ahead| if let Token::Word(word) = *self.peek(ahead) { Some(word) } else { None },
        )
    }

    /// The range of the next token.
    pub(super) fn here(&self) -> TextRange {
        let end = self.text.trim_end().len();
        self.tokens.get(self.position).map_or(end..end, |(_, range)| range.clone())
    }

    /// From `start` to the end of the last token taken.
    pub(super) fn since(&self, start: usize) -> TextRange {
        let last = self.position.checked_sub(1).and_then(|last| self.tokens.get(last));
        start..last.map_or(start, |(_, range)| range.end)
    }

    pub(super) fn skip(&mut self, count: usize) {
        self.position += count;
    }

    pub(super) fn sees(&self, sign: &'static str) -> bool {
        *self.peek(0) == Token::Sign(sign)
    }

    pub(super) fn eat(&mut self, sign: &'static str) -> bool {
        let seen = self.sees(sign);
        self.skip(seen.into());
        seen
    }

    /// Takes a sign that must come next, and gives its range.
    pub(super) fn expect(&mut self, sign: &'static str) -> Result<TextRange> {
        let range = self.here();
        if self.eat(sign) { Ok(range) } else { Err(self.expected(&format!("`{sign}`"))) }
    }

    /// Takes the bracket that closes the one at `open`.
    pub(super) fn close(&mut self, sign: &'static str, open: TextRange) -> Result<()> {
        if *self.peek(0) == Token::End {
            let message = format!("this `{}` is never closed", &self.text[open.clone()]);
            return Err(Error::request(message).at(open).hint(format!("add a `{sign}`")));
        }
        self.expect(sign).map(drop)
    }

    pub(super) fn word(&mut self, what: &str) -> Result<(&'a str, TextRange)> {
        let (&Token::Word(word), range) = (self.peek(0), self.here()) else {
            return Err(self.expected(what));
        };
        self.skip(1);
        Ok((word, range))
    }

    pub(super) fn expected(&self, what: &str) -> Error {
        let found = match self.peek(0) {
            Token::End => "the text ends".to_owned(),
            _ => format!("found `{}`", excerpt(&self.text[self.here()])),
        };
        let error = Error::request(format!("expected {what}, but {found}")).at(self.here());
        match self.peek(0) {
            // Without quotes, a shell takes the `>` of `a->b` for a redirection.
            Token::End if self.text.ends_with('-') => {
                error.hint("put an expression with `->` in single quotes")
            }
            _ if self.sees("=") => error.hint("to compare, write `==`"),
            _ => error,
        }
    }

    /// Runs a step that may recurse.
    pub(super) fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth > MAX_DEPTH {
            return Err(self.too_deep());
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    pub(super) fn too_deep(&self) -> Error {
        Error::request(format!("this is nested or chained more than {MAX_DEPTH} deep"))
            .at(self.here())
            .hint("split it into several values")
    }
}
