//! From records to what the user reads: decoding, the model of events and tables, and the formats.
//!
//! ```text
//! bytes ─▶ Decoder ─▶ Value ─▶ Event ─────────────────┐
//!                       ├────▶ TableBuilder ─▶ Table ─┼─▶ Printer: text, JSON, CSV, pictures, …
//!                       └────▶ printf ─▶ text ────────┤
//! a recording ─▶ report ─▶ Table, text ───────────────┘
//! ```
//!
//! Nothing here knows a back end or writes to a file: a printer appends to a buffer.

pub mod bpftrace;
mod csv;
mod decode;
#[cfg(test)]
pub(crate) mod hostile_text;
mod json;
pub mod losses;
pub mod metrics;
mod model;
mod picture;
mod pprof;
pub mod report;
mod rows;
#[cfg(test)]
mod tests;
mod text;
mod timeline;
mod value;

use std::path::Path;

pub use decode::{Decoder, ReadTable, Renderer, SentStacks};
pub(crate) use json::SCHEMA;
pub use model::{
    Event, Group, Key, Leaf, Leaves, Reason, Round, SpanLosses, Start, Summary, Table,
};
pub(crate) use model::{Figures, Row, Stacks};
use probe_common::script::Convention;
use probe_common::site_info::SiteInfo;
pub use rows::TableBuilder;
pub use text::Screen;
pub use text::width_of;
pub use value::{Gloss, Named, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    /// The text of a script.
    Bpftrace,
    Json,
    Folded,
    Flamegraph,
    Pprof,
    Timeline,
    Csv,
}

impl Format {
    /// The format that a file's suffix stands for.
    pub fn of_file(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "jsonl" | "json" | "ndjson" => Some(Self::Json),
            "folded" => Some(Self::Folded),
            "svg" => Some(Self::Flamegraph),
            "pprof" => Some(Self::Pprof),
            "gz" if Path::new(path.file_stem()?).extension()?.eq_ignore_ascii_case("pb") => {
                Some(Self::Pprof)
            }
            "trace" => Some(Self::Timeline),
            "csv" => Some(Self::Csv),
            _ => None,
        }
    }

    /// The variant of this format that a plan's convention calls for.
    pub fn under(self, convention: Convention) -> Self {
        if (self, convention) == (Self::Text, Convention::Bpftrace) { Self::Bpftrace } else { self }
    }

    /// Whether it shows stacks and their weights, and nothing else.
    pub fn draws_stacks(self) -> bool {
        matches!(self, Self::Folded | Self::Flamegraph | Self::Pprof)
    }

    /// Whether it can hold what a script prints.
    pub fn has_place_for_text(self) -> bool {
        matches!(self, Self::Text | Self::Bpftrace | Self::Json)
    }

    /// `realtime_offset` is what turns an event's time into nanoseconds since the epoch.
    pub fn printer(self, screen: Screen, realtime_offset: i64) -> Box<dyn Printer> {
        match self {
            Self::Text => {
                let clock = text::Clock::new(jiff::tz::TimeZone::system(), realtime_offset);
                Box::new(text::Text::new(screen, clock))
            }
            Self::Bpftrace => Box::new(bpftrace::BpftraceText),
            Self::Json => Box::new(json::JsonLines),
            Self::Folded => Box::new(picture::Picture::default()),
            Self::Flamegraph => Box::new(picture::Picture::flame_graph()),
            Self::Pprof => Box::new(pprof::Pprof::default()),
            Self::Timeline => Box::new(timeline::Timeline::default()),
            Self::Csv => Box::new(csv::Csv::new(realtime_offset)),
        }
    }
}

/// One output format.
pub trait Printer {
    fn start(&mut self, _out: &mut Vec<u8>, _start: &Start<'_>) {}
    /// Sites that were attached during the run, before any of their events.
    fn more_sites(&mut self, _out: &mut Vec<u8>, _sites: &[SiteInfo]) {}
    fn event(&mut self, out: &mut Vec<u8>, event: &Event<'_>);
    /// Announces that the events which follow are the spans that are open at this time.
    fn open_spans(&mut self, _out: &mut Vec<u8>, _count: u64, _time: u64) {}
    /// Changes the order of rows that come largest first, if the format has a better one.
    fn order_rows(&self, _table: &mut Table) {}
    fn tables(&mut self, out: &mut Vec<u8>, tables: &[Table], round: Round);
    /// Whether `print` shows a map without a key as 0 before anything is assigned to it.
    fn shows_unset_maps(&self) -> bool {
        false
    }
    /// Text that a script has printed.
    fn printed(&mut self, _out: &mut Vec<u8>, _text: &str) {}
    /// A recording's events, in the order to show. The groups stand for the table's rows. Only text has trees.
    fn tree(&mut self, _out: &mut Vec<u8>, _table: &Table, _groups: &[Group<'_>]) {}
    fn summary(&mut self, _out: &mut Vec<u8>, _summary: &Summary) {}
    /// Prints what had to wait for the end, and warns of what the format couldn't show.
    fn finish(&mut self, _out: &mut Vec<u8>) -> Option<String> {
        None
    }
}

fn push_number(out: &mut Vec<u8>, number: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}
