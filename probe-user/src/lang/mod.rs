//! What users type: probe points and C expressions. Parsing needs no debug info and no kernel.

pub(crate) mod aliases;
pub(crate) mod ast;
pub(crate) mod constants;
pub(crate) mod glob;
pub(crate) mod point;
#[cfg(test)]
pub(crate) mod testing;
