//! The command line: one module for each command.

mod add;
mod attach;
mod bpftrace_flags;
mod cache;
mod doctor;
mod examples;
mod explain;
mod launch;
mod layout;
mod lines;
mod list;
mod man_pages;
mod options;
mod printing;
mod probe_listing;
mod report;
mod run;
mod vars;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use probe_backend::tracefs::sweeper;
use probe_host::error::Result;
use probe_host::notice;
use probe_host::progress::Progress;
use probe_host::sys::{fatal_errors, limits, name_service};

/// Trace any function, line or marker of a live kernel or program by its source names
#[derive(Parser)]
#[command(name = "bprobe", version, before_help = examples::BPROBE, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trace probe points: a stream of events, or tables
    #[command(before_help = examples::ATTACH)]
    Attach(attach::Attach),
    /// Run a script in bpftrace's language: a one-liner, a file, or a tool of the library
    #[command(before_help = examples::RUN)]
    Run(run::Run),
    /// Make a disabled tracefs event for `perf record` or `trace-cmd`
    #[command(before_help = examples::ADD)]
    Add(add::Add),
    /// Remove events that `add` made
    #[command(before_help = examples::DEL)]
    Del(add::Del),
    /// Show each site and where each value lives there; attaches nothing
    #[command(before_help = examples::EXPLAIN)]
    Explain(explain::Explain),
    /// Show what can be probed
    #[command(before_help = examples::LIST)]
    List(list::List),
    /// Show source lines, and mark those that can be probed
    #[command(before_help = examples::LINES)]
    Lines(lines::Lines),
    /// Show the variables at a point, and whether they can be read
    #[command(before_help = examples::VARS)]
    Vars(vars::Vars),
    /// Show a type's layout
    #[command(before_help = examples::TYPE)]
    Type(layout::Layout),
    /// Merge, filter, add up and convert recordings
    #[command(before_help = examples::REPORT)]
    Report(report::Report),
    /// Manage the index of binaries
    #[command(before_help = examples::CACHE)]
    Cache(cache::Cache),
    /// Show what this machine supports, and the fix for each thing it lacks
    #[command(before_help = examples::DOCTOR)]
    Doctor(doctor::Doctor),
    /// Print the completions for a shell
    #[command(before_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
    /// Write the man pages to a folder
    #[command(before_help = examples::MAN_PAGES)]
    ManPages(man_pages::ManPages),
}

pub(crate) fn main() -> ExitCode {
    // It is no command of clap's, which would offer it in completions.
    if let [_, role, group] = &Vec::from_iter(std::env::args_os())[..]
        && role == sweeper::ARGUMENT
    {
        return u8::from(sweeper::sweep_after_parent(group).is_none()).into();
    }
    fatal_errors::catch_fatal_signals();
    name_service::avoid_plug_ins();
    match run(command_line()) {
        Ok(status) => status.into(),
        Err(error) => {
            notice::fail(&error);
            error.exit_status().into()
        }
    }
}

/// As with bpftrace, `bprobe FILE.bt` and `bprobe -e PROGRAM` need no `run`.
fn command_line() -> Command {
    let mut words = Vec::from_iter(std::env::args_os());
    let implies_run = |first| bpftrace_flags::implies_run(first, Command::has_subcommand);
    let is_implied = words.get(1).is_some_and(implies_run);
    if is_implied {
        words.insert(1, "run".into());
    }
    let mut command = Cli::parse_from(words).command;
    if let Command::Run(script) = &mut command {
        script.is_implied = is_implied;
    }
    command
}

fn run(command: Command) -> Result<u8> {
    // These two first start COMMAND, and with `report` they show progress of their own.
    let traces = matches!(command, Command::Attach(_) | Command::Run(_));
    if !traces {
        limits::make_room()?;
    }
    let is_query = !traces && !matches!(command, Command::Report(_));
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
        Command::ManPages(pages) => pages.run()?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bprobe", &mut script);
            printing::write(None, &script)?;
        }
    }
    Ok(0)
}

/// The request that a command line of `attach` makes.
#[cfg(test)]
pub(crate) fn request_of<'a>(
    words: impl Iterator<Item = &'a str>,
) -> probe_compiler::compile::Request {
    #[derive(Parser)]
    struct Arguments {
        #[command(flatten)]
        request: options::RequestArgs,
    }
    Arguments::parse_from(words).request.request(probe_output::Format::Text).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_options_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn each_help_opens_with_examples_that_parse() {
        let cli = Cli::command();
        for command in cli.get_subcommands().chain([&cli]) {
            let help = command.clone().render_help().to_string();
            assert!(help.starts_with("Examples:\n  bprobe "), "{help}");
            for line in help.lines().skip(1).take_while(|line| !line.is_empty()) {
                let words = line.trim().split("   ").next().and_then(shlex::split).unwrap();
                assert_eq!(Cli::try_parse_from(words).err().map(|it| it.to_string()), None);
            }
        }
    }
}
