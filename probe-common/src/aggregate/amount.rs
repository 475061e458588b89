//! A figure of a table, such as a sum.

use std::cmp::Ordering;
use std::fmt;

use serde::Serialize;

/// All the amounts of one table are of one kind.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
pub enum Amount {
    Integer(i128),
    Real(f64),
}

impl Amount {
    pub fn real(self) -> f64 {
        match self {
            Self::Integer(number) => number as f64,
            Self::Real(number) => number,
        }
    }

    pub fn rounded(self) -> i128 {
        match self {
            Self::Integer(number) => number,
            Self::Real(number) => number.round() as i128,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a.saturating_add(b)),
            (a, b) => Self::Real(a.real() + b.real()),
        }
    }

    /// An integer is rounded towards zero. The divisor is not 0.
    pub fn divided_by(self, divisor: u64) -> Self {
        match self {
            Self::Integer(number) => Self::Integer(number / i128::from(divisor)),
            Self::Real(number) => Self::Real(number / divisor as f64),
        }
    }
}

impl<T: Into<i128>> From<T> for Amount {
    fn from(number: T) -> Self {
        Self::Integer(number.into())
    }
}

impl Ord for Amount {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a.cmp(b),
            (a, b) => a.real().total_cmp(&b.real()),
        }
    }
}

impl PartialOrd for Amount {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Amount {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Amount {}

impl fmt::Display for Amount {
    /// A float is rounded to ten digits, which hides what its binary form adds to a decimal number.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(number) => number.fmt(f),
            Self::Real(number) => {
                write!(f, "{:?}", format!("{number:.9e}").parse().unwrap_or(*number))
            }
        }
    }
}
