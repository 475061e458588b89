//! The handler of a site that opens a span. `pairing.rs` has the whole picture.

use probe_common::plan::{
    BufferId, BufferRange, Context, Counter, Expr, LayoutId, Scoping, Stmt, Tally, Width, Word,
};
use probe_common::record::{Field, Header, Purpose, Shape, Slot};
use probe_common::site_info::{SiteInfo, SiteKind, ValueInfo};
use probe_host::error::{Error, Result};

use super::pairing::{Column, Pairing, SpanKind};
use super::{Shown, SiteCompiler, shape_name};
use crate::compile::naming::{Naming, names};
use crate::compile::stacks::{field_name, new_stack_id};
use crate::compile::tables::{DEFAULT_MAX_KEYS, Tables};
use crate::installer::{CURRENT_CALL, call_at_entry};
use crate::lang::ast::{self, Argument, Binary, ExprKind};
use crate::places::CodeSpot;
use crate::spans;
use crate::values::{Kept, Lowerer, SpanKey, SpanRow, Timing};

/// A span's row while it is being laid out.
struct Row {
    start: BufferRange,
    kept: Vec<Kept>,
    late_fields: Vec<String>,
    body: Vec<Stmt>,
}

impl SiteCompiler<'_> {
    /// Without `--until`, this site is a function's entry, and [`close_call`] adds its return.
    pub(in crate::compile) fn open(
        mut self,
        pairing: &mut Pairing,
        exprs: &[String],
        tables: Option<&Tables>,
    ) -> Result<SiteInfo> {
        let (spot, id, request) = (self.lowerer.spot, self.id, self.request);
        let call = spot.code.as_ref().filter(|_| request.spans.until.is_none());
        let (key, fill) = match call {
            Some(code) => call_key(&mut self.lowerer, code, call_at_entry(code), id),
            None => self.span_key(pairing, &request.spans.keys)?,
        };
        let (table, [has_key, stored]) =
            (Pairing::table(self.lowerer.plan), self.lowerer.builder.locals());
        let (filter, late_filter) = self.split_filter(pairing)?;
        let conditions = self.conditions(filter.as_ref())?;
        let mut body = vec![has_key.set(1), key_or(fill, vec![has_key.set(0)])];
        if !conditions.is_empty() {
            // A hit that is left out still replaces the older span, or that would get this one's end.
            body.push(Stmt::when(has_key.into(), vec![Stmt::Delete { table, key, found: None }]));
        }
        body.extend(conditions);
        body.push(Stmt::when(
            has_key.equals(0),
            vec![Stmt::Tally(table, Tally::Unreadable), Stmt::Return],
        ));
        let (row, steps) = self.row(pairing, exprs, tables, late_filter)?;
        body.extend(steps);
        body.extend([
            Stmt::Store { table, key: Some(key), value: row, stored: Some(stored) },
            Stmt::when(stored.into(), vec![Stmt::Count(Counter::OpenSpans)]),
        ]);
        let error = spans::install_uncounted(self.lowerer, id, Scoping::Scoped, body)?;
        Ok(SiteInfo { id, values: self.values, error, ..spot.info() })
    }

    /// Parses an expression that may name types of either end, and notes its late parts.
    fn timed(&mut self, pairing: &mut Pairing, text: &str) -> Result<(Argument, bool)> {
        self.lowerer.other_end = pairing.closing.clone();
        let argument = self.lowerer.parse(text);
        self.lowerer.other_end = None;
        let argument = argument?;
        let timing = Timing::of(&argument.expr, self.lowerer.around.shadowed);
        if self.request.spans.outstanding && (timing.has_end || timing.has_cpu_time) {
            let what = if timing.has_end { "@end()" } else { "$cputime" };
            return Err(Error::request(format!("{what} is known only once a span closes"))
                .hint("leave it out, or leave out --outstanding"));
        }
        pairing.timing = pairing.timing.or(timing);
        Ok((argument, timing.is_late))
    }

    /// The conditions of `--if` that can be decided here, which keeps their spans out of the table,
    /// and the late ones.
    fn split_filter(&mut self, pairing: &mut Pairing) -> Result<(Option<String>, Option<String>)> {
        let Some(text) = &self.request.filter else { return Ok((None, None)) };
        let (argument, is_late) = self.timed(pairing, text)?;
        if !is_late {
            return Ok((Some(text.clone()), None));
        }
        if argument.name.is_some() || argument.conversion.is_some() {
            return Ok((None, Some(text.clone())));
        }
        let (late, early): (Vec<_>, Vec<_>) = conjuncts(&argument.expr)
            .into_iter()
            .partition(|part| Timing::of(part, self.lowerer.around.shadowed).is_late);
        let joined = |parts: Vec<&ast::Expr>| {
            let texts = Vec::from_iter(parts.iter().map(|part| part.mark.text()));
            (!texts.is_empty()).then(|| texts.join(" && "))
        };
        Ok((joined(early), joined(late)))
    }

    /// The row's buffer, and the steps that fill it.
    fn row(
        &mut self,
        pairing: &mut Pairing,
        exprs: &[String],
        tables: Option<&Tables>,
        late_filter: Option<String>,
    ) -> Result<(BufferId, Vec<Stmt>)> {
        let start = self.lowerer.builder.buffer(SpanRow::SIZE);
        let body = vec![Stmt::Clear(start.buffer)];
        let mut row = Row { start, kept: Vec::new(), late_fields: Vec::new(), body };
        let mut defaults = vec!["$params".to_owned()];
        if self.lowerer.spot.kind == SiteKind::Return && self.lowerer.has_result() {
            defaults.push("$retval".to_owned());
        }
        defaults.push("$latency".to_owned());
        let has_defaults = exprs.is_empty() && tables.is_none();
        let asked = self.request.shown(exprs, true);
        let texts = if has_defaults { &defaults } else { tables.map_or(&asked, |it| &it.keys) };
        let (record, fields) = self.begin_record(pairing, texts, tables, &mut row)?;
        if has_defaults {
            defaults.iter().for_each(|text| self.coverage.excuse(text));
        }
        for text in tables.into_iter().flat_map(Tables::inputs).chain(&late_filter) {
            self.keep_input(pairing, text, &mut row)?;
        }

        let Row { kept, late_fields, mut body, .. } = row;
        let builder = &mut self.lowerer.builder;
        let size = builder.size(record).next_multiple_of(8);
        let (from, to) = (
            BufferRange { buffer: record, offset: 0, len: size },
            builder.extend(start.buffer, size, 8),
        );
        pairing.record_size = pairing.record_size.max(size);
        let kind = SpanKind {
            spot: self.lowerer.spot.clone(),
            shadowed: self.lowerer.around.shadowed.into(),
            kept: kept.into(),
            late_fields,
            late_filter,
            has_defaults,
            record_at: to.offset,
            field_lists: Default::default(),
            layouts: Default::default(),
        };
        let [kind, fields] = pairing.enter(kind, fields)?.map(|it| builder.site_constant(it));
        // The clocks come last, so that the probe's own work adds little to a duration.
        body.extend([
            Stmt::Copy { to, from },
            start.poke(SpanRow::KIND, Width::W32, kind),
            start.poke(SpanRow::FIELDS, Width::W32, fields),
            start.poke(SpanRow::START, Width::W64, Expr::Context(Context::Time)),
        ]);
        if pairing.timing.has_cpu_time {
            let clock = builder.local();
            body.extend([
                self.lowerer.read_cpu_clock(clock)?,
                start.poke(SpanRow::CPU_CLOCK, Width::W64, clock.into()),
                start.poke(SpanRow::THREAD, Width::W64, Expr::Context(Context::Thread)),
            ]);
        }
        Ok((start.buffer, body))
    }

    /// Fills the event, the sample or the table's key, but for its layout and its late values.
    fn begin_record(
        &mut self,
        pairing: &mut Pairing,
        texts: &[String],
        tables: Option<&Tables>,
        row: &mut Row,
    ) -> Result<(BufferId, Vec<Column>)> {
        let has_header = tables.is_none_or(|tables| tables.in_user_space);
        let start = self.lowerer.builder.buffer(if has_header { Header::SIZE } else { 4 });
        // Each is a value that is captured here, or the position of a late one with its naming.
        let mut values: Vec<std::result::Result<Shown, (usize, Naming)>> = Vec::new();
        for text in texts {
            let (argument, is_late) = self.timed(pairing, text)?;
            if is_late {
                self.lowerer.keep_early_parts(
                    &argument.expr,
                    row.start.buffer,
                    &mut row.kept,
                    &mut row.body,
                );
                values.push(Err((row.late_fields.len(), Naming::of(text, &argument))));
                row.late_fields.push(text.clone());
            } else {
                let shown =
                    self.capture_all(std::slice::from_ref(text), start.buffer, tables.is_some())?;
                values.extend(shown.into_iter().map(Ok));
            }
        }
        let namings =
            values.iter().map(|it| it.as_ref().map_or_else(|(_, it)| it, |it| &it.naming));
        let names = names(&Vec::from_iter(namings))?;
        row.body.push(Stmt::Clear(start.buffer));
        if has_header {
            row.body.extend(self.header(start, LayoutId(0)));
        }
        // Every open span has the room for the tail, so it is as small as a key's.
        row.body.extend(self.lowerer.close_tail(start.buffer, true).0);
        let mut columns = Vec::new();
        for (value, name) in
            values.into_iter().zip(names).filter_map(|(it, name)| Some((it, name?)))
        {
            columns.push(match value {
                Ok(Shown { captured, info, .. }) => {
                    let shape = shape_name(&captured.slot.shape);
                    self.values.push(ValueInfo { name: name.clone(), shape, ..info });
                    row.body.extend(captured.body);
                    Column::Early(Field { name, slot: captured.slot })
                }
                Err((position, _)) => Column::Late(name, position),
            });
        }
        let stacks = match pairing.sends_stacks {
            true => self.send_stacks(start.buffer, row)?,
            false => {
                let most = self.request.max_keys.unwrap_or(DEFAULT_MAX_KEYS);
                let stacks =
                    self.interned_stacks(start.buffer, most, &[Stmt::Count(Counter::LostStacks)]);
                row.body.extend(stacks.body);
                stacks.fields
            }
        };
        columns.extend(stacks.into_iter().map(Column::Early));
        Ok((start.buffer, columns))
    }

    /// Sends the stacks in a record of their own, and gives the fields of `record` that refer to it.
    fn send_stacks(&mut self, record: BufferId, row: &mut Row) -> Result<Vec<Field>> {
        let builder = &mut self.lowerer.builder;
        let (id, slot) =
            (builder.keep(new_stack_id(), &mut row.body), builder.extend(record, 8, 8));
        let header = builder.buffer(Header::SIZE + 8);
        let places = [header.part(Header::SIZE, 8), slot];
        let ids = places.map(|place| place.poke(0, Width::W64, id.clone()));
        let steps = self.emit(header, Purpose::Stacks, Vec::new(), ids.into())?;
        row.body.extend(steps.into_iter().map(|step| match step {
            Stmt::Emit { record, length } => Stmt::EmitStacks { record, length },
            other => other,
        }));
        let field = |side| Field {
            name: field_name(side),
            slot: Slot {
                offset: slot.offset,
                status: None,
                shape: Shape::SentStack(side, Default::default()),
            },
        };
        Ok(self.request.stack_sides(self.lowerer.spot).into_iter().map(field).collect())
    }

    /// Keeps what the closing site needs for a table's input, or for the late part of the filter.
    fn keep_input(&mut self, pairing: &mut Pairing, text: &str, row: &mut Row) -> Result<()> {
        let (argument, is_late) = self.timed(pairing, text)?;
        let Row { start, kept, body, .. } = row;
        if is_late {
            self.lowerer.keep_early_parts(&argument.expr, start.buffer, kept, body);
            return Ok(());
        }
        // The closing site applies the `:TYPE`.
        let argument = Argument { conversion: None, ..argument };
        let (value, info) = self.evaluate(text, &argument, |lowerer, operand| {
            Ok((
                operand.location.absence(),
                lowerer.keep(&argument.expr, operand, start.buffer, body)?,
            ))
        })?;
        kept.push(value);
        if self.values.iter().all(|known| known.expr != info.expr) {
            self.values.push(info);
        }
        Ok(())
    }
}

/// Runs `absent` if the key has no value.
pub(super) fn key_or(fill: Vec<Stmt>, absent: Vec<Stmt>) -> Stmt {
    Stmt::Try { what: "--key".to_owned(), body: fill, status: None, absent }
}

/// The key of a call of the function at `code`. `call` is its identity at this site.
fn call_key(
    lowerer: &mut Lowerer<'_>,
    code: &CodeSpot,
    call: Expr,
    id: u32,
) -> (BufferId, Vec<Stmt>) {
    let (arch, site) = (lowerer.arch(), lowerer.builder.site_constant(id.into()));
    SpanKey::of_calls(code.binary, code.address()).fill(&mut lowerer.builder, arch, call, site)
}

/// Adds the return that ends the span of a call. Gives the reason if it is refused.
pub(in crate::compile) fn close_call(
    mut lowerer: Lowerer<'_>,
    code: &CodeSpot,
    id: u32,
) -> Result<Option<String>> {
    let (key, mut steps) = call_key(&mut lowerer, code, CURRENT_CALL, id);
    let (table, found) = (Pairing::table(lowerer.plan), lowerer.builder.local());
    steps.extend([
        Stmt::Delete { table, key, found: Some(found) },
        Stmt::when(found.into(), vec![Stmt::Uncount(Counter::OpenSpans)]),
    ]);
    spans::install_uncounted(lowerer, id, Scoping::Scoped, vec![Stmt::or_else(steps, Vec::new())])
}

/// The parts of `a && b && c`.
fn conjuncts(expr: &ast::Expr) -> Vec<&ast::Expr> {
    match &expr.kind {
        ExprKind::Binary(Binary::And, left, right) => [conjuncts(left), conjuncts(right)].concat(),
        _ => vec![expr],
    }
}
