//! Where a value's bits are at one site, in the plan's terms.

use std::fmt;
use std::rc::Rc;

use probe_common::Status;
use probe_common::plan::{BinaryOp, BufferRange, Expr, Space, Stmt, Width};

#[derive(Clone, Debug)]
pub enum Location {
    Memory(Space, Expr),
    /// The low bits of a word; the others may hold anything.
    Word(Expr),
    Constant(Rc<[u8]>),
    /// In a buffer of the handler, once the statements have run.
    Buffer(BufferRange, Vec<Stmt>),
    /// Parts with their sizes in bits, lowest first.
    Pieces(Vec<(u64, Location)>),
    /// A pointer that was optimised away, while what it points to is here.
    PointerTo(Box<Location>),
    Absent(Status),
}

impl Location {
    pub const OPTIMIZED_OUT: Self = Self::Absent(Status::OptimizedOut);

    pub fn word(value: Expr) -> Self {
        match value {
            Expr::Absent(status) => Self::Absent(status),
            value => Self::Word(value),
        }
    }

    pub fn memory(space: Space, address: Expr) -> Self {
        match address {
            Expr::Absent(status) => Self::Absent(status),
            address => Self::Memory(space, address),
        }
    }

    /// What starts so many bytes further on and is at most `size` bytes long.
    pub fn part(&self, offset: u64, size: Option<u64>) -> Self {
        match self {
            Self::Memory(space, address) => Self::Memory(*space, address.clone().plus(offset)),
            Self::Word(value) if offset < 8 => {
                Self::Word(value.clone().with_const(BinaryOp::Shr { signed: false }, offset * 8))
            }
            Self::Constant(bytes) => bytes
                .get(offset as usize..)
                .map_or(Self::OPTIMIZED_OUT, |rest| Self::Constant(rest.into())),
            Self::Buffer(range, fill) if offset < range.len.into() => {
                Self::Buffer(range.part(offset as u32, range.len - offset as u32), fill.clone())
            }
            Self::Pieces(pieces) => {
                let end =
                    size.map_or(u64::MAX, |size| offset.saturating_add(size).saturating_mul(8));
                let cut = |(piece, skip, bits): (&Self, u64, u64)| match skip % 8 {
                    0 => (bits, piece.part(skip / 8, Some(bits.div_ceil(8)))),
                    _ => (bits, Self::word(piece.bits(skip, bits.min(64) as u8))),
                };
                let mut parts: Vec<_> =
                    overlapping(pieces, offset.saturating_mul(8), end).map(cut).collect();
                match parts.as_slice() {
                    [] => Self::OPTIMIZED_OUT,
                    [(bits, _)] if Some(*bits) == size.map(|size| size.saturating_mul(8)) => {
                        parts.remove(0).1
                    }
                    _ => Self::Pieces(parts),
                }
            }
            Self::PointerTo(_) if offset == 0 => self.clone(),
            Self::Absent(status) => Self::Absent(*status),
            Self::Word(_) | Self::Buffer(..) | Self::PointerTo(_) => Self::OPTIMIZED_OUT,
        }
    }

    /// A word whose low `count` bits (1 to 64) are those at `offset`. The others may hold anything.
    pub fn bits(&self, offset: u64, count: u8) -> Expr {
        let missing = Expr::Absent(Status::OptimizedOut);
        let (first, shift) = (offset / 8, offset % 8);
        let size = (shift + u64::from(count)).div_ceil(8);
        match self {
            Self::Word(value) if offset.saturating_add(count.into()) <= 64 => {
                value.clone().with_const(BinaryOp::Shr { signed: false }, offset)
            }
            Self::Memory(space, address) => gather(size, shift, |at, width| {
                Expr::load(*space, width, address.clone().plus(first.wrapping_add(at)))
            }),
            Self::Buffer(range, fill) if first + size <= range.len.into() => {
                gather(size, shift, |at, width| range.peek((first + at) as u32, width))
                    .after(fill.clone())
            }
            Self::Constant(bytes) => {
                bytes.get(first as usize..(first + size) as usize).map_or(missing, |bytes| {
                    Expr::Const(
                        (bytes
                            .iter()
                            .rev()
                            .fold(0u128, |number, byte| number << 8 | u128::from(*byte))
                            >> shift) as u64,
                    )
                })
            }
            Self::Pieces(pieces) => {
                let (mut word, mut filled) = (Expr::Const(0), 0u64);
                for (piece, skip, bits) in
                    overlapping(pieces, offset, offset.saturating_add(count.into()))
                {
                    word = word.binary(
                        BinaryOp::Or,
                        piece
                            .bits(skip, bits as u8)
                            .extend(bits as u8, false)
                            .with_const(BinaryOp::Shl, filled),
                    );
                    filled += bits;
                }
                if filled == u64::from(count) { word } else { missing }
            }
            Self::Absent(status) => Expr::Absent(*status),
            Self::Word(_) | Self::Buffer(..) | Self::PointerTo(_) => missing,
        }
    }

    /// The same place, but every read of it first runs these statements.
    pub fn after(self, steps: &[Stmt]) -> Self {
        match self {
            _ if steps.is_empty() => self,
            Self::Memory(space, address) => Self::memory(space, address.after(steps.to_vec())),
            Self::Word(value) => Self::word(value.after(steps.to_vec())),
            Self::Buffer(range, fill) => Self::Buffer(range, [steps, &fill].concat()),
            Self::Constant(ref bytes) => {
                let piece = |(at, width): (u32, Width)| {
                    (width.bits().into(), Self::word(self.bits(u64::from(at) * 8, width.bits())))
                };
                Self::Pieces(words(bytes.len() as u32).map(piece).collect()).after(steps)
            }
            Self::Pieces(pieces) => {
                Self::Pieces(pieces.into_iter().map(|(bits, it)| (bits, it.after(steps))).collect())
            }
            Self::PointerTo(target) => Self::PointerTo(Box::new(target.after(steps))),
            Self::Absent(status) => Self::word(Expr::Absent(status).after(steps.to_vec())),
        }
    }

    /// How many of the plan's expressions and statements it is made of. A long constant counts as several.
    pub fn node_count(&self) -> usize {
        match self {
            Self::Memory(_, value) | Self::Word(value) => value.node_count(),
            Self::Buffer(_, fill) => fill.iter().map(Stmt::node_count).sum(),
            Self::Pieces(pieces) => pieces.iter().map(|(_, piece)| piece.node_count()).sum(),
            Self::PointerTo(target) => target.node_count(),
            Self::Constant(bytes) => bytes.len() / 256,
            Self::Absent(_) => 0,
        }
    }

    /// Why none of it can be had, if that is so.
    pub fn absence(&self) -> Option<Status> {
        match self {
            Self::Absent(status) => Some(*status),
            Self::Pieces(pieces) => pieces
                .iter()
                .map(|(_, piece)| piece.absence())
                .collect::<Option<Vec<_>>>()?
                .into_iter()
                .max(),
            _ => None,
        }
    }
}

/// The pieces that hold the bits from `start` to `end`: each with the bits to skip in it and to take.
fn overlapping(
    pieces: &[(u64, Location)],
    start: u64,
    end: u64,
) -> impl Iterator<Item = (&Location, u64, u64)> {
    let mut next = 0u64;
    pieces.iter().filter_map(move |(bits, piece)| {
        let own = next..next.saturating_add(*bits);
        next = own.end;
        let (from, to) = (own.start.max(start), own.end.min(end));
        (from < to).then(|| (piece, from - own.start, to - from))
    })
}

/// Reads exactly `size` bytes (at most 9), since the next might not be readable, and drops `shift` low bits.
fn gather(size: u64, shift: u64, read: impl Fn(u64, Width) -> Expr) -> Expr {
    words(size as u32).fold(Expr::Const(0), |word, (at, width)| {
        let placed = match u64::from(at) {
            0 => read(0, width).with_const(BinaryOp::Shr { signed: false }, shift),
            at => read(at, width).with_const(BinaryOp::Shl, at * 8 - shift),
        };
        word.binary(BinaryOp::Or, placed)
    })
}

/// The offsets and widths of the fewest loads that cover exactly so many bytes.
pub fn words(size: u32) -> impl Iterator<Item = (u32, Width)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let width = Width::ALL.into_iter().rfind(|width| width.bytes() <= size - next)?;
        next += width.bytes();
        Some((next - width.bytes(), width))
    })
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory(_, address) => write!(f, "[{address}]"),
            Self::Word(value) => write!(f, "{value}"),
            Self::Constant(_) => f.write_str("a constant"),
            Self::Buffer(..) => f.write_str("a copy"),
            Self::Pieces(pieces) => {
                let pieces: Vec<_> =
                    pieces.iter().map(|(bits, piece)| format!("{bits} bits: {piece}")).collect();
                write!(f, "{{{}}}", pieces.join(", "))
            }
            Self::PointerTo(target) => write!(f, "no pointer, but its target: {target}"),
            Self::Absent(_) => f.write_str("nowhere"),
        }
    }
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn pieces_read_like_the_whole(whole: u128, cut in 64..128u64, second in 1..64u64, offset in 0..64u64, count in 1..=64u8) {
            let word = |from: u64| Location::Word(Expr::Const((whole >> from) as u64));
            let second = second.max(cut - 64);
            let pieces = Location::Pieces(vec![(second, word(0)), (cut - second, word(second)), (128 - cut, word(cut))]);
            let want = Expr::Const((whole >> offset) as u64).extend(count, false);
            for location in [pieces, Location::Constant(whole.to_le_bytes().into())] {
                prop_assert_eq!(&location.bits(offset, count).extend(count, false), &want);
                prop_assert_eq!(&location.part(offset / 8, None).bits(offset % 8, count).extend(count, false), &want);
            }
        }
    }
}
