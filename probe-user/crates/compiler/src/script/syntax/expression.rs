//! Expressions, by precedence climbing.

use probe_host::error::{Error, Result};

use super::cursor::Parser;
use super::lexer::Token;
use super::unsupported;
use crate::lang::ast::{BaseType, Binary, Derived, TypeName, Unary};
use crate::lang::operators;
pub(super) use crate::lang::operators::binary_operator;
use crate::script::ast::{Expr, ExprKind};

const KEYWORDS: [&str; 10] =
    ["else", "for", "while", "unroll", "let", "macro", "import", "break", "continue", "return"];

fn unary_operator(token: &Token<'_>) -> Option<Unary> {
    let Token::Sign(sign) = token else { return None };
    operators::unary_operator(sign)
}

/// Refuses what can't be assigned to.
pub(super) fn check_target(target: &Expr) -> Result<()> {
    let hint = match &target.kind {
        ExprKind::Variable(name) if is_parameter(name) => "copy the parameter to a variable".into(),
        ExprKind::Variable(_) | ExprKind::Map { .. } => return Ok(()),
        ExprKind::Name(name) => format!("for a variable of the script, write `${name}`"),
        _ => "the traced program's memory is never written".into(),
    };
    let error = Error::request("only a `$variable` or a `@map` can be changed");
    Err(target.mark.blame(error.hint(hint)))
}

/// Whether a variable's name is that of `$1` or `$#`.
pub(super) fn is_parameter(name: &str) -> bool {
    matches!(name.as_bytes(), [b'$', b'0'..=b'9', ..] | b"$#")
}

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Result<Expr> {
        self.nested(|parser| {
            let first = parser.binary(0)?;
            if parser.eat("?") { parser.conditional(first) } else { Ok(first) }
        })
    }

    fn conditional(&mut self, condition: Expr) -> Result<Expr> {
        self.link()?;
        let (start, condition) = (condition.mark.range.start, Box::new(condition));
        let then = Box::new(self.expression()?);
        self.expect(":")?;
        let otherwise = Box::new(self.expression()?);
        Ok(self.node(start, ExprKind::Conditional { condition, then, otherwise }))
    }

    fn next_operator(&self) -> Option<(Binary, u8)> {
        match (self.peek(0), self.peek(1)) {
            // That is the end of a predicate.
            (Token::Sign("/"), Token::Sign("{") | Token::End) => None,
            (Token::Sign(sign), _) => binary_operator(sign),
            _ => None,
        }
    }

    /// Takes the operators that bind tighter than `floor`.
    fn binary(&mut self, floor: u8) -> Result<Expr> {
        let start = self.here().start;
        let mut left = self.unary()?;
        while let Some((op, level)) = self.next_operator().filter(|op| op.1 > floor) {
            self.skip(1);
            self.link()?;
            let right = self.nested(|parser| parser.binary(level))?;
            left = self.node(start, ExprKind::Binary(op, Box::new(left), Box::new(right)));
        }
        Ok(left)
    }

    fn unary(&mut self) -> Result<Expr> {
        while self.eat("comptime") {}
        match self.prefixed()? {
            Some(expr) => Ok(expr),
            None => self.primary().and_then(|primary| self.postfix(primary)),
        }
    }

    fn operand(&mut self) -> Result<Box<Expr>> {
        self.nested(Self::unary).map(Box::new)
    }

    fn prefixed(&mut self) -> Result<Option<Expr>> {
        let start = self.here().start;
        let kind = if let Some(op) = unary_operator(self.peek(0)) {
            self.skip(1);
            ExprKind::Unary(op, self.operand()?)
        } else if let Some(by) = self.step() {
            let target = self.operand()?;
            check_target(&target)?;
            ExprKind::Step { target, by, gives_old: false }
        } else if self.eat("sizeof") {
            match self.type_in_parentheses()? {
                Some(ty) => ExprKind::SizeOfType(ty),
                None => ExprKind::SizeOf(self.operand()?),
            }
        } else if let Some(ty) = self.type_in_parentheses()? {
            ExprKind::Cast(ty, self.operand()?)
        } else {
            return Ok(None);
        };
        Ok(Some(self.node(start, kind)))
    }

    fn step(&mut self) -> Option<i64> {
        [("++", 1), ("--", -1)].into_iter().find(|(sign, _)| self.eat(sign)).map(|(_, by)| by)
    }

    /// Takes `(TYPE)` if that comes next, and can't be a value.
    fn type_in_parentheses(&mut self) -> Result<Option<TypeName>> {
        let (position, open) = (self.position, self.here());
        if !self.sees("(") || !matches!(self.peek(1), Token::Word(_)) {
            return Ok(None);
        }
        self.skip(1);
        let is_certain = self.sees_type();
        match self.type_name().and_then(|ty| self.close(")", open).map(|()| ty)) {
            parsed if is_certain => parsed.map(Some),
            Ok(ty)
                if !matches!(ty.base, BaseType::Named(..))
                    || ty.derived.contains(&Derived::Pointer)
                    || self.sees_operand() =>
            {
                Ok(Some(ty))
            }
            _ => {
                self.position = position;
                Ok(None)
            }
        }
    }

    /// Whether what comes next can start an operand, and can't follow one.
    fn sees_operand(&self) -> bool {
        match self.peek(0) {
            Token::Sign(sign) => matches!(*sign, "(" | "!" | "~"),
            Token::End | Token::Point(_) => false,
            _ => true,
        }
    }

    fn postfix(&mut self, mut expr: Expr) -> Result<Expr> {
        let start = expr.mark.range.start;
        loop {
            let kind = if self.eat(".") || self.eat("->") {
                let name = self.word("a member's name")?.to_owned();
                ExprKind::Member { of: Box::new(expr), name }
            } else if self.eat("[") {
                let open = self.behind();
                let index = Box::new(self.expression()?);
                self.close("]", open)?;
                ExprKind::Index { of: Box::new(expr), index }
            } else if let Some(by) = self.step() {
                check_target(&expr)?;
                ExprKind::Step { target: Box::new(expr), by, gives_old: true }
            } else {
                return Ok(expr);
            };
            self.link()?;
            expr = self.node(start, kind);
        }
    }

    fn primary(&mut self) -> Result<Expr> {
        let start = self.here().start;
        let kind = match (self.peek(0), self.peek(1)) {
            (Token::Sign("{"), _) => return self.block(),
            (Token::Word("if"), _) => return self.if_else(),
            (Token::Sign("("), _) => self.parenthesized(),
            (&Token::Map(name), _) => self.map(name),
            (Token::Word("offsetof"), Token::Sign("(")) => self.offset_of(),
            (&Token::Word(name), Token::Sign("(")) if !KEYWORDS.contains(&name) => self.call(name),
            _ => self.leaf(),
        };
        kind.map(|kind| self.node(start, kind))
    }

    /// Takes a list whose bracket has just been taken. Several values make a tuple.
    fn one_or_tuple(&mut self, closing: &str) -> Result<ExprKind> {
        if self.sees(closing) {
            return Err(self.expected("a value"));
        }
        let mut items = self.list(closing, Self::expression)?;
        Ok(if items.len() == 1 { items.remove(0).kind } else { ExprKind::Tuple(items) })
    }

    fn parenthesized(&mut self) -> Result<ExprKind> {
        self.skip(1);
        if let (Token::Word(_), Token::Sign("=")) = (self.peek(0), self.peek(1)) {
            let error = unsupported("records, as in `(name = value)`").at(self.here());
            return Err(error.hint("use a tuple, `(a, b)`; to compare, write `==`"));
        }
        self.one_or_tuple(")")
    }

    fn map(&mut self, name: &str) -> Result<ExprKind> {
        self.skip(1);
        let mut key = None;
        if self.eat("[") {
            let start = self.behind().start;
            let kind = self.one_or_tuple("]")?;
            key = Some(Box::new(self.node(start, kind)));
        }
        Ok(ExprKind::Map { name: name.to_owned(), key })
    }

    fn call(&mut self, name: &str) -> Result<ExprKind> {
        if matches!(name, "typeof" | "typeinfo") {
            return Err(unsupported(format_args!("`{name}`"))
                .at(self.here())
                .hint("name the type"));
        }
        self.skip(2);
        let arguments = self.list(")", Self::expression)?;
        Ok(ExprKind::Call { name: name.to_owned(), arguments })
    }

    fn offset_of(&mut self) -> Result<ExprKind> {
        let usage = |error: Error| error.hint("write `offsetof(struct NAME, MEMBER)`");
        self.skip(1);
        let open = self.expect("(")?;
        let ty = self.type_name().map_err(usage)?;
        self.expect(",").map_err(usage)?;
        let mut path = Vec::new();
        while path.is_empty() || self.eat(".") {
            path.push(self.word("a member's name").map_err(usage)?.to_owned());
        }
        self.close(")", open)?;
        Ok(ExprKind::OffsetOf(ty, path))
    }

    fn leaf(&mut self) -> Result<ExprKind> {
        let kind = match self.peek(0) {
            Token::Integer(value) => ExprKind::Integer(*value),
            Token::String(_) => return Ok(ExprKind::String(self.adjacent_strings())),
            Token::Word("true") => ExprKind::Bool(true),
            Token::Word("false") => ExprKind::Bool(false),
            Token::Word(name) if !KEYWORDS.contains(name) => ExprKind::Name((*name).to_owned()),
            Token::Variable(name) => ExprKind::Variable((*name).to_owned()),
            _ => return Err(self.expected("a value")),
        };
        self.skip(1);
        Ok(kind)
    }

    fn adjacent_strings(&mut self) -> Vec<u8> {
        let mut joined = Vec::new();
        while let Token::String(bytes) = self.peek(0) {
            joined.extend(bytes);
            self.skip(1);
        }
        joined
    }
}
