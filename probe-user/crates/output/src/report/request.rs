//! What a report is asked for.

use probe_common::aggregate::Kind;
use probe_host::error::Result;

use super::fields::Fields;
use crate::{Format, Value};

/// So many groups take a few hundred megabytes.
pub const DEFAULT_MAX_KEYS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Asc,
    Desc,
}

/// The value that an event or a row has under a name, or for an expression as it was traced.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<Value<'static>>;

/// An expression over recorded values. The caller supplies it, since this crate has no parser.
pub trait Formula {
    fn text(&self) -> &str;
    /// Refuses an expression that needs more than these fields.
    fn check(&self, fields: &Fields<'_>) -> Result<()>;
    fn value(&self, lookup: Lookup<'_>) -> Value<'static>;
}

/// A table to make of the events.
pub struct TableRequest {
    pub name: String,
    pub kind: Kind,
    pub input: Option<Box<dyn Formula>>,
}

#[derive(Default)]
pub struct Request {
    pub sort: Vec<String>,
    /// Where it is given, `top` counts from its start. Otherwise `top` keeps the largest groups.
    pub order: Option<Order>,
    pub top: Option<usize>,
    pub format: Format,
    /// Shows each event, in place of groups.
    pub events: bool,
    /// Its value is a `Bool`, or absent.
    pub filter: Option<Box<dyn Formula>>,
    pub tables: Vec<TableRequest>,
    /// The parts of the tables' keys, with their names.
    pub keys: Vec<(String, Box<dyn Formula>)>,
    /// Recorded tables show only their counts.
    pub counts_rows: bool,
    /// It goes to a file, which a later report may read.
    pub is_saved: bool,
    /// The events' stacks are part of the key.
    pub by_stack: bool,
    /// Where several probes were recorded, the key starts with the probe.
    pub times_calls: bool,
    pub max_keys: Option<usize>,
}

impl Request {
    pub(super) fn lists_events(&self) -> bool {
        let has_groups = !self.sort.is_empty() || self.top.is_some() || !self.tables.is_empty();
        self.events
            || self.format == Format::Timeline
            || (self.format == Format::Csv && !has_groups)
    }

    /// Whether the output has a start and a summary, which say where it is from and what was lost.
    pub(super) fn makes_recording(&self) -> bool {
        self.lists_events() || (self.is_saved && self.format == Format::Json)
    }

    pub(super) fn max_keys(&self) -> usize {
        self.max_keys.unwrap_or(DEFAULT_MAX_KEYS)
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = &dyn Formula> {
        self.tables.iter().filter_map(|table| table.input.as_deref())
    }

    pub(super) fn formulas(&self) -> impl Iterator<Item = &dyn Formula> {
        let keys = self.keys.iter().map(|(_, formula)| formula);
        let inputs = self.tables.iter().flat_map(|table| &table.input);
        self.filter.iter().chain(keys).chain(inputs).map(|formula| &**formula)
    }

    pub(super) fn key(&self, lookup: Lookup<'_>) -> Vec<Value<'static>> {
        self.keys.iter().map(|(_, formula)| formula.value(lookup)).collect()
    }

    /// `None` if the filter has no value.
    pub(super) fn admits(&self, lookup: Lookup<'_>) -> Option<bool> {
        self.filter.as_ref().map_or(Some(true), |it| Some(it.value(lookup).number()? != 0))
    }
}
