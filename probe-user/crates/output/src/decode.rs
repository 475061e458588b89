//! Reading records and keys by their layouts. Bytes that are missing or make no sense read as `fault`.

use std::borrow::Cow;
use std::net::IpAddr;

use probe_common::Status;
use probe_common::plan::{Plan, Snapshot, TableId};
use probe_common::record::{
    Bits, Count, Header, Layout, Names, Shape, Slot, StackForm, StackHeader, Style, UNKNOWN,
    until_nul,
};
use probe_common::site_info::SiteInfo;
use probe_common::stack::{Moment, RawStack, Stack, Symbolizer};
use probe_host::constants::errno_name;
use rustc_hash::FxHashMap;

use super::model::{Event, Stacks};
use super::value::{Gloss, Named, Value};

/// The content of the tables that hold stacks for keys to refer to.
#[derive(Default)]
pub struct InternedStacks(FxHashMap<(TableId, u64), Vec<u64>>);

impl InternedStacks {
    /// The tables that this plan's layouts refer to.
    pub fn tables(plan: &Plan) -> Vec<TableId> {
        let fields = plan.layouts.iter().flat_map(|layout| &layout.fields);
        let mut tables: Vec<TableId> = fields
            .filter_map(|field| match field.slot.shape {
                Shape::InternedStack { table, .. } => Some(table),
                _ => None,
            })
            .collect();
        tables.sort_unstable();
        tables.dedup();
        tables
    }

    /// Whether it holds the stack whose key `bytes` start with.
    pub(super) fn has(&self, table: TableId, bytes: &[u8]) -> bool {
        u64_at(bytes, 0).is_some_and(|id| self.0.contains_key(&(table, id)))
    }

    pub fn add(&mut self, table: TableId, snapshot: Snapshot) {
        let rows = snapshot.rows.into_iter();
        self.0.extend(rows.filter_map(|(key, cells)| Some(((table, u64_at(&key, 0)?), cells))));
    }
}

pub struct Decoder<'a, 's> {
    pub plan: &'a Plan,
    pub sites: &'a [SiteInfo],
    pub interned: &'a InternedStacks,
    pub symbolizer: &'s mut dyn Symbolizer,
}

impl<'a> Decoder<'a, '_> {
    pub fn layout(&self, bytes: &[u8]) -> Option<&'a Layout> {
        self.plan.layouts.get(u32_at(bytes, Header::LAYOUT)? as usize)
    }

    /// Reads a record that starts with a [`Header`] over `event`, whose room is used again.
    pub fn event(
        &mut self,
        layout: &'a Layout,
        bytes: &'a [u8],
        event: &mut Event<'a>,
    ) -> Option<()> {
        let comm = until_nul(bytes.get(Header::COMM as usize..Header::SIZE as usize)?);
        event.comm = (!comm.is_empty()).then(|| String::from_utf8_lossy(comm));
        event.site = u32_at(bytes, Header::SITE)?;
        event.probe = &self.sites.get(event.site as usize)?.probe;
        event.time = u64_at(bytes, Header::TIME)?;
        event.cpu = u32_at(bytes, Header::CPU)?;
        event.pid = id_at(bytes, Header::PID);
        event.tid = id_at(bytes, Header::TID);
        event.uid = id_at(bytes, Header::UID);
        event.values.clear();
        event.stacks = self.fields(layout, bytes, Some(event.time), &mut event.values);
        Some(())
    }

    /// The values and stacks of a row's key. An empty key has none.
    pub fn key(&mut self, bytes: &'a [u8]) -> Option<(Vec<Named<'a>>, Stacks)> {
        if bytes.is_empty() {
            return Some(Default::default());
        }
        let mut values = Vec::new();
        let stacks = self.fields(self.layout(bytes)?, bytes, None, &mut values);
        Some((values, stacks))
    }

    fn fields(
        &mut self,
        layout: &'a Layout,
        bytes: &'a [u8],
        time: Option<u64>,
        values: &mut Vec<Named<'a>>,
    ) -> Stacks {
        let mut stacks = Stacks::default();
        for field in &layout.fields {
            let slot = &field.slot;
            // Most values are integers that are there. Built in place, they take a fraction of the time.
            if let Shape::Integer(bits, style) = &slot.shape
                && status_of(slot, bytes).is_none()
                && let Some(number) =
                    bytes.get(slot.offset as usize..).and_then(|own| integer(own, *bits))
            {
                values.push((Cow::Borrowed(&field.name), styled(number, *bits, style)));
                continue;
            }
            let is_stack = matches!(slot.shape, Shape::Stack { .. } | Shape::InternedStack { .. });
            if is_stack && field.name == Stacks::KERNEL {
                stacks.kernel = Some(self.stack(slot, bytes, time));
            } else if is_stack && field.name == Stacks::USER {
                stacks.user = Some(self.stack(slot, bytes, time));
            } else {
                values.push((Cow::Borrowed(&field.name), self.value(slot, bytes, time)));
            }
        }
        stacks
    }

    pub(super) fn value(
        &mut self,
        slot: &'a Slot,
        bytes: &'a [u8],
        time: Option<u64>,
    ) -> Value<'a> {
        // Any status, `truncated` too, means that the handler gave up on the value, so its room may
        // hold an earlier hit's bytes. A value that was merely cut shows that by its length.
        match status_of(slot, bytes) {
            None => self.content(slot, bytes, time).unwrap_or(Value::Absent(Status::Fault)),
            Some(status) => Value::Absent(status),
        }
    }

    fn content(&mut self, slot: &'a Slot, bytes: &'a [u8], time: Option<u64>) -> Option<Value<'a>> {
        let own = bytes.get(slot.offset as usize..).unwrap_or_default();
        Some(match &slot.shape {
            Shape::Absent(status) => Value::Absent(*status),
            Shape::Integer(bits, style) => styled(integer(own, *bits)?, *bits, style),
            Shape::Bool(bits) => Value::Bool(integer(own, *bits)? != 0),
            Shape::Enum(bits, names) => {
                let number = integer(own, *bits)?;
                name_of(number, names).map_or(Value::Integer(number, Gloss::None), Value::Word)
            }
            Shape::Float { size: 4 } => Value::Single(u32_at(own, 0)?),
            Shape::Float { size: 8 } => Value::Double(u64_at(own, 0)?),
            Shape::Float { size: 10 } => Value::Double(extended_float(own)?.to_bits()),
            Shape::Pointer => Value::Hex(u64_at(own, 0)?),
            Shape::Symbol | Shape::Caller => {
                let address = u64_at(own, 0)?;
                let moment = Moment { pid: id_at(own, 8), time };
                let name = match slot.shape {
                    _ if address == 0 => None,
                    Shape::Caller => self.symbolizer.caller(moment, address),
                    _ => self.symbolizer.symbol(moment, address),
                };
                name.map_or(Value::Hex(address), |name| Value::Word(name.into()))
            }
            Shape::String { size, max } => string(own.get(..*size as usize)?, *max),
            Shape::BoundedString { size, max, length } => {
                let length = match self.value(length, bytes, time) {
                    Value::Integer(length, _) => u32::try_from(length).unwrap_or(*size),
                    _ => *size,
                };
                string(own.get(..length.min(*size) as usize)?, *max)
            }
            Shape::Label => Value::Word(self.plan.labels.get(u32_at(own, 0)? as usize)?.into()),
            Shape::IpAddress { size } => {
                let address = match size {
                    4 => IpAddr::from(*own.first_chunk::<4>()?),
                    _ => IpAddr::from(*own.first_chunk::<16>()?),
                };
                Value::Word(address.to_string().into())
            }
            Shape::Bytes { max, count } => {
                let count = count_of(*count, bytes)?;
                let kept = own.get(..count.min(*max as usize))?;
                Value::Word(hex::encode(kept).into()).truncated_if(kept.len() < count)
            }
            Shape::List { items, count } => {
                let count = count_of(*count, bytes)?;
                let kept = items.iter().take(count).map(|item| self.value(item, bytes, time));
                Value::List(kept.collect()).truncated_if(items.len() < count)
            }
            Shape::Struct(members) => Value::Struct(
                members
                    .iter()
                    .map(|member| ((&member.name).into(), self.value(&member.slot, bytes, time)))
                    .collect(),
            ),
            // Only scripts have these within a value, and their reader takes them itself.
            Shape::Rendered(_)
            | Shape::Stack { .. }
            | Shape::InternedStack { .. }
            | Shape::Float { .. } => Value::Absent(Status::Unsupported),
        })
    }

    pub(super) fn stack(&mut self, slot: &Slot, bytes: &[u8], time: Option<u64>) -> Stack {
        let own = bytes.get(slot.offset as usize..).unwrap_or_default();
        let stack = match (status_of(slot, bytes), &slot.shape) {
            (Some(status), _) => Err(status),
            (None, Shape::Stack { form, size }) => {
                self.named_stack(own, *form, *size, time).ok_or(Status::Fault)
            }
            // A stack is missing from its table when that was full.
            (None, Shape::InternedStack { form, size, table }) => u64_at(own, 0)
                .and_then(|id| self.interned.0.get(&(*table, id)))
                .and_then(|cells| self.named_stack(bytemuck::cast_slice(cells), *form, *size, time))
                .ok_or(Status::Truncated),
            (None, _) => Err(Status::Unsupported),
        };
        stack.unwrap_or_else(|status| Stack { frames: Vec::new(), status: Some(status) })
    }

    fn named_stack(
        &mut self,
        own: &[u8],
        form: StackForm,
        size: u32,
        time: Option<u64>,
    ) -> Option<Stack> {
        let length = u32_at(own, StackHeader::LENGTH)?.min(size);
        Some(self.symbolizer.stack(&RawStack {
            site: u32_at(own, StackHeader::SITE)?,
            moment: Moment { pid: id_at(own, StackHeader::PID), time },
            form,
            bytes: own.get(StackHeader::SIZE as usize..)?.get(..length as usize)?,
            is_full: length == size,
        }))
    }
}

/// A number that a record carries for user space to act on, extended to 64 bits.
pub fn sample_input(slot: &Slot, bytes: &[u8]) -> Option<u64> {
    if status_of(slot, bytes).is_some() {
        return None;
    }
    let own = bytes.get(slot.offset as usize..)?;
    match slot.shape {
        Shape::Integer(bits, _) | Shape::Bool(bits) | Shape::Enum(bits, _) => {
            integer(own, bits).map(|number| number as u64)
        }
        _ => u64_at(own, 0),
    }
}

pub(super) fn status_of(slot: &Slot, bytes: &[u8]) -> Option<Status> {
    if let Shape::Absent(status) = slot.shape {
        return Some(status);
    }
    match bytes.get(slot.status? as usize) {
        Some(0) => None,
        code => code.and_then(|code| Status::from_code(*code)).or(Some(Status::Fault)),
    }
}

#[inline]
pub(super) fn integer(own: &[u8], bits: Bits) -> Option<i128> {
    let (shift, count) = (u32::from(bits.shift % 8), u32::from(bits.count.clamp(1, 64)));
    let word = match u64_at(own, 0) {
        Some(word) if shift + count <= 64 => word >> shift,
        _ => {
            let bytes = own.get(..(shift + count).div_ceil(8) as usize)?;
            (bytes.iter().rev().fold(0, |raw, byte| raw << 8 | u128::from(*byte)) >> shift) as u64
        }
    };
    let spare = 64 - count;
    Some(match bits.signed {
        true => ((word << spare).cast_signed() >> spare).into(),
        false => (word << spare >> spare).into(),
    })
}

#[inline]
fn styled(number: i128, bits: Bits, style: &Style) -> Value<'_> {
    let gloss = match style {
        Style::Hex => {
            return Value::Hex(number as u64 & u64::MAX >> (64 - bits.count.clamp(1, 64)));
        }
        Style::Char => Gloss::Char,
        Style::Duration => Gloss::Duration,
        Style::Errno if (-4095..0).contains(&number) => {
            errno_name(-number as i64).map_or(Gloss::None, |name| Gloss::Name(name.into()))
        }
        Style::Named(names) => name_of(number, names).map_or(Gloss::None, Gloss::Name),
        Style::Decimal | Style::Errno => Gloss::None,
    };
    Value::Integer(number, gloss)
}

fn string(room: &[u8], max: u32) -> Value<'_> {
    let text = until_nul(room);
    let kept = text.get(..max as usize).unwrap_or(text);
    Value::string(kept).truncated_if(kept.len() < text.len())
}

fn name_of(number: i128, names: &Names) -> Option<Cow<'_, str>> {
    names.iter().find(|(value, _)| *value == number as u64).map(|(_, name)| name.into())
}

/// The x87's 80-bit form: a 64-bit mantissa with its leading one, 15 bits of exponent, the sign.
fn extended_float(own: &[u8]) -> Option<f64> {
    let mantissa = u64_at(own, 0)?;
    let top = u16::from_le_bytes(*own.get(8..)?.first_chunk()?);
    let magnitude = match top & 0x7fff {
        0x7fff if mantissa << 1 == 0 => f64::INFINITY,
        0x7fff => f64::NAN,
        exponent => mantissa as f64 / 2f64.powi(63) * (f64::from(exponent) - 16383.0).exp2(),
    };
    Some(if top & 0x8000 == 0 { magnitude } else { -magnitude })
}

pub(super) fn count_of(count: Count, bytes: &[u8]) -> Option<usize> {
    let count = match count {
        Count::Fixed(count) => count,
        Count::At(offset) => u64_at(bytes, offset)?,
    };
    Some(usize::try_from(count).unwrap_or(usize::MAX))
}

fn id_at(bytes: &[u8], offset: u32) -> Option<u32> {
    u32_at(bytes, offset).filter(|id| *id != UNKNOWN)
}

fn u32_at(bytes: &[u8], offset: u32) -> Option<u32> {
    bytes.get(offset as usize..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], offset: u32) -> Option<u64> {
    bytes.get(offset as usize..)?.first_chunk().copied().map(u64::from_le_bytes)
}
