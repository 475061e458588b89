//! Where DWARF describes a variable's old value after the source has assigned a new one, or the new
//! one too early.
//!
//! Optimisers do that when they move the computing of the new value, and gcc does it for a
//! parameter whose address is taken. Only the source shows the assignment.

use std::ops::Range;

use probe_binary::debuginfo::dwarf::{Description, Language, LineRow, Scope, Variable};
use probe_binary::types::Kind;

use super::stack_slots::StackSlots;
use crate::lang::lexer::is_word;
use crate::places::{CodeSpot, SourceLines, Targets};

/// The source of a variable's function, from the line after the variable's declaration on.
pub(super) struct Assignments<'a> {
    code: &'a CodeSpot,
    scope: Scope,
    variable: &'a Variable,
    file: &'static str,
    source: SourceLines,
    lines: Range<u32>,
}

impl<'a> Assignments<'a> {
    pub(super) fn of(
        code: &'a CodeSpot,
        scope: Scope,
        variable: &'a Variable,
        targets: &Targets,
    ) -> Option<Self> {
        let (file, _) = scope.instance().declared_at()?;
        let source = code.source(targets)?;
        let mut own = Self { code, scope, variable, file, source, lines: 0..0 };
        let last = own.rows().map(|row| row.line).max()?;
        own.lines = variable.die.declared_line()?.saturating_add(1)..last.saturating_add(1);
        Some(own)
    }

    /// At an entry: whether the description may be that of a later value.
    pub(super) fn is_premature(&self, description: &Description) -> bool {
        description.is_computed() && self.last(self.lines.end, assigns).is_some()
    }

    /// At a line: whether the description may be that of an earlier value.
    pub(super) fn is_outdated(&self, description: &Description, slots: &StackSlots<'_>) -> bool {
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
        description.is_entry_value()
            || !rows.any(|row| unit.position_of(row) < settled)
            || (unit.language != Language::Go && self.has_yet_to_finish(assigned, slots))
    }

    /// Whether the straight code from the site on has an instruction of an earlier line. A scheduler
    /// mixes the instructions of neighbouring lines.
    fn has_yet_to_finish(&self, line: u32, slots: &StackSlots<'_>) -> bool {
        let unit = self.scope.unit();
        let is_of_line = |row: &LineRow| row.line == line && unit.file_of(row) == Some(self.file);
        slots.straight_code_after().any(|one| unit.row_at(one.address).is_some_and(is_of_line))
    }

    /// The rows of the line table that are in this copy of the function, and in its file.
    fn rows(&self) -> impl Iterator<Item = &'static LineRow> {
        self.scope.rows().filter(|row| {
            self.scope.instance().touches(row.address)
                && self.scope.unit().file_of(row) == Some(self.file)
        })
    }

    /// The last line before `end` that does something to the variable.
    fn last(&self, end: u32, does: fn(&Mention<'_>) -> bool) -> Option<u32> {
        let name = self.variable.name;
        let is_pointer = matches!(self.variable.die.type_of().kind(), Kind::Pointer(_));
        let end = end.min(self.lines.end).min(self.source.len() as u32 + 1);
        (self.lines.start..end).rfind(|number| {
            mentions(&self.source[*number as usize - 1], name, is_pointer).any(|it| does(&it))
        })
    }
}

/// The code on either side of a variable's name, and of the members that follow it.
struct Mention<'a> {
    before: &'a str,
    after: &'a str,
}

/// A member of a pointer, which Go and Rust also write with a dot, is no part of the variable.
fn mentions<'a>(
    line: &'a str,
    name: &'a str,
    is_pointer: bool,
) -> impl Iterator<Item = Mention<'a>> {
    let code = line.split("//").next().unwrap_or_default();
    code.match_indices(name).filter_map(move |(at, _)| {
        let (before, after) = (&code[..at], &code[at + name.len()..]);
        let is_own =
            !before.ends_with(is_word) && !before.ends_with('.') && !before.ends_with("->");
        let is_through = after.starts_with("->") || (is_pointer && after.starts_with(['.', '[']));
        (is_own && !after.starts_with(is_word) && !is_through).then(|| Mention {
            before: before.trim_end(),
            after: after.trim_start_matches(|c| c == '.' || is_word(c)).trim_start(),
        })
    })
}

fn takes_address(mention: &Mention<'_>) -> bool {
    mention.before.ends_with('&') && !mention.before.ends_with("&&")
}

/// It knows `x = …`, `x += …`, `++x`, `x--` and Go's `x, err = …`.
fn assigns(&Mention { before, after }: &Mention<'_>) -> bool {
    let is_step = ["++", "--"].iter().any(|step| before.ends_with(step) || after.starts_with(step));
    let operator = match after.starts_with(',') {
        true => after.trim_start_matches(|c| is_word(c) || ", .".contains(c)),
        false => (after.strip_prefix("<<").or(after.strip_prefix(">>")))
            .unwrap_or(after.trim_start_matches(['+', '-', '*', '/', '%', '&', '|', '^'])),
    };
    is_step || (operator.starts_with('=') && !operator.starts_with("==") && !before.ends_with('*'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(line: &str, is_pointer: bool) -> bool {
        mentions(line, "n", is_pointer).any(|it| assigns(&it))
    }

    #[test]
    fn assignments_are_told_from_other_uses() {
        let changing =
            "n = 1 | n >>= 2 | ++n; | else n = 1; | a = n = 0; | x = *n++; | n, m = f() | n.a = 1";
        for line in changing.split(" | ") {
            assert!(changes(line, false), "{line}");
        }
        let reading = "n := 1 | n == 1 | n <= 1 | a[n] = 1 | *n = 1 | n->a = 1 | a.n = 1 | len = n | // n = 1";
        for line in reading.split(" | ") {
            assert!(!changes(line, false), "{line}");
        }
        assert!(!changes("n.count++", true));
    }
}
