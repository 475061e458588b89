//! Turns a file into tokens, obeying `#define`, `#if` and the like on the way.

use std::env::consts::ARCH;
use std::rc::Rc;
use std::sync::LazyLock;

use probe_binary::debuginfo::kernel;
use probe_host::error::{Error, Result, TextRange};

use super::Parameters;
use super::constants::fold;
use super::defines::{Define, Defines};
use crate::lang::ast::{ExprKind, SourceFile};
use crate::lang::lexer::{Lexer, Placed, Token};
use crate::lang::parser::Parser;
use crate::lang::{Dialect, excerpt};

/// An `#if`, `#ifdef` or `#ifndef` that is still open.
struct Branch {
    opening: TextRange,
    /// Whether the present arm counts.
    is_taken: bool,
    /// No later arm can count: one has, or all lie in an arm that doesn't.
    is_settled: bool,
    has_else: bool,
}

struct Preprocessor<'a> {
    file: &'a Rc<SourceFile>,
    given: &'a Parameters<'a>,
    lexer: Lexer<'a>,
    defines: Defines<'a>,
    branches: Vec<Branch>,
    has_included: bool,
}

/// What the kernel's headers and a C compiler would define.
static PREDEFINED: LazyLock<String> = LazyLock::new(|| {
    let release = kernel::release();
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0u32));
    let version = numbers.chain([0; 3]).take(3).fold(0, |code, it| code << 8 | it.min(255));
    format!(
        "#define BPFTRACE_HAVE_BTF 1
        #define __{ARCH}__ 1
        #define LINUX_VERSION_CODE {version}
        #define KERNEL_VERSION(a, b, c) (((a) << 16) + ((b) << 8) + ((c) > 255 ? 255 : (c)))"
    )
});

pub(super) fn tokenize<'a>(
    file: &'a Rc<SourceFile>,
    given: &'a Parameters<'a>,
    expanded: &mut usize,
) -> Result<Vec<Placed<'a>>> {
    let mut state = Preprocessor {
        file,
        given,
        lexer: Lexer::new(&PREDEFINED, Dialect::Script),
        defines: Defines::new(*expanded),
        branches: Vec::new(),
        has_included: false,
    };
    while state.lexer.skip_space(false)? {
        state.directive()?;
    }
    for name in &given.defined {
        let body = vec![Token::Literal(ExprKind::long(1))];
        state.defines.insert(name, Define { parameters: None, body });
    }
    state.lexer = Lexer::new(&file.text, Dialect::Script);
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
        self.branches.last().is_none_or(|branch| branch.is_taken)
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
        let unopened = || Error::request(format!("this `#{directive}` follows no `#if`"));
        match directive {
            "ifdef" | "ifndef" | "if" => {
                let is_taken = !is_skipped && self.holds(directive)?;
                let is_settled = is_skipped || is_taken;
                self.branches.push(Branch { opening, is_taken, is_settled, has_else: false });
            }
            "elif" | "else" => {
                let branch = self.branches.pop().filter(|it| !it.has_else).ok_or_else(unopened)?;
                let is_taken = !branch.is_settled && self.holds(directive)?;
                let (is_settled, has_else) = (branch.is_settled || is_taken, directive == "else");
                self.branches.push(Branch { is_taken, is_settled, has_else, ..branch });
            }
            "endif" => _ = self.branches.pop().ok_or_else(unopened)?,
            _ if is_skipped => {}
            // Types and constants come from BTF and debug info.
            "include" => self.has_included = true,
            "pragma" => {}
            "error" => {
                return Err(Error::request(self.lexer.rest().lines().next().unwrap_or("").trim()));
            }
            "define" => self.define()?,
            "undef" => {
                let name = self.name()?;
                self.defines.remove(name);
            }
            _ => {
                let known = [
                    "define", "undef", "include", "if", "ifdef", "ifndef", "elif", "else", "endif",
                ];
                return Err(Error::request(format!("there is no `#{}`", excerpt(directive)))
                    .suggest(directive, known)
                    .hint("a comment starts with `//`"));
            }
        }
        Ok(())
    }

    /// Reads the condition of a directive that starts an arm.
    fn holds(&mut self, directive: &str) -> Result<bool> {
        match directive {
            "else" => Ok(true),
            "if" | "elif" => self.condition(),
            _ => self.name().map(|name| self.defines.contains(name) == (directive == "ifdef")),
        }
    }

    fn condition(&mut self) -> Result<bool> {
        let (mut written, mut tokens) = (Vec::new(), Vec::new());
        while self.lexer.skip_space(true)? {
            let (mut token, range) = self.lexer.token(written.last())?;
            if token == Token::Word("defined") {
                let (is_enclosed, name) = (self.eat('(')?, self.name()?);
                if is_enclosed && !self.eat(')')? {
                    return Err(Error::request("this `defined(` is never closed").at(range));
                }
                token = Token::Literal(ExprKind::long(self.defines.contains(name).into()));
            } else if token == Token::Word("kernel_has") {
                token = Token::Literal(ExprKind::long(self.kernel_has()?.into()));
            }
            written.push((token, range));
        }
        if written.is_empty() {
            return Err(Error::request("a condition is missing on this line"));
        }
        self.defines.expand(&written, &mut tokens)?;
        let mut parser = Parser::new(self.file, tokens, Dialect::Script, &|_| false);
        let condition = parser.expression()?;
        if *parser.peek(0) != Token::End {
            return Err(parser.expected("the end of the condition"));
        }
        // C takes an unknown name for 0, but a header that was not read might have defined it.
        let value = fold(&condition, &|_| (!self.has_included).then_some(0));
        value.map(|value| value != 0).ok_or_else(|| {
            let hint =
                "headers are not read, so use numbers, `defined(NAME)` and names from `#define`";
            condition.mark.blame(Error::request("this is not a constant").hint(hint))
        })
    }

    /// Reads `(STRUCT.MEMBER)`, by which a script tells the versions of the kernel apart.
    fn kernel_has(&mut self) -> Result<bool> {
        let mut names = Vec::new();
        while self.eat(if names.is_empty() { '(' } else { '.' })? {
            names.push(self.name()?);
        }
        match names.split_first() {
            Some((record, path @ [_, ..])) if self.eat(')')? => {
                Ok(self.given.kernel_has.is_some_and(|has| has(record, &path.join("."))))
            }
            _ => Err(Error::request("`kernel_has` takes a struct and its member")
                .hint("write it as in `kernel_has(request.rq_disk)`")),
        }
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
