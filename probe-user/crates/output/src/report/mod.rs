//! Reports: recordings, read once from start to end, as a tree, as tables, or in another format.
//!
//! ```text
//! lines ─▶ sources ─▶ --if ─┬─ events ─▶ groups, totals, or restore ─┬─▶ Printer
//!                           └─ tables ─▶ totals, or as they come ────┘
//! ```

mod books;
mod fields;
mod groups;
mod lines;
mod order;
mod records;
mod remarks;
mod request;
mod restore;
mod sources;
mod tables;
#[cfg(test)]
mod tests;
mod totals;
mod values;

use std::collections::BTreeSet;
use std::mem;

use books::Books;
pub use fields::Fields;
use fields::{CONTEXT, HOST};
use groups::{Detail, Groups};
use probe_common::site_info::SiteInfo;
use probe_host::error::{Error, Result, abridged};
use records::Record;
pub use request::{DEFAULT_MAX_KEYS, Formula, Lookup, Order, Request, TableRequest};
use restore::Restorer;
pub use sources::Input;
use sources::{Origin, Sources};
use totals::Total;
use values::Shapes;

use crate::{Format, Key, Printer, Round, Screen, Stacks, Start, Table, Value, losses};

/// Each field of `--sort` is a level of the tree, which is drawn recursively.
const MAX_SORT_FIELDS: usize = 64;
/// More tables of one interval are printed in several parts, and no more are added up.
const MOST_TABLES_TOGETHER: usize = 1024;
/// Listed events are written in pieces of this size.
const PIECE: usize = 64 << 10;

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

    /// Gives the printer one `start` for all the recordings, unless it has had it.
    fn begin(&mut self) -> Result<()> {
        let Some(mut starts) = self.starts.take() else { return Ok(()) };
        let sites = starts.iter_mut().flat_map(|start| mem::take(&mut start.sites)).collect();
        let sites = self.learn(sites);
        let outstanding = starts.iter().any(|start| start.outstanding);
        if self.request.lists_events() && starts.iter().any(|it| it.outstanding != outstanding) {
            return Err(Error::request(
                "spans that are still open can't be listed with other events",
            )
            .hint("report the recordings of --outstanding by themselves"));
        }
        // These formats keep a monotonic clock: that of the machine which booted first.
        if matches!(self.request.format, Format::Json | Format::Timeline) {
            self.realtime_offset = starts.iter().map(|it| it.realtime_offset).min().unwrap_or(0);
        }
        let host = shared(&starts, |it| &it.host).and_then(Option::as_deref);
        self.shows_hosts |= host.is_none();
        let start = Start {
            backend: shared(&starts, |it| &it.backend).map_or("", String::as_str),
            kernel: shared(&starts, |it| &it.kernel).map_or("", String::as_str),
            host,
            architecture: shared(&starts, |it| &it.architecture).and_then(Option::as_deref),
            command_line: shared(&starts, |it| &it.command_line).map_or(&[], Vec::as_slice),
            realtime_offset: self.realtime_offset,
            outstanding,
            sites: &sites,
            aggregates: &[],
        };
        self.printer.start(&mut self.out, &start);
        self.keep_only_in_listing(0);
        Ok(())
    }

    fn learn(&mut self, sites: Vec<records::Site>) -> Vec<SiteInfo> {
        let sites = Vec::from_iter(sites.into_iter().map(|site| self.restorer.site(site)));
        self.shapes.learn(&sites);
        sites
    }

    fn add_sites(&mut self, sites: Vec<records::Site>) {
        let (sites, before) = (self.learn(sites), self.out.len());
        self.printer.more_sites(&mut self.out, &sites);
        self.keep_only_in_listing(before);
    }

    /// Only a listing of events is a recording itself. Other reports drop what follows `length`.
    fn keep_only_in_listing(&mut self, length: usize) {
        if !self.request.lists_events() {
            self.out.truncate(length);
        }
    }

    /// What puts the times of a recording on the printer's clock.
    fn clock(&self, origin: &Origin) -> impl Fn(u64) -> u64 + use<> {
        let shift = origin.realtime_offset.saturating_sub(self.realtime_offset);
        move |time| time.saturating_add_signed(shift)
    }

    fn add_event(&mut self, mut event: records::Event, origin: &Origin) -> Result<()> {
        let is_first = self.value_names.is_none();
        let names = self.value_names.get_or_insert_default();
        for name in event.values.keys() {
            if !names.contains(name) {
                names.insert(name.clone());
            }
        }
        if is_first {
            self.begin_totals();
            // A mistake shows at once where the sites name the values, and otherwise at the end.
            if self.shapes.names().next().is_some() {
                self.check_formulas()?;
            }
        }
        self.has_stacks |= event.kstack.is_some() || event.ustack.is_some();
        let request = self.request;
        match request.admits(&|text| fields::of_event(&event, text, &self.shapes)) {
            Some(true) => self.admitted_events += 1,
            Some(false) => return Ok(()),
            None => {
                self.books.undecided += 1;
                return Ok(());
            }
        }
        if request.lists_events() {
            let clock = self.clock(origin);
            event.host = event.host.filter(|_| self.shows_hosts);
            let event = self.restorer.event(&mut event, &self.shapes, &clock);
            self.printer.event(&mut self.out, &event);
            return if self.out.len() < PIECE { Ok(()) } else { self.flush() };
        }
        let stacks = values::take_stacks(&mut event);
        self.has_stacks |= stacks != Stacks::default();
        match request.tables.is_empty() {
            true => self.groups.add(&event, stacks, &self.shapes),
            false => self.add_to_totals(&event, stacks),
        }
        Ok(())
    }

    fn begin_totals(&mut self) {
        let request = self.request;
        let mut by = Vec::from_iter(request.keys.iter().map(|(name, _)| name.clone()));
        self.is_by_probe = request.times_calls
            && self.shapes.probes.len() > 1
            && !by.iter().any(|it| it == "probe");
        by.splice(..0, self.is_by_probe.then(|| "probe".to_owned()));
        let total = |TableRequest { name, kind, input }: &TableRequest| {
            let like = Table {
                name: name.clone(),
                kind: Some(*kind),
                figure: kind.figure(),
                by: by.clone(),
                is_duration: input.as_ref().is_some_and(|it| self.shapes.is_duration(it.text())),
                ..Table::default()
            };
            Total::new(&like, request.max_keys())
        };
        self.event_totals = request.tables.iter().map(total).collect();
    }

    fn add_to_totals(&mut self, event: &records::Event, stacks: Stacks) {
        let (request, lookup) =
            (self.request, |text: &str| fields::of_event(event, text, &self.shapes));
        let mut values = request.key(&lookup);
        values.splice(..0, self.is_by_probe.then(|| Value::Word(event.probe.clone().into())));
        let has_stacks = request.by_stack || request.format.draws_stacks();
        let key = Key { values, stacks: if has_stacks { stacks } else { Stacks::default() } };
        for (total, table) in self.event_totals.iter_mut().zip(&request.tables) {
            total.add_hit(key.clone(), table.input.as_ref().map(|input| input.value(&lookup)));
        }
    }

    fn add_table(&mut self, aggregate: records::Aggregate, origin: &Origin) -> Result<()> {
        let (name, time) = (aggregate.name.clone(), aggregate.time.map(self.clock(origin)));
        let Some(mut table) = tables::restore(aggregate, &self.shapes) else {
            self.books.skipped_tables.insert(name);
            return Ok(());
        };
        self.books.add_table(&table);
        self.key_names.get_or_insert_default().extend(table.by.iter().cloned());
        self.has_stacks |= table.has_stacks();
        let request = self.request;
        let undecided = tables::select(&mut table, request, origin.host.as_deref(), &self.shapes);
        let is_added_up = self.has_several_inputs || !request.keys.is_empty();
        let cut = if is_added_up { table.omitted } else { 0 };
        for (totals, hits) in
            [(&mut self.books.undecided_rows, undecided), (&mut self.books.cut, cut)]
        {
            let total = totals.entry(name.clone()).or_default();
            *total = total.saturating_add(hits);
        }
        self.has_rows |= !table.rows.is_empty();

        // Open spans, and a map that a script prints on its way, may show the same hits again.
        let may_repeat = time.is_some() && (origin.is_outstanding || table.is_map());
        if may_repeat || (!self.has_several_inputs && request.tables.is_empty()) {
            if request.keys.is_empty() {
                return self.add_to_round(table, time);
            }
            let mut total = Total::new(&table, usize::MAX);
            total.add_table(table);
            return self.add_to_round(total.finish().0, time);
        }
        let totals = &mut self.table_totals;
        let index = totals.iter().position(|total| total.is_like(&table)).unwrap_or(totals.len());
        if index == MOST_TABLES_TOGETHER {
            return self.add_to_round(table, time);
        }
        totals.extend((index == totals.len()).then(|| Total::new(&table, request.max_keys())));
        totals[index].add_table(table);
        Ok(())
    }

    fn add_to_round(&mut self, table: Table, time: Option<u64>) -> Result<()> {
        let (tables, own_time) = &self.round;
        let is_repeated = tables.iter().any(|it| it.name == table.name);
        if *own_time != time || is_repeated || tables.len() >= MOST_TABLES_TOGETHER {
            self.print_round()?;
        }
        self.round.1 = time;
        self.round.0.push(table);
        Ok(())
    }

    fn print_round(&mut self) -> Result<()> {
        let (mut tables, time) = mem::take(&mut self.round);
        if tables.is_empty() {
            return Ok(());
        }
        self.check_request()?;
        for table in &mut tables {
            let place = |field: &String| {
                table.by.iter().position(|name| name == field.trim_start_matches('$'))
            };
            let columns: Vec<usize> = self.request.sort.iter().filter_map(place).collect();
            order::arrange(table, &columns, self.request, &*self.printer);
        }
        // Intervals follow one another, where a live trace would draw over the last.
        let round = time.map_or(Round::WholeRun, |time| Round::LastInterval { time });
        self.printer.tables(&mut self.out, &tables, round);
        if self.out.is_empty() { Ok(()) } else { self.flush() }
    }

    fn shows_events(&self) -> bool {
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

    fn check_formulas(&self) -> Result<()> {
        let mut fields = self.fields();
        fields.names.insert(HOST);
        self.request.formulas().try_for_each(|formula| formula.check(&fields))
    }

    fn check_request(&self) -> Result<()> {
        let request = self.request;
        let needs_events = request.format == Format::Timeline
            || request.events
            || request.inputs().next().is_some();
        if needs_events && !self.shows_events() {
            return Err(Error::request(format!("{} has tables or text, and no events", self.name))
                .hint("record it without table options; --if and --by work on tables too"));
        }
        self.check_formulas()?;
        let mut fields = self.fields();
        if !request.keys.is_empty() || !self.event_totals.is_empty() {
            let by = request.keys.iter().map(|(name, _)| name.as_str());
            fields.names = by.chain(self.is_by_probe.then_some("probe")).collect();
            (fields.holder, fields.recordings) = ("key", "--by");
        }
        let unknown = request.sort.iter().find(|field| !fields.has_name(field));
        unknown.map_or(Ok(()), |field| Err(fields.lacks(field)))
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
        self.print_round()?;
        if self.request.lists_events() {
            let summary = self.books.summary(self.admitted_events).filter(|_| !is_cut);
            summary.iter().for_each(|summary| self.printer.summary(&mut self.out, summary));
        } else if self.shows_events() && self.request.tables.is_empty() {
            warnings.extend(losses::of_table("count", self.groups.dropped, 0, false));
            self.print_groups();
        }
        warnings.extend(self.printer.finish(&mut self.out));
        self.flush()?;
        Ok(warnings)
    }

    fn print_groups(&mut self) {
        let mut table = self.groups.empty_table(self.books.total.lost);
        if self.groups.has_leaves() {
            let Request { sort, order, top, .. } = self.request;
            let keeps_first = order.is_some() && !sort.is_empty();
            let (groups, omitted) =
                self.groups.arranged(order.unwrap_or_default(), *top, keeps_first);
            return self.printer.tree(&mut self.out, &Table { omitted, ..table }, &groups);
        }
        table.rows = self.groups.take_rows();
        let columns: Vec<usize> = (0..table.by.len()).collect();
        order::arrange(&mut table, &columns, self.request, &*self.printer);
        self.printer.tables(&mut self.out, &[table], Round::WholeRun);
    }

    fn flush(&mut self) -> Result<()> {
        self.has_reader = self.destination.write(&self.out)?;
        self.out.clear();
        Ok(())
    }
}

/// A field of the `start` records, if they all agree on it.
fn shared<'s, T: PartialEq>(
    starts: &'s [records::Start],
    field: impl Fn(&'s records::Start) -> &'s T,
) -> Option<&'s T> {
    starts.first().map(&field).filter(|first| starts.iter().all(|it| field(it) == *first))
}
