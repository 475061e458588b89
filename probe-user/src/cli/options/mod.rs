//! The options that several commands share, and their way into the plain data of the other crates.

mod metrics;
mod paths;
mod request;
mod scope;
mod session;
mod spans;
mod tables;
mod target;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use probe_output::Format;
pub(super) use request::{RequestArgs, UnwindArgs};
pub(super) use scope::ScopeArgs;
pub(super) use session::{OutputArgs, SessionArgs};
pub(super) use tables::TableArgs;
pub(super) use target::TargetArgs;

/// The words that an option takes, each with its help and its meaning.
pub(super) type Choices<T> = &'static [(&'static str, &'static str, T)];

pub(super) const FORMATS: Choices<Format> = &[
    ("text", "Lines and tables for people", Format::Text),
    ("json", "One JSON object a line", Format::Json),
    ("folded", "One line a stack, as flame graph tools read them", Format::Folded),
    ("flamegraph", "An interactive SVG flame graph", Format::Flamegraph),
    ("pprof", "Stacks as a profile for `go tool pprof`", Format::Pprof),
    ("timeline", "Calls, spans and events in the Trace Event Format of Perfetto", Format::Timeline),
    ("csv", "A row for each event or each row of a table", Format::Csv),
];

pub(super) fn one_of<T: Copy + Send + Sync>(
    choices: Choices<T>,
) -> impl TypedValueParser<Value = T> {
    let words = choices.iter().map(|(word, help, _)| match *help {
        "" => PossibleValue::new(word),
        help => PossibleValue::new(word).help(help),
    });
    PossibleValuesParser::new(words).try_map(|word| {
        let choice = choices.iter().find(|(own, ..)| *own == word);
        choice.map(|(.., value)| *value).ok_or("it is none of the choices")
    })
}
