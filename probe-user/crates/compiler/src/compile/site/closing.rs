//! The handler of a site that closes a span, and the one that lists the open spans. `pairing.rs`
//! has the whole picture.

use std::rc::Rc;

use probe_common::plan::{
    BufferRange, Context, Counter, Expr, Handler, Scoping, Space, Stmt, Tally, Width, Word,
};
use probe_common::record::{Field, Header, Layout, Purpose, Slot};
use probe_common::site_info::{SiteInfo, ValueInfo};
use probe_host::error::Result;

use super::opening::key_or;
use super::pairing::{Column, Pairing, SpanKind};
use super::{Shown, SiteCompiler, shape_name};
use crate::compile::tables::Tables;
use crate::spans;
use crate::values::{Opened, SpanRow};

impl SiteCompiler<'_> {
    pub(in crate::compile) fn close(
        mut self,
        pairing: &mut Pairing,
        tables: Option<&mut Tables>,
    ) -> Result<SiteInfo> {
        let (spot, spans) = (self.lowerer.spot, &self.request.spans);
        let (key, fill) = self.span_key(pairing, &spans.until_keys)?;
        let (table, found) = (Pairing::table(self.lowerer.plan), self.lowerer.builder.local());
        let unless_found = Stmt::when(found.equals(0), vec![Stmt::Return]);
        let mut body =
            vec![key_or(fill, vec![Stmt::Tally(table, Tally::Unreadable), Stmt::Return])];
        // Of two hits that find the row at once, only the one that deletes it goes on.
        let take = [
            Stmt::Delete { table, key, found: Some(found) },
            unless_found.clone(),
            Stmt::Uncount(Counter::OpenSpans),
        ];
        if spans.outstanding {
            body.extend(take);
        } else {
            let kinds = pairing.opened(&mut self.lowerer.builder);
            if let Some(&Opened { row, now, cpu_clock, .. }) = kinds.first() {
                body.extend([
                    Stmt::Lookup { table, key: Some(key), value: Some(row.buffer), found },
                    unless_found,
                ]);
                // The CPU time ends first, so that it lies within the latency.
                if pairing.timing.has_cpu_time {
                    body.push(self.lowerer.read_cpu_clock(cpu_clock)?);
                }
                body.push(now.set(Expr::Context(Context::Time)));
            }
            body.extend(take);
            body.extend(self.finish_spans(pairing, kinds, tables)?);
        }
        // In the kernel, a span with a key is often closed by an interrupt or a worker thread. Only
        // the opening hit must be in the scope. A point that closes its own spans keeps one scope,
        // since only then do its two handlers run in order.
        let is_own_point = spans.keys == spans.until_keys
            && self
                .request
                .probes
                .iter()
                .any(|spec| spans.until.iter().any(|it| it.point == spec.point));
        let is_anywhere = pairing.crosses_threads() && !spot.is_in_user_space() && !is_own_point;
        let scoping = if is_anywhere { Scoping::Everyone } else { Scoping::Scoped };
        let error = spans::install_uncounted(self.lowerer, self.id, scoping, body)?;
        Ok(SiteInfo { id: self.id, role: Some("until"), values: self.values, error, ..spot.info() })
    }

    /// The handler that user space runs for each row, with its constants.
    pub(in crate::compile) fn list(
        &mut self,
        pairing: &mut Pairing,
        tables: Option<&mut Tables>,
    ) -> Result<(Handler, Vec<u64>)> {
        let (kinds, mut body) = (pairing.opened(&mut self.lowerer.builder), Vec::new());
        if let Some(&Opened { row, now, .. }) = kinds.first() {
            body.extend([
                Stmt::Read { to: row, space: Space::Record, address: 0.into(), length: None },
                now.set(Expr::Context(Context::Time)),
            ]);
        }
        body.extend(self.finish_spans(pairing, kinds, tables)?);
        Ok(std::mem::take(&mut self.lowerer.builder).finish(body))
    }

    /// A branch for each kind of span, which makes a hit of the row.
    fn finish_spans(
        &mut self,
        pairing: &mut Pairing,
        kinds: Vec<Opened>,
        mut tables: Option<&mut Tables>,
    ) -> Result<Vec<Stmt>> {
        let (has_several, mut body) = (kinds.len() > 1, Vec::new());
        for ((number, kind), opened) in (0u64..).zip(&mut pairing.kinds).zip(kinds) {
            let (row, now) = (opened.row, opened.now);
            self.lowerer.take_up(opened);
            let filter = kind.late_filter.as_ref().map(|text| self.condition(text)).transpose()?;
            let mut steps = Vec::from_iter(filter.into_iter().chain([Stmt::Count(Counter::Hits)]));
            // An open span is shown with the time at which it opened.
            let time = match self.request.spans.outstanding {
                true => row.peek(SpanRow::START, Width::W64),
                false => now.into(),
            };
            steps.extend(self.finish_record(
                kind,
                row,
                pairing.record_size,
                time,
                tables.as_deref_mut(),
            )?);
            match has_several {
                true => {
                    body.push(Stmt::when(row.peek(SpanRow::KIND, Width::W32).equals(number), steps))
                }
                false => body = steps,
            }
        }
        Ok(body)
    }

    /// Adds the late values to the record in the row, and sends it or uses it as the tables' key.
    fn finish_record(
        &mut self,
        kind: &mut SpanKind,
        row: BufferRange,
        size: u32,
        time: Expr,
        tables: Option<&mut Tables>,
    ) -> Result<Vec<Stmt>> {
        let is_key = tables.is_some();
        let tables = match tables {
            Some(it) if !it.in_user_space && it.keys.is_empty() && self.request.stack.is_none() => {
                return it.accumulate(self, None);
            }
            other => other,
        };
        let record = self.lowerer.builder.buffer(size);
        let (mut slots, mut values) = (Vec::new(), Vec::new());
        for Shown { captured, info, .. } in
            self.capture_all(&kind.late_fields, record.buffer, is_key)?
        {
            if self.values.iter().all(|known| known.name == "--key" || known.expr != info.expr) {
                self.values.push(ValueInfo { shape: shape_name(&captured.slot.shape), ..info });
            }
            slots.push(captured.slot);
            values.extend(captured.body);
        }
        if kind.has_defaults {
            kind.late_fields.iter().for_each(|text| self.coverage.excuse(text));
        }
        let (purpose, in_backend) = match tables {
            None => (Purpose::Event, None),
            Some(tables) if tables.in_user_space => (
                Purpose::Sample {
                    values: tables.capture_inputs(self, record.buffer, &mut values)?,
                },
                None,
            ),
            Some(tables) => (Purpose::Key, Some(tables)),
        };
        let (tail, end) = self.lowerer.close_tail(record.buffer, is_key);
        let mut body = Vec::from_iter(is_key.then_some(Stmt::Clear(record.buffer)));
        body.push(Stmt::Copy { to: record, from: row.part(kind.record_at, size) });
        body.extend(self.choose_layout(kind, (purpose, slots), row, record));
        body.extend(tail.into_iter().chain(values));
        match in_backend {
            Some(tables) => body.extend(tables.accumulate(self, Some(record.buffer))?),
            None => body.extend([
                record.poke(Header::TIME, Width::W64, time),
                Stmt::Emit { record: record.buffer, length: end },
            ]),
        }
        Ok(body)
    }

    /// Writes the id of the layout that has the row's fields with these late ones. New layouts are
    /// numbered in a row, so one addition mostly serves for all the lists of fields.
    fn choose_layout(
        &mut self,
        kind: &mut SpanKind,
        late: (Purpose, Vec<Slot>),
        row: BufferRange,
        record: BufferRange,
    ) -> Vec<Stmt> {
        let (plan, lists) = (&mut *self.lowerer.plan, &kind.field_lists);
        let ids = kind.layouts.entry(late).or_insert_with_key(|(purpose, slots)| {
            let field = |column: &Column| match column {
                Column::Early(field) => Some(field.clone()),
                Column::Late(name, position) => {
                    Some(Field { name: name.clone(), slot: slots.get(*position)?.clone() })
                }
            };
            let layout = |list: &Vec<Column>| Layout {
                purpose: purpose.clone(),
                fields: list.iter().filter_map(field).collect(),
            };
            Rc::from_iter(lists.iter().map(|list| plan.layout(layout(list)).0))
        });
        let (list, mut distance, mut body) =
            (row.peek(SpanRow::FIELDS, Width::W32), None, Vec::new());
        for (number, id) in (0u64..).zip(ids.iter()) {
            let own = u64::from(*id).wrapping_sub(number);
            let write = record.poke(Header::LAYOUT, Width::W32, &list + own);
            match distance.replace(own) {
                None => body.push(write),
                Some(last) if last == own => {}
                Some(_) => body.push(Stmt::when(number.at_most(&list), vec![write])),
            }
        }
        body
    }
}
