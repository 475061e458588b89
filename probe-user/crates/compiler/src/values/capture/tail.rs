//! A record's tail: the strings and items within library types, which take only the room they need.
//!
//! All the values of a hit share one tail, and its size is their budget. What finds no room there
//! is `truncated`.

use probe_binary::debuginfo::location::Location;
use probe_common::plan::{BufferId, BufferRange, Expr, LocalId, Place, Stmt, Width, Word};
use probe_common::record::{Count, Shape, Slot, TailHeader};
use probe_host::error::Result;

use super::parts::{Parts, scalar_shape};
use super::{Capture, Captured, Nesting};
use crate::values::library::{Items, Storage};
use crate::values::{Lowerer, Operand};

/// Elements up to this size are read all at once, if they are no more than their own bytes.
const MAX_BULK_ELEMENT: u64 = 64;
/// A table hashes and stores all of a key, however little of it is used.
const MAX_KEY_TAIL: u32 = 1024;

#[derive(Clone, Copy)]
pub(in crate::values) struct Tail {
    /// The offset of its first free byte, and that of its end.
    cursor: LocalId,
    end: LocalId,
    /// What all its values could take.
    most: u64,
    /// The largest piece that is pasted. That is done whole, also near the end.
    largest: u32,
}

impl Lowerer<'_> {
    /// Gives a record its tail, once all its values are captured. Gives the steps that must run
    /// before theirs, and where the record then ends.
    pub(crate) fn close_tail(
        &mut self,
        record: BufferId,
        is_key: bool,
    ) -> (Vec<Stmt>, Option<Expr>) {
        let budget = self.around.limits.max_bytes;
        self.close_tail_at(record, if is_key { budget.min(MAX_KEY_TAIL) } else { budget })
    }

    pub(super) fn close_tail_at(
        &mut self,
        record: BufferId,
        budget: u32,
    ) -> (Vec<Stmt>, Option<Expr>) {
        let Some(Tail { cursor, end, most, largest }) = self.tails.remove(&record) else {
            return (Vec::new(), None);
        };
        let room = self.builder.extend(record, most.min(u64::from(budget + largest)) as u32, 8);
        let start = u64::from(room.offset);
        (vec![cursor.set(start), end.set(start + most.min(budget.into()))], Some(cursor.into()))
    }
}

impl<'b> Capture<'_, 'b> {
    /// Notes that so many pieces of that size may go to the tail.
    fn tail(&mut self, pieces: u32, size: u32) -> Tail {
        let Lowerer { tails, builder, .. } = &mut *self.lowerer;
        let tail = tails.entry(self.nesting.root).or_insert_with(|| Tail {
            cursor: builder.local(),
            end: builder.local(),
            most: 0,
            largest: 0,
        });
        tail.most = tail
            .most
            .saturating_add(self.nesting.times.saturating_mul(u64::from(pieces) * u64::from(size)));
        tail.largest = tail.largest.max(size);
        *tail
    }

    fn paste(&self, at: LocalId, from: BufferRange) -> Stmt {
        Stmt::Paste {
            to: Place { buffer: self.nesting.root, offset: 0, index: Some(Box::new(at.into())) },
            from,
        }
    }

    /// Takes room at the tail's cursor for as many of `total` pieces as are allowed and fit, and
    /// fills the header. Gives where they start, and their number.
    fn reserve(
        &mut self,
        header: BufferRange,
        tail: Tail,
        total: &Expr,
        (most, stride): (u32, u32),
        body: &mut Vec<Stmt>,
    ) -> [LocalId; 2] {
        let [start, kept] = self.lowerer.builder.locals();
        body.extend([
            header.poke(TailHeader::TOTAL, Width::W64, total.clone()),
            start.set(tail.cursor),
            kept.set(((tail.end - start) / u64::from(stride)).capped_at(u64::from(most))),
            kept.set(kept.capped_at(total)),
            tail.cursor.set(start + kept * u64::from(stride)),
            header.poke(TailHeader::KEPT, Width::W32, kept.into()),
            header.poke(TailHeader::START, Width::W32, start - &self.nesting.base),
        ]);
        [start, kept]
    }

    /// Writes a [`crate::values::Form::Counted`] that lies in `text` once `body` has run.
    pub(super) fn tail_text(&mut self, text: BufferRange, mut body: Vec<Stmt>) -> Result<Captured> {
        let (header, max) = (self.room(TailHeader::SIZE.into())?, self.limits().max_string);
        let (tail, total) = (self.tail(1, max), text.peek(text.len - 8, Width::W64));
        let [start, _] = self.reserve(header, tail, &total, (max, 1), &mut body);
        body.push(self.paste(start, text.part(0, max)));
        Ok(Captured::at(header.offset, Shape::TailText, body))
    }

    pub(super) fn collection(&mut self, items: &Items, mut body: Vec<Stmt>) -> Result<Captured> {
        let header = self.room(TailHeader::SIZE.into())?;
        let count = self.lowerer.builder.keep(items.count.clone(), &mut body);
        let (item, stride) = match self.in_bulk(items, header, &count, &mut body)? {
            Some(described) => described,
            None if self.nesting.loops == Nesting::MAX_LOOPS => return Ok(Captured::too_deep()),
            None => self.one_by_one(items, header, &count, &mut body)?,
        };
        Ok(Captured::at(
            header.offset,
            Shape::Collection { item: Box::new(item), stride, kind: items.kind },
            body,
        ))
    }

    /// `None` unless the elements lie side by side, and are no more than their own bytes.
    fn in_bulk(
        &mut self,
        items: &Items,
        header: BufferRange,
        count: &Expr,
        body: &mut Vec<Stmt>,
    ) -> Result<Option<(Slot, u32)>> {
        let Storage::Contiguous { element, start: address, space } = &items.storage else {
            return Ok(None);
        };
        let first = Operand::at(element.clone(), address.clone(), *space);
        let Some(size @ 1..=MAX_BULK_ELEMENT) = element.size() else { return Ok(None) };
        if first.holds_library_type() || (self.is_key && scalar_shape(&first, None).is_none()) {
            return Ok(None);
        }
        let (limits, stride) = (self.limits(), size as u32);
        let most = limits.max_array.min(limits.max_bytes / stride).max(1);
        let copy = self.lowerer.builder.buffer(most * stride);
        let described = self.of_item(copy.buffer, 0.into(), 1).part(&first, Some(0), None)?;
        if !described.body.is_empty() {
            return Ok(None);
        }
        let tail = self.tail(1, copy.len);
        let [start, kept] = self.reserve(header, tail, count, (most, stride), body);
        let read = Stmt::Read {
            to: copy,
            space: *space,
            address: address.clone(),
            length: Some(kept * size),
        };
        let clear = self.is_key.then_some(Stmt::Clear(copy.buffer));
        body.push(Stmt::when(
            kept.into(),
            clear.into_iter().chain([read, self.paste(start, copy)]).collect(),
        ));
        Ok(Some((described.slot, stride)))
    }

    /// Captures each entry in a buffer of its own, and pastes that into the room that was reserved.
    fn one_by_one(
        &mut self,
        items: &Items,
        header: BufferRange,
        count: &Expr,
        body: &mut Vec<Stmt>,
    ) -> Result<(Slot, u32)> {
        let (most, builder) = (self.limits().max_array, &mut self.lowerer.builder);
        let (visit, item, at) = (items.visit(builder, most), builder.buffer(0), builder.local());
        let (mut inner, mut slots) = (self.of_item(item.buffer, at.into(), most), Vec::new());
        let mut turn = Vec::from_iter(inner.is_key.then_some(Stmt::Clear(item.buffer)));
        for part in &visit.cursor.entry {
            let captured = inner.part(part, None, None)?;
            slots.push(captured.slot);
            turn.extend(captured.body);
        }
        let stride = self.lowerer.builder.size(item.buffer).max(1);
        // A bad pointer makes the whole absent, not each element.
        if let (Storage::Contiguous { start, space, element }, Some(1..)) =
            (&items.storage, visit.cursor.entry.first().and_then(|it| it.ty.size()))
        {
            let first = Operand::at(element.clone(), start.clone(), *space).location;
            body.push(Stmt::when(count.clone(), vec![Stmt::Check(first.bits(0, 8))]));
        }
        let tail = self.tail(most, stride);
        let ([start, kept], done) =
            (self.reserve(header, tail, count, (most, stride), body), visit.done);
        turn.extend([self.paste(at, item.part(0, stride)), at.set(at + u64::from(stride))]);
        body.push(at.set(start));
        body.extend(visit.running(&mut self.lowerer.builder, self.what, kept.into(), turn));
        body.push(header.poke(TailHeader::KEPT, Width::W32, done.into()));
        let slot = match <[Slot; 1]>::try_from(slots) {
            Ok([only]) => only,
            Err(items) => {
                Captured::at(0, Shape::List { items, count: Count::Fixed(2) }, Vec::new()).slot
            }
        };
        Ok((slot, stride))
    }

    /// The capture of an item that there are so many of, and that will stand at `base` in the record.
    fn of_item<'s>(&'s mut self, item: BufferId, base: Expr, count: u32) -> Capture<'s, 'b> {
        let (loops, times) =
            (self.nesting.loops + 1, self.nesting.times.saturating_mul(count.into()));
        let nesting = Nesting { base, loops, times, ..self.nesting.clone() };
        Capture { lowerer: self.lowerer, record: item, effort: self.effort, nesting, ..*self }
    }

    /// An array in memory whose elements hold library types, as a sequence.
    pub(super) fn as_sequence(&self, array: &Operand, count: &Expr) -> Option<Items> {
        let (Location::Memory(space, start), Ok(first)) = (&array.location, array.dereference())
        else {
            return None;
        };
        (!self.is_raw && first.holds_library_type()).then_some(())?;
        Items::borrowed(first.ty, start.clone(), count.clone(), *space)
    }
}
