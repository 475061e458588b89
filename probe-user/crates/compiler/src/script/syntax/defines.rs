//! Replaces the names that `#define` has given a meaning.

use std::rc::Rc;

use probe_host::error::{Error, Result};
use rustc_hash::FxHashMap;

use crate::lang::lexer::{Placed, Token};
use crate::lang::limits::{MAX_DEPTH, MAX_EXPANSION, too_deep};

pub(super) struct Define<'a> {
    pub(super) parameters: Option<Vec<&'a str>>,
    pub(super) body: Vec<Token<'a>>,
}

pub(super) struct Defines<'a> {
    by_name: FxHashMap<&'a str, Rc<Define<'a>>>,
    /// As in C, a name stands for itself within its own expansion.
    active: Vec<&'a str>,
    depth: usize,
    pub(super) made: usize,
}

impl<'a> Defines<'a> {
    pub(super) fn new(made: usize) -> Self {
        Self { by_name: FxHashMap::default(), active: Vec::new(), depth: 0, made }
    }

    pub(super) fn insert(&mut self, name: &'a str, define: Define<'a>) {
        self.by_name.insert(name, Rc::new(define));
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.by_name.remove(name);
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// What a name expands to is placed where the name was, so errors point at the use.
    pub(super) fn expand(
        &mut self,
        tokens: &[Placed<'a>],
        out: &mut Vec<Placed<'a>>,
    ) -> Result<()> {
        let mut rest = tokens;
        while let Some((first, after)) = rest.split_first() {
            rest = after;
            let Some((name, define)) = self.used_by(&first.0, rest) else {
                out.push(first.clone());
                continue;
            };
            if self.depth >= MAX_DEPTH {
                return Err(too_deep().at(first.1.clone()));
            }
            self.depth += 1;
            let used = self.replace(name, &define, first, rest, out);
            rest = &rest[used.map_err(|error| error.at(first.1.clone()))?..];
            self.depth -= 1;
        }
        Ok(())
    }

    fn used_by(&self, token: &Token<'a>, rest: &[Placed<'a>]) -> Option<(&'a str, Rc<Define<'a>>)> {
        let Token::Word(name) = *token else { return None };
        let define = self.by_name.get(name).filter(|_| !self.active.contains(&name))?;
        let is_called = matches!(rest.first(), Some((Token::Sign("("), _)));
        (define.parameters.is_none() || is_called).then(|| (name, Rc::clone(define)))
    }

    /// Gives the number of tokens that it took from `rest`.
    fn replace(
        &mut self,
        name: &'a str,
        define: &Define<'a>,
        (_, name_range): &Placed<'a>,
        rest: &[Placed<'a>],
        out: &mut Vec<Placed<'a>>,
    ) -> Result<usize> {
        let (written, used) = match define.parameters {
            Some(_) => split_arguments(rest)?,
            None => (Vec::new(), 0),
        };
        let parameters = define.parameters.as_deref().unwrap_or_default();
        if written.len() != parameters.len() {
            let list = parameters.join(", ");
            return Err(Error::request(format!("these arguments don't fit `{name}({list})`")));
        }
        let mut arguments = FxHashMap::default();
        for (parameter, tokens) in parameters.iter().zip(written) {
            self.expand(tokens, arguments.entry(*parameter).or_default())?;
        }
        let end = rest[..used].last().map_or(name_range.end, |(_, range)| range.end);
        let range = name_range.start..end;
        let mut body = Vec::new();
        for token in &define.body {
            let argument = if let Token::Word(word) = token { arguments.get(word) } else { None };
            match argument {
                Some(tokens) => {
                    for (token, _) in tokens {
                        body.push((self.copy(token)?, range.clone()));
                    }
                }
                None => body.push((self.copy(token)?, range.clone())),
            }
            // An empty argument makes nothing, but takes time.
            self.count(argument.is_some().into())?;
        }
        self.active.push(name);
        self.expand(&body, out)?;
        self.active.pop();
        Ok(used)
    }

    fn copy(&mut self, token: &Token<'a>) -> Result<Token<'a>> {
        self.count(1 + token.weight())?;
        Ok(token.clone())
    }

    fn count(&mut self, tokens: usize) -> Result<()> {
        self.made += tokens;
        if self.made > MAX_EXPANSION {
            let message = format!("`#define`s expand to more than {MAX_EXPANSION} tokens here");
            return Err(Error::request(message).hint("keep repeated values in variables"));
        }
        Ok(())
    }
}

/// The arguments in the parentheses that `tokens` starts with, and how many tokens that covers.
fn split_arguments<'t, 'a>(tokens: &'t [Placed<'a>]) -> Result<(Vec<&'t [Placed<'a>]>, usize)> {
    let (mut arguments, mut start, mut depth) = (Vec::new(), 1, 0usize);
    for (at, (token, _)) in tokens.iter().enumerate().skip(1) {
        match token {
            Token::Sign(")") if depth == 0 => {
                if at > 1 {
                    arguments.push(&tokens[start..at]);
                }
                return Ok((arguments, at + 1));
            }
            Token::Sign(",") if depth == 0 => {
                arguments.push(&tokens[start..at]);
                start = at + 1;
            }
            Token::Sign("(" | "[" | "{") => depth += 1,
            Token::Sign(")" | "]" | "}") => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Err(Error::request("the arguments of this name are never closed").hint("add a `)`"))
}
