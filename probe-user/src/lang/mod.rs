//! What users type: probe points and C expressions. Parsing needs no debug info and no kernel.

pub(crate) mod ast;
pub(crate) mod point;
