//! Turns a file into tokens, obeying `#define`, `#ifdef` and the like on the way.

use probe_host::error::{Error, Result, TextRange};

use super::defines::{Define, Defines};
use super::unsupported;
use crate::lang::lexer::{Lexer, Placed, Token};
use crate::lang::{Dialect, excerpt};

/// An `#ifdef` or `#ifndef` that is still open.
struct Branch {
    opening: TextRange,
    is_taken: bool,
    /// Whether all of it lies in a branch that isn't taken.
    is_skipped: bool,
    has_else: bool,
}

struct Preprocessor<'a> {
    lexer: Lexer<'a>,
    defines: Defines<'a>,
    branches: Vec<Branch>,
}

pub(super) fn tokenize<'a>(text: &'a str, expanded: &mut usize) -> Result<Vec<Placed<'a>>> {
    let mut state = Preprocessor {
        lexer: Lexer::new(text, Dialect::Script),
        defines: Defines::new(*expanded),
        branches: Vec::new(),
    };
    let (mut done, mut pending) = (Vec::new(), Vec::new());
    let (mut open_brackets, mut may_start_point) = (0usize, true);
    while state.lexer.skip_space(false)? {
        if state.lexer.rest().starts_with('#') {
            state.defines.expand(&std::mem::take(&mut pending), &mut done)?;
            state.directive()?;
        } else if !state.is_active() {
            state.lexer.skip_line()?;
        } else {
            let point = if may_start_point { state.lexer.point() } else { None };
            let placed = point.map_or_else(|| state.lexer.token(pending.last()), Ok)?;
            match placed.0 {
                Token::Sign("(" | "[" | "{") => open_brackets += 1,
                Token::Sign(")" | "]" | "}") => open_brackets = open_brackets.saturating_sub(1),
                _ => {}
            }
            may_start_point = open_brackets == 0
                && matches!(placed.0, Token::Sign("}" | ";" | "," | "=") | Token::Point(_));
            pending.push(placed);
        }
    }
    if let Some(branch) = state.branches.pop() {
        let error = Error::request("this condition is never closed");
        return Err(error.at(branch.opening).hint("add an `#endif`"));
    }
    state.defines.expand(&pending, &mut done)?;
    *expanded = state.defines.made;
    Ok(done)
}

impl<'a> Preprocessor<'a> {
    fn is_active(&self) -> bool {
        self.branches.last().is_none_or(|branch| branch.is_taken && !branch.is_skipped)
    }

    fn directive(&mut self) -> Result<()> {
        let start = self.lexer.at;
        if self.lexer.rest().starts_with("#!") {
            self.lexer.at += self.lexer.rest().lines().next().map_or(0, str::len);
            return Ok(());
        }
        self.lexer.at += 1;
        self.lexer.skip_space(true)?;
        let name = self.lexer.name();
        let range = start..self.lexer.at;
        self.obey(name, range.clone()).map_err(|error| error.at(range))?;
        self.lexer.skip_line()
    }

    fn obey(&mut self, directive: &str, opening: TextRange) -> Result<()> {
        let is_skipped = !self.is_active();
        let in_skipped_branch = self.branches.last().is_some_and(|branch| branch.is_skipped);
        let unopened = || Error::request(format!("this `#{directive}` follows no `#ifdef`"));
        match directive {
            "ifdef" | "ifndef" | "if" if is_skipped => {
                self.branches.push(Branch { opening, is_taken: false, is_skipped, has_else: false })
            }
            "ifdef" | "ifndef" => {
                let name = self.name()?;
                let is_taken = self.defines.contains(name) == (directive == "ifdef");
                self.branches.push(Branch { opening, is_taken, is_skipped, has_else: false });
            }
            "else" => {
                let branch = self.branches.last_mut().filter(|branch| !branch.has_else);
                let branch = branch.ok_or_else(unopened)?;
                (branch.is_taken, branch.has_else) = (!branch.is_taken, true);
            }
            "endif" => _ = self.branches.pop().ok_or_else(unopened)?,
            "if" | "elif" if !in_skipped_branch => {
                let error = unsupported(format_args!("`#{directive}`"));
                return Err(error.hint("use `#ifdef`, `#ifndef` and `#else`"));
            }
            _ if is_skipped => {}
            // Types and constants come from BTF and debug info.
            "include" | "pragma" => {}
            "define" => self.define()?,
            "undef" => {
                let name = self.name()?;
                self.defines.remove(name);
            }
            _ => {
                let known = ["define", "undef", "include", "ifdef", "ifndef", "else", "endif"];
                return Err(Error::request(format!("there is no `#{}`", excerpt(directive)))
                    .suggest(directive, known)
                    .hint("a comment starts with `//`"));
            }
        }
        Ok(())
    }

    fn name(&mut self) -> Result<&'a str> {
        self.lexer.skip_space(true)?;
        Some(self.lexer.name())
            .filter(|name| !name.is_empty())
            .ok_or_else(|| Error::request("a name is missing on this line"))
    }

    fn eat(&mut self, sign: char) -> Result<bool> {
        let seen = self.lexer.skip_space(true)? && self.lexer.rest().starts_with(sign);
        self.lexer.at += usize::from(seen);
        Ok(seen)
    }

    fn define(&mut self) -> Result<()> {
        let name = self.name()?;
        // With a space before it, the parenthesis belongs to the body.
        let has_parameters = self.lexer.rest().starts_with('(');
        let parameters = has_parameters.then(|| self.parameters()).transpose()?;
        let mut body = Vec::new();
        while self.lexer.skip_space(true)? {
            body.push(self.lexer.token(body.last())?);
        }
        let body = body.into_iter().map(|(token, _)| token).collect();
        self.defines.insert(name, Define { parameters, body });
        Ok(())
    }

    fn parameters(&mut self) -> Result<Vec<&'a str>> {
        self.eat('(')?;
        let mut names = Vec::new();
        while !self.eat(')')? {
            if !names.is_empty() && !self.eat(',')? {
                return Err(Error::request("the parameters of this `#define` are not closed"));
            }
            names.push(self.name()?);
        }
        Ok(names)
    }
}
