//! Decoding the content of library types: what lies in a record's tail, and alternatives.

use probe_common::record::{Alternative, CollectionKind, Slot, TailHeader};

use super::Decoder;
use super::numbers::{u32_at, u64_at};
use crate::value::Value;

/// The bytes from the start of a value's content on, how many pieces it has, and whether the
/// source had more.
pub(super) fn tail<'r>(header: &[u8], bytes: &'r [u8]) -> Option<(&'r [u8], usize, bool)> {
    let (total, kept) = (u64_at(header, TailHeader::TOTAL)?, u32_at(header, TailHeader::KEPT)?);
    let content = bytes.get(u32_at(header, TailHeader::START)? as usize..)?;
    Some((content, kept as usize, u64::from(kept) < total))
}

impl<'a> Decoder<'a> {
    pub(super) fn collection<'r>(
        &mut self,
        (item, stride, kind): (&'r Slot, u32, CollectionKind),
        header: &[u8],
        bytes: &'r [u8],
        time: Option<u64>,
    ) -> Option<Value<'r>>
    where
        'a: 'r,
    {
        let (content, kept, is_cut) = tail(header, bytes)?;
        let stride = stride.max(1) as usize;
        content.get(..kept.checked_mul(stride)?)?;
        let mut items: Vec<_> =
            (0..kept).map(|at| self.value(item, &content[at * stride..], time)).collect();
        if kind.is_hashed {
            items.sort();
        }
        Some(if kind.is_map { Value::Map(items) } else { Value::List(items) }.truncated_if(is_cut))
    }

    pub(super) fn alternative<'r>(
        &mut self,
        alternative: &'r Alternative,
        bytes: &'r [u8],
        time: Option<u64>,
    ) -> Value<'r>
    where
        'a: 'r,
    {
        let mut value = |slot| self.value(slot, bytes, time);
        match alternative {
            Alternative::Word(name) => Value::Word(name.into()),
            Alternative::Variant(name, slot) => Value::Variant(name.into(), Box::new(value(slot))),
            Alternative::TupleVariant(name, slots) => Value::Variant(
                name.into(),
                Box::new(Value::Tuple(slots.iter().map(value).collect())),
            ),
            Alternative::Object(name, slot) => Value::Object(name.into(), Box::new(value(slot))),
            Alternative::Plain(slot) => value(slot),
        }
    }
}
