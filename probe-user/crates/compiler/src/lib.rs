//! Compiles the probes of `attach` and the scripts of `run` to a plan.

pub mod compile;
mod installer;
pub mod lang;
pub mod moves;
pub mod paths;
pub mod places;
pub mod points;
pub mod script;
mod spans;
pub mod values;
