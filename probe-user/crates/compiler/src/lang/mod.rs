//! What users type: probe points and C expressions. Parsing needs no debug info and no kernel.

pub(crate) mod aliases;
pub mod ast;
pub mod glob;
pub(crate) mod lexer;
pub mod literal;
pub(crate) mod operators;
pub mod parser;
mod perf_syntax;
pub mod point;
pub mod probe_list;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod text_file;
pub(crate) mod type_words;

use probe_host::error::{Error, Result};

/// Of one point or one expression.
pub(crate) const MAX_TEXT_LEN: usize = 16 << 10;

/// Refuses a text that is blank, or far longer than anyone writes.
fn check_length(text: &str, what: &str) -> Result<()> {
    if text.trim().is_empty() {
        return Err(Error::request(format!("the {what} is empty"))
            .hint("a shell expands `$name` unless it is in single quotes"));
    }
    if text.len() > MAX_TEXT_LEN {
        let (start, len) = (excerpt(text), text.len());
        let message =
            format!("the {what} `{start}` is {len} bytes long; the limit is {MAX_TEXT_LEN}");
        return Err(Error::request(message));
    }
    Ok(())
}

/// As much of a text as suits a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
