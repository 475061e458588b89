//! Events as a tree: a level for each field of the key, and their other values at the leaves.

use probe_host::error::counted;
use probe_host::escape::printable;

use super::screen::{DIM, HEADING, NAME, Screen};
use super::{spell, unshown_line};
use crate::model::{Group, Leaf, Leaves, Table};
use crate::value::Value;

struct Tree<'a> {
    by: &'a [String],
    screen: &'a Screen,
    count_width: usize,
    out: &'a mut Vec<u8>,
}

/// Groups whose keys start alike must be neighbours.
pub(super) fn write(out: &mut Vec<u8>, table: &Table, groups: &[Group<'_>], screen: &Screen) {
    let total = count_of(groups);
    let title = format!("{} by {}", counted(total + table.omitted, "event"), table.by.join(", "));
    let mut tree = Tree { by: &table.by, screen, count_width: total.to_string().len(), out };
    tree.line(&screen.paint(HEADING, &printable(&title)));
    tree.branches(groups, 0, "");
    unshown_line(table, screen).into_iter().for_each(|line| tree.line(&line));
}

impl Tree<'_> {
    fn branches(&mut self, groups: &[Group<'_>], depth: usize, indent: &str) {
        let Some(name) = self.by.get(depth) else {
            return groups.iter().for_each(|group| self.leaves(group.leaves, indent));
        };
        let alike = |a: &Group<'_>, b: &Group<'_>| a.key.get(depth) == b.key.get(depth);
        let mut branches = groups.chunk_by(alike).peekable();
        while let Some(branch) = branches.next() {
            let (joint, below) =
                if depth == 0 { ("", "") } else { joints(branches.peek().is_none()) };
            let value = branch.first().and_then(|group| group.key.get(depth));
            let text = self.pair(name, value.unwrap_or(&Value::Unknown));
            self.push(count_of(branch), &format!("{indent}{joint}"), &text);
            self.branches(branch, depth + 1, &format!("{indent}{below}"));
        }
    }

    fn leaves(&mut self, Leaves { listed, unlisted }: &Leaves, indent: &str) {
        if matches!(&listed[..], [only] if only.values.is_empty()) {
            return;
        }
        let mut entries = Vec::new();
        for Leaf { names, values, count } in listed {
            let pairs: Vec<String> =
                names.iter().zip(values).map(|(name, it)| self.pair(name, it)).collect();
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
        self.line(&format!("  {count:>width$}  {joints}{text}"));
    }

    fn line(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
        self.out.push(b'\n');
    }
}

/// What leads to a child, and what passes by that child's own children.
fn joints(is_last: bool) -> (&'static str, &'static str) {
    if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") }
}

fn count_of(groups: &[Group<'_>]) -> u64 {
    groups.iter().map(|group| group.count).sum()
}
