//! The addresses that tracefs can form by itself, and what is known of a value before a hit.

use std::collections::BTreeSet;
use std::rc::Rc;

use probe_common::arch::Register;
use probe_common::plan::{AnchorId, BinaryOp, UnaryOp};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Base {
    Zero,
    Register(Register),
    Anchor(AnchorId),
    /// The 8 bytes at this address.
    Word(Rc<Address>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub(super) base: Base,
    pub(super) offset: i64,
}

impl Base {
    pub(super) fn at(&self, offset: i64) -> Address {
        Address { base: self.clone(), offset }
    }

    /// How many pointers lead to it.
    pub(super) fn depth(&self) -> usize {
        match self {
            Self::Word(address) => address.base.depth() + 1,
            _ => 0,
        }
    }
}

impl Address {
    pub(super) fn plus(&self, distance: i64) -> Self {
        self.base.at(self.offset.wrapping_add(distance))
    }

    pub(super) fn constant(value: u64) -> Self {
        Base::Zero.at(value.cast_signed())
    }

    pub(super) fn as_constant(&self) -> Option<u64> {
        (self.base == Base::Zero).then_some(self.offset.cast_unsigned())
    }

    pub(super) fn combine(&self, op: BinaryOp, other: &Self) -> Option<Self> {
        match (op, self.as_constant(), other.as_constant()) {
            (_, Some(a), Some(b)) => op.apply(a, b).ok().map(Self::constant),
            (BinaryOp::Add, _, Some(_)) => Some(self.plus(other.offset)),
            (BinaryOp::Add, Some(_), _) => Some(other.plus(self.offset)),
            (BinaryOp::Sub, _, Some(_)) => Some(self.plus(other.offset.wrapping_neg())),
            _ => None,
        }
    }
}

/// What a value may turn out to be. It only guides what is fetched, so a miss costs a value but
/// never makes a wrong one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Guess {
    pub(super) candidates: BTreeSet<Address>,
    /// It may also be something that tracefs can't form.
    pub(super) open: bool,
}

impl Guess {
    /// More elements than this never fit in a record.
    const MOST: usize = 4096;

    pub(super) fn unknown() -> Self {
        Self { candidates: BTreeSet::new(), open: true }
    }

    pub(super) fn of(base: Base) -> Self {
        [Some(base.at(0))].into_iter().collect()
    }

    pub(super) fn constant(value: u64) -> Self {
        [Some(Address::constant(value))].into_iter().collect()
    }

    pub(super) fn below(limit: u64) -> Self {
        if limit > Self::MOST as u64 {
            return Self::unknown();
        }
        (0..limit).map(|value| Some(Address::constant(value))).collect()
    }

    /// The greatest value, if all are known numbers.
    pub(super) fn greatest(&self) -> Option<u64> {
        let numbers: Option<Vec<u64>> = self.candidates.iter().map(Address::as_constant).collect();
        numbers.filter(|_| !self.open)?.into_iter().max()
    }

    /// Takes in the other's candidates, and says whether that changed anything.
    pub(super) fn include(&mut self, other: Self) -> bool {
        let before = (self.candidates.len(), self.open);
        if self.candidates.len() + other.candidates.len() > 2 * Self::MOST {
            self.open = true;
        } else {
            self.open |= other.open;
            self.candidates.extend(other.candidates);
        }
        before != (self.candidates.len(), self.open)
    }

    /// As `include`, but it grows to `most` candidates only.
    pub(super) fn include_nearest(&mut self, other: Self, most: usize) -> bool {
        let new = other.nearest_first().filter(|it| !self.candidates.contains(it));
        let candidates = new.take(most.saturating_sub(self.candidates.len())).collect();
        self.include(Self { candidates, open: other.open })
    }

    /// The candidates, starting with those that the fewest pointers lead to.
    pub(super) fn nearest_first(&self) -> impl Iterator<Item = Address> + use<> {
        let mut all = Vec::from_iter(self.candidates.iter().cloned());
        all.sort_by_key(|address| address.base.depth());
        all.into_iter()
    }

    pub(super) fn map(&self, change: impl Fn(&Address) -> Option<Address>) -> Self {
        let mut changed: Self = self.candidates.iter().map(change).collect();
        changed.open |= self.open;
        changed
    }

    /// The 8 bytes that it points to.
    pub(super) fn word(&self) -> Self {
        self.map(|address| Some(Base::Word(Rc::new(address.clone())).at(0)))
    }

    pub(super) fn unary(mut self, op: UnaryOp) -> Self {
        match op {
            UnaryOp::NonNull => {
                self.candidates.remove(&Address::constant(0));
                self
            }
            UnaryOp::LikelyBelow(_) if self.greatest().is_some() => self,
            UnaryOp::LikelyBelow(limit) => Self::below(limit.into()),
            _ => self.map(|value| op.apply(value.as_constant()?).ok().map(Address::constant)),
        }
    }

    pub(super) fn binary(&self, op: BinaryOp, other: &Self) -> Self {
        if self.candidates.len() * other.candidates.len() > Self::MOST {
            return Self::unknown();
        }
        let with_each = |a| other.candidates.iter().map(move |b| Address::combine(a, op, b));
        let mut result: Self = self.candidates.iter().flat_map(with_each).collect();
        result.open |= self.open || other.open;
        result
    }
}

impl FromIterator<Option<Address>> for Guess {
    fn from_iter<T: IntoIterator<Item = Option<Address>>>(candidates: T) -> Self {
        let mut guess = Self::default();
        for candidate in candidates {
            guess.open |= candidate.is_none();
            guess.candidates.extend(candidate);
        }
        guess
    }
}
