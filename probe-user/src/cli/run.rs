//! `bprobe run`.

use std::cell::LazyCell;
use std::ffi::OsString;
use std::io;
use std::path::Path;

use anstyle::Style;
use clap::{Args, CommandFactory, ValueHint};
use probe_binary::types::Tag;
use probe_compiler::compile::{Compiled, Earlier};
use probe_compiler::lang::ast::SourceFile;
use probe_compiler::places::Targets;
use probe_compiler::script::ast::{MissingProbes, Script};
use probe_compiler::script::library::{TOOLS, Tool};
use probe_compiler::script::lower;
use probe_compiler::script::syntax::{self, Parameters};
use probe_compiler::values::member_path;
use probe_host::error::{Error, Result};
use probe_host::escape::printable;
use probe_host::sys::{clock, inputs, limits};
use probe_output::Format;

use super::bpftrace_flags::BpftraceFlags;
use super::explain::Emit;
use super::launch::Launch;
use super::options::{Choices, UnwindArgs, one_of};
use super::printing::{self, Page};
use super::probe_listing;
use crate::session::Options;

const USAGE: &str = "\
bprobe run [OPTIONS] (-e PROGRAM | FILE | NAME) [ARG]... [-- [--PARAM=VALUE]... [COMMAND [ARG]...]]
       bprobe run --list [PATTERN]";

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
    /// Show the tools of the library; with a PATTERN or a script, the probes that it names, and with -v their arguments
    #[arg(short, long)]
    list: bool,
    /// Print the script in place of running it
    #[arg(long, conflicts_with_all = ["check", "emit"])]
    source: bool,
    /// Compile, load and attach, then end; nothing runs
    #[arg(long, visible_alias = "dry-run", conflicts_with = "emit")]
    check: bool,
    /// Let the script call system() and signal()
    #[arg(long = "unsafe")]
    allows_unsafe: bool,
    /// Print what the script compiles to; needs no root
    #[arg(long, value_name = "FORM", value_parser = one_of(LISTINGS))]
    emit: Option<Emit>,
    /// Print help; after a script, its own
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
    /// The command line had no `run`, as bpftrace's has none.
    #[arg(skip)]
    pub(super) is_implied: bool,
}

type NamedParameter = (String, Option<String>);

impl Run {
    pub(super) fn run(mut self) -> Result<u8> {
        self.bpftrace.apply(&mut self.launch);
        self.launch.session.output.refuse_terminal()?;
        if self.launch.session.output.format() == Format::Timeline {
            return Err(Error::request("a timeline shows events, and a script has text and maps")
                .hint("use `bprobe attach FUNC%return`, or `attach POINT --until POINT2`"));
        }
        let (named, command) = split_rest(&self.rest);
        let command = self.bpftrace.command_or(command)?;
        let tool = self.words.first().filter(|_| self.program.is_none()).and_then(|it| tool(it));
        let has_script = self.program.is_some() || !self.words.is_empty();
        if self.help || named.iter().any(|(name, _)| name == "help") {
            let text = match tool {
                Some(tool) => format!("{}\n", tool.help().trim_end()),
                None if has_script => self.help_of_script()?,
                None => own_help(),
            };
            return printing::write(None, text.as_bytes()).map(|()| 0);
        }
        if self.list && !has_script && !self.is_implied {
            return self.list_tools().map(|()| 0);
        }
        let is_file = self.words.first().is_some_and(|word| Path::new(word).is_file());
        if self.list && self.program.is_none() && tool.is_none() && !is_file {
            return probe_listing::of_patterns(&self.words, &self.launch, &command).map(|()| 0);
        }
        if self.source {
            let text = self.source_file(tool)?.0.text;
            return printing::write(self.launch.session.output.file(), text.as_bytes()).map(|()| 0);
        }
        let script = self.parse(tool, named)?;
        if self.list {
            return probe_listing::of_script(&script, &self.launch, &command).map(|()| 0);
        }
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

    fn parse(&self, tool: Option<&Tool>, named: Vec<NamedParameter>) -> Result<Script> {
        let (file, positional) = self.source_file(tool)?;
        let path = self.words.first().filter(|_| self.program.is_none() && tool.is_none());
        let folder = path.and_then(|path| Path::new(path).parent()).map(Path::to_owned);
        let text = |it: OsString| it.display().to_string();
        let environment = std::env::vars_os().map(|(name, it)| (text(name), text(it))).collect();
        let targets = LazyCell::new(|| self.launch.target.open_in(None, &[]));
        // DWARF would take threads, which must wait until COMMAND is forked.
        let has_member = |record: &str, path: &str| {
            let btf = || targets.as_ref().ok()?.kernel().ok()?.vmlinux.btf();
            let ty = btf().and_then(|btf| btf.find_type(Some(Tag::Struct), record));
            ty.is_some_and(|ty| member_path(&ty, path.split('.')).is_ok())
        };
        let (defined, kernel_has) = (self.launch.defined_names(), Some(&has_member as _));
        syntax::parse(
            file,
            &Parameters { positional, named, folder, environment, defined, kernel_has },
        )
    }

    fn help_of_script(&self) -> Result<String> {
        let options = self.parse(None, Vec::new())?.options;
        if options.is_empty() {
            return Ok(
                "The script has no options. `bprobe run --help` shows bprobe's own.\n".into()
            );
        }
        let lines = options.iter().map(|line| format!("  {}\n", printable(line)));
        Ok(format!("The script's options, which go after `--`:\n{}", String::from_iter(lines)))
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
            realtime_offset: clock::realtime_offset(),
            allows_unsafe: self.allows_unsafe,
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

fn own_help() -> String {
    let mut cli = super::Cli::command();
    cli.build();
    let run = cli.find_subcommand_mut("run");
    run.map(|run| run.render_help().ansi().to_string()).unwrap_or_default()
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
