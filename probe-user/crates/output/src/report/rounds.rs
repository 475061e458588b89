//! Where a report takes each recorded table: to a total, or to the round that is printed together.

use std::mem;

use probe_host::error::Result;

use super::sources::Origin;
use super::totals::Total;
use super::{Report, order, records, tables};
use crate::{Round, Table};

/// More tables of one interval are printed in several parts, and no more are added up.
const MOST_TABLES_TOGETHER: usize = 1024;

impl Report<'_> {
    pub(super) fn add_table(
        &mut self,
        aggregate: records::Aggregate,
        origin: &Origin,
    ) -> Result<()> {
        let (name, time) = (aggregate.name.clone(), aggregate.time.map(self.clock(origin)));
        let Some(mut table) = tables::restore(aggregate, &self.shapes) else {
            self.books.skipped_tables.insert(name);
            return Ok(());
        };
        let request = self.request;
        if request.counts_rows && !table.is_map() && origin.first_table.as_ref() != Some(&name) {
            // The tables of a run all have the same hits.
            return Ok(());
        } else if request.counts_rows {
            tables::keep_only_counts(&mut table);
        }
        let name = table.name.clone();
        self.books.add_table(&table);
        self.key_names.get_or_insert_default().extend(table.by.iter().cloned());
        self.has_stacks |= table.has_stacks();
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

    pub(super) fn print_round(&mut self) -> Result<()> {
        self.print_round_with(None)
    }

    /// `last` is in its order already.
    pub(super) fn print_round_with(&mut self, last: Option<Table>) -> Result<()> {
        let (mut tables, time) = mem::take(&mut self.round);
        if tables.is_empty() && last.is_none() {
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
        tables.extend(last);
        tables.iter().for_each(|table| self.books.add_shown(table));
        // Intervals follow one another, where a live trace would draw over the last.
        let round = time.map_or(Round::WholeRun, |time| Round::LastInterval { time });
        self.printer.tables(&mut self.out, &tables, round);
        if self.out.is_empty() { Ok(()) } else { self.flush() }
    }
}
