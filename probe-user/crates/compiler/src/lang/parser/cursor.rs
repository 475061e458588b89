//! The parser's position among the tokens, its depth, and the errors about what it finds.

use std::rc::Rc;

use probe_host::error::{Error, Result, TextRange};

use crate::lang::ast::{Expr, ExprKind, Mark, SourceFile};
use crate::lang::lexer::{Placed, Token};
use crate::lang::limits::{MAX_DEPTH, too_deep};
use crate::lang::{Dialect, excerpt};

pub(crate) struct Parser<'a> {
    file: &'a Rc<SourceFile>,
    tokens: Vec<Placed<'a>>,
    pub(super) dialect: Dialect,
    /// Asked only where the syntax can't tell a cast from a value, as in `(a)-b`.
    pub(super) is_type: &'a dyn Fn(&str) -> bool,
    pub(super) position: usize,
    depth: usize,
    /// How far down the tree that is being built reaches.
    deepest: usize,
}

impl<'a> Parser<'a> {
    pub(crate) fn new(
        file: &'a Rc<SourceFile>,
        tokens: Vec<Placed<'a>>,
        dialect: Dialect,
        is_type: &'a dyn Fn(&str) -> bool,
    ) -> Self {
        Self { file, tokens, dialect, is_type, position: 0, depth: 0, deepest: 0 }
    }

    pub(crate) fn is_script(&self) -> bool {
        self.dialect == Dialect::Script
    }

    pub(crate) fn peek(&self, ahead: usize) -> &Token<'a> {
        self.tokens.get(self.position + ahead).map_or(&Token::End, |(token, _)| token)
    }

    /// The words that come next, up to the first other token.
    pub(crate) fn words(&self) -> impl Iterator<Item = &'a str> + Clone {
        (0..).map_while(
            |ahead| if let Token::Word(word) = *self.peek(ahead) { Some(word) } else { None },
        )
    }

    /// The range of the next token.
    pub(crate) fn here(&self) -> TextRange {
        let end = self.tokens.last().map_or(0, |(_, range)| range.end);
        self.tokens.get(self.position).map_or(end..end, |(_, range)| range.clone())
    }

    /// The range of the last token taken.
    pub(crate) fn behind(&self) -> TextRange {
        let last = self.position.checked_sub(1).and_then(|last| self.tokens.get(last));
        last.map_or(0..0, |(_, range)| range.clone())
    }

    /// From `start` to the end of the last token taken.
    pub(crate) fn since(&self, start: usize) -> Mark {
        Mark { file: Rc::clone(self.file), range: start..self.behind().end.max(start) }
    }

    pub(crate) fn node(&self, start: usize, kind: ExprKind) -> Expr {
        Expr { kind, mark: self.since(start) }
    }

    pub(crate) fn skip(&mut self, count: usize) {
        self.position += count;
    }

    /// Whether a sign or keyword comes next.
    pub(crate) fn sees(&self, text: &str) -> bool {
        matches!(self.peek(0), Token::Sign(next) | Token::Word(next) if *next == text)
    }

    pub(crate) fn eat(&mut self, text: &str) -> bool {
        let seen = self.sees(text);
        self.skip(seen.into());
        seen
    }

    /// Takes a sign that must come next, and gives its range.
    pub(crate) fn expect(&mut self, sign: &str) -> Result<TextRange> {
        let range = self.here();
        if self.eat(sign) { Ok(range) } else { Err(self.expected(&format!("`{sign}`"))) }
    }

    /// Whether there is more to read before a closing bracket.
    pub(crate) fn is_before(&self, closing: &str) -> bool {
        !self.sees(closing) && *self.peek(0) != Token::End
    }

    /// Takes the bracket that closes the one at `open`.
    pub(crate) fn close(&mut self, sign: &str, open: TextRange) -> Result<()> {
        if *self.peek(0) == Token::End {
            let message = format!("this `{}` is never closed", self.quote(open.clone()));
            return Err(Error::request(message).at(open).hint(format!("add a `{sign}`")));
        }
        self.expect(sign).map(drop)
    }

    /// Takes items with commas between them, and the bracket that closes the one just taken.
    pub(crate) fn list<T>(
        &mut self,
        closing: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (open, mut items) = (self.behind(), Vec::new());
        while self.is_before(closing) && (items.is_empty() || self.eat(",")) {
            if self.is_before(closing) {
                items.push(item(self)?);
            }
        }
        self.close(closing, open).map(|()| items)
    }

    pub(crate) fn word(&mut self, what: &str) -> Result<&'a str> {
        let &Token::Word(word) = self.peek(0) else { return Err(self.expected(what)) };
        self.skip(1);
        Ok(word)
    }

    pub(crate) fn expected(&self, what: &str) -> Error {
        let found = match self.peek(0) {
            Token::End if self.is_script() => "the script ends".to_owned(),
            Token::End => "the text ends".to_owned(),
            _ => format!("found `{}`", self.quote(self.here())),
        };
        let error = Error::request(format!("expected {what}, but {found}")).at(self.here());
        match self.peek(0) {
            // Without quotes, a shell takes the `>` of `a->b` for a redirection.
            Token::End if self.file.text.ends_with('-') => {
                error.hint("put an expression with `->` in single quotes")
            }
            Token::Sign("=")
                if self.is_script() && self.file.name.is_none() && what == "a value" =>
            {
                error.hint("a shell expands `$name` unless the script is in single quotes")
            }
            Token::Sign("=") => error.hint("to compare, write `==`"),
            _ => error,
        }
    }

    fn quote(&self, range: TextRange) -> String {
        excerpt(self.file.text.get(range).unwrap_or_default())
    }

    /// Runs a step that may recurse.
    pub(crate) fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth >= MAX_DEPTH {
            return Err(too_deep().at(self.here()));
        }
        self.depth += 1;
        let outer = std::mem::replace(&mut self.deepest, self.depth);
        let parsed = parse(self);
        self.deepest = self.deepest.max(outer);
        self.depth -= 1;
        parsed
    }

    /// Notes a link of a chain such as `a+b+c`, which deepens the tree without any recursion here.
    pub(crate) fn link(&mut self) -> Result<()> {
        self.deepest += 1;
        if self.deepest > MAX_DEPTH { Err(too_deep().at(self.behind())) } else { Ok(()) }
    }
}
