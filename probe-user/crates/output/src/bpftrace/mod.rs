//! bpftrace's text: the format in which a script's values, maps and `printf` are shown.

mod bars;
mod printf;
mod series;
mod shell;
mod spell;
#[cfg(test)]
mod tests;

pub use printf::{joined, path, printf};
use probe_common::aggregate::{Amount, Figure};
use probe_host::escape::printable;
pub use shell::{ShellCommand, shell_command};
use spell::{Spelled, separated};

use super::Printer;
use super::model::{Event, Figures, QUANTILES, Round, Row, Table};
use super::value::Value;

pub(super) struct BpftraceText;

impl Printer for BpftraceText {
    /// bpftrace has no events, so one reads like a struct of its values and stacks.
    fn event(&mut self, out: &mut Vec<u8>, event: &Event<'_>) {
        let stacks = event.stacks.named().map(|(name, it)| (name.into(), Value::Stack(it.clone())));
        let all = Value::Struct(event.values.iter().cloned().chain(stacks).collect());
        self.printed(out, &format!("{}: {}\n", printable(event.probe), Spelled(&all)));
    }

    fn tables(&mut self, out: &mut Vec<u8>, tables: &[Table], round: Round) {
        out.extend_from_slice(match round {
            _ if tables.iter().all(|table| table.rows.is_empty()) => b"",
            Round::Requested { .. } => b"",
            Round::Interval { .. } => b"\n",
            Round::WholeRun | Round::LastInterval { .. } => b"\n\n",
        });
        for table in tables {
            if let Some(series) = table.series {
                self.printed(out, &series::charts(table, series));
                continue;
            }
            for row in table.rows.iter().rev() {
                let key = subscript(&table.key_parts(&row.key));
                self.printed(out, &format!("{}{key}:{}\n", table.name, content(table, row)));
            }
        }
    }

    fn printed(&mut self, out: &mut Vec<u8>, text: &str) {
        out.extend_from_slice(text.as_bytes());
    }

    fn shows_unset_maps(&self) -> bool {
        true
    }
}

/// What follows a map's name.
fn subscript(key: &[Value<'_>]) -> String {
    match key {
        [] => String::new(),
        parts => format!("[{}]", separated(parts.iter().map(Spelled), ", ")),
    }
}

/// What follows a row's colon.
fn content(table: &Table, row: &Row) -> String {
    let divisor = table.divisor.unwrap_or(1).max(1);
    let divided = |number: Amount| number.divided_by(divisor);
    let number = divided(row.number(table.figure).unwrap_or(0.into()));
    match (&row.figures, table.kind) {
        (Figures::Buckets(buckets), Some(kind)) => {
            format!("\n{}", bars::lines(buckets, kind, divisor))
        }
        (Figures::Quantiles(values), _) => {
            let named = QUANTILES.iter().zip(values);
            let members = named.map(|((name, _), it)| format!(".{name} = {}", divided(*it)));
            format!(" {{ {} }}", separated(members, ", "))
        }
        (Figures::Value(value), _) if !matches!(value, Value::Integer(..)) => {
            format!(" {}", Spelled(value))
        }
        _ if table.figure == Figure::Stats => {
            let (count, total) = (row.count, row.number(Figure::Sum).unwrap_or(0.into()));
            format!(" {{ .count = {count}, .average = {number}, .total = {total} }}")
        }
        _ => format!(" {number}"),
    }
}
