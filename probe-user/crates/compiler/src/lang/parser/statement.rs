//! A script's blocks and the statements in them.

use probe_host::error::{Error, Result};

use super::{Parser, binary_operator};
use crate::lang::ast::{Binary, Expr, ExprKind, Stmt, StmtKind};
use crate::lang::lexer::Token;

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
pub(crate) fn is_parameter(name: &str) -> bool {
    matches!(name.as_bytes(), [b'$', b'0'..=b'9', ..] | b"$#")
}

/// An expression whose value isn't used. A choice becomes an `if`, whose arms need no values.
pub(crate) fn discarding(Expr { kind, mark }: Expr) -> Stmt {
    let kind = match kind {
        ExprKind::Conditional { condition, then, otherwise } => StmtKind::If {
            condition: *condition,
            then: statements_of(*then),
            otherwise: statements_of(*otherwise),
        },
        ExprKind::Block(mut body, value) => {
            body.extend(value.map(|value| discarding(*value)));
            StmtKind::Expr(Expr { kind: ExprKind::Block(body, None), mark: mark.clone() })
        }
        kind => StmtKind::Expr(Expr { kind, mark: mark.clone() }),
    };
    Stmt { kind, mark }
}

fn statements_of(expr: Expr) -> Vec<Stmt> {
    match discarding(expr) {
        Stmt { kind: StmtKind::Expr(Expr { kind: ExprKind::Block(body, _), .. }), .. } => body,
        single => vec![single],
    }
}

fn has_value(expr: &Expr) -> bool {
    match &expr.kind {
        ExprKind::Block(_, value) => value.is_some(),
        ExprKind::Conditional { then, otherwise, .. } => has_value(then) && has_value(otherwise),
        _ => true,
    }
}

impl Parser<'_> {
    /// `{ … }`. A last expression without a `;` is its value.
    pub(crate) fn block(&mut self) -> Result<Expr> {
        let open = self.expect("{")?;
        let (mut body, mut value) = (Vec::new(), None);
        while self.is_before("}") {
            if self.eat(";") {
                continue;
            }
            let start = self.here().start;
            match self.nested(Self::statement)? {
                StmtKind::Expr(expr) if self.sees("}") && has_value(&expr) => {
                    value = Some(Box::new(expr));
                }
                StmtKind::Expr(expr) => body.push(discarding(expr)),
                kind => body.push(Stmt { kind, mark: self.since(start) }),
            }
        }
        self.close("}", open.clone())?;
        Ok(self.node(open.start, ExprKind::Block(body, value)))
    }

    /// A block whose value isn't used.
    pub(crate) fn body(&mut self) -> Result<Vec<Stmt>> {
        self.block().map(statements_of)
    }

    pub(super) fn if_else(&mut self) -> Result<Expr> {
        let start = self.expect("if")?.start;
        let condition = Box::new(self.expression()?);
        let braces = |error: Error| error.hint("the arms of an `if` need braces");
        let arm = |parser: &mut Self| match parser.sees("{") {
            true => parser.block(),
            false => Err(braces(parser.expected("`{`"))),
        };
        let then = Box::new(arm(self)?);
        let otherwise = Box::new(match self.eat("else") {
            true if self.sees("if") => self.nested(Self::if_else)?,
            true => arm(self)?,
            false => self.node(start, ExprKind::Block(Vec::new(), None)),
        });
        Ok(self.node(start, ExprKind::Conditional { condition, then, otherwise }))
    }

    /// Takes a statement, but not the `;` after it.
    fn statement(&mut self) -> Result<StmtKind> {
        match self.peek(0) {
            Token::Sign("{") => self.block().map(StmtKind::Expr),
            Token::Word("if") => self.if_else().map(StmtKind::Expr),
            Token::Word("while") => self.while_loop(),
            Token::Word("for") => self.for_loop(),
            Token::Word("unroll") => self.unroll(),
            _ => self.simple_statement().and_then(|kind| self.check_end().map(|()| kind)),
        }
    }

    fn check_end(&self) -> Result<()> {
        if self.sees(";") || !self.is_before("}") {
            return Ok(());
        }
        Err(self.expected("`;`").hint("statements have a `;` between them"))
    }

    fn simple_statement(&mut self) -> Result<StmtKind> {
        if self.eat("break") {
            Ok(StmtKind::Break)
        } else if self.eat("continue") {
            Ok(StmtKind::Continue)
        } else if self.eat("return") {
            self.return_statement()
        } else if self.eat("let") {
            self.declaration()
        } else if self.sees("_") && *self.peek(1) == Token::Sign("=") {
            self.skip(2);
            self.expression().map(StmtKind::Expr)
        } else {
            self.assignment_or_expression()
        }
    }

    /// As in bpftrace, a probe may return a value, which nothing takes.
    fn return_statement(&mut self) -> Result<StmtKind> {
        if self.check_end().is_ok() {
            return Ok(StmtKind::Return);
        }
        let start = self.behind().start;
        let value = discarding(self.expression()?);
        let body = vec![value, Stmt { kind: StmtKind::Return, mark: self.since(start) }];
        Ok(StmtKind::Expr(self.node(start, ExprKind::Block(body, None))))
    }

    fn assignment_or_expression(&mut self) -> Result<StmtKind> {
        let target = self.expression()?;
        let Some(op) = self.assignment_operator() else { return Ok(StmtKind::Expr(target)) };
        check_target(&target)?;
        self.skip(1);
        Ok(StmtKind::Assign { target, op, value: self.expression()? })
    }

    fn assignment_operator(&self) -> Option<Option<Binary>> {
        let Token::Sign(sign) = self.peek(0) else { return None };
        match sign.strip_suffix('=')? {
            "" => Some(None),
            op => binary_operator(op).map(|(op, _)| Some(op)),
        }
    }

    fn variable(&mut self) -> Result<String> {
        match *self.peek(0) {
            Token::Variable(name) if !is_parameter(name) => {
                self.skip(1);
                Ok(name.to_owned())
            }
            Token::Map(_) => {
                Err(self.expected("a `$variable`").hint("declare a map outside of any probe"))
            }
            _ => Err(self.expected("a `$variable`")),
        }
    }

    fn declaration(&mut self) -> Result<StmtKind> {
        let name = self.variable()?;
        let ty = self.eat(":").then(|| self.type_name()).transpose()?;
        let value = self.eat("=").then(|| self.expression()).transpose()?;
        Ok(StmtKind::Let { name, ty, value })
    }

    fn while_loop(&mut self) -> Result<StmtKind> {
        self.skip(1);
        Ok(StmtKind::While { condition: self.expression()?, body: self.body()? })
    }

    fn unroll(&mut self) -> Result<StmtKind> {
        let variable = format!("$#unroll{}", self.position);
        let start = self.expect("unroll")?.start;
        let from = self.node(start, ExprKind::long(0));
        Ok(StmtKind::ForRange { variable, from, to: self.expression()?, body: self.body()? })
    }

    fn for_loop(&mut self) -> Result<StmtKind> {
        let usage = |error: Error| error.hint("write `for ($i : 0..10)` or `for ($pair : @map)`");
        self.skip(1);
        let open = self.eat("(").then(|| self.behind());
        let variable = self.variable().map_err(usage)?;
        if !self.eat(":") {
            return Err(usage(Error::request("expected `:`").at(self.here())));
        }
        let from = self.expression()?;
        let to = self.eat("..").then(|| self.expression()).transpose()?;
        open.map(|open| self.close(")", open)).transpose()?;
        let body = self.body()?;
        match (from, to) {
            (from, Some(to)) => Ok(StmtKind::ForRange { variable, from, to, body }),
            (Expr { kind: ExprKind::Map { name, key: None }, .. }, None) => {
                Ok(StmtKind::ForMap { variable, map: name, body })
            }
            (other, None) => {
                Err(other.mark.blame(usage(Error::request("this is neither a range nor a map"))))
            }
        }
    }
}
