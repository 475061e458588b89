//! The front end of `run`: scripts in bpftrace's language, lowered to the same plan as `attach`.

pub mod ast;
pub mod library;
pub mod lower;
pub mod syntax;
