//! bprobe traces any function, line or marker of a live kernel or program by its source names.
//!
//! The command line is the product's interface; this library offers only its entry point.

mod backend;
mod cli;
mod compile;
mod debuginfo;
mod error;
mod escape;
mod lang;
mod machine;
mod notice;
mod output;
mod output_file;
mod places;
mod progress;
mod report;
mod script;
mod session;
mod site_info;
mod symbolize;
mod sys;
#[cfg(test)]
mod testing;
mod values;

/// Runs the command line that this process was started with.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
