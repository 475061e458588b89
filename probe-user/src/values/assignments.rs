//! Where DWARF goes on describing a variable's old value after the source has assigned a new one.
//!
//! Go's optimiser does that when it puts off computing the new value. gcc does it for a parameter
//! whose address is taken. Only the source shows the assignment.

use super::source_text::lines_of;
use crate::debuginfo::dwarf::{Language, Scope, Variable};
use crate::places::CodeSpot;

/// Whether the variable's place at the site was taken before the last line that may change it.
pub(super) fn is_outdated(code: &CodeSpot, scope: Scope, variable: &Variable) -> bool {
    let check = || {
        let since = variable.die.placed_since(code.position)?;
        let (file, line, unit) = (code.file?, code.line?, scope.unit());
        let (lines, is_go) = (lines_of(file), unit.language == Language::Go);
        let may_change = |number: &u32| {
            lines.get(*number as usize - 1).is_some_and(|text| {
                assigns(text, variable.name) || (!is_go && takes_address(text, variable.name))
            })
        };
        let changed = (variable.die.declared_line()?.saturating_add(1)..line).rfind(may_change)?;
        let rows = scope.rows().filter(|row| scope.instance().touches(row.address));
        let mut rows = rows.filter(|row| row.line == changed && unit.file_of(row) == Some(file));
        Some(!rows.any(|row| unit.position_of(row) < since))
    };
    check() == Some(true)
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
