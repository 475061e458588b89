//! CSV for spreadsheets: one header row, then a row for each event or each row of a table.
//!
//! The header is written before the first row, from the sites or tables known by then. A value that
//! has no column, and the reason for an absent one, go to the last column, `notes`.

use std::borrow::Cow;

use indexmap::IndexSet;
use jiff::Timestamp;
use probe_common::aggregate::{Amount, Kind};
use probe_common::site_info::SiteInfo;
use probe_host::escape::printable;

use super::model::{Event, Figures, QUANTILES, Round, Row, Stacks, Start, Table};
use super::value::Value;
use super::{Printer, text};

/// What starts a formula. Excel in East Asia takes the full-width forms too.
const FORMULA_SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
const CONTEXT: [&str; 6] = ["cpu", "pid", "tid", "uid", "comm", "probe"];

#[derive(Clone, PartialEq, Eq, Hash)]
enum Column<'a> {
    /// One of the format's own, such as `pid` or `count`.
    Fixed(&'static str),
    /// A traced value, or a part of a key.
    Traced(Cow<'a, str>),
}

enum Cell {
    Number(String),
    Text(String),
    /// Empty, perhaps with a reason.
    Absent(Option<&'static str>),
}

pub(super) struct Csv {
    realtime_offset: i64,
    /// The names of the sites' values, and of the parts of the tables' keys.
    value_names: IndexSet<String>,
    key_names: IndexSet<String>,
    figure_names: IndexSet<&'static str>,
    /// Empty until the header is written.
    columns: IndexSet<Column<'static>>,
}

impl Csv {
    pub(super) fn new(realtime_offset: i64) -> Self {
        let (value_names, key_names, figure_names, columns) = Default::default();
        Self { realtime_offset, value_names, key_names, figure_names, columns }
    }

    fn expect_table(&mut self, kind: Option<Kind>, by: &[String]) {
        self.key_names.extend(by.iter().cloned());
        self.figure_names.insert("count");
        self.figure_names.extend(match kind {
            None => vec!["value"],
            Some(Kind::Count) => vec![],
            Some(Kind::Sum) => vec!["sum"],
            Some(Kind::Stats) => vec!["sum", "min", "max", "avg"],
            Some(Kind::Quantiles) => QUANTILES.map(|(name, _)| name).into(),
            Some(_) => vec!["bucket_min", "bucket_max"],
        });
    }

    fn event_header(&mut self, out: &mut Vec<u8>, first: &Event<'_>) {
        self.value_names.extend(first.values.iter().map(|(name, _)| name.to_string()));
        let before = ["time"].into_iter().chain(first.host.map(|_| "host")).chain(CONTEXT);
        let (names, stack) = (self.value_names.clone(), first.stacks.named().next());
        self.header(out, before.collect(), names, stack.map(|_| "stack").into_iter().collect());
    }

    fn table_header(&mut self, out: &mut Vec<u8>, has_time: bool, has_stacks: bool) {
        let before = has_time.then_some("time").into_iter().chain(["table"]);
        let after = self.figure_names.iter().copied().chain(has_stacks.then_some("stack"));
        self.header(out, before.collect(), self.key_names.clone(), after.collect());
    }

    fn header(
        &mut self,
        out: &mut Vec<u8>,
        before: Vec<&'static str>,
        names: IndexSet<String>,
        after: Vec<&'static str>,
    ) {
        self.columns.extend(before.into_iter().map(Column::Fixed));
        self.columns.extend(names.iter().map(|name| Column::Traced(name.clone().into())));
        self.columns.extend(after.into_iter().chain(["notes"]).map(Column::Fixed));
        // As in expressions, a traced `pid` keeps its name, and ours becomes `$pid`.
        let title = |column: &Column<'_>| match column {
            Column::Fixed(name) if names.contains(*name) => Cell::Text(format!("${name}")),
            _ => Cell::Text(column.name().to_owned()),
        };
        push_line(out, self.columns.iter().map(title));
    }

    fn row(&self, out: &mut Vec<u8>, cells: Vec<(Column<'_>, Cell)>) {
        let columns: &IndexSet<Column<'_>> = &self.columns;
        let mut line = Vec::from_iter(columns.iter().map(|_| Cell::Absent(None)));
        let mut notes = Vec::new();
        for (column, cell) in cells {
            match (columns.get_index_of(&column), cell) {
                (_, Cell::Absent(None)) => {}
                (_, Cell::Absent(Some(why))) => notes.push(format!("{}=<{why}>", column.name())),
                (Some(index), cell) => line[index] = cell,
                (None, Cell::Number(text) | Cell::Text(text)) => {
                    notes.push(format!("{}={text}", column.name()));
                }
            }
        }
        line.pop();
        line.push(Cell::Text(notes.join(", ")));
        push_line(out, line.into_iter());
    }

    fn time(&self, time: u64) -> Cell {
        let since_epoch = i128::from(self.realtime_offset) + i128::from(time);
        Timestamp::from_nanosecond(since_epoch)
            .map_or(Cell::Absent(None), |time| Cell::Text(format!("{time:.9}")))
    }
}

impl Printer for Csv {
    fn start(&mut self, out: &mut Vec<u8>, start: &Start<'_>) {
        self.more_sites(out, start.sites);
        for aggregate in start.aggregates {
            self.expect_table(aggregate.measure().map(|it| it.kind), &aggregate.by);
        }
    }

    fn more_sites(&mut self, _out: &mut Vec<u8>, sites: &[SiteInfo]) {
        if self.columns.is_empty() {
            // The key of a span is listed among the values of its sites, but no event has it.
            let values = sites.iter().flat_map(|site| &site.values).filter(|it| it.name != "--key");
            self.value_names.extend(values.map(|value| value.name.clone()));
        }
    }

    fn event(&mut self, out: &mut Vec<u8>, event: &Event<'_>) {
        if self.columns.is_empty() {
            self.event_header(out, event);
        }
        let name = |text: Option<&str>| text.map_or(Cell::Absent(None), |it| Cell::Text(it.into()));
        let fixed = [
            ("time", self.time(event.time)),
            ("host", name(event.host)),
            ("cpu", number(Some(event.cpu))),
            ("pid", number(event.pid)),
            ("tid", number(event.tid)),
            ("uid", number(event.uid)),
            ("comm", name(event.comm.as_deref())),
            ("probe", name(event.label.or(Some(event.probe)))),
            ("stack", stack(&event.stacks)),
        ];
        let values = event.values.iter().map(|(name, value)| traced(name, value));
        self.row(out, fixed.map(own).into_iter().chain(values).collect());
    }

    fn tables(&mut self, out: &mut Vec<u8>, tables: &[Table], round: Round) {
        if self.columns.is_empty() {
            // The rows of a later interval may be the first to show that there are stacks.
            if tables.iter().all(|table| table.rows.is_empty()) {
                return tables.iter().for_each(|table| self.expect_table(table.kind, &table.by));
            }
            tables.iter().for_each(|table| self.expect_table(table.kind, &table.by));
            self.table_header(out, round.time().is_some(), tables.iter().any(Table::has_stacks));
        }
        for (table, row) in tables.iter().flat_map(|it| it.rows.iter().map(move |row| (it, row))) {
            for figures in figures(row) {
                let fixed = [
                    ("time", round.time().map_or(Cell::Absent(None), |time| self.time(time))),
                    ("table", Cell::Text(table.name.clone())),
                    ("stack", stack(&row.key.stacks)),
                ];
                let key = table.by.iter().zip(&row.key.values).map(|(name, it)| traced(name, it));
                self.row(out, fixed.into_iter().chain(figures).map(own).chain(key).collect());
            }
        }
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Option<String> {
        match (self.columns.is_empty(), self.figure_names.is_empty()) {
            (true, true) => self.event_header(out, &Event::default()),
            (true, false) => self.table_header(out, false, false),
            (false, _) => {}
        }
        None
    }
}

impl Column<'_> {
    fn name(&self) -> &str {
        match self {
            Self::Fixed(name) => name,
            Self::Traced(name) => name,
        }
    }
}

fn own<'a>((name, cell): (&'static str, Cell)) -> (Column<'a>, Cell) {
    (Column::Fixed(name), cell)
}

fn traced<'a>(name: &'a str, value: &Value<'_>) -> (Column<'a>, Cell) {
    (Column::Traced(name.into()), cell(value))
}

fn number(number: Option<impl ToString>) -> Cell {
    number.map_or(Cell::Absent(None), |number| Cell::Number(number.to_string()))
}

fn cell(value: &Value<'_>) -> Cell {
    let is_number = match value {
        Value::Absent(status) => return Cell::Absent(Some(status.name())),
        Value::Unknown => return Cell::Absent(Some("unknown")),
        Value::Single(bits) => f32::from_bits(*bits).is_finite(),
        Value::Double(bits) => f64::from_bits(*bits).is_finite(),
        other => matches!(other, Value::Integer(..)),
    };
    if is_number { Cell::Number(text::plain(value)) } else { Cell::Text(text::plain(value)) }
}

fn stack(stacks: &Stacks) -> Cell {
    let functions = stacks.functions();
    if functions.is_empty() { Cell::Absent(None) } else { Cell::Text(functions.join(" < ")) }
}

/// The figures of each line that a row takes. A histogram has a line for each bucket with hits.
fn figures(row: &Row) -> Vec<Vec<(&'static str, Cell)>> {
    let amount = |amount: &Amount| match *amount {
        Amount::Integer(exact) => number(Some(exact)),
        Amount::Real(real) => cell(&Value::Double(real.to_bits())),
    };
    let mut line = match &row.figures {
        Figures::None => vec![],
        Figures::Value(value) => return vec![vec![("value", cell(value))]],
        Figures::Sum(sum) => vec![("sum", amount(sum))],
        Figures::Stats { sum, min, max, avg } => {
            let figures = [("sum", sum), ("min", min), ("max", max), ("avg", &Amount::Real(*avg))];
            figures.map(|(name, figure)| (name, amount(figure))).into()
        }
        Figures::Quantiles(values) => {
            QUANTILES.iter().zip(values).map(|((name, _), it)| (*name, amount(it))).collect()
        }
        Figures::Buckets(buckets) => {
            let filled = buckets.iter().filter(|bucket| bucket.count > 0);
            return Vec::from_iter(filled.map(|it| {
                let bounds = [("bucket_min", number(it.min)), ("bucket_max", number(it.max))];
                bounds.into_iter().chain([("count", number(Some(it.count)))]).collect()
            }));
        }
    };
    line.push(("count", number(Some(row.count))));
    vec![line]
}

fn push_line(out: &mut Vec<u8>, cells: impl Iterator<Item = Cell>) {
    for (index, cell) in cells.enumerate() {
        out.extend((index > 0).then_some(b','));
        match cell {
            Cell::Absent(_) => {}
            Cell::Number(digits) => out.extend_from_slice(digits.as_bytes()),
            Cell::Text(text) => out.extend_from_slice(inert(&text).as_bytes()),
        }
    }
    out.push(b'\n');
}

/// A field that no spreadsheet runs. An apostrophe marks text as text. Where the list separator is
/// `;`, a spreadsheet starts a cell there whatever our quotes say, so what follows one is marked too.
fn inert(text: &str) -> String {
    let mark = |part: &str| {
        let start = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let is_formula = start.starts_with(FORMULA_SIGNS) || part.starts_with('\'');
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    let marked = Vec::from_iter(printable(text).split(';').map(mark)).join(";");
    match marked.contains([',', '"', ';']) {
        true => format!("\"{}\"", marked.replace('"', "\"\"")),
        false => marked,
    }
}
