//! What bprobe says on stderr, beside its data.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use annotate_snippets::Level;
use anstyle::{AnsiColor, Style};

use crate::error::Error;
use crate::escape::printable;
use crate::progress;

/// A note or a warning as data, from code that doesn't decide where or whether it is shown.
#[derive(Debug)]
pub enum Notice {
    Note(String),
    Warning(String),
    /// An error that only left something out.
    Skipped(Error),
}

/// Takes each notice as it comes up, so that one of a slow step is seen before the step ends.
#[derive(Clone, Copy)]
pub struct NoticeSink(pub fn(Notice));

impl NoticeSink {
    pub fn note(self, message: impl Into<String>) {
        self.0(Notice::Note(message.into()));
    }

    pub fn warn(self, message: impl Into<String>) {
        self.0(Notice::Warning(message.into()));
    }

    pub fn skipped(self, error: Error) {
        self.0(Notice::Skipped(error));
    }
}

/// It drops repeats, since a request may be compiled twice.
pub const TO_STDERR: NoticeSink = NoticeSink(|notice| match notice {
    Notice::Note(message) if is_new(&message) => note(message),
    Notice::Note(_) => {}
    Notice::Warning(message) => warn_once(message),
    Notice::Skipped(error) => warn_about(&error),
});

static SHOWS_NOTES: AtomicBool = AtomicBool::new(true);
static SHOWS_WARNINGS: AtomicBool = AtomicBool::new(true);

/// Chooses what is said from now on. Errors always are.
pub fn show(notes: bool, warnings: bool) {
    SHOWS_NOTES.store(notes, Relaxed);
    SHOWS_WARNINGS.store(warnings, Relaxed);
}

pub fn note(message: impl Display) {
    if SHOWS_NOTES.load(Relaxed) {
        labelled(AnsiColor::Cyan, "note", message);
    }
}

pub fn warn(message: impl Display) {
    if SHOWS_WARNINGS.load(Relaxed) {
        labelled(AnsiColor::Yellow, "warning", message);
    }
}

/// A note without a label, such as the one that says that tracing has begun.
pub fn status(message: impl Display) {
    if SHOWS_NOTES.load(Relaxed) {
        plain(message);
    }
}

pub fn warn_once(message: String) {
    if is_new(&message) {
        warn(message);
    }
}

fn is_new(message: &str) -> bool {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    SAID.lock().is_ok_and(|mut said| said.insert(message.to_owned()))
}

pub fn warn_about(error: &Error) {
    if SHOWS_WARNINGS.load(Relaxed) {
        say(error.render(Level::WARNING));
    }
}

pub fn fail(error: &Error) {
    say(error.render(Level::ERROR));
}

/// A line without a label.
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
