//! The order of a report's values and rows.

use std::cmp::Ordering;

use probe_common::stack::Stack;

use super::request::{Order, Request};
use crate::{Printer, Row, Table, Value};

/// Applies `--top`, and orders the rows by these columns of their keys.
pub(super) fn arrange(
    table: &mut Table,
    columns: &[usize],
    request: &Request,
    printer: &dyn Printer,
) {
    let Request { sort, order, top, format, .. } = request;
    // A picture has no order, so its top is always the largest stacks.
    let has_order =
        order.is_some() && !sort.is_empty() && !columns.is_empty() && !format.draws_stacks();
    if let (Some(top), false) = (top, has_order) {
        table.keep_top(*top);
    }
    printer.order_rows(table);
    fn at(row: &Row, column: usize) -> &Value<'static> {
        row.key.values.get(column).unwrap_or(&Value::Unknown)
    }
    table.rows.sort_by(|left, right| {
        let by = |it: &usize| compare(at(left, *it), at(right, *it), order.unwrap_or_default());
        columns.iter().map(by).fold(Ordering::Equal, Ordering::then)
    });
    if let (Some(top), true) = (top, has_order) {
        table.keep_first(*top);
    }
}

/// Absent values come last in either order.
pub(super) fn compare(left: &Value<'_>, right: &Value<'_>, order: Order) -> Ordering {
    let is_absent = |value: &Value<'_>| matches!(value, Value::Absent(_) | Value::Unknown);
    let natural = rank(left).cmp(&rank(right)).then_with(|| left.cmp(right));
    let directed = if order == Order::Desc { natural.reverse() } else { natural };
    is_absent(left).cmp(&is_absent(right)).then(directed)
}

pub(super) fn compare_each(left: &[Value<'_>], right: &[Value<'_>], order: Order) -> Ordering {
    let mut each = left.iter().zip(right).map(|(left, right)| compare(left, right, order));
    each.find(|ordering| ordering.is_ne()).unwrap_or_else(|| left.len().cmp(&right.len()))
}

/// What a value counts as in an order, whichever way it is spelled.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank<'a> {
    /// The nearest float, as bits that sort like it, and then the exact integer to break ties.
    Number(i64, i128),
    Text(&'a [u8]),
    Stack(&'a Stack),
    Parts(Vec<Rank<'a>>),
    Absent,
}

fn rank<'a>(value: &'a Value<'_>) -> Rank<'a> {
    let number = |float: f64, exact| {
        let magnitude = float.abs().to_bits().cast_signed();
        Rank::Number(if float < 0.0 { -magnitude } else { magnitude }, exact)
    };
    let integer = |exact: i128| number(exact as f64, exact);
    let float = |float: f64| number(float, float as i128);
    match value {
        Value::Integer(exact, _) | Value::Enumerator(exact, _) => integer(*exact),
        Value::Hex(exact) => integer((*exact).into()),
        Value::Bool(flag) => integer((*flag).into()),
        Value::Single(bits) => float(f32::from_bits(*bits).into()),
        Value::Double(bits) => float(f64::from_bits(*bits)),
        Value::Word(text) | Value::Text(text) | Value::Verbatim(text) => {
            Rank::Text(text.as_bytes())
        }
        Value::RawText(bytes) => Rank::Text(bytes),
        Value::Bytes(bytes) => Rank::Text(bytes),
        Value::Stack(stack) => Rank::Stack(stack),
        Value::List(items) | Value::Tuple(items) | Value::Map(items) => {
            Rank::Parts(items.iter().map(rank).collect())
        }
        Value::Struct(members) => Rank::Parts(members.iter().map(|(_, it)| rank(it)).collect()),
        Value::Variant(_, start)
        | Value::Object(_, start)
        | Value::Truncated(start)
        | Value::Explained(start, _) => rank(start),
        Value::Absent(_) | Value::Unknown => Rank::Absent,
    }
}
