//! Reading numbers and statuses out of a record. Each gives `None` where bytes are missing.

use probe_common::Status;
use probe_common::record::{Bits, Count, Shape, Slot, UNKNOWN};

/// The number that a sample brings for an aggregate, extended to 64 bits.
pub(crate) fn sample_input(slot: &Slot, bytes: &[u8]) -> Option<u64> {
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

#[inline]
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

/// The x87's 80-bit form: a 64-bit mantissa with its leading one, 15 bits of exponent, the sign.
pub(super) fn extended_float(own: &[u8]) -> Option<f64> {
    Some(wide_float(u64_at(own, 0)?, u16::from_le_bytes(*own.get(8..)?.first_chunk()?)))
}

/// IEEE's 128-bit form. It has the same exponent and sign, after 112 bits without the leading one.
pub(super) fn quadruple_float(own: &[u8]) -> Option<f64> {
    let bits = u128::from_le_bytes(*own.first_chunk()?);
    let top = (bits >> 112) as u16;
    Some(wide_float((bits >> 49) as u64 | 1 << 63, top))
}

fn wide_float(mantissa: u64, top: u16) -> f64 {
    let magnitude = match top & 0x7fff {
        0x7fff if mantissa << 1 == 0 => f64::INFINITY,
        0x7fff => f64::NAN,
        exponent => mantissa as f64 / 2f64.powi(63) * (f64::from(exponent) - 16383.0).exp2(),
    };
    if top & 0x8000 == 0 { magnitude } else { -magnitude }
}

/// The count of a slot with these bytes, and the bytes that follow it.
pub(super) fn count_of(count: Count, own: &[u8]) -> Option<(usize, &[u8])> {
    let (count, rest) = match count {
        Count::Fixed(count) => (count, own),
        Count::Leading => (u64_at(own, 0)?, own.get(8..)?),
    };
    Some((usize::try_from(count).unwrap_or(usize::MAX), rest))
}

#[inline]
pub(super) fn id_at(bytes: &[u8], offset: u32) -> Option<u32> {
    u32_at(bytes, offset).filter(|id| *id != UNKNOWN)
}

#[inline]
pub(super) fn u32_at(bytes: &[u8], offset: u32) -> Option<u32> {
    bytes.get(offset as usize..)?.first_chunk().copied().map(u32::from_le_bytes)
}

#[inline]
pub(super) fn u64_at(bytes: &[u8], offset: u32) -> Option<u64> {
    bytes.get(offset as usize..)?.first_chunk().copied().map(u64::from_le_bytes)
}
