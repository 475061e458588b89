//! Finding one string in another, and joining two.

use probe_binary::debuginfo::location::Location;
use probe_common::Status;
use probe_common::plan::{BufferRange, Expr, LocalId, Stmt, Width, Word};
use probe_host::error::Result;

use super::strings::{bytes_are, characters, literal, require_string, string_into, string_room};
use super::{Lowerer, Operand, Ty, Value};

pub(super) const NOT_FOUND: u64 = u64::MAX;
/// The most comparisons of a search for a string that is not constant. Only two long strings that
/// repeat themselves need more, and the result is then `truncated`.
const MAX_COMPARISONS: u32 = 4096;

/// A string in a buffer.
struct Copied {
    room: BufferRange,
    length: LocalId,
}

impl Copied {
    fn byte(&self, index: Expr) -> Expr {
        Expr::Peek(self.room.indexed(0, index), Width::W8)
    }
}

fn counting(counter: LocalId, count: Expr, limit: u32, body: Vec<Stmt>) -> Stmt {
    Stmt::Loop { counter, count, limit, is_elastic: false, body }
}

impl Lowerer<'_> {
    /// Copies a string to a new buffer that has `spare` more bytes.
    fn copied(&mut self, text: &Operand, spare: u32, steps: &mut Vec<Stmt>) -> Result<Copied> {
        require_string(text)?;
        let size = string_room(text, self.around.limits.max_string)?;
        let (buffer, [length, at]) = (self.builder.buffer(size + spare), self.builder.locals());
        let copied = Copied { room: buffer.part(0, size), length };
        if text.counted_parts().is_some() || matches!(characters(text)?.0, Location::Memory(..)) {
            steps.extend(string_into(text, copied.room, Some(length))?);
        } else {
            let turn = vec![
                Stmt::when(copied.byte(at.into()).is_zero(), vec![Stmt::Break]),
                length.set(at + 1),
            ];
            steps.extend(string_into(text, copied.room, None)?);
            steps.extend([length.set(0), counting(at, u64::from(size).into(), size, turn)]);
        }
        Ok(copied)
    }

    /// The index of the first `part` in `text`, or [`NOT_FOUND`].
    pub(super) fn string_position(&mut self, text: &Operand, part: &Operand) -> Result<Expr> {
        let wanted = literal(part);
        if let (Some(text), Some(wanted)) = (literal(text), &wanted) {
            let found = (0..=text.len()).find(|at| text[*at..].starts_with(wanted));
            return Ok(found.map_or(NOT_FOUND, |at| at as u64).into());
        }
        let (found, mut steps) = (self.builder.local(), Vec::new());
        let text = self.copied(text, wanted.as_ref().map_or(0, Vec::len) as u32, &mut steps)?;
        steps.push(found.set(NOT_FOUND));
        match wanted {
            Some(wanted) => {
                let at = self.builder.local();
                let read = |offset, width| Expr::Peek(text.room.indexed(offset, at.into()), width);
                let turn = Stmt::when(bytes_are(&wanted, read), vec![found.set(at), Stmt::Break]);
                steps.push(counting(at, text.length + 1, text.room.len, vec![turn]));
            }
            None => {
                let part = self.copied(part, 0, &mut steps)?;
                steps.extend(self.naive_search(&text, &part, found));
            }
        }
        // What was cut off the text may hold it.
        let is_whole = text.length.at_most(u64::from(self.around.limits.max_string));
        steps.push(Stmt::require(found.differs_from(NOT_FOUND) | is_whole, Status::Truncated));
        Ok(Expr::Local(found).after(steps))
    }

    /// One loop serves for both strings, since old kernels can't verify one long loop in another.
    fn naive_search(&mut self, text: &Copied, part: &Copied, found: LocalId) -> Vec<Stmt> {
        let [turns, start, matched, has_ended] = self.builder.locals();
        let turn = vec![
            Stmt::when(
                matched.equals(part.length),
                vec![found.set(start), has_ended.set(1), Stmt::Break],
            ),
            Stmt::when(text.length.below(start + part.length), vec![has_ended.set(1), Stmt::Break]),
            Stmt::If {
                condition: text.byte(start + matched).equals(part.byte(matched.into())),
                then: vec![matched.set(matched + 1)],
                otherwise: vec![start.set(start + 1), matched.set(0)],
            },
        ];
        let limit =
            text.room.len.saturating_mul(part.room.len).min(MAX_COMPARISONS + text.room.len);
        let is_whole = part.length.at_most(u64::from(self.around.limits.max_string));
        vec![
            start.set(0),
            matched.set(0),
            has_ended.set(0),
            counting(turns, u64::from(limit).into(), limit, turn),
            Stmt::require(has_ended & (found.equals(NOT_FOUND) | is_whole), Status::Truncated),
        ]
    }

    /// The result has room for any string, so that its type holds in `$s = str_concat($s, "x")`.
    pub(super) fn joined_strings(&mut self, first: &Operand, second: &Operand) -> Result<Value> {
        if let (Some(first), Some(second)) = (literal(first), literal(second)) {
            return Ok(Value::Object(Operand::text(
                &[first, second].concat(),
                self.pointer_space(),
            )));
        }
        let (room, mut steps) = (self.around.limits.max_string + 2, Vec::new());
        let first = self.copied(first, 2 * room.next_multiple_of(8), &mut steps)?;
        let second = self.copied(second, 0, &mut steps)?;
        let whole = BufferRange { len: Ty::Text(room).size(), ..first.room };
        steps.extend([
            Stmt::Paste { to: whole.indexed(0, first.length.into()), from: second.room },
            whole.poke(room - 1, Width::W8, 0.into()),
        ]);
        steps.extend(self.zeros_after_end(whole));
        Ok(Value::Stored(Ty::Text(room), whole, steps))
    }
}
