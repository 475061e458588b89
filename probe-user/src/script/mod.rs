//! The front end of `run`: scripts in bpftrace's language, lowered to the same plan as `attach`.

pub(crate) mod ast;
pub(crate) mod library;
pub(crate) mod lower;
pub(crate) mod syntax;
