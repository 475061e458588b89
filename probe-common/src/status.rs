//! Why a value is absent or incomplete.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The reason that stands in for a value. In records, the code 0 means that there is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    OptimizedOut = 1,
    Null,
    Fault,
    Undefined,
    NoEntry,
    Unsupported,
    Truncated,
    /// An object contradicts itself, or changed while it was read.
    Inconsistent,
}

impl Status {
    pub const ALL: [Self; 8] = [
        Self::OptimizedOut,
        Self::Null,
        Self::Fault,
        Self::Undefined,
        Self::NoEntry,
        Self::Unsupported,
        Self::Truncated,
        Self::Inconsistent,
    ];

    pub fn code(self) -> u8 {
        self as u8
    }

    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|status| status.code() == code)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::OptimizedOut => "optimized_out",
            Self::Null => "null",
            Self::Fault => "fault",
            Self::Undefined => "undefined",
            Self::NoEntry => "no_entry",
            Self::Unsupported => "unsupported",
            Self::Truncated => "truncated",
            Self::Inconsistent => "inconsistent",
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
