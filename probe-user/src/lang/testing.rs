//! What the tests of the parsers share.

use annotate_snippets::Level;

use crate::error::{Error, Result};

/// An error as a user sees it, without colour.
pub(crate) fn rendered(error: &Error) -> String {
    anstream::adapter::strip_str(&error.render(Level::ERROR)).to_string()
}

/// A line for each text, with what `read` makes of it, or with the error and its hints.
pub(crate) fn table(texts: &[&str], read: impl Fn(&str) -> Result<String>) -> String {
    let refusal = |error: Error| {
        let shown = rendered(&error);
        let hints = shown.lines().filter_map(|line| line.split_once("= help: "));
        hints.fold(format!("! {}", error.message()), |all, (_, hint)| format!("{all} | {hint}"))
    };
    texts
        .iter()
        .map(|text| format!("{text}  =>  {}\n", read(text).unwrap_or_else(refusal)))
        .collect()
}
