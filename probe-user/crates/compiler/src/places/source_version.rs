//! Telling whether a source file is the version that a binary was built from.

use std::collections::BTreeSet;

use md5::{Digest, Md5};

use super::Statement;
use crate::lang::lexer::is_word;

/// How many functions' declarations are looked for. A change moves all that follow it.
const MOST_DECLARATIONS: usize = 16;

/// What shows that the file is another version, if anything does.
pub(super) fn mismatch(
    bytes: &[u8],
    lines: &[String],
    statements: &[&Statement],
) -> Option<String> {
    if let Some(wanted) = statements.first()?.source_checksum() {
        // A checkout on Windows has the same lines with other ends.
        let with_ends = |end: &str| lines.iter().flat_map(|line| [line, end]).collect::<String>();
        let is_wanted = |text: &[u8]| Md5::digest(text)[..] == wanted;
        let is_same = is_wanted(bytes)
            || ["\n", "\r\n"].iter().any(|end| is_wanted(with_ends(end).as_bytes()));
        return (!is_same).then(|| "its checksum differs".to_owned());
    }
    let declarations: BTreeSet<_> = statements
        .iter()
        .filter_map(|it| it.declaration())
        .map(|(name, line)| (line, name))
        .collect();
    let mut last = declarations.into_iter().rev().take(MOST_DECLARATIONS);
    last.find_map(|(line, name)| {
        let now = moved_to(lines, name, line)?;
        Some(format!("`{name}` was at line {line}, and is at line {now} in it"))
    })
}

/// The line that defines a function, if that is not the one that the debug info names. A macro can
/// make a function without spelling its name, so a line that lacks the name proves nothing alone.
fn moved_to(lines: &[String], name: &str, declared: u32) -> Option<usize> {
    // Go's names start with their package, and a generic one ends in its arguments.
    let name = name.split(['<', '[']).next()?.rsplit('.').next()?;
    let names_it = |line: &str| line.split(|c| !is_word(c)).any(|word| word == name);
    let there =
        (declared as usize).checked_sub(1).and_then(|at| lines.get(at)).map_or("", |it| it.trim());
    let first_word = there.split(|c| !is_word(c)).next().unwrap_or_default();
    let may_be_macro = there.starts_with("#[")
        || there.contains("!(")
        || there.contains("! {")
        || (!first_word.is_empty() && !first_word.contains(char::is_lowercase));
    let defines_it = |line: &String| {
        let is_outermost = line.starts_with(is_word) || line.contains(&format!("fn {name}"));
        is_outermost
            && line.contains(&format!("{name}("))
            && names_it(line)
            && !line.trim_end().ends_with(';')
    };
    let now = (!names_it(there) && !may_be_macro).then(|| lines.iter().position(defines_it))??;
    // Go gives only the line of the first instruction, which without a prologue is in the body.
    let is_in_go_body = lines[now].starts_with("func ")
        && (lines.get(now..declared as usize))
            .is_some_and(|body| !body.is_empty() && !body.iter().any(|it| it.starts_with('}')));
    (!is_in_go_body).then_some(now + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_definition_elsewhere_shows_a_move() {
        let source = "int add(int);\nGETTER(width)\n\nint add(int n) {\n  return get_width(n);\n}";
        let lines: Vec<String> = source.lines().map(String::from).collect();
        assert_eq!(moved_to(&lines, "add", 4), None);
        assert_eq!(moved_to(&lines, "add", 3), Some(4));
        assert_eq!(moved_to(&lines, "main.add", 99), Some(4));
        assert_eq!(moved_to(&lines, "get_width", 2), None);
    }
}
