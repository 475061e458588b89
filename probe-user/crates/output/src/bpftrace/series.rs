//! A time series as a chart, with a line for each interval and a star for its value.

use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use probe_common::aggregate::{Amount, Series};

use super::subscript;
use crate::model::Table;
use crate::value::Value;

/// How far the right edge is from the left.
const WIDTH: usize = 52;

/// One chart for each key. All end with the table's latest interval.
pub(super) fn charts(table: &Table, series: Series) -> String {
    let mut by_key: BTreeMap<Vec<Value<'_>>, BTreeMap<i128, Amount>> = BTreeMap::new();
    for row in &table.rows {
        let mut key = table.key_parts(&row.key);
        if let Some((start, value)) =
            key.pop().and_then(|it| it.number()).zip(row.number(table.figure))
        {
            let key = if let [Value::Tuple(parts)] = &key[..] { parts.clone() } else { key };
            by_key.entry(key).or_default().insert(start, value);
        }
    }
    let last = by_key.values().flat_map(BTreeMap::keys).max().copied().unwrap_or(0);
    let first = last - i128::from(series.interval_ns) * (i128::from(series.length) - 1);
    let chart_of = |(key, mut values): (Vec<Value<'_>>, BTreeMap<i128, Amount>)| {
        let chart =
            chart(&values.split_off(&first), last, series.interval_ns, &TimeZone::system())?;
        Some(format!("{}{}:\n{chart}\n", table.name, subscript(&key)))
    };
    by_key.into_iter().filter_map(chart_of).collect()
}

/// `None` without values.
fn chart(
    values: &BTreeMap<i128, Amount>,
    last: i128,
    interval_ns: u64,
    zone: &TimeZone,
) -> Option<String> {
    let (&first, _) = values.first_key_value()?;
    let (mut low, mut high) = (*values.values().min()?, *values.values().max()?);
    if low == high {
        (low, high) = ((low.rounded() - 1).into(), (high.rounded() + 1).into());
    }
    let column = |value: f64| (value - low.real()) * WIDTH as f64 / (high.real() - low.real());
    let (heading, format) = match interval_ns {
        _ if interval_ns.is_multiple_of(1_000_000_000) => ("hh:mm:ss", "%T"),
        _ if interval_ns.is_multiple_of(1_000_000) => ("hh:mm:ss.ms ", "%T%.3f"),
        _ if interval_ns.is_multiple_of(1_000) => ("hh:mm:ss.us    ", "%T%.6f"),
        _ => ("hh:mm:ss.ns       ", "%T%.9f"),
    };
    let (indent, axis) = (" ".repeat(heading.len()), "_".repeat(WIDTH - 1));
    let (low_text, high_text) = (low.to_string(), high.to_string());
    let gap = (WIDTH + 1).saturating_sub(low_text.len());
    let bounds = format!("{indent} {low_text}{high_text:>gap$}\n");
    let mut text = format!("{bounds}{heading} |{axis}|\n");
    for start in (first..=last).step_by(interval_ns.max(1) as usize) {
        let mut line = [' '; WIDTH + 1];
        if low.real() < 0.0 && high.real() > 0.0 {
            line[(column(0.0) as usize).min(WIDTH)] = '.';
        }
        (line[0], line[WIDTH]) = ('|', '|');
        let value = values.get(&start);
        value.iter().for_each(|it| line[(column(it.real()) as usize).min(WIDTH)] = '*');
        let time = Timestamp::from_nanosecond(start)
            .ok()?
            .to_zoned_datetime(zone.clone())
            .strftime(format);
        let value = value.map_or("-".to_owned(), Amount::to_string);
        text += &format!("{time} {} {value}\n", String::from_iter(line));
    }
    Some(text + &format!("{indent} v{axis}v\n{bounds}"))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;

    #[test]
    fn a_chart_shows_zero_and_the_intervals_without_a_value() {
        let values = [(1, -2), (2, 2), (4, 1)];
        let values = values.map(|(at, value): (i128, i128)| (at * 100_000_000, value.into()));
        expect![[r#"
                         -2                                                  2
            hh:mm:ss.ms  |___________________________________________________|
            00:00:00.100 *                         .                         | -2
            00:00:00.200 |                         .                         * 2
            00:00:00.300 |                         .                         | -
            00:00:00.400 |                         .            *            | 1
            00:00:00.500 |                         .                         | -
                         v___________________________________________________v
                         -2                                                  2
        "#]]
        .assert_eq(&chart(&values.into(), 500_000_000, 100_000_000, &TimeZone::UTC).unwrap());
    }
}
