//! A script's map: its rows in order, as text and as a table.

use std::collections::BTreeMap;

use probe_common::aggregate::{Kind, Measure};
use probe_common::plan::{self, Side, Snapshot};
use probe_common::record::{Shape, Slot};
use probe_common::script::{Content, Figure, Map};
use probe_host::error::Result;

use super::bars;
use super::datum::{Datum, separated};
use super::read::{Reader, is_tuple};
use crate::model::{Figures, Key, Row, Stacks, Table};
use crate::rows::figures;

/// What `print` was told beside the map.
#[derive(Clone, Copy, Default)]
pub struct View {
    /// How many of the largest rows to show.
    pub top: Option<usize>,
    /// What text divides the figures by. Recordings stay exact.
    pub divisor: Option<u64>,
}

pub struct MapContent<'a> {
    map: &'a Map,
    /// Smallest first.
    rows: Vec<(Vec<Datum>, Held)>,
    dropped: u64,
    unreadable: u64,
}

enum Held {
    Plain(Datum),
    Measured(Measure, Figure, Vec<u64>),
}

impl<'a> MapContent<'a> {
    pub fn read(map: &'a Map, snapshot: &Snapshot, reader: &mut Reader<'_>) -> Result<Self> {
        let table = reader.plan.table(map.table);
        let mut rows = Vec::new();
        match &map.content {
            // Values that were assigned can't be added up, so keys that read alike keep their rows.
            Content::Plain(slot) => {
                for (key, cells) in &snapshot.rows {
                    let value = reader.datum(slot, bytemuck::cast_slice(cells))?;
                    rows.push((reader.all(&map.key, key)?, Held::Plain(value)));
                }
            }
            Content::Measured(measure, figure) => {
                let mut merged = BTreeMap::new();
                for (key, share) in &snapshot.rows {
                    let total = merged.entry(reader.all(&map.key, key)?);
                    table.merge(total.or_insert_with(|| vec![0; share.len()]), share);
                }
                let held = |(key, cells)| (key, Held::Measured(*measure, *figure, cells));
                rows.extend(merged.into_iter().map(held));
            }
        }
        rows.sort_by(|(left_key, left), (right_key, right)| {
            left.size().cmp(&right.size()).then_with(|| left_key.cmp(right_key))
        });
        Ok(Self { map, rows, dropped: snapshot.dropped, unreadable: snapshot.unreadable })
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn text(&self, view: View) -> String {
        let divisor = view.divisor.unwrap_or(1).max(1);
        let line = |(key, held): &(Vec<Datum>, Held)| match parts(key) {
            [] => format!("{}:{}\n", self.map.name, held.text(divisor)),
            parts => {
                format!("{}[{}]:{}\n", self.map.name, separated(parts, ", "), held.text(divisor))
            }
        };
        self.rows.iter().skip(self.beyond(view)).map(line).collect()
    }

    pub fn table(&self, view: View) -> Table {
        let (omitted, shown) = self.rows.split_at(self.beyond(view));
        let sides = stack_sides(&self.map.key);
        let row = |(key, held): &(Vec<Datum>, Held)| Row {
            key: recorded_key(parts(key), &sides),
            count: held.count(),
            figures: held.figures(),
        };
        let by = sides.iter().enumerate().filter(|(_, side)| side.is_none());
        Table {
            name: self.map.name.clone(),
            kind: match &self.map.content {
                Content::Plain(_) => "value",
                Content::Measured(measure, _) => measure.kind.name(),
            },
            by: by.map(|(position, _)| position.to_string()).collect(),
            is_duration: false,
            rows: shown.iter().rev().map(row).collect(),
            dropped: self.dropped,
            unreadable: self.unreadable,
            lost: 0,
            counted_hits: None,
            omitted: omitted.iter().map(|(_, held)| held.count()).fold(0, u64::saturating_add),
        }
    }

    /// How many rows are too small to be shown.
    fn beyond(&self, view: View) -> usize {
        view.top.map_or(0, |top| self.rows.len().saturating_sub(top))
    }
}

impl Held {
    fn count(&self) -> u64 {
        match self {
            Self::Plain(_) => 1,
            Self::Measured(measure, _, cells) => measure.count(cells),
        }
    }

    /// The number that orders the rows, which for most is the one shown.
    fn size(&self) -> Option<i128> {
        let count = i128::from(self.count());
        match self {
            Self::Plain(value) => value.number(),
            Self::Measured(..) if count == 0 => Some(0),
            Self::Measured(measure, figure, cells) => Some(match figure {
                Figure::Count | Figure::Buckets => count,
                Figure::Sum => measure.sum(cells),
                Figure::Min => measure.min(cells),
                Figure::Max => measure.max(cells),
                Figure::Avg | Figure::Stats => measure.sum(cells) / count,
            }),
        }
    }

    /// What follows the colon.
    fn text(&self, divisor: u64) -> String {
        let size = self.size().unwrap_or(0) / i128::from(divisor);
        match (self, self.figures()) {
            (Self::Measured(measure, ..), Figures::Buckets(buckets)) => {
                format!("\n{}", bars::lines(&buckets, measure.kind, divisor))
            }
            (Self::Measured(measure, Figure::Stats, cells), _) => {
                let (count, total) = (self.count(), measure.sum(cells));
                format!(" {{ .count = {count}, .average = {size}, .total = {total} }}")
            }
            (Self::Measured(..) | Self::Plain(Datum::Integer(_)), _) => format!(" {size}"),
            (Self::Plain(value), _) => format!(" {value}"),
        }
    }

    fn figures(&self) -> Figures {
        match self {
            Self::Plain(value) => Figures::Value(value.to_value()),
            // A row that was set to zero has no extremes and no mean.
            Self::Measured(Measure { kind: Kind::Stats, .. }, ..) if self.count() == 0 => {
                Figures::None
            }
            Self::Measured(measure, _, cells) => figures(*measure, self.count(), cells),
        }
    }
}

/// A map without a key is one variable, so `print` has a value to show even before it is set.
/// An empty histogram has none.
pub fn zero_if_unset(map: &Map, table: &plan::Table, snapshot: &mut Snapshot) {
    let is_histogram = matches!(map.content, Content::Measured(_, Figure::Buckets));
    if map.key.is_empty() && snapshot.rows.is_empty() && !is_histogram {
        snapshot.rows.push((vec![0; table.key_size as usize], vec![0; table.cells as usize]));
    }
}

/// A key that is one tuple reads like the tuple's parts.
fn parts(key: &[Datum]) -> &[Datum] {
    match key {
        [Datum::Tuple(parts)] => parts,
        _ => key,
    }
}

/// For each part of a key, the side whose stack it is in a recording. Each side has one at most.
fn stack_sides(key: &[Slot]) -> Vec<Option<Side>> {
    let slots: Vec<&Slot> = match key {
        [Slot { shape: Shape::Struct(members), .. }] if is_tuple(members) => {
            members.iter().map(|member| &member.slot).collect()
        }
        _ => key.iter().collect(),
    };
    let mut sides = Vec::new();
    for slot in slots {
        let side = match slot.shape {
            Shape::Stack { form, .. } | Shape::InternedStack { form, .. } => Some(form.side()),
            _ => None,
        };
        sides.push(side.filter(|_| !sides.contains(&side)));
    }
    sides
}

fn recorded_key(parts: &[Datum], sides: &[Option<Side>]) -> Key {
    let mut key = Key { values: Vec::new(), stacks: Stacks::default() };
    for (part, side) in parts.iter().zip(sides) {
        let place = match side {
            Some(Side::Kernel) => &mut key.stacks.kernel,
            Some(Side::User) => &mut key.stacks.user,
            None => {
                key.values.push(part.to_value());
                continue;
            }
        };
        *place = part.to_stack();
    }
    key
}
