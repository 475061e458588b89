//! Reports: recordings, read once from start to end, as a tree, as tables, or in another format.
//!
//! ```text
//! lines ─▶ sources ─▶ --if ─┬─ events ─▶ groups, totals, or restore ─┬─▶ Printer
//!                           └─ tables ─▶ totals, or as they come ────┘
//! ```

mod books;
mod checks;
mod events;
mod fields;
mod groups;
mod lines;
mod opening;
mod order;
mod records;
mod remarks;
mod request;
mod restore;
mod rounds;
mod sources;
mod tables;
#[cfg(test)]
mod tests;
mod totals;
mod values;

use std::collections::BTreeSet;

use books::Books;
pub use fields::Fields;
use groups::{Detail, Groups};
use probe_host::error::{Error, Result, abridged};
use records::Record;
pub use request::{DEFAULT_MAX_KEYS, Formula, Lookup, Order, Request, TableRequest};
use restore::Restorer;
pub use sources::Input;
use sources::{Origin, Sources};
use totals::Total;
use values::Shapes;

use crate::{Format, Printer, Screen, Table, losses};

/// Each field of `--sort` is a level of the tree, which is drawn recursively.
const MAX_SORT_FIELDS: usize = 64;

/// Where a report goes.
pub trait Destination {
    fn screen(&self) -> Screen;
    /// Returns `false` once the reader has closed the pipe.
    fn write(&mut self, bytes: &[u8]) -> Result<bool>;
}

/// Writes the report of the recordings, and returns the warnings about them.
pub fn report(
    inputs: Vec<Input<'_>>,
    request: &Request,
    destination: &mut dyn Destination,
) -> Result<Vec<String>> {
    if request.sort.len() > MAX_SORT_FIELDS {
        return Err(Error::request(format!("--sort has more than {MAX_SORT_FIELDS} fields")));
    }
    let name = abridged(inputs.iter().map(|input| input.name));
    let mut report = Report::new(&name, inputs.len() > 1, request, destination);
    let mut sources = Sources::new(inputs);
    while let Some((record, origin)) = sources.next_record()? {
        report.take(record, origin)?;
        if !report.has_reader {
            return Ok(Vec::new());
        }
    }
    let warnings = report.finish(sources.has_cut_recording())?;
    Ok(sources.warnings().chain(warnings).collect())
}

struct Report<'a> {
    name: &'a str,
    has_several_inputs: bool,
    request: &'a Request,
    destination: &'a mut dyn Destination,
    has_reader: bool,
    printer: Box<dyn Printer>,
    /// What is printed and not yet written.
    out: Vec<u8>,
    /// The `start` records, until the first record of another type.
    starts: Option<Vec<records::Start>>,
    /// What turns the times that the printer gets into the time since the epoch.
    realtime_offset: i64,
    /// Whether events show their host. A recording of one machine has it in its `start`.
    shows_hosts: bool,
    shapes: Shapes,
    restorer: Restorer,
    books: Books,

    /// The names of the events' values; `None` until there is an event.
    value_names: Option<BTreeSet<String>>,
    admitted_events: u64,
    groups: Groups,
    event_totals: Vec<Total>,
    is_by_probe: bool,

    /// The names in the recorded tables' keys; `None` until there is a table.
    key_names: Option<BTreeSet<String>>,
    table_totals: Vec<Total>,
    /// The tables of one interval, which are printed together, and its end.
    round: (Vec<Table>, Option<u64>),

    has_rows: bool,
    has_stacks: bool,
    has_printed_text: bool,
}

impl<'a> Report<'a> {
    fn new(
        name: &'a str,
        has_several_inputs: bool,
        request: &'a Request,
        destination: &'a mut dyn Destination,
    ) -> Self {
        let detail = match request.format {
            Format::Text => Detail::Leaves,
            format if format.draws_stacks() => Detail::Stacks,
            _ => Detail::None,
        };
        let mut fields = request.sort.clone();
        if fields.is_empty() && detail != Detail::Stacks {
            fields = vec!["$probe".to_owned(), "$comm".to_owned()];
        }
        Self {
            name,
            has_several_inputs,
            request,
            printer: request.format.printer(destination.screen(), 0),
            destination,
            has_reader: true,
            out: Vec::new(),
            starts: Some(Vec::new()),
            realtime_offset: 0,
            shows_hosts: has_several_inputs,
            shapes: Shapes::default(),
            restorer: Restorer::default(),
            books: Books::default(),
            value_names: None,
            admitted_events: 0,
            groups: Groups::new(fields, detail, request.max_keys()),
            event_totals: Vec::new(),
            is_by_probe: false,
            key_names: None,
            table_totals: Vec::new(),
            round: Default::default(),
            has_rows: false,
            has_stacks: false,
            has_printed_text: false,
        }
    }

    fn take(&mut self, record: Record, origin: &Origin) -> Result<()> {
        if !matches!(record, Record::Start(_)) {
            self.begin()?;
        }
        match record {
            Record::Start(start) => match &mut self.starts {
                Some(starts) => starts.push(start),
                None => {
                    self.shows_hosts = true;
                    self.print_round()?;
                    self.add_sites(start.sites);
                }
            },
            Record::Sites(more) => self.add_sites(more.sites),
            Record::Event(event) => self.add_event(*event, origin)?,
            Record::Aggregate(aggregate) => self.add_table(aggregate, origin)?,
            Record::Print(print) => {
                self.print_round()?;
                self.has_printed_text = true;
                self.printer.printed(&mut self.out, &print.text);
                self.flush()?;
            }
            Record::Summary(summary) => self.books.add_summary(summary),
        }
        Ok(())
    }

    /// What puts the times of a recording on the printer's clock.
    fn clock(&self, origin: &Origin) -> impl Fn(u64) -> u64 + use<> {
        let shift = origin.realtime_offset.saturating_sub(self.realtime_offset);
        move |time| time.saturating_add_signed(shift)
    }

    fn finish(mut self, is_cut: bool) -> Result<Vec<String>> {
        self.begin()?;
        self.print_round()?;
        self.check_request()?;
        let has_hits = self.has_rows || self.admitted_events > 0;
        let needs_stacks = self.request.format.draws_stacks() || self.request.by_stack;
        if needs_stacks && has_hits && !self.has_stacks {
            return Err(Error::request(format!("{} has no stacks to draw", self.name))
                .hint("record it with --stack"));
        }
        if self.shows_events() && self.value_names.is_none() {
            self.begin_totals();
        }
        let mut warnings = Vec::from_iter(self.books.warnings());
        let of_events = self.event_totals.drain(..).map(|it| (it, Some(self.books.total.lost)));
        for (total, lost) in of_events.chain(self.table_totals.drain(..).map(|it| (it, None))) {
            let (table, more) = total.finish();
            self.round.0.push(Table { lost: lost.unwrap_or(table.lost), ..table });
            warnings.extend(more);
        }
        let request = self.request;
        if self.shows_events() && request.tables.is_empty() && !request.lists_events() {
            warnings.extend(losses::of_table("count", self.groups.dropped, 0, false));
            self.print_groups()?;
        }
        self.print_round()?;
        if request.makes_recording() && !is_cut {
            let summary =
                self.books.summary(request.lists_events().then_some(self.admitted_events));
            summary.iter().for_each(|summary| self.printer.summary(&mut self.out, summary));
        }
        if request.format.draws_stacks() && !has_hits {
            let filter = if request.filter.is_some() { " that pass --if" } else { "" };
            warnings
                .push(format!("there is nothing to draw, since {} has no hits{filter}", self.name));
        }
        warnings.extend(self.printer.finish(&mut self.out));
        self.flush()?;
        Ok(warnings)
    }

    fn flush(&mut self) -> Result<()> {
        self.has_reader = self.destination.write(&self.out)?;
        self.out.clear();
        Ok(())
    }
}
