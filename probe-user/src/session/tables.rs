//! Taking the plan's aggregates from the back end, and printing them as tables.

use std::mem;
use std::time::{Duration, Instant};

use probe_backend::Backend;
use probe_common::aggregate::{Content, Figure};
use probe_common::plan::{Reset, Snapshot};
use probe_host::containers;
use probe_host::error::{Error, Result};
use probe_output::{Round, Table};

use super::pipeline::{Pipeline, REST_FACTOR};

/// Cgroups that are no containers come and go unnoticed, so rows are gathered at least this often.
const GATHERING_PERIOD: Duration = Duration::from_secs(60);

/// How things stood when rows were last gathered.
#[derive(Clone, Copy)]
pub(super) struct Gathering {
    cgroups: u64,
    rests_until: Instant,
}

impl Default for Gathering {
    fn default() -> Self {
        Self { cgroups: containers::cgroups_learnt(), rests_until: Instant::now() }
    }
}

impl Pipeline<'_> {
    /// Prints the aggregates and resets them. A script's plain maps are its memory, so they stay
    /// until the last round.
    pub(super) fn print_tables(
        &mut self,
        backend: &mut dyn Backend,
        out: &mut Vec<u8>,
        round: Round,
    ) -> Result<()> {
        let is_last = !matches!(round, Round::Interval { .. });
        let all = self.plan.aggregates.iter().enumerate();
        let due = Vec::from_iter(all.filter(|(_, it)| is_last || it.measure().is_some()));
        if due.is_empty() {
            return Ok(());
        }
        let in_backend = Vec::from_iter(due.iter().filter_map(|(_, it)| it.table()));
        backend.rotate(&in_backend)?;
        let mut snapshots = Vec::new();
        for (index, aggregate) in due {
            let snapshot = aggregate.table().map(|table| backend.take(table, Reset::Empty));
            snapshots.push((index, snapshot.transpose()?.unwrap_or_default()));
        }
        let (counted_hits, lost) = self.count_round(backend, !in_backend.is_empty())?;
        self.decoder.sync();

        let is_hidden = is_last && self.options.hides_maps;
        let mut tables = Vec::new();
        for (index, mut snapshot) in snapshots {
            self.keep_for_metrics(index, &snapshot, backend)?;
            if is_hidden {
                snapshot.rows.clear();
            }
            let table = self.table(index, &snapshot, self.options.top, backend)?;
            let table = Table { counted_hits, lost, ..table };
            // A script that has emptied a map before the end doesn't want it printed again.
            let was_cleared = self.is_script() && self.books.was_reset(index);
            self.books.enter(index, &table);
            if !(is_hidden || (is_last && was_cleared && table.rows.is_empty())) {
                tables.push(table);
            }
        }
        self.printer.tables(out, &tables, round);
        Ok(())
    }

    /// The hits and the lost records since the last round. A script's maps have neither, since
    /// a hit may update any number of them.
    fn count_round(
        &mut self,
        backend: &mut dyn Backend,
        is_in_backend: bool,
    ) -> Result<(Option<u64>, u64)> {
        if self.is_script() {
            return Ok((None, 0));
        }
        let lost = self.books.lost(backend)?;
        // Samples that are still in the buffer belong to the next interval.
        let hits = if is_in_backend { backend.settled_hits()? } else { self.books.samples + lost };
        let (hits_before, lost_before) = mem::replace(&mut self.earlier_rounds, (hits, lost));
        Ok((Some(hits.saturating_sub(hits_before)), lost.saturating_sub(lost_before)))
    }

    /// Reads a map for a script's `print`, resets it for `clear` or `zero`, or both. The rows are
    /// decoded only if it `prints`.
    pub(super) fn requested_table(
        &mut self,
        index: usize,
        prints: bool,
        reset: Option<Reset>,
        top: Option<usize>,
        backend: &mut dyn Backend,
    ) -> Result<Table> {
        let Some(map) = self.plan.aggregates.get(index) else {
            return Err(Error::system("an action names no map; this is a bug in bprobe"));
        };
        let kept = self.builders[index].after(reset);
        let Some(id) = map.table() else {
            let table = self.table(index, &Snapshot::default(), top, backend)?;
            self.builders[index] = kept;
            reset.iter().for_each(|_| self.books.enter(index, &table));
            return Ok(table);
        };
        let mut snapshot = match reset {
            Some(reset) => backend.rotate(&[id]).and_then(|()| backend.take(id, reset))?,
            None => backend.read(id)?,
        };
        if reset.is_some() {
            self.keep_for_metrics(index, &snapshot, backend)?;
        }
        if prints {
            // A map without a key is one variable, which starts as zero. A histogram starts empty.
            let is_histogram = matches!(map.content, Content::Measured(_, Figure::Buckets));
            let is_unset = map.by.is_empty() && !is_histogram && snapshot.rows.is_empty();
            if is_unset && self.printer.shows_unset_maps() {
                snapshot.rows.push((Vec::new(), vec![0; self.plan.table(id).cells as usize]));
            }
            self.decoder.sync();
        } else {
            snapshot.rows.clear();
        }
        let table = self.table(index, &snapshot, top, backend)?;
        self.builders[index] = kept;
        if reset.is_some() {
            self.books.enter(index, &table);
        }
        Ok(table)
    }

    /// Takes over the rows of the plan's gathered aggregates if a container is new, so that those
    /// of one name become one, and the back end has room for the containers to come.
    pub(super) fn gather_rows(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let (plan, began) = (self.plan, Instant::now());
        let Gathering { cgroups, rests_until } = self.gathering;
        if plan.gathered.is_empty() || began < rests_until {
            return Ok(());
        }
        let learnt = containers::cgroups_learnt();
        if learnt == cgroups && began < rests_until + GATHERING_PERIOD {
            return Ok(());
        }
        let tables = plan.gathered.iter().filter_map(|index| plan.aggregates[*index].table());
        let tables = Vec::from_iter(tables);
        backend.rotate(&tables)?;
        // The back end notes a generation's hits only when it is asked.
        backend.settled_hits()?;
        self.decoder.sync();
        for (index, table) in plan.gathered.iter().zip(tables) {
            let snapshot = backend.take(table, Reset::Empty)?;
            self.keep_for_metrics(*index, &snapshot, backend)?;
            self.add_rows(*index, &snapshot, backend)?;
        }
        let rests_until = Instant::now() + began.elapsed() * REST_FACTOR;
        self.gathering = Gathering { cgroups: learnt, rests_until };
        Ok(())
    }

    fn add_rows(
        &mut self,
        index: usize,
        snapshot: &Snapshot,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        let gathered =
            self.plan.aggregates[index].table().filter(|_| self.plan.gathered.contains(&index));
        let max_keys = gathered.map_or(usize::MAX, |id| self.plan.table(id).max_keys as usize);
        let read_table = &mut |table| backend.read(table);
        self.builders[index].add_snapshot(max_keys, snapshot, &mut self.decoder, read_table)
    }

    /// The table of a snapshot, and of the samples that have come since the aggregate's last table.
    fn table(
        &mut self,
        index: usize,
        snapshot: &Snapshot,
        top: Option<usize>,
        backend: &mut dyn Backend,
    ) -> Result<Table> {
        self.add_rows(index, snapshot, backend)?;
        let builder = &mut self.builders[index];
        builder.settle_names(self.decoder.symbolizer);
        let mut table = builder.take(self.plan, top);
        if self.options.hides_zero_rows {
            table.omit_zeros();
        }
        self.printer.order_rows(&mut table);
        Ok(table)
    }
}
