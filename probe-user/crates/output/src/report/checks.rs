//! Holds a request against what the recordings turn out to have.

use std::collections::BTreeSet;

use probe_host::error::{Error, Result};

use super::Report;
use super::fields::{CONTEXT, Fields, HOST};
use crate::Format;

impl Report<'_> {
    pub(super) fn shows_events(&self) -> bool {
        let has_tables = self.key_names.is_some() || !self.books.skipped_tables.is_empty();
        self.value_names.is_some() || !(has_tables || self.has_printed_text)
    }

    fn fields(&self) -> Fields<'_> {
        let mut names: BTreeSet<&str> = self.key_names.iter().flatten().map(|it| &**it).collect();
        if self.shows_events() {
            let of_values = self.value_names.iter().flatten().chain(self.shapes.names());
            names.extend(of_values.map(|it| &**it).chain(CONTEXT));
        }
        let holder = if self.shows_events() { "event" } else { "table's key" };
        Fields { names, shapes: &self.shapes, holder, recordings: self.name }
    }

    pub(super) fn check_formulas(&self) -> Result<()> {
        let mut fields = self.fields();
        fields.names.insert(HOST);
        self.request.formulas().try_for_each(|formula| formula.check(&fields))
    }

    /// Its header is written before the first row, and so fits only one of the two.
    pub(super) fn refuse_mixed_csv(&self) -> Result<()> {
        let is_listing = self.request.format == Format::Csv && self.request.lists_events();
        if is_listing && self.value_names.is_some() && self.key_names.is_some() {
            return Err(Error::request(format!(
                "one CSV can't hold both the events and the tables of {}",
                self.name
            ))
            .hint("report them one by one, or make tables of the events too, as with --count"));
        }
        Ok(())
    }

    pub(super) fn check_request(&self) -> Result<()> {
        let request = self.request;
        let needs_events = request.format == Format::Timeline
            || request.events
            || request.inputs().next().is_some();
        if needs_events && !self.shows_events() {
            return Err(Error::request(format!("{} has tables or text, and no events", self.name))
                .hint("record it without table options, or save a report with --events")
                .hint("--if, --by and --count work on tables too"));
        }
        self.refuse_mixed_csv()?;
        self.check_formulas()?;
        let mut fields = self.fields();
        if !request.keys.is_empty() || !self.event_totals.is_empty() {
            let by = request.keys.iter().map(|(name, _)| name.as_str());
            fields.names = by.chain(self.is_by_probe.then_some("probe")).collect();
            if let Some(field) = request.sort.iter().find(|field| !fields.has_name(field)) {
                return Err(Error::request(format!(
                    "--sort orders a table by its key, which has no `{field}`"
                ))
                .suggest(field, &fields.names)
                .hint(format!("add --by {field}")));
            }
        }
        let unknown = request.sort.iter().find(|field| !fields.has_name(field));
        unknown.map_or(Ok(()), |field| Err(fields.lacks(field)))
    }
}
