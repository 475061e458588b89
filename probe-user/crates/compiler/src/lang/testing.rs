//! What the tests of the parsers share.

use probe_host::error::{Error, Result};

/// A line for each text, with what `read` makes of it, or with the error and its hints.
pub fn table(texts: &[&str], read: impl Fn(&str) -> Result<String>) -> String {
    let refusal = |error: Error| {
        let shown = error.to_plain_text();
        let hints = shown.lines().filter_map(|line| line.split_once("= help: "));
        hints.fold(format!("! {}", error.message()), |all, (_, hint)| format!("{all} | {hint}"))
    };
    texts
        .iter()
        .map(|text| format!("{text}  =>  {}\n", read(text).unwrap_or_else(refusal)))
        .collect()
}
