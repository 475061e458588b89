//! Errors that name the cause, point at the user's text and say what to try next.

use std::any::Any;
use std::fmt::Display;
use std::io;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::escape::{blotted, printable};
use crate::spelling::{Outline, fewest_edits};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Bytes of the text that the user typed.
pub type TextRange = Range<usize>;

#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Default)]
struct Details {
    status: u8,
    message: String,
    range: Option<TextRange>,
    text: Option<String>,
    origin: Option<String>,
    /// The text is one word of a longer line, so its positions must not be shown as that line's.
    is_fragment: bool,
    is_miss: bool,
    hints: Vec<String>,
}

impl Error {
    /// The system refused or failed.
    pub fn system(message: impl Display) -> Self {
        Self::with_status(1, message)
    }

    /// The request is wrong.
    pub fn request(message: impl Display) -> Self {
        Self::with_status(2, message)
    }

    pub fn with_status(status: u8, message: impl Display) -> Self {
        Self(Box::new(Details { status, message: message.to_string(), ..Details::default() }))
    }

    pub fn hint(mut self, hint: impl Display) -> Self {
        self.0.hints.push(hint.to_string());
        self
    }

    /// Suggests those of `names` that look like `wanted`, if any do.
    pub fn suggest<S: AsRef<str>>(self, wanted: &str, names: impl IntoIterator<Item = S>) -> Self {
        let near: Vec<String> =
            near_names(wanted, names).iter().map(|name| format!("`{name}`")).collect();
        if near.is_empty() {
            self
        } else {
            self.hint(format!("did you mean {}?", near.join(" or ")))
        }
    }

    /// Marks the faulty part of a text, unless a narrower part is marked already.
    pub fn at(mut self, range: TextRange) -> Self {
        self.0.range.get_or_insert(range);
        self
    }

    /// Forgets what it points at, so that it can point at the text that this came from.
    pub fn unmarked(mut self) -> Self {
        (self.0.range, self.0.text) = (None, None);
        self
    }

    /// Gives the text that the marked range belongs to.
    pub fn within(mut self, text: &str) -> Self {
        if self.0.range.is_some() {
            self.0.text.get_or_insert_with(|| text.to_owned());
        }
        self
    }

    /// Names the file that the text came from.
    pub fn in_origin(mut self, origin: impl Display) -> Self {
        self.0.origin.get_or_insert_with(|| origin.to_string());
        self
    }

    /// Names the line that the text was a word of.
    pub fn in_line(mut self, line: impl Display) -> Self {
        self.0.is_fragment = true;
        self.in_origin(line)
    }

    /// Says that a name was only not found, which is no fault in a search of several places.
    pub fn into_miss(mut self) -> Self {
        self.0.is_miss = true;
        self
    }

    pub fn is_miss(&self) -> bool {
        self.0.is_miss
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn is_of_system(&self) -> bool {
        self.0.status == 1
    }

    pub fn exit_status(&self) -> u8 {
        self.0.status
    }

    /// The whole message as a user sees it, without colour.
    pub fn to_plain_text(&self) -> String {
        anstream::adapter::strip_str(&self.render(Level::ERROR)).to_string()
    }

    /// The whole message, with colour codes for the stream to keep or strip.
    pub fn render(&self, level: Level<'_>) -> String {
        let details = &self.0;
        let marked = details.text.as_deref().zip(details.range.clone());
        let marked = marked.filter(|(text, range)| text.get(range.clone()).is_some());
        let path = details.origin.as_deref().filter(|_| marked.is_some() && !details.is_fragment);
        let title = match (&details.origin, path) {
            (Some(origin), None) => format!("{origin}: {}", details.message),
            _ => details.message.clone(),
        };
        let title = printable(&title);
        let snippet = marked.map(|(text, range)| {
            Snippet::source(blotted(text))
                .path(path.map(printable))
                .annotation(AnnotationKind::Primary.span(range))
        });
        let hints = details.hints.iter().map(|hint| Level::HELP.message(printable(hint)));
        Renderer::styled().render(&[level.primary_title(title).elements(snippet).elements(hints)])
    }
}

/// Turns a failure of the system into an error that says what was being done.
pub trait Doing<T> {
    fn doing<D: Display>(self, what: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Display + 'static> Doing<T> for Result<T, E> {
    fn doing<D: Display>(self, what: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|cause| {
            let error = Error::system(format!("can't {}: {cause}", what()));
            let advice = (&cause as &dyn Any).downcast_ref().and_then(advice_on_limits);
            advice.into_iter().fold(error, Error::hint)
        })
    }
}

pub(crate) const MORE_THREADS: &str =
    "raise the limit on tasks (`ulimit -u`, or the cgroup's pids.max) or on memory (`ulimit -v`)";

/// Advice for an error that comes from an exhausted resource, such as file descriptors.
pub(crate) fn advice_on_limits(cause: &io::Error) -> Option<&'static str> {
    Some(match cause.raw_os_error()? {
        libc::EMFILE => "raise the limit on open files with `ulimit -n`, or probe fewer sites",
        libc::ENOMEM => "free some memory, or raise its limit (`ulimit -v`, or the cgroup's)",
        libc::EAGAIN => MORE_THREADS,
        libc::ENOSPC | libc::EDQUOT => "free some space there, or write to another file system",
        libc::EFBIG => "raise the limit on a file's size with `ulimit -f`",
        _ => return None,
    })
}

/// A number with its noun: `1 hit`, `2 hits`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first three names, and how many more there are.
pub fn abridged(names: impl IntoIterator<Item = impl Display>) -> String {
    let mut names = names.into_iter();
    let shown = Vec::from_iter(names.by_ref().take(3).map(|name| name.to_string())).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A type's name in backticks, with its article: an `int`, a `uint8`.
pub fn with_article(ty: &impl Display) -> String {
    let name = ty.to_string();
    let lower = name.to_lowercase();
    let has_vowel = lower.starts_with(['a', 'e', 'i', 'o']) || lower.starts_with("uns");
    format!("{} `{name}`", if has_vowel { "an" } else { "a" })
}

/// The few names that `wanted` could be a typo of, nearest first.
pub fn near_names<S: AsRef<str>>(wanted: &str, names: impl IntoIterator<Item = S>) -> Vec<String> {
    let allowed = Outline::of(wanted).allowed_edits();
    let mut near: Vec<(usize, String)> = names
        .into_iter()
        .filter(|name| {
            name.as_ref() != wanted && name.as_ref().len().abs_diff(wanted.len()) <= allowed
        })
        .filter(|name| fewest_edits(wanted, name.as_ref()) <= allowed)
        .map(|name| (strsim::osa_distance(wanted, name.as_ref()), name))
        .filter(|(distance, _)| *distance <= allowed && *distance < wanted.len())
        .map(|(distance, name)| (distance, name.as_ref().to_owned()))
        .collect();
    near.sort();
    near.dedup();
    let nearest = near.first().map_or(0, |(distance, _)| *distance);
    near.into_iter()
        .take_while(|(distance, _)| *distance <= nearest + 1)
        .take(3)
        .map(|(_, name)| name)
        .collect()
}
