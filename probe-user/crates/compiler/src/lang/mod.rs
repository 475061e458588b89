//! What users type: probe points, and the expression language that `attach` and scripts share.
//! Parsing needs no debug info and no kernel.

pub(crate) mod aliases;
pub mod ast;
pub mod counters;
pub mod glob;
pub(crate) mod lexer;
pub(crate) mod limits;
pub(crate) mod literal;
pub mod parser;
mod perf_syntax;
pub mod point;
pub mod probe_list;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod text_file;

use probe_common::arch::Arch;
use probe_host::error::{Error, Result};

use self::limits::MAX_TEXT_LEN;

/// Which front end an expression was written for. That sets its sigils and its integer rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// `$` marks a value of the context and `%` a register. Values convert as they do in C.
    Attach,
    /// `$` marks a variable and `@` a map, and blocks hold statements. As in bpftrace, arithmetic
    /// is done in 64 bits.
    Script,
}

/// Whether a name of `attach` stands for several variables at once.
pub fn is_variable_group(name: &str) -> bool {
    matches!(name, "$params" | "$vars")
}

/// The error for a part of bpftrace's language that is left out.
pub(crate) fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::request(format!("bprobe doesn't support {what}"))
}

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

pub(crate) fn unknown_register(arch: Arch, name: &str) -> Error {
    let known = Vec::from_iter(arch.registers().map(|known| known.to_string()));
    Error::request(format!("there is no register `%{}`", excerpt(name)))
        .suggest(&format!("%{name}"), &known)
        .hint(format!("the registers are {}", known.join(" ")))
}
