//! The meaning of each statement and expression.

use std::ops::Range;

use super::{Evaluator, Machine};
use crate::Status;
use crate::plan::{
    BufferId, BufferRange, Counter, Expr, LocalId, Place, Stmt, TableId, Update, Width,
};

/// Why the statements that follow don't run.
pub(super) enum Leave {
    Absent(Status),
    Break,
    Continue,
    Return,
}

impl From<Status> for Leave {
    fn from(status: Status) -> Self {
        Self::Absent(status)
    }
}

type Outcome<T = ()> = Result<T, Leave>;

/// One handler's run.
pub(super) struct Hit<'h, 'a> {
    pub(super) state: &'h mut Evaluator<'a>,
    pub(super) constants: &'h [u64],
    pub(super) machine: &'h dyn Machine,
    pub(super) emit: &'h mut dyn FnMut(&[u8]),
}

impl Hit<'_, '_> {
    pub(super) fn block(&mut self, body: &[Stmt]) -> Outcome {
        body.iter().try_for_each(|stmt| self.stmt(stmt))
    }

    fn stmt(&mut self, stmt: &Stmt) -> Outcome {
        let machine = self.machine;
        match stmt {
            Stmt::Set(local, value) => {
                let value = self.expr(value)?;
                self.set(Some(*local), value);
            }
            Stmt::Check(value) => drop(self.expr(value)?),
            Stmt::Poke(place, width, value) => {
                let value = self.expr(value)?;
                write_padded(self.place(place, *width)?, &value.to_le_bytes());
            }
            Stmt::Clear(buffer) => self.state.buffers[buffer.index()].fill(0),
            Stmt::Fill(span, bytes) => write_padded(self.span(*span), bytes),
            Stmt::Copy { to, from } => self.copy(*to, *from),
            Stmt::Paste { to, from } => {
                let offset = self.start_of(to, from.len)? as u32;
                self.copy(BufferRange { buffer: to.buffer, offset, len: from.len }, *from);
            }
            Stmt::Read { to, space, address, length } => {
                let address = self.expr(address)?;
                let length = self.length(length.as_ref(), to.len as usize)?;
                if length > 0 {
                    machine.read(*space, address, &mut self.span(*to)[..length])?;
                }
            }
            Stmt::ReadString { to, space, address, length } => {
                let address = self.expr(address)?;
                let target = self.span(*to);
                let room = target.len().checked_sub(1).ok_or(Status::Undefined)?;
                let copied = machine.read_string(*space, address, &mut target[..room])?;
                target[copied] = 0;
                self.set(*length, copied as u64);
            }
            Stmt::Comm(to) => write_padded(self.span(*to), &machine.comm()?),
            Stmt::Stack { to, side, length } => {
                let written = write_words(self.span(*to), machine.stack(*side)?);
                self.span(*to)[written..].fill(0);
                self.set(Some(*length), written as u64);
            }
            Stmt::UserState { to, length, .. } => {
                let thread = machine.user_state()?;
                let target = self.span(*to);
                let start = write_words(target, &thread.registers);
                let size = thread.stack.len().min(target.len() - start);
                target[start..start + size].copy_from_slice(&thread.stack[..size]);
                self.set(Some(*length), (start + size) as u64);
            }

            Stmt::If { condition, then, otherwise } => {
                let chosen = if self.expr(condition)? != 0 { then } else { otherwise };
                self.block(chosen)?;
            }
            Stmt::Loop { counter, count, limit, body, .. } => {
                for turn in 0..self.expr(count)?.min((*limit).into()) {
                    self.set(Some(*counter), turn);
                    if !self.turn(body)? {
                        break;
                    }
                }
            }
            Stmt::ForEach { table, key, value, body } => {
                self.for_each(*table, *key, *value, body)?;
            }
            Stmt::Break => return Err(Leave::Break),
            Stmt::Continue => return Err(Leave::Continue),
            Stmt::Return => return Err(Leave::Return),
            Stmt::Try { body, status, absent, .. } => match self.block(body) {
                Err(Leave::Absent(reason)) => {
                    self.set(*status, reason.code().into());
                    self.block(absent)?;
                }
                other => other?,
            },

            Stmt::Count(counter) => self.state.count(*counter, 1),
            Stmt::Uncount(counter) => self.state.count(*counter, 1u64.wrapping_neg()),
            Stmt::Emit { record, length } | Stmt::EmitStacks { record, length } => {
                let size = self.state.buffers[record.index()].len();
                let length = self.length(length.as_ref(), size)?;
                (self.emit)(&self.state.buffers[record.index()][..length]);
                self.state.count(Counter::Sent, 1);
            }

            Stmt::Lookup { table, key, value, found } => {
                let Evaluator { tables, buffers, .. } = &mut *self.state;
                let row = tables[table.index()].current.find(key_in(buffers, *key));
                if let (Some(cells), Some(value)) = (&row, value) {
                    write_words(&mut buffers[value.index()], cells);
                }
                let is_there = row.is_some();
                self.set(Some(*found), is_there.into());
            }
            Stmt::Store { table, key, value, stored } => {
                let Evaluator { tables, buffers, .. } = &mut *self.state;
                let row = tables[table.index()].current.find_or_add(key_in(buffers, *key));
                let had_room = row.is_some();
                let (words, _) = buffers[value.index()].as_chunks();
                for (cell, word) in row.into_iter().flatten().zip(words) {
                    *cell = u64::from_le_bytes(*word);
                }
                self.set(*stored, had_room.into());
            }
            Stmt::Delete { table, key, found } => {
                let key = &self.state.buffers[key.index()];
                let was_there = self.state.tables[table.index()].current.delete(key);
                self.set(*found, was_there.into());
            }
            Stmt::Accumulate { table, key, updates } => self.accumulate(*table, *key, updates)?,
            Stmt::Tally(table, tally) => self.state.tables[table.index()].current.tally(*tally),
            // The evaluator runs long after the hit.
            Stmt::Signal { .. } => return Err(Status::Unsupported.into()),
        }
        Ok(())
    }

    fn expr(&mut self, expr: &Expr) -> Outcome<u64> {
        Ok(match expr {
            Expr::Const(value) => *value,
            Expr::Absent(status) => return Err((*status).into()),
            Expr::Local(local) => self.state.locals[local.index()],
            Expr::SiteConstant(index) => self.constants[*index as usize],
            Expr::Anchor(anchor) => self.machine.anchor(*anchor)?,
            Expr::Register(register) => self.machine.register(*register)?,
            Expr::Context(context) => self.machine.context(*context)?,
            Expr::Load { space, width, address } => {
                let address = self.expr(address)?;
                let mut word = [0; 8];
                self.machine.read(*space, address, &mut word[..width.bytes() as usize])?;
                u64::from_le_bytes(word)
            }
            Expr::Peek(place, width) => {
                let mut word = [0; 8];
                write_padded(&mut word, self.place(place, *width)?);
                u64::from_le_bytes(word)
            }
            Expr::Unary(op, value) => op.apply(self.expr(value)?)?,
            Expr::Binary(op, a, b) => op.apply(self.expr(a)?, self.expr(b)?)?,
            Expr::Select { condition, then, otherwise } => {
                let chosen = if self.expr(condition)? != 0 { then } else { otherwise };
                self.expr(chosen)?
            }
            Expr::Block(body, value) => {
                self.block(body)?;
                self.expr(value)?
            }
        })
    }

    /// Runs a loop's body once, and says whether the loop goes on.
    fn turn(&mut self, body: &[Stmt]) -> Outcome<bool> {
        match self.block(body) {
            Ok(()) | Err(Leave::Continue) => Ok(true),
            Err(Leave::Break) => Ok(false),
            Err(other) => Err(other),
        }
    }

    fn for_each(&mut self, id: TableId, key: BufferId, value: BufferId, body: &[Stmt]) -> Outcome {
        for (row_key, _) in self.state.read(id).rows {
            // An earlier turn may have changed or deleted this row.
            let Some(cells) = self.state.tables[id.index()].current.find(&row_key) else {
                continue;
            };
            write_words(&mut self.state.buffers[value.index()], cells);
            write_padded(&mut self.state.buffers[key.index()], &row_key);
            if !self.turn(body)? {
                break;
            }
        }
        Ok(())
    }

    fn accumulate(&mut self, table: TableId, key: Option<BufferId>, updates: &[Update]) -> Outcome {
        let mut evaluated = std::mem::take(&mut self.state.updates);
        evaluated.clear();
        for update in updates {
            evaluated.push((self.expr(&update.cell)?, self.expr(&update.value)?));
        }
        let key = key_in(&self.state.buffers, key);
        if let Some(cells) = self.state.tables[table.index()].current.find_or_add(key) {
            for (update, (cell, value)) in updates.iter().zip(&evaluated) {
                if let Some(cell) = cells.get_mut(*cell as usize) {
                    *cell = update.fold.apply(*cell, *value);
                }
            }
        }
        self.state.updates = evaluated;
        Ok(())
    }

    fn copy(&mut self, to: BufferRange, from: BufferRange) {
        let buffers = &mut self.state.buffers;
        match buffers.get_disjoint_mut([to.buffer.index(), from.buffer.index()]) {
            Ok([target, source]) => target[range(to)].copy_from_slice(&source[range(from)]),
            Err(_) => buffers[to.buffer.index()].copy_within(range(from), to.offset as usize),
        }
    }

    fn length(&mut self, length: Option<&Expr>, most: usize) -> Outcome<usize> {
        length.map_or(Ok(most), |length| Ok(self.expr(length)?.min(most as u64) as usize))
    }

    fn set(&mut self, local: Option<LocalId>, value: u64) {
        if let Some(local) = local {
            self.state.locals[local.index()] = value;
        }
    }

    fn span(&mut self, span: BufferRange) -> &mut [u8] {
        &mut self.state.buffers[span.buffer.index()][range(span)]
    }

    fn place(&mut self, place: &Place, width: Width) -> Outcome<&mut [u8]> {
        let start = self.start_of(place, width.bytes())?;
        Ok(&mut self.state.buffers[place.buffer.index()][start..][..width.bytes() as usize])
    }

    /// The offset of a place that must have room for `len` bytes.
    fn start_of(&mut self, place: &Place, len: u32) -> Outcome<usize> {
        let index = place.index.as_ref().map_or(Ok(0), |index| self.expr(index))?;
        let start = index.saturating_add(place.offset.into()) as usize;
        let fits =
            start.saturating_add(len as usize) <= self.state.buffers[place.buffer.index()].len();
        Ok(fits.then_some(start).ok_or(Status::Undefined)?)
    }
}

fn range(span: BufferRange) -> Range<usize> {
    span.offset as usize..span.offset as usize + span.len as usize
}

fn key_in(buffers: &[Vec<u8>], key: Option<BufferId>) -> &[u8] {
    key.map_or(&[], |key| &buffers[key.index()])
}

/// Writes as much of `bytes` as fits, and zeros after it.
fn write_padded(target: &mut [u8], bytes: &[u8]) {
    let (start, rest) = target.split_at_mut(bytes.len().min(target.len()));
    start.copy_from_slice(&bytes[..start.len()]);
    rest.fill(0);
}

/// Writes as many words as fit, and gives their size in bytes.
fn write_words(target: &mut [u8], words: &[u64]) -> usize {
    let (slots, _) = target.as_chunks_mut();
    for (slot, word) in slots.iter_mut().zip(words) {
        *slot = word.to_le_bytes();
    }
    8 * slots.len().min(words.len())
}
