//! C's operators, by precedence climbing.

use probe_common::arch::Register;
use probe_host::error::{Error, Result};

use super::cursor::{MAX_DEPTH, Parser};
use crate::lang::ast::{BaseType, Binary, Derived, Expr, ExprKind, TypeName, Unary};
use crate::lang::excerpt;
use crate::lang::lexer::Token;
use crate::lang::{literal, operators, type_words};

/// A tree and its height, which a chain such as `a+b+c` raises without any recursion here.
pub(super) struct Node {
    pub(super) expr: Expr,
    height: usize,
}

/// Gathers the children of a node in the making.
struct Parent {
    start: usize,
    height: usize,
}

impl Parent {
    fn starting_with(first: Node) -> (Self, Box<Expr>) {
        (Self { start: first.expr.range.start, height: first.height + 1 }, Box::new(first.expr))
    }

    fn adopt(&mut self, child: Node) -> Box<Expr> {
        self.height = self.height.max(child.height + 1);
        Box::new(child.expr)
    }
}

fn binary_operator(token: &Token<'_>) -> Option<(Binary, u8)> {
    let Token::Sign(sign) = token else { return None };
    operators::binary_operator(sign)
}

fn unary_operator(token: &Token<'_>) -> Option<Unary> {
    let Token::Sign(sign) = token else { return None };
    operators::unary_operator(sign)
}

/// The name in a type that reads as a value too: `a`, or `a[4]`.
fn ambiguous_name(ty: &TypeName) -> Option<&str> {
    match &ty.base {
        BaseType::Named(None, name) if !ty.derived.contains(&Derived::Pointer) => Some(name),
        _ => None,
    }
}

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Result<Node> {
        self.nested(|parser| {
            let first = parser.binary(0)?;
            if parser.eat("?") { parser.conditional(first) } else { Ok(first) }
        })
    }

    fn parent(&self) -> Parent {
        Parent { start: self.here().start, height: 1 }
    }

    fn finish(&self, parent: Parent, kind: ExprKind) -> Result<Node> {
        if parent.height > MAX_DEPTH {
            return Err(self.too_deep());
        }
        Ok(Node { expr: Expr { kind, range: self.since(parent.start) }, height: parent.height })
    }

    fn conditional(&mut self, condition: Node) -> Result<Node> {
        let (mut parent, condition) = Parent::starting_with(condition);
        let then = parent.adopt(self.expression()?);
        self.expect(":")?;
        let otherwise = parent.adopt(self.expression()?);
        self.finish(parent, ExprKind::Conditional { condition, then, otherwise })
    }

    /// Takes the operators that bind tighter than `floor`.
    fn binary(&mut self, floor: u8) -> Result<Node> {
        let mut node = self.unary()?;
        while let Some((op, level)) = binary_operator(self.peek(0)).filter(|op| op.1 > floor) {
            self.skip(1);
            let (mut parent, left) = Parent::starting_with(node);
            let right = parent.adopt(self.nested(|parser| parser.binary(level))?);
            node = self.finish(parent, ExprKind::Binary(op, left, right))?;
        }
        Ok(node)
    }

    fn unary(&mut self) -> Result<Node> {
        match self.fetch_offset() {
            Some((offset, is_user)) => self.fetch(offset, is_user),
            None => self.c_unary(),
        }
    }

    fn fetch(&mut self, offset: u64, is_user: bool) -> Result<Node> {
        let mut parent = self.parent();
        self.skip(2);
        let base = parent.adopt(self.parenthesized()?);
        self.finish(parent, ExprKind::Fetch { base, offset, is_user, bits: Some(64) })
    }

    fn c_unary(&mut self) -> Result<Node> {
        let mut parent = self.parent();
        let kind = if let Some(op) = unary_operator(self.peek(0)) {
            self.skip(1);
            ExprKind::Unary(op, parent.adopt(self.nested(Self::unary)?))
        } else if *self.peek(0) == Token::Word("sizeof") {
            self.skip(1);
            match self.type_in_parentheses(|parser, name| (parser.is_type)(name))? {
                Some(ty) => ExprKind::SizeOfType(ty),
                None => ExprKind::SizeOf(parent.adopt(self.nested(Self::unary)?)),
            }
        } else if let Some(ty) = self.type_in_parentheses(Self::is_cast)? {
            ExprKind::Cast(ty, parent.adopt(self.nested(Self::unary)?))
        } else {
            let primary = self.primary()?;
            return self.postfix(primary);
        };
        self.finish(parent, kind)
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
                (literal::number(digits).ok()?, true)
            }
            _ => return None,
        };
        let ExprKind::Integer { value, .. } = number else { return None };
        Some((if *sign == "-" { value.wrapping_neg() } else { value }, is_user))
    }

    /// Takes `(TYPE)` if that comes next. `settle` decides where it could also be a value.
    fn type_in_parentheses(&mut self, settle: fn(&Self, &str) -> bool) -> Result<Option<TypeName>> {
        let (position, open) = (self.position, self.here());
        if !self.eat("(") {
            return Ok(None);
        }
        let is_certain = type_words::start_type(self.words());
        match self.type_name().and_then(|ty| self.close(")", open).map(|()| ty)) {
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
            (Token::Sign(sign), _) => matches!(*sign, "(" | "!" | "~" | "@"),
            (next, _) => *next != Token::End,
        }
    }

    fn postfix(&mut self, mut node: Node) -> Result<Node> {
        loop {
            let open = self.here();
            node = if self.eat(".") || self.eat("->") {
                let (parent, of) = Parent::starting_with(node);
                let (name, name_range) = self.word("a member's name")?;
                self.finish(parent, ExprKind::Member { of, name: name.to_owned(), name_range })?
            } else if self.eat("[") {
                let (mut parent, of) = Parent::starting_with(node);
                let index = parent.adopt(self.expression()?);
                let kind = if self.eat("..") {
                    ExprKind::Slice { of, from: index, to: parent.adopt(self.expression()?) }
                } else {
                    ExprKind::Index { of, index }
                };
                self.close("]", open)?;
                self.finish(parent, kind)?
            } else {
                return Ok(node);
            };
        }
    }

    fn primary(&mut self) -> Result<Node> {
        let mut parent = self.parent();
        let kind = match (self.peek(0), self.peek(1)) {
            (Token::Sign("("), _) => {
                let mut inner = self.parenthesized()?;
                inner.expr.range = self.since(parent.start);
                return Ok(inner);
            }
            (Token::Sign("@"), Token::Word("entry")) => return self.at_entry(),
            (Token::Word("container_of"), Token::Sign("(")) => self.container_of(&mut parent)?,
            (Token::Word(_), Token::Sign("(")) => self.call(&mut parent)?,
            _ => self.leaf()?,
        };
        self.finish(parent, kind)
    }

    /// A function of its own keeps the frames of the recursion small.
    fn at_entry(&mut self) -> Result<Node> {
        let mut parent = self.parent();
        self.skip(2);
        let open = self.expect("(")?;
        let mut inner = parent.adopt(self.expression()?);
        let conversion = super::conversion_of(&mut inner, self, &Token::Sign(")"))?;
        self.close(")", open)?;
        self.finish(parent, ExprKind::AtEntry(inner, conversion))
    }

    fn parenthesized(&mut self) -> Result<Node> {
        let open = self.expect("(")?;
        let inner = self.expression()?;
        self.close(")", open)?;
        Ok(inner)
    }

    fn leaf(&mut self) -> Result<ExprKind> {
        let kind = match self.peek(0) {
            Token::Literal(literal) => literal.clone(),
            Token::Word(name) => ExprKind::Name((*name).to_owned()),
            Token::Context(name) => ExprKind::Context((*name).to_owned()),
            Token::Sign("%") => return self.register().map(ExprKind::Register),
            Token::Sign("@") => {
                let hint = "`@` goes only in `@entry(EXPR)` and `NAME@FILE`";
                return Err(self.expected("a value").hint(hint));
            }
            Token::Sign(".." | "]") => {
                return Err(self
                    .expected("a value")
                    .hint("write `a[i]`, or `a[i..j]` for a slice"));
            }
            _ => return Err(self.expected("a value")),
        };
        self.skip(1);
        Ok(kind)
    }

    fn register(&mut self) -> Result<Register> {
        let start = self.expect("%")?.start;
        let (name, _) = self.word("a register's name")?;
        Register::from_name(name).ok_or_else(|| {
            let known: Vec<String> = Register::all().map(|known| known.to_string()).collect();
            Error::request(format!("there is no register `%{}`", excerpt(name)))
                .at(self.since(start))
                .suggest(&format!("%{name}"), &known)
                .hint(format!("the registers are {}", known.join(" ")))
        })
    }

    fn call(&mut self, parent: &mut Parent) -> Result<ExprKind> {
        let name = self.word("a helper's name")?.0.to_owned();
        let open = self.expect("(")?;
        let mut arguments = Vec::new();
        let mut more = !self.sees(")");
        while more {
            arguments.push(*parent.adopt(self.expression()?));
            more = self.eat(",");
        }
        self.close(")", open)?;
        Ok(ExprKind::Call { name, arguments })
    }

    fn container_of(&mut self, parent: &mut Parent) -> Result<ExprKind> {
        let usage = |error: Error| error.hint("write `container_of(POINTER, struct NAME, MEMBER)`");
        self.skip(1);
        let open = self.expect("(")?;
        let pointer = parent.adopt(self.expression()?);
        self.expect(",").map_err(usage)?;
        let container = self.type_name().map_err(usage)?;
        self.expect(",").map_err(usage)?;
        let mut path = Vec::new();
        while path.is_empty() || self.eat(".") {
            path.push(self.word("a member's name").map_err(usage)?.0.to_owned());
        }
        self.close(")", open)?;
        Ok(ExprKind::ContainerOf { pointer, container, path })
    }
}
