//! Whether a negative number is a negated errno.
//!
//! In the kernel it is, by convention. A program has no such rule: libc returns -1 and sets `errno`,
//! and a comparison returns any negative number. So there the function's source must show that it
//! follows the kernel's way, by `-ENOENT`, `-errno` or the like.

use probe_common::record::Style;
use probe_host::constants::{constant, errno_name};

use crate::lang::lexer::is_word;
use crate::values::Lowerer;
use crate::values::errno::LAST_NAMED_ERRNO;

impl Lowerer<'_> {
    /// How to show a signed result, or a variable with a name such as `err`.
    pub(super) fn error_code_style(&self) -> Style {
        let Some(code) = self.code().filter(|code| code.binary.is_user()) else {
            return Style::Errno;
        };
        let Some((_, line)) = code.scope.and_then(|scope| scope.instance().declared_at()) else {
            return Style::Decimal;
        };
        style_of(function_at(&code.source(self.around.targets).unwrap_or_default(), line))
    }
}

/// From a declaration to the closing brace that is indented no deeper.
fn function_at(lines: &[String], declared: u32) -> &[String] {
    let rest = lines.get((declared as usize).saturating_sub(1)..).unwrap_or_default();
    let indent = |line: &String| line.len() - line.trim_start().len();
    let depth = rest.first().map_or(0, indent);
    let last = rest.iter().position(|line| indent(line) <= depth && line.contains('}'));
    last.map_or(&[], |last| &rest[..=last])
}

fn style_of(function: &[String]) -> Style {
    let after_minus = function.iter().flat_map(|line| line.split('-').skip(1));
    let words = after_minus.filter_map(|it| it.split(|c| !is_word(c)).next());
    let is_errno =
        |word: &&str| *word == "errno" || constant(word).and_then(errno_name) == Some(word);
    let negated: Vec<&str> = words.filter(is_errno).collect();
    if negated.is_empty() {
        Style::Decimal
    } else if negated.contains(&"EPERM") {
        Style::Errno
    } else {
        // Even here, -1 is more likely a plain failure than EPERM.
        let named = |number: i64| Some(((-number).cast_unsigned(), errno_name(number)?.to_owned()));
        Style::Named((2..=LAST_NAMED_ERRNO).filter_map(named).collect())
    }
}
