//! The command line: one module for each command.

mod add;
mod attach;
mod cache;
mod doctor;
mod explain;
mod layout;
mod lines;
mod list;
mod printing;
mod report;
mod run;
mod vars;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::error::Result;
use crate::notice;
use crate::progress::Progress;

const EXAMPLES: &str = "\
Examples:
  bprobe attach tcp_sendmsg 'sk->sk_state' size       values from a kernel function
  bprobe attach tcp_sendmsg --stack                   who calls it
  bprobe attach tcp_sendmsg --hist size --by comm     a histogram, kept in the kernel
  bprobe attach -x ./app parse.c:212 len -- ./app     a local variable of a program
  bprobe explain tcp_sendmsg 'sk->sk_state'           where the value lives; needs no root";

/// Trace any function, line or marker of a live kernel or program by its source names
#[derive(Parser)]
#[command(name = "bprobe", version, before_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trace probe points: a stream of events, or tables
    #[command(before_help = EXAMPLES)]
    Attach(attach::Attach),
    /// Run a script in bpftrace's language: a one-liner, a file, or a tool of the library
    Run(run::Run),
    /// Make a disabled tracefs event for `perf record` or `trace-cmd`
    Add(add::Add),
    /// Remove events that `add` made
    Del(add::Del),
    /// Show each site and where each value lives there; attaches nothing
    Explain(explain::Explain),
    /// Show what can be probed
    List(list::List),
    /// Show source lines, and mark those that can be probed
    Lines(lines::Lines),
    /// Show the variables at a point, and whether they can be read
    Vars(vars::Vars),
    /// Show a type's layout
    Type(layout::Layout),
    /// Sort and draw a recording
    #[command(before_help = report::EXAMPLES)]
    Report(report::Report),
    /// Manage the index of binaries
    Cache(cache::Cache),
    /// Show what this machine supports, and the fix for each thing it lacks
    Doctor(doctor::Doctor),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

pub(crate) fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(status) => status.into(),
        Err(error) => {
            notice::fail(&error);
            error.exit_status().into()
        }
    }
}

fn run(command: Command) -> Result<u8> {
    // These three show progress of their own.
    let is_query = !matches!(command, Command::Attach(_) | Command::Run(_) | Command::Report(_));
    let _progress = is_query.then(|| Progress::waiting("working"));
    match command {
        Command::Attach(attach) => return attach.run(),
        Command::Run(script) => return script.run(),
        Command::Add(add) => add.run()?,
        Command::Del(del) => return del.run(),
        Command::Doctor(doctor) => doctor.run()?,
        Command::Explain(explain) => explain.run()?,
        Command::List(list) => list.run()?,
        Command::Lines(lines) => lines.run()?,
        Command::Vars(vars) => vars.run()?,
        Command::Type(layout) => layout.run()?,
        Command::Report(report) => report.run()?,
        Command::Cache(cache) => cache.run()?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bprobe", &mut script);
            printing::write(None, &script)?;
        }
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_options_are_consistent() {
        Cli::command().debug_assert();
    }
}
