//! Where the DWARF of a Go function points at a copy of a variable that is out of date.

use super::source_text::lines_of;
use crate::debuginfo::dwarf::{Scope, Variable};
use crate::places::CodeSpot;

/// A variable that escapes to the heap is described as a pointer to it, named `&x`.
pub(super) fn escaped_name(variable: &Variable) -> Option<&'static str> {
    variable.name.strip_prefix('&')
}

/// The optimiser may put off computing a variable's new value, and go on describing the old one.
/// Only the source shows the assignment. A place is trusted if it was taken after that line ran.
pub(super) fn is_outdated(code: &CodeSpot, scope: Scope, variable: &Variable) -> bool {
    let check = || {
        let since = variable.die.placed_since(code.position)?;
        let (file, line) = (code.file?, code.line?);
        let lines = lines_of(file);
        let is_assignment = |number: &u32| {
            lines.get(*number as usize - 1).is_some_and(|text| assigns(text, variable.name))
        };
        let assigned =
            (variable.die.declared_line()?.saturating_add(1)..line).rfind(is_assignment)?;
        let unit = scope.unit();
        let mut rows = scope.rows().filter(|row| row.line == assigned);
        Some(!rows.any(|row| row.address < since && unit.file_of(row) == Some(file)))
    };
    check() == Some(true)
}

/// Whether a line has a statement such as `x = …`, `x += …`, `x.y++` or `x, err = …`.
fn assigns(line: &str, name: &str) -> bool {
    let code = line.split("//").next().unwrap_or_default();
    code.split([';', '{']).any(|statement| {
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
            words.next() == Some(name) && !target.contains('[') && !target.trim().starts_with('*')
        };
        targets.is_some_and(|targets| targets.split(',').any(variable))
    })
}

#[cfg(test)]
mod tests {
    use super::assigns;

    #[test]
    fn assignments_are_told_from_other_uses() {
        for line in ["n = 1", "\tn >>= 2", "if ok { n++ }", "m, n = f()", "if n = f(); ok {"] {
            assert!(assigns(line, "n"), "{line}");
        }
        for line in ["n := 1", "if n == 1 {", "if n <= 1 {", "a[n] = 1", "*n = 1", "// n = 1"] {
            assert!(!assigns(line, "n"), "{line}");
        }
    }
}
