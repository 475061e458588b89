//! Where a value is passed, and what several possible places have in common.

use std::ops::Range;

use probe_common::arch::Register;

use crate::arch::Place;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Passed {
    /// The bytes between them are padding.
    Pieces(Vec<Piece>),
    /// The value's address is there. For a result, it is there at the entry.
    Address(Place),
    /// LLVM has passed parts of it in place of its address.
    Promoted,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub bytes: Range<u64>,
    pub carrier: Carrier,
    /// Only its lowest bit counts.
    pub is_flag: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    At(Place),
    /// A vector register, which probes can't read.
    Vector,
    /// It may not be passed at all.
    Dropped,
    Unknown,
}

/// What the debug info and the code show of a parameter at the entry.
#[derive(Clone, Copy, PartialEq)]
pub enum Sighting {
    /// Its bytes from this offset on are there.
    Bytes(u64, Place),
    Address(Place),
    /// LLVM describes a value on the stack just as one whose address is on the stack.
    Slot(i64),
}

impl Passed {
    /// Whether a parameter that is passed so can have been seen like that.
    pub(super) fn shows(&self, sighting: Sighting) -> bool {
        match (self, sighting) {
            (Self::Pieces(pieces), Sighting::Bytes(offset, place)) => {
                pieces.iter().any(|piece| piece.place_of(offset) == Some(place))
            }
            (Self::Pieces(_), Sighting::Slot(at)) => {
                self.shows(Sighting::Bytes(0, Place::Stack(at)))
            }
            (Self::Address(own), Sighting::Address(place)) => *own == place,
            (Self::Address(own), Sighting::Slot(at)) => *own == Place::Stack(at),
            (Self::Promoted, Sighting::Bytes(..)) => true,
            _ => false,
        }
    }

    pub(super) fn last_register(&self) -> Option<Register> {
        let Self::Pieces(pieces) = self else { return None };
        pieces.iter().rev().find_map(|piece| match piece.carrier {
            Carrier::At(Place::Register(register)) => Some(register),
            _ => None,
        })
    }
}

impl Piece {
    pub fn size(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// The place that starts with the value's byte at this offset.
    fn place_of(&self, offset: u64) -> Option<Place> {
        let within = self.bytes.contains(&offset).then(|| offset - self.bytes.start)?;
        match self.carrier {
            Carrier::At(Place::Stack(at)) => Some(Place::Stack(at.saturating_add_unsigned(within))),
            Carrier::At(place) if within == 0 => Some(place),
            _ => None,
        }
    }

    /// Whether this has all the bytes of another piece, in the same place.
    fn covers(&self, other: &Self) -> bool {
        self.bytes.end >= other.bytes.end
            && match other.carrier {
                Carrier::At(place) => self.place_of(other.bytes.start) == Some(place),
                carrier => self.carrier == carrier && self.bytes.start <= other.bytes.start,
            }
    }
}

/// What all the ways have in common.
pub(super) fn common(ways: Vec<Passed>) -> Passed {
    let lists: Option<Vec<&Vec<Piece>>> = (ways.iter())
        .map(|way| if let Passed::Pieces(pieces) = way { Some(pieces) } else { None })
        .collect();
    let Some(lists) = lists.filter(|lists| !lists.is_empty()) else {
        let first = ways.first().filter(|first| ways.iter().all(|way| way == *first));
        return first.cloned().unwrap_or(Passed::Unknown);
    };
    // The scalars of a pair are finer than C's words, which take in the padding.
    let fineness = |list: &&&Vec<Piece>| {
        (list.len(), std::cmp::Reverse(list.iter().map(Piece::size).sum::<u64>()))
    };
    let agreed = |piece: &Piece| {
        let is_agreed = lists.iter().all(|list| list.iter().any(|other| other.covers(piece)));
        let mut alike = lists.iter().copied().flatten().filter(|other| other.bytes == piece.bytes);
        Piece {
            bytes: piece.bytes.clone(),
            carrier: if is_agreed { piece.carrier } else { Carrier::Unknown },
            is_flag: alike.any(|other| other.is_flag),
        }
    };
    Passed::Pieces(
        lists.iter().max_by_key(fineness).into_iter().copied().flatten().map(agreed).collect(),
    )
}
