//! The tables of a request, and the statements with which a site fills them.

use probe_binary::types::Type;
use probe_common::aggregate::{Aggregate, Content, Home, Kind, Measure};
use probe_common::plan::PlanBuilder;
use probe_common::plan::{BufferId, Expr, Stmt, Table, TableId, Tally, Width};
use probe_common::record::{Header, Layout, Purpose, Slot, Style};
use probe_common::site_info::ValueInfo;
use probe_host::error::{Error, Result};

use super::naming::{key_names, table_names};
use super::request::TableRequest;
use super::site::{SiteCompiler, absence};
use super::{CompileOptions, Request};
use crate::lang::ast::ExprKind;
use crate::lang::parser::parse_argument;
use crate::places::Spot;
use crate::values::{Form, Lowerer, Number, Opened, Operand, Surroundings, Value};

pub(super) const DEFAULT_MAX_KEYS: u32 = 10_240;
/// Unless the user asks for more keys, a table's values take no more memory than this.
const DEFAULT_MAX_BYTES: u32 = 32 << 20;

pub(super) struct Tables {
    columns: Vec<Column>,
    pub(super) keys: Vec<String>,
    key_names: Vec<String>,
    max_keys: Option<u32>,
    rotates: bool,
    /// Some site's key can only be worked out in user space, so all the rows are kept there.
    pub(super) in_user_space: bool,
}

struct Column {
    wanted: TableRequest,
    name: String,
    /// Unless some site has a 64-bit unsigned number.
    signed: bool,
    /// Some site has a float.
    is_real: bool,
    is_duration: bool,
    sums_buckets: bool,
}

fn is_probe(key: &str) -> bool {
    parse_argument(key, &|_| false).is_ok_and(|parsed| match parsed.expr.kind {
        ExprKind::Name(name) => name == "probe",
        ExprKind::Variable(name) => name == "$probe",
        _ => false,
    })
}

impl Tables {
    pub(super) fn new(request: &Request, options: CompileOptions) -> Result<Option<Self>> {
        let column = |(wanted, name)| Column {
            wanted,
            name,
            signed: true,
            is_real: false,
            is_duration: false,
            sums_buckets: options.has_metrics,
        };
        let names = table_names(&request.tables)?;
        let columns = request.tables.iter().cloned().zip(names).map(column).collect();
        let tables = Self {
            columns,
            keys: request.keys.clone(),
            key_names: key_names(&request.keys)?,
            max_keys: request.max_keys,
            rotates: options.has_intervals,
            in_user_space: false,
        };
        Ok((!tables.columns.is_empty()).then_some(tables))
    }

    /// Settles what depends on the sites, once all of them are known.
    pub(super) fn fit_to(
        &mut self,
        request: &Request,
        around: Surroundings<'_>,
        spots: &[&Spot],
    ) -> Result<()> {
        let has_several = spots.iter().any(|spot| spot.probe != spots[0].probe);
        if request.times_calls && has_several && !self.keys.iter().any(|key| is_probe(key)) {
            self.keys.insert(0, "$probe".into());
            self.key_names = key_names(&self.keys)?;
        }
        self.in_user_space = request.spans.outstanding || request.unwinds_any(spots);
        self.settle_signs(around, &Vec::from_iter(spots.iter().map(|spot| (*spot, None))));
        Ok(())
    }

    /// A table's layout depends on its sign, so all the sites have their say before any fills it.
    /// A site that closes spans comes once for each kind of span.
    pub(super) fn settle_signs(
        &mut self,
        around: Surroundings<'_>,
        spots: &[(&Spot, Option<Opened>)],
    ) {
        let mut scratch = PlanBuilder::default();
        for column in &mut self.columns {
            let Some(text) = &column.wanted.input else { continue };
            let mut is_real = false;
            let mut number_at = |(spot, opened): &(&Spot, Option<Opened>)| {
                let mut lowerer = Lowerer::new(around, spot, &mut scratch);
                opened.iter().for_each(|opened| lowerer.take_up(opened.clone()));
                lowerer.gives_advice = false;
                let argument = lowerer.parse(text).ok()?;
                let operand = lowerer.lower_argument(&argument).ok()?;
                is_real |= Value::Object(operand.clone()).is_float();
                operand.number().ok().filter(|number| absence(&number.value).is_none())
            };
            let signed =
                spots.iter().filter_map(&mut number_at).all(|it| it.signed || it.bits < 64);
            (column.signed, column.is_real) = (signed || is_real, is_real);
        }
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = &String> {
        self.keys.iter().chain(self.inputs())
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().filter_map(|column| column.wanted.input.as_ref())
    }

    pub(super) fn fill(&mut self, site: &mut SiteCompiler<'_>) -> Result<Vec<Stmt>> {
        if self.in_user_space {
            return self.sample(site);
        }
        let ids: Vec<TableId> =
            (0..self.columns.len()).map(|column| self.table(column, site.lowerer.plan)).collect();
        let (mut body, mut key) = (Vec::new(), None);
        if !self.keys.is_empty() || site.request.stack.is_some() {
            let start = site.lowerer.builder.buffer(4);
            let (mut fields, values) = site.fields(&self.keys, start.buffer, true)?;
            let (tail, _) = site.lowerer.close_tail(start.buffer, true);
            let if_full: Vec<Stmt> = ids
                .iter()
                .map(|table| Stmt::Tally(*table, Tally::Dropped))
                .chain([Stmt::Return])
                .collect();
            let stacks = site.interned_stacks(
                start.buffer,
                self.max_keys.unwrap_or(DEFAULT_MAX_KEYS),
                &if_full,
            );
            fields.extend(stacks.fields);
            let layout = site.lowerer.plan.layout(Layout { purpose: Purpose::Key, fields });
            body = [
                vec![
                    Stmt::Clear(start.buffer),
                    start.poke(0, Width::W32, Expr::Const(layout.0.into())),
                ],
                tail,
                values,
                stacks.body,
            ]
            .concat();
            key = Some(start.buffer);
        }
        body.extend(self.accumulate(site, key)?);
        Ok(body)
    }

    /// Adds the hit to the row of this key in each table.
    pub(super) fn accumulate(
        &mut self,
        site: &mut SiteCompiler<'_>,
        key: Option<BufferId>,
    ) -> Result<Vec<Stmt>> {
        let mut body = Vec::new();
        for index in 0..self.columns.len() {
            let (table, column) = (self.table(index, site.lowerer.plan), &mut self.columns[index]);
            let value = column.input(site)?.unwrap_or(Expr::Const(0));
            let mut steps = Vec::new();
            let updates = column.measure().updates(value, &mut site.lowerer.builder, &mut steps);
            steps.push(Stmt::Accumulate { table, key, updates });
            let what = column.wanted.input.clone().unwrap_or_default();
            body.push(Stmt::Try {
                what,
                body: steps,
                status: None,
                absent: vec![Stmt::Tally(table, Tally::Unreadable)],
            });
        }
        Ok(body)
    }

    /// Sends the key and the inputs to user space.
    fn sample(&mut self, site: &mut SiteCompiler<'_>) -> Result<Vec<Stmt>> {
        let header = site.lowerer.builder.buffer(Header::SIZE);
        let (fields, mut body) = site.fields(&self.keys, header.buffer, true)?;
        let values = self.capture_inputs(site, header.buffer, &mut body)?;
        site.emit(header, Purpose::Sample { values }, fields, body)
    }

    pub(super) fn capture_inputs(
        &mut self,
        site: &mut SiteCompiler<'_>,
        record: BufferId,
        body: &mut Vec<Stmt>,
    ) -> Result<Vec<Option<Slot>>> {
        let mut values = Vec::new();
        for column in &mut self.columns {
            let input = column.input(site)?.map(|value| {
                Operand::computed(
                    Type::integer(64, column.measure().signed),
                    value,
                    site.lowerer.pointer_space(),
                )
            });
            let what = column.wanted.input.as_deref().unwrap_or_default();
            let (slot, steps) = input
                .map(|input| site.lowerer.capture(&input, record, what))
                .transpose()?
                .map(|captured| (captured.slot, captured.body))
                .unzip();
            values.push(slot);
            body.extend(steps.unwrap_or_default());
        }
        Ok(values)
    }

    fn table(&self, column: usize, plan: &mut PlanBuilder) -> TableId {
        let measure = self.columns[column].measure();
        let max_keys = self
            .max_keys
            .unwrap_or(DEFAULT_MAX_KEYS.min(DEFAULT_MAX_BYTES / (measure.cells() * 8)));
        let table = Table {
            rotates: self.rotates,
            ..measure.table(format!("{}_{column}", measure.kind.name()), 0, max_keys)
        };
        plan.table(table)
    }

    pub(super) fn finish(self, plan: &mut PlanBuilder) {
        for (index, column) in self.columns.iter().enumerate() {
            let home = if self.in_user_space {
                Home::UserSpace
            } else {
                Home::Table(self.table(index, plan))
            };
            let aggregate = Aggregate {
                name: column.name.clone(),
                by: self.key_names.clone(),
                key: None,
                content: Content::Measured(column.measure(), column.wanted.kind.figure()),
                is_duration: column.is_duration,
                home,
                lasting_table: None,
                series: None,
            };
            plan.plan_mut().aggregates.push(aggregate);
        }
    }
}

impl Column {
    fn measure(&self) -> Measure {
        Measure {
            kind: self.wanted.kind,
            signed: self.signed,
            is_real: self.is_real,
            sums_buckets: self.sums_buckets,
        }
    }

    /// The value that the table takes in at this site, if it takes one.
    fn input(&mut self, site: &mut SiteCompiler<'_>) -> Result<Option<Expr>> {
        let Some(text) = self.wanted.input.as_ref().filter(|_| self.wanted.kind != Kind::Count)
        else {
            return Ok(None);
        };
        let argument = site.lowerer.parse(text)?;
        let ((number, is_duration), info) =
            site.evaluate(text, &argument, |lowerer, operand| {
                if operand.is_string() || operand.is_library_text() {
                    return Err(Error::request(
                        "a string can be a key for --by, but no table can compute with it",
                    )
                    .hint("strlen() gives its length"));
                }
                let number = match self.is_real {
                    true => Number {
                        value: lowerer
                            .real_input(Value::Object(operand.clone()), self.wanted.kind)?,
                        bits: 64,
                        signed: true,
                    },
                    false => operand.number()?,
                };
                Ok((
                    absence(&number.value),
                    (number, matches!(operand.form, Form::Styled(Style::Duration))),
                ))
            })?;
        if info.status.is_none() {
            if number.signed && !self.signed {
                return Err(Error::request(format!(
                    "`{text}` is signed at some sites and a 64-bit unsigned number at others"
                ))
                .hint(format!("pick one: `{text}:s64` or `{text}:u64`")));
            }
            self.is_duration |= is_duration;
        }
        if site.values.iter().all(|known| known.expr != info.expr) {
            site.values.push(ValueInfo { shape: "integer", ..info });
        }
        Ok(Some(number.value))
    }
}
