//! The front end of `run`: scripts in bpftrace's language, lowered to the same plan as `attach`.

pub(crate) mod ast;
pub(crate) mod library;
mod limits;
pub(crate) mod lower;
pub(crate) mod syntax;
#[cfg(test)]
pub(crate) mod tests;
