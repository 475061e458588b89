//! The plan: what bprobe does at each probed place, as plain data that knows no DWARF and no BPF.
//!
//! This crate is internal to bprobe and makes no promise of a stable interface.

pub mod aggregate;
pub mod arch;
pub mod eval;
pub mod meaning;
pub mod ordered;
pub mod path;
pub mod plan;
pub mod record;
pub mod script;
pub mod site_info;
pub mod stack;
mod status;

pub use status::Status;
