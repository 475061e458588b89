//! Reports: a recording, read once from start to end, as a tree, as tables or as a picture.

mod groups;
mod lines;
mod records;
mod remarks;
mod tables;
#[cfg(test)]
mod tests;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;
use std::mem;

use groups::{CONTEXT, Detail, Groups, value_name};
use lines::{LONGEST_LINE, Lines};
use probe_common::site_info::SiteInfo;
use probe_host::error::{Error, Result};
use records::Record;
use values::Shapes;

use crate::{Format, Printer, Round, Row, Screen, Start, Table, Value, losses};

/// Each field of `--sort` is a level of the tree, which is drawn recursively.
const MAX_SORT_FIELDS: usize = 64;
/// More tables of one interval are printed in several parts.
const MOST_TABLES_TOGETHER: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Asc,
    Desc,
}

pub struct Request {
    pub sort: Vec<String>,
    /// Where it is given, `top` counts from its start. Otherwise `top` keeps the largest groups.
    pub order: Option<Order>,
    pub top: Option<usize>,
    pub format: Format,
}

/// Where a report goes.
pub trait Destination {
    fn screen(&self) -> Screen;
    /// Returns `false` once the reader has closed the pipe.
    fn write(&mut self, bytes: &[u8]) -> Result<bool>;
}

/// Writes the report of the recording called `name`, and returns the warnings about it.
pub fn report(
    input: impl BufRead,
    name: &str,
    request: &Request,
    destination: &mut dyn Destination,
) -> Result<Vec<String>> {
    if request.sort.len() > MAX_SORT_FIELDS {
        return Err(Error::request(format!("--sort has more than {MAX_SORT_FIELDS} fields")));
    }
    let mut lines = Lines::new(input, name, LONGEST_LINE);
    let mut report = Report::new(name, request, destination);
    while let Some(record) = lines.next_record()? {
        report.take(record)?;
        if !report.has_reader {
            return Ok(Vec::new());
        }
    }
    let warnings = report.finish()?;
    Ok([lines.warnings(), warnings].concat())
}

struct Report<'a> {
    name: &'a str,
    request: &'a Request,
    destination: &'a mut dyn Destination,
    has_reader: bool,
    printer: Box<dyn Printer>,
    shapes: Shapes,
    groups: Groups,
    /// The tables of one interval, which are printed together, and its end.
    round: (Vec<Table>, Option<u64>),
    /// The names in the tables' keys; `None` until there is a table.
    key_names: Option<BTreeSet<String>>,
    has_rows: bool,
    has_stacks: bool,
    has_printed_text: bool,
    /// Each table's dropped and unreadable hits.
    table_losses: BTreeMap<String, (u64, u64)>,
    skipped_tables: BTreeSet<String>,
    summary: records::Summary,
    has_uncounted_misses: bool,
}

impl<'a> Report<'a> {
    fn new(name: &'a str, request: &'a Request, destination: &'a mut dyn Destination) -> Self {
        let detail = match request.format {
            Format::Text => Detail::Leaves,
            Format::Bpftrace | Format::Json | Format::Csv | Format::Timeline => Detail::None,
            Format::Folded | Format::Flamegraph | Format::Pprof => Detail::Stacks,
        };
        let mut fields = request.sort.clone();
        if fields.is_empty() && detail != Detail::Stacks {
            fields = vec!["$probe".to_owned(), "$comm".to_owned()];
        }
        Self {
            name,
            request,
            printer: request.format.printer(destination.screen(), 0),
            destination,
            has_reader: true,
            shapes: Shapes::default(),
            groups: Groups::new(fields, detail),
            round: Default::default(),
            key_names: None,
            has_rows: false,
            has_stacks: false,
            has_printed_text: false,
            table_losses: BTreeMap::new(),
            skipped_tables: BTreeSet::new(),
            summary: records::Summary::default(),
            has_uncounted_misses: false,
        }
    }

    fn take(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Start(start) => {
                self.print_round()?;
                self.start(start);
            }
            Record::Event(event) => self.groups.add(*event, &self.shapes),
            Record::Aggregate(aggregate) => {
                let (tables, time) = &self.round;
                let is_repeated = tables.iter().any(|it| it.name == aggregate.name);
                if *time != aggregate.time || is_repeated || tables.len() >= MOST_TABLES_TOGETHER {
                    self.print_round()?;
                }
                self.round.1 = aggregate.time;
                self.add_table(aggregate);
            }
            Record::Print(print) => {
                self.print_round()?;
                self.has_printed_text = true;
                let mut out = Vec::new();
                self.printer.printed(&mut out, &print.text);
                self.write(&out)?;
            }
            Record::Summary(summary) => {
                let records::Summary { lost, undecided, missed, unfinished, unexplained, .. } =
                    summary;
                self.has_uncounted_misses |= missed.is_none();
                let total = &mut self.summary;
                total.lost = total.lost.saturating_add(lost);
                total.undecided = total.undecided.saturating_add(undecided);
                total.missed = total.missed.into_iter().chain(missed).reduce(u64::saturating_add);
                if let Some(spans) = summary.spans {
                    total.spans = Some(total.spans.unwrap_or_default().plus(spans));
                }
                total.unfinished = total.unfinished.saturating_add(unfinished);
                total.unexplained = total.unexplained.saturating_add(unexplained);
            }
        }
        Ok(())
    }

    fn start(&mut self, start: records::Start) {
        self.shapes.learn(&start.sites);
        let (format, realtime_offset) = (self.request.format, start.realtime_offset);
        if format.draws_stacks() {
            let site = |records::Site { probe, error, .. }| SiteInfo {
                probe,
                error,
                ..SiteInfo::default()
            };
            let sites: Vec<SiteInfo> = start.sites.into_iter().map(site).collect();
            let start = Start { realtime_offset, sites: &sites, ..Start::default() };
            self.printer.start(&mut Vec::new(), &start);
        } else {
            self.printer = format.printer(self.destination.screen(), realtime_offset);
        }
    }

    fn add_table(&mut self, aggregate: records::Aggregate) {
        let name = aggregate.name.clone();
        let Some(table) = tables::restore(aggregate, &self.shapes) else {
            self.skipped_tables.insert(name);
            return;
        };
        let (dropped, unreadable) = self.table_losses.entry(name).or_default();
        *dropped = dropped.saturating_add(table.dropped);
        *unreadable = unreadable.saturating_add(table.unreadable);
        self.key_names.get_or_insert_default().extend(table.by.iter().cloned());
        self.has_rows |= !table.rows.is_empty();
        self.has_stacks |= table.has_stacks();
        self.round.0.push(table);
    }

    fn print_round(&mut self) -> Result<()> {
        let (mut tables, time) = mem::take(&mut self.round);
        if tables.is_empty() {
            return Ok(());
        }
        self.check_fields()?;
        for table in &mut tables {
            let place = |field: &String| {
                table.by.iter().position(|name| name == field.trim_start_matches('$'))
            };
            let columns: Vec<usize> = self.request.sort.iter().filter_map(place).collect();
            self.arrange(table, &columns);
        }
        // Intervals follow one another, where a live trace would draw over the last.
        let round = time.map_or(Round::WholeRun, |time| Round::LastInterval { time });
        let mut out = Vec::new();
        self.printer.tables(&mut out, &tables, round);
        if out.is_empty() { Ok(()) } else { self.write(&out) }
    }

    /// Applies `--top`, and orders the rows by these columns of their keys.
    fn arrange(&self, table: &mut Table, columns: &[usize]) {
        let Request { sort, order, top, format } = self.request;
        // A picture has no order, so its top is always the largest stacks.
        let has_order =
            order.is_some() && !sort.is_empty() && !columns.is_empty() && !format.draws_stacks();
        if let (Some(top), false) = (top, has_order) {
            table.keep_top(*top);
        }
        self.printer.order_rows(table);
        fn at(row: &Row, column: usize) -> &Value<'static> {
            row.key.values.get(column).unwrap_or(&Value::Unknown)
        }
        table.rows.sort_by(|left, right| {
            let by = |it: &usize| {
                values::compare(at(left, *it), at(right, *it), order.unwrap_or_default())
            };
            columns.iter().map(by).fold(std::cmp::Ordering::Equal, std::cmp::Ordering::then)
        });
        if let (Some(top), true) = (top, has_order) {
            table.keep_first(*top);
        }
    }

    fn shows_events(&self) -> bool {
        let has_tables = self.key_names.is_some() || !self.skipped_tables.is_empty();
        !self.groups.is_empty() || !(has_tables || self.has_printed_text)
    }

    fn has_field(&self, name: &str) -> bool {
        let of_events =
            self.groups.names.contains(name) || self.shapes.has(name) || CONTEXT.contains(&name);
        self.key_names.as_ref().is_some_and(|names| names.contains(name))
            || (of_events && self.shows_events())
    }

    fn check_fields(&self) -> Result<()> {
        let is_known =
            |it: &String| self.has_field(it) || self.has_field(it.trim_start_matches('$'));
        let Some(field) = self.request.sort.iter().find(|field| !is_known(field)) else {
            return Ok(());
        };
        let mut known: BTreeSet<&str> = self.key_names.iter().flatten().map(|it| &**it).collect();
        if self.shows_events() {
            known.extend(self.groups.names.iter().chain(self.shapes.names()).map(|it| &**it));
            known.extend(CONTEXT);
        }
        let holder = if self.shows_events() { "event" } else { "table's key" };
        let error = Error::request(format!("no {holder} in {} has `{field}`", self.name));
        let error = error.suggest(value_name(field), &known);
        Err(match Vec::from_iter(known).join(", ") {
            names if names.is_empty() => {
                error.hint("record the tables with --by to give them keys")
            }
            names => error.hint(format!("its fields are {names}")),
        })
    }

    fn finish(mut self) -> Result<Vec<String>> {
        self.print_round()?;
        self.check_fields()?;
        let has_hits = self.has_rows || !self.groups.is_empty();
        let has_stacks = self.has_stacks || self.groups.has_stacks;
        if self.request.format.draws_stacks() && has_hits && !has_stacks {
            return Err(Error::request(format!("{} has no stacks to draw", self.name))
                .hint("record it with --stack"));
        }
        let mut out = Vec::new();
        if self.shows_events() {
            self.print_events(&mut out);
        }
        let unprintable = self.printer.finish(&mut out);
        self.write(&out)?;
        Ok(self.warnings().chain(unprintable).collect())
    }

    fn print_events(&mut self, out: &mut Vec<u8>) {
        let mut table = self.groups.empty_table(self.summary.lost);
        if self.groups.has_leaves() {
            let Request { sort, order, top, .. } = self.request;
            let keeps_first = order.is_some() && !sort.is_empty();
            let (groups, omitted) =
                self.groups.arranged(order.unwrap_or_default(), *top, keeps_first);
            return self.printer.tree(out, &Table { omitted, ..table }, &groups);
        }
        table.rows = self.groups.take_rows();
        let columns: Vec<usize> = (0..table.by.len()).collect();
        self.arrange(&mut table, &columns);
        self.printer.tables(out, &[table], Round::WholeRun);
    }

    fn warnings(&self) -> impl Iterator<Item = String> {
        let records::Summary { lost, undecided, missed, unfinished, unexplained, spans, .. } =
            self.summary;
        let of_tables = self.table_losses.iter().flat_map(|(name, (dropped, unreadable))| {
            losses::of_table(name, *dropped, *unreadable, false)
        });
        let recorded = losses::of_run(lost, undecided, missed)
            .into_iter()
            .chain(of_tables)
            .chain(self.has_uncounted_misses.then(|| losses::UNCOUNTED_MISSES.to_owned()))
            .chain(spans.into_iter().flat_map(losses::of_spans))
            .chain(losses::of_unfinished(unfinished, spans.is_some()))
            .chain(losses::of_unexplained(unexplained));
        let skipped = self.skipped_tables.iter().map(|name| {
            format!("skipped the table `{name}`, which is damaged or needs a newer bprobe")
        });
        recorded.map(|warning| format!("while recording: {warning}")).chain(skipped)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.has_reader = self.destination.write(bytes)?;
        Ok(())
    }
}
