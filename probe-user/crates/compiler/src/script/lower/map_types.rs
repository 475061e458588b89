//! What the rounds find out about each `@map`, and the table that follows from it.

use probe_common::aggregate::{Aggregate, Content, Figure, Home, Kind, Measure, Series};
use probe_common::plan::{PlanBuilder, Table, TableId};
use probe_common::record::{Shape, Slot};
use probe_host::error::{Error, Result};

use super::map_actions::make_rotate;
use super::{Handler, Program};
use crate::values::Ty;

const MAX_SERIES_ROWS: u32 = 1 << 18;

#[derive(Clone, Default)]
pub(super) struct MapType {
    /// An empty tuple for a map without keys.
    pub(super) key: Option<Ty>,
    pub(super) held: Option<Held>,
    /// Some handler deletes its rows.
    pub(super) has_deletions: bool,
    pub(super) series: Option<Series>,
}

#[derive(Clone)]
pub(super) enum Held {
    Plain(Ty),
    /// With the function that fills it, and the type of that function's input.
    Measured {
        function: String,
        kind: Kind,
        figure: Figure,
        input: Ty,
    },
}

pub(super) fn measure_of(kind: Kind, input: &Ty, program: &Program<'_>) -> Measure {
    let sums_buckets = program.options.has_metrics;
    Measure { kind, signed: !input.is_wide_unsigned(), is_real: input.is_float(), sums_buckets }
}

impl MapType {
    pub(super) fn key_size(&self) -> u32 {
        self.key.as_ref().map_or(0, Ty::size).max(8)
    }

    pub(super) fn is_in_user_space(&self) -> bool {
        self.key.as_ref().is_some_and(Ty::has_sent_stack)
    }

    fn has_keys(&self) -> bool {
        self.key.as_ref().is_some_and(|key| key.size() > 0)
    }

    pub(super) fn max_keys(&self, name: &str, program: &Program<'_>) -> u32 {
        let declared = program.script.maps.iter().find(|map| map.name == name);
        let most = declared.and_then(|map| map.max_keys).unwrap_or(program.max_keys);
        match self.series {
            // Each CPU may add a row before another has deleted the oldest.
            Some(series) if self.key_size() == 8 => 2 * series.length + 64,
            Some(series) => most.saturating_mul(series.length + 1).min(MAX_SERIES_ROWS).max(most),
            None if self.has_keys() => most,
            None => 1,
        }
    }

    fn table(&self, name: &str, program: &Program<'_>, plan: &mut PlanBuilder) -> TableId {
        let declared = program.script.maps.iter().find(|map| map.name == name);
        let (has_keys, max_keys) = (self.has_keys(), self.max_keys(name, program));
        let plain = |cells| Table::plain(name, self.key_size(), cells, max_keys);
        let table = match &self.held {
            Some(Held::Measured { kind, input, .. }) => {
                measure_of(*kind, input, program).table(name.into(), self.key_size(), max_keys)
            }
            Some(Held::Plain(ty)) => plain(ty.size().max(8) / 8),
            None => plain(1),
        };
        plan.table(Table { evicts: has_keys && declared.is_some_and(|map| map.evicts), ..table })
    }

    /// A row that is deleted or evicted takes its hits with it, unseen by user space. So for
    /// metrics, such a map has a twin that keeps its rows.
    pub(super) fn lasting_table(
        &self,
        name: &str,
        program: &Program<'_>,
        plan: &mut PlanBuilder,
    ) -> Option<TableId> {
        let is_measured = matches!(self.held, Some(Held::Measured { .. }));
        if !program.options.has_metrics || !is_measured || self.is_in_user_space() {
            return None;
        }
        let id = self.table(name, program, plan);
        let own = plan.plan_mut().table(id).clone();
        let name = format!("{name}.metrics");
        (self.has_deletions || own.evicts)
            .then(|| plan.table(Table { name, evicts: false, rotates: false, ..own }))
    }

    pub(super) fn describe(
        &self,
        name: &str,
        program: &Program<'_>,
        plan: &mut PlanBuilder,
    ) -> Aggregate {
        let table = (!self.is_in_user_space()).then(|| self.table(name, program, plan));
        if program.options.has_intervals && matches!(self.held, Some(Held::Measured { .. })) {
            table.into_iter().for_each(|table| make_rotate(plan, table));
        }
        let lasting_table = self.lasting_table(name, program, plan);
        let mut current = |shape: &Shape| program.current_shape(plan, shape);
        let mut key: Vec<Slot> = self
            .key
            .iter()
            .flat_map(|key| {
                if matches!(key, Ty::Tuple(_, Some(_))) { vec![(0, key)] } else { key.parts() }
            })
            .map(|(offset, part)| part.slot(offset, &mut current))
            .collect();
        // A key that is one tuple reads like the tuple's parts.
        if let [only] = &key[..]
            && let Some(parts) = only.shape.tuple()
        {
            key = parts.iter().map(|part| part.slot.clone()).collect();
        }
        let content = match &self.held {
            Some(Held::Measured { kind, figure, input, .. }) => {
                Content::Measured(measure_of(*kind, input, program), *figure)
            }
            Some(Held::Plain(ty)) => Content::Plain(ty.slot(0, &mut current)),
            None => Content::Plain(Ty::Literal.slot(0, &mut current)),
        };
        let (name, by) = (name.to_owned(), (0..key.len()).map(|it| it.to_string()).collect());
        Aggregate {
            name,
            by,
            key: Some(key),
            content,
            is_duration: false,
            home: table.map_or(Home::UserSpace, Home::Table),
            lasting_table,
            series: self.series,
        }
    }
}

impl Handler<'_> {
    pub(super) fn map_type(&mut self, name: &str) -> Result<&mut MapType> {
        let maps = &mut self.inference.maps;
        if !maps.contains_key(name) {
            return Err(
                Error::request(format!("nothing assigns to `{name}`")).suggest(name, maps.keys())
            );
        }
        Ok(maps.entry(name.to_owned()).or_default())
    }

    /// Its place among the plan's aggregates.
    pub(super) fn map_index(&mut self, name: &str) -> Result<usize> {
        self.map_type(name)?;
        Ok(self.inference.maps.keys().take_while(|other| *other != name).count())
    }

    pub(super) fn map_table(&mut self, name: &str) -> Result<TableId> {
        self.require_in_kernel(name)?;
        Ok(self.map_type(name)?.clone().table(name, self.program, self.lowerer.plan))
    }

    /// Widens a known type to take in another, and notes that for the next round.
    pub(super) fn widen(&mut self, known: Option<&Ty>, own: &Ty) -> Option<Ty> {
        let both = known.map_or(Some(own.clone()), |known| known.unify(own))?;
        self.inference.has_changed |= known.is_none_or(|known| !known.is_like(&both));
        Some(both)
    }
}
