//! What bprobe says on stderr, beside its data.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;

use annotate_snippets::Level;
use anstyle::{AnsiColor, Style};

use crate::error::Error;
use crate::escape::printable;
use crate::progress;

pub fn note(message: impl Display) {
    labelled(AnsiColor::Cyan, "note", message);
}

pub fn warn(message: impl Display) {
    labelled(AnsiColor::Yellow, "warning", message);
}

pub fn warn_once(message: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().is_ok_and(|mut said| said.insert(message.clone())) {
        warn(message);
    }
}

pub fn warn_about(error: &Error) {
    say(error.render(Level::WARNING));
}

pub fn fail(error: &Error) {
    say(error.render(Level::ERROR));
}

/// A line without a label, such as the one that says that tracing has begun.
pub fn plain(message: impl Display) {
    say(printable(&message.to_string()));
}

fn labelled(color: AnsiColor, label: &str, message: impl Display) {
    let style = Style::new().fg_color(Some(color.into())).bold();
    say(format_args!("{style}{label}{style:#}: {}", printable(&message.to_string())));
}

fn say(line: impl Display) {
    // With stderr gone there is nobody left to tell.
    let _ = progress::aside(|| anstream::stderr().write_all(format!("{line}\n").as_bytes()));
}
