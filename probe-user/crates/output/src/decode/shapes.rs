//! Decoding one value by its shape.

use std::borrow::Cow;

use probe_common::Status;
use probe_common::record::{Bits, Names, Shape, Slot, SourcePart, Style, until_nul};
use probe_common::script::Convention;
use probe_common::stack::{Frame, Moment, SymbolOffset};

use super::Decoder;
use super::collections::tail;
use super::meanings::{error_name, explained, meant};
use super::numbers::{
    count_of, extended_float, id_at, integer, quadruple_float, status_of, u32_at, u64_at,
};
use crate::value::{Gloss, Remark, Value};

impl<'a> Decoder<'a> {
    #[inline]
    pub(crate) fn value<'r>(
        &mut self,
        slot: &'r Slot,
        bytes: &'r [u8],
        time: Option<u64>,
    ) -> Value<'r>
    where
        'a: 'r,
    {
        // Any status, `truncated` too, means that the handler gave up on the value, so its room may
        // hold an earlier hit's bytes. A value that was merely cut shows that by its length.
        match status_of(slot, bytes) {
            None => self.content(slot, bytes, time).unwrap_or(Value::Absent(Status::Fault)),
            Some(Status::Truncated) if slot.shape.stack_side().is_some() => {
                Value::Stack(self.stack(slot, bytes, time))
            }
            Some(status) => Value::Absent(status),
        }
    }

    /// `None` where bytes are missing.
    fn content<'r>(
        &mut self,
        slot: &'r Slot,
        bytes: &'r [u8],
        time: Option<u64>,
    ) -> Option<Value<'r>>
    where
        'a: 'r,
    {
        let own = bytes.get(slot.offset as usize..).unwrap_or_default();
        let like_bpftrace = self.plan.convention == Convention::Bpftrace;
        Some(match &slot.shape {
            Shape::Absent(status) => Value::Absent(*status),
            Shape::Integer(bits, style) => styled(integer(own, *bits)?, *bits, style),
            Shape::Bool(bits) => Value::Bool(integer(own, *bits)? != 0),
            Shape::Enum(bits, names) => {
                let number = integer(own, *bits)?;
                match name_of(number, names) {
                    Some(name) if like_bpftrace => Value::Enumerator(number, name),
                    Some(name) => Value::Word(name),
                    None => Value::Integer(number, Gloss::None),
                }
            }
            Shape::Float { size: 4 } if like_bpftrace => {
                Value::Double(f64::from(f32::from_bits(u32_at(own, 0)?)).to_bits())
            }
            Shape::Float { size: 4 } => Value::Single(u32_at(own, 0)?),
            Shape::Float { size: 8 } => Value::Double(u64_at(own, 0)?),
            Shape::Float { size: 10 } => Value::Double(extended_float(own)?.to_bits()),
            Shape::Float { size: 16 } => Value::Double(quadruple_float(own)?.to_bits()),
            Shape::Float { .. } => Value::Absent(Status::Unsupported),
            Shape::Pointer => Value::Hex(u64_at(own, 0)?),
            Shape::KernelPointer => {
                let address = u64_at(own, 0)?;
                match error_name(address.cast_signed().into()) {
                    Some(name) => {
                        Value::Explained(Box::new(Value::Hex(address)), Remark::After(name.into()))
                    }
                    None => Value::Hex(address),
                }
            }
            Shape::Explained { slots, replaces } => {
                let [value, detail] = slots.each_ref().map(|slot| self.value(slot, bytes, time));
                explained(value, &detail, *replaces)
            }
            Shape::Symbol | Shape::Caller => {
                let address = u64_at(own, 0)?;
                let moment = Moment { pid: id_at(own, 8), time };
                let name = match slot.shape {
                    _ if address == 0 => None,
                    Shape::Caller => self
                        .symbolizer
                        .caller(moment, address)
                        .map(|name| SymbolOffset { name, offset: 0 }),
                    _ => self.symbolizer.symbol(moment, address),
                };
                match name {
                    // `ksym` and `usym` drop the offset, so that a function has one row in a map.
                    Some(symbol) if like_bpftrace => Value::Text(symbol.name.into()),
                    Some(SymbolOffset { name, offset: 0 }) => Value::Word(name.into()),
                    Some(SymbolOffset { name, offset }) => {
                        Value::Word(format!("{name}+{offset:#x}").into())
                    }
                    None if matches!(slot.shape, Shape::Caller)
                        && self.symbolizer.is_return_hook(moment, address) =>
                    {
                        Value::Absent(Status::Unsupported)
                    }
                    None => Value::Hex(address),
                }
            }
            Shape::Source { part, is_past } => {
                let (address, moment) = (u64_at(own, 0)?, Moment { pid: id_at(own, 8), time });
                source_part(self.symbolizer.frame(moment, address, *is_past).as_deref(), *part)
            }
            Shape::String { size, max } => {
                match (string(own.get(..*size as usize)?, *max), &self.plan.cut_mark) {
                    (Value::Truncated(_), Some(mark)) if !self.keeps_cuts => {
                        Value::string(&[own.get(..*max as usize)?, mark.as_bytes()].concat())
                            .detached()
                    }
                    (whole, _) => whole,
                }
            }
            Shape::BoundedString { size, max, length } => {
                let length = match self.value(length, bytes, time) {
                    Value::Integer(length, _) => u32::try_from(length).unwrap_or(*size),
                    _ => *size,
                };
                string(own.get(..length.min(*size) as usize)?, *max)
            }
            Shape::Text { size, max } => {
                let length = u64_at(own, *size)?;
                let kept = own.get(..length.min((*max).into()) as usize)?;
                Value::string(kept).truncated_if(length > (*max).into())
            }
            Shape::TailText => {
                let (content, kept, is_cut) = tail(own, bytes)?;
                Value::string(content.get(..kept)?).truncated_if(is_cut)
            }
            Shape::Collection { item, stride, kind } => {
                self.collection((item, *stride, *kind), own, bytes, time)?
            }
            Shape::Choice(all) => self.alternative(all.get(u32_at(own, 0)? as usize)?, bytes, time),
            Shape::Packed { slot, .. } => self.value(slot, own, time),
            Shape::Label => Value::Word(self.plan.labels.get(u32_at(own, 0)? as usize)?.into()),
            Shape::Bytes { max, count } => {
                let (count, room) = count_of(*count, own)?;
                let kept = room.get(..count.min(*max as usize))?;
                Value::Bytes(kept.into()).truncated_if(kept.len() < count)
            }
            Shape::List { items, count } => {
                let (count, _) = count_of(*count, own)?;
                let kept = items.iter().take(count).map(|item| self.value(item, bytes, time));
                Value::List(kept.collect()).truncated_if(items.len() < count)
            }
            Shape::Struct(members) => {
                let values = members.iter().map(|member| self.value(&member.slot, bytes, time));
                if like_bpftrace && slot.shape.tuple().is_some() {
                    Value::Tuple(values.collect())
                } else {
                    Value::Struct(members.iter().map(|it| (&it.name).into()).zip(values).collect())
                }
            }
            Shape::Path => Value::Absent(Status::Unsupported),
            Shape::Rendered(rendering) => self.renderer.render(rendering, own)?,
            Shape::Stack { .. } | Shape::InternedStack { .. } | Shape::SentStack(..) => {
                Value::Stack(self.stack(slot, bytes, time))
            }
        })
    }
}

#[inline]
pub(super) fn styled(number: i128, bits: Bits, style: &Style) -> Value<'_> {
    let unsigned = || number as u64 & u64::MAX >> (64 - bits.count.clamp(1, 64));
    let gloss = match style {
        Style::Hex => return Value::Hex(unsigned()),
        Style::Octal => return Value::octal(unsigned()),
        Style::Meaning(meaning) => return meant(number, bits, meaning),
        Style::Char if bits.count == 32 => {
            let character = u32::try_from(number).ok().and_then(char::from_u32);
            character.map_or(Gloss::None, |it| Gloss::Name(format!("{it:?}").into()))
        }
        Style::Char => Gloss::Char,
        Style::Duration => Gloss::Duration,
        Style::Errno => error_name(number).map_or(Gloss::None, |name| Gloss::Name(name.into())),
        Style::Named(names) => name_of(number, names).map_or(Gloss::None, Gloss::Name),
        Style::Decimal => Gloss::None,
    };
    Value::Integer(number, gloss)
}

fn source_part(frame: Option<&Frame>, part: SourcePart) -> Value<'static> {
    let word = |text: &Option<String>| Some(Value::Word(text.clone()?.into()));
    let known = frame.and_then(|frame| match part {
        SourcePart::Function => word(&frame.function).or(frame.address.map(Value::Hex)),
        SourcePart::File => word(&frame.file),
        SourcePart::Line => Some(Value::Integer(frame.line?.into(), Gloss::None)),
    });
    known.unwrap_or(Value::Absent(Status::Undefined))
}

fn string(room: &[u8], max: u32) -> Value<'_> {
    let text = until_nul(room);
    let kept = text.get(..max as usize).unwrap_or(text);
    Value::string(kept).truncated_if(kept.len() < text.len())
}

fn name_of(number: i128, names: &Names) -> Option<Cow<'_, str>> {
    names.iter().find(|(value, _)| *value == number as u64).map(|(_, name)| name.into())
}
