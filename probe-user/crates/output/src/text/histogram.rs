//! Histograms: for each key a heading, then a bar for each bucket.

use probe_common::aggregate::Bucket;
use probe_host::error::counted;
use probe_host::escape::printable;

use super::screen::{DIM, NAME, Screen, pad, width_of};
use super::{spell, units};
use crate::model::{Figures, Row, Table};

/// A longer run of empty buckets shrinks to one line.
const LONGEST_GAP: usize = 4;
const LONGEST_NAME: usize = 256;

pub(super) fn lines(table: &Table, screen: &Screen) -> Vec<String> {
    let all = || table.rows.iter().flat_map(buckets_of);
    let spell_bound = bound_speller(table.is_duration, all());
    let label_width = all().map(|bucket| width_of(&label(bucket, spell_bound))).max().unwrap_or(0);
    let count_width = all().map(|bucket| bucket.count).max().unwrap_or(0).to_string().len();

    let mut lines = Vec::new();
    for row in &table.rows {
        if !lines.is_empty() {
            lines.push(String::new());
        }
        lines.push(heading(table, row, screen));
        lines.extend(spell::stack_lines(&row.key.stacks, screen));
        let buckets = buckets_of(row);
        let largest = buckets.iter().map(|bucket| bucket.count).max().unwrap_or(0);
        for run in buckets.chunk_by(|left, right| left.count == 0 && right.count == 0) {
            if run.len() > LONGEST_GAP {
                lines.push(screen.paint(DIM, "    …"));
                continue;
            }
            for bucket in run {
                let label = pad(&label(bucket, spell_bound), label_width, false);
                let line = format!("    {label}  {:>count_width$}", bucket.count);
                let bar = screen.bar(bucket.count.into(), largest.into(), width_of(&line));
                lines.push(line + &bar);
            }
        }
    }
    lines
}

fn buckets_of(row: &Row) -> &[Bucket] {
    match &row.figures {
        Figures::Buckets(buckets) => buckets,
        _ => &[],
    }
}

fn heading(table: &Table, row: &Row, screen: &Screen) -> String {
    let mut heading = "  ".to_owned();
    for (name, value) in table.by.iter().zip(&row.key.values) {
        // The title has the whole name.
        let name = screen.paint(NAME, &printable(&name[..name.floor_char_boundary(LONGEST_NAME)]));
        heading += &format!("{name}={} ", spell::key(value));
    }
    heading + &screen.paint(DIM, &format!("({})", counted(row.count, "hit")))
}

/// Durations are rounded, unless that would give a bucket two equal bounds.
fn bound_speller<'a>(
    is_duration: bool,
    buckets: impl Iterator<Item = &'a Bucket>,
) -> fn(i128) -> String {
    let mut bounds = buckets.filter_map(|bucket| bucket.min.zip(bucket.max));
    if !is_duration {
        units::binary
    } else if bounds.any(|(min, max)| units::duration(min) == units::duration(max + 1)) {
        |nanoseconds| format!("{nanoseconds}ns")
    } else {
        units::duration
    }
}

/// Such as `[4K, 8K)`, with each bound as `spell` gives it.
pub fn label(bucket: &Bucket, spell: impl Fn(i128) -> String) -> String {
    match (bucket.min, bucket.max) {
        (Some(min), Some(max)) if min == max => format!("[{}]", spell(min)),
        (Some(min), Some(max)) => format!("[{}, {})", spell(min), spell(max + 1)),
        (Some(min), None) => format!("[{}, ...)", spell(min)),
        (None, Some(max)) => format!("(..., {})", spell(max + 1)),
        (None, None) => "(...)".to_owned(),
    }
}
