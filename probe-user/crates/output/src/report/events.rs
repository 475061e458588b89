//! Where a report takes each event: to the printer, to the groups of `--sort`, or to new tables.

use probe_host::error::Result;

use super::sources::Origin;
use super::totals::Total;
use super::{Report, Request, TableRequest, fields, order, records, values};
use crate::{Key, Stacks, Table, Value};

/// Listed events are written in pieces of this size.
const PIECE: usize = 64 << 10;

impl Report<'_> {
    pub(super) fn add_event(&mut self, mut event: records::Event, origin: &Origin) -> Result<()> {
        let is_first = self.value_names.is_none();
        let names = self.value_names.get_or_insert_default();
        for name in event.values.keys() {
            if !names.contains(name) {
                names.insert(name.clone());
            }
        }
        if is_first {
            self.refuse_mixed_csv()?;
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

    pub(super) fn begin_totals(&mut self) {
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

    pub(super) fn print_groups(&mut self) -> Result<()> {
        let mut table = self.groups.empty_table(self.books.total.lost);
        if self.groups.has_leaves() {
            self.print_round()?;
            let Request { sort, order, top, .. } = self.request;
            let keeps_first = order.is_some() && !sort.is_empty();
            let (groups, omitted) =
                self.groups.arranged(order.unwrap_or_default(), *top, keeps_first);
            self.printer.tree(&mut self.out, &Table { omitted, ..table }, &groups);
            return Ok(());
        }
        table.rows = self.groups.take_rows();
        let columns: Vec<usize> = (0..table.by.len()).collect();
        order::arrange(&mut table, &columns, self.request, &*self.printer);
        self.print_round_with(Some(table))
    }
}
