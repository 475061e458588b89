//! Expressions, by precedence climbing.

use crate::lang::unknown_register;
use probe_common::arch::{Arch, Register};
use probe_host::error::{Error, Result};

use super::Parser;
use super::statement::check_target;
use crate::lang::ast::{BaseType, Binary, Conversion, Derived, Expr, ExprKind, TypeName, Unary};
use crate::lang::lexer::Token;
use crate::lang::{excerpt, literal};

/// In `attach` these are ordinary names.
const KEYWORDS: [&str; 10] =
    ["else", "for", "while", "unroll", "let", "macro", "import", "break", "continue", "return"];

/// The operator and how tightly it binds.
pub(crate) fn binary_operator(sign: &str) -> Option<(Binary, u8)> {
    Some(match sign {
        "*" => (Binary::Mul, 10),
        "/" => (Binary::Div, 10),
        "%" => (Binary::Rem, 10),
        "+" => (Binary::Add, 9),
        "-" => (Binary::Sub, 9),
        "<<" => (Binary::Shl, 8),
        ">>" => (Binary::Shr, 8),
        "<" => (Binary::Lt, 7),
        "<=" => (Binary::Le, 7),
        ">" => (Binary::Gt, 7),
        ">=" => (Binary::Ge, 7),
        "==" => (Binary::Eq, 6),
        "!=" => (Binary::Ne, 6),
        "&" => (Binary::BitAnd, 5),
        "^" => (Binary::BitXor, 4),
        "|" => (Binary::BitOr, 3),
        "&&" => (Binary::And, 2),
        "||" => (Binary::Or, 1),
        _ => return None,
    })
}

fn unary_operator(token: &Token<'_>) -> Option<Unary> {
    let Token::Sign(sign) = token else { return None };
    Some(match *sign {
        "+" => Unary::Plus,
        "-" => Unary::Negate,
        "!" => Unary::Not,
        "~" => Unary::Complement,
        "*" => Unary::Dereference,
        "&" => Unary::AddressOf,
        _ => return None,
    })
}

impl Parser<'_> {
    pub(crate) fn expression(&mut self) -> Result<Expr> {
        self.nested(|parser| {
            let first = parser.binary(0)?;
            if parser.eat("?") { parser.conditional(first) } else { Ok(first) }
        })
    }

    fn conditional(&mut self, condition: Expr) -> Result<Expr> {
        self.link()?;
        let (start, condition) = (condition.mark.range.start, Box::new(condition));
        if self.eat(":") {
            let otherwise = Box::new(self.expression()?);
            return Ok(self.node(start, ExprKind::FirstTrue { first: condition, otherwise }));
        }
        let then = Box::new(self.expression()?);
        self.expect(":")?;
        let otherwise = Box::new(self.expression()?);
        Ok(self.node(start, ExprKind::Conditional { condition, then, otherwise }))
    }

    fn next_operator(&self) -> Option<(Binary, u8)> {
        match (self.peek(0), self.peek(1)) {
            // This `/` closes a probe's predicate.
            (Token::Sign("/"), Token::Sign("{") | Token::End) if self.is_script() => None,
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
        while self.is_script() && self.eat("comptime") {}
        match self.prefixed()? {
            Some(expr) => Ok(expr),
            None => self.primary().and_then(|primary| self.postfix(primary)),
        }
    }

    fn operand(&mut self) -> Result<Box<Expr>> {
        self.nested(Self::unary).map(Box::new)
    }

    /// Takes a prefix operator or a cast with its operand, if one comes next.
    fn prefixed(&mut self) -> Result<Option<Expr>> {
        let start = self.here().start;
        let kind = if let Some((offset, is_user)) = self.fetch_offset() {
            self.fetch(offset, is_user)
        } else if let Some(op) = unary_operator(self.peek(0)) {
            self.skip(1);
            self.operand().map(|operand| ExprKind::Unary(op, operand))
        } else if let Some(by) = self.step() {
            self.operand().and_then(|target| step(target, by, false))
        } else if self.eat("sizeof") {
            self.size_of()
        } else if let Some(ty) = self.type_in_parentheses(Self::is_cast)? {
            self.operand().map(|operand| ExprKind::Cast(ty, operand))
        } else {
            return Ok(None);
        };
        kind.map(|kind| Some(self.node(start, kind)))
    }

    fn step(&mut self) -> Option<i64> {
        [("++", 1), ("--", -1)].into_iter().find(|(sign, _)| self.eat(sign)).map(|(_, by)| by)
    }

    fn size_of(&mut self) -> Result<ExprKind> {
        match self.type_in_parentheses(|parser, name| (parser.is_type)(name))? {
            Some(ty) => Ok(ExprKind::SizeOfType(ty)),
            None => self.operand().map(ExprKind::SizeOf),
        }
    }

    /// Takes the `(TYPE)` or `(EXPR)` after `typeof` or `typeinfo`.
    pub(super) fn type_or_value(&mut self) -> Result<Expr> {
        let start = self.here().start;
        self.nested(|parser| match parser.type_in_parentheses(|_, _| false)? {
            Some(ty) => Ok(parser.node(start, ExprKind::Type(ty))),
            None => {
                let (open, inner) = (parser.expect("(")?, parser.expression()?);
                parser.close(")", open).map(|()| inner)
            }
        })
    }

    /// The offset of a `+8(`, `-8(` or `+u8(` that comes next, and whether it has the `u`.
    fn fetch_offset(&self) -> Option<(u64, bool)> {
        let (Token::Sign(sign @ ("+" | "-")), Token::Sign("(")) = (self.peek(0), self.peek(2))
        else {
            return None;
        };
        let (number, is_user) = match self.peek(1) {
            Token::Literal(number) => (number.clone(), false),
            Token::Word(word) => {
                let digits = word
                    .strip_prefix('u')
                    .filter(|it| it.starts_with(|c: char| c.is_ascii_digit()))?;
                (literal::number(digits, self.dialect).ok()?, true)
            }
            _ => return None,
        };
        let ExprKind::Integer { value, .. } = number else { return None };
        Some((if *sign == "-" { value.wrapping_neg() } else { value }, is_user))
    }

    fn fetch(&mut self, offset: u64, is_user: bool) -> Result<ExprKind> {
        self.skip(3);
        let (open, base) = (self.behind(), Box::new(self.expression()?));
        self.close(")", open)?;
        Ok(ExprKind::Fetch { base, offset, is_user, bits: Some(64) })
    }

    /// Takes `(TYPE)` if that comes next. `settle` decides where it could also be a value.
    fn type_in_parentheses(
        &mut self,
        settle: fn(&Self, &str) -> bool,
    ) -> Result<Option<Box<TypeName>>> {
        let (position, open) = (self.position, self.here());
        if !self.sees("(") || !matches!(self.peek(1), Token::Word(_)) {
            return Ok(None);
        }
        self.skip(1);
        let is_certain = self.sees_type();
        match self.type_name().and_then(|ty| self.close(")", open).map(|()| Box::new(ty))) {
            parsed if is_certain => parsed.map(Some),
            Ok(ty) if ambiguous_name(&ty).is_none_or(|name| settle(self, name)) => Ok(Some(ty)),
            _ => {
                self.position = position;
                Ok(None)
            }
        }
    }

    /// Whether the `(name)` just taken is a cast.
    fn is_cast(&self, name: &str) -> bool {
        match (self.peek(0), self.peek(1)) {
            (Token::Sign("*" | "&" | "+" | "-"), _) => (self.is_type)(name),
            (Token::Sign("%"), Token::Word(word)) => {
                Register::from_name(word).is_some() && (self.is_type)(name)
            }
            (Token::Sign(sign), _) => matches!(*sign, "(" | "!" | "~"),
            (next, _) => *next != Token::End,
        }
    }

    fn postfix(&mut self, mut expr: Expr) -> Result<Expr> {
        let start = expr.mark.range.start;
        loop {
            let kind = if self.eat(".") || self.eat("->") {
                self.member(Box::new(expr))
            } else if self.eat("[") {
                self.subscript(Box::new(expr))
            } else if let Some(by) = self.step() {
                step(Box::new(expr), by, true)
            } else {
                return Ok(expr);
            }?;
            self.link()?;
            expr = self.node(start, kind);
        }
    }

    fn member(&mut self, of: Box<Expr>) -> Result<ExprKind> {
        let (start, name) = (self.here().start, self.word("a member's name")?.to_owned());
        let name_mark = self.since(start);
        if matches!((self.peek(0), self.peek(1)), (Token::Sign("("), Token::Sign(")"))) {
            let object = of.mark.label();
            let hint = match name.as_str() {
                "size" | "len" | "length" | "Len" => format!("write `len({object})`"),
                "empty" | "is_empty" => format!("write `len({object}) == 0`"),
                _ => "name the member that it would read".into(),
            };
            let error = Error::request("probes can't call the program's methods").hint(hint);
            return Err(name_mark.blame(error));
        }
        Ok(ExprKind::Member { of, name, name_mark })
    }

    fn subscript(&mut self, of: Box<Expr>) -> Result<ExprKind> {
        let (open, index) = (self.behind(), Box::new(self.expression()?));
        let kind = match self.eat("..") {
            true => ExprKind::Slice { of, from: index, to: Box::new(self.expression()?) },
            false => ExprKind::Index { of, index },
        };
        self.close("]", open).map(|()| kind)
    }

    fn primary(&mut self) -> Result<Expr> {
        let (start, is_script) = (self.here().start, self.is_script());
        let kind = match (self.peek(0), self.peek(1)) {
            (Token::Sign("{"), _) if is_script => return self.block(),
            (Token::Word("if"), _) if is_script => return self.if_else(),
            (&Token::Map(name), _) if is_script => self.map(name),
            (Token::Map("@entry"), _) => self.elsewhere(ExprKind::AtEntry),
            (Token::Map("@end"), _) => self.elsewhere(ExprKind::AtEnd),
            (Token::Sign("%"), _) if !is_script => self.register(),
            (Token::Sign("("), Token::Sign("*")) => self.go_conversion(),
            (Token::Sign("("), _) => self.parenthesized(),
            (Token::Word("typeof"), Token::Sign("(")) => {
                self.type_name().map(|ty| ExprKind::Type(Box::new(ty)))
            }
            (Token::Word("offsetof"), Token::Sign("(")) => self.offset_of(),
            (Token::Word("container_of"), Token::Sign("(")) => self.container_of(),
            (&Token::Word(name), Token::Sign("(")) if !self.is_keyword(name) => self.call(name),
            _ => self.leaf(),
        };
        kind.map(|kind| self.node(start, kind))
    }

    fn is_keyword(&self, word: &str) -> bool {
        self.is_script() && KEYWORDS.contains(&word)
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
        if !self.is_script() {
            let (open, inner) = (self.behind(), self.expression()?);
            return self.close(")", open).map(|()| inner.kind);
        }
        if let (Token::Word(_), Token::Sign("=")) = (self.peek(0), self.peek(1)) {
            return self.record();
        }
        self.one_or_tuple(")")
    }

    fn record(&mut self) -> Result<ExprKind> {
        let mut names = rustc_hash::FxHashSet::default();
        let fields = self.list(")", |parser| {
            let name = parser.word("a field's name")?;
            if !names.insert(name) {
                let message = format!("this record has two fields `{}`", excerpt(name));
                return Err(Error::request(message).at(parser.behind()));
            }
            parser.expect("=")?;
            Ok((name.to_owned(), parser.expression()?))
        });
        fields.map(ExprKind::Record)
    }

    /// Takes `(*main.Order)(p)`, or else a value in parentheses.
    fn go_conversion(&mut self) -> Result<ExprKind> {
        let Some(ty) = self.go_pointer_type()? else { return self.parenthesized() };
        let (open, inner) = (self.expect("(")?, Box::new(self.expression()?));
        self.close(")", open).map(|()| ExprKind::Cast(Box::new(ty), inner))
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
        self.skip(1);
        let arguments = match name {
            "typeinfo" => vec![self.type_or_value()?],
            _ => self.expect("(").and_then(|_| self.list(")", Self::expression))?,
        };
        Ok(ExprKind::Call { name: name.to_owned(), arguments })
    }

    /// Takes `@entry(EXPR)` or `@end(EXPR)`.
    fn elsewhere(
        &mut self,
        make: fn(Box<Expr>, Option<Conversion>) -> ExprKind,
    ) -> Result<ExprKind> {
        self.skip(1);
        let (open, mut inner) = (self.expect("(")?, Box::new(self.expression()?));
        let conversion = super::conversion_of(&mut inner, self, &Token::Sign(")"))?;
        self.close(")", open).map(|()| make(inner, conversion))
    }

    fn offset_of(&mut self) -> Result<ExprKind> {
        self.skip(2);
        let open = self.behind();
        let usage = |error: Error| error.hint("write `offsetof(struct NAME, MEMBER)`");
        let (ty, path) = self.type_and_member().map_err(usage)?;
        self.close(")", open).map(|()| ExprKind::OffsetOf(ty, path))
    }

    fn container_of(&mut self) -> Result<ExprKind> {
        self.skip(2);
        let (open, pointer) = (self.behind(), Box::new(self.expression()?));
        let has_type = matches!(
            (self.peek(1), self.peek(2)),
            (Token::Word(_), Token::Word(_) | Token::Sign(",")) | (Token::Word("typeof"), _)
        );
        // A script may define a macro of this name, whose arguments are all expressions.
        if self.is_script() && !(self.sees(",") && has_type) {
            let mut arguments = vec![*pointer];
            while self.eat(",") {
                arguments.push(self.expression()?);
            }
            let name = "container_of".to_owned();
            return self.close(")", open).map(|()| ExprKind::Call { name, arguments });
        }
        let usage = |error: Error| error.hint("write `container_of(POINTER, struct NAME, MEMBER)`");
        let (container, path) =
            self.expect(",").and_then(|_| self.type_and_member()).map_err(usage)?;
        self.close(")", open).map(|()| ExprKind::ContainerOf { pointer, container, path })
    }

    /// Takes `struct NAME, MEMBER.MEMBER`.
    fn type_and_member(&mut self) -> Result<(Box<TypeName>, Vec<String>)> {
        let (ty, mut path) = (Box::new(self.type_name()?), Vec::new());
        self.expect(",")?;
        while path.is_empty() || self.eat(".") {
            path.push(self.word("a member's name")?.to_owned());
        }
        Ok((ty, path))
    }

    fn leaf(&mut self) -> Result<ExprKind> {
        let kind = match self.peek(0) {
            Token::Literal(ExprKind::String(_)) => return Ok(self.adjacent_strings()),
            Token::Literal(literal) => literal.clone(),
            // In C these are an `int`, or even the program's own names.
            Token::Word(word @ ("true" | "false")) if self.is_script() => {
                ExprKind::Bool(*word == "true")
            }
            Token::Word(name) if !self.is_keyword(name) => ExprKind::Name((*name).to_owned()),
            Token::Variable(name) => ExprKind::Variable((*name).to_owned()),
            Token::Map(_) => {
                let hint = "`@` goes only in `@entry(EXPR)`, `@end(EXPR)` and `NAME@FILE`";
                return Err(self.expected("a value").hint(hint));
            }
            Token::Sign(".." | "]") => {
                let hint = "write `a[i]`, or `a[i..j]` for a slice";
                return Err(self.expected("a value").hint(hint));
            }
            _ => return Err(self.expected("a value")),
        };
        self.skip(1);
        Ok(kind)
    }

    fn adjacent_strings(&mut self) -> ExprKind {
        let mut joined = Vec::new();
        while let Token::Literal(ExprKind::String(bytes)) = self.peek(0) {
            joined.extend(bytes);
            self.skip(1);
        }
        ExprKind::String(joined)
    }

    fn register(&mut self) -> Result<ExprKind> {
        let start = self.expect("%")?.start;
        let name = self.word("a register's name")?;
        let unknown = || unknown_register(Arch::HOST, name).at(self.since(start).range);
        Register::from_name(name).map(ExprKind::Register).ok_or_else(unknown)
    }
}

fn step(target: Box<Expr>, by: i64, gives_old: bool) -> Result<ExprKind> {
    check_target(&target).map(|()| ExprKind::Step { target, by, gives_old })
}

/// The name in a type that reads as a value too: `a`, or `a[4]`.
fn ambiguous_name(ty: &TypeName) -> Option<&str> {
    match &ty.base {
        BaseType::Named(None, name) if !ty.derived.contains(&Derived::Pointer) => Some(name),
        _ => None,
    }
}
