//! Where DWARF describes a variable's old value after the source has assigned a new one, or the new
//! one too early.
//!
//! Optimisers do that when they move the computing of the new value, and gcc does it for a
//! parameter whose address is taken. Only the source shows the assignment.

use std::ops::Range;

use super::source_text::lines_of;
use crate::debuginfo::dwarf::{Description, Language, Row, Scope, Variable};
use crate::places::CodeSpot;

/// The source of a variable's function, from the line after the variable's declaration on.
pub(super) struct Assignments<'a> {
    code: &'a CodeSpot,
    scope: Scope,
    variable: &'a Variable,
    file: &'static str,
    lines: Range<u32>,
}

impl<'a> Assignments<'a> {
    pub(super) fn of(code: &'a CodeSpot, scope: Scope, variable: &'a Variable) -> Option<Self> {
        let mut own = Self { code, scope, variable, file: code.file?, lines: 0..0 };
        let last = own.rows().map(|row| row.line).max()?;
        own.lines = variable.die.declared_line()?.saturating_add(1)..last.saturating_add(1);
        Some(own)
    }

    /// At an entry: whether the description may be that of a later value.
    pub(super) fn is_premature(&self, description: &Description) -> bool {
        description.is_computed() && self.last(self.lines.end, assigns).is_some()
    }

    /// At a line: whether the description may be that of an earlier value.
    pub(super) fn is_outdated(&self, description: &Description) -> bool {
        let (unit, site) = (self.scope.unit(), self.code.position);
        let is_copy = description.is_computed() && self.variable.is_parameter;
        if is_copy && unit.is_from_gcc && self.last(self.lines.end, takes_address).is_some() {
            return true;
        }
        let Some(assigned) = self.last(self.code.line.unwrap_or(0), assigns) else { return false };
        // C's compilers change a value where it is. Go's give each new value a place of its own.
        let has_moved = description.is_computed() || unit.language == Language::Go;
        let settled = self.variable.die.placed_since(site).filter(|_| has_moved).unwrap_or(site);
        let mut rows = self.rows().filter(|row| row.line == assigned);
        description.is_entry_value() || !rows.any(|row| unit.position_of(row) < settled)
    }

    /// The rows of the line table that are in this copy of the function, and in its file.
    fn rows(&self) -> impl Iterator<Item = &'static Row> {
        self.scope.rows().filter(|row| {
            self.scope.instance().touches(row.address)
                && self.scope.unit().file_of(row) == Some(self.file)
        })
    }

    /// The last line before `end` that does something to the variable.
    fn last(&self, end: u32, does: fn(&str, &str) -> bool) -> Option<u32> {
        let (source, name) = (lines_of(self.file), self.variable.name);
        let end = end.min(self.lines.end).min(source.len() as u32 + 1);
        (self.lines.start..end).rfind(|number| {
            let text = &source[*number as usize - 1];
            text.contains(name) && does(text, name)
        })
    }
}

fn takes_address(line: &str, name: &str) -> bool {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    line.match_indices(&format!("&{name}")).any(|(at, found)| {
        let rest = &line[at + found.len()..];
        !line[..at].ends_with('&') && !rest.starts_with(is_word) && !rest.starts_with(['-', '['])
    })
}

/// Whether a line has a statement such as `x = …`, `x += …`, `x.y++` or `x, err = …`.
fn assigns(line: &str, name: &str) -> bool {
    let code = line.split("//").next().unwrap_or_default();
    code.split([';', '{', '(', ')']).any(|statement| {
        let statement = statement.trim_end_matches(['}', ' ', '\t']);
        let targets = match statement.split_once('=') {
            Some((before, after)) if !after.starts_with('=') => {
                let is_comparison = before.ends_with(['!', '<', '>'])
                    && !before.ends_with("<<")
                    && !before.ends_with(">>");
                Some(before).filter(|_| !is_comparison && !before.ends_with(':'))
            }
            _ => statement.strip_suffix("++").or(statement.strip_suffix("--")),
        };
        let variable = |target: &'_ str| {
            let words = target.split(|c: char| !c.is_alphanumeric() && c != '_');
            let mut words = words.filter(|word| !["", "if", "for", "switch"].contains(word));
            let is_through_pointer =
                target.contains('[') || target.contains("->") || target.trim().starts_with('*');
            words.next() == Some(name) && !is_through_pointer
        };
        targets.is_some_and(|targets| targets.split(',').any(variable))
    })
}

#[cfg(test)]
mod tests {
    use super::assigns;

    #[test]
    fn assignments_are_told_from_other_uses() {
        for line in
            ["n = 1", "\tn >>= 2", "if ok { n++ }", "m, n = f()", "if n = f(); ok {", "if (m) n++;"]
        {
            assert!(assigns(line, "n"), "{line}");
        }
        for line in
            ["n := 1", "if n == 1 {", "if n <= 1 {", "a[n] = 1", "*n = 1", "n->a = 1", "// n = 1"]
        {
            assert!(!assigns(line, "n"), "{line}");
        }
    }
}
