//! How a tracepoint's `print fmt` shows one of its fields.
//!
//! The text is a format for `printk` with its arguments, in C whose macros have been expanded. An
//! argument counts only if it depends on that field alone.

use probe_common::meaning::{Flag, Meaning, Phrase};
use probe_common::plan::{Expr, UnaryOp};

use super::Detail;
use crate::lang::ast::{self, BaseType, Binary, ExprKind, Unary};
use crate::lang::parser::{parse_argument, sized_integer};
use crate::values::{Form, Lowerer, plan_op};

#[derive(Debug, PartialEq)]
pub(super) enum Printed {
    Phrase(Phrase),
    Hex,
    Detail(Detail),
}

impl Printed {
    pub(super) fn phrase(self) -> Option<Phrase> {
        if let Self::Phrase(phrase) = self { Some(phrase) } else { None }
    }

    pub(super) fn form(self) -> Form {
        match self {
            Self::Phrase(phrase) => Form::Styled(Meaning::Phrase(phrase).into()),
            Self::Hex => Form::Styled(Meaning::Hex.into()),
            Self::Detail(detail) => Form::Explained(detail),
        }
    }
}

impl Lowerer<'_> {
    pub(super) fn printed_as(&self, print: &str, field: &str) -> Option<Printed> {
        // The kernel leaves some enumerators by name.
        let enumerator = |name: &str| Some(self.vmlinux()?.btf()?.enumerator(name)?.1);
        printed_as(print, field, &enumerator)
    }
}

type Enumerators<'a> = &'a dyn Fn(&str) -> Option<u64>;

/// One `%…` of the format.
struct Conversion<'a> {
    /// The format's text since the last one.
    before: &'a str,
    /// Its letter, and for a pointer those that follow.
    kind: &'a str,
}

fn printed_as(print: &str, field: &str, enumerators: Enumerators<'_>) -> Option<Printed> {
    // Quotes within the format have no escapes, so its end is where the counts agree.
    let (conversions, arguments) = print.match_indices("\", ").find_map(|(end, quote)| {
        let parts = (conversions(&print[..end]), split_arguments(&print[end + quote.len()..]));
        (parts.0.len() == parts.1.len()).then_some(parts)
    })?;
    let (own, mut phrases) = (format!("REC->{field}"), Vec::new());
    for (conversion, text) in conversions.iter().zip(&arguments) {
        let reader = text.contains(&own).then(|| Reader::new(text, field, enumerators)).flatten();
        let phrase =
            reader.as_ref().filter(|_| conversion.kind == "s").and_then(Reader::whole_phrase);
        match (phrase, reader) {
            // Words that follow one another, as in `%s%s`, belong together.
            (Some(phrase), _) if phrases.is_empty() => phrases.push(phrase),
            (Some(phrase), _) if !conversion.before.contains(char::is_alphanumeric) => {
                phrases.extend([Phrase::Text(conversion.before.to_owned()), phrase]);
            }
            _ if !phrases.is_empty() => break,
            (_, Some(reader)) if reader.is_field(&reader.expr) => {
                let detail = match conversion.kind {
                    "ps" | "pS" | "pf" | "pF" => Detail::Symbol,
                    "pI4" | "pI6" | "pI6c" => Detail::IpAddress,
                    "pM" => Detail::MacAddress,
                    kind if kind.starts_with("pIS") => Detail::SocketAddress,
                    _ => continue,
                };
                return Some(Printed::Detail(detail));
            }
            _ => {}
        }
    }
    if !phrases.is_empty() {
        return Some(Printed::Phrase(Phrase::Joined(phrases)));
    }
    let all = arguments.iter().zip(&conversions);
    let mut in_hex = all.filter(|(text, it)| ["x", "X"].contains(&it.kind) && text.contains(&own));
    let is_whole =
        |text| Reader::new(text, field, enumerators).is_some_and(|it| it.is_field(&it.expr));
    in_hex.any(|(text, _)| is_whole(text)).then_some(Printed::Hex)
}

/// One for each argument that the format takes, so a `*` is one too.
fn conversions(mut format: &str) -> Vec<Conversion<'_>> {
    let mut all = Vec::new();
    while let Some((before, rest)) = format.split_once('%') {
        let kind = rest.trim_start_matches(|c: char| "#0123456789-+ .*hlLzt".contains(c));
        let stars = rest[..rest.len() - kind.len()].matches('*');
        all.extend(stars.map(|kind| Conversion { before: "", kind }));
        let length = match kind.chars().next() {
            Some('p') => kind.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(kind.len()),
            letter => letter.map_or(0, char::len_utf8),
        };
        all.extend((!kind.starts_with('%')).then(|| Conversion { before, kind: &kind[..length] }));
        format = &kind[length..];
    }
    all
}

/// The characters that stand outside strings, with their offsets.
fn outside_strings(text: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut is_inside, mut is_escaped) = (false, false);
    text.char_indices().filter(move |(_, c)| {
        let was_escaped = std::mem::replace(&mut is_escaped, *c == '\\');
        is_escaped &= !was_escaped;
        is_inside ^= *c == '"' && !was_escaped;
        !is_inside && *c != '"'
    })
}

/// Splits at the commas that are in no brackets.
fn split_arguments(text: &str) -> Vec<&str> {
    let (mut parts, mut start, mut depth) = (Vec::new(), 0, 0i32);
    for (at, c) in outside_strings(text) {
        match c {
            '(' | '{' => depth += 1,
            ')' | '}' => depth -= 1,
            ',' if depth == 0 => parts.push(&text[std::mem::replace(&mut start, at + 1)..at]),
            _ => {}
        }
    }
    parts.push(&text[start..]);
    parts
}

fn parse(text: &str) -> Option<ast::Expr> {
    let is_type = |name: &str| name.ends_with("_t") || fixed_integer(name).is_some();
    parse_argument(text, &is_type).ok().map(|argument| argument.expr)
}

fn fixed_integer(name: &str) -> Option<(u8, bool)> {
    sized_integer(name.trim_start_matches('_'))
}

/// Translates one argument.
struct Reader<'a> {
    /// Each `{ VALUE, "NAME" }` in it has become its position in `entries`.
    expr: ast::Expr,
    entries: Vec<&'a str>,
    field: &'a str,
    enumerators: Enumerators<'a>,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str, field: &'a str, enumerators: Enumerators<'a>) -> Option<Self> {
        let (mut plain, mut entries, mut start) = (String::new(), Vec::new(), 0);
        for (at, brace) in outside_strings(text).filter(|(_, c)| matches!(c, '{' | '}')) {
            let part = &text[std::mem::replace(&mut start, at + 1)..at];
            if brace == '{' {
                plain += &format!("{part}{}", entries.len());
            } else {
                entries.push(part);
            }
        }
        Some(Self { expr: parse(&(plain + &text[start..]))?, entries, field, enumerators })
    }

    /// Whether it is the field as it stands, or its address.
    fn is_field(&self, expr: &ast::Expr) -> bool {
        match &expr.kind {
            ExprKind::Cast(_, inner) | ExprKind::Unary(Unary::AddressOf, inner) => {
                self.is_field(inner)
            }
            ExprKind::Member { of, name, .. } => {
                name == self.field && matches!(&of.kind, ExprKind::Name(record) if record == "REC")
            }
            _ => false,
        }
    }

    fn whole_phrase(&self) -> Option<Phrase> {
        self.phrase(&self.expr)
    }

    fn phrase(&self, expr: &ast::Expr) -> Option<Phrase> {
        Some(match &expr.kind {
            ExprKind::String(_) => Phrase::Text(string(expr)?),
            ExprKind::Conditional { condition, then, otherwise } => Phrase::If(
                self.number(condition)?,
                self.phrase(then)?.into(),
                self.phrase(otherwise)?.into(),
            ),
            ExprKind::Call { name, arguments } => {
                match (name.trim_end_matches("_u64"), &arguments[..]) {
                    ("__print_symbolic", [of, table @ ..]) => {
                        Phrase::Symbol(self.number(of)?, self.table(table).collect())
                    }
                    ("__print_flags", [of, separator, table @ ..]) => Phrase::Flags {
                        of: self.number(of)?,
                        separator: string(separator)?,
                        flags: self
                            .table(table)
                            .map(|(value, name)| Flag::of_bits(&name, value))
                            .collect(),
                    },
                    _ => return None,
                }
            }
            _ => return None,
        })
    }

    /// Leaves out the entry that ends a table, and those whose values are unknown.
    fn table(&self, positions: &[ast::Expr]) -> impl Iterator<Item = (u64, String)> {
        positions.iter().filter_map(|position| {
            let entry =
                self.entries.get(usize::try_from(self.number(position)?.as_const()?).ok()?)?;
            let [value, name, ..] = split_arguments(entry)[..] else { return None };
            Some((self.number(&parse(value)?)?.as_const()?, string(&parse(name)?)?))
        })
    }

    fn number(&self, expr: &ast::Expr) -> Option<Expr> {
        Some(match &expr.kind {
            ExprKind::Integer { value, .. } => Expr::Const(*value),
            ExprKind::Name(name) => Expr::Const((self.enumerators)(name)?),
            ExprKind::Member { .. } if self.is_field(expr) => Phrase::NUMBER,
            ExprKind::Cast(name, inner) => {
                let (bits, signed) = match &name.base {
                    BaseType::Integer { bits, signed } => (*bits, *signed),
                    BaseType::Named(None, name) => fixed_integer(name).unwrap_or((64, false)),
                    _ => (64, false),
                };
                self.number(inner)?.extend(bits, signed)
            }
            ExprKind::Unary(Unary::Negate, inner) => self.number(inner)?.unary(UnaryOp::Negate),
            ExprKind::Unary(Unary::Complement, inner) => {
                self.number(inner)?.unary(UnaryOp::Complement)
            }
            ExprKind::Unary(Unary::Not, inner) => self.number(inner)?.is_zero(),
            ExprKind::Binary(Binary::And, a, b) => self.number(a)?.and_then(self.number(b)?),
            ExprKind::Binary(Binary::Or, a, b) => self.number(a)?.or_else(self.number(b)?),
            ExprKind::Binary(op, a, b) => {
                self.number(a)?.binary(plan_op(*op, true), self.number(b)?)
            }
            ExprKind::Conditional { condition, then, otherwise } => {
                self.number(condition)?.select(self.number(then)?, self.number(otherwise)?)
            }
            _ => return None,
        })
    }
}

fn string(expr: &ast::Expr) -> Option<String> {
    let ExprKind::String(bytes) = &expr.kind else { return None };
    Some(String::from_utf8_lossy(bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use probe_testing::{any_damage, damaged_text, seeded};
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &str = r#""who="%.*s" 5%% mood=%s%s kind=%s odd=%s at=%pS to=%pISpc key=%#lx", 4, REC->who,
        (REC->mood & 7) ? __print_flags(REC->mood & 7, "|", {( unsigned long)(( mood_t)(1UL << (1))), "SAD"}, { 1, "GLAD" }, { 0, ((void *)0) }) : "CALM",
        REC->mood & 8 ? "+" : "", __print_symbolic(REC->kind >> 4, { KIND_OAK, "oak" }, { KIND_ELM, "elm" }, { -1, "a, {b}" }),
        REC->kind & REC->key ? "yes" : "no", (void *)REC->at, REC->to, (unsigned long)REC->key"#;

    fn printed(text: &str, field: &str) -> Option<Printed> {
        printed_as(text, field, &|name| (name == "KIND_OAK").then_some(3))
    }

    #[test]
    fn a_field_gets_the_words_that_depend_on_it_alone() {
        let words = |field, number| printed(SAMPLE, field).unwrap().phrase().unwrap().spell(number);
        assert_eq!(
            [0, 3, 8, 14].map(|it| words("mood", it)),
            ["CALM", "SAD|GLAD", "CALM+", "SAD|0x4+"]
        );
        assert_eq!([0x31, 0, u64::MAX].map(|it| words("kind", it)), ["oak", "", "a, {b}"]);
        assert_eq!(printed(SAMPLE, "at"), Some(Printed::Detail(Detail::Symbol)));
        assert_eq!(printed(SAMPLE, "to"), Some(Printed::Detail(Detail::SocketAddress)));
        assert_eq!(printed(SAMPLE, "key"), Some(Printed::Hex));
        assert_eq!(printed(SAMPLE, "who"), None);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn damaged_text_gives_words_of_its_own_or_none(damage in any_damage(4), number: u64) {
            let text = damaged_text(SAMPLE, &damage);
            let phrase = printed(&text, "mood").and_then(Printed::phrase);
            prop_assert!(phrase.is_none_or(|phrase| phrase.spell(number).len() < text.len()));
        }
    }
}
