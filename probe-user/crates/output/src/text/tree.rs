//! Events as a tree: a level for each field of the key, and their other values at the leaves.

use std::collections::HashMap;

use probe_host::error::counted;
use probe_host::escape::printable;

use super::screen::{DIM, HEADING, NAME, Screen};
use super::{spell, unshown_line};
use crate::model::{Key, Leaves, Row, Table};
use crate::value::Value;

struct Tree<'a> {
    by: &'a [String],
    leaves: &'a HashMap<Key, Leaves>,
    screen: &'a Screen,
    count_width: usize,
    lines: Vec<String>,
}

/// Rows whose keys start alike must be neighbours.
pub(super) fn lines(table: &Table, leaves: &HashMap<Key, Leaves>, screen: &Screen) -> Vec<String> {
    let total = count_of(&table.rows);
    let title = format!("{} by {}", counted(total + table.omitted, "event"), table.by.join(", "));
    let lines = vec![screen.paint(HEADING, &printable(&title))];
    let count_width = total.to_string().len();
    let mut tree = Tree { by: &table.by, leaves, screen, count_width, lines };
    tree.branches(&table.rows, 0, "");
    tree.lines.extend(unshown_line(table, screen));
    tree.lines
}

impl Tree<'_> {
    fn branches(&mut self, rows: &[Row], depth: usize, indent: &str) {
        let Some(name) = self.by.get(depth) else {
            return rows.iter().for_each(|row| self.leaves(row, indent));
        };
        let alike = |a: &Row, b: &Row| a.key.values.get(depth) == b.key.values.get(depth);
        let mut branches = rows.chunk_by(alike).peekable();
        while let Some(branch) = branches.next() {
            let (joint, below) =
                if depth == 0 { ("", "") } else { joints(branches.peek().is_none()) };
            let value = branch.first().and_then(|row| row.key.values.get(depth));
            let text = self.pair(name, value.unwrap_or(&Value::Unknown));
            self.push(count_of(branch), &format!("{indent}{joint}"), &text);
            self.branches(branch, depth + 1, &format!("{indent}{below}"));
        }
    }

    fn leaves(&mut self, row: &Row, indent: &str) {
        let Some(Leaves { listed, unlisted }) = self.leaves.get(&row.key) else { return };
        if matches!(&listed[..], [(values, _)] if values.is_empty()) {
            return;
        }
        let mut entries = Vec::new();
        for (values, count) in listed {
            let pairs: Vec<String> = values.iter().map(|(name, it)| self.pair(name, it)).collect();
            let none = || self.screen.paint(DIM, "no other values");
            entries.push((*count, if pairs.is_empty() { none() } else { pairs.join(" ") }));
        }
        if *unlisted > 0 {
            let text = "… with other values; name one in --sort to see them all";
            entries.push((*unlisted, self.screen.paint(DIM, text)));
        }
        for (index, (count, text)) in entries.iter().enumerate() {
            let (joint, _) = joints(index + 1 == entries.len());
            self.push(*count, &format!("{indent}{joint}"), text);
        }
    }

    fn pair(&self, name: &str, value: &Value<'_>) -> String {
        format!("{}={}", self.screen.paint(NAME, &printable(name)), spell::key(value))
    }

    fn push(&mut self, count: u64, joints: &str, text: &str) {
        let (joints, width) = (self.screen.paint(DIM, joints), self.count_width);
        self.lines.push(format!("  {count:>width$}  {joints}{text}"));
    }
}

/// What leads to a child, and what passes by that child's own children.
fn joints(is_last: bool) -> (&'static str, &'static str) {
    if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") }
}

fn count_of(rows: &[Row]) -> u64 {
    rows.iter().map(|row| row.count).sum()
}
