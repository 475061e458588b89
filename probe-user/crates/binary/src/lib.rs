//! Reads programs, libraries and kernels: their machine code, their types and their debug info.

pub mod arch;
pub mod debuginfo;
pub mod types;
