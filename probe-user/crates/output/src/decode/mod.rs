//! Decoding records and keys by their layouts. Bytes that are missing or make no sense read as `fault`.

mod collections;
mod meanings;
mod numbers;
mod render;
mod sent_stacks;
mod shapes;
mod sockets;
mod stacks;

pub(crate) use numbers::sample_input;
use numbers::{id_at, integer, status_of, u32_at, u64_at};
use probe_common::aggregate::Aggregate;
use probe_common::plan::{Plan, Side};
use probe_common::record::{Field, Header, Layout, Shape, Slot, until_nul};
use probe_common::site_info::SiteInfo;
use probe_common::stack::Symbolizer;
use probe_host::error::Result;
pub use render::Renderer;
pub use sent_stacks::SentStacks;
use stacks::InternedStacks;
pub use stacks::ReadTable;

use super::model::{Event, Stacks};
use super::value::{Named, Value};

/// Turns the bytes of a run into values. The values borrow from those bytes and from the plan.
pub struct Decoder<'a> {
    pub(crate) plan: &'a Plan,
    sites: Vec<&'a SiteInfo>,
    pub symbolizer: &'a mut dyn Symbolizer,
    renderer: Renderer,
    interned: InternedStacks,
    pub sent_stacks: SentStacks,
    /// A string that was cut stays [`Value::Truncated`], even if the script has a mark for that.
    pub keeps_cuts: bool,
}

impl<'a> Decoder<'a> {
    pub fn new(
        plan: &'a Plan,
        sites: &'a [SiteInfo],
        symbolizer: &'a mut dyn Symbolizer,
        renderer: Renderer,
    ) -> Self {
        let (interned, sent_stacks, keeps_cuts) = Default::default();
        Self {
            plan,
            sites: sites.iter().collect(),
            symbolizer,
            renderer,
            interned,
            sent_stacks,
            keeps_cuts,
        }
    }

    /// Takes in sites that have joined the run. Their plan has the earlier layouts and labels too.
    pub fn extend(&mut self, plan: &'a Plan, sites: &'a [SiteInfo]) {
        self.plan = plan;
        self.sites.extend(sites);
    }

    /// Catches up with new mappings and stacks. Call it between reading records or rows from the
    /// back end and decoding them.
    pub fn sync(&mut self) {
        self.symbolizer.sync();
        self.interned.up_to_date.clear();
    }

    pub fn layout(&self, bytes: &[u8]) -> Option<&'a Layout> {
        self.plan.layouts.get(u32_at(bytes, Header::LAYOUT)? as usize)
    }

    /// Decodes a record that starts with a [`Header`] into `event`, whose allocation is reused.
    /// Returns `false` if the header is damaged.
    pub fn event<'r>(
        &mut self,
        layout: &'r Layout,
        bytes: &'r [u8],
        event: &mut Event<'r>,
        read_table: ReadTable<'_>,
    ) -> Result<bool>
    where
        'a: 'r,
    {
        if read_header(bytes, &self.sites, event).is_none() {
            return Ok(false);
        }
        self.fetching_stacks(read_table, |decoder| {
            event.values.clear();
            event.stacks =
                decoder.fields(named(layout), bytes, Some(event.time), &mut event.values);
            true
        })
    }

    /// One value for each slot, such as the arguments of an action.
    pub fn values<'r>(
        &mut self,
        slots: impl Iterator<Item = &'r Slot> + Clone,
        bytes: &'r [u8],
        read_table: ReadTable<'_>,
    ) -> Result<Vec<Value<'r>>>
    where
        'a: 'r,
    {
        self.fetching_stacks(read_table, |decoder| {
            slots.clone().map(|slot| decoder.value(slot, bytes, None)).collect()
        })
    }

    /// Values that outlive their record and their layout, such as those of a path's step.
    pub fn detached_values(
        &mut self,
        fields: &[Field],
        bytes: &[u8],
        time: Option<u64>,
    ) -> Vec<Named<'static>> {
        let decode = |field: &Field| {
            (field.name.clone().into(), self.value(&field.slot, bytes, time).detached())
        };
        fields.iter().map(decode).collect()
    }

    /// The values and stacks of a row's key. `None` if the key names no layout.
    pub(crate) fn key<'r>(
        &mut self,
        aggregate: &'r Aggregate,
        bytes: &'r [u8],
    ) -> Option<(Vec<Named<'r>>, Stacks)>
    where
        'a: 'r,
    {
        let mut values = Vec::new();
        let stacks = match &aggregate.key {
            Some(slots) => self.fields(aggregate.by.iter().zip(slots), bytes, None, &mut values),
            None if bytes.is_empty() => Stacks::default(),
            None => self.fields(named(self.layout(bytes)?), bytes, None, &mut values),
        };
        Some((values, stacks))
    }

    /// Returns the first stack of each side, and appends all the other fields to `values`.
    #[inline(always)]
    fn fields<'r>(
        &mut self,
        fields: impl Iterator<Item = (&'r String, &'r Slot)>,
        bytes: &'r [u8],
        time: Option<u64>,
        values: &mut Vec<Named<'r>>,
    ) -> Stacks
    where
        'a: 'r,
    {
        let mut stacks = Stacks::default();
        for (name, slot) in fields {
            // Most values are integers that are present. This fast path takes a fraction of the time.
            if let Shape::Integer(bits, style) = &slot.shape
                && status_of(slot, bytes).is_none()
                && let Some(number) =
                    bytes.get(slot.offset as usize..).and_then(|own| integer(own, *bits))
            {
                values.push((name.into(), shapes::styled(number, *bits, style)));
                continue;
            }
            match (slot.shape.stack_side(), &mut stacks) {
                (Some(Side::Kernel), Stacks { kernel: vacant @ None, .. })
                | (Some(Side::User), Stacks { user: vacant @ None, .. }) => {
                    *vacant = Some(self.stack(slot, bytes, time));
                }
                _ if matches!(slot.shape, Shape::Path) => {}
                _ => values.push((name.into(), self.value(slot, bytes, time))),
            }
        }
        stacks
    }
}

fn named(layout: &Layout) -> impl Iterator<Item = (&String, &Slot)> {
    layout.fields.iter().map(|field| (&field.name, &field.slot))
}

#[inline]
fn read_header<'r>(bytes: &'r [u8], sites: &[&'r SiteInfo], event: &mut Event<'r>) -> Option<()> {
    let comm = until_nul(bytes.get(Header::COMM as usize..Header::SIZE as usize)?);
    event.comm = (!comm.is_empty()).then(|| String::from_utf8_lossy(comm));
    event.site = u32_at(bytes, Header::SITE)?;
    let site = sites.get(event.site as usize)?;
    (event.probe, event.label) = (&site.probe, site.label.as_deref());
    event.time = u64_at(bytes, Header::TIME)?;
    event.cpu = u32_at(bytes, Header::CPU)?;
    event.pid = id_at(bytes, Header::PID);
    event.tid = id_at(bytes, Header::TID);
    event.uid = id_at(bytes, Header::UID);
    Some(())
}
