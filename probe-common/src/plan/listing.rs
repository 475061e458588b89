//! Handlers as text. An expression takes one line; a statement takes several with `{:#}`.

use std::fmt::{self, Display, Formatter, Write};

use super::{
    BinaryOp, BufferId, BufferRange, Expr, Fold, Handler, LocalId, Place, Space, Stmt, TableId,
    UnaryOp,
};

impl Display for LocalId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl Display for BufferId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "b{}", self.0)
    }
}

impl Display for TableId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "table{}", self.0)
    }
}

impl Display for BufferRange {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}..{}]", self.buffer, self.offset, self.offset.saturating_add(self.len))
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} + {}", self.buffer, self.offset)?;
        self.index.iter().try_for_each(|index| write!(f, " + {}", operand(index)))
    }
}

impl Display for BinaryOp {
    /// The signed forms have an `s` in front, as in listings of BPF.
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (symbol, signed) = match *self {
            Self::Add => ("+", false),
            Self::Sub => ("-", false),
            Self::Mul => ("*", false),
            Self::Div { signed } => ("/", signed),
            Self::Rem { signed } => ("%", signed),
            Self::And => ("&", false),
            Self::Or => ("|", false),
            Self::Xor => ("^", false),
            Self::Shl => ("<<", false),
            Self::Shr { signed } => (">>", signed),
            Self::Eq => ("==", false),
            Self::Ne => ("!=", false),
            Self::Lt { signed } => ("<", signed),
            Self::Le { signed } => ("<=", signed),
            Self::Gt { signed } => (">", signed),
            Self::Ge { signed } => (">=", signed),
        };
        write!(f, "{}{symbol}", if signed { "s" } else { "" })
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Const(value) => match value.cast_signed() {
                small @ -0xffff..=0xffff => write!(f, "{small}"),
                _ => write!(f, "{value:#x}"),
            },
            Self::Absent(status) => write!(f, "<{status}>"),
            Self::Local(local) => write!(f, "{local}"),
            Self::SiteConstant(index) => write!(f, "site{index}"),
            Self::Anchor(anchor) => write!(f, "anchor{}", anchor.0),
            Self::Register(register) => write!(f, "{register}"),
            Self::Context(context) => write!(f, "${}", lowercase(context)),
            Self::Load { space, width, address } => {
                write!(f, "u{}{}", width.bits(), memory(*space, address))
            }
            Self::Peek(place, width) => write!(f, "u{}[{place}]", width.bits()),
            Self::Unary(op, value) => match op {
                UnaryOp::Negate => write!(f, "-{}", operand(value)),
                UnaryOp::Complement => write!(f, "~{}", operand(value)),
                UnaryOp::ZeroExtend(bits) => write!(f, "u{bits}({value})"),
                UnaryOp::SignExtend(bits) => match &**value {
                    Self::Load { space, width, address } if width.bits() == *bits => {
                        write!(f, "s{bits}{}", memory(*space, address))
                    }
                    _ => write!(f, "s{bits}({value})"),
                },
                UnaryOp::SwapBytes(width) => write!(f, "swap{}({value})", width.bits()),
                UnaryOp::BitLength => write!(f, "bit_length({value})"),
                UnaryOp::NonNull | UnaryOp::LikelyBelow(_) => write!(f, "{value}"),
            },
            Self::Binary(op, a, b) => match (op, b.as_const().map(u64::cast_signed)) {
                (BinaryOp::Add, Some(offset @ -0xffff_ffff..0)) => {
                    write!(f, "{} - {}", operand(a), Self::Const(offset.unsigned_abs()))
                }
                _ => write!(f, "{} {op} {}", operand(a), operand(b)),
            },
            Self::Select { condition, then, otherwise } => {
                write!(f, "{} ? {} : {}", operand(condition), operand(then), operand(otherwise))
            }
            Self::Block(body, value) => {
                f.write_str("{ ")?;
                body.iter().try_for_each(|stmt| write!(f, "{stmt}; "))?;
                write!(f, "{value} }}")
            }
        }
    }
}

impl Display for Stmt {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Set(local, value) => write!(f, "{local} = {value}"),
            Self::Check(value) => write!(f, "check {value}"),
            Self::Poke(place, width, value) => write!(f, "u{}[{place}] = {value}", width.bits()),
            Self::Clear(buffer) => write!(f, "clear {buffer}"),
            Self::Fill(to, bytes) => write!(f, "{to} = \"{}\"", bytes.escape_ascii()),
            Self::Copy { to, from } => write!(f, "{to} = {from}"),
            Self::Paste { to, from } => write!(f, "[{to}] = {from}"),
            Self::Read { to, space, address, length } => {
                write!(f, "{to} = bytes{}{}", memory(*space, address), maybe(", only ", length))
            }
            Self::ReadString { to, space, address, length } => {
                write!(f, "{to}{} = string{}", maybe(", ", length), memory(*space, address))
            }
            Self::Comm(to) => write!(f, "{to} = $comm"),
            Self::Stack { to, side, length } => {
                write!(f, "{to}, {length} = {} stack", lowercase(side))
            }
            Self::UserState { to, length, .. } => write!(f, "{to}, {length} = user state"),
            Self::If { condition, then, otherwise } => {
                block(f, format_args!("if {condition}"), then)?;
                if otherwise.is_empty() { Ok(()) } else { block(f, " else", otherwise) }
            }
            Self::Loop { counter, count, limit, body, .. } => {
                block(f, format_args!("for {counter} below min({count}, {limit})"), body)
            }
            Self::ForEach { table, key, value, body } => {
                block(f, format_args!("for {key}, {value} in {table}"), body)
            }
            Self::Break => f.write_str("break"),
            Self::Continue => f.write_str("continue"),
            Self::Return => f.write_str("return"),
            Self::Try { what, body, status, absent } => {
                let name = Some(format!("{what:?}")).filter(|_| !what.is_empty());
                block(f, format_args!("try{}", maybe(" ", &name)), body)?;
                if absent.is_empty() && status.is_none() {
                    return Ok(());
                }
                block(f, format_args!(" absent{}", maybe(" ", status)), absent)
            }
            Self::Uncount(counter) => write!(f, "uncount {}", lowercase(counter)),
            Self::Count(counter) => write!(f, "count {}", lowercase(counter)),
            Self::EmitStacks { record, length } => {
                write!(f, "emit stacks {record}{}", maybe(", only ", length))
            }
            Self::Emit { record, length } => write!(f, "emit {record}{}", maybe(", only ", length)),
            Self::Lookup { table, key, value, found } => {
                write!(f, "{found}{} = {table}[{}]", maybe(", ", value), maybe("", key))
            }
            Self::Store { table, key, value, stored } => {
                write!(f, "{table}[{}] = {value}{}", maybe("", key), maybe(" -> ", stored))
            }
            Self::Delete { table, key, found } => {
                write!(f, "delete {table}[{key}]{}", maybe(" -> ", found))
            }
            Self::Accumulate { table, key, updates } => {
                write!(f, "{table}[{}]:", maybe("", key))?;
                for (position, update) in updates.iter().enumerate() {
                    let comma = if position == 0 { "" } else { "," };
                    let fold = if update.fold == Fold::Add { "+" } else { "max" };
                    write!(f, "{comma} cell[{}] {fold}= {}", update.cell, update.value)?;
                }
                Ok(())
            }
            Self::Tally(table, tally) => write!(f, "count {} in {table}", lowercase(tally)),
            Self::Signal { number, to_thread } => {
                write!(
                    f,
                    "signal {number} to the {}",
                    if *to_thread { "thread" } else { "process" }
                )
            }
        }
    }
}

impl Display for Handler {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.body.iter().try_for_each(|stmt| writeln!(f, "{stmt:#}"))
    }
}

fn block(f: &mut Formatter<'_>, head: impl Display, body: &[Stmt]) -> fmt::Result {
    write!(f, "{head} {{")?;
    for stmt in body {
        if f.alternate() {
            format!("{stmt:#}").lines().try_for_each(|line| write!(f, "\n    {line}"))?;
        } else {
            write!(f, " {stmt};")?;
        }
    }
    f.write_char(if f.alternate() { '\n' } else { ' ' })?;
    f.write_char('}')
}

/// An expression, in parentheses if it has an operator in the middle.
fn operand(expr: &Expr) -> impl Display {
    fmt::from_fn(move |f| match expr {
        Expr::Unary(UnaryOp::NonNull | UnaryOp::LikelyBelow(_), value) => {
            f.write_str(&operand(value).to_string())
        }
        Expr::Binary(..) | Expr::Select { .. } => write!(f, "({expr})"),
        _ => write!(f, "{expr}"),
    })
}

fn memory(space: Space, address: &Expr) -> impl Display {
    let base = if space == Space::Record { "record + " } else { "" };
    fmt::from_fn(move |f| write!(f, "[{base}{address}]"))
}

fn maybe(prefix: &str, value: &Option<impl Display>) -> impl Display {
    fmt::from_fn(move |f| value.iter().try_for_each(|value| write!(f, "{prefix}{value}")))
}

fn lowercase(name: impl fmt::Debug) -> String {
    format!("{name:?}").to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::Register;
    use crate::plan::{Counter, HandlerBuilder, Width};

    #[test]
    fn a_handler_reads_like_code() {
        let mut builder = HandlerBuilder::default();
        let record = builder.buffer(8);
        let pointer = Expr::Register(Register::Di).unary(UnaryOp::NonNull);
        let state = Expr::load(Space::Kernel, Width::W8, pointer.plus(18));
        let slot = Expr::Register(Register::Bp).with_const(BinaryOp::Sub, 20);
        let size = Expr::load(Space::User, Width::W32, slot).extend(32, true);
        let body = vec![Stmt::Try {
            what: "state".into(),
            body: vec![Stmt::when(size.plus(1).truth(), vec![record.poke(0, Width::W8, state)])],
            status: None,
            absent: vec![Stmt::Count(Counter::Skipped)],
        }];
        expect_test::expect![[r#"
            try "state" {
                if (s32[%bp - 20] + 1) != 0 {
                    u8[b0 + 0] = u8[%di + 18]
                }
            } absent {
                count skipped
            }
        "#]]
        .assert_eq(&builder.finish(body).0.to_string());
    }
}
