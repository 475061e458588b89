//! Expressions that draw on both ends of a span of `--until`.
//!
//! A part of an expression is *late* if it is known only when the span closes: `@end(…)`, `$latency`
//! and `$cputime`. The opening site evaluates each largest part that has nothing late in it, and keeps
//! the value in the span's row. In `@end(sent) * 100 / req->size`, that is `req->size`. The closing
//! site evaluates the rest, and so needs none of the opening site's variables.

use std::collections::BTreeSet;
use std::rc::Rc;

use probe_binary::debuginfo::location::Location;
use probe_common::Status;
use probe_common::plan::{BufferId, BufferRange, Expr, LocalId, OpenSpans, Stmt, Width, Word};
use probe_host::error::{Error, Result, with_article};

use super::copying::{copy_into, guarded, possible_absences};
use super::span::MAX_CARRIED;
use super::strings::string_into;
use super::{Form, Lowerer, Operand};
use crate::lang::ast::{self, Argument, ExprKind};
use crate::places::Spot;

/// The offsets of what each row starts with. The kept values follow, then the start of the record.
pub(crate) struct SpanRow;

impl SpanRow {
    pub(crate) const START: u32 = 8 * OpenSpans::START as u32;
    /// The thread's CPU clock at the start, and that thread.
    pub(crate) const CPU_CLOCK: u32 = 8;
    pub(crate) const THREAD: u32 = 16;
    /// In 4 bytes each, which kind of span it is and which of that kind's field lists it has.
    pub(crate) const KIND: u32 = 24;
    pub(crate) const FIELDS: u32 = 28;
    pub(crate) const SIZE: u32 = 32;
}

/// Which late parts an expression has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    pub(crate) is_late: bool,
    pub(crate) has_end: bool,
    pub(crate) has_cpu_time: bool,
}

impl Timing {
    /// `shadowed` are the words of the context that name a variable.
    pub(crate) fn of(expr: &ast::Expr, shadowed: &[&str]) -> Self {
        let late = Self { is_late: true, ..Self::default() };
        match &expr.kind {
            ExprKind::AtEnd(..) => Self { has_end: true, ..late },
            ExprKind::Variable(name) if name == "$cputime" => Self { has_cpu_time: true, ..late },
            ExprKind::Variable(name) if name == "$latency" => late,
            ExprKind::Name(name) if name == "latency" && !shadowed.contains(&"latency") => late,
            other => {
                let parts = other.operands().into_iter().map(|part| Self::of(part, shadowed));
                parts.fold(Self::default(), Self::or)
            }
        }
    }

    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            is_late: self.is_late || other.is_late,
            has_end: self.has_end || other.has_end,
            has_cpu_time: self.has_cpu_time || other.has_cpu_time,
        }
    }
}

/// A value that the opening site hands to the closing one.
#[derive(Clone)]
pub(crate) struct Kept {
    expr: ast::Expr,
    /// An error counts only if the closing site asks for the value. In `@end(r) == Err` it doesn't.
    value: Result<Operand>,
    /// Unless it is a constant: where the row has its bytes, which its status follows, and the
    /// reasons for which it can be absent.
    bytes: Option<(u32, u32, BTreeSet<Status>)>,
}

impl Kept {
    /// Whether a closing site can read both with the same code.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let are_alike = |a: &Operand, b: &Operand| {
            let is_same_constant = match (&a.location, &b.location) {
                _ if self.bytes.is_some() => true,
                (Location::Constant(a), Location::Constant(b)) => a == b,
                (Location::Word(a), Location::Word(b)) => a == b,
                (a, b) => a.absence().is_some() && a.absence() == b.absence(),
            };
            is_same_constant
                && (a.space, &a.form, a.ty.to_string()) == (b.space, &b.form, b.ty.to_string())
        };
        (&self.expr, &self.bytes) == (&other.expr, &other.bytes)
            && match (&self.value, &other.value) {
                (Ok(a), Ok(b)) => are_alike(a, b),
                (a, b) => a.is_err() && b.is_err(),
            }
    }

    fn read(&self, row: BufferId) -> Result<Operand> {
        let operand = self.value.clone()?;
        let Some((offset, len, absences)) = &self.bytes else { return Ok(operand) };
        let bytes = BufferRange { buffer: row, offset: *offset, len: *len };
        let check = |absence: &Status| {
            let is_it = bytes.peek(*len, Width::W8).equals(u64::from(absence.code()));
            Stmt::when(is_it, vec![Stmt::fail(*absence)])
        };
        Ok(Operand {
            location: Location::Buffer(bytes, absences.iter().map(check).collect()),
            ..operand
        })
    }
}

/// A span, as the handler that closes it sees it.
#[derive(Clone)]
pub(crate) struct Opened {
    /// One of the sites that open such spans.
    pub(crate) spot: Spot,
    pub(crate) kept: Rc<[Kept]>,
    /// The words of the context that name a variable there.
    pub(crate) shadowed: Rc<[&'static str]>,
    pub(crate) row: BufferRange,
    /// The handler reads the time and the thread's CPU clock into these.
    pub(crate) now: LocalId,
    pub(crate) cpu_clock: LocalId,
}

impl Lowerer<'_> {
    /// From now on, expressions are those of a span that this site closes.
    pub(crate) fn take_up(&mut self, opened: Opened) {
        self.other_end = Some(opened.spot.clone());
        self.opened = Some(opened);
    }

    /// The value of an expression that gets its meaning from the span that this site closes.
    pub(super) fn value_of_span(&mut self, expr: &ast::Expr) -> Result<Option<Operand>> {
        if let ExprKind::AtEnd(inner, conversion) = &expr.kind {
            let opened = self.opened.take().ok_or_else(|| {
                Error::request(
                    "@end() is for the point of --until, and only in EXPRs, --if and tables",
                )
                .hint("add --until POINT2")
            })?;
            let argument =
                Argument { name: None, expr: (**inner).clone(), conversion: *conversion };
            let value = self.lower_argument(&argument);
            self.opened = Some(opened);
            return value.map(Some);
        }
        let Some(opened) = &self.opened else { return Ok(None) };
        if let Some(kept) = opened.kept.iter().find(|kept| kept.expr == *expr) {
            return kept.read(opened.row.buffer).map(Some);
        }
        let timing = Timing::of(expr, &opened.shadowed);
        if !timing.is_late || !expr.kind.operands().is_empty() {
            return Ok(None);
        }
        let (row, now, cpu_clock) = (opened.row, opened.now, opened.cpu_clock);
        let word = |offset| row.peek(offset, Width::W64);
        let latency = now - word(SpanRow::START).capped_at(now);
        Ok(Some(match timing.has_cpu_time {
            true => {
                let clocks = [word(SpanRow::CPU_CLOCK), cpu_clock.into()];
                self.cpu_time(clocks, word(SpanRow::THREAD), latency)
            }
            false => self.duration(latency),
        }))
    }

    /// Keeps in `row` the parts of a late expression that are not late themselves.
    pub(crate) fn keep_early_parts(
        &mut self,
        expr: &ast::Expr,
        row: BufferId,
        kept: &mut Vec<Kept>,
        body: &mut Vec<Stmt>,
    ) {
        let is_literal = matches!(
            expr.kind,
            ExprKind::Integer { .. } | ExprKind::Float(_) | ExprKind::String(_)
        );
        if Timing::of(expr, self.around.shadowed).is_late {
            for part in expr.kind.operands() {
                self.keep_early_parts(part, row, kept, body);
            }
        } else if !is_literal && kept.iter().all(|known| known.expr != *expr) {
            let value = self.lower(expr).and_then(|value| self.keep(expr, &value, row, body));
            self.expansions.clear();
            let failed = |error| Kept { expr: expr.clone(), value: Err(error), bytes: None };
            kept.push(value.unwrap_or_else(failed));
        }
    }

    /// Copies a value to the end of `row`, with its text or the content of its library types.
    pub(crate) fn keep(
        &mut self,
        expr: &ast::Expr,
        operand: &Operand,
        row: BufferId,
        body: &mut Vec<Stmt>,
    ) -> Result<Kept> {
        let operand = self.outlasting(operand.clone())?;
        let operand = match operand.is_string() && operand.counted_length().is_none() {
            true => self.string_copy(&operand)?,
            false => self.self_contained(operand, false)?,
        };
        let kept = |value, bytes| Kept { expr: expr.clone(), value: Ok(value), bytes };
        if matches!(operand.location, Location::Constant(_) | Location::Word(Expr::Const(_)))
            || operand.location.absence().is_some()
        {
            return Ok(kept(operand, None));
        }
        let room = MAX_CARRIED.saturating_sub(self.builder.size(row));
        let has_own_length = matches!(operand.form, Form::Slice(_) | Form::Bytes(_));
        let size = operand.ty.size().filter(|size| *size <= room.into() && !has_own_length);
        let size = size.ok_or_else(|| {
            Error::request(format!(
                "{} can't be kept until the span closes",
                with_article(&operand.ty)
            ))
            .hint("show it as an EXPR of its own, or use only the members that you need")
        })?;
        let bytes = self.builder.extend(row, size as u32, 8);
        let (status, copy) = (self.builder.extend(row, 1, 1), copy_into(&operand.location, bytes));
        let absences = possible_absences(&copy);
        body.push(guarded(&mut self.builder, &expr.mark.label(), copy, status));
        Ok(kept(operand, Some((bytes.offset, bytes.len, absences))))
    }

    /// Writes a text to a part of a key that is all zeros, so that equal texts of any type give
    /// equal bytes.
    pub(crate) fn text_into_key(&mut self, text: &Operand, to: BufferRange) -> Result<Vec<Stmt>> {
        let text = self.counted_text(text.clone())?;
        if !text.is_string() {
            return Err(Error::request("this is no text here, as it is at the other sites"));
        }
        Ok([string_into(&text, to, None)?, self.clear_tail(&text, to)].concat())
    }
}
