//! Tables with one line a key, side by side where they share their keys.

use std::collections::{HashMap, HashSet};

use probe_common::aggregate::{Amount, Kind};
use probe_host::escape::printable;

use super::screen::{NAME, Screen, cut, pad, width_of};
use super::{spell, units, unshown};
use crate::model::{Figures, Key, QUANTILES, Row, Table};
use crate::value::{Gloss, Value};

const GAP: &str = "  ";
/// A key is cut to fit the terminal, but no shorter than this.
const NARROWEST_KEY: usize = 12;
/// A wider cell juts out, so that one long key doesn't pad all the other rows.
const WIDEST_COLUMN: usize = 1024;

#[derive(PartialEq)]
struct Column {
    heading: String,
    cells: Vec<String>,
    width: usize,
    to_right: bool,
}

impl Column {
    fn new(heading: &str, cells: Vec<String>, to_right: bool) -> Self {
        let heading = printable(heading).into_owned();
        let widths = cells.iter().chain([&heading]).map(|text| width_of(text));
        let width = widths.max().unwrap_or(0).min(WIDEST_COLUMN);
        Self { heading, cells, width, to_right }
    }
}

/// Whether one grid can show both: they took the same hits under the same keys.
pub(super) fn can_share(left: &Table, right: &Table) -> bool {
    let has_buckets =
        |table: &Table| table.rows.iter().any(|row| matches!(row.figures, Figures::Buckets(_)));
    if has_buckets(left) || has_buckets(right) || left.kind.is_none() || right.kind.is_none() {
        return false;
    }
    let others = by_key(right);
    // A recording can have two rows with one key, if their strings weren't UTF-8.
    others.len() == right.rows.len()
        && (&left.by, left.rows.len(), unshown(left))
            == (&right.by, right.rows.len(), unshown(right))
        && left.rows.iter().all(|row| others.get(&row.key).is_some_and(|it| it.count == row.count))
}

/// The rows come in the order of the first table, and the bars show what that one is ranked by.
pub(super) fn lines(group: &[Table], screen: &Screen) -> Vec<String> {
    let Some(first) = group.first() else { return Vec::new() };
    let mut columns = key_columns(first);
    let key_count = columns.len();
    // An assigned value has no hits to count.
    if first.kind.is_some() {
        let counts = first.rows.iter().map(|row| row.count.to_string()).collect();
        columns.push(Column::new("count", counts, true));
    }
    let inputs: HashSet<&str> = group.iter().filter_map(input_of).collect();
    for column in group.iter().flat_map(|it| figure_columns(it, &first.rows, inputs.len() > 1)) {
        // `--sum` and `--stats` of one value both have its sum.
        if !columns.contains(&column) {
            columns.push(column);
        }
    }
    if let Some(size) = screen.size {
        narrow_keys(&mut columns, key_count, size.columns);
    }

    let line = |text_of: &dyn Fn(&Column) -> &str| -> String {
        let cell = |column: &Column| {
            let text = text_of(column);
            let text = if screen.size.is_some() { cut(text, column.width) } else { text.into() };
            GAP.to_owned() + &pad(&text, column.width, column.to_right)
        };
        columns.iter().map(cell).collect()
    };
    let mut lines = vec![screen.paint(NAME, &line(&|column| &column.heading))];
    let rank = |row: &Row| row.rank(first.is_duration);
    let top = first.rows.iter().map(rank).max().map_or(1.0, |top| top.real().abs());
    let length = |row: &Row| match rank(row) {
        Amount::Integer(number) => number.max(0).unsigned_abs(),
        Amount::Real(number) => (number / top * 1e9) as u128,
    };
    let largest = first.rows.iter().map(length).max().unwrap_or(0);
    for (index, row) in first.rows.iter().enumerate() {
        let mut text = line(&|column| column.cells.get(index).map_or("", String::as_str));
        if first.rows.len() > 1 {
            text += &screen.bar(length(row), largest, total_width(&columns));
        }
        lines.push(text);
        lines.extend(spell::stack_lines(&row.key.stacks, screen));
    }
    lines
}

fn by_key(table: &Table) -> HashMap<&Key, &Row> {
    table.rows.iter().map(|row| (&row.key, row)).collect()
}

fn key_columns(table: &Table) -> Vec<Column> {
    let column = |(index, name): (usize, &String)| {
        let values = || table.rows.iter().map(|row| row.key.values.get(index));
        let is_numeric = values().flatten().all(|value| {
            matches!(value, Value::Integer(_, Gloss::None | Gloss::Duration) | Value::Absent(_))
        });
        let cells = values().map(|value| value.map(spell::key).unwrap_or_default());
        Column::new(name, cells.collect(), is_numeric)
    };
    table.by.iter().enumerate().map(column).collect()
}

/// `(size)` for `sum(size)`.
fn input_of(table: &Table) -> Option<&str> {
    let input = table.name.strip_prefix(Table::kind_name(table.kind)).unwrap_or(&table.name);
    (table.kind != Some(Kind::Count)).then_some(input)
}

/// With `names_input`, a heading also says what was measured: `max(size)`.
fn figure_columns(table: &Table, order: &[Row], names_input: bool) -> Vec<Column> {
    let rows = by_key(table);
    let mut columns: Vec<(&str, Vec<String>)> = Vec::new();
    let is_own_order = std::ptr::eq(order, table.rows.as_slice());
    for row in order
        .iter()
        .filter_map(|row| if is_own_order { Some(row) } else { rows.get(&row.key).copied() })
    {
        for (index, (heading, cell)) in figure_cells(row, table.is_duration).into_iter().enumerate()
        {
            match columns.get_mut(index) {
                Some((_, cells)) => cells.push(cell),
                None => columns.push((heading, vec![cell])),
            }
        }
    }
    let input = input_of(table).filter(|_| names_input).unwrap_or("");
    let column = |(heading, cells)| Column::new(&format!("{heading}{input}"), cells, true);
    columns.into_iter().map(column).collect()
}

fn figure_cells(row: &Row, is_duration: bool) -> Vec<(&'static str, String)> {
    let spell = |number: Amount| {
        if is_duration { units::duration(number.rounded()) } else { number.to_string() }
    };
    match row.figures {
        Figures::None | Figures::Buckets(_) => Vec::new(),
        Figures::Value(ref value) => vec![("value", spell::key(value))],
        Figures::Sum(sum) => vec![("sum", spell(sum))],
        Figures::Stats { sum, min, max, avg } => {
            let is_real = matches!(sum, Amount::Real(_));
            let avg =
                if is_duration || is_real { spell(Amount::Real(avg)) } else { format!("{avg:.2}") };
            vec![("min", spell(min)), ("avg", avg), ("max", spell(max)), ("sum", spell(sum))]
        }
        Figures::Quantiles(values) => {
            QUANTILES.iter().zip(values).map(|((name, _), value)| (*name, spell(value))).collect()
        }
    }
}

fn total_width(columns: &[Column]) -> usize {
    columns.iter().map(|column| GAP.len() + column.width).sum()
}

/// Takes from the widest keys until all fits. A number is never cut.
fn narrow_keys(columns: &mut [Column], key_count: usize, room: usize) {
    for most in (NARROWEST_KEY..WIDEST_COLUMN).rev() {
        if total_width(columns) <= room {
            break;
        }
        let keys = columns.iter_mut().take(key_count).filter(|column| !column.to_right);
        keys.for_each(|column| column.width = column.width.min(most));
    }
}
