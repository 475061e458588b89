//! Compiles the probes of `attach` and the scripts of `run` to a plan.

pub mod compile;
pub mod lang;
pub mod places;
pub mod script;
pub mod values;
