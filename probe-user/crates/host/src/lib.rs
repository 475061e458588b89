//! What all of bprobe's crates need of the machine that it runs on: errors and notices on the terminal,
//! the C library's constants, and system calls.

pub mod constants;
pub mod containers;
pub mod error;
pub mod escape;
pub mod notice;
pub mod printf_format;
pub mod processes;
pub mod progress;
pub mod spelling;
pub mod sys;
pub mod worker;
