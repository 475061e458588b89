//! One site's handler: its filter, then its event or its rows.

mod closing;
mod opening;
mod pairing;

pub(super) use opening::close_call;
pub(super) use pairing::Pairing;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::plan::{
    BufferId, BufferRange, Context, Counter, Expr, LayoutId, Scoping, Stmt, Width,
};
use probe_common::record::{Field, Header, Layout, Purpose, Shape, SourcePart, Style};
use probe_common::site_info::{SiteInfo, SiteKind, ValueInfo};
use probe_host::error::{Error, Result};

use super::coverage::Coverage;
use super::naming::{Naming, names};
use super::tables::Tables;
use super::{CompileOptions, Request};
use crate::lang::ast::{Argument, ExprKind};
use crate::lang::is_variable_group;
use crate::paths::RootLog;
use crate::spans::{self, within::Within};
use crate::values::{Captured, Form, Lowerer, Operand, Value, bound_by_lengths};

pub(super) struct SiteCompiler<'a> {
    pub(super) lowerer: Lowerer<'a>,
    pub(super) coverage: &'a mut Coverage,
    pub(super) request: &'a Request,
    pub(super) options: CompileOptions,
    pub(super) id: u32,
    pub(super) values: Vec<ValueInfo>,
    pub(super) within: Option<&'a Within>,
    pub(super) log: Option<RootLog>,
}

/// A value in a record, before it has its final name.
struct Shown {
    naming: Naming,
    captured: Captured,
    info: ValueInfo,
}

impl SiteCompiler<'_> {
    pub(super) fn compile(
        mut self,
        exprs: &[String],
        tables: Option<&mut Tables>,
    ) -> Result<SiteInfo> {
        let mut body = Vec::new();
        if let Some(path) = &self.request.path {
            let (log, closing) = RootLog::new(&mut self.lowerer, path.max_steps)?;
            (self.log, body) = (Some(log), closing);
        }
        body.extend(self.filter()?);
        body.push(Stmt::Count(Counter::Hits));
        body.extend(match tables {
            Some(tables) => tables.fill(&mut self)?,
            None => self.event(exprs)?,
        });
        let spot = self.lowerer.spot;
        let error = spans::install(self.lowerer, self.id, Scoping::Scoped, body)?;
        Ok(SiteInfo { id: self.id, values: self.values, error, ..spot.info() })
    }

    fn filter(&mut self) -> Result<Vec<Stmt>> {
        self.conditions(self.request.filter.as_ref())
    }

    /// The steps that end the handler unless the hit is `--within` its function, and passes `filter`.
    fn conditions(&mut self, filter: Option<&String>) -> Result<Vec<Stmt>> {
        let within = self.within.map(|within| within.check(&mut self.lowerer)).transpose()?;
        let filter = filter.map(|text| self.condition(text)).transpose()?;
        Ok(within.flatten().into_iter().chain(filter).collect())
    }

    fn condition(&mut self, text: &str) -> Result<Stmt> {
        let argument = self.lowerer.parse(text)?;
        if argument.name.is_some() {
            return Err(Error::request("a filter takes no name")
                .at(0..argument.expr.mark.range.start)
                .within(text)
                .hint("`==` compares"));
        }
        let (condition, _) = self.evaluate(text, &argument, |lowerer, operand| {
            let condition = lowerer.truth(Value::Object(operand.clone()))?;
            Ok((absence(&condition), condition))
        })?;
        self.coverage.filtered(self.lowerer.impossible_filter(&argument.expr));
        Ok(Stmt::filter(text.to_owned(), condition))
    }

    /// Lowers an expression and hands it to `use_it`, which also says if it is sure to be absent.
    /// Where that fails, the value is undefined at this site, and the point's coverage decides.
    pub(super) fn evaluate<T>(
        &mut self,
        text: &str,
        argument: &Argument,
        mut use_it: impl FnMut(&mut Lowerer<'_>, &Operand) -> Result<(Option<Status>, T)>,
    ) -> Result<(T, ValueInfo)> {
        let lowerer = &mut self.lowerer;
        lowerer.gives_advice = self.coverage.needs_reason(text);
        let converted = lowerer.lower_argument(argument);
        let marked = |error: Error| error.at(argument.expr.mark.range.clone()).within(text);
        let (operand, status, used) = match converted.and_then(|operand| {
            use_it(lowerer, &operand).map(|(status, used)| (operand, status, used))
        }) {
            Ok((operand, Some(status @ (Status::OptimizedOut | Status::Unsupported)), used)) => {
                let reason = lowerer
                    .gives_advice
                    .then(|| marked(lowerer.why_absent(text, &argument.expr, &operand, status)));
                self.coverage.lacking(text, status, reason);
                (operand, Some(status), used)
            }
            Ok(outcome) => {
                self.coverage.present(text);
                outcome
            }
            Err(error) => {
                self.coverage.failing(text, marked(error));
                let operand = Operand::new(
                    Type::integer(32, true),
                    Location::Absent(Status::Undefined),
                    lowerer.pointer_space(),
                );
                let (status, used) = use_it(lowerer, &operand)?;
                (Operand { ty: Type::opaque("?"), ..operand }, status, used)
            }
        };
        let mut expr = text.get(argument.expr.mark.range.clone()).unwrap_or(text).to_owned();
        lowerer.expansions.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
        for (range, path) in lowerer.expansions.drain(..) {
            expr.replace_range(
                range.start - argument.expr.mark.range.start
                    ..range.end - argument.expr.mark.range.start,
                &path,
            );
        }
        Ok((used, describe(Naming::of(text, argument), expr, &operand, status)))
    }

    /// Writes the values into a record or a key.
    pub(super) fn fields(
        &mut self,
        exprs: &[String],
        record: BufferId,
        is_key: bool,
    ) -> Result<(Vec<Field>, Vec<Stmt>)> {
        let shown = self.capture_all(exprs, record, is_key)?;
        self.name_all(shown)
    }

    fn capture_all(
        &mut self,
        exprs: &[String],
        record: BufferId,
        is_key: bool,
    ) -> Result<Vec<Shown>> {
        let mut shown = Vec::new();
        for text in exprs {
            let argument = self.lowerer.parse(text)?;
            match (&argument.expr.kind, argument.name.is_none() && argument.conversion.is_none()) {
                (ExprKind::Variable(group), true) if is_variable_group(group) => {
                    self.variables(group == "$vars", record, is_key, &mut shown)?
                }
                _ => {
                    let (captured, info) = self.evaluate(text, &argument, |lowerer, operand| {
                        capture(lowerer, operand, record, is_key, text)
                    })?;
                    shown.push(Shown { naming: Naming::of(text, &argument), captured, info });
                }
            }
        }
        Ok(shown)
    }

    fn name_all(&mut self, shown: Vec<Shown>) -> Result<(Vec<Field>, Vec<Stmt>)> {
        let names = names(&shown.iter().map(|value| &value.naming).collect::<Vec<_>>())?;
        let (mut fields, mut body) = (Vec::new(), Vec::new());
        for (Shown { captured, info, .. }, name) in shown.into_iter().zip(names) {
            let Some(name) = name else { continue };
            self.values.push(ValueInfo {
                name: name.clone(),
                shape: shape_name(&captured.slot.shape),
                ..info
            });
            fields.push(Field { name, slot: captured.slot });
            body.extend(captured.body);
        }
        Ok((fields, body))
    }

    fn variables(
        &mut self,
        with_locals: bool,
        record: BufferId,
        is_key: bool,
        shown: &mut Vec<Shown>,
    ) -> Result<()> {
        let lowerer = &mut self.lowerer;
        let (all, first) = (lowerer.visible(), shown.len());
        // A tracepoint's own arguments need BPF, so they are read only when they are named.
        let with_locals = with_locals && lowerer.spot.kind != SiteKind::Tracepoint;
        let wanted = || all.iter().filter(|visible| with_locals || visible.parameter.is_some());
        for visible in wanted() {
            let room = lowerer.room_for_unnamed(visible.parameter);
            let usual = std::mem::replace(&mut lowerer.around.limits.max_string, room);
            let read = lowerer.read(visible).and_then(|operand| {
                Ok((capture(lowerer, &operand, record, is_key, &visible.name)?, operand))
            });
            lowerer.around.limits.max_string = usual;
            // One variable that can't be shown must not cost the others.
            let ((status, captured), operand) = match read {
                Ok(read) => read,
                Err(_) => {
                    let operand = Operand::new(
                        visible.ty.clone(),
                        Location::Absent(Status::Unsupported),
                        lowerer.pointer_space(),
                    );
                    (capture(lowerer, &operand, record, is_key, &visible.name)?, operand)
                }
            };
            let info = describe(
                Naming::of_variable(&visible.name),
                visible.name.clone(),
                &operand,
                status,
            );
            shown.push(Shown { naming: Naming::of_variable(&visible.name), captured, info });
        }
        let parameters = wanted().zip(&mut shown[first..]).filter(|(it, _)| it.parameter.is_some());
        let slots = parameters.map(|(it, shown)| (it.name.as_str(), &mut shown.captured.slot));
        bound_by_lengths(&mut slots.collect::<Vec<_>>());
        Ok(())
    }

    fn event(&mut self, exprs: &[String]) -> Result<Vec<Stmt>> {
        let header = self.lowerer.builder.buffer(Header::SIZE);
        let mut defaults = vec!["$params".to_owned()];
        if self.lowerer.spot.kind == SiteKind::Return {
            defaults.extend(self.lowerer.has_result().then(|| "$retval".to_owned()));
            defaults.push("$latency".to_owned());
        }
        if self.lowerer.spot.kind == SiteKind::Watch {
            defaults.extend(["$function", "$file", "$line"].map(String::from));
        }
        if self.lowerer.spot.kind == SiteKind::Counter {
            defaults.push("$function".to_owned());
        }
        let asked = self.request.shown(exprs, self.lowerer.spot.kind == SiteKind::Return);
        let (fields, body) =
            self.fields(if exprs.is_empty() { &defaults } else { &asked }, header.buffer, false)?;
        if exprs.is_empty() {
            defaults.iter().for_each(|text| self.coverage.excuse(text));
        }
        self.emit(header, Purpose::Event, fields, body)
    }

    /// Completes a record with its header and stacks, and sends it.
    pub(super) fn emit(
        &mut self,
        header: BufferRange,
        purpose: Purpose,
        mut fields: Vec<Field>,
        mut values: Vec<Stmt>,
    ) -> Result<Vec<Stmt>> {
        let path = self.log.take().map(|log| {
            let (field, description, steps) = log.describe(&mut self.lowerer, header.buffer);
            fields.push(field);
            values.extend(steps);
            (log, description)
        });
        let (tail, end) = self.lowerer.close_tail(header.buffer, false);
        let stacks = self.stacks(header.buffer)?;
        fields.extend(stacks.fields);
        let layout = self.lowerer.plan.layout(Layout { purpose, fields });
        let mut body = [self.header(header, layout), tail, values, stacks.body].concat();
        let mut length = stacks.end.or(end);
        if let Some((log, description)) = path {
            let (steps, end) = log.copy_rows(&mut self.lowerer.builder, description, length);
            body.extend(steps);
            length = Some(end);
        }
        body.push(Stmt::Emit { record: header.buffer, length });
        Ok(body)
    }

    fn header(&mut self, header: BufferRange, layout: LayoutId) -> Vec<Stmt> {
        let number = |offset, context| header.poke_id(offset, Width::W32, Some(context));
        let comm = header.part(Header::COMM, 16);
        // A call began at its event's time less its latency, so both come from one reading.
        let measured = self.lowerer.span.as_ref().and_then(|span| span.now).map(Expr::Local);
        let time = measured.filter(|_| self.lowerer.spot.kind == SiteKind::Return);
        vec![
            header.poke(Header::TIME, Width::W64, time.unwrap_or(Expr::Context(Context::Time))),
            header.poke(Header::LAYOUT, Width::W32, Expr::Const(layout.0.into())),
            header.poke(
                Header::SITE,
                Width::W32,
                self.lowerer.builder.site_constant(self.id.into()),
            ),
            header.poke(Header::CPU, Width::W32, Expr::Context(Context::Cpu)),
            number(Header::PID, Context::Pid),
            number(Header::TID, Context::Tid),
            number(Header::UID, Context::Uid),
            Stmt::or_else(vec![Stmt::Comm(comm)], vec![Stmt::Fill(comm, Vec::new())]),
        ]
    }
}

pub(super) fn absence(value: &Expr) -> Option<Status> {
    if let Expr::Absent(status) = value { Some(*status) } else { None }
}

fn capture(
    lowerer: &mut Lowerer<'_>,
    operand: &Operand,
    record: BufferId,
    is_key: bool,
    what: &str,
) -> Result<(Option<Status>, Captured)> {
    let captured = if is_key {
        lowerer.capture_key(operand, record, what)?
    } else {
        lowerer.capture(operand, record, what)?
    };
    Ok((
        if let Shape::Absent(status) = captured.slot.shape { Some(status) } else { None },
        captured,
    ))
}

fn describe(naming: Naming, expr: String, operand: &Operand, status: Option<Status>) -> ValueInfo {
    let location =
        if status.is_some() { "nowhere".to_owned() } else { operand.describe_location() };
    ValueInfo {
        name: naming.given.unwrap_or(naming.short),
        expr,
        ctype: operand.ty.to_string(),
        shape: "integer",
        unit: matches!(operand.form, Form::Styled(Style::Duration)).then_some("ns"),
        location,
        status,
    }
}

fn shape_name(shape: &Shape) -> &'static str {
    match shape {
        Shape::Absent(_) => "absent",
        Shape::Integer(..) | Shape::Source { part: SourcePart::Line, .. } => "integer",
        Shape::Bool(_) => "bool",
        Shape::Enum(..) => "enum",
        Shape::Float { .. } => "float",
        Shape::Pointer | Shape::KernelPointer => "pointer",
        Shape::Explained { slots, .. } => shape_name(&slots[0].shape),
        Shape::Symbol => "symbol",
        Shape::String { .. }
        | Shape::BoundedString { .. }
        | Shape::Rendered(_)
        | Shape::Text { .. }
        | Shape::TailText
        | Shape::Label
        | Shape::Source { .. }
        | Shape::Caller => "string",
        Shape::Bytes { .. } => "bytes",
        Shape::Collection { kind, .. } if kind.is_map => "map",
        Shape::List { .. } | Shape::Collection { .. } => "list",
        Shape::Choice(_) => "alternative",
        Shape::Packed { slot, .. } => shape_name(&slot.shape),
        Shape::Struct(_) => "struct",
        Shape::Stack { .. } | Shape::InternedStack { .. } | Shape::SentStack(..) => "stack",
        Shape::Path => "path",
    }
}
