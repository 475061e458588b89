//! Reading a script's values out of records, keys and rows.

use probe_common::Status;
use probe_common::plan::{Plan, Snapshot, TableId};
use probe_common::record::{Field, Shape, Slot};
use probe_common::stack::Symbolizer;
use probe_host::error::Result;

use super::datum::Datum;
use super::render::Renderer;
use crate::decode::{Decoder, InternedStacks, count_of, integer, status_of};
use crate::value::Value;

/// Our copy of the tables of stacks.
#[derive(Default)]
pub struct StackCache {
    stacks: InternedStacks,
    /// The tables that were read after the bytes at hand were written. What they lack didn't fit.
    fresh: Vec<TableId>,
}

impl StackCache {
    /// To be called whenever newer records or rows have come.
    pub fn age(&mut self) {
        self.fresh.clear();
    }
}

pub struct Reader<'a> {
    pub plan: &'a Plan,
    pub symbolizer: &'a mut dyn Symbolizer,
    pub renderer: &'a mut Renderer,
    pub cache: &'a mut StackCache,
    pub read_table: &'a mut dyn FnMut(TableId) -> Result<Snapshot>,
}

impl Reader<'_> {
    pub fn all<'s>(
        &mut self,
        slots: impl IntoIterator<Item = &'s Slot>,
        bytes: &[u8],
    ) -> Result<Vec<Datum>> {
        slots.into_iter().map(|slot| self.datum(slot, bytes)).collect()
    }

    pub(super) fn datum(&mut self, slot: &Slot, bytes: &[u8]) -> Result<Datum> {
        let is_stack = matches!(slot.shape, Shape::Stack { .. } | Shape::InternedStack { .. });
        Ok(match status_of(slot, bytes) {
            None => self.content(slot, bytes)?,
            Some(Status::Truncated) if is_stack => self.content(slot, bytes)?,
            Some(status) => Datum::Absent(status),
        })
    }

    fn content(&mut self, slot: &Slot, bytes: &[u8]) -> Result<Datum> {
        let own = bytes.get(slot.offset as usize..).unwrap_or_default();
        Ok(match &slot.shape {
            Shape::Rendered(rendering) => self.renderer.render(rendering, own),
            Shape::Struct(members) => {
                let parts = self.all(members.iter().map(|member| &member.slot), bytes)?;
                let names = members.iter().map(|member| member.name.clone());
                match is_tuple(members) {
                    true => Datum::Tuple(parts),
                    false => Datum::Struct(names.zip(parts).collect()),
                }
            }
            Shape::List { items, count } => match count_of(*count, bytes) {
                Some(count) => Datum::List(self.all(items.iter().take(count), bytes)?)
                    .cut_if(items.len() < count),
                None => Datum::Absent(Status::Fault),
            },
            Shape::InternedStack { table, .. } => {
                if !self.cache.stacks.has(*table, own) && !self.cache.fresh.contains(table) {
                    self.cache.stacks.add(*table, (self.read_table)(*table)?);
                    self.cache.fresh.push(*table);
                }
                Datum::Stack(self.decoder().stack(slot, bytes, None))
            }
            Shape::Stack { .. } => Datum::Stack(self.decoder().stack(slot, bytes, None)),
            shape => match (shape, self.decoder().value(slot, bytes, None)) {
                (Shape::Enum(bits, _), Value::Word(name)) => {
                    Datum::Enumerator(integer(own, *bits).unwrap_or_default(), name.into_owned())
                }
                // `ksym` and `usym` give the bare name, so that a function has one row.
                (Shape::Symbol, Value::Word(name)) => {
                    Datum::Text(name.rsplit_once("+0x").map_or(&*name, |(bare, _)| bare).to_owned())
                }
                (_, value) => value.into(),
            },
        })
    }

    fn decoder(&mut self) -> Decoder<'_, '_> {
        let (plan, interned) = (self.plan, &self.cache.stacks);
        Decoder { plan, sites: &[], interned, symbolizer: self.symbolizer }
    }
}

pub(super) fn is_tuple(members: &[Field]) -> bool {
    members.first().is_some_and(|first| first.name == "0")
}
