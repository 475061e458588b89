//! `bprobe run`.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use anstyle::Style;
use clap::{Args, CommandFactory, ValueHint};
use probe_compiler::compile::{Compiled, Earlier};
use probe_compiler::lang::ast::SourceFile;
use probe_compiler::places::Targets;
use probe_compiler::script::ast::{MissingProbes, Script};
use probe_compiler::script::library::{TOOLS, Tool};
use probe_compiler::script::lower;
use probe_compiler::script::syntax::{self, Parameters};
use probe_host::error::{Error, Result};
use probe_host::sys::{clock, inputs, limits};
use probe_output::Format;

use super::explain::Emit;
use super::launch::Launch;
use super::options::{Choices, UnwindArgs, one_of};
use super::printing::{self, Page};
use crate::session::Options;

const USAGE: &str = "\
bprobe run [OPTIONS] (-e PROGRAM | FILE | NAME) [ARG]... [-- [--PARAM=VALUE]... [COMMAND [ARG]...]]
       bprobe run --list";

const LISTINGS: Choices<Emit> = &[
    ("bpf", "The BPF program", Emit::Bpf),
    ("plan", "The handlers that it is made from", Emit::Plan),
];

#[derive(Args)]
#[command(override_usage = USAGE, disable_help_flag = true)]
pub(super) struct Run {
    /// A script's file (`-` is stdin) or a tool's name, then the script's $1, $2 and so on
    #[arg(value_name = "FILE|NAME|ARG", allow_negative_numbers = true, value_hint = ValueHint::FilePath)]
    words: Vec<String>,
    /// The script itself
    #[arg(short = 'e', long, value_name = "PROGRAM")]
    program: Option<String>,
    /// Show the tools of the library
    #[arg(short, long)]
    list: bool,
    /// Print the script in place of running it
    #[arg(long, conflicts_with_all = ["check", "emit"])]
    source: bool,
    /// Compile, load and attach, then end; nothing runs
    #[arg(long, conflicts_with = "emit")]
    check: bool,
    /// Print what the script compiles to; needs no root
    #[arg(long, value_name = "FORM", value_parser = one_of(LISTINGS))]
    emit: Option<Emit>,
    /// Print help; after NAME, that tool's
    #[arg(short, long)]
    help: bool,
    #[command(flatten)]
    bpftrace: BpftraceFlags,
    #[command(flatten)]
    stacks: UnwindArgs,
    #[command(flatten)]
    launch: Launch,
    /// Cut strings at N bytes, whatever the script's config says
    #[arg(long, value_name = "N", help_heading = "Limits", value_parser = clap::value_parser!(u32).range(1..=32768))]
    max_string: Option<u32>,
    /// The most rows of a map, whatever the script's config says
    #[arg(long, value_name = "N", help_heading = "Limits", value_parser = clap::value_parser!(u32).range(1..=1 << 26))]
    max_keys: Option<u32>,
    /// The most sites of a run
    #[arg(long, value_name = "N", help_heading = "Limits", default_value_t = 100_000)]
    max_sites: usize,
    /// Values for the script's getopt(), then a command to start once all is attached
    #[arg(last = true, value_name = "--PARAM=VALUE|COMMAND", help_heading = None)]
    rest: Vec<OsString>,
}

// Known only so that each is answered with what to write in its place.
#[derive(Args)]
struct BpftraceFlags {
    #[arg(short = 'c', hide = true, value_name = "COMMAND")]
    bpftrace_command: Option<String>,
    #[arg(short = 'f', hide = true, value_name = "FORMAT")]
    bpftrace_format: Option<String>,
    #[arg(short = 'q', hide = true)]
    bpftrace_quiet: bool,
}

impl BpftraceFlags {
    fn refuse(&self) -> Result<()> {
        let (flag, advice) = if let Some(command) = &self.bpftrace_command {
            ("-c", format!("end the line with `-- {command}`"))
        } else if let Some(format) = &self.bpftrace_format {
            ("-f", format!("write `--format {format}`"))
        } else if self.bpftrace_quiet {
            ("-q", "leave it out: bprobe's own messages go to stderr, never to stdout".to_owned())
        } else {
            return Ok(());
        };
        Err(Error::request(format!("`{flag}` is an option of bpftrace, not of bprobe"))
            .hint(advice))
    }
}

type NamedParameter = (String, Option<String>);

impl Run {
    pub(super) fn run(mut self) -> Result<u8> {
        self.bpftrace.refuse()?;
        self.launch.session.output.refuse_terminal()?;
        if self.launch.session.output.format() == Format::Timeline {
            return Err(Error::request("a timeline shows events, and a script has text and maps")
                .hint("use `bprobe attach FUNC%return`, or `attach POINT --until POINT2`"));
        }
        let (named, command) = split_rest(&self.rest);
        let command = command.to_vec();
        let tool = self.words.first().filter(|_| self.program.is_none()).and_then(|it| tool(it));
        if self.help || named.iter().any(|(name, _)| name == "help") {
            return help(tool).map(|()| 0);
        }
        if self.list {
            return self.list_tools().map(|()| 0);
        }
        let (file, positional) = self.source_file(tool)?;
        let path = self.words.first().filter(|_| self.program.is_none() && tool.is_none());
        if self.source {
            return printing::write(self.launch.session.output.file(), file.text.as_bytes())
                .map(|()| 0);
        }
        let folder = path.and_then(|path| Path::new(path).parent()).map(Path::to_owned);
        let script = syntax::parse(file, &Parameters { positional, named, folder })?;
        if let Some(emit) = self.emit {
            return self.print_listing(emit, &script, &command).map(|()| 0);
        }

        let missing_probes = script.config.missing_probes;
        self.launch.session.keep_going |= missing_probes != MissingProbes::Error;
        let options = Options {
            hides_maps: script.config.hides_maps_on_exit,
            hides_zero_rows: script.config.hides_zero_rows,
            hides_refusals: missing_probes == MissingProbes::Ignore,
            only_checks: self.check,
            ..self.launch.session.options()
        };
        let fixed = self.compile_options();
        self.launch.run(&command, &options, |targets, command_pid, earlier| {
            compile(&script, targets, lower::Options { command_pid, earlier, ..fixed })
        })
    }

    /// The script's text, and its positional parameters.
    fn source_file(&self, tool: Option<&Tool>) -> Result<(SourceFile, Vec<String>)> {
        if let Some(text) = self.program.clone() {
            return Ok((SourceFile { name: None, text }, self.words.clone()));
        }
        let (name, arguments) = self.words.split_first().ok_or_else(|| {
            Error::request("there is no script to run")
                .hint("give -e PROGRAM, a FILE, or a NAME that `bprobe run --list` shows")
        })?;
        let text = tool.map_or_else(|| read_script(name), |tool| Ok(tool.source.to_owned()))?;
        Ok((SourceFile { name: Some(name.clone()), text }, arguments.to_vec()))
    }

    fn compile_options(&self) -> lower::Options {
        lower::Options {
            max_string: self.max_string,
            max_keys: self.max_keys,
            max_sites: self.max_sites,
            unwind: self.stacks.unwind,
            command_pid: None,
            has_intervals: self.launch.session.interval.is_some(),
            has_metrics: self.launch.session.metrics.listen.is_some(),
            keep_going: self.launch.session.keep_going,
            started: clock::now(),
            earlier: Earlier::default(),
        }
    }

    fn print_listing(&self, emit: Emit, script: &Script, command: &[OsString]) -> Result<()> {
        limits::make_room()?;
        let targets = self.launch.targets(command)?;
        // COMMAND is not started, so our own pid stands in for `cpid`.
        let command_pid = command.first().map(|_| std::process::id());
        let mut compiled =
            compile(script, &targets, lower::Options { command_pid, ..self.compile_options() })?;
        self.launch.move_probes(&mut compiled, &targets);
        emit.print(&compiled.plan, &self.launch.session.output)
    }

    fn list_tools(&self) -> Result<()> {
        if !self.words.is_empty() || self.program.is_some() {
            return Err(Error::request("--list shows the library's tools, and takes no argument")
                .hint("`bprobe list` shows what can be probed, as `bpftrace -l` does"));
        }
        let mut page = Page::default();
        if self.launch.session.output.format() == Format::Json {
            for tool in TOOLS {
                page.record(
                    "tool",
                    &serde_json::json!({ "name": tool.name, "summary": tool.summary() }),
                );
            }
        } else {
            let row = |tool: &Tool| (Style::new(), vec![tool.name.into(), tool.summary().into()]);
            page.columns(0, &TOOLS.iter().map(row).collect::<Vec<_>>());
        }
        page.print(self.launch.session.output.file())
    }
}

fn compile(script: &Script, targets: &Targets, options: lower::Options) -> Result<Compiled> {
    let compile = || lower::compile(script, targets, options);
    // Otherwise a probe that needs DWARF would be left out and not be an error.
    if options.keep_going || !matches!(script.config.missing_probes, MissingProbes::Error) {
        return compile();
    }
    targets.btf_first(compile, |compiled| &compiled.spots)
}

/// A tool wins over a file of its name, so that no stray file runs as root in its place.
fn tool(name: &str) -> Option<&'static Tool> {
    TOOLS.iter().find(|tool| tool.name == name)
}

fn help(tool: Option<&Tool>) -> Result<()> {
    let text = match tool {
        Some(tool) => format!("{}\n", tool.help().trim_end()),
        None => {
            let mut cli = super::Cli::command();
            cli.build();
            let run = cli.find_subcommand_mut("run");
            run.map(|run| run.render_help().ansi().to_string()).unwrap_or_default()
        }
    };
    printing::write(None, text.as_bytes())
}

fn read_script(name: &str) -> Result<String> {
    if name == "-" {
        return syntax::read_text(name, io::stdin());
    }
    let file = inputs::open(name).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound if name.contains('{') => {
            Error::request(format!("there is no file `{name}`")).hint("put -e before a program")
        }
        io::ErrorKind::NotFound => Error::request(format!("`{name}` is no file and no tool"))
            .suggest(name, TOOLS.iter().map(|tool| tool.name))
            .hint("`bprobe run --list` shows the tools"),
        _ => Error::request(format!("can't read {name}: {cause}")),
    })?;
    syntax::read_text(name, file)
}

/// What follows `--`: the named parameters, and COMMAND. A second `--` may stand between them.
fn split_rest(mut rest: &[OsString]) -> (Vec<NamedParameter>, &[OsString]) {
    let mut named = Vec::new();
    while let Some((word, after)) = rest.split_first() {
        let word = word.to_string_lossy();
        let Some(parameter) = word.strip_prefix("--").or((word == "-h").then_some("help")) else {
            break;
        };
        rest = after;
        match parameter.split_once('=') {
            _ if parameter.is_empty() => break,
            Some((name, value)) => named.push((name.to_owned(), Some(value.to_owned()))),
            None => named.push((parameter.to_owned(), None)),
        }
    }
    (named, rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(line: &str) -> String {
        let words: Vec<OsString> = line.split_whitespace().map(Into::into).collect();
        format!("{:?}", split_rest(&words))
    }

    #[test]
    fn parameters_end_where_the_command_begins() {
        assert_eq!(
            split("--a=b=c --fast ls --all"),
            r#"([("a", Some("b=c")), ("fast", None)], ["ls", "--all"])"#
        );
        assert_eq!(split("--n= -- --odd"), r#"([("n", Some(""))], ["--odd"])"#);
        assert_eq!(split(""), "([], [])");
    }
}
