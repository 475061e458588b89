//! bprobe traces any function, line or marker of a live kernel or program by its source names.
//!
//! The command line is the product's interface; this library offers only its entry point.

mod cli;
mod following;
mod output_file;
mod recorded_expr;
mod session;
mod symbolize;
#[cfg(test)]
mod tests;

/// Runs the command line that this process was started with.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
